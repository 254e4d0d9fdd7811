"""TILED for a product with few rows, such as a fully connected layer at batch 1.

There are too few positions for a warp's lanes, so a team of lanes shares each filter's non-zeros.
"""

from collections.abc import Iterator
from itertools import product

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, grid, tile_epilogue
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.costs import FewRowsCosts, costs_of
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.packets import MAX_PLACE, PACKET_BYTES, PACKET_ENTRIES
from accc.targets.cuda.sparse import FEW_ROWS, few_rows_bytes, lanes_in_step
from accc.targets.cuda.units import SPARSE_FEW_ROWS

_MOST_ROWS = 64


def candidates(matrix: Operator, density: float, gpu: Gpu) -> Iterator[Candidate]:
    sizes = Sizes.of(matrix)
    for rows, team in product(FEW_ROWS if sizes.m <= _MOST_ROWS else (), (4, 8, 16, 32)):
        if rows >= 2 * sizes.m:
            continue
        shares = gpu.multiprocessors / (sizes.g * ceil_div(sizes.m, rows))
        even = (ceil_div(sizes.n, max(int(shares * each), 1)) for each in (0.5, 1, 2, 4))
        for columns in sorted({min(round_up(x, WARP // team), 1024 // team) for x in even}):
            most = min(gpu.shared_bytes // (rows * 4) - columns - 3, MAX_PLACE + 1) // sizes.t
            if most:
                depth = ceil_div(sizes.k, ceil_div(sizes.k, most))
                shape = {"rows": rows, "columns": columns, "depth": depth, "team": team}
                config = {"kernel": "few_rows", **shape}
                yield Candidate(config, cycles(config, sizes, density, gpu))


def cycles(
    config: Config, sizes: Sizes, density: float, gpu: Gpu, costs: FewRowsCosts | None = None
) -> float:
    c = costs or costs_of(gpu).few_rows
    rows, columns, team = config["rows"], config["columns"], config["team"]
    steps, inputs = ceil_div(sizes.k, config["depth"]), config["depth"] * sizes.t
    blocks = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns)
    each, threads = ceil_div(blocks, gpu.multiprocessors), columns * team
    room = gpu.shared_bytes // (few_rows_bytes(rows, columns, inputs) + 1024)
    together = max(min(each, room, 1024 // threads), 1)
    rounds = (inputs * density / PACKET_ENTRIES + 0.5) / team + 0.7
    busy = c.fill * rows * inputs / WARP
    gather = c.gather + (c.ordered_gather - c.gather) * (lanes_in_step(rows, team) - 1) / 7
    busy += rounds * threads / WARP * (c.packet + gather * PACKET_ENTRIES * rows)
    alone = steps * (c.step + c.fill_round * rows * inputs / threads + c.round * rounds)
    alone += c.epilogue * rows
    total = soft_max(each * steps * busy, ceil_div(each, together) * alone, power=2)
    weights = sizes.g * sizes.n * sizes.t * sizes.k * density * PACKET_BYTES / PACKET_ENTRIES
    dram = c.dram * (sizes.activation_bytes + weights) / DRAM_BYTES_PER_CYCLE
    return c.launch + soft_max(total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    b = NestBuilder(matrix, config["columns"] * config["team"])
    b.nest.blocks_per_sm = IntAttr(1024 // (config["columns"] * config["team"]))
    with grid(b, {"g": 1, "n": config["columns"], "m": config["rows"]}):
        accumulator = b.buffer("gmn", "shared", "float32", "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"]):
            view, weights = b.inputs
            tile = b.copy(view, b.buffer("gtkm", "shared", matrix.inputs[0].format, "a_tile"))
            b.leaf([tile, weights], accumulator, SPARSE_FEW_ROWS.name)
        with b.inside(reduction.epilogue):
            tile_epilogue(b, accumulator)
    return b.nest
