"""How the agent sees a problem: a state for each part, and actions that do not depend on scale."""

import numpy as np

from accc.pruning.budget import Budget
from accc.runtime.formats import Array

# Of each feature, in the distance by which one network's parts are matched with another's.
_LIKENESS = np.array([1.5, 4.0, 0.5, 1.0, 1.0, 0.5, 0.0])

FEATURES = len(_LIKENESS)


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
        harm = np.array([part.error(lower) - part.error(upper) for part in parts])
        self.states = np.column_stack(
            [
                2 * (depths - depths.min()) / (np.ptp(depths) or 1) - 1,
                [float(part.coupled) for part in parts],
                _contrast(self.shares) / 2,
                _contrast(budget.sizes),
                _contrast(harm / self.shares),
                _contrast(np.array([part.error(even) for part in parts])) / 2,
                np.full(len(parts), even - 0.5),
            ]
        )
        self.bounds = -even * 7 / 8 / self.span, (1 - even) / self.span

    def shares_at(self, actions: Array) -> Array:
        slopes = self.budget.cost.slopes(self.budget.even + self.span * actions)
        slopes = np.maximum(slopes, 1e-3 * slopes.mean() + 1e-30)
        return np.asarray(slopes / slopes.sum())

    def counts(self, actions: Array) -> Array:
        return self.budget.fit(np.clip(self.budget.even + self.span * actions, -1, 2))

    def actions(self, counts: Array) -> Array:
        return np.asarray((counts / self.budget.sizes - self.budget.even) / self.span)

    def nearest(self, states: Array) -> Array:
        """For each of this problem's parts, the most similar of another's."""
        distances = ((self.states[:, None] - states) * _LIKENESS) ** 2
        return np.asarray(distances.sum(axis=2).argmin(axis=1))
