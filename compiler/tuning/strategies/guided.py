"""A genetic algorithm that history seeds, and that a surrogate and an analytical bound guide.

Each generation breeds hundreds of children, and only the most promising one is measured.
"""

from collections.abc import Mapping

import numpy as np

from accc.runtime.formats import Array
from accc.tuning.prior import Prior, badness, build_prior
from accc.tuning.run import Run
from accc.tuning.space import Space
from accc.tuning.surrogate import Surrogate

# The parents: the best measured configurations, and the most promising children so far.
_ELITE = 8
_SURVIVORS = 24
# A generation: seeds from all tasks together and from each, children, and random immigrants.
_SEEDS = 64
_SEEDS_OF_EACH = 16
_CHILDREN = 256
_IMMIGRANTS = 64
# Random configurations that start a search which has neither history nor a model.
_FOUNDERS = 6
# The most measurements that the surrogate is fitted to, which bounds the cost of a step.
_REMEMBERED = 192
# A child is culled if it would lose even when it ran this much better, for its estimate, than any
# measured configuration did.
_BOUND_MARGIN = 1.5


class Guided:
    """`ask` and `tell` may alternate freely, so that a batch can be built at once."""

    def __init__(
        self, space: Space, prior: Prior, estimates: Array | None, rng: np.random.Generator
    ) -> None:
        self._space, self._prior, self._estimates, self._rng = space, prior, estimates, rng
        self.surrogate = Surrogate(space, prior)
        self.times: dict[int, float] = {}
        self._open = np.ones(len(space), bool)
        self._pending: list[int] = []
        self._survivors = np.zeros(0, np.int64)
        self._rankings = [_lowest(column, 1024) for column in prior.columns.T]

    def tell(self, number: int, time: float) -> None:
        """A failure's time is NaN."""
        self.times[number] = time
        self._open[number] = False
        if number in self._pending:
            self._pending.remove(number)

    def ask(self, first: int | None = None) -> int | None:
        """The configuration to measure next, or None if none is left. `first` goes before all."""
        if not self._open.any():
            return None
        number = first if first is not None and self._open[first] else self._choose()
        self._open[number] = False
        self._pending.append(number)
        return number

    def _choose(self) -> int:
        passed, informed = np.isfinite(list(self.times.values())).sum(), bool(self._prior.names)
        if informed and not self.times and not self._pending:
            return int(np.argmin(self._prior.mean))
        lost = not passed and len(self.times) > 2
        if lost or (not informed and passed < _FOUNDERS):
            return int(self._rng.choice(np.flatnonzero(self._open)))
        self._learn(self.times)
        children = self._bounded(self._breed())
        order = np.argsort(-self.surrogate.expected_improvement(children), kind="stable")
        self._survivors = children[order[1 : _SURVIVORS + 1]]
        return int(children[order[0]])

    def _learn(self, times: Mapping[int, float]) -> None:
        numbers = np.array(list(times), np.int64)
        seconds = np.array(list(times.values()))
        values = badness(seconds)
        if (failed := np.isnan(seconds)).any():
            values[failed] = max(np.median(values), 0.15)
        if len(numbers) > _REMEMBERED:  # the best, and the latest
            rank = np.argsort(np.argsort(values, kind="stable"))
            rank[-_REMEMBERED // 2 :] = -1
            kept = np.argsort(rank, kind="stable")[:_REMEMBERED]
            numbers, values = numbers[kept], values[kept]
        self._elite = numbers[np.argsort(values, kind="stable")[:_ELITE]]
        if self._pending:  # taken to come out as predicted, which steers the rest of a batch away
            pending = np.array(self._pending)
            expected = self._prior.mean[pending] - self._prior.mean[pending].min()
            if len(numbers):
                self.surrogate.fit(numbers, values)
                expected = np.maximum(self.surrogate.predict(pending)[0], 0)
            numbers, values = np.append(numbers, pending), np.append(values, expected)
        self.surrogate.fit(numbers, values)

    def _seeds(self) -> list[Array]:
        """The best of each task, and the best of all tasks at their present weights."""
        if not self._prior.names:
            return []
        blend = np.where(self._open, self._prior.columns @ self.surrogate.weights, np.inf)
        own = [ranking[self._open[ranking]][:_SEEDS_OF_EACH] for ranking in self._rankings]
        return [_lowest(blend, _SEEDS), *own]

    def _breed(self) -> Array:
        """Unmeasured children of the best measured configurations and of the most promising."""
        space, rng = self._space, self._rng
        seeds = self._seeds()
        parents = np.concatenate([self._elite, self._survivors, *(each[:2] for each in seeds)])
        mothers, fathers = rng.choice(parents, (2, _CHILDREN))
        crossed = space.find(space.cross(mothers, fathers, rng))
        uncrossed = (crossed < 0) | (rng.random(len(crossed)) < 0.5)
        mutated = space.mutate(np.where(uncrossed, mothers, crossed), rng)
        close = [
            rng.permutation(np.flatnonzero(space.differences(space.genes[i]) == 1))[:_CHILDREN]
            for i in self._elite[:2]
        ]
        immigrants = rng.choice(np.flatnonzero(self._open), _IMMIGRANTS)
        children = np.unique(
            np.concatenate([*seeds, self._survivors, crossed, mutated, *close, immigrants])
        )
        children = children[children >= 0]
        return rng.permutation(children[self._open[children]])

    def _bounded(self, children: Array) -> Array:
        """The children that the analytical model does not rule out."""
        passed = {number: time for number, time in self.times.items() if not np.isnan(time)}
        if self._estimates is None or len(passed) < 8:
            return children
        times = np.array(list(passed.values()))
        efficiency = (times / self._estimates[list(passed)]).min() / _BOUND_MARGIN
        hopeful = children[self._estimates[children] * efficiency < times.min()]
        return hopeful if len(hopeful) else children


def _lowest(values: Array, count: int) -> Array:
    """The positions of the lowest values, in order."""
    some = np.argpartition(values, count)[:count] if count < len(values) else np.arange(len(values))
    return some[np.argsort(values[some], kind="stable")]


def guided(run: Run) -> None:
    prior = build_prior(run.space, run.history, run.estimates)
    algorithm = Guided(run.space, prior, run.estimates, run.rng)
    while (number := algorithm.ask()) is not None:
        algorithm.tell(number, run.evaluate(number))
