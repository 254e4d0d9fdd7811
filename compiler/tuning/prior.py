"""What earlier searches, and an analytical model, say about every configuration of a space."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from accc.runtime.formats import Array
from accc.tuning.space import Config, Space, squared_distances

Pairs: TypeAlias = Sequence[tuple[Config, float | None]]
History: TypeAlias = Mapping[str, Iterable[tuple[Config, float | None]]]

# Slowdowns well beyond exp(_KNEE) count ever less: how bad a bad kernel is tells little.
_KNEE = 0.25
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


@dataclass(frozen=True)
class Source:
    """One opinion: the badness of every configuration, and how much it counts."""

    name: str
    column: Array | None
    weight: float


def combine(space: Space, sources: Sequence[Source], estimates: Array | None) -> Prior:
    """The prior of those sources that tell configurations apart, and of the analytical model."""

    def useful(some: Iterable[Source]) -> list[Source]:
        return [x for x in some if x.column is not None and np.ptp(x.column) > 0 and x.weight > 0]

    kept = useful(sources)
    if estimates is not None:
        kept += useful([Source("the analytical model", badness(estimates), 0.25)])
    table = np.array([x.column for x in kept]).reshape(len(kept), len(space)).T
    weights = np.array([x.weight for x in kept])
    return Prior(
        [x.name for x in kept], np.ascontiguousarray(table), weights / (weights.sum() or 1)
    )


def build_prior(space: Space, history: History, estimates: Array | None = None) -> Prior:
    sources = []
    for name, trials in history.items():
        pairs = list(trials)
        sources.append(Source(name, as_measured(space, pairs), evidence(len(pairs))))
    return combine(space, sources, estimates)


def evidence(trials: int) -> float:
    """A handful of measurements says less than a whole search."""
    return trials / (trials + 8)


def as_measured(space: Space, pairs: Pairs) -> Array | None:
    """Another task's badness: as measured where it was, and by kernel regression elsewhere."""
    levels, times = _related(space, pairs)
    if not np.isfinite(times).any():
        return None
    values, numbers = badness(times), space.find(levels)
    values[np.isnan(times)] = max(values.max(), 0.15)
    column = np.full(len(space), np.inf)
    np.minimum.at(column, numbers[numbers >= 0], values[numbers >= 0])
    if (missing := np.flatnonzero(np.isinf(column))).size:
        # Searches measure what is promising, so what they left out is worse than their average.
        level = values.mean() + 0.5 * values.std() + 0.05
        column[missing] = np.maximum(_regress(space, levels, values, level, missing), 0.01)
    shifted: Array = column - column.min()
    return shifted


def as_corrected(space: Space, ratios: Pairs, estimates: Array) -> Array | None:
    """The badness of the estimates, once they are wrong in the way that they were on another task.

    `ratios` are that task's times over its own estimates. So the model accounts for how the shapes
    differ, and the measurements for what the model lacks.
    """
    levels, values = _related(space, ratios)
    if not (passed := values > 0).any():
        return None
    logs = np.log(np.where(passed, values, values[passed].max()))
    level = logs.mean() + 0.5 * logs.std()
    return badness(estimates * np.exp(_regress(space, levels, logs, level, np.arange(len(space)))))


def _related(space: Space, pairs: Pairs) -> tuple[Array, Array]:
    """The genes and times of the configurations that share a parameter with the space."""
    levels = space.levels([config for config, _ in pairs])
    related = (levels >= 0).any(1)
    return levels[related], np.array([time for _, time in pairs], np.float64)[related]


def _regress(space: Space, levels: Array, values: Array, level: float, wanted: Array) -> Array:
    """Values for the `wanted` configurations, which tend to `level` far from all that are known."""
    order = np.argsort(values, kind="stable")
    if len(order) > _SUPPORT:  # the best, and an even sample of the others
        best = _SUPPORT // 3
        others = np.linspace(best, len(order) - 1, _SUPPORT - best).astype(int)
        order = np.concatenate([order[:best], order[others]])
    support, length_scale = space.embed(levels[order]), np.float32(1 + len(space.parameters) / 4)
    kernel = np.exp(-squared_distances(support, support) / length_scale) + 0.03 * np.eye(len(order))
    factors = np.linalg.solve(kernel, values[order] - level).astype(np.float32)
    parts = [
        np.exp(-squared_distances(space.points[some], support) / length_scale) @ factors
        for some in np.array_split(wanted, 1 + len(wanted) // 4096)
    ]
    predicted: Array = level + np.concatenate(parts).astype(np.float64)
    return predicted
