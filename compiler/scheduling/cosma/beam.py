"""Dynamic programming over one segment of the relaxation, exact or within a beam.

A state is the operators that are done, the tensors on chip, and which of those are nowhere else.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import islice
from math import inf
from operator import and_, itemgetter, or_
from typing import Any, TypeAlias

from accc.scheduling.cosma.moves import Move, Moves, mask_of
from accc.scheduling.cosma.problem import bits

# How many of the cheapest states of the same operators each other one is compared with.
_RIVALS = 12
# A beam tries every set of so many tensors for eviction. Of more, it tries a few likely sets.
_FEW_BYSTANDERS = 5
# Once so many operators are ready at once, or a beam cannot afford them for even one state, a run
# keeps to the next few of its reference order.
_WIDE, _NEXT_FEW = 96, 2
ALL = 1 << 60

# Cost, tensors on chip, unsaved ones; then the state before, and the operator, option and fetches.
State: TypeAlias = tuple[int, int, int, Any, int, Any, int]


@dataclass(frozen=True)
class Scope:
    """A run keeps `width` states for each number of operators, and `variety` for each set of them.

    It takes the next operator from the first `reach` that a reference order has left.
    """

    width: int = ALL
    variety: int = ALL
    reach: int = ALL


@dataclass(frozen=True)
class Reference:
    """An order of a segment, and what it paid at each operator."""

    order: Sequence[int]
    paid: Mapping[int, int] = field(default_factory=dict)

    @cached_property
    def position(self) -> dict[int, int]:
        """Counted from the start of the whole graph, so that later segments come after."""
        return {i: position for position, i in enumerate(self.order, min(self.order))}


@dataclass
class _Group:
    """The states after one set of operators. `paid` is what the reference paid for that set."""

    ready: int
    paid: int
    states: dict[tuple[int, int], State] = field(default_factory=dict)


_Layer: TypeAlias = dict[int, _Group]


class Beam:
    """With a `price` for each byte in the last fifth of the chip, costs are no longer true."""

    def __init__(self, moves: Moves, price: float = 0) -> None:
        self.moves = moves
        self._price = (
            price * moves.scale * sum(moves.problem.prices) / (sum(moves.problem.sizes) or 1)
        )
        self._work = 0
        problem = moves.problem
        # By the first operator to run, and then by all that do.
        self._starting: list[dict[int, list[Move]]] = [{} for _ in moves.of]
        for move in (move for own in moves.of for move in own):
            self._starting[next(bits(move.members))].setdefault(move.members, []).append(move)
        self._next = [
            list(bits(mask_of(i for t in op.writes for i in problem.consumers[t])))
            for op in problem.operators
        ]
        once = (t for t, consumers in problem.consumers.items() if len(consumers) == 1)
        self._private = mask_of(t for t in once if t not in problem.writer)  # such as weights
        self._unpaid = [
            (range(problem.writer.get(t, consumers[0]) + 1, consumers[-1] + 1), rest)
            for t, consumers in problem.consumers.items()
            if consumers and (rest := moves.size.each[t] - moves.back.each[t])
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

    def undominated(self, states: list[State], most: int = ALL) -> list[State]:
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
                if len(kept) == most:
                    break
        self._work += len(states) * min(len(kept), _RIVALS) // 4
        return kept

    def run(
        self,
        segment: range,
        entries: list[State],
        scope: Scope,
        reference: Reference,
        enough: float,
        stop: float,
    ) -> tuple[list[State], float]:
        """The states that end a segment for less than `enough`, and the least cost of any that was
        dropped on the way. Where the work would pass `stop`, a beam narrows and a full run ends."""
        before, start = self.moves.problem.relatives[0], (1 << segment.start) - 1
        layers: list[_Layer] = [{} for _ in range(len(segment) + 1)]
        ready = mask_of(i for i in segment if not before[i] & ~start)
        layers[0][start] = _Group(ready, 0, {(x[1], x[2]): x for x in entries})
        dropped, per_state = inf if scope.reach >= len(segment) else 0, 30.0
        for depth in range(len(segment)):
            begun, layer, layers[depth] = self.work, layers[depth], {}
            affordable = (stop - begun) / per_state / max((len(segment) - depth) / 3, 1)
            wide = 4 * _NEXT_FEW if affordable < 1 and scope.width != ALL else _WIDE
            if scope.reach > _NEXT_FEW and any(x.ready.bit_count() > wide for x in layer.values()):
                scope, dropped = replace(scope, width=min(scope.width, 16), reach=_NEXT_FEW), 0
            if scope.width == ALL and sum(len(x.states) for x in layer.values()) > 6 * affordable:
                waiting = (x for later in (layer, *layers) for x in later.values())
                return [], min(dropped, *(x[0] for group in waiting for x in group.states.values()))
            width = ALL if scope.width == ALL else int(max(min(scope.width, affordable), 1))
            kept, lost = self._select(layer, width, scope.variety)
            dropped = min(dropped, lost)
            for done, states in kept.items():
                ready_moves = self._ready(layers, depth, done, layer[done], scope, reference)
                lost = self._expand(done, states, ready_moves, scope, reference, enough)
                dropped = min(dropped, lost)
            if count := sum(map(len, kept.values())):
                per_state = (self.work - begun) / count + 1
        return [x for group in layers[-1].values() for x in group.states.values()], dropped

    def _select(
        self, layer: _Layer, width: int, variety: int
    ) -> tuple[dict[int, list[State]], float]:
        """The most promising states, and the least cost of the others.

        Unsaved tensors may have to be spilled soon. What the reference paid is likely to be due,
        so a state gets no credit for putting it off.
        """
        size, dropped, ranked = self.moves.size, inf, []
        for done, group in layer.items():
            states = self.undominated([*group.states.values()], variety + 1)
            if len(states) > variety:
                dropped = min(dropped, states.pop()[0])
            ranked += [(2 * x[0] + size[x[2]] - group.paid, done, x) for x in states]
        self._work += len(ranked)
        if len(ranked) > width:
            ranked.sort(key=itemgetter(0))
            dropped = min(dropped, *(x[0] for _, _, x in ranked[width:]))
        kept: dict[int, list[State]] = {}
        for _, done, state in ranked[:width]:
            kept.setdefault(done, []).append(state)
        return kept, dropped

    def _ready(
        self,
        layers: Sequence[_Layer],
        depth: int,
        done: int,
        group: _Group,
        scope: Scope,
        reference: Reference,
    ) -> list[tuple[Move, int, dict[tuple[int, int], State]]]:
        """Each move that can come next, the tensors that it ends, and the states that it joins."""
        before, allowed, found = self.moves.problem.relatives[0], group.ready, []
        if scope.reach < len(reference.order):
            allowed &= mask_of(
                islice((i for i in reference.order if not done >> i & 1), scope.reach)
            )
            self._work += depth // 16
        for members, alike in (x for i in bits(allowed) for x in self._starting[i].items()):
            move = alike[0]
            if move.needs & ~done or members & done:
                continue
            self._work += 2 + len(alike)
            then, layer = done | members, layers[depth + members.bit_count()]
            if then not in layer:
                freed = mask_of(i for i in self._next[move.operator] if not before[i] & ~then)
                paid = group.paid + reference.paid.get(move.operator, 0)
                layer[then] = _Group((group.ready | freed) & ~then, paid)
            dying, states = self.moves.dying(move, done), layer[then].states
            found += [(x, dying, states) for x in alike]
        return found

    def _by_next_use(self, tensors: int, done: int, reference: Reference) -> list[int]:
        """From the one that the reference needs last."""
        consumers, position = self.moves.problem.consumers, reference.position
        self._work += tensors.bit_count()

        def next_use(t: int) -> int:
            return min([position.get(i, i) for i in consumers[t] if not done >> i & 1])

        return sorted(bits(tensors), key=next_use, reverse=True)

    def _is_harmless(self, move: Move, dying: int, chip: int, unsaved: int) -> bool:
        """Whether a move costs nothing now, and leaves results that can stand in for an operand."""
        moves = self.moves
        if move.taken & ~(chip | self._private) or move.overwritten & ~dying or move.costs[0]:
            return False
        if move.streamed & unsaved or moves.back[move.streamed & (chip | ~dying)]:
            return False
        if moves.room[chip & ~move.taken] + move.front.spaces[0] > move.free:
            return False
        made = moves.room[move.made]
        return not made or (
            move.made.bit_count() == 1
            and any(
                moves.room.each[t] >= made and moves.size.each[t] >= moves.size[move.made]
                for t in bits(move.taken & dying & unsaved)
            )
        )

    def _expand(
        self,
        done: int,
        states: list[State],
        ready: list[tuple[Move, int, dict[tuple[int, int], State]]],
        scope: Scope,
        reference: Reference,
        enough: float,
    ) -> float:
        """Add the successors of some states. The result is the least cost of any that was left."""
        moves, dropped, work = self.moves, inf, 0
        size, back, room = moves.size, moves.back, moves.room
        few, waiting = ALL if scope.width == ALL else _FEW_BYSTANDERS, None
        shrinking = [x for x in ready if x[0].sole and size[x[0].made] <= size[x[0].taken & x[1]]]
        for state in states:
            so_far, chip, unsaved = state[:3]
            chosen = ready
            for entry in shrinking:
                if self._is_harmless(entry[0], entry[1], chip, unsaved):
                    chosen = [entry]
                    break
            for move, dying, successors in chosen:
                fetched, lost = move.taken & ~chip, move.overwritten & ~dying
                cost = so_far + size[fetched] - back[fetched]
                saved = (move.streamed | lost) & unsaved
                if move.streamed or lost:
                    cost += size[saved] + back[move.streamed & (chip | ~dying) | lost]
                work += 1
                if cost >= enough:
                    continue
                after = (chip | move.taken | move.made) & ~(dying | lost)
                fresh = (unsaved & ~saved | move.unsaved) & after
                bystanders, evictions = chip & ~(move.taken | dying), None
                if room[chip] - room[chip ^ bystanders] + move.front.spaces[-1] <= move.free:
                    evictions = [(0, move.costs[-1], move.front.option(-1))]
                elif bystanders.bit_count() <= few:
                    evictions = moves.evictions(move, bystanders)
                if evictions is None:
                    if waiting is None:
                        held = reduce(or_, (x[1] for x in states))
                        waiting = self._by_next_use(held, done, reference)
                    evictions = moves.likely_evictions(move, bystanders, fresh, waiting)
                    dropped = min(dropped, cost)
                work += len(evictions)
                for evicted, price, option in evictions:
                    total = cost + price + size[evicted & fresh]
                    if self._price:
                        free = move.free - option.space - room[bystanders ^ evicted]
                        total += int(max(moves.problem.capacity // 5 - free, 0) * self._price)
                    if total < enough:
                        key = after ^ evicted, fresh & ~evicted
                        if key not in successors or total < successors[key][0]:
                            successors[key] = (total, *key, state, move.operator, option, fetched)
        self._work += work
        return dropped
