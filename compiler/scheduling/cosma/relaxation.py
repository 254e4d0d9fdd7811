"""Solves COSMA's problem without addresses, segment by segment. That gives a bound and a plan.

Each segment hands its undominated states on to the next. Where one has too many states to try them
all, beams look for a good plan, and the bound gives up what the other states could have gained.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, inf
from typing import cast

from accc.scheduling.cosma.beam import ALL, Beam, Reference, Scope, State
from accc.scheduling.cosma.moves import Moves, mask_of
from accc.scheduling.cosma.orders import Orders
from accc.scheduling.cosma.pareto_sets import ParetoSets
from accc.scheduling.cosma.plans import with_spills
from accc.scheduling.cosma.problem import Plan, Problem, Step, bits

_WORK_PER_SECOND = 550_000
_WORK_PER_ORDER_MOVE = 4
_START: State = (0, 0, 0, None, 0, None, 0)
# The runs at a segment, until one is exact or the work is spent. Each refers to the best order yet.
_FIRST = Scope(16)
_SECOND = Scope(48, 4, 3)
_LATER = (
    *(Scope(96, 4, 6), Scope(64, ALL, 2), Scope(), Scope(128, 2), Scope(384, 4, 9)),
    *(Scope(256, 16, 3), Scope(2048, 4, 12), Scope(1024, 32, 3), Scope(16384, 4)),
)
_LOOSENING = (Scope(64, 3, 5), Scope(128, 2, 9))


@dataclass(frozen=True)
class Relaxed:
    """A plan without addresses. Its cost equals `bound` unless the work limit was reached."""

    plan: Plan
    bound: int
    effort: float  # what it took


def relax(problem: Problem, pareto_sets: ParetoSets, effort: float) -> Relaxed:
    moves = Moves(problem, pareto_sets)
    search, limit = _Search(moves), effort * _WORK_PER_SECOND
    doubt: float
    bound: float
    states, doubt, bound = [_START], 0, 0
    ahead = sum(len(segment) ** 2 for segment in problem.segments)
    for segment in problem.segments:
        share = max(limit - search.work, 0) * len(segment) ** 2 / ahead
        states, least, gap = search.solve(segment, states, max(share, 500 * len(segment)))
        bound = max(bound, min(least, states[0][0]) - doubt)
        doubt, ahead = doubt + gap, ahead - len(segment) ** 2
    bound = max(int(moves.constant + bound) // moves.scale, quick_bound(problem, pareto_sets), 0)
    return Relaxed(_plan(problem, states[0]), bound, search.work / _WORK_PER_SECOND)


def quick_bound(problem: Problem, pareto_sets: ParetoSets) -> int:
    """One that needs no search: each operator takes its best option, and what that holds is free.

    An option that fuses others is credited with their shares.
    """
    shares: list[int] = []
    for op, fronts in zip(problem.operators, pareto_sets, strict=True):
        results = problem.results.intersection(op.writes)
        costs = (
            front.costs[-1]
            + sum(problem.prices[t] for t in results & kind.resident)
            - sum(shares[i] for i in kind.fuses)
            for kind, front in fronts.items()
        )
        shares.append(min(costs))
    return sum(shares)


def loosened(
    problem: Problem, pareto_sets: ParetoSets, plan: Plan, price: float, effort: float
) -> Plan:
    """A plan near this one that is easier to give addresses, since fewer steps fill the chip.

    Each byte in the last fifth of the chip costs, at each step, `price` times its transfer.
    """
    moves = Moves(problem, pareto_sets)
    beam, states = Beam(moves, price), [_START]
    order = [i for step in plan.steps for i in (*sorted(step.option.fuses), step.operator)]
    for segment in problem.segments:
        share = effort * _WORK_PER_SECOND * len(segment) / len(order)
        reference, stop = Reference(order[segment.start : segment.stop]), beam.work + share
        exits: list[State] = []
        for scope in (Scope(16, ALL, 1), *_LOOSENING):
            limit = max(stop, beam.work + share / 8)
            found, _ = beam.run(segment, states, scope, reference, inf, limit)
            exits = beam.undominated(exits + found)
            reference = _reference(exits[0], segment)
        states = exits
    return _plan(problem, states[0])


def _plan(problem: Problem, state: State) -> Plan:
    path = list(_path(state))[::-1]
    steps = [Step(i, option, {}, frozenset(bits(fetched)), 0) for *_, i, option, fetched in path]
    return with_spills(problem, steps)


def _reference(state: State, segment: range) -> Reference:
    path = list(_path(state, segment.start))[::-1]
    order = [i for x in path for i in (*sorted(x[5].fuses), x[4])]
    return Reference(order, {x[4]: x[0] - x[3][0] for x in path})


def _path(state: State, first: int = 0) -> Iterator[State]:
    """The states that led to one, from it back to the operators from `first` on."""
    while state[3] is not None and state[4] >= first:
        yield state
        state = state[3]


class _Search:
    def __init__(self, moves: Moves) -> None:
        self._moves, self._beam, self._orders = moves, Beam(moves), Orders(moves.problem)

    @property
    def work(self) -> int:
        return self._beam.work + self._orders.work * _WORK_PER_ORDER_MOVE

    def solve(
        self, segment: range, entries: list[State], share: float
    ) -> tuple[list[State], float, float]:
        """The best states at a segment's end; the least cost of any that was missed; and what such
        a one could gain on them by the end of the graph."""
        beam, stop = self._beam, self.work + share
        exits: list[State] = []
        enough, bound = inf, cast(float, entries[0][0])  # a float would round it

        def run(scope: Scope, reference: Reference, part: float) -> None:
            nonlocal exits, enough, bound
            limit = beam.work + (stop - self.work) * part
            found, dropped = beam.run(segment, entries, scope, reference, enough, limit)
            exits = beam.undominated(exits + found)
            enough, bound = min(beam.ceiling(segment, x) for x in exits), max(bound, dropped)

        run(_FIRST, Reference(segment), 1)
        if bound < enough and self._is_whole(segment):
            capacity, limit = self._moves.problem.capacity, share / 4 / _WORK_PER_ORDER_MOVE
            least, _, order = self._orders.least_peak(segment, capacity, limit)
            bound = max(bound, self._forced(segment, entries, least - capacity))
            run(_SECOND, Reference(order), 1)
        elif bound < enough:
            run(_SECOND, Reference(segment), 1)
        for scope in _LATER:
            if bound >= enough or self.work >= stop:
                break
            run(scope, _reference(exits[0], segment), 0.9 if scope == Scope() else 0.6)
        return exits, bound, max(enough - bound, 0)

    def _is_whole(self, segment: range) -> bool:
        """Whether each operator needs on chip all of its tensors that are ever there."""
        for i in segment:
            op = self._moves.problem.operators[i]
            used = mask_of(self._orders.held.intersection(op.reads + op.writes))
            if not all(move.sole and move.taken | move.made == used for move in self._moves.of[i]):
                return False
        return True

    def _forced(self, segment: range, entries: list[State], excess: int) -> int:
        """The least cost after a segment of whole operators that needs `excess` bytes too many in
        every order: tensors of that size leave and return, unless they have left already."""
        moves, problem = self._moves, self._moves.problem
        ops = problem.operators[segment.start : segment.stop]
        entering = mask_of(self._orders.live_before(segment))
        used = {t for op in ops for t in op.reads + op.writes} & self._orders.held
        waiting = [
            t
            for t in {*used, *bits(entering)}
            if len(problem.consumers[t]) + (t in problem.writer) > 1
        ]
        if problem.alignment > 1 or any(moves.back.each[t] < moves.size.each[t] for t in waiting):
            return 0
        if problem.prices != list(problem.sizes):
            return 0
        unit = gcd(*(problem.sizes[t] for t in waiting)) or 1
        saved = moves.size[
            mask_of(t for t in waiting if t not in problem.writer or t in problem.results)
        ]

        def paid(state: State) -> int:
            cost, chip, unsaved = state[:3]
            leaving = max((excess + -excess % unit) * moves.scale - moves.size[entering & ~chip], 0)
            return cost + leaving + max(leaving - saved - moves.size[entering & ~unsaved], 0)

        return min(map(paid, entries))
