"""Reads and writes MiniMalloc's CSV: `id,lower,upper,size`, and `offset` in a packing."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from accc.runtime import tables
from accc.runtime.cache import cache_folder
from accc.runtime.errors import Error
from accc.runtime.files import Output, write_atomically
from accc.scheduling.packing import Buffer, Gap

_REQUIRED = ("id", "lower", "upper", "size")
_KNOWN = (*_REQUIRED, "alignment", "gaps", "offset")
# MiniMalloc's older names. Under `end`, a buffer and its gaps include their last time.
_OLDER = {"buffer": "id", "buffer_id": "id", "start": "lower", "begin": "lower", "end": "upper"}
_GAP = re.compile(r"([0-9]{1,19})-([0-9]{1,19})(?:@([0-9]{1,19}):([0-9]{1,19}))?")


@dataclass(frozen=True)
class BufferTable:
    """The columns and rows of a file, less any `offset`, and the buffer of each row."""

    columns: list[str]
    rows: list[list[str]]
    buffers: list[Buffer]

    def with_offsets(self, offsets: Sequence[int]) -> bytes:
        rows = ([*row, offset] for row, offset in zip(self.rows, offsets, strict=True))
        return tables.to_bytes([[*self.columns, "offset"], *rows])


def _roles(header: tables.Row) -> list[str]:
    """An older name stands for a column only where the present name is missing."""
    names = header.names
    return [name if _OLDER.get(name) in names else _OLDER.get(name, name) for name in names]


def read_table(path: Path) -> BufferTable:
    lines = tables.read_rows(
        path,
        tables.read_text(path),
        lambda row: set(_REQUIRED) <= set(_roles(row)),
        f"a header with the columns {','.join(_REQUIRED)}",
    )
    header = next(lines)
    roles = _roles(header)
    for name in _KNOWN:
        if roles.count(name) > 1:
            raise Error(f"{path} has the column {name!r} twice; remove one")
    kept = [i for i, role in enumerate(roles) if role not in ("", "offset")]
    columns = [header.names[i] if roles[i] in _KNOWN else header.cells[i] for i in kept]
    table, seen = BufferTable(columns, [], []), dict[str, int]()
    inclusive = header.names[roles.index("upper")] == "end"
    for row in tables.records(path, header, lines):
        given = dict(zip(roles, row.cells, strict=True))
        try:
            numbers = {
                name: tables.whole_number(name, given[name], row.separator)
                for name in ("lower", "upper", "size", "alignment", "offset")
                if name in _REQUIRED or given.get(name)
            }
            table.buffers.append(_buffer(numbers, given.get("gaps", ""), inclusive))
            if not given["id"]:
                raise Error("the id is empty")
            if given["id"].lower() in ("total", "sum") and _is_total(table.buffers):
                raise Error("it is the total of the rows above, and no buffer; remove it")
            if seen.setdefault(given["id"], row.line) != row.line:
                raise Error(f"the id {given['id']!r} is on line {seen[given['id']]} too")
        except Error as error:
            raise Error(f"{path}, line {row.line}: {error}") from None
        cells = {"alignment": 1, **numbers}
        table.rows.append([str(cells.get(roles[i], row.cells[i])) for i in kept])
    return table


def _buffer(numbers: Mapping[str, int], gaps: str, inclusive: bool) -> Buffer:
    found = []
    for text in gaps.split():
        if not (match := _GAP.fullmatch(text)):
            raise Error(f"gaps has {text!r}; write LOWER-UPPER or LOWER-UPPER@FIRST:END")
        window = (int(match[3]), int(match[4])) if match[3] else None
        found.append(Gap(int(match[1]), int(match[2]) + inclusive, window))
    span = numbers["lower"], numbers["upper"] + inclusive
    alignment, offset = numbers.get("alignment", 1), numbers.get("offset")
    return Buffer(*span, numbers["size"], alignment, tuple(found), offset)


def _is_total(buffers: Sequence[Buffer]) -> bool:
    return len(buffers) > 2 and buffers[-1].size == sum(buffer.size for buffer in buffers[:-1])


def _receipt(content: bytes) -> Path:
    """A CSV has no place for a signature, so the cache remembers what was written."""
    return cache_folder() / "packings" / hashlib.sha256(content).hexdigest()


def write_packing(path: Path, packing: bytes) -> None:
    def is_unedited(old: Path) -> bool:
        content = old.read_bytes()
        return content in (b"", packing) or _receipt(content).exists()

    Output(path, is_unedited).write(packing)
    with suppress(Error):  # without it, a later run with other buffers asks for another -o
        write_atomically(_receipt(packing), b"")
