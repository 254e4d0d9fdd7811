"""Quantities as people read them."""

import math
from typing import Any

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB")
_DECIMAL = {-4: "p", -3: "n", -2: "\N{MICRO SIGN}", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T"}
_UNITS = {"seconds": "s", "joules": "J", "macs": "MAC"}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _rounded(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):g}"


def size(count: float) -> str:
    power = min(int(math.log2(count) // 10), len(_BINARY) - 1) if count >= 1 else 0
    scaled = count / 1024**power
    return f"{f'{scaled:.0f}' if scaled >= 100 else _rounded(scaled)} {_BINARY[power]}"


def metric(value: float, unit: str = "", digits: int = 3) -> str:
    """With an SI prefix. A bare number below 1 takes none."""
    power = math.floor(math.log10(abs(float(f"{value:.3g}"))) / 3) if value else 0
    power = max(min(power, max(_DECIMAL)), min(_DECIMAL) if unit else 0)
    return f"{_rounded(value / 1000.0**power, digits)} {_DECIMAL[power]}{unit}".rstrip()


def quantity(key: str, value: Any) -> str:
    """A value of the report, in the unit that the last word of its key names."""
    if isinstance(value, dict):
        return ", ".join(f"{name} {quantity(name, x)}" for name, x in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(quantity(key, x) for x in value)
    if not is_number(value):
        return str(value)
    last = key.rpartition("_")[2]
    if last == "bytes":
        return size(value)
    if last == "mm2":
        return f"{_rounded(value)} mm\N{SUPERSCRIPT TWO}"
    if last in _UNITS:
        return metric(value, _UNITS[last])
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def label(key: str) -> str:
    """`dram_bytes` is "DRAM bytes"."""
    special = {"dram": "DRAM", "macs": "MACs", "dsps": "DSPs", "mhz": "MHz", "ii": "II"}
    key = key.removesuffix("_mm2")
    text = " ".join(special.get(word, word) for word in key.split("_"))
    return text[:1].upper() + text[1:]
