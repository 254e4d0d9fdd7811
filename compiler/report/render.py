"""The report as a summary for the terminal."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from accc.report.totals import Report, other_totals
from accc.runtime.errors import printable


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
    lines += [(label, f"{report[key]:,}") for key, label in counts.items() if key in report]
    if "status" in report:
        lines += [
            ("Status", ": ".join(filter(None, [report["status"], report.get("stop_reason")])))
        ]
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
    return {key: x for key, x in known.items() if any(key in layer for layer in report["layers"])}


def to_terminal(report: Report) -> Group:
    figures = _figures(report)
    layers = Table(box=None, pad_edge=False)
    for heading in ("Layer", "Op", "Schedule"):
        layers.add_column(heading, overflow="fold")
    for heading in figures.values():
        layers.add_column(heading, justify="right", no_wrap=True)
    for layer in report["layers"]:
        schedule = f"host: {layer['reason']}" if layer["device"] == "host" else layer["schedule"]
        words = (Text(printable(word)) for word in (layer["name"], layer["op"], schedule))
        layers.add_row(*words, *(f"{layer[key]:,}" if key in layer else "" for key in figures))
    totals = Table.grid(padding=(0, 2))
    for label, value in _headlines(report):
        totals.add_row(Text(label, "bold"), Text(printable(value)))
    return Group(layers, "", totals)
