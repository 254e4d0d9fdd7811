"""looptree-join-products"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.dialects.looptree import views
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import matrix_roles, own_axis
from accc.dialects.looptree.narrow import seen_by
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.looptree.parts import widened
from accc.dialects.nn.narrow import insert_narrow, narrow_op
from accc.dialects.weights import Weights, weights_of
from accc.passes.looptree.moving import can_move, move
from accc.runtime.formats import Array, numpy_type
from accc.runtime.narrow import NarrowWeights
from accc.runtime.scalar import Body
from accc.targets.cuda.notes import SPARSITY


@dataclass(frozen=True)
class JoinProductsPass(ModulePass):
    """Join the products of one input with several weights, such as attention's Q, K and V.

    They need the same epilogue, but may lack its bias. Their consumers read columns of the result.
    """

    name = "looptree-join-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        position = 0
        while position < len(ops := list(block.ops)):
            position = next(
                (i for i in range(position, len(ops)) if _join(ops[i], ops, weights_of(ctx, op))),
                len(ops),
            )
        program.erase_unused(block)


def _is_stackable(access: Access) -> bool:
    narrow = narrow_op(access.source)
    return is_weight(access) or (
        narrow is not None and narrow.table is None and shape_of(narrow.result) == access.shape
    )


def _columns(operator: Operator | None) -> str | None:
    """The dimension of the columns, if weights alone depend on it and it is the result's last."""
    roles = operator and matrix_roles(operator)
    if not operator or not roles or len(roles.columns) != 1 or SPARSITY in operator.attributes:
        return None
    (dim,), extents = roles.columns, operator.extents
    constants = [operator.inputs[1], *operator.epilogue_operands]
    stacked = all(
        _is_stackable(x)
        and (axis := own_axis(x, dim)) is not None
        and x.shape[axis] == extents[dim]
        for x in constants
    )
    position = views.offset(operator.output, extents)
    dense = prod(operator.output.shape) == prod(operator.dims.values())
    last = position.is_linear and position.coefficient(dim) == 1
    return dim if stacked and dense and last else None


def _form(operator: Operator, dim: str) -> object:
    """What siblings have in common, apart from their epilogues."""
    extents = operator.extents
    rows = (views.offset(operator.output, extents) - dim).divmod(extents[dim], extents)
    others = {**extents, dim: 0}
    weights = _but_for(operator.inputs[1], dim)
    return operator.inputs[0], list(others.items()), rows, weights, format_of(operator.result_type)


def _but_for(access: Access, dim: str) -> object:
    shape = [
        0 if x.variable == dim else n for x, n in zip(access.indices, access.shape, strict=True)
    ]
    narrow, axis = narrow_op(access.source), own_axis(access, dim)
    blocks = narrow and [n for i, n in enumerate(narrow.blocks.data) if i != axis]
    layout = narrow and (narrow.bits, blocks, format_of(narrow.scales))
    return shape, access.indices, access.fill, access.format, layout


def _join(first: Operation, order: Sequence[Operation], weights: Weights) -> bool:
    """Join a nest with the siblings that follow it."""
    operator = read_operator(first)
    if operator is None or (dim := _columns(operator)) is None:
        return False
    source = operator.inputs[0].source
    assert source is not None
    users = {use.operation.parent_op() for use in source.uses}
    siblings = {
        nest: other
        for nest in order[order.index(first) :]
        if nest in users
        and (other := read_operator(nest))
        and _columns(other) == dim
        and _form(other, dim) == _form(operator, dim)
    }
    alike = (x for x in siblings.values() if x.body == operator.body or _adds_bias(x, operator))
    model = max(alike, key=lambda x: len(x.epilogue_operands))
    siblings = {nest: x for nest, x in siblings.items() if _fits(x, model, dim)}
    while len(siblings) > 1 and first in siblings:
        ends = list(accumulate((x.dims[dim] for x in siblings.values()), initial=0))
        parts = {nest: lt.Part(ends[-1], *ends[i : i + 2]) for i, nest in enumerate(siblings)}
        if stuck := [nest for nest, part in parts.items() if not can_move(nest.results[0], part)]:
            del siblings[stuck[0]]
            continue
        joint = build_untiled(_joint(first, siblings, model, dim, weights))
        Rewriter.insert_op(joint, InsertPoint.before(first))
        for nest, part in parts.items():
            move(nest.results[0], joint.outputs[0], part)
            Rewriter.erase_op(nest)
        return True
    return False


def _adds_bias(operator: Operator, plain: Operator) -> bool:
    """Whether the epilogue of `operator` is just a sum, and `plain` has none."""
    steps = operator.body.steps
    work = [step for step in steps if step.function != "cast"]
    widens = all(step.format == operator.accumulator for step in steps[:-1])
    return (
        plain.body == Body((plain.accumulator,)).cast_to(operator.body.result)
        and len(operator.epilogue_operands) == 1
        and widens
        and [(step.function, step.operands.count(0)) for step in work] == [("add", 1)]
    )


def _fits(operator: Operator, model: Operator, dim: str) -> bool:
    operands = ([_but_for(x, dim) for x in each.epilogue_operands] for each in (operator, model))
    same = operator.body == model.body and next(operands) == next(operands)
    return same or _adds_bias(model, operator)


def _joint(
    before: Operation,
    siblings: dict[Operation, Operator],
    model: Operator,
    dim: str,
    weights: Weights,
) -> Operator:
    total = sum(x.dims[dim] for x in siblings.values())

    def stacked(number: int, like: Access) -> Access:
        axis, arrays = own_axis(like, dim), list[Array]()
        if narrow_op(like.source) and axis is not None:
            parts = [seen_by(each.inputs[1], weights) for each in siblings.values()]
            stored = NarrowWeights.joined(parts, axis)
            source = insert_narrow(stored, like.format, weights, before)
            return replace(like, source=source, shape=stored.shape)
        for each in siblings.values():
            shape = [each.dims[dim] if i == axis else n for i, n in enumerate(like.shape)]
            own = (each.inputs[1], *each.epilogue_operands)[number : number + 1]
            array = weights.constant(own[0].source) if own and own[0].source else None
            no_bias = np.full(shape, -0.0, numpy_type(like.format)) if array is None else array
            arrays.append(no_bias.reshape(shape))
        weight = weights.add(whole := np.concatenate(arrays, axis))
        Rewriter.insert_op(weight, InsertPoint.before(before))
        return replace(like, source=weight.result, shape=whole.shape)

    matrix, *operands = map(stacked, range(99), (model.inputs[1], *model.epilogue_operands))
    output = widened(model.output, model.extents, lt.Part(total, 0, model.dims[dim]))
    assert output is not None
    macs = sum(program.note(x, program.MACS) or 0 for x in siblings.values())
    return replace(
        model,
        dims={**model.dims, dim: total},
        inputs=(model.inputs[0], matrix),
        epilogue_operands=tuple(operands),
        output=output,
        result_type=tensor_type(output.shape, format_of(model.result_type)),
        location=program.location(program.node_names(*siblings)),
        attributes={**model.attributes, program.MACS: program.to_attribute(macs)},
    )
