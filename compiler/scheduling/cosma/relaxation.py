"""Solves COSMA's problem without addresses, by dynamic programming. That gives a bound and a plan.

A state is the operators that are done, the tensors on chip, and which of those are nowhere else.
The graph is cut into segments, which hand their undominated states on. Where a segment has too many
states the least promising are dropped, and the bound gives up what they could have gained.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import and_, itemgetter
from typing import Any, TypeAlias

from accc.scheduling.cosma.menus import Menus
from accc.scheduling.cosma.moves import Move, Moves
from accc.scheduling.cosma.plans import with_spills
from accc.scheduling.cosma.problem import Plan, Problem, Step, bits

_WORK_PER_SECOND = 700_000
# The states kept after each number of operators, in successive tries at a segment.
_WIDTHS = (16, 256, inf)
# How many of the cheapest states of the same operators each other one is compared with.
_RIVALS = 12

# Cost, tensors on chip, unsaved ones; then the state before, and the operator, option and fetches.
State: TypeAlias = tuple[int, int, int, Any, int, Any, int]


@dataclass(frozen=True)
class Relaxed:
    """A plan without addresses. Its traffic equals `bound` unless the work limit was reached."""

    plan: Plan
    bound: int


def relax(problem: Problem, menus: Menus, effort: float) -> Relaxed:
    search, limit = _Search(Moves(problem, menus)), effort * _WORK_PER_SECOND
    states: list[State] = [(0, 0, 0, None, 0, None, 0)]
    doubt, ahead = 0.0, sum(len(segment) ** 2 for segment in problem.segments)
    for segment in problem.segments:
        share = max(limit - search.work, 0) * len(segment) ** 2 / ahead
        stop, ahead = search.work + max(share, 500 * len(segment)), ahead - len(segment) ** 2
        exits: list[State] = []
        enough, bound = inf, 0.0
        for width in _WIDTHS:
            found, dropped = search.run(segment, states, width, enough, stop)
            exits = search.undominated(exits + found)
            enough, bound = min(search.ceiling(segment, x) for x in exits), max(bound, dropped)
            if bound >= enough or search.work >= stop:
                break
        doubt += max(enough - bound, 0)
        states = exits

    steps, state = [], states[0]
    while state[3] is not None:
        steps.append(Step(state[4], state[5], {}, frozenset(bits(state[6])), 0))
        state = state[3]
    bound = search.moves.constant + max(states[0][0] - doubt, 0)
    return Relaxed(with_spills(problem, steps[::-1]), max(int(bound) // search.moves.scale, 0))


class _Search:
    def __init__(self, moves: Moves) -> None:
        self.moves = moves
        self._work = 0
        problem = moves.problem
        self._unpaid = [
            (range(problem.writer.get(t, readers[0]) + 1, readers[-1] + 1), rest)
            for t, readers in problem.readers.items()
            if readers and (rest := moves.size.each[t] - moves.back.each[t])
        ]

    @property
    def work(self) -> int:
        return self._work + self.moves.work

    def ceiling(self, segment: range, state: State) -> int:
        """The cost from which on this state dominates any other at the end of a segment."""
        moves, last = self.moves, segment[-1]
        cost, chip, unsaved = state[:3]
        if moves.problem.relatives[0][last] == (1 << last) - 1:
            # What the last operator always leaves on chip makes no difference.
            always = reduce(and_, (move.made for move in moves.of[last]))
            chip, unsaved = chip & ~always, unsaved & ~always
        # A tensor that may be read in part has not paid for all of its return.
        unpaid = sum(rest for span, rest in self._unpaid if segment.stop in span)
        return cost + moves.size[unsaved] + moves.back[chip] + unpaid

    def undominated(self, states: list[State]) -> list[State]:
        """By rising cost, those that no cheaper one can turn into for the difference."""
        if len(states) < 2:
            return states
        size, back = self.moves.size, self.moves.back
        kept: list[State] = []
        states.sort(key=itemgetter(0))
        for state in states:
            cost, chip, unsaved = state[:3]
            for rival in kept[:_RIVALS]:
                spare = cost - rival[0] - size[rival[2] & ~unsaved] - back[rival[1] & ~chip]
                if spare >= 0 and spare >= size[lacks := chip & ~rival[1]] - back[lacks]:
                    break
            else:
                kept.append(state)
        self._work += len(states) * min(len(kept), _RIVALS) // 6
        return kept

    def run(
        self, segment: range, entries: list[State], width: float, enough: float, stop: float
    ) -> tuple[list[State], float]:
        """The states that end a segment for less than `enough`, and the least cost of any that was
        dropped on the way. Fewer than `width` are kept where the work would pass `stop`."""
        layers: list[dict[int, dict[tuple[int, int], State]]] = [
            {} for _ in range(len(segment) + 1)
        ]
        layers[0][(1 << segment.start) - 1] = {(x[1], x[2]): x for x in entries}
        dropped, size, per_state = inf, self.moves.size, 20.0
        for depth in range(len(segment)):
            begun = self.work
            groups = {done: self.undominated([*x.values()]) for done, x in layers[depth].items()}
            layers[depth] = {}
            count = sum(map(len, groups.values()))
            affordable = (stop - begun) / per_state / max((len(segment) - depth) / 3, 1)
            if count > (keep := int(max(min(width, affordable), 1))):
                # A full chip is likely to spill soon.
                ranked = [
                    (x[0] + size[x[2]] // 2, done, x) for done in groups for x in groups[done]
                ]
                ranked.sort(key=itemgetter(0))
                dropped = min(dropped, *(x[0] for _, _, x in ranked[keep:]))
                groups, count = {}, keep
                for _, done, state in ranked[:keep]:
                    groups.setdefault(done, []).append(state)
            begun = self.work
            for done, states in groups.items():
                ready = [
                    (move, dying, layers[depth + move.members.bit_count()])
                    for move, dying in self._ready(segment, done)
                ]
                dropped = min(dropped, self._expand(done, states, ready, enough))
            per_state = 1.3 * (self.work - begun) / count + 1 if count else per_state
        return [x for states in layers[-1].values() for x in states.values()], dropped

    def _ready(self, segment: range, done: int) -> Iterator[tuple[Move, int]]:
        waiting = ~done
        self._work += len(segment) // 8
        for i in bits(waiting & ((1 << segment.stop) - 1)):
            for move in self.moves.of[i]:
                if not (move.needs & waiting or move.members & done):
                    self._work += 2
                    yield move, self.moves.dying(move, done)

    def _is_harmless(self, move: Move, dying: int, chip: int, unsaved: int) -> bool:
        """Whether a move costs nothing now, and leaves results that can stand in for an operand."""
        moves = self.moves
        if move.taken & ~chip or move.overwritten & ~dying or move.costs[0]:
            return False
        if move.streamed & unsaved or moves.back[move.streamed & (chip | ~dying)]:
            return False
        if moves.room[chip & ~move.taken] + move.front.spaces[0] > move.free:
            return False
        made = moves.size[move.made]
        return not made or (
            move.made.bit_count() == 1
            and any(moves.size.each[t] >= made for t in bits(move.taken & dying & unsaved))
        )

    def _expand(
        self,
        done: int,
        states: list[State],
        ready: list[tuple[Move, int, dict[int, dict[tuple[int, int], State]]]],
        enough: float,
    ) -> float:
        """Add the successors of some states. The result is the least cost of any that was left."""
        moves, dropped, work = self.moves, inf, 0
        size, back = moves.size, moves.back
        shrinking = [
            entry
            for entry in ready
            if entry[0].sole and size[entry[0].made] <= size[entry[0].taken & entry[1]]
        ]
        for state in states:
            so_far, chip, unsaved = state[:3]
            chosen = ready
            for entry in shrinking:
                if self._is_harmless(entry[0], entry[1], chip, unsaved):
                    chosen = [entry]
                    break
            for move, dying, layer in chosen:
                fetched, lost = move.taken & ~chip, move.overwritten & ~dying
                cost = so_far + size[fetched] - back[fetched]
                saved = (move.streamed | lost) & unsaved
                if move.streamed or lost:
                    cost += size[saved] + back[move.streamed & (chip | ~dying) | lost]
                work += 1
                if cost >= enough:
                    continue
                bystanders = chip & ~(move.taken | dying)
                evictions, complete = move.evictions.get(bystanders) or moves.evictions(
                    move, bystanders
                )
                if not complete:
                    dropped = min(dropped, cost)
                after = (chip | move.taken | move.made) & ~(dying | lost)
                fresh = (unsaved & ~saved | move.unsaved) & after
                successors = layer.setdefault(done | move.members, {})
                work += len(evictions)
                for evicted, price, option in evictions:
                    total = cost + price + size[evicted & fresh]
                    if total < enough:
                        key = after ^ evicted, fresh & ~evicted
                        if key not in successors or total < successors[key][0]:
                            successors[key] = (total, *key, state, move.operator, option, fetched)
        self._work += work
        return dropped
