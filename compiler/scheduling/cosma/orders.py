"""The order of least peak memory, and the three budgets of the published problem."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from accc.scheduling.cosma.options import Kind
from accc.scheduling.cosma.problem import Problem, bits

MOVES_PER_SECOND = 150_000


@dataclass(frozen=True)
class Budgets:
    """The need of the largest operator, and the least peak over all orders, which `order` has.

    Without `exact`, the work limit was reached, and some order may have a lower peak.
    """

    minimum: int
    peak: int
    order: tuple[int, ...]
    exact: bool

    @property
    def mean(self) -> int:
        return (self.minimum + self.peak) // 2


def budgets(problem: Problem, effort: float = 10) -> Budgets:
    """The budgets when each operator holds all it can, whatever the problem's capacity.

    A tensor takes room from its first use to its last. Gaps between tensors are not counted.
    """
    orders = Orders(problem)
    needs = (min(problem.need(i, kind) for kind in own) for i, own in enumerate(orders.kinds))
    minimum = max(needs, default=0)
    peak, order, exact = minimum, list[int](), True
    for segment in problem.segments:
        least, peak, own = orders.least_peak(segment, peak, effort * MOVES_PER_SECOND)
        order, exact = order + own, exact and least == peak
    return Budgets(minimum, peak, tuple(order), exact)


class Orders:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.consumers = [
            sum(1 << i for i in consumers) for consumers in problem.consumers.values()
        ]
        # Of each operator, the kinds that hold most, with their least space.
        self.kinds: list[dict[Kind, int]] = []
        for op in problem.operators:
            own = {kind: table.least_space for kind, table in op.kinds.items() if not kind.fuses}
            most = max((kind.resident for kind in own), key=len)
            self.kinds.append({x: problem.aligned(n) for x, n in own.items() if x.resident == most})
        self.held = frozenset().union(*(kind.resident for own in self.kinds for kind in own))
        self.work = 0
        self._used = [self.held.intersection(op.reads + op.writes) for op in problem.operators]
        self._next = [
            sorted({consumer for t in op.writes for consumer in problem.consumers[t]})
            for op in problem.operators
        ]

    def live_before(self, segment: range) -> list[int]:
        """The tensors that are used both before a segment and from its start on."""
        done = (1 << segment.start) - 1
        waiting = (t for t in self.held if self.consumers[t] & ~done)
        writer = self.problem.writer
        return [
            t
            for t in waiting
            if self.consumers[t] & done or writer.get(t, segment.start) < segment.start
        ]

    def least_peak(self, segment: range, enough: int, limit: float) -> tuple[int, int, list[int]]:
        """A bound on the least peak of a segment, and the peak of an order, neither below `enough`;
        and that order."""
        live, shortest = (
            sum(self.problem.rooms[t] for t in self.live_before(segment)),
            2 * len(segment) ** 2,
        )
        least, order = self._search(segment, enough, live, max(limit, shortest))
        peak = least
        while order is None:  # a peak that is easier to meet ends the search sooner
            limit /= 4
            peak, order = self._search(segment, peak + peak // 16 + 1, live, max(limit, shortest))
        return least, peak, order

    def _moves(self, ready: int, done: int, live: int) -> Iterator[tuple[int, int, int]]:
        """Each operator that can run, with the bytes in use while it runs and after it."""
        problem, rooms = self.problem, self.problem.rooms
        for i in bits(ready):
            used, left = self._used[i], ~(done | 1 << i)
            new = [
                t for t in used if problem.writer.get(t, i) == i and not self.consumers[t] & done
            ]
            dead = [t for t in used if not self.consumers[t] & left]
            during = live + sum(rooms[t] for t in new)
            extra = min(
                space - (rooms[x.overwrites[1]] if x.overwrites and x.overwrites[1] in dead else 0)
                for x, space in self.kinds[i].items()
            )
            yield i, during + extra, during - sum(rooms[t] for t in dead)

    def _search(
        self, segment: range, allowed: int, live: int, limit: float
    ) -> tuple[int, list[int] | None]:
        """The lowest peak that is not ruled out, and within the limit an order that has it.

        Sets of finished operators are visited by peak, and then deepest first.
        """
        before, stop = self.problem.relatives[0], self.work + limit
        start, goal = (1 << segment.start) - 1, (1 << segment.stop) - 1
        ready = sum(1 << i for i in segment if not before[i] & ~start)
        queue, came_by = [(allowed, 0, live, start, ready, -1)], dict[int, int]()
        while self.work < stop:
            allowed, depth, live, done, ready, last = heappop(queue)
            if done in came_by:
                continue
            came_by[done] = last
            if done == goal:
                order = []
                while done != start:
                    order.append(came_by[done])
                    done ^= 1 << order[-1]
                return allowed, order[::-1]
            if last >= 0:
                ready ^= sum(1 << i for i in self._next[last] if not before[i] & ~done) | 1 << last
            moves = list(self._moves(ready & goal, done, live))
            self.work += len(moves)
            # An operator that fits and frees room is never worth putting off.
            harmless = [move for move in moves if move[1] <= allowed and move[2] <= live]
            for i, during, after in harmless[:1] or moves:
                if (then := done | 1 << i) not in came_by:
                    heappush(queue, (max(allowed, during), depth - 1, after, then, ready, i))
        return allowed, None
