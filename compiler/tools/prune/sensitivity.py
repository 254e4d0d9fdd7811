"""Sensitivity: how much reward a part's local error costs. It transfers best between runs.

Calibration tells the error that each part adds at each ratio. The loss of reward is nearly a
weighted sum of those errors, and the weights change slowly with depth, in much the same way in
other networks. So a few numbers, once learnt, give each part of a new network its own curve.
"""

import numpy as np

from accc.runtime.formats import Array

# A curve samples a part's error at these ratios.
RATIOS = np.linspace(0, 1, 65)
# The numbers to learn: the weight of all errors, and what depth and a residual stream add to it.
TRAITS = 3


class Sensitivity:
    """`curves` is [part, ratio]. `states` and `even` are those of a View."""

    def __init__(self, curves: Array, states: Array, even: float) -> None:
        self.traits = np.column_stack([np.ones(len(states)), states[:, :2]])
        at_even = np.array([np.interp(even, RATIOS, curve) for curve in curves])
        total = at_even.sum() + 1e-6
        self.curves, self._at_even = curves / total, at_even / total

    def errors(self, ratios: Array) -> Array:
        """For each row of ratios and each part, as a share of the total at even ratios."""
        columns = [np.interp(x, RATIOS, y) for x, y in zip(ratios.T, self.curves, strict=True)]
        return np.array(columns).T

    def gains(self, ratios: Array) -> Array:
        """What each part adds to the return over even ratios, if all errors weigh the same.

        A row sums to minus the logarithm of the factor by which the total error grows.
        """
        added = self.errors(ratios) - self._at_even
        growth = np.maximum(added.sum(axis=-1, keepdims=True), -0.9)
        growth = np.where(np.abs(growth) < 1e-9, 1e-9, growth)
        return np.asarray(-added * np.log1p(growth) / growth)

    def terms(self, ratios: Array) -> Array:
        """What multiplies the weights of the traits."""
        return np.asarray(self.gains(ratios) @ self.traits)
