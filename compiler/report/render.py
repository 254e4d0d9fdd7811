"""The report as a summary for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from accc.report.totals import Report, minimises_traffic, objective_name, other_totals
from accc.report.units import metric
from accc.runtime.errors import printable

# A summary of more layers than this has a row for each kind of op.
_LONGEST = 100


def _headlines(report: Report) -> list[tuple[str, str]]:
    share = report["offloaded_macs"] / report["macs"] if report["macs"] else 1
    lines = [("MACs", f"{report['macs']:,} ({share:.1%} on {report['target']['name']})")]
    if arch := report["target"].get("arch"):
        lines += [("GPU", f"{arch}, {report['target'].get('multiprocessors')} multiprocessors")]
    if "dram_bytes" in report:
        traffic, floor = report["dram_bytes"], report.get("floor_bytes")
        ratio = f" ({traffic / floor:.3f} times the floor)" if floor else ""
        lines += [("DRAM bytes", f"{traffic:,}{ratio}")]
    counts = {
        "lower_bound_bytes": "Lower bound",
        "floor_bytes": "Floor",
        "kernel_launches": "Kernel launches",
        "arena_bytes": "Arena bytes",
    }
    if not minimises_traffic(report):
        del counts["lower_bound_bytes"]
    lines += [(label, f"{report[key]:,}") for key, label in counts.items() if key in report]
    if "objective" in report:
        lines += [("Objective", objective_name(report))]
    if "status" in report:
        status = report["status"] + (f", gap {report['gap']:.2%}" if report.get("gap") else "")
        lines += [("Status", ": ".join(filter(None, [status, report.get("stop_reason")])))]
    for total in other_totals(report):
        notes = f" ({'; '.join(total.notes)})" if total.notes else ""
        lines += [(total.title, total.value + notes)]
    if "design" in report:
        lines += [("Design", f"{report['design']}, at about {report['clock_mhz']:.0f} MHz")]
    for i, point in enumerate(report.get("designs", ())):
        about = f"{point['seconds'] * 1e3:.3g} ms, {point['dsps']:,} DSPs"
        lines += [("" if i else "Pareto front", f"{point['design']}: {about}")]
    return lines + ([("Basis", report["basis"])] if "basis" in report else [])


def _figures(report: Report) -> dict[str, str]:
    """The heading of each numeric column of the layers."""
    known = {"macs": "MACs", "blocks": "Blocks"}
    if "dram_bytes" in report:
        known = {"dram_bytes": "DRAM bytes", "floor_bytes": "Floor"}
    if "timeline" in report:
        known = {"dram_bytes": "DRAM bytes", "seconds": "Time", "waits_for": "Waits for"}
    return {key: x for key, x in known.items() if any(key in layer for layer in report["layers"])}


def _by_op(layers: Sequence[Report], keys: Iterable[str]) -> Iterator[Report]:
    groups: dict[tuple[str, str], list[Report]] = {}
    for layer in layers:
        groups.setdefault((layer["op"], layer["device"]), []).append(layer)
    for own in groups.values():
        name = f"{len(own):,} layers" if own[1:] else own[0]["name"]
        row = {**max(own, key=lambda x: x.get("seconds", 0)), "name": name}
        if len({x["schedule"] for x in own}) > 1:
            row["schedule"] = "see report.html"
        summed = (key for key in keys if key in row and not isinstance(row[key], str))
        yield row | {key: sum(x.get(key, 0) for x in own) for key in summed}


def _cell(key: str, value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else metric(value, "s")
        if key == "seconds"
        else f"{value:,}"
    )


def to_terminal(report: Report) -> Group:
    figures, rows = _figures(report), report["layers"]
    layers = Table(box=None, pad_edge=False)
    for heading in ("Layer", "Op", "Schedule"):
        layers.add_column(heading, overflow="fold")
    for heading in figures.values():
        layers.add_column(heading, justify="right", no_wrap=True)
    for layer in _by_op(rows, figures) if len(rows) > _LONGEST else rows:
        schedule = f"host: {layer['reason']}" if layer["device"] == "host" else layer["schedule"]
        words = (Text(printable(word)) for word in (layer["name"], layer["op"], schedule))
        layers.add_row(*words, *(_cell(key, layer.get(key, "")) for key in figures))
    totals = Table.grid(padding=(0, 2))
    for label, value in _headlines(report):
        totals.add_row(Text(label, "bold"), Text(printable(value)))
    return Group(layers, "", totals)
