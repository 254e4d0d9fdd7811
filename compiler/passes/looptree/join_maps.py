"""looptree-join-maps"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.looptree.parts import widened
from accc.dialects.weights import Weights, weights_of
from accc.passes.looptree.moving import can_move, move


@dataclass(frozen=True)
class JoinMapsPass(ModulePass):
    """Join two elementwise nests in a row that do the same to neighbouring parts of a tensor.

    Those are the rotary embeddings of the queries and the keys, once one product gives both.
    """

    name = "looptree-join-maps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, weights = program.main_block(op), weights_of(ctx, op)
        nest = block.first_op
        while nest is not None:
            after = nest.next_op
            while after is not None and not isinstance(after, lt.NestOp):
                after = after.next_op
            nest = (after and _join(nest, after, weights)) or after
        program.erase_unused(block)


def _join(first: Operation, second: Operation, weights: Weights) -> Operation | None:
    a, b = read_operator(first), read_operator(second)
    if a is None or b is None or a.function or b.function or a.body != b.body:
        return None
    for dim, size in a.dims.items():
        more, stride = b.dims.get(dim, 1), views.offset(a.output, a.dims).coefficient(dim)
        dims = {**a.dims, dim: size + more}
        period = dims[dim] * stride
        parts = lt.Part(period, 0, size * stride), lt.Part(period, size * stride, period)
        if stride <= 0 or {**b.dims, dim: 0} != {**a.dims, dim: 0} or not _are_dense(a, b):
            continue
        outputs = [widened(x.output, x.dims, part) for x, part in zip((a, b), parts, strict=True)]
        if outputs[0] is None or outputs[1] is None:
            continue
        pairs = zip(
            (*a.epilogue_operands, outputs[0]), (*b.epilogue_operands, outputs[1]), strict=True
        )
        shift = {dim: Index.of(dim if more > 1 else 0) + size}
        tensors = first.results[0], second.results[0]
        if all(_continues(x, y, shift, dims, weights) for x, y in pairs) and all(
            map(can_move, tensors, parts)
        ):
            location = program.location(program.node_names(first, second))
            type = tensor_type(outputs[0].shape, a.body.result)
            joint = replace(a, dims=dims, output=outputs[0], result_type=type, location=location)
            Rewriter.insert_op(new := build_untiled(joint), InsertPoint.before(first))
            for nest, part in zip((first, second), parts, strict=True):
                move(nest.results[0], new.outputs[0], part)
                Rewriter.erase_op(nest)
            return new
    return None


def _are_dense(*operators: Operator) -> bool:
    return all(prod(x.output.shape) == prod(x.dims.values()) for x in operators)


def _continues(
    first: Access, second: Access, shift: dict[str, Index], dims: dict[str, int], weights: Weights
) -> bool:
    """Whether `first`, over the longer `dims`, reaches what `second` does after the `shift`."""
    if any(x.lookups or x.fill is not None for x in (first, second)):
        return False
    if views.offset(first, dims).substitute(shift, dims) != views.offset(second, dims):
        return False
    arrays = [x.source and weights.constant(x.source) for x in (first, second)]
    known = [x for x in arrays if isinstance(x, np.ndarray)]
    equal = len(known) == 2 and known[0].tobytes() == known[1].tobytes()
    return (first.source is second.source or equal) and views.is_inside(first, dims)
