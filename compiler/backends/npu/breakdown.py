"""The machine for the report, with the energy and the area of each part."""

from typing import Any

import numpy as np

from accc.runtime.npu.hardware import DRAM, FLASH, OPERANDS
from accc.runtime.npu.timeline import Timeline


def breakdown(timeline: Timeline) -> dict[str, Any]:
    commands, hardware = timeline.commands, timeline.commands.hardware

    def part(name: str, price: Any) -> dict[str, Any]:
        own = {x: commands.accesses[name, x] for x in OPERANDS if (name, x) in commands.accesses}
        operands = {
            x: {"read_bytes": int(reads), "write_bytes": int(writes), "joules": price(x) * 1e-12}
            for x, (reads, writes) in own.items()
        }
        keys = "read_bytes", "write_bytes", "joules"
        totals = {key: sum(x[key] for x in operands.values()) for key in keys}
        return {"name": name, **totals, "operands": operands}

    def off_chip(name: str, bandwidth: float) -> dict[str, Any]:
        prices = [hardware.far_energy(name == FLASH, writes) for writes in (False, True)]
        own = part(name, lambda x: float(np.dot(commands.off_chip[name, x], prices)))
        return own | {"per": "board", "bytes_per_second": bandwidth * 1e9}

    levels = [off_chip(DRAM, hardware.bandwidth)]
    if hardware.flash:
        levels.append(off_chip(FLASH, hardware.flash_bandwidth))
        levels[-1] |= {"size_bytes": hardware.flash, "holds": ["weights"]}
    for level in hardware.levels:
        own = part(level.name, lambda x, y=level: float(y.energy(*commands.accesses[y.name, x])))
        own |= {"per": level.per, "size_bytes": level.size, "holds": list(level.holds)}
        own |= {"bytes_per_second": level.width * hardware.hertz} if level.width else {}
        levels.append(own | {"area_mm2": round(level.area * hardware.copies(level), 6)})
    return {
        "cores": hardware.cores,
        "levels": levels,
        "array": {
            "shape": [*hardware.shape[: 2 + (hardware.depth > 1)]],
            "dataflow": hardware.dataflow,
            "joules": int(commands.macs.sum()) * hardware.mac_energy * 1e-12,
            "area_mm2": round(hardware.array_area, 6),
        },
        "leakage_joules": timeline.cycles * hardware.leak * 1e-12,
    }
