"""Direct sparse convolution. A lane is an output position, and inputs come from shared memory.

TILED keeps the non-zeros as data, and deals the filters to the warps by their counts. BLOCKED
keeps a block of filters' sums in registers, and has one instruction for each non-zero, so that an
input is loaded once for the whole block.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.passes.gpu.family import (
    DRAM_BYTES_PER_CYCLE,
    RESIDENT,
    Candidate,
    Config,
    ceil_div,
    round_up,
    soft_max,
)
from accc.passes.gpu.matrix import Sizes, columns_are_contiguous, finish_tile, grid, spans
from accc.passes.gpu.planes import Plane
from accc.passes.thread_tiling import finish, in_registers, store_lanes
from accc.targets.gpu import WARP, Gpu

TILED, BLOCKED = "sparse_tiled", "sparse_blocked"

# TILED's non-zeros travel in packets of this many, with 16-bit places.
PACKET_ENTRIES, PACKET_BYTES, MAX_PLACE = 5, 32, (1 << 16) - 1
# The registers that a thread of BLOCKED needs beside its sums and its taps' addresses.
SPARE_REGISTERS = 22
MAX_STAGES, BARRIER_BYTES = 8, 128


def blocks_of_each(filter_blocks: int, tiles: int, resident: int, gpu: Gpu) -> int:
    """How many of BLOCKED's thread blocks share the tiles of one block of filters."""
    most = max(gpu.multiprocessors * resident // filter_blocks, 1)
    return ceil_div(tiles, ceil_div(tiles, most))


def packets_bound(columns: int, depth: int, taps: int, warps: int) -> int:
    """The most bytes that one step's packets can take, whatever the weights."""
    return (
        round_up(columns, warps) * ceil_div(depth * taps, PACKET_ENTRIES) + warps
    ) * PACKET_BYTES


@dataclass(frozen=True)
class Costs:
    """The constants of the estimates, in cycles. `benchmarks/gpu_fit.py` fits them."""

    launch: float = 5500
    issue: float = 1.15
    load: float = 1.2
    fetch: float = 5.0
    miss: float = 1.0
    queue: float = 25
    strided: float = 1.7
    stream: float = 0.4
    cache: float = 12000
    store: float = 0.04
    copier: float = 14
    copy: float = 4
    barrier: float = 6
    dram: float = 0.9
    tiled_launch: float = 1520
    tiled_load: float = 1.6
    tiled_packet: float = 2.35
    tiled_chain: float = 43.2
    tiled_copy: float = 4.92
    tiled_bandwidth: float = 21
    tiled_idle: float = 2.1
    tiled_step: float = 1150
    tiled_finish: float = 32.6
    tiled_combine: float = 0.353
    tiled_cluster: float = 3740


def blocked_candidates(matrix: Operator, density: float, gpu: Gpu) -> Iterator[Candidate]:
    sizes, plane = Sizes.of(matrix), Plane.of(matrix.inputs[0], matrix.extents, padded=False)
    if plane is None:
        return
    counts = (ceil_div(sizes.n, most) for most in (8, 16, 24, 28, 32, 36, 40, 44, 48, 56, 64))
    widths = {round_up(ceil_div(sizes.n, count), 4) for count in counts}
    copying = (1, 2, 4) if plane.lanes * plane.interleaved < 4 or sizes.t == 1 else (1, 2)
    for columns, resident, copiers in product(sorted(widths), (1, 2), copying):
        filters = sizes.g * ceil_div(sizes.n, columns)
        # Rows that give every thread block the same number of tiles.
        share = max(gpu.multiprocessors * resident // filters, 1)
        rounds = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
        heights = {round_up(ceil_div(sizes.m, share * tiles), WARP) for tiles in rounds}
        needed = columns + sizes.t + SPARE_REGISTERS
        fitting = [
            rows
            for rows in range(
                WARP, min(sizes.m + WARP, 1024 // resident - copiers * WARP + 1), WARP
            )
            if needed <= gpu.registers(rows + copiers * WARP, resident)
        ]
        for rows in sorted({*fitting[-1:], *sorted(heights & {*fitting})[-3:]}):
            channels = (gpu.shared_share(resident) - BARRIER_BYTES) // (plane.pitch(rows) * 4)
            depth = min(max(144 // sizes.t, 1), 32, sizes.k, channels // 3 or channels // 2)
            depth = min(round_up(depth, plane.least_depth), channels // 2)
            depth -= depth % plane.least_depth
            if depth:
                stages = min(channels // depth, 3, ceil_div(sizes.k, depth))
                shape = {"rows": rows, "columns": columns, "depth": depth, "stages": stages}
                config = {"kernel": "blocked", **shape, "resident": resident, "copiers": copiers}
                yield Candidate(config, blocked_cycles(config, sizes, plane, density, gpu))


def blocked_cycles(
    config: Config,
    sizes: Sizes,
    plane: Plane,
    density: float,
    gpu: Gpu,
    c: Costs = Costs(),
) -> float:
    rows, columns, resident = config["rows"], config["columns"], config["resident"]
    filters, tiles = sizes.g * ceil_div(sizes.n, columns), ceil_div(sizes.m, rows)
    share = blocks_of_each(filters, tiles, resident, gpu)
    each, warps = ceil_div(filters * share, gpu.multiprocessors), rows // WARP
    together, length = min(each, resident), plane.window(rows).length
    each_load = plane.interleaved
    loads = sizes.k * sizes.t / each_load * (1 - (1 - density) ** (columns * each_load))
    copies = sizes.k * ceil_div(length, plane.lanes * WARP) / each_load
    instructions = loads + sizes.k * sizes.t * columns * density + 6 * columns + 15 * sizes.t
    instructions += c.barrier * ceil_div(sizes.k, config["depth"])
    # Straight code runs no faster than it is fetched: from a cache if all of it fits, or else from
    # L2, where it queues behind the inputs.
    cached = 1 / (1 + (instructions * filters / c.cache) ** 4)
    traffic = sizes.k * length * sizes.width
    fetch = c.fetch * instructions + (1 - cached) * (c.miss * instructions + traffic / c.queue)
    busy = soft_max(
        c.issue * instructions * ceil_div(warps * together, 4),
        together
        * (c.load * loads * each_load * warps * _conflicts(plane) ** c.strided + c.copy * copies),
        c.copier * copies / config["copiers"],
        fetch * (1 + c.stream * (together - 1) * (1 - cached)),
        power=8,
    )
    # Where the channels are last, a thread on its own writes half of a sector at a time.
    alone = sizes.channels_last and columns % 16 != 0
    ending = c.store * rows * columns * (sizes.result_width + sizes.extra_width) * (1 + 3 * alone)
    total = ceil_div(tiles, share) * (busy + ending)
    dram = c.dram * _activation_bytes(sizes) / DRAM_BYTES_PER_CYCLE
    return c.launch + soft_max(ceil_div(each, together) * total, dram)


def _conflicts(plane: Plane) -> int:
    """A stride puts several lanes on one bank."""
    return min((c for _, c in plane.axes[-1].row.terms), default=1) if plane.axes else 1


def _activation_bytes(sizes: Sizes) -> int:
    return sizes.moved - sizes.g * sizes.n * sizes.t * sizes.k * sizes.width


def tiled_candidates(matrix: Operator, density: float, gpu: Gpu) -> Iterator[Candidate]:
    sizes, plane = Sizes.of(matrix), Plane.of(matrix.inputs[0], matrix.extents, padded=True)
    if plane is None:
        return
    for rows in (32, 64, 128, 256):
        pitch = plane.pitch(rows)
        for columns, warps in ((8, 8), (16, 8), (16, 16), (32, 8), (32, 16), (64, 16), (128, 16)):
            if rows >= max(2 * sizes.m, 64) or columns >= max(2 * sizes.n, 16):
                continue
            tiles = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns)
            most = min(gpu.cluster_blocks, max(4 * gpu.multiprocessors // tiles, 1))
            for parts in (count for count in (1, 2, 4, 8) if count <= most):
                depth = ceil_div(sizes.k, parts)
                room = gpu.shared_bytes - columns * (rows + 4) * 4
                while depth and (
                    depth * pitch > MAX_PLACE
                    or depth * pitch * 4 + packets_bound(columns, depth, sizes.t, warps)
                    > room // (1 if depth * parts >= sizes.k else 2)
                ):
                    depth = ceil_div(depth, 2) if depth > 1 else 0
                if depth and (span := spans(sizes.k, depth, parts).get(parts)):
                    shape = {"rows": rows, "columns": columns, "depth": depth, "span": span}
                    config = {"kernel": "tiled", **shape, "warps": warps}
                    yield Candidate(config, tiled_cycles(config, sizes, plane, density, gpu))


def tiled_cycles(
    config: Config,
    sizes: Sizes,
    plane: Plane,
    density: float,
    gpu: Gpu,
    c: Costs = Costs(),
) -> float:
    rows, columns, depth, span = (config[key] for key in ("rows", "columns", "depth", "span"))
    parts, steps, warps = ceil_div(sizes.k, span), span // depth, config["warps"]
    blocks = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns) * parts
    each, length = ceil_div(blocks, gpu.multiprocessors), plane.window(rows).length
    packets = columns * (depth * sizes.t * density / PACKET_ENTRIES + 0.4)
    footprint = min(steps, 2) * (depth * length * 4 + packets * PACKET_BYTES) + rows * columns * 4
    together = max(min(each, int(gpu.shared_bytes / (footprint + 1024)), 32 // warps), 1)
    gathers = PACKET_ENTRIES * rows // WARP * (1 + (sizes.t > 1) * 0.3) * _conflicts(plane)
    busy = packets * (c.tiled_load * gathers + c.tiled_packet)
    busy += c.tiled_copy * depth * length / WARP + packets * PACKET_BYTES / c.tiled_bandwidth
    alone = steps * (c.tiled_step + c.tiled_chain * packets / warps)
    alone += c.tiled_finish * rows * columns / (warps * WARP) + c.tiled_cluster * (parts > 1)
    rounds = ceil_div(blocks, gpu.blocks_at_once(together, parts))
    total = soft_max(each * steps * busy, rounds * alone, power=1.5)
    total += c.tiled_combine * rows * columns * each * (parts > 1)
    total *= c.tiled_idle if sizes.m < WARP else 1
    weights = sizes.g * sizes.n * sizes.t * sizes.k * density * PACKET_BYTES / PACKET_ENTRIES
    dram = c.dram * (_activation_bytes(sizes) + weights) / DRAM_BYTES_PER_CYCLE
    return c.tiled_launch + soft_max(total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    blocked, rows = config["kernel"] == "blocked", config["rows"]
    b = NestBuilder(matrix, rows + config["copiers"] * WARP if blocked else config["warps"] * WARP)
    if blocked:
        b.nest.attributes[RESIDENT] = program.to_attribute(config["resident"])
    fastest = "n" if columns_are_contiguous(matrix) else "m"
    span = config.get("span", matrix.extents["k"])
    with grid(b, {"g": 1, "n": config["columns"], "m": rows, "k": span}):
        accumulator = b.buffer("gnm", "registers" if blocked else "shared", "float32", "acc")
        reduction = b.accumulate(accumulator)
        stages = config.get("stages", 2)
        with b.inside(reduction.body), b.loop("k", config["depth"], "pipelined", stages):
            view, weights = b.inputs
            tile = b.copy(view, b.buffer_like(view, "shared"), True)
            b.leaf([tile, weights], accumulator, BLOCKED if blocked else TILED)
        with b.inside(reduction.finish):
            if not blocked:
                finish_tile(b, accumulator, fastest)
            else:
                lanes = gcd(store_lanes(matrix), matrix.extents["n"], config["columns"])
                trades = fastest == "n" and lanes == 4 and config["columns"] % 16 == 0
                kind = "thread" if trades else "unrolled"
                with b.loop("m", 1, "thread"), b.loop("n", lanes, kind):
                    finish(b, [in_registers(b, accumulator)])
    return b.nest
