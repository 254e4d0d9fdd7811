"""The results of a sweep as a table, and which of them are Pareto-optimal."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.report.units import is_number
from accc.tools.sweep.point import FAILED, Row, failure

# With several models, the column that names each row's, and the name of their totals.
MODEL, ALL = "model", "all"

_COSTS = ("dram_bytes", "seconds", "joules", "area_mm2")
_SUMMED = ("macs", "offloaded_macs", "dram_bytes", "cycles", "seconds", "joules")
# Of each of these kinds, only the first figure that every point has is an objective.
_LAST_RESORTS = ("arena_bytes", "macs")
_QUALITIES = ("accuracy", "relative_error")


@dataclass(frozen=True)
class Result:
    """`given` has the settings as the user wrote them, and `values` as the target read them."""

    given: Mapping[str, str]
    values: Mapping[str, Any]
    figures: Row

    def number(self, key: str) -> float:
        return float(self.values[key] if key in self.values else self.figures[key])

    def cost(self, key: str) -> float:
        """Less is better."""
        return -self.number(key) if key == "accuracy" else self.number(key)


@dataclass(frozen=True)
class Objectives:
    """`sizes` are the settings that vary and are numbers, such as the buffer's size.

    `costs` that vary come first.
    """

    sizes: list[str]
    costs: list[str]
    quality: str | None

    @staticmethod
    def of(results: Sequence[Result]) -> "Objectives":
        def known(keys: Sequence[str]) -> list[str]:
            return [key for key in keys if all(key in x.figures for x in results)]

        columns = {key: [x.values[key] for x in results] for key in results[0].values}
        sizes = [key for key, xs in columns.items() if all(map(is_number, xs)) and len({*xs}) > 1]
        costs = known(_COSTS) or known(_LAST_RESORTS)[:1]
        costs.sort(key=lambda key: len({x.figures[key] for x in results}) == 1)
        return Objectives(sizes, costs, next(iter(known(_QUALITIES)), None))


def succeeded(results: Sequence[Result]) -> list[Result]:
    return [x for x in results if x.figures["status"] != FAILED]


def with_totals(results: Sequence[Result], models: int) -> list[Result]:
    """After the models of each point, a row for running them all, one after the other."""
    points: dict[str, list[Result]] = {}
    for result in results:
        points.setdefault(repr({**result.given, MODEL: ALL}), []).append(result)
    for own in (x for x in points.values() if len(x) == models > 1):
        figures = failure("one of the models failed")
        if len(succeeded(own)) == models:
            shared = [key for key in own[0].figures if all(key in x.figures for x in own)]
            figures = {"status": "ok"}
            for key in (x for x in shared if x in (*_SUMMED, "area_mm2")):
                total = (sum if key in _SUMMED else max)(x.figures[key] for x in own)
                figures[key] = total if isinstance(total, int) else float(f"{total:.6g}")
        own.append(Result({**own[0].given, MODEL: ALL}, own[0].values, figures))
    return [x for own in points.values() for x in own] if models > 1 else list(results)


def to_rows(results: Sequence[Result]) -> list[Row]:
    """Each model has its own Pareto front."""
    optimal = set()
    for model in {x.given.get(MODEL) for x in succeeded(results)}:
        good = [x for x in succeeded(results) if x.given.get(MODEL) == model]
        objectives = Objectives.of(good)
        keys = [*objectives.sizes, *objectives.costs, *filter(None, [objectives.quality])]
        costs = np.array([[x.cost(key) for key in keys] for x in good])
        for result, own in zip(good, costs, strict=True):
            if not ((costs <= own).all(1) & (costs < own).any(1)).any():
                optimal.add(id(result))
    return [
        {**x.given, "status": None, "pareto": id(x) in optimal, **x.figures, **x.given}
        for x in results
    ]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    formula = isinstance(value, str) and re.match(r"\s*[=+@-](?![\d.]+$)", value)
    return f"'{value}" if formula else value


def to_csv(rows: Sequence[Row]) -> bytes:
    columns = [*dict.fromkeys(key for row in rows for key in row if key != "error"), "error"]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(key)) for key in columns] for row in rows)
    return text.getvalue().encode(errors="replace")
