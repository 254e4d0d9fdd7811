"""The drawing of an `npu` machine: its parts from the outside in, each with its share of energy."""

from collections.abc import Sequence
from dataclasses import dataclass

from accc.report.totals import Report
from accc.report.units import metric, quantity, size

_COLOURS = {"inputs": "fetched", "weights": "base", "outputs": "excess"}
_REST = "tile"


@dataclass(frozen=True)
class Part:
    """`bars` have a colour, a share of the whole energy, and a tip."""

    name: str
    about: str
    bars: Sequence[tuple[str, float, str]]
    figures: Sequence[str]


@dataclass(frozen=True)
class Group:
    title: str
    several: bool
    parts: Sequence[Part]


@dataclass(frozen=True)
class Drawing:
    groups: Sequence[Group]
    legend: dict[str, str]


def _traffic(counts: Report) -> list[str]:
    return [f"{size(counts['read_bytes'])} read", f"{size(counts['write_bytes'])} written"]


def _level(level: Report, joules: float) -> Part:
    about = [size(level["size_bytes"])] if "size_bytes" in level else []
    about += [metric(level["bytes_per_second"], "B/s")] if "bytes_per_second" in level else []
    about += level["holds"] if 0 < len(level.get("holds", ())) < len(_COLOURS) else []
    bars = [
        (
            _COLOURS[name],
            own["joules"] / joules,
            f"{name}: {', '.join([metric(own['joules'], 'J'), *_traffic(own)])}",
        )
        for name, own in level["operands"].items()
    ]
    area = quantity("area_mm2", level.get("area_mm2", ""))
    figures = [metric(level["joules"], "J"), *_traffic(level), area]
    return Part(level["name"], ", ".join(about), bars, figures)


def drawing(report: Report) -> Drawing | None:
    if not (machine := report.get("machine")):
        return None
    joules, array, cores = report["joules"] or 1, machine["array"], machine["cores"]

    def plain(name: str, about: str, own: float, area: object = "") -> Part:
        figures = [metric(own, "J"), "", "", quantity("area_mm2", area)]
        return Part(name, about, [(_REST, own / joules, f"{name}: {figures[0]}")], figures)

    shape = "x".join(map(str, array["shape"]))
    titles = {
        "board": "Off chip",
        "chip": "On chip",
        "core": f"In each of {cores} cores" if cores > 1 else "In the core",
        "pe": f"In each of {shape} PEs",
    }
    parts = {
        per: [_level(x, joules) for x in machine["levels"] if x["per"] == per] for per in titles
    }
    parts["chip"].append(plain("leakage", "of the whole chip", machine["leakage_joules"]))
    about = f"dataflow {array['dataflow']}"
    parts["pe"].append(plain("multiplier", about, array["joules"], array["area_mm2"]))
    titles["pe"] += f", in {cores} cores" * (cores > 1 and not parts["core"])
    several = {"core": cores > 1, "pe": True}
    groups = [Group(titles[x], several.get(x, False), own) for x, own in parts.items() if own]
    return Drawing(groups, {kind: name for name, kind in _COLOURS.items()})
