"""Reads and writes MiniMalloc's CSV: `id,lower,upper,size`, and `offset` in a packing."""

import csv
import hashlib
import io
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from accc.runtime.cache import cache_folder
from accc.runtime.errors import Error
from accc.scheduling.packing import Buffer

_REQUIRED = ("id", "lower", "upper", "size")
_NUMBERS = ("lower", "upper", "size", "alignment")

_Row = tuple[int, list[str]]  # a line's number and its cells


@dataclass(frozen=True)
class BufferTable:
    """The columns and rows of a file, less any `offset`, and the buffer of each row."""

    columns: list[str]
    rows: list[list[str]]
    buffers: list[Buffer]

    def with_offsets(self, offsets: Sequence[int]) -> str:
        text = io.StringIO()
        rows = ([*row, offset] for row, offset in zip(self.rows, offsets, strict=True))
        csv.writer(text, lineterminator="\n").writerows([[*self.columns, "offset"], *rows])
        return text.getvalue()


def read_table(path: Path) -> BufferTable:
    header, lines = _find_header(path, _decode(path))
    names = [name.lower() for name in header]
    for name in (*_REQUIRED, "alignment"):
        if names.count(name) > 1:
            raise Error(f"{path} has the column {name!r} twice; remove one")
    kept = [i for i, name in enumerate(names) if name not in ("", "offset")]
    table = BufferTable([names[i] if names[i] in _REQUIRED else header[i] for i in kept], [], [])
    seen: dict[str, int] = {}
    for number, cells in lines:
        if [cell.lower() for cell in cells] == names or _is_comment(cells):
            continue
        try:
            if any(cells[len(names) :]):
                raise Error(f"it has {len(cells)} cells, and the header has {len(names)}")
            cells = cells + [""] * (len(names) - len(cells))
            given = dict(zip(names, cells, strict=False))
            given["alignment"] = given.get("alignment") or "1"
            numbers = {name: _whole_number(name, given[name]) for name in _NUMBERS}
            table.buffers.append(Buffer(**numbers))
            if not given["id"]:
                raise Error("the id is empty")
            if given["id"].lower() in ("total", "sum") and _is_total(table.buffers):
                raise Error("it is the total of the rows above, and no buffer; remove it")
            if seen.setdefault(given["id"], number) != number:
                raise Error(f"the id {given['id']!r} is on line {seen[given['id']]} too")
        except Error as error:
            raise Error(f"{path}, line {number}: {error}") from None
        table.rows.append([str(numbers.get(names[i], cells[i])) for i in kept])
    return table


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text.rstrip("\x1a")
    raise Error(f"{path} is not text; save it as CSV in UTF-8")


def _find_header(path: Path, text: str) -> tuple[list[str], list[_Row]]:
    """The first row that has all the required names, under any usual separator, and those after."""
    try:
        for separator in ",;\t| ":
            rows = _rows(text, separator)
            for _, cells in rows:
                if set(_REQUIRED) <= {cell.lower() for cell in cells}:
                    return cells, list(rows)
    except csv.Error as error:
        raise Error(f"cannot read {path} as CSV: {error}") from error
    raise Error(f"{path} needs a header with the columns {','.join(_REQUIRED)}")


def _rows(text: str, separator: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip().strip("\ufeff\u200b") for cell in row]):
            yield reader.line_num, cells


def _is_total(buffers: Sequence[Buffer]) -> bool:
    return len(buffers) > 2 and buffers[-1].size == sum(buffer.size for buffer in buffers[:-1])


def _is_comment(cells: Sequence[str]) -> bool:
    """A line that starts with # or a code fence, and is not a buffer with such an id."""
    return cells[0].startswith(("#", "```")) and not any(cell.isdigit() for cell in cells[1:])


def _whole_number(column: str, cell: str) -> int:
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), cell).replace("\u2212", "-")
    if re.fullmatch(r"[+-]?[0-9]{1,3}([ _'\xa0\u202f,][0-9]{3})+", text):
        # One comma before three digits may be a decimal one, but only 000 would be whole then.
        if not re.fullmatch(r"[+-]?[0-9]+,000", text):
            return int(re.sub(r"[^-0-9]", "", text))
    elif re.fullmatch(r"[+-]?[0-9]{1,19}([.,]0{1,2}|[.,]0{4,})?", text):
        return int(re.split("[.,]", text)[0])
    elif re.fullmatch(r"[+-]?[0-9]{4,19}[.,]000|0[.,]000", text):
        return int(text[:-4])
    elif re.fullmatch(r"[+-]?[0-9](\.[0-9]{1,30})?[eE]\+?[0-9]{1,2}", text):
        # A spreadsheet rounds what it shows in this form, so every digit must be there.
        exponent = (value := Decimal(text)).as_tuple().exponent
        if isinstance(exponent, int) and exponent <= 0 and value == int(value):
            return int(value)
    raise Error(f"{column} is {cell!r}; write a whole number in plain digits, such as 65536")


def _receipt(content: bytes) -> Path:
    """A CSV has no place for a signature, so the cache remembers what was written."""
    return cache_folder() / "packings" / hashlib.sha256(content).hexdigest()


def check_replaceable(path: Path, table: BufferTable) -> None:
    """Refuse a file that is neither an earlier result nor a packing of these very buffers."""
    try:
        if not path.exists() or (path.is_file() and _is_ours(path.read_bytes(), table)):
            return
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror}") from error
    raise Error(f"{path} exists, and `accc pack` did not write it; remove it, or change -o")


def _is_ours(content: bytes, table: BufferTable) -> bool:
    blank = table.with_offsets([0] * len(table.rows)).encode()
    same = re.sub(rb",[0-9]+\n", b"\n", content) == re.sub(rb",[0-9]+\n", b"\n", blank)
    return not content or same or _receipt(content).exists()


def write_packing(path: Path, text: str) -> None:
    path, content = path.resolve(), text.encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".accc-", dir=path.parent) as scratch:
            (draft := Path(scratch, "new")).write_bytes(content)
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    with suppress(OSError):  # without it, a later run with other buffers asks for another -o
        _receipt(content).parent.mkdir(parents=True, exist_ok=True)
        _receipt(content).touch()
