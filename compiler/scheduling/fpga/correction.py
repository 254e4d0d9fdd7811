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
class Recipe:
    """`trees` of `depth`, with `leaf` designs or more in a leaf, each added in at `rate`.

    Errors count for at most `clip`, so that a few wild designs do not bend the rest.
    """

    trees: int
    depth: int
    leaf: int
    rate: float
    clip: float
    doubt: float = 0.0


@dataclass(frozen=True)
class Correction:
    """It applies to a design whose features are all near the range `known` for its style.

    A tree is a leaf's value, or `[feature's position, threshold, tree if at most, tree if above]`.
    The values add up to the logarithm of the factor. Sums below `doubt` fade towards 0: they are
    mostly noise, which would shuffle the designs that the model itself ranks closely.
    """

    doubt: float
    known: Mapping[str, Mapping[str, Sequence[float]]]
    trees: Sequence[Any]

    def factor(self, style: str, features: Mapping[str, Count]) -> Count:
        inside: Count = True
        for name, (low, high) in self.known[style].items():
            inside = inside & (features[name] >= low / _MARGIN) & (features[name] <= high * _MARGIN)
        if not np.any(inside):
            return 1.0
        columns = [features[name] for name in self.known[style]]
        total = sum(_value(tree, columns) for tree in self.trees)
        if self.doubt:
            total = total**3 / (total**2 + self.doubt**2)
        return np.where(inside, np.exp(total), 1.0)

    @staticmethod
    def fit(
        styles: Array, features: Mapping[str, Array], ratios: Array, recipe: Recipe
    ) -> "Correction":
        """Learn `ratios`, the measured values over the modelled ones. Equal rows count once.

        Thresholds are drawn at random, which carries over to new designs better than the best do.
        """
        from sklearn.tree import ExtraTreeRegressor

        rows = np.unique(np.stack([*features.values(), np.log(ratios)], axis=1), axis=0)
        table, residual = rows[:, :-1].astype(np.float32), rows[:, -1]
        random, found = np.random.RandomState(0), []
        for _ in range(recipe.trees):
            some = random.permutation(len(table))[: len(table) - len(table) // 5]
            learner = ExtraTreeRegressor(
                max_depth=recipe.depth,
                min_samples_leaf=recipe.leaf,
                max_features=0.5,
                random_state=random,
            )
            learner.fit(table[some], np.clip(residual[some], -recipe.clip, recipe.clip))
            residual = residual - recipe.rate * learner.predict(table)
            found.append(_as_lists(learner.tree_, 0, recipe.rate))
        known = {
            str(style): {
                name: [_short(x[styles == style].min()), _short(x[styles == style].max())]
                for name, x in features.items()
            }
            for style in np.unique(styles)
        }
        return Correction(recipe.doubt, known, found)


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
