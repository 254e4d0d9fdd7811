"""The geometry of the report's charts. Positions are percentages, from the left and the top."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from accc.report.totals import Report, seconds_of, traffic_of
from accc.report.units import is_number, metric, quantity, size
from accc.runtime.integers import ceil_div

T = TypeVar("T")
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Mark:
    """A box, or without a size a dot. `kind` is its colour, and `layer` is where a click leads."""

    kind: str
    tip: str
    x: float
    y: float
    width: float = 0
    height: float = 0
    layer: int | None = None


@dataclass(frozen=True)
class Chart:
    """`legend` says what each kind of mark means. Only the kinds that occur are listed."""

    name: str
    title: str
    marks: Sequence[Mark]
    y_ticks: Ticks
    legend: dict[str, str]
    x_ticks: Ticks = field(default_factory=list)
    x_label: str = ""
    y_label: str = ""
    line: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    log: bool = False

    @staticmethod
    def around(values: Sequence[float], log: bool | None = None) -> "_Scale":
        low, high = min(values), max(values)
        if log or (log is None and low > 0 and high > 30 * low):
            return _Scale(low / 1.6, high * 1.6, True)
        margin = (high - low or abs(high) or 1) / 12
        return _Scale(max(low - margin, min(low, 0)), high + margin)

    def across(self, value: float) -> float:
        warp = math.log if self.log else float
        return 100 * (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))

    def down(self, value: float) -> float:
        return 100 - self.across(value)

    def values(self, binary: bool = False, most: int = 5) -> list[float]:
        """Round values within the scale."""
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            steps = (1, 2, 5) if len(powers) < 5 else (1,)
            candidates = [m * 10.0**p for p in powers[:: ceil_div(len(powers), 9)] for m in steps]
            return [x for x in candidates if self.low <= x <= self.high]
        rough = (self.high - self.low) / most
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(m * decade for m in (1, 2, 5, 10) if m * decade >= rough)
        step = max(2.0 ** math.ceil(math.log2(rough)), 1) if binary else step
        return [i * step for i in range(math.ceil(self.low / step), int(self.high / step) + 1)]


def layer_ticks(count: int) -> Ticks:
    numbers = _Scale(0, count).values(most=min(count, 12))
    return [(100 * (n - 0.5) / count, f"{n:.0f}") for n in numbers if n >= 1]


def pareto_front(points: Sequence[T], costs: Callable[[T], tuple[float, float]]) -> list[T]:
    """The points that no other matches in both costs and beats in one, by rising first cost."""
    front: list[T] = []
    for point in sorted(points, key=costs):
        if not front or costs(point)[1] < costs(front[-1])[1] or costs(point) == costs(front[-1]):
            front.append(point)
    return front


def timelines(report: Report) -> Iterator[Chart]:
    """The charts that have the layers, in running order, along their width."""
    layers = report["layers"]
    if any(traffic_of(x) for x in layers):
        yield _bars(layers, "traffic", "Traffic of each layer", "bytes", traffic_of)
    if report.get("scratchpad") and layers:
        yield _scratchpad(report["scratchpad"], layers)
    if any(map(seconds_of, layers)):
        yield _bars(layers, "time", "Time of each layer", "seconds", seconds_of)
    elif any(x["macs"] for x in layers) and not any(map(traffic_of, layers)):
        yield _bars(layers, "work", "Work of each layer", "macs", lambda x: x["macs"])


def _bars(
    layers: Sequence[Report], name: str, title: str, unit: str, height: Callable[[Report], Any]
) -> Chart:
    values = [x if is_number(x) else 0 for x in map(height, layers)]
    scale, slot, marks = _Scale(0, max(values) * 1.04 or 1), 100 / len(layers), []
    gap = 0.12 * slot if len(layers) <= 150 else 0
    floored = name == "traffic" and all("floor_bytes" in x for x in layers)
    for i, (layer, value) in enumerate(zip(layers, values, strict=True)):
        tip = f"{i + 1}. {layer['name']}: {quantity(unit, value)}"
        parts = [("host" if layer["device"] == "host" else "base", 0, value)]
        if floored:
            floor = min(layer["floor_bytes"], value)
            parts, tip = (
                [("base", 0, floor), ("excess", floor, value)],
                f"{tip}, floor {size(floor)}",
            )
        marks += [
            Mark(
                kind,
                tip,
                i * slot + gap,
                scale.down(top),
                slot - 2 * gap,
                scale.across(top - at),
                i,
            )
            for kind, at, top in parts
            if top > at
        ]
    legend = {"base": "floor: weights, inputs and outputs, once", "excess": "above the floor"}
    ticks = [(scale.down(x), quantity(unit, x)) for x in scale.values(unit == "bytes", 4)]
    return Chart(name, title, marks, ticks, legend if floored else {"host": "on the host"})


def _scratchpad(scratchpad: Report, layers: Sequence[Report]) -> Chart:
    blocks, capacity = scratchpad["blocks"], scratchpad["capacity"]
    top = max((x["address"] + x["size"] for x in blocks), default=capacity)
    # A small model in a large memory would be a line along the bottom.
    scale = _Scale(0, capacity if top > capacity / 4 else max(top, 1) * 1.1)
    slot, marks = 100 / len(layers), []
    for block in blocks:
        first, last, address = block["first"], block["last"], block["address"]
        kind = {"tensor": "resident", "band": "band"}.get(block["kind"], "tile")
        kind = "spilled" if block.get("spilled") else "fetched" if block.get("fetched") else kind
        when = f"layer {first + 1}" if first == last else f"layers {first + 1} to {last + 1}"
        events = "".join(f", {event}" for event in ("fetched", "spilled") if block.get(event))
        tip = f"{block['name']}: {size(block['size'])} at {address:,}, {when}{events}"
        y, height = scale.down(address + block["size"]), scale.across(block["size"])
        marks.append(Mark(kind, tip, first * slot, y, (last + 1 - first) * slot, height, first))
    legend = {
        "tile": "tiles",
        "resident": "tensor that stays on chip",
        "band": "rows between fused layers",
        "fetched": "fetched from DRAM",
        "spilled": "spilled to DRAM",
    }
    title = "Scratchpad: address against time"
    if scale.high < capacity:
        title += f" (the first {size(scale.high)} of {size(capacity)})"
    ticks = [(scale.down(x), size(x)) for x in scale.values(True, 4)]
    if len(memories := scratchpad.get("memories", ())) > 1:
        starts = (f"{x['name']} from {size(x['address'])}" for x in memories)
        title += f" ({', '.join(starts)})"
    return Chart("scratchpad", title, marks, ticks, legend)


def _timeline(timeline: Report, seconds: float, layers: Sequence[Report]) -> Chart:
    lanes, owners = timeline["busy"], timeline["layers"]
    slot, height, marks = 100 / len(owners), 100 / len(lanes), []
    kinds = {"store": "spilled", "drain": "spilled", "array": "base", "vector": "host"}
    for lane, (unit, shares) in enumerate(lanes.items()):
        for i, (share, owner) in enumerate(zip(shares, owners, strict=True)):
            tip = f"{owner + 1}. {layers[owner]['name']}: {unit} is busy {share:.0%} of the time"
            filled = 0.9 * height * share
            top = (lane + 1) * height - filled
            kind = kinds.get(unit.split()[0], "fetched")
            marks += [Mark(kind, tip, i * slot, top, slot, filled, owner)] * bool(share)
    scale = _Scale(0, seconds)
    return Chart(
        "timeline",
        "Timeline",
        marks,
        [((lane + 1) * height, unit) for lane, unit in enumerate(lanes)],
        {},
        [(scale.across(x), metric(x, "s")) for x in scale.values(most=8)],
        "Time",
        "How busy each unit is",
    )


def plots(report: Report) -> Iterator[Chart]:
    if report.get("timeline") and report["seconds"]:
        yield _timeline(report["timeline"], report["seconds"], report["layers"])
    if (roof := report.get("roofline")) and (chart := _roofline(roof, report["layers"])):
        yield chart
    for i, plot in enumerate(report.get("pareto", ())):
        if points := [p for p in plot["points"] if is_number(p["x"]) and is_number(p["y"])]:
            yield _pareto(f"pareto{i}", plot, points)


def _roofline(roof: Report, layers: Sequence[Report]) -> Chart | None:
    peak, bandwidth = roof["macs_per_second"], roof["bytes_per_second"]
    points = []
    for i, layer in enumerate(layers):
        if layer["macs"] and (traffic := traffic_of(layer)) and layer["device"] != "host":
            intensity, seconds = layer["macs"] / traffic, seconds_of(layer)
            rate = layer["macs"] / seconds if seconds else min(peak, intensity * bandwidth)
            points.append((i, intensity, rate))
    if not points:
        return None
    ridge = peak / bandwidth
    xs = _Scale.around([ridge / 2, ridge * 2, *(x for _, x, _ in points)], True)
    ys = _Scale.around([peak, xs.low * bandwidth, *(y for _, _, y in points)], True)
    marks = [
        Mark(
            "base" if x >= ridge else "excess",
            f"{i + 1}. {layers[i]['name']}: {x:.3g} MACs a byte, {metric(y, 'MAC/s')}",
            xs.across(x),
            ys.down(y),
            layer=i,
        )
        for i, x, y in points
    ]
    corners = (xs.low, xs.low * bandwidth), (ridge, peak), (xs.high, peak)
    return Chart(
        "roofline",
        f"Roofline, {roof['basis']}: {metric(peak, 'MAC/s')} and {metric(bandwidth, 'B/s')}",
        marks,
        [(ys.down(y), metric(y)) for y in ys.values()],
        {"base": "bound by arithmetic", "excess": "bound by memory"},
        [(xs.across(x), metric(x)) for x in xs.values()],
        "MACs for each byte moved",
        "MACs a second",
        [(xs.across(x), ys.down(y)) for x, y in corners],
    )


def _pareto(name: str, plot: Report, points: Sequence[Report]) -> Chart:
    xs, ys = (_Scale.around([p[axis] for p in points]) for axis in "xy")
    front = pareto_front(points, lambda p: (p["x"], p["y"]))
    best, kinds = set(map(id, front)), ("tile", "base", "excess")
    marks = [
        Mark(
            kinds[2 if p.get("chosen") else id(p) in best],
            f"{p.get('label', '')}: {metric(p['x'])}, {metric(p['y'])}",
            xs.across(p["x"]),
            ys.down(p["y"]),
        )
        for p in points
    ]
    corners = [(xs.across(p["x"]), ys.down(p["y"])) for p in front]
    steps = [
        (x, corners[max(i - back, 0)][1]) for i, (x, _) in enumerate(corners) for back in (1, 0)
    ]
    return Chart(
        name,
        plot["title"],
        sorted(marks, key=lambda mark: kinds.index(mark.kind)),
        [(ys.down(y), metric(y, digits=6)) for y in ys.values()],
        dict(zip(kinds, ("dominated", "on the Pareto front", "chosen"), strict=True)),
        [(xs.across(x), metric(x, digits=6)) for x in xs.values()],
        plot["x_label"],
        plot["y_label"],
        steps,
    )
