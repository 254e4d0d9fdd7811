"""Counts what commands do, and estimates time and energy from a target's figures."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.looptree.geometry import Ranges
from accc.runtime.integers import ceil_div
from accc.targets.npu.chip import array_dims
from accc.targets.npu.settings import NpuSettings, array_shape


@dataclass
class Usage:
    """`chip_bytes` are read or written in the memories on chip. `cycles` are of computing."""

    instructions: int = 0
    dram_bytes: int = 0
    chip_bytes: int = 0
    cycles: int = 0

    def add(self, other: "Usage") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def cycles_of(op: accel.InvokeOp, ranges: Ranges, array: tuple[int, int]) -> int:
    """A product takes a cycle for each block of the array's shape, filled or not. The vector unit
    has a lane for each column."""
    used = frozenset().union(*(lt.tile_op(tile).used_dims for tile in op.operands))
    sizes, ones = {dim: ranges.sizes[dim] for dim in used}, np.ones(ranges.count, np.int64)
    if op.instruction.data != "mac":
        return int((ceil_div(prod(sizes.values(), start=ones), array[1])).sum())
    second = lt.tile_op(op.inputs[1]).used_dims
    spans = array_dims(dict(op.nest.dims.data), op.nest.reduced, second)
    sizes |= {
        d: ceil_div(sizes[d], n) for d, n in zip(spans, array, strict=True) if d in sizes and d
    }
    return int(prod(sizes.values(), start=ones).sum())


def estimate(usage: Usage, macs: int, settings: NpuSettings) -> dict[str, Any]:
    """A layer's entry in the report. Transfers overlap computing only with double buffers."""
    times = (
        usage.cycles / (settings.clock * 1e6),
        usage.dram_bytes / (settings.bandwidth * 1e9),
    )
    picojoules = usage.dram_bytes * settings.dram_energy + macs * settings.mac_energy
    picojoules += usage.chip_bytes * settings.buffer_energy
    return {
        "dram_bytes": usage.dram_bytes,
        "instructions": usage.instructions,
        "seconds": max(times) if settings.double_buffer else sum(times),
        "joules": picojoules * 1e-12,
    }


def roofline(settings: NpuSettings) -> dict[str, Any]:
    return {
        "macs_per_second": prod(array_shape(settings.array)) * settings.clock * 1e6,
        "bytes_per_second": settings.bandwidth * 1e9,
        "basis": "modelled",
    }
