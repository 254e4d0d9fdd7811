"""The order of least peak memory, and the three budgets of the published problem."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from accc.scheduling.cosma.problem import Option, Problem, bits

_MOVES_PER_SECOND = 200_000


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
    orders = _Orders(problem)
    minimum = max((min(map(problem.need, options)) for options in orders.options), default=0)
    peak, live, order, exact = minimum, 0, list[int](), True
    for segment in problem.segments:
        limit = max(int(effort * _MOVES_PER_SECOND), 2 * len(segment) ** 2)
        reached, found = orders.search(segment, peak, live, limit)
        while found is None:  # a peak that is easier to meet ends the search sooner
            exact, limit = False, max(limit // 4, 2 * len(segment) ** 2)
            reached, found = orders.search(segment, reached + reached // 16 + 1, live, limit)
        peak, live = found[0], found[1]
        order += found[2]
    return Budgets(minimum, peak, tuple(order), exact)


class _Orders:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.readers = [sum(1 << i for i in readers) for readers in problem.readers.values()]
        self.options: list[list[Option]] = []
        for op in problem.operators:
            own = [option for option in op.options if not option.fuses]
            most = max((option.resident for option in own), key=len)
            self.options.append([option for option in own if option.resident == most])
        self.held = frozenset().union(*(options[0].resident for options in self.options))

    def moves(self, segment: range, done: int, live: int) -> Iterator[tuple[int, int, int]]:
        """Each operator that can run, with the bytes in use while it runs and after it."""
        problem, rooms = self.problem, self.problem.rooms
        for i in bits(~done & ((1 << segment.stop) - 1)):
            if problem.relatives[0][i] & ~done:
                continue
            op, left = problem.operators[i], ~(done | 1 << i)
            used = self.held.intersection(op.reads + op.writes)
            new = [t for t in used if problem.writer.get(t, i) == i and not self.readers[t] & done]
            dead = [t for t in used if not self.readers[t] & left]
            during = live + sum(rooms[t] for t in new)
            extra = min(
                problem.aligned(o.space)
                - (rooms[o.overwrites[1]] if o.overwrites and o.overwrites[1] in dead else 0)
                for o in self.options[i]
            )
            yield i, during + extra, during - sum(rooms[t] for t in dead)

    def search(
        self, segment: range, allowed: int, live: int, limit: int
    ) -> tuple[int, tuple[int, int, list[int]] | None]:
        """The lowest peak not yet ruled out; and, within the limit, that peak, the bytes that stay,
        and the order. Sets of finished operators are visited by peak, and then deepest first."""
        start, goal = (1 << segment.start) - 1, (1 << segment.stop) - 1
        queue, came_by = [(allowed, 0, live, start, -1)], dict[int, int]()
        while limit > 0:
            allowed, depth, live, done, last = heappop(queue)
            if done in came_by:
                continue
            came_by[done] = last
            if done == goal:
                order = []
                while done != start:
                    order.append(came_by[done])
                    done ^= 1 << order[-1]
                return allowed, (allowed, live, order[::-1])
            moves = list(self.moves(segment, done, live))
            limit -= len(moves)
            # An operator that fits and frees room is never worth putting off.
            for i, during, after in [m for m in moves if m[1] <= allowed and m[2] <= live][
                :1
            ] or moves:
                if done | 1 << i not in came_by:
                    heappush(queue, (max(allowed, during), depth - 1, after, done | 1 << i, i))
        return allowed, None
