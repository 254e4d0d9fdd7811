"""Turns any ratios into counts of units that use up a budget, and never exceed it."""

from collections.abc import Sequence

import numpy as np

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.tools.prune.space import Part, Price


class Budget:
    """`limit` is in the cost's own unit. `even` is the one ratio for all parts that meets it."""

    def __init__(self, parts: Sequence[Part], cost: Price, limit: float) -> None:
        self.parts, self.cost, self.limit = parts, cost, limit
        self.layout = [(part.name, part.size) for part in parts]
        self.sizes = np.array([part.size for part in parts])
        self._steps = np.array([part.step for part in parts])
        low, high = 0.0, 1.0
        for _ in range(30):
            middle = (low + high) / 2
            fits = cost(np.full(len(parts), middle)) <= limit
            low, high = (middle, high) if fits else (low, middle)
        self.even = float(np.clip(low, 0.01, 0.99))
        # A part that keeps much less than the others cuts the network in two.
        self._least = self._round(np.full(len(parts), self.even / 8), self._steps)
        if not self.allows(self._least):
            self._least = self._steps

    @property
    def lowest(self) -> float:
        """The cost with one step of every part left."""
        return self.cost(self._steps / self.sizes)

    def allows(self, counts: Array) -> Array:
        """For each row of counts. The slack is for the rounding of floats."""
        return np.asarray(self.cost.each(counts / self.sizes) <= self.limit * (1 + 1e-13))

    def _round(self, ratios: Array, least: Array) -> Array:
        counts = np.rint(ratios * self.sizes / self._steps).astype(np.int64) * self._steps
        return np.asarray(np.where(ratios >= 1, self.sizes, np.clip(counts, least, self.sizes)))

    def fit(self, ratios: Array) -> Array:
        """Add one number to all ratios, the largest that fits. A ratio of 3 or more stays whole.

        Several rows of ratios are fitted each by itself.
        """
        rows = np.atleast_2d(ratios)
        shift = np.full((len(rows), 1), -2.0)
        for step in 2.0 ** -np.arange(-1, 16):
            shift += step * self.allows(self._round(rows + shift + step, self._least))[:, None]
        counts = self._round(rows + shift, self._least)
        # What is left goes to the parts that rounding took most from.
        for parts in np.argsort(counts / self.sizes - rows, kind="stable").T:
            more = counts.copy()
            more[np.arange(len(rows)), parts] += self._steps[parts]
            more = np.minimum(more, self.sizes)
            counts = np.where(self.allows(more)[:, None], more, counts)
        return counts.reshape(ratios.shape)

    def trades(self, counts: Array, reach: float, random: np.random.Generator) -> Array:
        """Each row with one or two ratios moved by about `reach`, which a few other parts pay for.

        Unlike `fit`, it leaves the rest exactly as they are. Rows that do not fit are left out.
        """
        counts, rows = counts.copy(), np.arange(len(counts))
        prices = self.cost.slopes(counts.mean(axis=0) / self.sizes) / self.sizes

        def add(parts: Array, steps: Array) -> None:
            # A whole part need not be a whole number of steps.
            step = self._steps[parts]
            moved = (np.ceil(counts[rows, parts] / step) + steps) * step
            counts[rows, parts] = np.clip(moved, self._least[parts], self.sizes[parts])

        for chance in (1.0, 0.3):
            parts = random.integers(len(self.sizes), size=len(rows))
            moves = random.normal(0, reach * random.choice([0.3, 1.0], len(rows)))
            steps = np.sign(moves) * np.ceil(np.abs(moves) * (self.sizes / self._steps)[parts])
            add(parts, steps * (random.random(len(rows)) < chance))
        for share in (random.choice([0.5, 1.0], len(rows)), 1.0, 1.0):
            parts = random.integers(len(self.sizes), size=len(rows))
            left = share * (self.limit - self.cost.each(counts / self.sizes))
            add(parts, np.floor(left / np.maximum(prices * self._steps, 1e-30)[parts]))
        return np.asarray(counts[self.allows(counts)])

    def uniform(self) -> list[Array]:
        """One ratio for all parts; and one for those outside residual streams, if that can fit."""
        coupled = np.array([part.coupled for part in self.parts])
        choices = [self.fit(np.full(len(coupled), self.even))]
        if coupled.any() and not coupled.all():
            choices.append(self.fit(np.where(coupled, 3.0, self.even)))
        return [counts for counts in choices if self.allows(counts)]


def unreachable(measure: str, share: float, lowest: float, obstacles: str = "") -> Error:
    return Error(
        f"--{measure.replace('_', '-')} {share:g} is out of reach: with everything removed "
        f"that can be, {lowest:.3g} of the dense model's cost remains; raise it"
        + (f". Channels are kept by {obstacles}" if obstacles else "")
    )
