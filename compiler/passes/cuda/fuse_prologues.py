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
from accc.passes.cuda import columns, hopper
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
    """Merge an elementwise nest into the nest that consumes it, where that kernel can have one.

    A reduction across rows takes a variance's squares, a local response norm its own, and a pool
    any elementwise layer. With `wgmma`, a narrow 16-bit pointwise product takes a batch norm and
    ReLU, or the scaling of squeeze-and-excite.
    """

    name = "looptree-fuse-prologues"
    wgmma: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for nest in list(program.main_block(op).ops):
            product = read_operator(nest)
            if product and (fused := _with_squares(product) or self._fused(product)):
                assert product.inputs[0].source is not None
                before = product.inputs[0].source.owner
                assert isinstance(before, Operation)
                location = program.location(program.node_names(nest, before))
                Rewriter.replace_op(nest, build_untiled(replace(fused, location=location)))
                Rewriter.erase_op(before)

    def _fused(self, operator: Operator) -> Operator | None:
        if (fused := _with_prologue(operator)) is None:
            return None
        suits = columns.lanes_of(fused) or _is_pool(fused) or (self.wgmma and _suits_hopper(fused))
        return fused if suits else None


def _with_squares(pool: Operator) -> Operator | None:
    """A sum over windows of squares, as in a local response norm.

    Its windows may overlap and be padded, since a square costs a sum nothing and keeps a zero.
    """
    if pool.function != "add" or pool.prologue or program.note(pool, program.KIND) != "pool":
        return None
    (a,) = pool.inputs
    before = views.producer_of(a.source) if a.source and a.source.has_one_use() else None
    if before is None or before.function or len({*before.epilogue_operands}) != 1:
        return None
    read = views.through(a, pool.extents, before, before.epilogue_operands[0])
    if read is None or float(a.fill or 0) or [x.function for x in before.body.steps] != ["mul"]:
        return None
    builder = BodyBuilder([read.format])
    body = builder.finish(builder.inline(before.body, [0] * len(before.epilogue_operands)))
    return replace(pool, inputs=(read,), prologue=Prologue(body, ()))


def _with_prologue(operator: Operator) -> Operator | None:
    """The operator with the elementwise producer of its first input, which only it needs."""
    if not operator.inputs or operator.prologue:
        return None
    a, extents = operator.inputs[0], operator.extents
    before = views.producer_of(a.source) if a.source and a.source.has_one_use() else None
    if before is None or before.function or not views.is_inside(a, extents):
        return None
    found = (views.through(a, extents, before, x) for x in before.epilogue_operands)
    reads = [x for x in found if x and x.fill is None]
    full = [x for x in reads if x.dims == a.dims]
    if len(reads) < len(before.epilogue_operands) or len(full) != 1:  # the others are broadcast
        return None
    order = [*full, *(x for x in reads if x not in full)]
    builder = BodyBuilder([x.format for x in order])
    body = builder.finish(builder.inline(before.body, list(map(order.index, reads))))
    inputs = (order[0], *operator.inputs[1:])
    return replace(operator, inputs=inputs, prologue=Prologue(body, tuple(order[1:])))


def _is_pool(operator: Operator) -> bool:
    """One whose windows do not overlap, so that the prologue is not repeated."""
    once = prod(operator.extents.values()) <= prod(operator.inputs[0].shape)
    return once and program.note(operator, program.KIND) == "pool"


def _suits_hopper(product: Operator) -> bool:
    roles, prologue = matrix_roles(product), product.prologue
    if roles is None or prologue is None or sparse_kernel(product) != "dense":
        return False
    (a, weights), (depth, *taps) = product.inputs, product.reductions
    work = sum(step.function not in ("cast", "literal") for step in prologue.body.steps)
    held = sum(width(x.format) * (2 if x.dims & {*roles.rows} else 1) for x in prologue.operands)
    return (
        not taps
        and is_weight(weights)
        and a.format in WGMMA_PROLOGUE.formats
        and 0 < work <= _MOST_STEPS
        and held <= PROLOGUE_BYTES
        and prod(product.dims[x] for x in roles.columns) <= _MOST_COLUMNS
        # That leaves out a norm's last step, which is better done in the kernel of its sums.
        and all(is_chunked(product, x, depth) for x in (a, *prologue.operands))
        and bool(hopper.depths(as_matrix(product, roles), WGMMA_PROLOGUE.name))
    )
