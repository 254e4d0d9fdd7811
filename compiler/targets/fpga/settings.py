"""The settings of Intel FPGAs."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from accc.targets.settings import Settings, count, flag, one_of, parse_size, setting

BOARDS = ("stratix5", "arria10", "stratix10", "agilex7")
# The value of a key that is taken from the built-in board.
INHERITED = "board"


def _board(value: object) -> str:
    try:
        return one_of(*BOARDS)(value)
    except ValueError as error:
        raise ValueError(f"{error}; give a board's own file as --target") from None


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


def _of_board(parse: Callable[[object], Any]) -> Any:
    return setting(lambda x: INHERITED if str(x).strip().lower() == INHERITED else parse(x))


@dataclass(frozen=True)
class FpgaSettings(Settings):
    """The fields from `package` to `clock_mhz` describe the board, and may be `INHERITED`."""

    BACKEND = DEFAULTS = "fpga"

    board: str = setting(_board)
    format: str = setting(one_of("float32", "int8"))
    design: str = setting(_design)
    package: str = _of_board(_package)
    sdk: str = _of_board(_sdk)
    alms: int | str = _of_board(count(1))
    dsps: int | str = _of_board(count(1))
    ram_blocks: int | str = _of_board(count(1))
    hard_float: bool | str = _of_board(flag)
    reserved_alms: int | str = _of_board(count(0))
    reserved_dsps: int | str = _of_board(count(0))
    reserved_ram_blocks: int | str = _of_board(count(0))
    ddr_banks: int | str = _of_board(count(1))
    ddr_bank_size: int | str = _of_board(parse_size)
    ddr_bank_mb_s: int | str = _of_board(count(1))
    clock_mhz: int | str = _of_board(count(1))
    constants: dict[str, str] = setting(_constants)

    def of_board(self) -> dict[str, Any]:
        others = ("board", "format", "design", "constants")
        return {key: value for key, value in vars(self).items() if key not in others}
