"""Shoehorn's searches for one chip and objective, for the passes that list tilings and build them.

For the least traffic, the exact search covers every tile size. The timed one then finds, among the
tilings that move as little, one that is fast.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod

import numpy as np

from accc.dialects import looptree as lt
from accc.runtime.formats import Array
from accc.scheduling.objective import TRAFFIC, Cost, Measure, front, undominated, whole_transfer
from accc.scheduling.shoehorn import Memory, Problem, Shoehorn, Tiling
from accc.scheduling.shoehorn.attention import Attention, AttentionSearch, AttentionTiling
from accc.scheduling.shoehorn.fusion import Banded, Fuser, Member
from accc.scheduling.shoehorn.pipelines import Pipeliner
from accc.scheduling.shoehorn.timed import TimedShoehorn, least_spaces
from accc.scheduling.shoehorn.timed_fusion import Lockstep, TimedFuser
from accc.targets.npu.chip import Chip

Fused = tuple[Member, ...] | Lockstep

# The slack allows for so many tensors on chip, each with a transfer of its own.
_BYSTANDERS = 64


class Searches:
    """They remember their results, since a network repeats its layers."""

    def __init__(self, chip: Chip, capacity: int) -> None:
        self._chip, self._hardware, self._measures = chip, chip.hardware, chip.measures
        self._is_exact, self._is_timed = chip.objective in (None, TRAFFIC), bool(chip.objective)
        # No plan needs a tiling that costs more than to empty the chip for a better one, and to
        # fill it again.
        self._slack = whole_transfer(2 * capacity, self._hardware, 2 * _BYSTANDERS)
        memories = self._memories(capacity)
        self._exact = cache(lambda problem: Shoehorn(problem, memories))
        self._timed = cache(
            lambda problem, space, measures, slack, assured: TimedShoehorn(
                problem, self._memories(space), self._hardware, measures, slack, assured
            )
        )
        self._attention = cache(lambda problem: AttentionSearch(problem, memories, self._hardware))
        self._fuser = Fuser(memories)
        self._timed_fusers: list[TimedFuser | Pipeliner] = []
        if self._is_timed:
            self._timed_fusers = [TimedFuser(memories, self._hardware, self._measures, self._slack)]
            if self._hardware.cores > 1 and chip.settings.pipelining:
                self._timed_fusers.append(Pipeliner(memories, self._hardware))
        self._fuses_exactly = self._is_exact and chip.double_buffer is not True
        self.alone, self.fused, self.best = (
            cache(self._alone),
            cache(self._fused),
            cache(self._best),
        )

    @property
    def effort(self) -> float:
        """The work that chains have taken so far: deterministic, and roughly in seconds."""
        return self._fuser.effort + sum(x.effort for x in self._timed_fusers)

    def _memories(self, space: int) -> list[Memory]:
        return list(self._chip.memories(space).values())

    def _pareto_set(
        self, parts: Iterable[tuple[Array, Cost]], space: int, assured: int
    ) -> lt.ParetoSet | None:
        table = np.concatenate([np.zeros((4, 0)), *([own, *cost] for own, cost in parts)], axis=1)
        table = table[:, table[0] <= space]
        if self._is_exact:
            kept = front(table[0], self._measures[0].rank(Cost(*table[1:])))
        else:
            kept = undominated(table[0], Cost(*table[1:]), self._measures, self._slack, assured)
        spaces, traffic, *timed = map(tuple, table[:, kept].astype(np.int64).tolist())
        cycles, energy = timed if self._is_timed else ((), ())
        return lt.ParetoSet((), spaces, traffic, cycles=cycles, energy=energy) if spaces else None

    def _untimed(self, problems: Sequence[Problem], traffic: Array) -> Cost:
        """The exact search leaves many tiles at one element. They count as an instruction each."""
        points = sum(prod(problem.extents.values()) for problem in problems)
        cycles = points * self._hardware.issue_cycles + self._hardware.transfers(traffic, traffic)
        return Cost(traffic, np.ceil(cycles), np.ceil(self._hardware.energy(traffic, 0, points)))

    def least_spaces(self, problem: Problem | Attention) -> list[int]:
        if isinstance(problem, Attention):
            return self._attention(problem).least_spaces
        if self._is_exact and not problem.is_pinned:
            return self._exact(problem.untimed).least_spaces
        return least_spaces(problem, self._memories(0), self._hardware)

    def _alone(self, problem: Problem | Attention, space: int, assured: int) -> lt.ParetoSet | None:
        """The tilings of an operator that a plan may need, if it has from `assured` to `space`
        bytes."""
        if isinstance(problem, Attention):
            search = self._attention(problem)
            return self._pareto_set([(search.space, search.cost)], space, assured)
        parts = []
        if self._is_exact and not problem.is_pinned:
            exact = self._exact(problem.untimed)
            parts.append((exact.space, self._untimed([problem], exact.traffic)))
        if self._is_timed and space >= 0:
            timed = self._timed(problem, space, self._measures, self._slack, assured)
            parts.append((timed.space, timed.cost))
        return self._pareto_set(parts, space, assured)

    def _fused(self, ways: Iterable[Fused], space: int, assured: int) -> lt.ParetoSet | None:
        """The same for a chain, which can be cut into bands in several `ways`."""
        parts = []
        for members in ways:
            if self._fuses_exactly and not isinstance(members, Lockstep):
                spaces, traffic = np.reshape(self._fuser.front(_without_work(members)), (-1, 2)).T
                parts.append((spaces, self._untimed([x.problem for x in members], traffic)))
            for fuser in self._timed_fusers:
                chains = fuser.front(members, space, assured)
                parts.append((chains.space, chains.cost))
        return self._pareto_set(parts, space, assured)

    def _best(self, problem: Problem, space: int, measure: Measure) -> Tiling | None:
        timed = None
        if self._is_timed:
            timed = self._timed(problem, space, (measure,), Cost(), space).best(measure)
        if not self._is_exact or problem.is_pinned:
            return timed
        exact = Shoehorn(problem.untimed, self._memories(space))
        if timed and timed.traffic <= exact.traffic.min(initial=timed.traffic):
            return timed
        return exact.best(space)

    def best_attention(
        self, problem: Attention, space: int, measure: Measure
    ) -> AttentionTiling | None:
        search = self._attention(problem)
        fitting = np.flatnonzero(search.space <= space)
        ranks = measure.rank(search.cost.take(fitting))
        return search.tiling(fitting[np.argmin(ranks)]) if len(fitting) else None

    def best_fused(
        self, ways: Sequence[Fused], space: int, measure: Measure
    ) -> tuple[Fused, Sequence[Tiling | Banded], Cost] | None:
        """The best way, each member's tiling, and the cost. Only a timed one has cycles."""
        found: list[tuple[float, Fused, Sequence[Tiling] | None, Cost]] = []
        for members in ways:
            for fuser in self._timed_fusers:
                if (chains := fuser.front(members, space, space)).space.size:
                    at = int(np.argmin(ranks := measure.rank(chains.cost)))
                    tilings = fuser.tilings(members, chains, at)
                    found.append((ranks[at], members, tilings, chains.cost.take(at).as_integers()))
            if self._fuses_exactly and not isinstance(members, Lockstep):
                points = self._fuser.front(_without_work(members))
                found += [
                    (n + 0.999, members, None, Cost(n)) for need, n in points if need <= space
                ]
        if not found:
            return None
        _, members, timed, cost = min(found, key=lambda entry: entry[0])
        if timed or isinstance(members, Lockstep):
            return members, timed or (), cost
        return members, self._fuser.best(_without_work(members), space), cost


def _without_work(members: Sequence[Member]) -> tuple[Member, ...]:
    return tuple(member.untimed for member in members)
