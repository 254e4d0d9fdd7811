"""Tensor-core products with narrow weights, which are widened in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from xdsl.ir import Operation

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of
from accc.dialects.index import Index, flatten
from accc.dialects.looptree.contraction import Roles
from accc.dialects.looptree.narrow import gathered
from accc.dialects.looptree.operator import Access, NestBuilder, Operator, fused_dims
from accc.dialects.nn.narrow import insert_narrow, narrow_op
from accc.dialects.weights import Weights
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, grid, spans, tile_epilogue
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda import units
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.narrow import Shares, is_in_rows
from accc.targets.cuda.shared import TILE_ALIGNMENT
from accc.targets.cuda.strips import CHUNK, LEAST_BLOCK, STRIP, Packing, shared_channels

# The leaf takes no integers, and no scales that change within eight channels. Such a product of up
# to this many rows gets a generic kernel. For more, a kernel of its own widens the weights first.
FEW_ROWS = 16
_TABLE_BYTES = 1024


def in_rows(operator: Operator, roles: Roles, weights: Weights, user: Operation) -> Access | None:
    """A product's weights as [g, n, k], where k is all of its reduction, if the leaf takes them."""
    access, extents = operator.inputs[1], operator.extents
    groups = roles.shared, roles.columns, list(operator.reductions)
    if width(access.format) == 1:
        return None
    stored = gathered(access, groups, extents, weights)
    if shared_channels(stored.blocks[2], stored.shape[2]) < LEAST_BLOCK:
        return None
    indices = (flatten([*map(Index.of, x)], [extents[d] for d in x], extents) for x in groups)
    return Access(insert_narrow(stored, access.format, weights, user), stored.shape, tuple(indices))


def _flat(matrix: Operator) -> Operator:
    return fused_dims(matrix, {dim: [dim] for dim in "gmn"}, {"k": ["t", "k"]})


def _units(format: str, gpu: Gpu, tf32: bool) -> list[units.Unit]:
    if format == "float32":
        return [units.NARROW_TF32 if tf32 else units.NARROW_3XTF32]
    return [
        x for x in (units.NARROW_MMA, units.NARROW_WGMMA) if format in x.formats and x.runs_on(gpu)
    ]


@dataclass(frozen=True)
class Costs:
    """Instructions of a warp, cycles, and bytes a cycle, as they choose best on Hopper."""

    widening: float = 69  # for a strip's chunk, on pairs of halves
    widening_in_floats: float = 170
    step: float = 45
    stall: float = 2.25  # the cycles of an instruction that no other warp hides
    mma: float = 1.7  # the time of a product over that at the peak rate
    wgmma: float = 1.45
    load_rate: float = 63
    latency: float = 1180
    barrier: float = 200
    tile: float = 1200
    sums_rate: float = 62
    cluster: float = 1500
    launch: float = 2500
    late_start: float = 1180  # if the next kernel has no room to start beside this one
    fill: float = 0.0066  # for each byte of the weights that arrive before the first step
    pile: float = 0.3  # the share that blocks add by piling up where there is room to spare


@dataclass(frozen=True)
class Tile:
    """A block takes `span` channels in steps of `depth`, each of `weight_bytes`."""

    unit: units.Unit
    rows: int
    shares: Shares
    depth: int
    span: int
    weight_bytes: int
    stages: int = 2
    per_sm: int = 1

    @property
    def columns(self) -> int:
        return STRIP * self.shares.across * self.shares.strips

    @property
    def warps(self) -> int:
        return self.shares.across * self.shares.slices

    def blocks(self, sizes: Sizes) -> int:
        tiles = sizes.g * ceil_div(sizes.m, self.rows) * ceil_div(sizes.n, self.columns)
        return tiles * ceil_div(sizes.t * sizes.k, self.span)

    def shared_bytes(self, width: int) -> int:
        stage = round_up(self.rows * self.depth * width + self.weight_bytes, TILE_ALIGNMENT)
        return max(self.stages * stage, self.shares.sum_bytes(self.rows)) + _TABLE_BYTES

    def fits(self, gpu: Gpu, width: int, per_sm: int) -> bool:
        registers = self.shares.strips * (self.rows // 2 + 4 * width) + 48
        roomy = registers <= gpu.registers(self.warps * WARP, per_sm)
        return roomy and self.shared_bytes(width) <= gpu.shared_share(per_sm)

    def config(self) -> Config:
        names = "rows", "columns", "depth", "span", "stages", "warps", "per_sm"
        return {"kernel": "narrow", "unit": self.unit.name} | {x: getattr(self, x) for x in names}


def candidates(matrix: Operator, gpu: Gpu, tf32: bool) -> Sequence[Candidate]:
    flat, sizes = _flat(matrix), Sizes.of(matrix)
    op = narrow_op(flat.inputs[1].source)
    if op is None or not is_in_rows(flat.inputs[1], flat.extents):
        return []
    stored = sum(map(bytes_of, op.operands))
    sizes = replace(sizes, moved=sizes.moved - bytes_of(op.result) + stored)
    names = tuple(unit.name for unit in _units(flat.inputs[1].format, gpu, tf32))
    return _listed(names, sizes, Packing.of(op), sizes.width == 2 and op.table is None, gpu)


@lru_cache(64)  # a model's layers repeat
def _listed(
    names: Sequence[str], sizes: Sizes, packing: Packing, in_pairs: bool, gpu: Gpu
) -> Sequence[Candidate]:
    tiles = (x for name in names for x in _tiles(units.UNITS[name], sizes, packing, gpu))
    return [Candidate(tile.config(), cycles(tile, sizes, in_pairs, gpu)) for tile in tiles]


def _tiles(unit: units.Unit, sizes: Sizes, packing: Packing, gpu: Gpu) -> Iterator[Tile]:
    k = sizes.t * sizes.k
    for depth in (x for x in (64, 128, 256, 512) if x < 2 * k or x == CHUNK):
        for rows, shares in _shapes(unit, sizes, depth):
            own = packing.column_bytes(depth // shares.slices)
            weight_bytes = STRIP * shares.across * shares.strips * shares.slices * own
            for parts, span in spans(k, depth, min(gpu.cluster_blocks, 4)).items():
                tile = Tile(unit, rows, shares, depth, span, weight_bytes)
                each = ceil_div(tile.blocks(sizes), gpu.blocks_at_once(1, parts))
                most = min(span // depth + 1, 5) if parts == 1 or each <= 2 else 0
                for staged in (replace(tile, stages=count) for count in range(2, most + 1)):
                    counts = range(min(each, 4), 0, -1)
                    if per_sm := next((n for n in counts if staged.fits(gpu, sizes.width, n)), 0):
                        yield replace(staged, per_sm=per_sm)


def _shapes(unit: units.Unit, sizes: Sizes, depth: int) -> Iterator[tuple[int, Shares]]:
    """Rows that cut the product evenly, and the shares that the leaf takes with them."""
    heights = (64, 96, 128, 192, 256) if unit.instructions else (16, 32, 64)
    even = {round_up(ceil_div(sizes.m, ceil_div(sizes.m, most)), 8) for most in heights}
    if unit.instructions:
        choices = product([x for x in sorted(even) if x >= 32], (4, 8, 12, 16), [1], (1, 2, 4))
    else:
        choices = product(sorted(even), (1, 2, 4, 8), (1, 2, 3, 4, 6), (1, 2, 4, 8))
    for rows, *counts in choices:
        shares = Shares(*counts)
        columns, warps = STRIP * shares.across * shares.strips, shares.across * shares.slices
        useful = min(4, depth // CHUNK) <= warps <= 16 and columns < max(2 * sizes.n, 65)
        if useful and Shares.of(unit, rows, columns, depth, warps * WARP) == shares:
            yield rows, shares


def cycles(tile: Tile, sizes: Sizes, in_pairs: bool, gpu: Gpu, c: Costs = Costs()) -> float:
    """Weights are widened `in_pairs` of halves, or else through float32."""
    parts, steps = ceil_div(sizes.t * sizes.k, tile.span), tile.span // tile.depth
    each = ceil_div(tile.blocks(sizes), gpu.blocks_at_once(1, parts))
    waves, grouped = ceil_div(each, tile.per_sm), bool(tile.unit.instructions)
    used, chunks = min(tile.rows, sizes.m), tile.columns // STRIP * tile.depth // CHUNK
    loaded = used * tile.depth * sizes.width + tile.weight_bytes
    products = tile.rows * tile.columns * tile.depth / tile.unit.peak
    products *= c.wgmma if grouped else c.mma
    issued = chunks * (c.widening if in_pairs else c.widening_in_floats)
    issued += tile.warps * c.step + loaded / 256
    if not grouped:  # the products themselves, and each warp's reading of its inputs
        issued += (
            chunks * tile.rows / 8 * sizes.width**2 * (1 + sizes.width / tile.shares.strips / 4)
        )
    busy = soft_max(products, issued / 4, loaded / c.load_rate, power=3)
    alone = c.stall * issued / tile.warps + products * min(4 / tile.warps, 1) * grouped
    alone = soft_max(alone + c.barrier * (tile.shares.across > 1), c.latency / (tile.stages - 1))
    work = steps * soft_max(each * busy, waves * alone)
    ends = c.tile + used * tile.columns * (tile.shares.slices + 2) / c.sums_rate
    ends = waves * (ends + c.cluster * (parts > 1))
    roomy = tile.shared_bytes(sizes.width) <= gpu.shared_share(tile.per_sm + 1)
    work *= 1 + c.pile * (roomy and tile.per_sm > 1 and waves == 1)
    start = c.launch + c.late_start * (not roomy)
    start += c.fill * (tile.stages - 1) * tile.weight_bytes * tile.per_sm
    return start + ends + soft_max(work, sizes.moved / DRAM_BYTES_PER_CYCLE)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    b = NestBuilder(operator := _flat(matrix), config["warps"] * WARP)
    b.nest.blocks_per_sm = IntAttr(config["per_sm"])
    with grid(b, {"g": 1, "n": config["columns"], "m": config["rows"], "k": config["span"]}):
        accumulator = b.buffer("gmn", "shared", operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"], "pipelined", config["stages"]):
            view, weights = b.inputs
            tile = b.buffer("gmk", "shared", operator.inputs[0].format, "a_tile")
            b.leaf([b.copy(view, tile, True), weights], accumulator, config["unit"])
        with b.inside(reduction.epilogue):
            tile_epilogue(b, accumulator)
    return b.nest
