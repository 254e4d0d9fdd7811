"""Products on Hopper: one warp feeds a ring of tiles by TMA, and groups of four warps run wgmma."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import gcd

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.passes.configured import is_weight
from accc.passes.gpu import tensor_maps
from accc.passes.gpu.family import (
    DRAM_BYTES_PER_CYCLE,
    RESIDENT,
    Candidate,
    Config,
    ceil_div,
    round_up,
    soft_max,
)
from accc.passes.gpu.matrix import (
    Sizes,
    columns_are_contiguous,
    finish_tile,
    grid,
    spans,
)
from accc.passes.thread_tiling import finish, in_registers, store_lanes
from accc.targets.gpu import WARP, WARP_GROUP, Gpu

DENSE, TF32, COMPENSATED, SPARSE = "wgmma_tma", "wgmma_tf32", "wgmma_3xtf32", "wgmma_sparse"
# The multiply-accumulates of the dense product that a multiprocessor can do in a cycle.
PEAKS = {DENSE: 2048, TF32: 1024, COMPENSATED: 512, SPARSE: 4096}

TILE_ALIGNMENT = 1024  # the period of the widest swizzle
BARRIER_BYTES = 256
MAX_STAGES = BARRIER_BYTES // 16
# The registers of a multiplying thread once the copying warps have given theirs up, by groups.
REBALANCED = {2: 232, 3: 160}

# Rows of a block, and the groups that share them.
_TEAMS = ((64, 1), (128, 1), (128, 2), (192, 3), (256, 2), (256, 4))


@dataclass(frozen=True)
class Tile:
    """A block's `rows` by `columns`, over `taps` and `span` channels in steps of `depth`."""

    unit: str
    rows: int
    columns: int
    groups: int
    depth: int
    taps: int
    span: int
    stages: int = 2
    resident: int = 1

    def weight_bytes(self, width: int) -> int:
        """Of one step. Compensated weights are two terms; sparse ones half, and their places."""
        dense = self.columns * self.depth * width
        return {COMPENSATED: 2 * dense, SPARSE: dense // 2 + dense // 16}.get(self.unit, dense)

    def input_bytes(self, width: int) -> int:
        return self.rows * self.depth * width

    def stage_bytes(self, width: int) -> int:
        operands = self.input_bytes(width), self.weight_bytes(width)
        return sum(round_up(size, TILE_ALIGNMENT) for size in operands)

    def shared_traffic(self, width: int) -> int:
        """The bytes that a step writes to shared memory, and that its instructions read back."""
        inputs, weights = self.input_bytes(width), self.weight_bytes(width)
        if self.unit == SPARSE:
            return inputs * (1 + self.columns // 64) + 2 * weights
        return 2 * inputs + weights * (1 + self.rows // 64)

    @property
    def sum_bytes(self) -> int:
        return self.rows * (self.columns + 8) * 4

    @property
    def registers(self) -> int:
        """What a multiplying thread needs."""
        sums = self.rows * self.columns // (self.groups * WARP_GROUP)
        if self.unit == COMPENSATED:  # a step's own sum, and the two terms of its inputs
            return 2 * sums + self.rows // self.groups * self.depth // 64 + 24
        return sums + 32

    def rebalances(self, gpu: Gpu) -> bool:
        tight = self.registers + 32 > gpu.registers(self.groups * WARP_GROUP + WARP)
        return tight and self.resident == 1 and self.groups in REBALANCED

    def loads_early(self, gpu: Gpu, extra_width: int) -> bool:
        """Whether a thread has the registers to load its results' extras ahead of their sums."""
        extras = self.rows * self.columns * extra_width // (self.groups * WARP_GROUP * 4)
        return self.fits_registers(gpu, extras + self.columns // 4)  # and a bias for each column

    def fits_registers(self, gpu: Gpu, extras: int = 0) -> bool:
        limit = gpu.registers(self.groups * WARP_GROUP + WARP, self.resident)
        # The assembler wants one instruction's sums to fit what a thread starts with.
        instruction = (self.rows if self.unit == SPARSE else self.columns) // 2 + 32
        most = REBALANCED[self.groups] if self.rebalances(gpu) else limit
        return instruction <= limit and self.registers + extras <= most


def unit_for(format: str, tf32: bool) -> str:
    return DENSE if format != "float32" else TF32 if tf32 else COMPENSATED


def depths(matrix: Operator, unit: str) -> list[int]:
    """The steps along the channels that TMA can copy. Empty, if it cannot serve this product."""
    a, b = matrix.inputs
    found = tensor_maps.match(a, matrix.extents, "m")
    other = tensor_maps.match(b, matrix.extents, "n") if unit in (DENSE, TF32) else None
    if found is None or not (is_weight(b) or (other and not other.steps)):
        return []
    return useful_depths(Sizes.of(matrix), unit, found.shared_channels)


def useful_depths(sizes: Sizes, unit: str, whole: bool = False) -> list[int]:
    """The widest step, and narrower ones that waste less. With `whole`, none may be cut short."""
    kept: list[int] = []
    for size in (128,) if unit == SPARSE else (128, 64, 32):
        depth = size // sizes.width
        if whole and sizes.k % depth:
            continue
        if not kept or round_up(sizes.k, depth) < 0.9 * round_up(sizes.k, kept[-1]):
            kept.append(depth)
    return kept


def candidates(sizes: Sizes, unit: str, steps: list[int], gpu: Gpu) -> Iterator[Candidate]:
    for (rows, columns, groups), depth in product(_shapes(sizes, unit), steps):
        tiles = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns)
        most = min(gpu.cluster_blocks, max(2 * gpu.multiprocessors // tiles, 1))
        for tap_parts, taps in spans(sizes.t, 1, most).items():
            for depth_parts, span in spans(sizes.k, depth, most // tap_parts).items():
                tile = Tile(unit, rows, columns, groups, depth, taps, span)
                parts = tap_parts * depth_parts
                for each in _occupancies(tile, sizes, tiles, parts, gpu):
                    config = {"kernel": "hopper", **asdict(each)}
                    yield Candidate(config, cycles(each, sizes, gpu))


def _shapes(sizes: Sizes, unit: str) -> Iterator[tuple[int, int, int]]:
    if unit == SPARSE:  # the weights are the instruction's rows, so the groups share the columns
        for rows, (columns, groups) in product((32, 64, 128, 192, 256), _TEAMS):
            if rows < 2 * max(sizes.m, 32) and columns < sizes.n + 64:
                yield rows, columns, groups
        return
    widths = {32, 64, *(round_up(ceil_div(sizes.n, count), 32) for count in range(1, 4))}
    widths |= {w for w in (96, 128, 192, 256) if round_up(sizes.n, w) <= 1.15 * sizes.n}
    for (rows, groups), columns in product(_TEAMS, sorted(widths)):
        if rows < sizes.m + 64 and columns <= min(round_up(sizes.n, 32), 256):
            yield rows, columns, groups


def _occupancies(tile: Tile, sizes: Sizes, tiles: int, parts: int, gpu: Gpu) -> Iterator[Tile]:
    """The tile with as many stages as fit, for each useful number of resident blocks."""
    each, persistent = ceil_div(tiles * parts, gpu.multiprocessors), _persists(tile, parts)
    # With one tile each, half a multiprocessor leaves room for the next kernel to start.
    for resident in range(1, min(max(each, 2), 4) + 1):
        room = gpu.shared_share(resident) - BARRIER_BYTES
        steps = tile.taps * tile.span // tile.depth * (each if persistent else 1)
        stages = min(room // tile.stage_bytes(sizes.width), MAX_STAGES, steps)
        sized = replace(tile, stages=stages, resident=resident)
        roomy = stages >= min(steps, 3) and (persistent or tile.sum_bytes <= room)
        if roomy and sized.fits_registers(gpu):
            yield sized


def _persists(tile: Tile, parts: int) -> bool:
    """Whether a block finishes its sums from registers, and goes on to another tile."""
    return parts == 1 and tile.unit != SPARSE


@dataclass(frozen=True)
class Costs:
    """The constants of the estimate, in cycles and bytes. `benchmarks/gpu_fit.py` fits them."""

    launch: float = 2150
    crowded_launch: float = 472
    step: float = 267
    blocking_step: float = 239
    lone: float = 1.04
    tensor: float = 1.13
    shared: float = 1.04
    bandwidth: float = 155
    row: float = 2.05
    row_byte: float = 0.00132
    split_row: float = 2.24
    split_sector: float = 0.534
    latency: float = 88.8
    finish: float = 0.028
    finish_start: float = 251
    early_extra: float = 0.113
    late_extra: float = 0.282
    combine: float = 0.411
    cluster: float = 1680
    cluster_part: float = 510
    overlap: float = 1.17
    dram: float = 0.82


_COSTS = Costs()
# Compensated products wait for each step, and move four times the bytes for each weight.
COMPENSATED_COSTS = Costs(
    launch=2460,
    crowded_launch=671,
    step=230,
    blocking_step=262,
    lone=0.899,
    tensor=1.19,
    shared=1.3,
    bandwidth=69,
    row=2.71,
    row_byte=0.0011,
    split_row=1.78,
    split_sector=0.911,
    latency=87.6,
    finish=0.0533,
    finish_start=196,
    early_extra=0.03,
    late_extra=0.06,
    combine=0.381,
    cluster=1290,
    cluster_part=569,
    overlap=2.35,
    dram=0.767,
)


def _row_cycles(tile: Tile, sizes: Sizes, c: Costs) -> float:
    """TMA takes longer over a row that straddles two cache lines, and over part of a sector."""
    length, alignment = tile.depth * sizes.width, gcd(sizes.k * sizes.width, 128)
    straddling = max(length - alignment, 0) / 128
    return (
        c.row + c.row_byte * length + straddling * (c.split_row + c.split_sector * (alignment < 32))
    )


def cycles(tile: Tile, sizes: Sizes, gpu: Gpu, costs: Costs | None = None) -> float:
    c = costs or (COMPENSATED_COSTS if tile.unit == COMPENSATED else _COSTS)
    parts = ceil_div(sizes.t, tile.taps) * ceil_div(sizes.k, tile.span)
    blocks = sizes.g * ceil_div(sizes.m, tile.rows) * ceil_div(sizes.n, tile.columns) * parts
    each = ceil_div(blocks, gpu.blocks_at_once(tile.resident, parts) // tile.resident)
    together = min(each, tile.resident)
    steps, area = tile.taps * tile.span // tile.depth, tile.rows * tile.columns
    weights = tile.weight_bytes(sizes.width)
    tensor = c.tensor * area * tile.depth / PEAKS[tile.unit]
    busy = soft_max(
        tensor,
        c.shared * tile.shared_traffic(sizes.width) / 128,
        weights / c.bandwidth + tile.rows * _row_cycles(tile, sizes, c),
        power=6,
    )
    pause = c.blocking_step * (tile.unit in (COMPENSATED, SPARSE))
    waiting = c.latency / tile.stages * (steps > tile.stages)
    alone = soft_max(tensor / tile.groups * c.lone + pause, c.step, waiting)
    ending = c.finish_start + c.finish * area * sizes.result_width / tile.groups
    if sizes.extra_width:
        early = tile.loads_early(gpu, sizes.extra_width)
        ending += (
            (c.early_extra if early else c.late_extra) * area * sizes.extra_width / tile.groups
        )
    if not _persists(tile, parts):
        ending = c.finish_start + c.combine * area / tile.groups + c.latency * (each > together)
        ending += (c.cluster + c.cluster_part * parts * blocks / gpu.multiprocessors) * (parts > 1)
    # A block alternates between its steps and its ending; others on the multiprocessor fill in.
    rounds = ceil_div(each, together)
    serial = rounds * (steps * max(busy, alone) + ending)
    total = soft_max(serial, each * steps * busy, power=2 * c.overlap) if together > 1 else serial
    crowded = tile.stages * tile.stage_bytes(sizes.width) * together > gpu.shared_share(2)
    extra = weights / (tile.columns * tile.depth) - sizes.width  # for each weight
    dram = (
        c.dram
        * (sizes.moved + extra * sizes.g * sizes.n * sizes.t * sizes.k)
        / DRAM_BYTES_PER_CYCLE
    )
    return c.launch + c.crowded_launch * crowded + soft_max(total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    tile = Tile(**{key: value for key, value in config.items() if key != "kernel"})
    extents, format = matrix.extents, matrix.inputs[0].format
    persists = _persists(
        tile, ceil_div(extents["t"], tile.taps) * ceil_div(extents["k"], tile.span)
    )
    b = NestBuilder(matrix, tile.groups * WARP_GROUP)
    b.nest.attributes[RESIDENT] = program.to_attribute(tile.resident)
    with grid(b, {"g": 1, "m": tile.rows, "n": tile.columns, "t": tile.taps, "k": tile.span}):
        level = "registers" if persists else "shared"
        accumulator = b.buffer("gmn", level, matrix.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with (
            b.inside(reduction.body),
            b.loop("t", 1),
            b.loop("k", tile.depth, "pipelined", tile.stages),
        ):
            tiles = [
                b.copy(view, b.buffer(["g", "t", dim, "k"], "shared", format, hint), True)
                for view, dim, hint in zip(b.inputs, "mn", ("a_tile", "b_tile"), strict=True)
            ]
            b.leaf(tiles, accumulator, tile.unit)
        with b.inside(reduction.finish):
            if not persists:
                finish_tile(b, accumulator)
            else:
                # A thread holds pairs of columns. Reordered weights give it longer runs.
                wide = is_weight(matrix.inputs[1]) and columns_are_contiguous(matrix)
                lanes = max(store_lanes(matrix), 2) if wide else 2
                with b.loop("m", 1, "thread"), b.loop("n", lanes, "thread"):
                    finish(b, [in_registers(b, accumulator)])
    return b.nest
