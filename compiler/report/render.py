"""The report as a web page and as a terminal summary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from rich.console import Group
from rich.table import Table
from rich.text import Text

from accc.runtime.errors import printable


def headlines(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    share = report["offloaded_macs"] / report["macs"] if report["macs"] else 1
    lines = [("MACs", f"{report['macs']:,} ({share:.1%} on {report['target']['name']})")]
    if "dram_bytes" in report:
        traffic, floor = report["dram_bytes"], report["floor_bytes"]
        ratio = f" ({traffic / floor:.3f} times the floor)" if floor else ""
        lines += [
            ("DRAM bytes", f"{traffic:,}{ratio}"),
            ("Lower bound", f"{report['lower_bound_bytes']:,}"),
            ("Floor", f"{floor:,}"),
            ("Status", f"{report['status']}: {report['stop_reason']}"),
        ]
    if "kernel_launches" in report:
        lines += [("Kernel launches", f"{report['kernel_launches']:,}")]
        lines += [("Arena bytes", f"{report['arena_bytes']:,}")]
    return lines


def _figures(report: Mapping[str, Any]) -> dict[str, str]:
    """The heading of each numeric column of the layers."""
    if "dram_bytes" in report:
        return {"dram_bytes": "DRAM bytes", "floor_bytes": "Floor"}
    known = {"macs": "MACs", "blocks": "Blocks"}
    return {key: x for key, x in known.items() if all(key in layer for layer in report["layers"])}


def to_html(report: Mapping[str, Any]) -> str:
    source = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(report=report, headlines=headlines(report), figures=_figures(report))


def to_terminal(report: Mapping[str, Any]) -> Group:
    figures = _figures(report)
    layers = Table(box=None, pad_edge=False)
    for heading in ("Layer", "Op", "Schedule"):
        layers.add_column(heading, overflow="fold")
    for heading in figures.values():
        layers.add_column(heading, justify="right", no_wrap=True)
    for layer in report["layers"]:
        schedule = f"host: {layer['reason']}" if layer["device"] == "host" else layer["schedule"]
        words = (Text(printable(word)) for word in (layer["name"], layer["op"], schedule))
        layers.add_row(*words, *(f"{layer[key]:,}" for key in figures))
    totals = Table.grid(padding=(0, 2))
    for label, value in headlines(report):
        totals.add_row(Text(label, "bold"), Text(printable(value)))
    return Group(layers, "", totals)
