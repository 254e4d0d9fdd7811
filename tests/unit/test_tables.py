"""The one reader behind `pack`, `recalibrate` and traces."""

import pytest

from accc.runtime import tables
from accc.runtime.errors import Error
from accc.runtime.ila.traces import read_trace

TRACE = "2,W,0x33500000,0x1f\n2,R,0x33500000,0x1f\n"


@pytest.mark.parametrize(
    "text",
    [
        TRACE.replace(",", ";"),
        TRACE.replace(",", "\t"),
        TRACE.replace("W", '"w"').replace("0x1f", "0X1F"),
        TRACE.replace("\n", ",,\r\n"),
        TRACE.replace("\n", ",a note\n"),
        "\ufeffDelay,Mode,Address,Data\n" + TRACE,
    ],
)
def test_a_trace_as_people_save_it(text, tmp_path):
    (path := tmp_path / "trace.csv").write_bytes(text.encode())
    (case,) = read_trace(path)
    assert [x[:3] for x in case.accesses] == [("W", 0x33500000, 31), ("R", 0x33500000, 31)]


@pytest.mark.parametrize(
    ("cell", "number"),
    [("2,048", 2048), ("1.048.576", 2**20), ("65 536", 2**16), ("64.0", 64), ("1.024e3", 1024)],
)
def test_whole_numbers(cell, number):
    assert tables.whole_number("size", cell) == number


@pytest.mark.parametrize("cell", ["171.000", "171,000"])
def test_a_mark_that_may_group_or_start_a_fraction_is_refused(cell):
    with pytest.raises(Error, match="write 171000"):
        tables.whole_number("alms", cell)
    with pytest.raises(Error, match="write 171000"):
        tables.real_number("alms", cell, points_may_group=True)


def test_utf16_is_named(tmp_path):
    (path := tmp_path / "trace.csv").write_text(TRACE, "utf-16")
    with pytest.raises(Error, match="UTF-16"):
        read_trace(path)


def test_the_separator_tells_which_mark_groups():
    assert tables.whole_number("size", "171,000", ",") == 171000
    assert tables.whole_number("size", "2.048", ";") == 2048
    with pytest.raises(Error, match="write 171000"):
        tables.whole_number("size", "171.000", ";")


def test_a_spreadsheets_error_is_no_comment(tmp_path):
    (path := tmp_path / "trace.csv").write_text("#DIV/0!" + TRACE[1:])
    with pytest.raises(Error, match="line 1"):
        read_trace(path)
