"""A learned factor on a model's answer: boosted regression trees, stored as plain lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.fpga.tree import Count

# How far beyond the measured range of a feature a design may lie, as a factor.
_MARGIN = 2.5


@dataclass(frozen=True)
class Correction:
    """It applies to designs like the measured ones: every feature near its range in `known`.

    A tree is a leaf's value, or `[feature's position, threshold, tree if at most, tree if above]`.
    The values add up to the logarithm of the factor.
    """

    known: Mapping[str, Sequence[float]]
    trees: Sequence[Any]

    def factor(self, features: Mapping[str, Count]) -> Count:
        inside: Count = True
        for name, (low, high) in self.known.items():
            inside = inside & (features[name] >= low / _MARGIN) & (features[name] <= high * _MARGIN)
        if not np.any(inside):
            return 1.0
        columns = [features[name] for name in self.known]
        return np.where(inside, np.exp(sum(_value(tree, columns) for tree in self.trees)), 1.0)

    @staticmethod
    def fit(features: Mapping[str, Array], ratios: Array, trees: int, depth: int) -> "Correction":
        """Learn `ratios`, the measured values over the modelled ones."""
        from sklearn.tree import DecisionTreeRegressor

        table = np.stack(list(features.values()), axis=1).astype(np.float32)
        residual, random, found = np.log(ratios), np.random.default_rng(0), []
        rate = min(12 / trees, 0.5)
        for seed in range(trees):
            rows = random.random(len(table)) < 0.8
            rows[seed % len(rows)] = True
            learner = DecisionTreeRegressor(
                max_depth=depth, min_samples_leaf=2, max_features=0.4, random_state=seed
            )
            # Clipping keeps a few wild designs from bending the rest.
            learner.fit(table[rows], np.clip(residual[rows], -0.3, 0.3))
            residual = residual - rate * learner.predict(table)
            found.append(_as_lists(learner.tree_, 0, rate))
        known = {name: [_short(x.min()), _short(x.max())] for name, x in features.items()}
        return Correction(known, found)


def _value(tree: Any, columns: Sequence[Count]) -> Count:
    if not isinstance(tree, list):
        return tree
    feature, threshold, below, above = tree
    return np.where(columns[feature] <= threshold, _value(below, columns), _value(above, columns))


def _short(value: float) -> float:
    return float(f"{value:.5g}")


def _as_lists(tree: Any, node: int, rate: float) -> Any:
    if tree.children_left[node] < 0:
        return round(float(rate * tree.value[node, 0, 0]), 4)
    sides = (_as_lists(tree, x[node], rate) for x in (tree.children_left, tree.children_right))
    return [int(tree.feature[node]), _short(tree.threshold[node]), *sides]
