"""Episodes in the form in which the critic learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array

# The critic's variances are in units of this much return.
NOISE = 1 / 30
# Of a run's unknown baseline.
BASELINE_VARIANCE = 1e4
# The same counts always get the same reward on a fold, so the Gaussian process may pass almost
# through each episode.
_MISFIT = 0.003
# Of a fold's own level, which one anchor evens out only roughly.
_FOLD_VARIANCE = 1.0


def returns_of(rewards: Sequence[float]) -> Array:
    """Halving the loss of reward counts the same at every budget and in every network."""
    return np.asarray(-np.log(np.maximum(1 - np.array(rewards), 1e-9)))


def contrasts(folds: Array) -> Array:
    """The covariance of what is peculiar to each episode's fold. It sums to 0 over the folds."""
    return np.asarray((folds[:, None] == folds) - 1 / len(set(folds.tolist())))


@dataclass(frozen=True)
class Experience:
    """Episodes of one run, which share a baseline. `actions` is [episode, part].

    `sensitivities` are the terms of the run's own Sensitivity. `ratios` are those that really ran,
    if they would get the same rewards here.
    """

    actions: Array
    returns: Array
    folds: Array
    sensitivities: Array
    ratios: Array | None
    weight: float = 1.0

    def best(self, count: int) -> "Experience":
        order = np.argsort(-self.returns, kind="stable")[:count]
        ratios = None if self.ratios is None else self.ratios[order]
        rows = self.actions[order], self.returns[order], self.folds[order]
        return Experience(*rows, self.sensitivities[order], ratios, self.weight)

    def covariance(self) -> Array:
        """Of the unknown levels and the noise. The critic fits the worst episodes least."""
        gaps = self.returns.max() - self.returns
        noise = 1 + (gaps / (np.median(gaps) + 1e-3)) ** 2
        # Without the ratios, all that is rugged in them is noise too.
        noise *= 1 if self.ratios is None else _MISFIT
        levels = BASELINE_VARIANCE + _FOLD_VARIANCE * contrasts(self.folds)
        return np.asarray(levels + np.diag(noise / self.weight))
