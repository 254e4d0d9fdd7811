"""What earlier searches, and an analytical model, say about every configuration of a space."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from accc.runtime.formats import Array
from accc.tuning.space import Config, Space, squared_distances

History: TypeAlias = Mapping[str, Iterable[tuple[Config, float | None]]]

# Slowdowns well beyond exp(_KNEE) count ever less: how bad a bad kernel is tells little.
_KNEE = 0.5
# The most measurements of one task from which its unmeasured configurations are predicted.
_SUPPORT = 192


def badness(times: Array) -> Array:
    """0 for the best time, about the relative loss near it, and compressed far from it.

    A failure (NaN) counts as much as the slowest success.
    """
    good = np.isfinite(times)
    if not good.any():
        return np.zeros(len(times))
    logs = np.log(np.maximum(np.where(good, times, times[good].max()), 1e-300))
    compressed: Array = _KNEE * np.log1p((logs - logs.min()) / _KNEE)
    return compressed


@dataclass(frozen=True)
class Prior:
    """`columns[i, t]` is the badness of configuration i according to the source t.

    `weights` add up to 1, and say how far each source is believed before anything is measured.
    """

    names: list[str]
    columns: Array
    weights: Array

    @property
    def mean(self) -> Array:
        mean: Array = self.columns @ self.weights
        return mean


def build_prior(
    space: Space,
    history: History,
    estimates: Array | None = None,
    similarity: Mapping[str, float] | None = None,
) -> Prior:
    """`similarity` scales the first weight of each task; the model's estimates have 1."""
    model = None if estimates is None else badness(estimates)
    names, columns, weights = [], [], []
    for name, trials in history.items():
        pairs = list(trials)
        column = _column(space, pairs, model)
        if column is not None:
            names.append(name)
            columns.append(column)
            # A handful of measurements says less than a whole search.
            weights.append((similarity or {}).get(name, 1.0) * len(pairs) / (len(pairs) + 8))
    if model is not None and model.any():
        names.append("analytical model")
        columns.append(model)
        weights.append(0.25 if weights else 1.0)
    table = np.array(columns).reshape(len(columns), len(space)).T
    return Prior(names, np.ascontiguousarray(table), np.array(weights) / (sum(weights) or 1))


def _column(
    space: Space, pairs: Sequence[tuple[Config, float | None]], model: Array | None
) -> Array | None:
    """One task's badness: as measured where it was, and by kernel regression elsewhere."""
    levels = space.levels([config for config, _ in pairs])
    times = np.array([time for _, time in pairs], np.float64)
    related = (levels >= 0).any(1)
    levels, values = levels[related], badness(times[related])
    if not np.isfinite(times[related]).any():
        return None
    numbers = space.find(levels)
    legal = numbers >= 0
    column = np.full(len(space), np.inf)
    np.minimum.at(column, numbers[legal], values[legal])
    if (missing := np.flatnonzero(np.isinf(column))).size:
        # The model gives the trend, and the measurements correct it.
        trend = np.zeros(len(space)) if model is None else model
        residuals = values - np.where(legal, trend[numbers], trend.mean())
        chosen = _support(values)
        support = space.embed(levels[chosen])
        reach = 1 + len(space.parameters) / 4
        kernel = np.exp(-squared_distances(support, support) / reach) + 0.05 * np.eye(len(chosen))
        # Searches measure what is promising, so what they left out is worse than their average.
        level = residuals.mean() + 0.5 * residuals.std() + 0.05
        factors = np.linalg.solve(kernel, residuals[chosen] - level).astype(np.float32)
        near = np.exp(-squared_distances(space.points[missing], support) / np.float32(reach))
        column[missing] = np.maximum(trend[missing] + level + near @ factors, 0.02)
    return column - column.min() if np.ptp(column) > 0 else None


def _support(values: Array) -> Array:
    """The best measurements, and an even sample of the others."""
    order = np.argsort(values, kind="stable")
    if len(order) <= _SUPPORT:
        return order
    best = _SUPPORT // 3
    others = np.linspace(best, len(order) - 1, _SUPPORT - best).astype(int)
    return np.concatenate([order[:best], order[others]])
