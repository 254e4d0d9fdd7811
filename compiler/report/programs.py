"""The summary of a folder with a program for each of several sizes."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from accc.report.totals import Report
from accc.report.units import label, quantity, size
from accc.runtime.errors import printable


def table_of_programs(report: Report) -> Group:
    programs, table = report["programs"], Table(box=None, pad_edge=False)
    keys = [key for key in programs[0] if key not in ("folder", "dims")]
    table.add_column("Program")
    for heading in (*programs[0]["dims"], *map(label, keys)):
        table.add_column(Text(printable(heading)), justify="right")
    for each in programs:
        figures = (quantity(key, each[key]) if key in each else "" for key in keys)
        table.add_row(each["folder"], *(f"{n:,}" for n in each["dims"].values()), *figures)
    shared = f"They share {size(report['weight_bytes'])} of weights. " * bool(
        report["weight_bytes"]
    )
    return Group(table, "", f"{shared}Each program's folder has its own report.")
