"""The settings of scratchpad accelerators of the `npu` family."""

import re
from collections.abc import Callable

from accc.runtime.errors import suggestion
from accc.targets import numerics
from accc.targets.settings import Parsers, count, one_of, parse_size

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


def _switch(value: object) -> str:
    word = one_of("on", "off", "true", "false", "yes", "no", "1", "0")(value)
    return "on" if word in ("on", "true", "yes", "1") else "off"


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


DEFAULTS = "npu"
SETTINGS: Parsers = {
    "buffer": _buffer,
    "weight_buffer": _own_memory,
    "accumulator_buffer": _own_memory,
    "bank": parse_size,
    "double_buffer": _switch,
    "array": lambda value: "{}x{}".format(*array_shape(value)),
    "align_tiles": _switch,
    **numerics.SETTINGS,
    "ops": _ops,
    "clock": _figure("MHz", 0.001),
    "bandwidth": _figure("GB/s", 0.001),
    "dram_energy": _figure("pJ", 0),
    "buffer_energy": _figure("pJ", 0),
    "mac_energy": _figure("pJ", 0),
    "tiling": _switch,
    "residency": _switch,
    "fusion": _switch,
    "effort": count(0),
}
