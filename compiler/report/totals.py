"""The totals of a report, each beside its limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

from accc.report.units import label, metric, quantity, size

Report: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Total:
    """`share` is how much of its bar is filled; beyond it, the bar shows the `excess`."""

    title: str
    value: str
    notes: Sequence[str] = ()
    share: float | None = None
    excess: bool = False


def seconds_of(layer: Report) -> float | None:
    return layer.get("seconds")


def traffic_of(layer: Report) -> int | None:
    traffic: int | None = layer.get("dram_bytes", layer.get("traffic_bytes"))
    return traffic


def minimises_traffic(report: Report) -> bool:
    return bool(report.get("objective", "traffic") == "traffic")


def objective_name(report: Report) -> str:
    names = {"edp": "energy times delay", "traffic": "traffic, then time"}
    return names.get(report["objective"], str(report["objective"]))


def totals(report: Report) -> Iterator[Total]:
    if not minimises_traffic(report):
        gap = f"gap {report['gap']:.2%}" if report["gap"] else "optimal"
        yield Total(f"Objective: {objective_name(report)}", gap, [report["stop_reason"]])
    if "dram_bytes" in report:
        yield _traffic(report)
    yield from other_totals(report)
    share = report["offloaded_macs"] / report["macs"] if report["macs"] else 1
    hosted = sum(layer["device"] == "host" for layer in report["layers"])
    notes = [f"{share:.1%} of {metric(report['macs'], 'MAC')}"]
    notes.append(f"{hosted:,} of {len(report['layers']):,} layers on the host")
    title = f"Work on {report['target']['name']}"
    yield Total(title, metric(report["offloaded_macs"], "MAC"), notes, share)


def other_totals(report: Report) -> Iterator[Total]:
    """Those that only some targets have."""
    if seeded := report.get("seeded_weights"):
        yield Total("Weights", "made up", [f"{seeded:,} seeded tensors, so outputs mean nothing"])
    if scratchpad := report.get("scratchpad"):
        used, capacity = _peak(scratchpad, len(report["layers"])), scratchpad["capacity"]
        notes = [f"{used / capacity:.0%} of {size(capacity)}"]
        if spills := sum(bool(block.get("spilled")) for block in scratchpad["blocks"]):
            notes.append(f"{spills:,} spilled to DRAM")
        yield Total("Scratchpad, at its fullest", size(used), notes, used / capacity)
    if seconds := report.get("seconds"):
        yield _time(report, seconds)
    if (joules := report.get("joules")) and (least := report.get("floor_joules")):
        notes = [f"{joules / least:.3f} times the floor of {metric(least, 'J')}"]
        yield Total("Energy", metric(joules, "J"), notes, min(least / joules, 1), True)
    if area := report.get("area_mm2"):
        array = report["machine"]["array"]["area_mm2"]
        yield Total("Area", quantity("area_mm2", area), [f"{1 - array / area:.0%} is memory"])
    for name, entry in report.get("resources", {}).items():
        used, limit = entry["used"], entry["limit"]
        share = used / limit if limit else 0
        notes = [f"{share:.0%} of {quantity(name, limit)}"]
        yield Total(label(name), quantity(name, used), notes, min(share, 1))
    if measured := report.get("format_error"):
        yield _format_error(measured)
    if timed := report.get("bench"):
        title = "Time of the simulator" if timed["simulated"] else "Time, measured"
        notes = [f"99th percentile: {metric(timed['p99_seconds'], 's')}"]
        if "device_seconds" in timed:
            notes.append(f"on the device: {metric(timed['device_seconds'], 's')}")
        yield Total(title, metric(timed["median_seconds"], "s"), notes)
    accuracy = report.get("accuracy", {})
    for entry in accuracy.get("metrics", ()):
        name, reference = entry["name"], entry.get("reference")
        share = entry["value"] if name.endswith("accuracy") else None
        spell = partial(quantity, name) if share is None else "{:.2%}".format
        notes = [] if reference is None else [f"float model: {spell(reference)}"]
        notes.append(f"on {accuracy['samples']:,} samples")
        yield Total(label(name), spell(entry["value"]), notes, share)


def _format_error(measured: Report) -> Total:
    title = "Error of the formats"
    if not measured["runs"]:
        return Total(title, "not measured", [measured["reason"]])
    error = measured.get("relative_error")
    notes = [f"{measured['runs']} {measured['inputs']} run{'s' * (measured['runs'] > 1)}"]
    notes += [f"most in {measured['worst_layer']}"] if "worst_layer" in measured else []
    return Total(title, "not finite" if error is None else f"{error:.3g}", notes)


def _traffic(report: Report) -> Total:
    traffic, floor, notes = report["dram_bytes"], report.get("floor_bytes"), []
    if minimises_traffic(report) and (bound := report.get("lower_bound_bytes")):
        gap = "optimal" if report.get("status") == "optimal" else f"gap {1 - bound / traffic:.2%}"
        notes.append(f"lower bound {size(bound)}: {gap}")
    if floor:
        notes.append(f"{traffic / floor:.3f} times the floor of {size(floor)}")
    return Total(
        "DRAM traffic", size(traffic), notes, floor and min(floor / (traffic or 1), 1), True
    )


def _peak(scratchpad: Report, steps: int) -> int:
    """Blocks may share bytes, as a result does with the input that it overwrites."""
    live: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    for block in scratchpad["blocks"]:
        for step in live[block["first"] : block["last"] + 1]:
            step.append((block["address"], block["address"] + block["size"]))

    def covered(spans: list[tuple[int, int]]) -> int:
        spans.sort()
        reached = accumulate((end for _, end in spans), max, initial=0)
        return sum(max(end - max(at, to), 0) for (at, end), to in zip(spans, reached, strict=False))

    return max(map(covered, live), default=0)


def _time(report: Report, seconds: float) -> Total:
    roof = report.get("roofline")
    energy = [f"energy: {metric(report['joules'], 'J')}"] if "joules" in report else []
    if not roof:
        return Total("Time, modelled", metric(seconds, "s"), energy)
    if least := report.get("floor_seconds"):
        notes = [f"{seconds / least:.3f} times the floor of {metric(least, 's')}"]
        return Total("Time", metric(seconds, "s"), notes, min(least / seconds, 1), True)
    least = sum(
        max(x["macs"] / roof["macs_per_second"], (traffic_of(x) or 0) / roof["bytes_per_second"])
        for x in report["layers"]
        if x["device"] != "host"
    )
    notes = [f"the roofline allows {metric(least, 's')}", *energy]
    return Total(
        f"Time, {roof['basis']}", metric(seconds, "s"), notes, min(least / seconds, 1), True
    )
