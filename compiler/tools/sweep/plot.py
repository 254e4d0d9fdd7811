"""The Pareto plot of a sweep."""

import io
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure

from accc.report.charts import pareto_front
from accc.report.units import label, quantity, size
from accc.runtime.errors import printable
from accc.tools.sweep.table import Objectives, Result

_MOST_SERIES = 12


def plot(results: Sequence[Result]) -> bytes:
    """The cost against the first size that varies, the quality against the cost, and where the
    area varies, time and energy against that."""
    objectives = Objectives.of(results)
    cost = objectives.costs[0]
    panels = [(key, cost) for key in objectives.sizes[:1]]
    panels += [(cost, objectives.quality)] if objectives.quality else []
    if "area_mm2" in objectives.costs and len({x.number("area_mm2") for x in results}) > 1:
        panels += [("area_mm2", key) for key in ("seconds", "joules")]
    figure = Figure((6.5 * max(len(panels), 1), 4.8), dpi=120, layout="constrained")
    areas = figure.subplots(1, max(len(panels), 1), squeeze=False)[0]
    for axes, (x, y) in zip(areas, panels, strict=False):
        _scatter(axes, results, x, y, objectives.sizes[:1])
    if not panels:
        costs = [x.number(cost) for x in results]
        areas[0].barh(range(len(results)), costs, tick_label=[_name(x, results) for x in results])
        areas[0].xaxis.set_major_formatter(lambda value, _: quantity(cost, value))
        areas[0].set_xlabel(label(cost))
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _name(result: Result, results: Sequence[Result], without: Sequence[str] = ()) -> str:
    """The settings that tell a point from the others."""
    varying = [key for key in result.given if len({x.given[key] for x in results}) > 1]
    text = ", ".join(f"{key}={result.given[key]}" for key in varying if key not in without)
    return printable(text).replace("$", r"\$")  # else it would be read as mathematics


def _scatter(axes: Any, results: Sequence[Result], x: str, y: str, along: Sequence[str]) -> None:
    def columns(points: Sequence[Result]) -> list[list[float]]:
        return [[point.number(key) for point in points] for key in (x, y)]

    front = pareto_front(results, lambda point: (point.cost(x), point.cost(y)))
    axes.step(*columns(front), where="post", color="0.55", label="Pareto front", zorder=1)
    series: dict[str, list[Result]] = {}
    for result in results:
        series.setdefault(_name(result, results, along), []).append(result)
    if len(series) > _MOST_SERIES:
        series = {"": list(results)}
    for (name, points), marker in zip(series.items(), cycle("osD^vP")):
        axes.scatter(*columns(points), label=name, marker=marker, alpha=0.85, zorder=2)
    for key, values, axis, scale in zip(
        (x, y), columns(results), (axes.xaxis, axes.yaxis), ("xscale", "yscale"), strict=True
    ):
        spell = size if key.endswith(("buffer", ".size")) else partial(quantity, key)
        if min(values) > 0 and max(values) >= 8 * min(values):
            getattr(axes, f"set_{scale}")("log", base=10 if key == "relative_error" else 2)
        axis.set_major_formatter(lambda value, _, spell=spell: spell(float(value)))
        axis.set_label_text(label(key))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.legend(fontsize="small")
