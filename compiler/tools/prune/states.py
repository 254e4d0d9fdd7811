"""How the agent sees a problem: a state for each part, and actions that do not depend on scale."""

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.budget import Budget
from accc.tools.prune.sensitivity import RATIOS, Sensitivity

# Of each feature, in the distance by which one network's parts are matched with another's.
_LIKENESS = np.array([1.5, 4.0, 0.5, 1.0, 1.0, 0.5, 0.0])

FEATURES = len(_LIKENESS)
_ROUNDS = 6


def _contrast(values: Array) -> Array:
    """Logarithms around the median, so that they mean the same in a larger network."""
    logarithms = np.log(np.maximum(values, 1e-4 * values.max() + 1e-30))
    return np.asarray(np.clip(logarithms - np.median(logarithms), -2.5, 2.5))


class View:
    """An action is a part's ratio minus the even ratio, in units of `span`.

    A state holds the part's depth, whether it is a residual stream, its share of the cost, its
    size, the error that it adds for the cost that it saves, its error, and how tight the budget is.
    `shares` sum to 1.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget, parts, even = budget, budget.parts, budget.even
        self.span = 2 * min(even, (even * (1 - even)) ** 0.5)
        self.shares = self.shares_at(np.zeros(len(parts)))
        depths = np.array([part.depth for part in parts])
        lower, upper = even - self.span / 4, even + self.span / 4
        sensitivity = np.array([part.error(lower) - part.error(upper) for part in parts])
        self.states = np.column_stack(
            [
                2 * (depths - depths.min()) / (np.ptp(depths) or 1) - 1,
                [float(part.coupled) for part in parts],
                _contrast(self.shares) / 2,
                _contrast(budget.sizes),
                _contrast(sensitivity / self.shares),
                _contrast(np.array([part.error(even) for part in parts])) / 2,
                np.full(len(parts), even - 0.5),
            ]
        )
        curves = np.array([[part.error(ratio) for ratio in RATIOS] for part in parts])
        self.sensitivity = Sensitivity(curves, self.states, even)
        self.bounds = -even * 7 / 8 / self.span, (1 - even) / self.span

    def shares_at(self, actions: Array) -> Array:
        slopes = self.budget.cost.slopes(self.ratios(actions))
        slopes = np.maximum(slopes, 1e-3 * slopes.mean() + 1e-30)
        return np.asarray(slopes / slopes.sum())

    def ratios(self, actions: Array) -> Array:
        return np.asarray(self.budget.even + self.span * actions)

    def counts(self, actions: Array) -> Array:
        return self.budget.fit(np.clip(self.ratios(actions), -1, 2))

    def actions(self, counts: Array) -> Array:
        return np.asarray((counts / self.budget.sizes - self.budget.even) / self.span)

    def least_loss(self, weights: Array) -> Array:
        """The actions under which the parts' errors, so weighted, are least within the budget."""
        budget, losses = self.budget, weights[:, None] * self.sensitivity.curves
        ratios = np.full(len(weights), budget.even)
        losses = np.where(budget.even / 8 <= RATIOS, losses, np.inf)
        # A part's cost depends on its neighbours' ratios, so settle them in a few rounds.
        for done in range(1, _ROUNDS + 1):
            costs = self.shares_at((ratios - budget.even) / self.span)[:, None] * RATIOS
            low, high = -20.0, 10.0  # the logarithm of the price of cost
            for _ in range(20):
                middle = (low + high) / 2
                found = RATIOS[(losses + np.exp(middle) * costs).argmin(axis=1)]
                low, high = (low, middle) if budget.cost(found) <= budget.limit else (middle, high)
            ratios += (found - ratios) / min(done, 2)
        return np.asarray((ratios - budget.even) / self.span)

    def nearest(self, states: Array) -> Array:
        """For each of this problem's parts, the most similar of another's."""
        distances = ((self.states[:, None] - states) * _LIKENESS) ** 2
        return np.asarray(distances.sum(axis=2).argmin(axis=1))
