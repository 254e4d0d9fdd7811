"""The report's figures of a program, counted from its commands and their timeline."""

from typing import Any

import numpy as np

from accc.backends.npu.breakdown import breakdown
from accc.runtime.formats import Array
from accc.runtime.npu.hardware import Hardware
from accc.runtime.npu.timeline import Timeline

# The report draws the timeline in so many equal intervals.
_INTERVALS = 160


def figures(
    timeline: Timeline, owners: Array, count: int, hardware: Hardware
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The totals, and the share of each of `count` layers. `owners` has each command's layer.

    Layers overlap, so a layer's time is its part of the critical path. It waits for the unit that
    has the most of that part. Of a unit that each core has, the busiest counts.
    """
    commands, path = timeline.commands, timeline.critical_path()
    kinds = np.array([unit for unit, _ in hardware.units])
    units = list(dict.fromkeys(kinds.tolist()))

    def by_unit(which: Any, joined: Any) -> Array:
        cycles = np.zeros((count, len(kinds)), np.int64)
        np.add.at(cycles, (owners[which], commands.unit[which]), commands.cycles[which])
        return np.column_stack([joined(cycles[:, kinds == unit], axis=1) for unit in units])

    def by_layer(values: Array | None) -> list[Any]:
        sums: list[Any] = np.bincount(owners, values, count).tolist()
        return sums

    busy, critical = by_unit(slice(None), np.max), by_unit(path, np.sum)
    columns = map(by_layer, (commands.dram_bytes, commands.bursts, None, commands.energy))
    layers = [
        {
            "dram_bytes": int(moved),
            "dram_bursts": int(bursts),
            "instructions": instructions,
            "seconds": int(waited.sum()) / hardware.hertz,
            "joules": (energy + hardware.leak * int(waited.sum())) * 1e-12,
            "waits_for": units[waited.argmax()] if waited.any() else "nothing",
            **{f"{unit}_cycles": int(cycles) for unit, cycles in zip(units, worked, strict=True)},
        }
        for moved, bursts, instructions, energy, worked, waited in zip(
            *columns, busy, critical, strict=True
        )
    ]
    summed = ("dram_bytes", "dram_bursts", "instructions", "joules")
    totals: dict[str, Any] = {key: sum(layer[key] for layer in layers) for key in summed}
    totals |= {"cycles": timeline.cycles, "seconds": timeline.cycles / hardware.hertz}
    totals["roofline"] = {
        "macs_per_second": hardware.multipliers * hardware.hertz,
        "bytes_per_second": hardware.peak_bandwidth * 1e9,
        "joules_per_mac": hardware.mac_energy * 1e-12,
        "joules_per_byte": hardware.least_energy(1) * 1e-12,
        "basis": "counted",
    }
    totals |= {"area_mm2": round(hardware.area, 6), "machine": breakdown(timeline)}
    if len(path):
        totals["timeline"] = _drawn(timeline, path, owners)
    return totals, layers


def _drawn(timeline: Timeline, path: Array, owners: Array) -> dict[str, Any]:
    """In each interval, the share of it that each unit is busy, and the critical layer."""
    edges, busy = np.linspace(0, timeline.cycles, _INTERVALS + 1), {}
    for number, unit in enumerate(timeline.commands.hardware.unit_names):
        own = timeline.commands.unit == number
        cycles = timeline.commands.cycles[own]
        times = np.column_stack([timeline.start[own], timeline.end[own]]).ravel()
        worked = np.column_stack([np.cumsum(cycles) - cycles, np.cumsum(cycles)]).ravel()
        so_far = np.interp(edges, np.append(0, times), np.append(0, worked))
        busy[unit] = np.round(np.diff(so_far) / edges[1], 2).tolist()
    middles = np.searchsorted(timeline.end[path], edges[:-1] + edges[1] / 2)
    return {"busy": busy, "layers": owners[path[middles]].tolist()}
