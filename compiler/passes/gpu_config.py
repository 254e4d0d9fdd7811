"""Chooses the tile of a tensor-core product, by a rough model of its time in clock cycles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from accc.targets.gpu import Gpu

# Bytes of the reduction that one pipeline stage holds for each row.
ROW_BYTES = 128

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (64, 32))
# Multiply-accumulates that one multiprocessor sustains in a cycle.
_RATES = {"wgmma": 1800, "mma": 1100, "mma_tf32": 450, "mma_3xtf32": 140}
_LOAD_BYTES_PER_CYCLE = 40
_LOAD_LATENCY = 900
_BLOCK_START = 1500
_CLUSTER_SYNC = 900


@dataclass(frozen=True)
class MatrixConfig:
    """A block computes `rows` by `columns`, over `span` of the reduction, in steps of `depth`."""

    rows: int
    columns: int
    depth: int
    span: int
    stages: int
    threads: int


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def choose(
    sizes: Sequence[int], width: int, unit: str, gpu: Gpu, multiprocessors: int
) -> MatrixConfig:
    batch, m, n, k = sizes
    depth = ROW_BYTES // width
    while depth * width > 32 and depth >= 2 * k:
        depth //= 2
    ranked: list[tuple[float, int, MatrixConfig]] = []
    for (rows, columns), parts in product(_TILES, range(1, gpu.cluster_blocks + 1)):
        steps = _ceil(_ceil(k, depth), parts)
        if _ceil(k, steps * depth) != parts or (unit == "mma_3xtf32" and rows * columns > 8192):
            continue
        stage_bytes = (rows + columns) * depth * width
        per_processor = _ceil(batch * _ceil(m, rows) * _ceil(n, columns) * parts, multiprocessors)
        # Two blocks on a multiprocessor hide each other's barriers and epilogues.
        budget = gpu.shared_bytes // min(per_processor, 2) - 1024
        stages = max(2, min(steps + 1, budget // stage_bytes, 4 if per_processor > 1 else 6))
        footprint = max(stages * stage_bytes, rows * (columns + 8) * 4) + 1024
        together = max(1, min(per_processor, gpu.shared_bytes // footprint, 4))
        step = max(rows * columns * depth / _RATES[unit], stage_bytes / _LOAD_BYTES_PER_CYCLE)
        busy = steps * step + rows * columns / 16 * (1 + (parts > 1))
        waiting = _BLOCK_START + steps * _LOAD_LATENCY / (stages - 1) + _CLUSTER_SYNC * (parts > 1)
        cycles = per_processor * busy + _ceil(per_processor, together) * waiting / together
        config = MatrixConfig(rows, columns, depth, steps * depth, stages, 2 * rows)
        ranked.append((cycles, len(ranked), config))
    return min(ranked)[2]
