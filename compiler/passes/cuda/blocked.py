"""BLOCKED, the direct sparse convolution with an instruction for each non-zero.

A thread is an output position, and keeps a block of filters' sums in registers, so that it loads an
input from shared memory once for the whole block.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr
from accc.dialects.looptree.operator import NestBuilder, Operator, in_registers
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, columns_are_contiguous, grid
from accc.passes.looptree.thread_tiling import add_epilogue, store_lanes
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.costs import BlockedCosts, costs_of
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.planes import Plane
from accc.targets.cuda.sparse import (
    BARRIER_BYTES,
    SPARE_REGISTERS,
    blocks_of_each,
    boxes_of,
    is_multicast,
)
from accc.targets.cuda.units import SPARSE_BLOCKED


def candidates(matrix: Operator, density: float, gpu: Gpu) -> Iterator[Candidate]:
    sizes, plane = Sizes.of(matrix), Plane.of(matrix.inputs[0], matrix.extents, padded=False)
    if plane is None:
        return
    counts = (ceil_div(sizes.n, most) for most in (8, 16, 24, 28, 32, 36, 40, 44, 48, 56, 64))
    widths = {round_up(ceil_div(sizes.n, count), 4) for count in counts}
    widths |= {round_up(width, 16) for width in widths if sizes.channels_last}
    copying = (1, 2, 4) if plane.lanes * plane.interleaved < 4 or sizes.t == 1 else (1, 2)
    for columns, blocks_per_sm, copiers in product(sorted(widths), (1, 2), copying):
        team = {"columns": columns, "resident": blocks_per_sm, "copiers": copiers}
        for rows in _heights(team, sizes, gpu):
            shape = {"kernel": "blocked", "rows": rows, **team}
            for depth, stages in _rings(shape, sizes, plane, gpu).items():
                config = {**shape, "depth": depth, "stages": stages}
                yield Candidate(config, cycles(config, sizes, plane, density, gpu))


def _heights(team: Config, sizes: Sizes, gpu: Gpu) -> list[int]:
    """The most rows that fit, and some that give every thread block the same number of tiles."""
    blocks_per_sm, copying = team["resident"], team["copiers"] * WARP
    filters = sizes.g * ceil_div(sizes.n, team["columns"])
    share = max(gpu.multiprocessors * blocks_per_sm // filters, 1)
    rounds = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    even = {round_up(ceil_div(sizes.m, share * tiles), WARP) for tiles in rounds}
    needed = team["columns"] + sizes.t + SPARE_REGISTERS
    heights = range(WARP, min(sizes.m + WARP, 1024 // blocks_per_sm - copying + 1), WARP)
    fitting = [rows for rows in heights if needed <= gpu.registers(rows + copying, blocks_per_sm)]
    return sorted({*fitting[-1:], *sorted(even & {*fitting})[-3:]})


def _rings(shape: Config, sizes: Sizes, plane: Plane, gpu: Gpu) -> dict[int, int]:
    """The stages for each useful depth of a step."""
    room, rings = gpu.shared_share(shape["resident"]) - BARRIER_BYTES, dict[int, int]()
    if gpu.has_tma and shape["copiers"] == 1:
        for depth in (32, 16, 24, 12, 8):  # TMA is fastest with the first two
            if len(rings) < 2 and (boxes := plane.boxes(shape["rows"], depth)):
                stages = min(room // boxes.stage_bytes, 4, sizes.k // depth)
                rings |= {depth: stages} if stages >= 2 else {}
    channels = room // (plane.pitch(shape["rows"]) * 4)
    depth = min(max(144 // sizes.t, 1), 32, sizes.k, channels // 3 or channels // 2)
    depth = min(round_up(depth, plane.least_depth), channels // 2)
    depth -= depth % plane.least_depth
    return ({depth: min(channels // depth, 3, ceil_div(sizes.k, depth))} if depth else {}) | rings


def cycles(
    config: Config,
    sizes: Sizes,
    plane: Plane,
    density: float,
    gpu: Gpu,
    costs: BlockedCosts | None = None,
) -> float:
    c = costs or costs_of(gpu).blocked
    rows, columns, blocks_per_sm = config["rows"], config["columns"], config["resident"]
    filters, tiles = sizes.g * ceil_div(sizes.n, columns), ceil_div(sizes.m, rows)
    share = blocks_of_each(filters, tiles, blocks_per_sm, gpu)
    each, warps = ceil_div(filters * share, gpu.multiprocessors), rows // WARP
    together, length = min(each, blocks_per_sm), plane.window(rows).length
    steps, each_load = ceil_div(sizes.k, config["depth"]), plane.interleaved
    loads = sizes.k * sizes.t / each_load * (1 - (1 - density) ** (columns * each_load))
    instructions = loads + sizes.k * sizes.t * columns * density + 6 * columns + 15 * sizes.t
    instructions += c.barrier * steps
    # What the copies take of shared memory's time, and of the copiers'.
    ring = config["depth"], config["stages"], config["copiers"], gpu.shared_share(blocks_per_sm)
    bandwidth, queue = c.bandwidth, c.queue
    if boxes := boxes_of(plane, rows, *ring, gpu):
        writing, copying = c.box_row * steps * length, c.tma_row * steps * length * together
        if boxes.swizzle:  # each load then needs an address of its own
            instructions += loads
            copying *= c.swizzled_row
        if boxes.swizzle and plane.conflicts == 1:  # with a stride, L2 is the limit, and not TMA
            bandwidth, queue = c.swizzled_bandwidth, c.swizzled_queue
    else:
        copies = sizes.k * ceil_div(length, plane.lanes * WARP) / each_load
        writing = copies * (c.copy if each_load == 1 else c.interleaved_copy)
        copying = c.copier * copies / config["copiers"]
    # Straight code runs no faster than it is fetched: from a cache if all of it fits, or else from
    # L2, where it queues behind the inputs.
    cached = 1 / (1 + (instructions * filters / c.cache) ** 4)
    traffic: float = sizes.k * length * sizes.width
    if each_load > 1:  # a step takes a short piece of each position, perhaps across sectors
        traffic += steps * length * (c.piece + c.split_piece * (config["depth"] % 8 != 0))
    miss, nonzeros = c.miss, density * columns * sizes.t * config["depth"]
    if is_multicast(boxes, config["depth"], nonzeros, ceil_div(sizes.n, columns)):
        miss, traffic = miss * c.multicast_miss, traffic * c.multicast_traffic
    fetch = c.fetch * instructions + (1 - cached) * (miss * instructions + traffic / queue)
    busy = soft_max(
        c.issue * instructions * ceil_div(warps * together, 4),
        together * (c.load * loads * each_load * warps * plane.conflicts**c.strided + writing),
        copying,
        together * traffic / bandwidth,
        fetch * (1 + c.stream * (together - 1) * (1 - cached)),
        power=6,
    )
    # Where the channels are last, a thread on its own writes half of a sector at a time.
    alone = sizes.channels_last and columns % 16 != 0
    ending = c.store * sizes.result_width * (1 + c.scattered_store * alone)
    ending += c.operand * sizes.operand_width * (1 + alone)
    total = ceil_div(tiles, share) * (busy + ending * rows * columns)
    dram = c.dram * sizes.activation_bytes / DRAM_BYTES_PER_CYCLE
    return c.launch + soft_max(ceil_div(each, together) * total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    rows, columns = config["rows"], config["columns"]
    b = NestBuilder(matrix, rows + config["copiers"] * WARP)
    b.nest.blocks_per_sm = IntAttr(config["resident"])
    with grid(b, {"g": 1, "n": columns, "m": rows}):
        accumulator = b.buffer("gnm", "registers", "float32", "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"], "pipelined", config["stages"]):
            view, weights = b.inputs
            tile = b.copy(view, b.buffer_like(view, "shared"), True)
            b.leaf([tile, weights], accumulator, SPARSE_BLOCKED.name)
        lanes = gcd(store_lanes(matrix), matrix.extents["n"], columns)
        trades = columns_are_contiguous(matrix) and lanes == 4 and columns % 16 == 0
        with (
            b.inside(reduction.epilogue),
            b.loop("m", 1, "thread"),
            b.loop("n", lanes, "thread" if trades else "unrolled"),
        ):
            add_epilogue(b, [in_registers(b, accumulator)])
    return b.nest
