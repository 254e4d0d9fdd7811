"""TILED, the direct sparse convolution whose non-zeros are data.

A lane is an output position, and inputs come from shared memory. The filters are dealt to the warps
by their counts of non-zeros.
"""

from collections.abc import Iterator
from math import gcd

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.looptree.operator import NestBuilder, Operator, in_registers
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, columns_are_contiguous, grid, spans, tile_epilogue
from accc.passes.looptree.thread_tiling import add_epilogue, store_lanes
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.costs import TiledCosts, costs_of
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.packets import MAX_PLACE, PACKET_BYTES, PACKET_ENTRIES
from accc.targets.cuda.planes import Plane
from accc.targets.cuda.sparse import bands_of
from accc.targets.cuda.units import SPARSE_TILED


def packets_bound(columns: int, depth: int, taps: int, warps: int) -> int:
    """The most bytes that one step's packets can take, whatever the weights."""
    return (
        round_up(columns, warps) * ceil_div(depth * taps, PACKET_ENTRIES) + warps
    ) * PACKET_BYTES


def candidates(matrix: Operator, density: float, gpu: Gpu) -> Iterator[Candidate]:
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
                    yield Candidate(config, cycles(config, sizes, plane, density, gpu))


def cycles(
    config: Config,
    sizes: Sizes,
    plane: Plane,
    density: float,
    gpu: Gpu,
    costs: TiledCosts | None = None,
) -> float:
    c = costs or costs_of(gpu).tiled
    rows, columns, depth, span = (config[key] for key in ("rows", "columns", "depth", "span"))
    parts, steps, warps = ceil_div(sizes.k, span), span // depth, config["warps"]
    blocks = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns) * parts
    each, length = ceil_div(blocks, gpu.multiprocessors), plane.window(rows).length
    packets = columns * (depth * sizes.t * density / PACKET_ENTRIES + 0.4)
    room = (gpu.shared_bytes - rows * columns * 4) / min(steps, 2) - packets * PACKET_BYTES
    bands = bands_of(plane, rows, depth, room)
    tile = bands.count * bands.pitch if bands else depth * length
    footprint = min(steps, 2) * (tile * 4 + packets * PACKET_BYTES) + rows * columns * 4
    fitting = int(gpu.shared_bytes / (footprint + 1024))
    together = max(min(each, fitting, 32 // warps), 1)
    # Large clusters pile up where a multiprocessor has room for more than its share.
    spare = min(max(min(fitting, 64 // warps) - each, 0), 2) * (parts > 1 and each > 1)
    gathers = PACKET_ENTRIES * rows // WARP * (1 + c.conflict * (plane.passes(bands) - 1))
    busy = packets * (c.load * gathers + c.packet)
    busy += c.copy * depth * length / WARP + packets * PACKET_BYTES / c.bandwidth
    alone = steps * (c.step + c.chain * packets / warps)
    alone += c.epilogue * rows * columns / (warps * WARP) + c.cluster * (parts > 1)
    rounds = ceil_div(blocks, gpu.blocks_at_once(together, parts))
    total = soft_max((each + c.pile * spare * parts / 8) * steps * busy, rounds * alone, power=1.5)
    total += c.combine * rows * columns * each * (parts > 1)
    total *= c.idle if sizes.m < WARP else 1
    weights = sizes.g * sizes.n * sizes.t * sizes.k * density * PACKET_BYTES / PACKET_ENTRIES
    dram = c.dram * (sizes.activation_bytes + weights) / DRAM_BYTES_PER_CYCLE
    return c.launch + soft_max(total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    b = NestBuilder(matrix, config["warps"] * WARP)
    with grid(b, {"g": 1, "n": config["columns"], "m": config["rows"], "k": config["span"]}):
        accumulator = b.buffer("gnm", "shared", "float32", "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"], "pipelined", 2):
            view, weights = b.inputs
            tile = b.copy(view, b.buffer_like(view, "shared"), True)
            b.leaf([tile, weights], accumulator, SPARSE_TILED.name)
        with b.inside(reduction.epilogue):
            if columns_are_contiguous(matrix):
                _transposed_epilogue(b, accumulator, config["columns"])
            else:
                tile_epilogue(b, accumulator, "m")
    return b.nest


def _transposed_epilogue(b: NestBuilder, accumulator: SSAValue, columns: int) -> None:
    """A warp reads along the rows of the sums, and writes a whole sector of each position."""
    widest = store_lanes(b.operator)
    with (
        b.loop("n", min(2 * widest, columns), "thread"),
        b.loop("m", 1, "thread"),
        b.loop("n", gcd(widest, b.operator.extents["n"]), "thread"),
    ):
        add_epilogue(b, [in_registers(b, accumulator)])
