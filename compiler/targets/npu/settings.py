"""The settings of scratchpad accelerators of the `npu` family."""

import re
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from typing import Any

from accc.runtime.errors import Error
from accc.runtime.npu.hardware import DATAFLOWS, OPERANDS, OUTPUTS, Hardware
from accc.scheduling.objective import OBJECTIVES
from accc.scheduling.shoehorn.dataflows import parse_dataflow
from accc.targets import numerics
from accc.targets.npu import technology
from accc.targets.npu.levels import hierarchy, merge_levels, merge_mappings
from accc.targets.settings import (
    Settings,
    count,
    figure,
    one_of,
    or_auto,
    parse_size,
    setting,
    table_setting,
    words_of,
)

# The sizes that `buffer` can name when operators are not tiled.
BUDGETS = ("minimum", "peak", "mean")
# The size at which such a scratchpad is priced, until the schedule has given it one.
_NOMINAL = 512 << 10
_MOST_CORES = 64

_ACCELERATOR_OPS = (
    *("conv", "matmul", "pool", "reduce", "elementwise"),
    *("transpose", "slice", "pad", "concat"),
)


def _buffer(value: object) -> int | str:
    word = str(value).strip().lower()
    try:
        return word if word in BUDGETS else parse_size(value)
    except ValueError as error:
        raise ValueError(f"{error}; or with tiling=off, one of {', '.join(BUDGETS)}") from None


def _own_memory(value: object) -> int:
    return 0 if str(value).strip().lower() in ("0", "shared") else parse_size(value)


def _burst(value: object) -> int:
    if (size := parse_size(value)).bit_count() != 1 or size > 4096:
        raise ValueError("expected a power of two, from 1 to 4096 bytes")
    return size


def _switch(value: object) -> bool:
    word = one_of("on", "off", "true", "false", "yes", "no", "1", "0")(value)
    return word in ("on", "true", "yes", "1")


def _auto_or_switch(value: object) -> bool | str:
    try:
        return "auto" if str(value).strip().lower() == "auto" else _switch(value)
    except ValueError:
        raise ValueError("expected auto, on or off") from None


def array_shape(value: object) -> tuple[int, int, int]:
    """Rows, columns and depth from 16x16 or 8x8x2, from a list, or from one number for a square."""
    sizes = re.split(r"\s*[x,*\xd7]\s*", str(value).strip().lower().strip("[]()"))
    if len(sizes) > 3 or not all(re.fullmatch("[1-9][0-9]{0,5}", size) for size in sizes):
        raise ValueError("expected rows and columns, such as 16x16, and perhaps a depth: 8x8x2")
    rows, columns, depth, *_ = map(int, [*sizes * (1 + (len(sizes) == 1)), 1])
    return rows, columns, depth


def _array(value: object) -> str:
    shape = array_shape(value)
    return "x".join(map(str, shape if shape[2] > 1 else shape[:2]))


def _dataflow(value: object) -> str:
    parse_dataflow(text := " ".join(str(value).lower().split()))
    return text


def _cores(value: object) -> int:
    if (cores := count(1)(value)) > _MOST_CORES:
        raise ValueError(f"expected at most {_MOST_CORES} cores")
    return cores


def _share(value: object) -> float:
    if not re.fullmatch(r"0?\.[0-9]+|[01](\.0*)?", str(value).strip()):
        raise ValueError("expected a share from 0 to 1, such as 0.4")
    return float(str(value))


@dataclass(frozen=True)
class NpuSettings(Settings):
    BACKEND = DEFAULTS = "npu"

    buffer: int | str = setting(_buffer)
    weight_buffer: int = setting(_own_memory)
    accumulator_buffer: int = setting(_own_memory)
    bank: int = setting(parse_size)
    double_buffer: bool | str = setting(_auto_or_switch)
    array: str = setting(_array)
    dataflow: str = setting(_dataflow)
    multicast: list[str] = setting(words_of(OPERANDS, "an operand"))
    preload: bool = setting(_switch)
    lanes: int = setting(count(0))
    rtl: bool = setting(_switch)
    stalls: bool | str = setting(_auto_or_switch)
    inline_epilogue: bool = setting(_switch)
    cores: int = setting(_cores)
    pipelining: bool = setting(_switch)
    link: float = setting(figure("bytes", 0))
    align_tiles: bool = setting(_switch)
    format: str = setting(numerics.stored_format)
    weights: str = setting(numerics.narrow_format)
    weight_block: int = setting(count(0))
    accumulator: str = setting(numerics.accumulator_format)
    formats: list[str] = setting(numerics.format_entries)
    ops: list[str] = setting(words_of(_ACCELERATOR_OPS, "an operation"))
    clock: float = setting(figure("MHz", 0.001))
    bandwidth: float = setting(figure("GB/s", 0.001))
    burst: int = setting(_burst)
    transfer_cycles: int = setting(count(0))
    issue_cycles: int = setting(count(0))
    flash: int = setting(_own_memory)
    flash_bandwidth: float = setting(figure("GB/s", 0.001))
    dram_energy: float | str = setting(or_auto(figure("pJ", 0)))
    dram_write_energy: float | str = setting(or_auto(figure("pJ", 0)))
    flash_energy: float | str = setting(or_auto(figure("pJ", 0)))
    buffer_energy: float | str = setting(or_auto(figure("pJ", 0)))
    mac_energy: float | str = setting(or_auto(figure("pJ", 0)))
    mac_area: float | str = setting(or_auto(figure("um2", 0)))
    leakage: float | str = setting(or_auto(figure("mW", 0)))
    gated: float = setting(_share)
    objective: str = setting(one_of(*OBJECTIVES))
    tiling: bool = setting(_switch)
    residency: bool = setting(_switch)
    fusion: bool = setting(_switch)
    effort: int = setting(count(0))
    levels: dict[str, dict[str, Any]] = table_setting(merge_levels)
    mappings: dict[str, str] = table_setting(merge_mappings)

    @cached_property
    def hardware(self) -> Hardware:
        """With the technology's figure in the place of each `auto`."""

        def chosen(key: str, usual: float) -> float:
            return usual if (value := getattr(self, key)) == numerics.AUTO else float(value)

        shape, buffer = array_shape(self.array), self.buffer
        sizes = _NOMINAL if isinstance(buffer, str) else buffer
        own = hierarchy(
            (sizes, self.weight_buffer, self.accumulator_buffer), self.levels, self.buffer_energy
        )
        self._check_array(shape)
        energy, area = technology.multiplier(self.format, self.accumulator)
        dram = chosen("dram_energy", technology.DRAM_ENERGY)
        values = {x.name: getattr(self, x.name) for x in fields(Hardware) if hasattr(self, x.name)}
        values |= {
            "levels": own,
            "multicast": tuple(x for x in OPERANDS if x in self.multicast),
            "dram_energy": dram,
            "dram_write_energy": chosen("dram_write_energy", dram),
            "flash_energy": chosen("flash_energy", dram),
            "mac_energy": chosen("mac_energy", energy) * (1 - self.gated),
            # The vector unit has a multiplier for each lane.
            "array_area": chosen("mac_area", area)
            * 1e-6
            * (prod(shape) + (self.lanes or shape[1]))
            * self.cores,
        }
        unleaking = Hardware(*shape, **values)
        if self.stalls is True and not unleaking.is_plain:
            raise Error(
                "stalls are modelled for one core, without further levels, a mapped array or "
                "flash; use --set stalls=auto"
            )
        return replace(
            unleaking,
            stalls=bool(self.stalls) and unleaking.is_plain,
            leakage=chosen("leakage", unleaking.area * technology.LEAKAGE),
        )

    def _check_array(self, shape: tuple[int, int, int]) -> None:
        axes = parse_dataflow(self.dataflow)
        if shape[2] > 1 and len(axes) < 3:
            raise Error(
                f"the dataflow {self.dataflow!r} leaves the depth of the array {self.array} "
                'unused; give it three axes, as in --set "dataflow=c / k / p q", or use "any"'
            )
        if self.dataflow in DATAFLOWS and self.dataflow != "os" and OUTPUTS not in self.multicast:
            raise Error(
                f"the dataflow {self.dataflow} adds up terms across the array's rows; add "
                "outputs to multicast, or use --set dataflow=os"
            )

    def as_dict(self) -> dict[str, Any]:
        words = {True: "on", False: "off"}
        values = ((x.name, getattr(self, x.name)) for x in fields(self))
        return {key: words[x] if isinstance(x, bool) else x for key, x in values if x != {}}
