"""Reads tables from CSV files as people save them: buffers, measurements and traces."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path

from accc.runtime.errors import Error

_SEPARATORS = ",;\t| "
# A table starts within this many rows of titles and notes.
_PREAMBLE = 200
_GROUPED = r"[+-]?[1-9][0-9]{0,2}%s[0-9]{3}"


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    separator: str

    @property
    def names(self) -> list[str]:
        return [cell.lower() for cell in self.cells]


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 are kept, so that `to_bytes` gives them back unchanged."""
    try:
        text = path.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise Error(f"{path} has NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    return text


def to_bytes(rows: Sequence[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode("utf-8", "surrogateescape")


def read_rows(path: Path, text: str, starts: Callable[[Row], bool], expected: str) -> Iterator[Row]:
    """The rows from the first that `starts` accepts, under whichever separator makes it do so.

    Blank rows and comments are left out. `expected` tells a user what a first row looks like.
    """
    try:
        for separator in _SEPARATORS:
            rows = _split(text, separator)
            if first := next(filter(starts, islice(rows, _PREAMBLE)), None):
                yield from chain([first], rows)
                return
    except csv.Error as error:
        raise Error(f"cannot read {path} as CSV: {error}") from error
    raise Error(f"{path} needs {expected}")


def _split(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip().strip("\ufeff\u200b\x1a") for cell in row]
        # An id may start with # too, but then numbers follow it. So does a spreadsheet's error.
        comment = cells and re.match(r"```|#(?![A-Z/0]+[!?]$|N/A$)", cells[0])
        if any(cells) and not (comment and not any(x.isdigit() for x in cells[1:])):
            yield Row(reader.line_num, cells, separator)


def records(path: Path, header: Row, rows: Iterator[Row]) -> Iterator[Row]:
    """The rows under a header, each with a cell for every column."""
    width = len(header.cells)
    for row in rows:
        if any(row.cells[width:]):
            raise Error(
                f"{path}, line {row.line}: it has {len(row.cells)} cells, "
                f"and the header has {width}"
            )
        if row.names != header.names:  # files that were joined repeat it
            yield replace(row, cells=[*row.cells, *[""] * width][:width])


def _ascii(cell: str) -> str:
    return re.sub(r"\d", lambda digit: str(int(digit[0])), cell).replace("\u2212", "-")


def _ambiguous(column: str, cell: str) -> Error:
    return Error(
        f"{column} is {cell!r}, whose mark may group thousands or start a fraction; write "
        f"{re.sub('[.,]', '', cell)} for the one, or {cell.replace(',', '.')}0 for the other"
    )


def whole_number(column: str, cell: str, separator: str = "") -> int:
    """A file that commas separate has no decimal comma, and one with semicolons usually has."""
    text = _ascii(cell)
    if re.fullmatch(_GROUPED % "[.,]", text):
        whole = text.endswith("000")
        if (whole and separator != ",") if "," in text else (whole or separator != ";"):
            raise _ambiguous(column, cell)
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2}([ _'\xa0\u202f,.])[0-9]{3}(\1[0-9]{3})*", text):
        return int(re.sub(r"[^-0-9]", "", text))
    if re.fullmatch(r"[+-]?[0-9]{1,19}([.,]0+)?", text):
        return int(re.split("[.,]", text)[0])
    if re.fullmatch(r"[+-]?[0-9](\.[0-9]{1,30})?[eE]\+?[0-9]{1,2}", text):
        # A spreadsheet rounds what it shows in this form, so every digit must be there.
        exponent = (value := Decimal(text)).as_tuple().exponent
        if isinstance(exponent, int) and exponent <= 0 and value == int(value):
            return int(value)
    raise Error(f"{column} is {cell!r}; write a whole number in plain digits, such as 65536")


def real_number(column: str, cell: str, points_may_group: bool) -> float:
    """With a decimal point or comma. A lone mark before three digits may be ambiguous."""
    text = re.sub(r"(?<=[0-9])[ _'\xa0\u202f](?=[0-9]{3}(?![0-9]))", "", _ascii(cell))
    if re.fullmatch(_GROUPED % ("[.,]" if points_may_group else ","), text):
        raise _ambiguous(column, cell)
    for group, point in (",.", ".,"):
        grouped = rf"[+-]?[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+([{point}][0-9]+)?"
        if re.fullmatch(grouped, text) and len(re.findall("[.,]", text)) > 1:
            text = text.replace(group, "")
    if not re.fullmatch(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?", text):
        raise Error(f"{column} is {cell!r}; write a number in plain digits, such as 231.5")
    return float(text.replace(",", "."))
