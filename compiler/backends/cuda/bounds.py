"""What the report says of a kernel: what it is and why, its estimated time, and a bound on that."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from xdsl.ir import SSAValue

from accc.backends.cuda.kernel import Printed
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, format_of
from accc.dialects.looptree.config import choice_for_report
from accc.dialects.program import note
from accc.runtime.formats import width
from accc.targets.cuda.notes import CYCLES, GENERIC, SPARSITY
from accc.targets.cuda.product import product_unit, uses_units
from accc.targets.cuda.settings import CudaSettings
from accc.targets.cuda.units import (
    MMA,
    MMA_3XTF32,
    MMA_FP8,
    MMA_INT8,
    MMA_TF32,
    WGMMA_3XTF32,
    Family,
)

_DIRECT = {Family.TILED: "tiled", Family.FEW_ROWS: "tiled", Family.BLOCKED: "blocked"}


def describe(nest: lt.NestOp, kernel: Printed, settings: CudaSettings) -> dict[str, Any]:
    values = {id(x.value): x.value for x in kernel.arguments}.values()
    traffic = sum(_needed(nest, x) if isinstance(x, SSAValue) else x.nbytes for x in values)
    rate = settings.gpu.multiprocessors * settings.clock_mhz * 1e6
    limits = {unit: cycles / rate for unit, cycles in kernel.work.items()}
    limits["DRAM"] = traffic / (settings.bandwidth_gbps * 1e9)
    limit = max(limits, key=limits.__getitem__)
    layer = {"traffic_bytes": traffic, "bound_seconds": limits[limit], "bound_by": limit}
    if cycles := note(nest, CYCLES):
        layer["seconds"] = max(cycles / (settings.clock_mhz * 1e6), limits[limit])

    reason = "fused products on tensor cores" if uses_units(nest) else "a generic kernel"
    if unit := product_unit(nest):
        kind = layer["sparse"] = _DIRECT.get(unit.family, "2:4" if unit.is_sparse else "dense")
        reason = f"a matrix product on tensor cores ({unit.name})"
        if unit.family in _DIRECT:
            reason = f"a direct sparse convolution ({kind.upper()})"
    if why := note(nest, GENERIC):
        reason += f", since {why}"
    if choice := note(nest, SPARSITY):
        reason += f": {choice['reason']}"
    return layer | {"reason": reason} | choice_for_report(nest)


def _needed(nest: lt.NestOp, tensor: SSAValue) -> int:
    """A tensor's bytes, or fewer where the nest has too few points to reach it all."""
    views = [op for op in nest.body.ops if isinstance(op, lt.WindowOp) and op.tensor is tensor]
    points = sum(prod(nest.extents[dim] for dim in view.used_dims) for view in views)
    return min(points * width(format_of(tensor)), bytes_of(tensor)) if views else bytes_of(tensor)


def totals(layers: Sequence[Mapping[str, Any]], settings: CudaSettings) -> dict[str, Any]:
    exact = WGMMA_3XTF32 if settings.gpu.has_wgmma else MMA_3XTF32
    units = {"float32": exact, "tf32": MMA_TF32, "int8": MMA_INT8, "fp8": MMA_FP8}
    unit = units.get(settings.precision, MMA)
    return {
        "seconds": sum(layer.get("seconds", layer["bound_seconds"]) for layer in layers),
        "bound_seconds": sum(layer["bound_seconds"] for layer in layers),
        "roofline": {
            "macs_per_second": unit.peak * settings.gpu.multiprocessors * settings.clock_mhz * 1e6,
            "bytes_per_second": settings.bandwidth_gbps * 1e9,
            "basis": "modelled",
        },
    }
