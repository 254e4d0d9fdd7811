"""report.html: one file, which fetches nothing. Scripts only add sorting, filtering and zoom."""

from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from accc.report import charts, machine, units
from accc.report.totals import Report, totals

PAGE = "report.html"

# The layers' figures that get a column, if any layer has them. Other keys are in a row's details.
_COLUMNS = {
    "macs": "MACs",
    "dram_bytes": "Traffic",
    "traffic_bytes": "Traffic",
    "floor_bytes": "Floor",
    "seconds": "Time",
}
_IN_THE_ROW = ("name", "op", "device", "schedule", "nest", "reason", "shape", *_COLUMNS)
_DRAWN = (
    "target",
    "layers",
    "scratchpad",
    "timeline",
    "machine",
    "roofline",
    "pareto",
    "resources",
    "accuracy",
)


def _exact(key: str, value: Any) -> str:
    return f"{value:,}" if type(value) is int else units.quantity(key, value)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and {type(row) for row in value} == {dict}


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"label": units.label, "percent": lambda x: f"{round(x, 3):g}%"}
    layers = report["layers"]
    places: dict[tuple[str, str], Counter[str]] = {}
    for layer in sorted(layers, key=lambda x: x["device"] != "host"):
        places.setdefault((layer["device"], layer["reason"]), Counter())[layer["op"]] += 1
    others = {key: value for key, value in report.items() if key not in _DRAWN}
    tables = {key: others.pop(key) for key, value in list(others.items()) if _is_table(value)}
    return environment.get_template("page.html.jinja").render(
        report=report,
        totals=list(totals(report)),
        timelines=list(charts.timelines(report)),
        layer_ticks=charts.layer_ticks(len(layers)) if layers else [],
        plots=list(charts.plots(report)),
        machine=machine.drawing(report),
        places=places,
        columns={key: x for key, x in _COLUMNS.items() if any(key in layer for layer in layers)},
        in_the_row=_IN_THE_ROW,
        others=others,
        tables=tables,
        quantity=units.quantity,
        exact=_exact,
    )
