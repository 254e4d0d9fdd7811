"""Kernels of two products, the first of whose results stays in fragments.

In a chain, the second product multiplies it: a narrow MLP, tiled as attention is. In a gate,
both products have one input, and the second one's epilogue uses the first one's result.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from xdsl.ir import Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, format_of
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.config import config_of, is_weight
from accc.dialects.looptree.contraction import CHUNK_BYTES, matrix_roles
from accc.dialects.looptree.operator import Access, Operator, read_operator
from accc.passes.cuda import attention
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, soft_max
from accc.passes.cuda.matrix import as_matrix
from accc.passes.cuda.pairs import Pair, PairBuilder
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.targets.cuda.fragments import GRANULE, MAX_SIDE, SharedTile, tensor_map
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.notes import SPARSITY
from accc.targets.cuda.product import FRAGMENTS
from accc.targets.cuda.shared import PIPELINE_BARRIER_BYTES
from accc.targets.cuda.units import WGMMA

_MOST_STAGES = 4
# In cycles: a launch, a wait for tensor cores, and the end of a tile.
_LAUNCH, _WAIT, _ENDING = 2500, 150, 1200
# Instructions of an epilogue beyond those of its body's steps, for each element.
_OVERHEAD = 3


@dataclass(frozen=True)
class Tile:
    """`warps` share `rows`, and take `columns` of the first product at a time."""

    warps: int
    rows: int
    columns: int
    depth: int
    stages: int


def _is_chain(pair: Pair) -> bool:
    return "e" in pair.second.dims


def pair_ending_at(last: Operation, gpu: Gpu) -> Pair | None:
    """`last` with the product that only it needs, if one kernel is better for the two.

    The first product is over rows `i`, columns `j` and depth `d`. A gate's second one is too. A
    chain's has the columns `e` and the depth `j`.
    """
    second = _matrix(last, "iej") if gpu.has_wgmma else None
    for number, access in enumerate(
        (second.inputs[0], *second.epilogue_operands) if second else ()
    ):
        assert access.source is not None
        owner = access.source.owner
        if not isinstance(owner, Operation) or not access.source.has_one_use():
            continue
        first, then = _matrix(owner, "ijd"), _matrix(last, "ijd") if number else second
        if first and then and _is_in_step(pair := Pair((owner, last), first, then), number):
            return pair if any(_tiles(pair, gpu)) else None
    return None


def _matrix(nest: Operation, names: str) -> Operator | None:
    """A 16-bit product with weights, under these names for its rows, columns and depth."""
    operator = read_operator(nest)
    roles = operator and matrix_roles(operator)
    if not operator or not roles or roles.shared or len(operator.reductions) > 1:
        return None
    plain = (
        not operator.prologue and SPARSITY not in operator.attributes and config_of(nest) is None
    )
    if not (plain and is_weight(operator.inputs[1]) and operator.inputs[0].format in WGMMA.formats):
        return None
    if width(operator.inputs[0].format) != 2 or any(x.lookups for x in operator.epilogue_operands):
        return None
    matrix, (rows, columns, depth) = as_matrix(operator, roles), tuple(names)
    m, n, k = (matrix.extents[dim] for dim in "mnk")
    old = {"g": Index(), "t": Index()} | dict(zip("mnk", map(Index.of, names), strict=True))
    renamed = matrix.reindexed({rows: m, columns: n}, {depth: k}, old)
    sides = zip(renamed.inputs, (rows, columns), strict=True)
    mapped = all(tensor_map(x, renamed.extents, dim, depth) for x, dim in sides)
    along = views.is_contiguous(renamed.output, columns, CHUNK_BYTES // 2, renamed.extents)
    return renamed if mapped and along else None


def _is_in_step(pair: Pair, number: int) -> bool:
    first, second = pair.first, pair.second
    link = (second.inputs[0], *second.epilogue_operands)[number]
    if any(second.extents.get(dim, n) != n for dim, n in first.extents.items()):
        return False
    same = views.offset(link, pair.extents) == views.offset(first.output, pair.extents)
    shares_input = _is_chain(pair) or first.inputs[0] == second.inputs[0]
    return same and shares_input and views.is_inside(link, pair.extents)


def _tiles(pair: Pair, gpu: Gpu) -> Iterator[Tile]:
    i, j, d, e = (pair.extents.get(dim, 0) for dim in "ijde")
    if _is_chain(pair) and (max(d, e) > MAX_SIDE or j < d + e):
        return
    for warps, columns in product((8, 12, 16), (32, 48, 64, 96, 128)):
        rows, depth = warps * GRANULE, d if _is_chain(pair) else 64
        # A block cannot split the reduction, so there must be tiles for most multiprocessors.
        tiles = ceil_div(i, rows) * (1 if _is_chain(pair) else j // columns)
        held = attention.Tile(WGMMA.name, warps, rows, columns, e or columns, 1, 2, 1)
        if (
            j % columns
            or 4 * tiles < 3 * gpu.multiprocessors
            or not held.fits_registers(gpu, False)
        ):
            continue
        inputs, up = (SharedTile.padded(n, depth, 2).stride for n in (rows, columns))
        room, stage = gpu.shared_bytes - 3 * PIPELINE_BARRIER_BYTES, inputs + 2 * up
        if _is_chain(pair):  # the next tile's inputs arrive while this one's are in use
            room -= inputs * (1 + (tiles > gpu.multiprocessors))
            stage = up + SharedTile.padded(e, columns, 2).stride
        if (stages := min(room // stage, _MOST_STAGES)) >= 2:
            yield Tile(warps, rows, columns, depth, stages)


def cycles(pair: Pair, tile: Tile, gpu: Gpu) -> float:
    i, j, d, e = (pair.extents.get(dim, 0) for dim in "ijde")
    steps, groups = j // tile.columns, tile.warps // 4
    bodies = [pair.first.body, *[pair.second.body] * (not _is_chain(pair))]
    work = _OVERHEAD + sum(1 + 5 * (x.function == "erf") for y in bodies for x in y.steps)
    # One warp group's times, for one tile of the first product.
    tensor = 64 * tile.columns * (d + (e or d)) / WGMMA.peak
    shared = (64 + tile.columns * (1 + 1 / groups)) * (d if e else 2 * d) / 64
    shared += tile.columns * (1 + 1 / groups) * e / 64
    scalar, waits = 64 * tile.columns * work / 128, 2 * _WAIT * ceil_div(d, tile.depth)
    busy = max(tensor, shared)
    step = soft_max(busy + scalar + waits, groups * soft_max(busy, scalar, power=2), power=3)
    tiles = ceil_div(i, tile.rows) * (1 if e else steps)
    total = ceil_div(tiles, gpu.multiprocessors) * (step * (steps if e else 1) + _ENDING)
    return _LAUNCH + soft_max(total, pair.moved / DRAM_BYTES_PER_CYCLE)


def best_tile(pair: Pair, gpu: Gpu) -> Tile:
    return min(_tiles(pair, gpu), key=lambda tile: cycles(pair, tile, gpu))


def build(pair: Pair, tile: Tile) -> lt.NestOp:
    first, second, b = pair.first, pair.second, _Builder(pair, tile.warps * WARP)
    b.nest.blocks_per_sm = IntAttr(1)
    with b.loop("i", tile.rows, "grid"):
        if _is_chain(pair):
            inputs, sums = b.staged(first.inputs[0], "id"), b.sums(second)
            with b.loop("j", tile.columns, "pipelined", tile.stages):
                up, down = b.staged(first.inputs[1], "jd"), b.staged(second.inputs[1], "ej")
                hidden = b.finished(first, b.contracted(inputs, up, b.sums(first)), {})
                b.contracted(hidden, down, sums)
            b.copy(b.finished(second, sums, {}), b.output)
            return b.nest
        with b.loop("j", tile.columns, "grid"):
            both = [b.sums(first), b.sums(second)]
            with b.loop("d", tile.depth, "pipelined", tile.stages):
                inputs = b.staged(first.inputs[0], "id")
                weights = [b.staged(x.inputs[1], "jd") for x in (first, second)]
                for each, sums in zip(weights, both, strict=True):
                    b.contracted(inputs, each, sums)
            gate = b.finished(first, both[0], {})
            b.copy(b.finished(second, both[1], {pair.link: gate}), b.output)
    return b.nest


class _Builder(PairBuilder):
    def staged(self, access: Access, sides: str) -> SSAValue:
        view = self.view_of(access)
        return self.copy(view, self.buffer(sides, "shared", format_of(view), "tile"), True)

    def sums(self, product: Operator) -> SSAValue:
        return self.cleared(list(product.dims), FRAGMENTS, product)

    def contracted(self, left: SSAValue, right: SSAValue, sums: SSAValue) -> SSAValue:
        return self.add(
            lt.ContractOp.make(inputs=[left, right], target=sums, unit=WGMMA.name)
        ).target

    def finished(
        self, product: Operator, sums: SSAValue, held: Mapping[object, SSAValue]
    ) -> SSAValue:
        """The product's epilogue. `held` has the tensors that are in fragments."""
        operands = [held.get(x.source) or self.view_of(x) for x in product.epilogue_operands]
        return self.mapped(product.body, [sums, *operands], list(product.dims), FRAGMENTS, "result")
