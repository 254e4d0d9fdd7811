"""A Gaussian process that predicts badness, with history as its prior.

    badness(x) = offset + sum of weight[t] * history[t](x) + f(history(x)) + g(parameters(x))

The weights are random variables too, so a task that the measurements contradict loses its weight.
`f` says that configurations which behaved alike elsewhere behave alike here, and `g` learns what no
history knows. How much of the variance each part gets is chosen by marginal likelihood.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.special import ndtr

from accc.runtime.formats import Array
from accc.tuning.prior import Prior
from accc.tuning.space import Space, squared_distances

_OFFSET_VARIANCE = 4.0
_NOISE = 0.01
# How far apart in history two configurations can be, and still behave alike.
_ALIKE_REACH = 0.25
# How many measurements the first guess at the overall variance is worth.
_CONFIDENCE = 4


@dataclass(frozen=True)
class _Hyperparameters:
    """The standard deviations of the three parts, and the length scale of `g`."""

    weights: float
    alike: float
    own: float
    length_scale: float


class Surrogate:
    def __init__(self, space: Space, prior: Prior) -> None:
        self._space, self._prior, self._mean = space, prior, prior.mean
        self._scaled = (prior.columns * np.sqrt(prior.weights)).astype(np.float32)
        length_scale = 1 + len(space.parameters) / 4
        if prior.names:
            self._choices = [
                _Hyperparameters(0.4, 0.04 * alike, 0.04 * own, length_scale)
                for alike, own in ((1, 1), (1, 0.3), (1, 3), (3, 1), (3, 3))
            ]
        else:
            self._choices = [_Hyperparameters(0, 0, 0.15, length_scale * r) for r in (1, 0.5, 2)]
        self._hyper = self._choices[0]
        self.weights = prior.weights

    def _parts(self, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
        a, b, points = self._scaled[rows], self._scaled[columns], self._space.points
        alike = np.exp(np.sqrt(squared_distances(a, b)) / np.float32(-_ALIKE_REACH))
        return a @ b.T, alike, squared_distances(points[rows], points[columns])

    @staticmethod
    def _kernel(hyper: _Hyperparameters, parts: tuple[Array, Array, Array]) -> Array:
        linear, alike, distances = parts
        r = np.sqrt(distances * np.float32(3 / hyper.length_scale))
        own = (1 + r) * np.exp(-r)
        kernel: Array = hyper.weights**2 * linear + hyper.alike**2 * alike + hyper.own**2 * own
        return kernel

    def fit(self, numbers: Array, values: Array) -> None:
        """Learn the badness of these configurations, and with it the sources' `weights`."""
        count, parts = len(numbers), self._parts(numbers, numbers)
        residuals = values - self._mean[numbers]
        self._offset = residuals.mean()
        residuals = residuals - self._offset
        # The choice among hyperparameters changes slowly, and costs a factorisation for each.
        choices = self._choices if count < 16 or count % 8 == 0 else [self._hyper]
        best = -np.inf
        for hyper in choices:
            kernel = self._kernel(hyper, parts).astype(np.float64) + _OFFSET_VARIANCE
            kernel[np.diag_indices(count)] += _NOISE**2
            factor = np.linalg.cholesky(kernel)
            solved = cho_solve((factor, True), residuals, check_finite=False)
            # The scale of the whole is unknown too, which makes this a Student-t process.
            scale = (_CONFIDENCE + residuals @ solved) / (_CONFIDENCE + count - 1)
            evidence = -np.log(factor.diagonal()).sum() - (_CONFIDENCE + count - 1) / 2 * np.log(
                scale
            )
            evidence -= hyper is not self._choices[0]  # the first stands until it is refuted
            if evidence > best:
                best, self._hyper = evidence, hyper
                self._factor, self._solved, self._scale = factor, solved, scale
        self._numbers = numbers
        shift = self._prior.columns[numbers].T @ self._solved
        self.weights = self._prior.weights * (1 + self._hyper.weights**2 * shift)

    def predict(self, numbers: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of these configurations' badness."""
        hyper = self._hyper
        cross = self._kernel(hyper, self._parts(self._numbers, numbers)).astype(np.float64)
        cross += _OFFSET_VARIANCE
        explained = solve_triangular(self._factor, cross, lower=True, check_finite=False)
        variance = hyper.weights**2 * np.square(self._scaled[numbers], dtype=np.float64).sum(1)
        variance += hyper.alike**2 + hyper.own**2 + _OFFSET_VARIANCE
        variance = np.maximum(variance - np.square(explained).sum(0), 1e-8)
        mean = self._mean[numbers] + self._offset + self._solved @ cross
        return mean, np.sqrt(variance * self._scale)

    def expected_improvement(self, numbers: Array) -> Array:
        """The expected improvement on the best measurement, whose badness is 0."""
        mean, deviation = self.predict(numbers)
        z = np.maximum(-mean / deviation, -30)
        gain: Array = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        return gain
