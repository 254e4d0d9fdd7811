"""A Gaussian process over the residuals of the critic's quadratic fit, by the parts' ratios.

Its smooth part is the sensitivity of local errors. The rest is rugged: a part's channels are few,
some matter more than their errors say, and the errors of different parts add up or cancel.
Each fold of samples adds ruggedness of its own. Predictions are for the mean of the folds.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag, cholesky, solve_triangular
from scipy.spatial.distance import cdist

from accc.runtime.formats import Array
from accc.tools.prune.experience import BASELINE_VARIANCE, NOISE, Experience, contrasts
from accc.tools.prune.states import View

# Deviations of the weights of errors: those of the traits, and what is peculiar to a part.
_TRAIT_SPREAD, _PART_SPREAD = np.array([1.0, 0.5, 0.5]), 0.3
# Heights are in units of NOISE: of narrow tents over each ratio, of a random walk along each
# part's error, and of what depends on all errors together and fades over their distance.
_KNOTS, _TENT_WIDTH, _TENT_HEIGHT = np.linspace(0, 1, 17), 0.09, 0.7
_WALK_HEIGHT, _JOINT_HEIGHT, _JOINT_LENGTH_SCALE = 2.0, 1.5, 0.5
# Of a parabola in each ratio, around the best episode: the doubt in the critic's own parabolas.
_BOWL_HEIGHT = 15.0
# The variance of what suits only one fold's samples, beside that of the walk and the joint term.
_LUCK = 0.5


class ResidualProcess:
    """Given `replay`, whose first run is the present one, and the traits' weights `before` it.

    The parabolas are fitted to what `whiten` gives. `fit` then takes what they leave.
    """

    def __init__(self, view: View, replay: Sequence[Experience], before: Array) -> None:
        self._view, self._before = view, before
        sizes = [len(x.returns) for x in replay]
        self._own = np.arange(sum(sizes)) < sizes[0]
        self._ran = np.repeat([x.ratios is not None for x in replay], sizes)
        self._ratios = np.concatenate([x.ratios for x in replay if x.ratios is not None])
        self._errors, self._features = self._describe(self._ratios)
        self._sensitivities = (
            np.concatenate([x.sensitivities for x in replay]) * _TRAIT_SPREAD / NOISE
        )
        covariance = self._sensitivities @ self._sensitivities.T + block_diag(
            *(x.covariance() for x in replay)
        )
        folds = np.concatenate([x.folds for x in replay if x.ratios is not None])
        luck = _LUCK * contrasts(folds) * self._rugged(self._errors)
        covariance[np.ix_(self._ran, self._ran)] += (
            self._kernel(self._errors, self._features) + luck
        )
        self._factor = cholesky(covariance, lower=True, check_finite=False)
        self.fit(np.zeros(sum(sizes)))

    def whiten(self, rows: Array) -> Array:
        return np.asarray(solve_triangular(self._factor, rows, lower=True, check_finite=False))

    def fit(self, left: Array) -> None:
        """Sets the weights of errors: `traits`, which carry over, and each part's in `weights`."""
        sensitivity = self._view.sensitivity
        self._dual = solve_triangular(self._factor, left, trans="T", lower=True)
        self.traits = self._before + self._dual @ self._sensitivities * _TRAIT_SPREAD / NOISE
        peculiar = (
            self._dual[self._ran] @ sensitivity.gains(self._ratios) * (_PART_SPREAD / NOISE) ** 2
        )
        self.weights = sensitivity.traits @ self.traits + peculiar

    def at(self, ratios: Array) -> tuple[Array, Array]:
        """For each row of ratios, the expected return apart from a constant, and its deviation."""
        sensitivities, (errors, features) = (
            self._view.sensitivity.terms(ratios),
            self._describe(ratios),
        )
        near = self._kernel(errors, features)
        scaled = sensitivities * _TRAIT_SPREAD / NOISE
        shared = scaled @ self._sensitivities.T + BASELINE_VARIANCE * self._own
        shared[:, self._ran] += near
        variance = (features**2).sum(axis=1) + (scaled**2).sum(axis=1)
        variance += _WALK_HEIGHT**2 * errors.sum(axis=1) + _JOINT_HEIGHT**2
        variance += BASELINE_VARIANCE - (self.whiten(shared.T) ** 2).sum(axis=0)
        mean = sensitivities @ self.traits + near @ self._dual[self._ran]
        return mean, NOISE * np.sqrt(np.maximum(variance, 1e-9))

    def _describe(self, ratios: Array) -> tuple[Array, Array]:
        """The parts' errors, and the features in which the Gaussian process is linear."""
        sensitivity, scale = self._view.sensitivity, np.sqrt(self._view.shares)
        tents = np.maximum(1 - np.abs(ratios[..., None] - _KNOTS) / _TENT_WIDTH, 0)
        tents *= _TENT_HEIGHT * scale[:, None]
        apart = ratios - self._ratios[0]
        features = [
            tents.reshape(len(ratios), -1),
            sensitivity.gains(ratios) * _PART_SPREAD / NOISE,
            apart**2 * _BOWL_HEIGHT * scale,
        ]
        return sensitivity.errors(ratios), np.column_stack(features)

    def _kernel(self, errors: Array, features: Array) -> Array:
        """With each episode that ran."""
        return np.asarray(features @ self._features.T + self._rugged(errors))

    def _rugged(self, errors: Array) -> Array:
        apart = cdist(errors, self._errors, "cityblock")
        walk = (errors.sum(axis=1)[:, None] + self._errors.sum(axis=1) - apart) / 2
        joint = _JOINT_HEIGHT**2 * np.exp(-apart / _JOINT_LENGTH_SCALE)
        return np.asarray(_WALK_HEIGHT**2 * walk + joint)
