"""looptree-split-reductions"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isqrt, log, prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.passes.cuda import columns
from accc.runtime.formats import width
from accc.runtime.scalar import Body

# The lanes of a warp share a sum of up to this many terms, and it stays accurate. Longer ones are
# split here if their length is a multiple of the second number, and else by `nn-split-sums`.
LONGEST_SUM, EVEN_LENGTH = 65536, 64
# What a warp of `rows`, or a block of `columns`, reads in about the time of another launch.
_WARP_BYTES, _BLOCK_BYTES = 16 << 10, 128 << 10
_WARPS_PER_SM = 8
# A reduction along runs that are shorter than this is done across them first.
_LONG_RUN = 256


@dataclass(frozen=True)
class SplitReductionsPass(ModulePass):
    """Reduce in two nests where one would leave the GPU idle, read short runs, or lose accuracy.

    The first keeps a reduced dimension: the channels of a group norm, or parts of a long row.
    """

    name = "looptree-split-reductions"
    multiprocessors: int = 132

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pending = list(program.main_block(op).ops)
        while pending:
            operator = read_operator(nest := pending.pop())
            if not operator or len(operator.inputs) != 1 or operator.ordered or operator.prologue:
                continue
            if operator.reductions and (
                found := _across_runs(operator) or self._in_parts(operator)
            ):
                Rewriter.insert_op(first := build_untiled(_first(*found)), InsertPoint.before(nest))
                Rewriter.replace_op(nest, second := build_untiled(_second(*found, first)))
                pending += [first, second]

    def _in_parts(self, operator: Operator) -> tuple[Operator, str] | None:
        size, results = width(operator.inputs[0].format), prod(operator.dims.values())
        if columns.lanes_of(operator):  # a block had best take a cache line of each row
            workers, most, wanted = max(results * size // 128, 1), _BLOCK_BYTES, 1
        else:
            workers, most, wanted = results, _WARP_BYTES, _WARPS_PER_SM
        length = prod(operator.reductions.values())
        each = results * length * size // workers
        idle = each >= 2 * most and workers < wanted * self.multiprocessors
        if not idle and length <= LONGEST_SUM:
            return None
        position = views.offset(operator.inputs[0], operator.extents)
        dim = max(operator.reductions, key=lambda x: abs(position.coefficient(x)))
        extent, best = operator.reductions[dim], min(4 * each // most, isqrt(length))
        counts = [n for n in range(2, min(8 * best, extent, length // 2) + 1) if extent % n == 0]
        count = min(counts, key=lambda n: (length // n % 8 > 0, abs(log(n / best))), default=extent)
        if count == length:
            return None
        part = views.new_dim(operator, "part")
        reductions = {part: count, **operator.reductions, dim: extent // count}
        old = {dim: Index.of(part) * (extent // count) + dim}
        split = operator.reindexed(operator.dims, reductions, old).without_unit_dims()
        return views.with_own_axes(split), part


def _across_runs(operator: Operator) -> tuple[Operator, str] | None:
    position = views.offset(operator.inputs[0], operator.extents)
    dim = next((x for x in operator.reductions if position.coefficient(x) == 1), None)
    if dim is None or (run := operator.reductions[dim]) >= _LONG_RUN:
        return None
    broken = run not in map(position.coefficient, operator.reductions)
    return (operator, dim) if broken and columns.lanes_of(_first(operator, dim)) else None


def _parts(operator: Operator, kept: str) -> Mapping[str, int]:
    """The dimensions of the partial results, in the input's order."""
    position = views.offset(operator.inputs[0], operator.extents)
    dims = sorted([*operator.dims, kept], key=lambda dim: -abs(position.coefficient(dim)))
    return {dim: operator.extents[dim] for dim in dims}


def _first(operator: Operator, kept: str) -> Operator:
    dims, format = _parts(operator, kept), operator.accumulator
    shape = tuple(dims.values())
    return replace(
        operator,
        dims=dims,
        reductions={dim: n for dim, n in operator.reductions.items() if dim != kept},
        epilogue_operands=(),
        body=Body((format,)),
        output=Access(None, shape, tuple(map(Index.of, dims))),
        result_type=tensor_type(shape, format),
    )


def _second(operator: Operator, kept: str, first: lt.NestOp) -> Operator:
    dims = _parts(operator, kept)
    parts = Access(first.outputs[0], tuple(dims.values()), tuple(map(Index.of, dims)))
    return replace(operator, reductions={kept: dims[kept]}, inputs=(parts,))
