"""Tensor-core products whose threads copy the operands themselves. They run from sm_80 on."""

from collections.abc import Iterator
from itertools import product

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree.operator import NestBuilder, Operator, fused_dims
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config
from accc.passes.cuda.matrix import Sizes, grid, spans, tile_epilogue
from accc.runtime.formats import INTEGERS, width
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import Gpu

# Bytes of the reduction that one pipeline stage holds for each row.
_ROW_BYTES = 128

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (64, 32), (32, 64), (32, 32))
# Multiply-accumulates that one multiprocessor sustains in a cycle.
_RATES = {"wgmma": 1800, "mma": 1100, "mma_tf32": 450, "mma_3xtf32": 140}
_RATES |= {"mma_int8": 2200, "mma_fp8": 2200}
_LOAD_BYTES_PER_CYCLE = 40
_LOAD_LATENCY = 900
_BLOCK_START = 1500
_CLUSTER_SYNC = 900
_LAUNCH = 2500


def unit_for(format: str, gpu: Gpu, tf32: bool) -> str:
    if format == "float32":
        return "mma_tf32" if tf32 else "mma_3xtf32"
    if width(format) == 1:
        return "mma_int8" if format in INTEGERS else "mma_fp8"
    return "wgmma" if gpu.has_wgmma else "mma"


def candidates(sizes: Sizes, unit: str, gpu: Gpu) -> Iterator[Candidate]:
    k, size = sizes.t * sizes.k, sizes.width
    depth = _ROW_BYTES // size
    while depth * size > 32 and depth >= 2 * k:
        depth //= 2
    cuts = spans(k, depth, gpu.cluster_blocks).items()
    for (rows, columns), (parts, span) in product(_TILES, cuts):
        if (unit == "mma_3xtf32" and rows * columns > 8192) or (unit == "wgmma" and rows < 64):
            continue
        steps, stage_bytes = span // depth, (rows + columns) * depth * size
        blocks = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns) * parts
        each = ceil_div(blocks, gpu.multiprocessors)
        # Two blocks on a multiprocessor hide each other's barriers and epilogues.
        budget = gpu.shared_share(min(each, 2))
        stages = max(2, min(steps + 1, budget // stage_bytes, 4 if each > 1 else 6))
        footprint = max(stages * stage_bytes, rows * (columns + 8) * 4) + 1024
        together = max(1, min(each, gpu.shared_bytes // footprint, 4))
        step = max(rows * columns * depth / _RATES[unit], stage_bytes / _LOAD_BYTES_PER_CYCLE)
        busy = steps * step + rows * columns / 16 * (1 + (parts > 1))
        waiting = _BLOCK_START + steps * _LOAD_LATENCY / (stages - 1) + _CLUSTER_SYNC * (parts > 1)
        cycles = each * busy + ceil_div(each, together) * waiting / together
        config = {"rows": rows, "columns": columns, "depth": depth, "span": span, "stages": stages}
        yield Candidate(
            {"kernel": "staged", "unit": unit, **config},
            _LAUNCH + max(cycles, sizes.moved / DRAM_BYTES_PER_CYCLE),
        )


def build(matrix: Operator, config: Config) -> lt.NestOp:
    operator = fused_dims(matrix, {dim: [dim] for dim in "gmn"}, {"k": ["t", "k"]})
    rows = config["rows"]
    b = NestBuilder(operator, max(2 * rows, 128))
    with grid(b, {"g": 1, "m": rows, "n": config["columns"], "k": config["span"]}):
        accumulator = b.buffer("gmn", "shared", operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"], "pipelined", config["stages"]):
            tiles = [
                b.copy(view, b.buffer(["g", dim, "k"], "shared", format_of(view), hint), True)
                for view, dim, hint in zip(b.inputs, "mn", ("a_tile", "b_tile"), strict=True)
            ]
            b.leaf(tiles, accumulator, config["unit"])
        with b.inside(reduction.epilogue):
            tile_epilogue(b, accumulator)
    return b.nest
