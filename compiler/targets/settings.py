"""How the values of settings are read from text."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

# Key -> a function that checks a value and gives it in its normal form, or raises ValueError.
Parsers = Mapping[str, Callable[[Any], Any]]


def parse_size(value: object) -> int:
    """Bytes from 524288, 512k, 512KiB or 0.5 MB. Every prefix is a power of 1024."""
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*(?:([kmg])i?)?b?", str(value).strip().lower()
    )
    size = Fraction(match[1]) * _UNITS[match[2] or ""] if match else Fraction(0)
    if not 0 < size <= 1 << 40 or size.denominator != 1:
        raise ValueError("expected a whole number of bytes up to 1024GiB, such as 524288 or 512KiB")
    return int(size)


def count(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch("[0-9]{1,9}", text := str(value).strip()) or int(text) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return word

    return parse
