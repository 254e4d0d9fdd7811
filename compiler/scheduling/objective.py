"""What a schedule costs, and how an objective ranks such costs. Costs may hold arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import Hardware
from accc.scheduling.errors import expect

OBJECTIVES = EDP, TIME, ENERGY, TRAFFIC = "edp", "time", "energy", "traffic"
# So many options, each about half as large as the next, stand in for those that need less space.
_FALLBACKS = 4


class Cost(NamedTuple):
    """Bytes across the chip's boundary, cycles, and pJ. All are whole numbers."""

    traffic: Any = 0
    cycles: Any = 0
    energy: Any = 0

    def weighed(self, weights: "Cost") -> Any:
        return sum(part * weight for part, weight in zip(self, weights, strict=True) if weight)

    def take(self, which: Any) -> "Cost":
        return Cost(*(part[which] for part in self))

    def as_integers(self) -> "Cost":
        return Cost(*map(int, self))


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def whole_transfer(size: int, hardware: Hardware, pieces: int = 1, flash: bool = False) -> Cost:
    """The cost of moving so many bytes, which lie in so many pieces, between DRAM and the chip."""
    bursts = ceil_div(size, hardware.burst) + pieces - 1
    cycles = hardware.transfers(pieces, bursts, flash)
    energy = (
        hardware.burst_energy(bursts, flash) + hardware.energy(0, size, 0) + hardware.leak * cycles
    )
    return Cost(size, round(cycles), round(energy)) if size else Cost()


@dataclass(frozen=True)
class Measure:
    """A weighted sum of a cost's parts. Another one may break its `ties`."""

    weights: Cost
    ties: Cost | None = None

    def rank(self, cost: Cost) -> Any:
        if self.ties is None:
            return cost.weighed(self.weights)
        return cost.weighed(self.weights) + np.log2(cost.weighed(self.ties) + 1.0) / 64


_MEASURES = {
    TIME: Measure(Cost(cycles=1), Cost(energy=1)),
    ENERGY: Measure(Cost(energy=1), Cost(cycles=1)),
    TRAFFIC: Measure(Cost(traffic=1), Cost(cycles=1)),
}


def priced(price: float) -> Measure:
    """Energy, plus `price` pJ for each cycle."""
    return Measure(Cost(cycles=price, energy=1))


def measures(objective: str, hardware: Hardware) -> tuple[Measure, ...]:
    """The measures of which a best schedule minimises one, or one between two neighbours.

    A product is no sum over layers. But the schedule of least energy times delay also has the least
    energy when a cycle is priced at that schedule's own power, which is seldom far from the peak.
    """
    expect(objective in OBJECTIVES, f"an objective is {', '.join(OBJECTIVES)}; not {objective}")
    if objective == EDP and hardware.peak_power:
        return tuple(priced(hardware.peak_power / part) for part in (128, 16, 4, 1 / 2, 1 / 128))
    return (_MEASURES[TIME if objective == EDP else objective],)


def front(space: Array, rank: Array) -> Array:
    """The positions of the Pareto front of space against rank, by rising space."""
    order = np.argsort(space, kind="stable")
    ranks = rank[order]
    better = order[ranks < np.minimum.accumulate(np.append(np.inf, ranks))[:-1]]
    kept: Array = better[np.diff(space[better], append=np.inf) > 0]
    return kept


def undominated(
    space: Array, cost: Cost, among: Sequence[Measure], slack: Cost, assured: int = 0
) -> Array:
    """By rising space, all that are the best in some space from `assured` on, by one of the
    measures or by one in between. What is worse than the best by more than `slack` is left out.

    Some smaller ones are added, for where the free space lies in pieces.
    """
    if not len(space):
        return np.zeros(0, np.int64)
    order = np.argsort(space, kind="stable")
    space, cost = space[order], cost.take(order)
    ranks, places = np.array([measure.rank(cost) for measure in among]), np.arange(len(space))
    margins = np.array([[slack.weighed(measure.weights)] for measure in among])
    least = np.minimum.accumulate(ranks, axis=1)
    improves = np.diff(least, prepend=np.inf) < 0
    bests = np.maximum.accumulate(improves * places, axis=1)
    rivals = bests[:, np.searchsorted(space, np.maximum(space, assured), "right") - 1]
    # Measures in between are blends of two neighbours, so a rival must win by both.
    pairs = [[a, min(a + 1, len(among) - 1)] for a in range(max(len(among) - 1, 1))]
    kept = np.zeros(len(space), bool)
    for pair in pairs:
        own, alive = ranks[pair], True
        for rival, best in zip(rivals[pair], bests[pair, -1], strict=True):
            alive &= (own < own[:, rival]).any(0) | (rival == places)
            alive &= (own <= own[:, best, None] + margins[pair]).any(0)
        kept |= alive
    smaller = np.flatnonzero(improves[len(among) // 2] & (space < assured))
    octaves = np.floor(np.log2(space[smaller] + 1.0))
    kept[smaller[np.diff(octaves, append=np.inf) > 0][-_FALLBACKS:]] = True
    found: Array = order[kept]
    return found
