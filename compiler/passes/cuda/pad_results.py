"""looptree-pad-results"""

from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import matrix_roles, own_axis
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.looptree.parts import widened
from accc.dialects.nn.builder import MAX_OPERANDS
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import Array
from accc.runtime.scalar import BodyBuilder, Step
from accc.targets.cuda.notes import SPARSITY


@dataclass(frozen=True)
class PadResultsPass(ModulePass):
    """Let a product write the zeros that the next one needs after its channels."""

    name = "looptree-pad-results"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        for nest in list(block.ops):
            copy = read_operator(nest) if program.note(nest, program.KIND) == "pack" else None
            if copy and (found := _padded_product(copy)):
                padded = _padded(nest, *found, copy, weights_of(ctx, op))
                Rewriter.replace_op(nest, build_untiled(padded))
        program.erase_unused(block)


def _padded_product(copy: Operator) -> tuple[Operator, str] | None:
    """The product whose result only gets longer rows by the copy, and its dimension along them."""
    if not copy.is_copy or not (read := copy.epilogue_operands[0]).source:
        return None
    product = views.producer_of(read.source) if read.source.has_one_use() else None
    roles = product and matrix_roles(product)
    if not product or not roles or len(roles.columns) != 1 or SPARSITY in product.attributes:
        return None
    (dim,), last = roles.columns, copy.output.indices[-1].variable
    size, longer = product.dims[dim], copy.output.shape[-1]
    if last is None or own_axis(product.output, dim) is None or size >= longer:
        return None
    within = {**copy.extents, last: size}
    there = widened(replace(read, fill=None), within, lt.Part(longer, 0, size))
    fits = (
        there is not None
        and views.offset(there, within) == views.offset(copy.output, within)
        and views.is_inside(read, within)
        and views.offset(product.output, product.extents).coefficient(dim) == 1
        and is_weight(product.inputs[1])
        and len(product.epilogue_operands) + 2 <= MAX_OPERANDS
        and not any(x.lookups or x.fill for x in product.epilogue_operands)
    )
    return (product, dim) if fits else None


def _padded(
    nest: Operation, product: Operator, dim: str, copy: Operator, weights: Weights
) -> Operator:
    """The further columns are computed from whatever lies there, and then masked."""
    size, longer = product.dims[dim], copy.output.shape[-1]
    output = widened(product.output, product.extents, lt.Part(longer, 0, size))
    assert output is not None
    extents = product.extents | {dim: longer}

    def longer_view(access: Access) -> Access:
        if views.is_inside(access, extents) or dim not in access.dims:
            return access
        array, axis = access.source and weights.constant(access.source), own_axis(access, dim)
        if not isinstance(array, np.ndarray) or axis is None:
            return replace(access, fill=Step.constant(0, access.format).literal)
        pads = [(0, (longer - n) * (i == axis)) for i, n in enumerate(access.shape)]
        return replace(stored(np.pad(array.reshape(access.shape), pads)), indices=access.indices)

    def stored(array: Array) -> Access:
        Rewriter.insert_op(weight := weights.add(array), InsertPoint.before(nest))
        return Access(weight.result, array.shape, (Index.of(dim),))

    body = product.body
    builder = BodyBuilder([*body.arguments, "bool"])
    value = builder.inline(body, range(len(body.arguments)))
    zero = builder.add(Step.constant(0, body.result))
    operands = (*map(longer_view, product.epilogue_operands), stored(np.arange(longer) < size))
    return replace(
        product,
        dims={**product.dims, dim: longer},
        inputs=(product.inputs[0], longer_view(product.inputs[1])),
        epilogue_operands=operands,
        body=builder.finish(builder.apply("select", len(body.arguments), value, zero)),
        output=output,
        result_type=copy.result_type,
    )
