"""An analytical model of OpenCL kernels, from their arithmetic intensity and occupancy.

All configurations are estimated at once, as arrays with an entry for each. Estimates count clock
cycles on one compute unit. They rank configurations, and are not meant to predict times closely.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from accc.dialects import program
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.operator import Access, Operator
from accc.passes.opencl import quads
from accc.passes.opencl.nests import packs_second_input
from accc.passes.opencl.problem import Problem, leaves_tensor, reduction_order, stride
from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div
from accc.targets.opencl.device import QUAD, Device

_HERTZ = {"cpu": 3e9, "gpu": 1.6e9}
_LAUNCH_CYCLES = {"cpu": 10_000, "gpu": 4_000}
# What one compute unit moves to or from main memory in a cycle.
_BYTES_PER_CYCLE = {"cpu": 8, "gpu": 12}
# A GPU's compute unit: work-items in lockstep, schedulers, registers, and resident warps.
WARP, _SCHEDULERS, _REGISTERS, _MAX_WARPS = 32, 4, 65536, 48
_MEMORY_LATENCY, _LOCAL_LATENCY = 400, 30


@dataclass(frozen=True)
class Estimate:
    """`intensity` is the operations for each element that is loaded from global memory.

    `occupancy` is the share of the device that has work: warps on a GPU, cores on a CPU.
    `seconds` are the kernel's own, and `preparation` those of the copies that it needs first.
    """

    seconds: Array
    preparation: Array
    intensity: Array
    occupancy: Array


def _ceil(a: Any, b: Any) -> Any:
    return ceil_div(a, b)


def statements(problem: Problem, c: SimpleNamespace) -> Any:
    """About how many loads and stores a kernel has when unrolled. Guarded ones count twice."""
    operator, along = problem.operator, problem.columns[-1]

    def count(access: Access) -> Any:
        step, guarded = stride(operator, access, along), leaves_tensor(operator, access)
        slides = guarded and any(along in x.variables and not x.variable for x in access.indices)
        ragged = operator.extents[along] % c.vector > 0
        apart = np.where((step > 1) | slides | ragged, c.item_n, c.item_n // c.vector)
        rows = c.item_m if access.dims & set(problem.rows) else 1
        return rows * (apart if step else 1) * (1 + (guarded | ragged))

    looped = (
        c.item_m + c.item_n // c.vector if problem.product else sum(map(count, operator.inputs))
    )
    return looped * c.unroll + sum(map(count, (*operator.epilogue_operands, operator.output)))


def local_bytes(problem: Problem, c: SimpleNamespace) -> Any:
    operator, rows, columns = problem.operator, c.group_m * c.item_m, c.group_n * c.item_n
    element = max(
        (width(x.format) for x in operator.inputs or operator.epilogue_operands), default=4
    )
    if problem.product:
        return c.local * (rows + columns + 8) * element
    return (c.local > 0) * len(problem.transposed) * rows * (columns + 4) * element


def _blocks(problem: Problem, c: SimpleNamespace) -> Any:
    g, m, n, _ = problem.sizes
    return g * _ceil(m, c.group_m * c.item_m) * _ceil(n, c.group_n * c.item_n)


def _bytes(access: Access) -> int:
    return prod(access.shape) * width(access.format)


def traffic_bytes(operator: Operator) -> int:
    """Each tensor once."""
    written = prod(operator.dims.values()) * width(operator.body.result)
    return written + sum(map(_bytes, (*operator.inputs, *operator.epilogue_operands)))


def _preparation(problem: Problem, device: Device, c: SimpleNamespace) -> Any:
    """The cycles of the copies that come before a product."""
    (g, m, _, k), (first, second) = problem.sizes, problem.operator.inputs

    def copy(size: float) -> float:
        rate = _BYTES_PER_CYCLE[device.kind] * device.units
        return _LAUNCH_CYCLES[device.kind] + 2 * size / rate

    pads = leaves_tensor(problem.operator, first) & (c.local == 0)
    cycles = np.where(
        c.method == "im2col", copy(g * m * k * width(first.format)), pads * copy(_bytes(first))
    )
    packs = packs_second_input(problem, c.item_m, c.local) & (not is_weight(second))
    return cycles + packs * copy(_bytes(second))


def _inner_run(problem: Problem, c: SimpleNamespace) -> Any:
    """How many steps of the reduction are contiguous in the first input."""
    operator = problem.operator
    last = reduction_order(operator)[-1]
    return np.where(c.method == "im2col", problem.sizes[3], operator.extents[last])


def _loads(problem: Problem, c: SimpleNamespace, accesses: Sequence[Access]) -> Any:
    """The load instructions with which a work-item reads its tile of each of `accesses`."""
    operator, total = problem.operator, 0 * c.item_m
    for access in accesses:
        rows = c.item_m if access.dims & set(problem.rows) else 1
        step = stride(operator, access, problem.columns[-1])
        columns = 1 if step == 0 else c.item_n // c.vector if step == 1 else c.item_n
        total = total + rows * columns * (2 if leaves_tensor(operator, access) else 1)
    return total


def _steps(problem: Problem) -> int:
    """The multiply-adds that one result takes."""
    return ceil_div(problem.sizes[3], QUAD if quads.depth_of(problem) else 1)


def _on_cpu(problem: Problem, device: Device, c: SimpleNamespace) -> tuple[Any, Any]:
    """A core starts two loads and two multiply-adds in a cycle, and one of those takes four."""
    operator, (g, m, n, _), k = problem.operator, problem.sizes, _steps(problem)
    across = _ceil(c.item_n, np.minimum(c.vector, device.lanes))
    sums, registers = c.item_m * across, 32 if device.lanes >= 16 else 16
    if problem.product:
        loads, live = c.item_m + across, sums + np.where(c.item_m > 1, across, 0) + 1
        step = (
            np.maximum(np.maximum(sums, loads) / 2, 4)
            + 0.08 * loads
            + 0.1 / np.minimum(c.unroll, 4)
        )
        step = step + 3 / _inner_run(problem, c) + 0.6 * np.maximum(c.item_m - 7, 0)
    else:
        live = sums + 2
        step = np.maximum((sums + _loads(problem, c, operator.inputs)) / 2, 4) + 1 / c.unroll
    step = (step + 2.5 * np.maximum(live - registers, 0)) * bool(operator.function)
    contiguous = stride(operator, operator.output, problem.columns[-1]) == 1
    ending = _loads(problem, c, operator.epilogue_operands) + sums * (1 + len(operator.body.steps))
    ending = ending + (0 if contiguous else c.item_m * c.item_n) + 3 * c.item_m + 40
    # A transposition fetches a cache line for each column, however few rows use it.
    ending = ending + len(problem.transposed) * 12 * c.item_n
    # Drivers turn a work-group into loops over its work-items, around each barrier and inner loop.
    threads = c.group_m * c.group_n
    looped = np.where(c.local > 0, 2.2, np.where(threads > 1, 1.25, 1))
    cycles = g * _ceil(m, c.item_m) * _ceil(n, c.item_n) * (k * step + ending) * looped
    blocks = _blocks(problem, c)
    occupancy = blocks / (_ceil(blocks, device.units) * device.units)
    return cycles / (device.units * occupancy), occupancy


def _on_gpu(problem: Problem, device: Device, c: SimpleNamespace) -> tuple[Any, Any]:
    """The slower of issuing the instructions, and waiting for loads with too few warps."""
    operator, k = problem.operator, _steps(problem)
    threads, sums = c.group_m * c.group_n, c.item_m * c.item_n
    rows, columns = c.group_m * c.item_m, c.group_n * c.item_n
    warps, registers = _ceil(threads, WARP), sums + 2 * (c.item_m + c.item_n) + 32
    fitting = np.minimum(_REGISTERS // (registers * threads), _MAX_WARPS // warps)
    fitting = np.minimum(fitting, 2 * device.local_bytes // np.maximum(local_bytes(problem, c), 1))
    blocks = _blocks(problem, c)
    per_unit = _ceil(blocks, device.units)
    resident = np.clip(fitting, 1, per_unit)
    # The cache lines that a warp touches in one load along the columns, and along the rows.
    across = np.minimum(c.group_n, WARP)
    down = WARP / across
    lines = np.maximum(across * c.item_n / 32, 1)

    def transactions(accesses: Sequence[Access]) -> Any:
        total = 0.0
        for access in accesses:
            step = min(stride(operator, access, problem.columns[-1]), 32)
            spread = np.clip(across * c.item_n * step / 32, 1, across)
            spread = np.where((c.local > 0) & (step > 1), 2, spread * down)
            total = total + _loads(problem, c, [access]) * spread
        return total

    if problem.product:
        vectors, run = c.item_n // c.vector, _inner_run(problem, c)
        # Direct staging works out a place in the window for each load.
        indexing = np.where((c.method == "direct") & bool(problem.window), 20, 6)
        fetches = (rows * indexing / np.gcd(run, 4) + columns * 1.5) / threads
        staged = (
            sums + _ceil(c.item_m, 4) + vectors + fetches + (k % np.maximum(c.local, 1) > 0) * 3
        )
        issue = np.where(c.local > 0, staged, sums + c.item_m + vectors) + 3 / c.unroll
        memory = np.where(
            c.local > 0,
            _ceil(c.item_m, 4) + vectors * lines + (4 * rows + columns) / threads,
            c.item_m * down + vectors * lines,
        )
        memory = np.maximum(memory, (rows + columns) / 8 / warps)
        waiting = np.where(
            c.local > 0,
            2 * _MEMORY_LATENCY / np.maximum(c.local, 1) + _LOCAL_LATENCY / c.unroll,
            _MEMORY_LATENCY / c.unroll,
        )
    else:
        issue = (sums + _loads(problem, c, operator.inputs) + 3 / c.unroll) * bool(operator.inputs)
        memory = transactions(operator.inputs)
        waiting = bool(operator.inputs) * _MEMORY_LATENCY / 4 / c.unroll
    ending = sums * (1 + len(operator.body.steps)) + 10 * c.item_m + 30
    stores = c.item_m * (c.item_n // c.vector) * lines * down + transactions(
        operator.epilogue_operands
    )
    busy = per_unit * warps * (k * np.maximum(issue / _SCHEDULERS, memory))
    busy = busy + per_unit * (warps * np.maximum(ending / _SCHEDULERS, stores) + 40)
    latency = _ceil(per_unit, resident) * (k * (issue + waiting) + ending + 2 * _MEMORY_LATENCY)
    occupancy = np.minimum(resident, blocks / device.units) * warps / _MAX_WARPS
    return np.maximum(busy, latency) + 0.3 * np.minimum(busy, latency), occupancy


def estimate(problem: Problem, device: Device, c: SimpleNamespace) -> Estimate:
    cycles, occupancy = (_on_cpu if device.is_cpu else _on_gpu)(problem, device, c)
    streaming = traffic_bytes(problem.operator) / (_BYTES_PER_CYCLE[device.kind] * device.units)
    cycles = np.maximum(cycles, streaming) + 0.3 * np.minimum(cycles, streaming)
    intensity = np.ones(len(c.item_m)) / max(len(problem.operator.inputs), 1)
    preparation = np.zeros(len(c.item_m))
    if problem.product:
        preparation = _preparation(problem, device, c) / _HERTZ[device.kind]
        rows = c.item_m * np.where(c.local > 0, c.group_m, 1)
        columns = c.item_n * np.where(c.local > 0, c.group_n, 1)
        intensity = rows * columns / (rows + columns)
    cycles = cycles + 4 * statements(problem, c)  # fetching the code, which also breaks ties
    seconds = (cycles + _LAUNCH_CYCLES[device.kind]) / _HERTZ[device.kind]
    return Estimate(seconds, preparation, intensity, occupancy)


def plain_seconds(operator: Operator, device: Device) -> float:
    """A plain kernel does a CPU core's, or a scheduler's, operations one at a time."""
    work = prod(operator.extents.values()) / (1 if device.is_cpu else WARP)
    cycles = max(work, traffic_bytes(operator) / _BYTES_PER_CYCLE[device.kind]) / device.units
    return (cycles + _LAUNCH_CYCLES[device.kind]) / _HERTZ[device.kind]


def attention_seconds(operator: Operator, device: Device) -> float:
    """A multiply-add on a vector, or for a warp, in each cycle."""
    macs = program.note(operator, program.MACS) or prod(operator.extents.values())
    cycles = macs / (device.lanes if device.is_cpu else WARP) / device.units
    return float(cycles + _LAUNCH_CYCLES[device.kind]) / _HERTZ[device.kind]
