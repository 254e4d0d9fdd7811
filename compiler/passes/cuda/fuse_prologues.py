"""looptree-fuse-prologues"""

from dataclasses import dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import program
from accc.dialects.looptree import views
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import is_chunked, matrix_roles
from accc.dialects.looptree.operator import Operator, Prologue, build_untiled, read_operator
from accc.passes.cuda import hopper
from accc.passes.cuda.matrix import as_matrix
from accc.runtime.formats import width
from accc.runtime.scalar import BodyBuilder
from accc.targets.cuda.notes import sparse_kernel
from accc.targets.cuda.units import PROLOGUE_BYTES, WGMMA_PROLOGUE

# Each tile of columns repeats the prologue, and its tensor cores wait for it.
_MOST_COLUMNS = 512
_MOST_STEPS = 8


@dataclass(frozen=True)
class FuseProloguesPass(ModulePass):
    """Merge an elementwise nest into the narrow 16-bit pointwise product that consumes it.

    Those are a batch norm and ReLU before a convolution, and the scaling of squeeze-and-excite. The
    kernel is Hopper's.
    """

    name = "looptree-fuse-prologues"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for nest in list(program.main_block(op).ops):
            if (product := read_operator(nest)) and (fused := _fused(product)):
                assert product.inputs[0].source is not None
                before = product.inputs[0].source.owner
                assert isinstance(before, Operation)
                location = program.location(program.node_names(nest, before))
                Rewriter.replace_op(nest, build_untiled(replace(fused, location=location)))
                Rewriter.erase_op(before)


def _fused(product: Operator) -> Operator | None:
    roles = matrix_roles(product)
    if roles is None or product.prologue or sparse_kernel(product) != "dense":
        return None
    (a, weights), extents = product.inputs, product.extents
    if (
        len(product.reductions) > 1
        or a.format not in WGMMA_PROLOGUE.formats
        or not is_weight(weights)
    ):
        return None
    before = views.producer_of(a.source) if a.source and a.source.has_one_use() else None
    if before is None or before.function or not views.is_inside(a, extents):
        return None
    work = sum(step.function not in ("cast", "literal") for step in before.body.steps)
    if not 0 < work <= _MOST_STEPS or prod(extents[x] for x in roles.columns) > _MOST_COLUMNS:
        return None
    found = (views.through(a, extents, before, x) for x in before.epilogue_operands)
    (depth,), reads = product.reductions, [x for x in found if x and x.fill is None]
    if len(reads) < len(before.epilogue_operands):
        return None
    # The others are broadcast. Operands of a whole row, as a norm's, would need a kernel each.
    full = [x for x in reads if x.dims == a.dims]
    if len(full) != 1 or not all(is_chunked(product, x, depth) for x in reads):
        return None
    order = [*full, *(x for x in reads if x not in full)]
    held = sum(width(x.format) * (2 if x.dims & {*roles.rows} else 1) for x in order[1:])
    if held > PROLOGUE_BYTES or order[0].format != a.format:
        return None
    builder = BodyBuilder([x.format for x in order])
    body = builder.finish(builder.inline(before.body, list(map(order.index, reads))))
    fused = replace(product, inputs=(order[0], weights), prologue=Prologue(body, tuple(order[1:])))
    return fused if hopper.depths(as_matrix(fused, roles), WGMMA_PROLOGUE.name) else None
