"""Tiles products for Hopper, where a producer warp fills a TMA pipeline for wgmma warp groups."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import gcd, lcm

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, format_of
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import CHUNK_BYTES
from accc.dialects.looptree.operator import NestBuilder, Operator, in_registers
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, columns_are_contiguous, grid, spans, tile_epilogue
from accc.passes.looptree.thread_tiling import add_epilogue
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda import tensor_maps
from accc.targets.cuda.costs import HopperCosts, costs_of
from accc.targets.cuda.gpu import REBALANCED, WARP, WARP_GROUP, Gpu
from accc.targets.cuda.product import HELD_COLUMN_BYTES, prologue_lanes
from accc.targets.cuda.shared import (
    MAX_PIPELINE_STAGES,
    PIPELINE_BARRIER_BYTES,
    SUM_PADDING,
    TILE_ALIGNMENT,
)
from accc.targets.cuda.units import (
    UNITS,
    WGMMA_3XTF32,
    WGMMA_FP8,
    WGMMA_INT8,
    WGMMA_PROLOGUE,
    WGMMA_SPARSE,
    WGMMA_TF32,
    WGMMA_TMA,
)

DENSE, TF32, TF32X3, SPARSE = (x.name for x in (WGMMA_TMA, WGMMA_TF32, WGMMA_3XTF32, WGMMA_SPARSE))
PROLOGUE = WGMMA_PROLOGUE.name
# Instructions of a prologue, for each element.
_PROLOGUE_WORK = 3
# Of a multiprocessor's 128 lanes, so many work in each cycle of an epilogue.
_ISSUED = 90
# What all multiprocessors together get of the tiles that they do not share.
_L2_BYTES_PER_CYCLE = 3700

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
    blocks_per_sm: int = 1

    @staticmethod
    def of(config: Config) -> "Tile":
        fields = {key: x for key, x in config.items() if key not in ("kernel", "resident")}
        return Tile(**fields, blocks_per_sm=config["resident"])

    @property
    def config(self) -> Config:
        """Tuning histories store the blocks per SM as `resident`."""
        fields = {"kernel": "hopper", **asdict(self)}
        fields["resident"] = fields.pop("blocks_per_sm")
        return fields

    def weight_bytes(self, width: int) -> int:
        return UNITS[self.unit].weight_bytes(self.columns, self.depth, width)

    def input_bytes(self, width: int) -> int:
        return self.rows * self.depth * width

    def stage_bytes(self, width: int) -> int:
        operands = self.input_bytes(width), self.weight_bytes(width)
        return sum(round_up(size, TILE_ALIGNMENT) for size in operands)

    def shared_traffic(self, width: int) -> int:
        return UNITS[self.unit].shared_traffic(self.rows, self.columns, self.depth, width)

    @property
    def sum_bytes(self) -> int:
        return self.rows * (self.columns + SUM_PADDING) * 4

    @property
    def registers(self) -> int:
        return UNITS[self.unit].registers(self.rows, self.columns, self.depth, self.groups)

    def rebalances(self, gpu: Gpu) -> bool:
        tight = self.registers + 32 > gpu.registers(self.groups * WARP_GROUP + WARP)
        return tight and self.blocks_per_sm == 1 and self.groups in (2, 3)

    def loads_early(self, gpu: Gpu, operand_width: int) -> bool:
        """Whether a thread has the registers to load its epilogue operands before the sums."""
        epilogue_operands = (
            self.rows * self.columns * operand_width // (self.groups * WARP_GROUP * 4)
        )
        return self.fits_registers(
            gpu, epilogue_operands + self.columns // 4
        )  # and a bias for each column

    def fits_registers(self, gpu: Gpu, epilogue_operands: int = 0) -> bool:
        limit = gpu.registers(self.groups * WARP_GROUP + WARP, self.blocks_per_sm)
        instruction = UNITS[self.unit].least_registers(self.rows, self.columns)
        most = REBALANCED[self.groups][1] if self.rebalances(gpu) else limit
        return instruction <= limit and self.registers + epilogue_operands <= most


def unit_for(format: str, tf32: bool) -> str:
    if format == "float32":
        return TF32 if tf32 else TF32X3
    return next(x.name for x in (WGMMA_TMA, WGMMA_INT8, WGMMA_FP8) if format in x.formats)


def depths(matrix: Operator, unit: str) -> list[int]:
    """The steps along the channels that TMA can copy. Empty, if it cannot serve this product."""
    a, b = matrix.inputs
    found = tensor_maps.match(a, matrix.extents, "m")
    other = tensor_maps.match(b, matrix.extents, "n") if unit not in (TF32X3, SPARSE) else None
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
                    yield Candidate(each.config, cycles(each, sizes, gpu))


def _shapes(sizes: Sizes, unit: str) -> Iterator[tuple[int, int, int]]:
    if unit == SPARSE:  # the weights are the instruction's rows, so the groups share the columns
        # Groups of 128 columns store twice as much at a time, and wide layers do best with those.
        teams = [x for x in _TEAMS if x != (256, 4) and (x != (128, 2) or sizes.n < 256)]
        for rows, (columns, groups) in product(range(32, 257, 32), teams):
            if rows < 2 * max(sizes.m, 32) and columns < sizes.n + 64:
                yield rows, columns, groups
        return
    widths = {32, 64, *(round_up(ceil_div(sizes.n, count), 32) for count in range(1, 4))}
    widths |= {w for w in (96, 128, 192, 256) if round_up(sizes.n, w) <= 1.15 * sizes.n}
    for (rows, groups), columns in product(_TEAMS, sorted(widths)):
        if rows < sizes.m + 64 and columns <= min(round_up(sizes.n, 32), 256):
            yield rows, columns, groups


def _occupancies(tile: Tile, sizes: Sizes, tiles: int, parts: int, gpu: Gpu) -> Iterator[Tile]:
    """The tile with as many stages as fit, for each useful number of blocks per SM."""
    each, persistent = ceil_div(tiles * parts, gpu.multiprocessors), parts == 1
    # With one tile each, half a multiprocessor leaves room for the next kernel to start.
    for count in range(1, min(max(each, 2), 4) + 1):
        room = gpu.shared_share(count) - PIPELINE_BARRIER_BYTES
        steps = tile.taps * tile.span // tile.depth * (each if persistent else 1)
        stages = min(room // tile.stage_bytes(sizes.width), MAX_PIPELINE_STAGES, steps)
        sized = replace(tile, stages=stages, blocks_per_sm=count)
        roomy = stages >= min(steps, 3) and (persistent or tile.sum_bytes <= room)
        if roomy and sized.fits_registers(gpu, _column_registers(sizes) * persistent):
            yield sized


def _column_registers(sizes: Sizes) -> int:
    """What an epilogue needs beyond the usual, for the operands of one run of columns."""
    return min(5 * sizes.column_width // 2, 40) * (sizes.column_width > HELD_COLUMN_BYTES)


def _row_cycles(tile: Tile, sizes: Sizes, c: HopperCosts) -> float:
    """TMA takes longer over a row that straddles two cache lines, and over part of a sector."""
    length, alignment = tile.depth * sizes.width, gcd(sizes.k * sizes.width, 128)
    straddling = max(length - alignment, 0) / 128
    return (
        c.row + c.row_byte * length + straddling * (c.split_row + c.split_sector * (alignment < 32))
    )


def costs_for(unit: str, gpu: Gpu) -> HopperCosts:
    fitted = costs_of(gpu)
    if unit in (WGMMA_INT8.name, WGMMA_FP8.name):
        return fitted.hopper_bytes
    return fitted.hopper_3xtf32 if unit == TF32X3 else fitted.hopper


def cycles(tile: Tile, sizes: Sizes, gpu: Gpu, costs: HopperCosts | None = None) -> float:
    c = costs or costs_for(tile.unit, gpu)
    parts = ceil_div(sizes.t, tile.taps) * ceil_div(sizes.k, tile.span)
    blocks = sizes.g * ceil_div(sizes.m, tile.rows) * ceil_div(sizes.n, tile.columns) * parts
    each = ceil_div(blocks, gpu.blocks_at_once(tile.blocks_per_sm, parts) // tile.blocks_per_sm)
    together = min(each, tile.blocks_per_sm)
    steps, area = tile.taps * tile.span // tile.depth, tile.rows * tile.columns
    weights = tile.weight_bytes(sizes.width)
    tensor = c.tensor * area * tile.depth / UNITS[tile.unit].peak
    changing = _PROLOGUE_WORK * tile.rows * tile.depth / 128 * (tile.unit == PROLOGUE)
    busy = soft_max(
        tensor,
        changing,
        c.shared * tile.shared_traffic(sizes.width) / 128,
        weights / c.bandwidth + tile.rows * _row_cycles(tile, sizes, c),
        power=6,
    )
    pause = c.blocking_step * (tile.unit in (TF32X3, PROLOGUE)) + changing / tile.groups
    waiting = c.latency / tile.stages * (steps > tile.stages)
    alone = soft_max(tensor / tile.groups * c.lone + pause, c.step, waiting)
    ending = c.epilogue_start + c.epilogue * area * max(sizes.result_width, 2) / tile.groups
    if sizes.operand_width:
        early = tile.loads_early(gpu, sizes.operand_width)
        ending += (
            (c.early_operand if early else c.late_operand)
            * area
            * sizes.operand_width
            / tile.groups
        )
    if parts > 1:
        ending = c.epilogue_start + c.combine * area / tile.groups + c.latency * (each > together)
        ending += c.cluster + c.cluster_part * parts * blocks / gpu.multiprocessors
    # Beside products of bytes, the epilogue's instructions can be the limit.
    issuing = area * sizes.instructions / _ISSUED * (sizes.width == 1)
    ending = max(ending, c.epilogue_start + issuing)
    # A block alternates between its steps and its ending; others on the multiprocessor fill in.
    rounds = ceil_div(each, together)
    serial = rounds * (steps * max(busy, alone) + ending)
    shared = each * max(steps * busy, issuing)
    total = soft_max(serial, shared, power=2 * c.overlap) if together > 1 else serial
    if tile.unit == SPARSE:  # whose steps are short enough for L2 to be the limit
        total = max(total, blocks * steps * tile.input_bytes(sizes.width) / _L2_BYTES_PER_CYCLE)
    crowded = tile.stages * tile.stage_bytes(sizes.width) * together > gpu.shared_share(2)
    extra = weights / (tile.columns * tile.depth) - sizes.width  # for each weight
    dram = (
        c.dram
        * (sizes.moved + extra * sizes.g * sizes.n * sizes.t * sizes.k)
        / DRAM_BYTES_PER_CYCLE
    )
    return c.launch + c.crowded_launch * crowded + soft_max(total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    tile = Tile.of(config)
    extents = matrix.extents
    # A block with whole sums finishes them from registers, and goes on to another tile.
    persists = tile.taps >= extents["t"] and tile.span >= extents["k"]
    b = NestBuilder(matrix, tile.groups * WARP_GROUP)
    b.nest.blocks_per_sm = IntAttr(tile.blocks_per_sm)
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
                b.copy(view, b.buffer(["g", "t", dim, "k"], "shared", format_of(view), hint), True)
                for view, dim, hint in zip(b.inputs, "mn", ("a_tile", "b_tile"), strict=True)
            ]
            if tile.unit == PROLOGUE:
                with b.loop("m", 1, "thread"), b.loop("k", prologue_lanes(tile.depth), "thread"):
                    operands = [in_registers(b, x) for x in b.prologue_operands]
                    b.prologue([tiles[0], *operands], tiles[0])
            b.leaf(tiles, accumulator, tile.unit)
        with b.inside(reduction.epilogue):
            if not persists:
                tile_epilogue(b, accumulator)
            else:
                # A thread holds pairs of columns. Reordered weights give it longer runs.
                wide = is_weight(matrix.inputs[1]) and columns_are_contiguous(matrix)
                lanes = CHUNK_BYTES // width(format_of(matrix.result_type)) if wide else 2
                lanes = max(gcd(lanes, tile.columns // 4, lcm(extents["n"], 8)), 2)
                if tile.unit == SPARSE:
                    lanes = tile.columns // tile.groups // 32
                with b.loop("m", 1, "thread"), b.loop("n", lanes, "thread"):
                    add_epilogue(b, [in_registers(b, accumulator)])
    return b.nest
