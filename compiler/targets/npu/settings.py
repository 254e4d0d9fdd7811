"""The settings of scratchpad accelerators of the `npu` family."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from accc.runtime.errors import suggestion
from accc.runtime.npu.hardware import DATAFLOWS, Hardware
from accc.scheduling.objective import OBJECTIVES
from accc.targets import numerics
from accc.targets.settings import Settings, count, one_of, parse_size, setting

# The sizes that `buffer` can name when operators are not tiled.
BUDGETS = ("minimum", "peak", "mean")

_ACCELERATOR_OPS = (
    *("conv", "matmul", "pool", "reduce", "elementwise"),
    *("transpose", "slice", "pad", "concat"),
)


def _ops(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    words = [word for item in items if (word := str(item).strip().lower())]
    for word in words:
        if word not in _ACCELERATOR_OPS:
            raise ValueError(f"{word!r} is not an operation; {suggestion(word, _ACCELERATOR_OPS)}")
    return words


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


def array_shape(value: object) -> tuple[int, int]:
    """Rows and columns from 16x16, from a list of the two, or from one number for both."""
    text = str(value).strip().lower().strip("[]()")
    match = re.fullmatch(r"([1-9][0-9]{0,5})(?:\s*[x,*\xd7]\s*([1-9][0-9]{0,5}))?", text)
    if not match:
        raise ValueError("expected rows and columns, such as 16x16")
    return int(match[1]), int(match[2] or match[1])


def _figure(unit: str, least: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        text = str(value).strip().lower().removesuffix(unit.lower()).strip()
        if (
            not re.fullmatch(r"[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?", text)
            or not least <= float(text) <= 1e6
        ):
            raise ValueError(f"expected a number of {unit}, from {least:g} to 1000000")
        return float(text)

    return parse


@dataclass(frozen=True)
class NpuSettings(Settings):
    BACKEND = DEFAULTS = "npu"

    buffer: int | str = setting(_buffer)
    weight_buffer: int = setting(_own_memory)
    accumulator_buffer: int = setting(_own_memory)
    bank: int = setting(parse_size)
    double_buffer: bool | str = setting(_auto_or_switch)
    array: str = setting(lambda value: "{}x{}".format(*array_shape(value)))
    dataflow: str = setting(one_of(*DATAFLOWS))
    preload: bool = setting(_switch)
    lanes: int = setting(count(0))
    rtl: bool = setting(_switch)
    align_tiles: bool = setting(_switch)
    format: str = setting(numerics.stored_format)
    weights: str = setting(numerics.narrow_format)
    weight_block: int = setting(count(0))
    accumulator: str = setting(numerics.accumulator_format)
    formats: list[str] = setting(numerics.format_entries)
    ops: list[str] = setting(_ops)
    clock: float = setting(_figure("MHz", 0.001))
    bandwidth: float = setting(_figure("GB/s", 0.001))
    burst: int = setting(_burst)
    transfer_cycles: int = setting(count(0))
    issue_cycles: int = setting(count(0))
    dram_energy: float = setting(_figure("pJ", 0))
    buffer_energy: float = setting(_figure("pJ", 0))
    mac_energy: float = setting(_figure("pJ", 0))
    objective: str = setting(one_of(*OBJECTIVES))
    tiling: bool = setting(_switch)
    residency: bool = setting(_switch)
    fusion: bool = setting(_switch)
    effort: int = setting(count(0))

    @property
    def hardware(self) -> Hardware:
        shared = {x.name: vars(self)[x.name] for x in fields(Hardware) if x.name in vars(self)}
        return Hardware(*array_shape(self.array), **shared)

    def as_dict(self) -> dict[str, Any]:
        words = {True: "on", False: "off"}
        return {key: words[x] if isinstance(x, bool) else x for key, x in vars(self).items()}
