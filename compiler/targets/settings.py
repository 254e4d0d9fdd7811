"""The settings of each back end, and how their values are read from text."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from accc.runtime.errors import suggestion

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_ACCELERATOR_OPS = (
    *("conv", "matmul", "pool", "reduce", "elementwise"),
    *("transpose", "slice", "pad", "concat"),
)


def parse_size(value: object) -> int:
    """Bytes from 524288, 512k, 512KiB or 0.5 MB. Every prefix is a power of 1024."""
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*(?:([kmg])i?)?b?", str(value).strip().lower()
    )
    size = Fraction(match[1]) * _UNITS[match[2] or ""] if match else Fraction(0)
    if not 0 < size <= 1 << 40 or size.denominator != 1:
        raise ValueError("expected a whole number of bytes up to 1024GiB, such as 524288 or 512KiB")
    return int(size)


def _count(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch("[0-9]{1,9}", text := str(value).strip()) or int(text) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return int(text)

    return parse


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return word

    return parse


def _ops(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    words = [word for item in items if (word := str(item).strip().lower())]
    for word in words:
        if word not in _ACCELERATOR_OPS:
            raise ValueError(f"{word!r} is not an operation; {suggestion(word, _ACCELERATOR_OPS)}")
    return words


def _arch(value: object) -> str:
    match = re.fullmatch("sm_([0-9]{2,3})a?", arch := str(value).strip().lower())
    if not match or int(match[1]) < 80:
        raise ValueError("expected sm_80 or later, such as sm_86 or sm_90a")
    return arch


# Back end -> key -> a function that checks a value and gives it in its normal form.
SETTINGS: Mapping[str, Mapping[str, Callable[[Any], Any]]] = {
    "ila": {
        "buffer": parse_size,
        "format": _one_of("float32", "float16", "bfloat16"),
        "accumulator": _one_of("float32", "float16", "bfloat16"),
        "ops": _ops,
        "effort": _count(0),
    },
    "cuda": {
        "arch": _arch,
        "precision": _one_of("float32", "tf32", "float16", "bfloat16"),
        "multiprocessors": _count(1),
    },
}
