"""The settings of Intel FPGAs."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from accc.targets.settings import Parsers, count, one_of, parse_size

BOARDS = ("stratix5", "arria10", "stratix10", "agilex7")
# The value of a key that is taken from the built-in board.
INHERITED = "board"


def _or_inherited(parse: Callable[[object], Any]) -> Callable[[object], Any]:
    return lambda value: INHERITED if str(value).strip().lower() == INHERITED else parse(value)


def _board(value: object) -> str:
    try:
        return one_of(*BOARDS)(value)
    except ValueError as error:
        raise ValueError(f"{error}; give a board's own file as --target") from None


def _flag(value: object) -> bool:
    return one_of("true", "false")(value) == "true"


def _package(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:+-]*", name := str(value).strip()):
        raise ValueError("expected a name that `aoc -list-boards` prints")
    return name


def _sdk(value: object) -> str:
    if not re.fullmatch(r"[0-9]{2}(\.[0-9]){1,2}", version := str(value).strip()):
        raise ValueError("expected a version of Intel's FPGA SDK for OpenCL, such as 19.4")
    return version


def _design(value: object) -> str:
    number = "[1-9][0-9]{0,5}"
    parts = "".join(f"(-{letter}{number})?" for letter in "absv")
    if not re.fullmatch(
        f"best|{number}x{number}x{number}{parts}", word := str(value).strip().lower()
    ):
        raise ValueError("expected best, or an ID such as 10x8x16 or 10x8x16-a512-b512-s512-v8")
    return word


def _constants(value: object) -> dict[str, str]:
    """Numbers are kept as text, which the IR's attributes can hold."""
    if not isinstance(value, Mapping):
        raise ValueError("expected a table of numbers, in a target file")
    for name, number in value.items():
        if not isinstance(number, int | float | str) or not 0 < float(number) < math.inf:
            raise ValueError(f"{name} must be a positive number")
    return {str(name): repr(float(number)) for name, number in value.items()}


BOARD_SETTINGS: Parsers = {
    "package": _package,
    "sdk": _sdk,
    **dict.fromkeys(("alms", "dsps", "ram_blocks"), count(1)),
    "hard_float": _flag,
    **dict.fromkeys(("reserved_alms", "reserved_dsps", "reserved_ram_blocks"), count(0)),
    "ddr_banks": count(1),
    "ddr_bank_size": parse_size,
    "ddr_bank_mb_s": count(1),
    "clock_mhz": count(1),
}

DEFAULTS = "fpga"
SETTINGS: Parsers = {
    "board": _board,
    "format": one_of("float32", "int8"),
    "design": _design,
    **{key: _or_inherited(parse) for key, parse in BOARD_SETTINGS.items()},
    "constants": _constants,
}
