"""The compiler's own cost of a pruned network, and a fit of it that episodes can afford."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.tools.prune.budget import Budget, unreachable
from accc.tools.prune.channels import ChannelSpace
from accc.tools.prune.compiling import Measurement
from accc.tools.prune.space import Cost, Part, Space
from accc.tools.prune.sparsity import WeightSpace

_RANDOM_PROBES = 3
_SETTLING_STEPS, _CLOSE_ENOUGH = 6, 0.985
# Steps of channels that are tried, in the target's least. The finest is taken that saves this share
# of the time for each channel that a coarser one does.
_COARSER, _WORTHWHILE = (1, 2, 4, 8), 0.6
# A part that can save less than this share of the dense cost stays whole.
_NOTHING = 1e-4
# The shares of non-zeros at which layers are timed.
_DENSITIES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


class TargetCost(ABC):
    """One measure of one space. Each cut is compiled once."""

    def __init__(self, space: Space, measure: str, compile: Callable[[Array], Measurement]) -> None:
        self._sizes, self._measure, self._compile = space.sizes, measure, compile
        self._known: dict[tuple[int, ...], Measurement] = {}

    def _measured(self, counts: Array) -> Measurement:
        if (key := tuple(counts.tolist())) not in self._known:
            self._known[key] = self._compile(counts)
        return self._known[key]

    def __call__(self, counts: Array) -> float:
        return self._measured(counts).total

    def budget(self, share: float) -> Budget:
        if not self(self._sizes):
            raise Error(f"the dense model has no {self._measure.replace('_', ' ')} to save")
        return self._budget(share, share * self(self._sizes))

    @abstractmethod
    def _budget(self, share: float, limit: float) -> Budget:
        """Compile a few cuts, of which one is within the limit, and fit each layer's cost."""

    def _restored(self, counts: Array) -> Array:
        """Without the cuts that save nothing."""
        return counts

    def settle(self, budget: Budget, counts: Array) -> Array:
        """Scale a choice until the compiler itself puts it within the budget, and near it."""
        ratios, tried = counts / budget.sizes, [counts := self._restored(counts)]
        for attempt in range(_SETTLING_STEPS):
            used = self(counts) / budget.limit
            if _CLOSE_ENOUGH <= used <= 1:
                break
            limit = budget.cost(counts / budget.sizes) / used * (1 - 0.004 * 2**attempt)
            counts = self._restored(Budget(budget.parts, budget.cost, limit).fit(ratios))
            tried.append(counts)
        if not any(self(x) <= budget.limit for x in tried):
            tried = [np.array(counts) for counts in self._known]  # `budget` has seen one that fits
        fitting = [x for x in tried if self(x) <= budget.limit]
        return max(fitting, key=lambda x: budget.cost(x / budget.sizes))


def _with_steps(parts: Sequence[Part], steps: Array) -> list[Part]:
    """A part whose step is its size stays whole."""
    return [replace(part, step=int(step)) for part, step in zip(parts, steps, strict=True)]


class ChannelCost(TargetCost):
    def __init__(
        self,
        space: ChannelSpace,
        measure: str,
        compile: Callable[[Array], Measurement],
        aligned: int,
    ) -> None:
        super().__init__(space, measure, compile)
        self._space, self._nodes, self._aligned = space, space.cut(space.sizes).nodes, aligned

    def _budget(self, share: float, limit: float) -> Budget:
        space, sizes, random = self._space, self._sizes, np.random.default_rng(0)
        finest = np.array([part.step for part in space.parts])
        steps = self._liked_steps(finest) if self._measure == "latency" else finest
        spreads = random.uniform(share * 0.6, 1, (_RANDOM_PROBES, len(sizes)))
        probes = [
            np.clip(np.rint(ratios * sizes / steps).astype(np.int64) * steps, steps, sizes)
            for ratios in (share**0.5, share * 0.7, *spreads)
        ]
        for least in (steps, finest):
            if min(map(self, probes)) > limit:
                probes.append(steps := least)
        if (lowest := min(map(self, probes))) > limit:
            raise unreachable(self._measure, share, lowest / self(sizes), space.obstacles())
        cost = self._fit([sizes, *probes])
        idle = cost.slopes(np.ones(len(sizes))) < _NOTHING * self(sizes)
        return Budget(_with_steps(space.parts, np.where(idle, sizes, steps)), cost, limit)

    def _liked_steps(self, finest: Array) -> Array:
        """A kernel takes as long for part of a tile as for all, so find steps that save time."""
        sizes, dense = self._sizes, self._measured(self._sizes).layers
        aligned = np.lcm(finest, self._space.steps(self._aligned))
        least = np.where(2 * aligned <= sizes, aligned, finest)
        steps = np.maximum(np.outer(_COARSER, finest), least)
        steps = np.maximum.accumulate(np.where(2 * steps <= sizes, steps, least))
        cuts = np.maximum((sizes - 1) // steps, 1) * steps
        rows = sorted({*dense, *(row for counts in cuts for row in self._measured(counts).layers)})
        _, written = self._space.shares([self._nodes[row] for row in rows])
        saved = [
            [dense.get(row, 0) - self._measured(counts).layers.get(row, 0) for row in rows]
            for counts in cuts
        ]
        rates = np.array(saved) @ written / np.maximum(sizes - cuts, 1)
        choices = (rates >= _WORTHWHILE * rates.max(axis=0)).argmax(axis=0)
        return np.asarray(steps[choices, np.arange(len(sizes))])

    def _fit(self, probes: Sequence[Array]) -> Cost:
        known = [self._measured(counts) for counts in probes]
        rows = sorted({row for x in known for row in x.layers})
        # The last row takes whatever belongs to no node, by the mean share of all the others.
        shares = self._space.shares([self._nodes[row] for row in rows])
        inputs, outputs = (np.vstack([x, x.mean(axis=0)]) for x in shares)
        cost = Cost(np.zeros((len(rows) + 1, 4)), inputs, outputs)
        bases = np.array([cost.basis(counts / self._sizes) for counts in probes])
        costs = np.array([[x.layers.get(row, 0) for row in rows] for x in known], float)
        rest = np.array([x.total for x in known]) - costs.sum(axis=1)
        scale = self(self._sizes)
        for i, column in enumerate([*costs.T, rest]):
            cost.terms[i] = nnls(bases[:, i], column / scale)[0] * scale
        return cost


@dataclass(frozen=True)
class Curves:
    """A `dense` cost, less what each part has `saved` at some `densities`, as [part, density].

    A layer saves nothing until a sparse kernel overtakes the dense one, which no line describes.
    """

    dense: float
    densities: Array
    saved: Array

    def savings(self, ratios: Array) -> Array:
        place = np.interp(ratios, self.densities, np.arange(len(self.densities)))
        low, parts = np.minimum(place.astype(int), len(self.densities) - 2), range(len(self.saved))
        below, above = self.saved[parts, low], self.saved[parts, low + 1]
        return np.asarray(below + (place - low) * (above - below))

    def each(self, ratios: Array) -> Array:
        return np.asarray(self.dense - self.savings(ratios).sum(axis=-1))

    def __call__(self, ratios: Array) -> float:
        return float(self.each(ratios))

    def slopes(self, ratios: Array) -> Array:
        """Of the chords from the sparsest point, since much of a curve is flat."""
        ends = np.clip(ratios, self.densities[1], 1)
        return np.asarray((self.saved[:, 0] - self.savings(ends)) / (ends - self.densities[0]))


class ZeroCost(TargetCost):
    """Zeros go only to the layers where they buy most time for their error."""

    def __init__(
        self, space: WeightSpace, measure: str, compile: Callable[[Array], Measurement]
    ) -> None:
        super().__init__(space, measure, compile)
        self._space = space

    def _budget(self, share: float, limit: float) -> Budget:
        space, sizes, dense = self._space, self._sizes, self._measured(self._sizes)
        densities = np.array([*((0.5,) if space.two_of_four else _DENSITIES), 1])
        found = [self._measured(np.ceil(x * sizes).astype(np.int64)) for x in densities]
        if (lowest := min(x.total for x in found) / dense.total) > share:
            raise Error(
                f"--latency {share:g} is out of reach: with the most zeros, {lowest:.3g} of the "
                "dense model's time remains on this target; raise it, or leave out --pattern to "
                "remove channels" + ". 2:4 kernels need a 16-bit precision" * space.two_of_four
            )
        saved = np.array(
            [[_saving(dense.layers, x.layers, row) for x in found] for row in space.rows]
        )
        saved = np.maximum.accumulate(saved[:, ::-1], axis=1)[:, ::-1]
        # Copies and fusions belong to no one layer, so the whole program's saving is shared out.
        saved *= (1 - lowest) * dense.total / (saved[:, 0].sum() or 1)
        chosen = _cheapest(space.parts, densities, saved, dense.total - limit)
        self._curves = Curves(dense.total, densities, saved * chosen[:, None])
        steps = np.where(chosen, [part.step for part in space.parts], sizes)
        return Budget(_with_steps(space.parts, steps), self._curves, limit)

    def _restored(self, counts: Array) -> Array:
        return np.where(self._curves.savings(counts / self._sizes) > 0, counts, self._sizes)


def _saving(dense: Mapping[int, float], sparse: Mapping[int, float], row: int) -> float:
    return dense[row] - sparse[row] if row in dense and row in sparse else 0.0


def _cheapest(parts: Sequence[Part], densities: Array, saved: Array, wanted: float) -> Array:
    """Flags the parts that are thinned at the lowest price of time that saves what is `wanted`."""
    errors = np.array([[part.error(x) + 1e-9 * (1 - x) for x in densities] for part in parts])
    prices = np.geomspace(1e-6, 1e6, 2000)[:, None, None] / wanted
    choices = (errors - prices * saved).argmin(axis=2)
    enough = saved[np.arange(len(parts)), choices].sum(axis=1) >= wanted
    return np.asarray(choices[enough.argmax() if enough.any() else -1] < len(densities) - 1)


def target_cost(
    space: Space, measure: str, compile: Callable[[Array], Measurement], aligned: int = 1
) -> TargetCost:
    """Under `latency`, groups of at least twice `aligned` channels keep a multiple of it."""
    if isinstance(space, ChannelSpace):
        return ChannelCost(space, measure, compile, aligned)
    assert isinstance(space, WeightSpace)
    return ZeroCost(space, measure, compile)
