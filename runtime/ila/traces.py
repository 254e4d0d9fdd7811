"""The trace formats that the accelerators' own test benches read.

A trace is a list of cases. Each starts from a reset, and holds commands and what they should give.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from accc.runtime import tables
from accc.runtime.errors import Error

SUFFIXES = {"axi": ".csv", "commands": ".json", "fragment": ".json", "words": ".json"}
_COMMANDS, _FRAGMENT = "command inputs", "program fragment"
_COLUMNS = ("delay", "mode", "address", "data")


class Access(NamedTuple):
    """A command on a bus. For a read, `data` is what it should give, if that is known."""

    mode: str
    address: int
    data: int | None
    line: int = 0


@dataclass(frozen=True)
class Image:
    """Bytes of DRAM."""

    address: int
    content: bytes


@dataclass
class Case:
    """Either `accesses`, or instruction `words` between two states of DRAM."""

    name: str = ""
    accesses: list[Access] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    before: list[Image] = field(default_factory=list)
    after: list[Image] = field(default_factory=list)


def to_text(format: str, cases: Sequence[Case]) -> str:
    if format == "words":
        return json.dumps({"cases": [_written_case(case) for case in cases]}) + "\n"
    accesses = [access for case in cases for access in case.accesses]
    if format == "axi":
        return "".join(f"2,{m},0x{at:08x},0x{data or 0:032x}\n" for m, at, data, _ in accesses)
    if format == "commands":  # its test bench waits by itself
        key, entries = (
            _COMMANDS,
            (
                f'{{"addr":"0x{at:08x}","data":"0x{data or 0:032x}",'
                f'"is_rd":"{int(mode == "R")}","is_wr":"{int(mode == "W")}"}}'
                for mode, at, data, _ in accesses
                if mode != "Q"
            ),
        )
    else:
        key, entries = (
            _FRAGMENT,
            (
                f'{{"instr_No.":{number},"addr":"{at:#x}","data":"{0 if mode == "R" else data:#x}",'
                f'"mode":"{"R" if mode == "R" else "W"}"'
                + (',"is_vir":1' if mode == "V" else "")
                + (f',"expected":"{data:#x}"}}' if mode == "R" else "}")
                for number, (mode, at, data, _) in enumerate(accesses, 1)
            ),
        )
    return f'{{"{key}": [\n' + ",\n".join(entries) + "\n]}\n"


def _written_case(case: Case) -> dict[str, Any]:
    (before,), (after,) = case.before, case.after
    return {
        "name": case.name,
        "dram_in": {"addr": before.address, "hex": before.content.hex()},
        "instructions": [{"word": f"0x{word:032x}"} for word in case.words],
        "dram_out": {"addr": after.address, "hex": after.content.hex()},
    }


def read_trace(path: Path) -> list[Case]:
    """A trace in any of the formats, which its content tells apart."""
    text = tables.read_text(path)
    try:
        if not text.lstrip().startswith(("{", "[")):
            cases = [Case(accesses=list(_csv(path, text)))]
        else:
            cases = _json(json.loads(text))
    except KeyError as error:
        raise Error(f"{path} is not a trace: an entry lacks {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{path} is not a trace: {error}") from error
    if not any(case.accesses or case.words for case in cases):
        raise Error(f"{path} holds no commands")
    return cases


def _number(value: Any, bits: int) -> int:
    number = value if type(value) is int else int(value, 16)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{value} does not fit in {bits} bits")
    return number


def _csv(path: Path, text: str) -> Iterator[Access]:
    """The test bench's file has no header. Under one, the columns may come in any order."""

    def is_header(row: tables.Row) -> bool:
        return set(_COLUMNS) <= set(row.names)

    def starts(row: tables.Row) -> bool:
        """A damaged first command must not pass for a title, so any sign of one will do."""
        signs = (x in ("w", "r", "q") or x.startswith("0x") for x in row.names)
        return is_header(row) or (len(row.cells) > 2 and any(signs))

    pick = itemgetter(*range(len(_COLUMNS)))
    for row in tables.read_rows(path, text, starts, "lines of `delay,W|R|Q,address,data`"):
        if is_header(row):
            pick = itemgetter(*map(row.names.index, _COLUMNS))
            continue
        try:
            delay, mode, address, data = pick(row.cells)
            if mode.upper() not in ("W", "R", "Q") or tables.whole_number("delay", delay) < 0:
                raise ValueError
            yield Access(mode.upper(), _number(address, 32), _number(data, 128), row.line)
        except (ValueError, IndexError, Error):
            raise ValueError(
                f"line {row.line} should be `delay,W|R|Q,address,data`, with a 32-bit address and "
                "128-bit data in hexadecimal"
            ) from None


def _json(document: Any) -> list[Case]:
    if isinstance(document, dict) and (_COMMANDS in document or _FRAGMENT in document):
        entries = document.get(_COMMANDS) or document.get(_FRAGMENT) or []
        return [Case(accesses=[_access(entry, i) for i, entry in enumerate(entries, 1)])]
    listed = document if isinstance(document, list) else document.get("cases", [document])
    return [
        Case(
            str(case.get("name", f"case {number}")),
            words=[
                _number(x["word"] if isinstance(x, dict) else x, 128) for x in case["instructions"]
            ],
            before=_images(case["dram_in"]),
            after=_images(case["dram_out"]),
        )
        for number, case in enumerate(listed)
    ]


def _access(entry: dict[str, Any], number: int) -> Access:
    """These test benches ignore the data of a read, so only `expected` is checked."""
    if "mode" in entry:
        mode = "V" if int(entry.get("is_vir", 0)) else entry["mode"]
    else:
        mode = "R" if _number(entry["is_rd"], 1) else "W"
    if mode not in ("W", "R", "V"):
        raise ValueError(f"command {number} has the mode {mode!r}")
    data = entry.get("expected") if mode == "R" else entry["data"]
    return Access(mode, _number(entry["addr"], 32), data and _number(data, 128), number)


def _images(given: Any) -> list[Image]:
    parts = given if isinstance(given, list) else [given]
    return [Image(_number(part["addr"], 40), bytes.fromhex(part["hex"])) for part in parts]
