"""Channel counts that suit recovery, whatever an episode says of them.

Early layers see many positions in each sample, so recovery mends them, however much their cuts cost
an episode. Late layers and residual streams are spared, above all those that the samples are too
few to retrain.
"""

from math import inf

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.budget import Budget
from accc.tools.prune.problem import Problem

# What a ratio gains from the first depth to the last, as a residual stream, and if it is starved.
_LATE, _STREAM, _STARVED = 0.48, 0.3, 0.24
# A layer is starved if the samples give it fewer positions than this for each weight of a filter.
_POSITIONS_A_WEIGHT = 16


def rival_counts(problem: Problem, budget: Budget) -> Array:
    samples = len(problem.samples.others) / problem.network.batch
    starved = (
        layer.depth
        for layer in problem.layers
        if problem.network.batch < layer.positions < _POSITIONS_A_WEIGHT * layer.fan_in / samples
    )
    depths, streams = np.array([(x.depth, x.coupled) for x in budget.parts], float).T
    lateness = (depths - depths.min()) / (np.ptp(depths) or 1) - 0.5
    gains = _LATE * lateness + _STREAM * streams + _STARVED * (depths >= min(starved, default=inf))
    return budget.fit(budget.even + gains)
