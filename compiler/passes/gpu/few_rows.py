"""TILED for a product with few rows, such as a fully connected layer at batch 1.

There are too few positions for a warp's lanes, so a team of lanes shares each filter's non-zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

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
from accc.passes.gpu.matrix import Sizes, finish_tile, grid
from accc.passes.gpu.tiled import MAX_PLACE, PACKET_BYTES, PACKET_ENTRIES
from accc.targets.gpu import WARP, Gpu

UNIT = "sparse_few_rows"

ROWS = (1, 2, 4, 8)
_MOST_ROWS = 64


def sums_start(rows: int, inputs: int) -> int:
    """In floats. The sums follow a step's inputs in shared memory, and start on a vector."""
    return round_up(inputs * rows, 4)


def shared_bytes(rows: int, columns: int, inputs: int) -> int:
    return (sums_start(rows, inputs) + columns * rows) * 4


def candidates(matrix: Operator, density: float, gpu: Gpu) -> Iterator[Candidate]:
    sizes = Sizes.of(matrix)
    for rows, team in product(ROWS if sizes.m <= _MOST_ROWS else (), (4, 8, 16, 32)):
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


@dataclass(frozen=True)
class Costs:
    """The constants of the estimate, in cycles. `benchmarks/gpu_fit.py` fits them."""

    launch: float = 948
    step: float = 594
    fill: float = 3
    fill_round: float = 20.2
    gather: float = 2.39
    packet: float = 27
    round: float = 423
    finish: float = 30.1
    dram: float = 0.8  # not fitted: the weights of a layer that is timed alone stay in L2


def cycles(config: Config, sizes: Sizes, density: float, gpu: Gpu, c: Costs = Costs()) -> float:
    rows, columns, team = config["rows"], config["columns"], config["team"]
    steps, inputs = ceil_div(sizes.k, config["depth"]), config["depth"] * sizes.t
    blocks = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns)
    each, threads = ceil_div(blocks, gpu.multiprocessors), columns * team
    room = gpu.shared_bytes // (shared_bytes(rows, columns, inputs) + 1024)
    together = max(min(each, room, 1024 // threads), 1)
    rounds = (inputs * density / PACKET_ENTRIES + 0.5) / team + 0.7
    busy = c.fill * rows * inputs / WARP
    busy += rounds * threads / WARP * (c.packet + c.gather * PACKET_ENTRIES * rows)
    alone = steps * (c.step + c.fill_round * rows * inputs / threads + c.round * rounds)
    alone += c.finish * rows
    total = soft_max(each * steps * busy, ceil_div(each, together) * alone, power=2)
    weights = sizes.g * sizes.n * sizes.t * sizes.k * density * PACKET_BYTES / PACKET_ENTRIES
    dram = c.dram * (sizes.activation_bytes + weights) / DRAM_BYTES_PER_CYCLE
    return c.launch + soft_max(total, dram)


def build(matrix: Operator, config: Config) -> lt.NestOp:
    b = NestBuilder(matrix, config["columns"] * config["team"])
    b.nest.attributes[RESIDENT] = program.to_attribute(1024 // (config["columns"] * config["team"]))
    with grid(b, {"g": 1, "n": config["columns"], "m": config["rows"]}):
        accumulator = b.buffer("gmn", "shared", "float32", "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"]):
            view, weights = b.inputs
            tile = b.copy(view, b.buffer("gtkm", "shared", matrix.inputs[0].format, "a_tile"))
            b.leaf([tile, weights], accumulator, UNIT)
        with b.inside(reduction.finish):
            finish_tile(b, accumulator)
    return b.nest
