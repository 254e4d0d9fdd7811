"""What the report says of a kernel: what it is and why, its estimated time, and a bound on that."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from xdsl.ir import SSAValue

from accc.backends.cuda.kernel import Printed
from accc.backends.cuda.tensor_cores import PEAKS
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, format_of
from accc.passes.configured import choice_for_report
from accc.passes.gpu import blocked, few_rows, hopper, tiled
from accc.passes.gpu.family import CYCLES, GENERIC, SPARSITY, note
from accc.runtime.formats import width
from accc.targets.gpu import Gpu

_DIRECT = {tiled.UNIT: "tiled", few_rows.UNIT: "tiled", blocked.UNIT: "blocked"}
_KINDS = {**_DIRECT, hopper.SPARSE: "2:4"}


def describe(nest: lt.NestOp, kernel: Printed, settings: Mapping[str, Any]) -> dict[str, Any]:
    values = {id(x.value): x.value for x in kernel.arguments}.values()
    traffic = sum(_needed(nest, x) if isinstance(x, SSAValue) else x.nbytes for x in values)
    rate = settings["multiprocessors"] * settings["clock_mhz"] * 1e6
    limits = {unit: cycles / rate for unit, cycles in kernel.work.items()}
    limits["DRAM"] = traffic / (settings["bandwidth_gbps"] * 1e9)
    limit = max(limits, key=limits.__getitem__)
    layer = {"traffic_bytes": traffic, "bound_seconds": limits[limit], "bound_by": limit}
    if cycles := note(nest, CYCLES):
        layer["seconds"] = max(cycles / (settings["clock_mhz"] * 1e6), limits[limit])

    units = [x.unit.data for x in nest.walk() if isinstance(x, lt.ContractOp) and x.unit]
    reason = f"a matrix product on tensor cores ({units[0]})" if units else "a generic kernel"
    if units:
        layer["sparse"] = _KINDS.get(units[0], "dense")
    if units and units[0] in _DIRECT:
        reason = f"a direct sparse convolution ({layer['sparse'].upper()})"
    if why := note(nest, GENERIC):
        reason += f", since {why}"
    if choice := note(nest, SPARSITY):
        reason += f": {choice['reason']}"
    return layer | {"reason": reason} | choice_for_report(nest)


def _needed(nest: lt.NestOp, tensor: SSAValue) -> int:
    """A tensor's bytes, or fewer where the nest has too few points to read it all."""
    views = [view for view in nest.views if view.source is tensor]
    points = sum(prod(nest.extents[dim] for dim in view.used_dims) for view in views)
    return min(points * width(format_of(tensor)), bytes_of(tensor)) if views else bytes_of(tensor)


def totals(layers: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> dict[str, Any]:
    unit = {"float32": "mma_3xtf32", "tf32": "mma_tf32"}.get(settings["precision"], "mma")
    if unit == "mma_3xtf32" and Gpu(settings["arch"]).has_wgmma:
        unit = hopper.COMPENSATED
    return {
        "seconds": sum(layer.get("seconds", layer["bound_seconds"]) for layer in layers),
        "bound_seconds": sum(layer["bound_seconds"] for layer in layers),
        "roofline": {
            "macs_per_second": PEAKS[unit]
            * settings["multiprocessors"]
            * settings["clock_mhz"]
            * 1e6,
            "bytes_per_second": settings["bandwidth_gbps"] * 1e9,
            "basis": "modelled",
        },
    }
