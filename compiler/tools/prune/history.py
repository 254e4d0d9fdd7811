"""Adapts earlier runs to a new budget or network, for three ways of learning from them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.agent import weight_shapes
from accc.tools.prune.experience import NOISE, Experience, returns_of
from accc.tools.prune.sensitivity import Sensitivity
from accc.tools.prune.states import View

WAYS = ("agent", "replay", "guide")

_RUNS_USED = 4
# The distance at which a run counts half.
_NEAR = 0.02
_TREND_RIDGE = 0.3
_GUIDES, _ELITE = 3, 5
# How far the sensitivity alone misses a return, and how far its traits' weights may be from zero.
_SENSITIVITY_MISFIT, _GUIDE_SPREAD = 0.07, np.array([1.0, 0.12, 0.05])
# Deviations of the slopes and curvatures in a run's own account of its returns.
_SLOPE_SPREAD, _CURVATURE_SPREAD = 1.0, 2.0
# A run starts as if it had foretold so many episodes, and counts fully from this correlation.
_CREDIT, _GOOD_FIT = 2, 0.5


@dataclass(frozen=True)
class Record:
    """An earlier run. `layout` names and sizes its parts. Its choices are [episode, part].

    `repeatable` says that with the same layout, its episodes would get the same rewards again.
    """

    name: str
    states: Array
    layout: Sequence[tuple[str, int]]
    ratios: Array
    actions: Array
    rewards: Sequence[float]
    folds: Sequence[int]
    weights: Mapping[str, Array] | None
    sensitivity: Sensitivity
    repeatable: bool = True

    def check(self) -> None:
        """Raises ValueError for what could not have come from a search."""
        weights = self.weights or {}
        arrays = self.states, self.actions, self.sensitivity.curves, *weights.values()
        if not all(np.isfinite(x).all() for x in arrays):
            raise ValueError("it holds NaN or infinity")
        if self.weights is not None and weight_shapes(self.states) != {
            name: x.shape for name, x in weights.items()
        }:
            raise ValueError("its agent has other shapes")


@dataclass(frozen=True)
class Lessons:
    """An agent's weights to start from, episodes to replay, and actions to try first."""

    weights: Mapping[str, Array] | None = None
    replay: Sequence[Experience] = ()
    guides: Sequence[Array] = ()
    sources: Sequence[str] = ()
    episodes: Sequence[int] = ()

    def digest(self) -> list[tuple[str, int]]:
        """Changes when a source is added or grows."""
        return [(PurePath(x).name, n) for x, n in zip(self.sources, self.episodes, strict=True)]


def _distance(view: View, record: Record) -> float:
    return float(((view.states - record.states[view.nearest(record.states)]) ** 2).mean())


def _trend(states: Array, actions: Array) -> Array:
    """How a policy's action changes with the state."""
    x = states - states.mean(axis=0)
    return np.linalg.solve(x.T @ x + _TREND_RIDGE * np.eye(x.shape[1]), x.T @ actions)


def _least_loss(view: View, run: Experience) -> Array:
    """The best actions here, if errors cost what they did in an earlier run."""
    solved = np.linalg.solve(run.covariance() * _SENSITIVITY_MISFIT**2, run.sensitivities)
    precision = run.sensitivities.T @ solved + np.diag(_GUIDE_SPREAD**-2)
    traits = np.linalg.solve(precision, solved.T @ run.returns)
    return view.least_loss(np.maximum(view.sensitivity.traits @ traits, 1e-3))


class Forecast:
    """What an earlier run alone says of this problem's returns, by a ridge regression."""

    def __init__(self, view: View, run: Experience) -> None:
        self._shares, terms = view.shares, self._terms(view.shares, run)
        covariance = replace(run, ratios=None, weight=1.0).covariance() * NOISE**2
        self._weights = terms.T @ np.linalg.solve(terms @ terms.T + covariance, run.returns)

    @staticmethod
    def _terms(shares: Array, run: Experience) -> Array:
        slopes, curvatures = _SLOPE_SPREAD * run.actions, _CURVATURE_SPREAD * run.actions**2
        return np.column_stack([run.sensitivities, shares * slopes, shares * curvatures])

    def fit(self, own: Experience) -> float:
        """From 1, if the present run's episodes bear it out, down to 0."""
        foretold, count = self._terms(self._shares, own) @ self._weights, len(own.returns) - 1
        if not (np.ptp(foretold) > 1e-9 and np.ptp(own.returns) > 1e-9):
            return 1.0
        correlation = (count * np.corrcoef(foretold, own.returns)[0, 1] + _CREDIT) / (
            count + _CREDIT
        )
        return float(np.clip(correlation / _GOOD_FIT, 0, 1))


def adapt(view: View, records: Sequence[Record], ways: Collection[str]) -> Lessons:
    """Each part takes over what the most similar part did, corrected for their difference."""
    usable = [record for record in records if len(record.rewards) and ways]
    nearest = sorted(usable, key=lambda record: _distance(view, record))[:_RUNS_USED]
    weights, replay, guides = None, [], []
    for record in nearest:
        same = list(record.layout) == view.budget.layout
        parts = np.arange(len(view.states)) if same else view.nearest(record.states)
        returns, folds = returns_of(record.rewards), np.array(record.folds)
        likeness = 1 / (1 + _distance(view, record) / _NEAR)
        if "agent" in ways and record.weights and weights is None:
            # What was peculiar to a part holds only for one that is much the same.
            weights = {
                name: likeness * x[parts] if name.endswith("table") else x
                for name, x in record.weights.items()
            }
        best = np.argsort(-returns, kind="stable")[:_ELITE]
        trend = _trend(record.states, record.actions[best].mean(axis=0))
        actions = record.actions[:, parts] + (view.states - record.states[parts]) @ trend
        sensitivities = record.sensitivity.terms(record.ratios)
        if "replay" in ways:
            ran = record.ratios if same and record.repeatable else None
            fitted = view.actions(view.counts(actions))
            replay.append(Experience(fitted, returns, folds, sensitivities, ran, likeness))
        if "guide" in ways:
            # The mean of the best episodes has shed their noise, but fits other parts less well.
            elite = actions[best].mean(axis=0)
            least = _least_loss(view, Experience(actions, returns, folds, sensitivities, None))
            guides.append([elite, least] if same else [least, elite])
    first = [pair[rank] for rank in range(2) for pair in guides][:_GUIDES]
    names, episodes = [x.name for x in nearest], [len(x.rewards) for x in nearest]
    return Lessons(weights, replay, first, names, episodes)
