"""The results of a sweep as a table, and which of them are Pareto-optimal."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.report.units import is_number
from accc.tools.sweep.point import FAILED, Row

_COSTS = ("dram_bytes", "seconds", "joules")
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


def to_rows(results: Sequence[Result]) -> list[Row]:
    optimal = set()
    if good := succeeded(results):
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
