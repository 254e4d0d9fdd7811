"""An operator's options, as Pareto fronts of space against the problem's cost."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from accc.scheduling.cosma.options import Kind, Option, Row, Table
from accc.scheduling.cosma.problem import Problem


@dataclass(frozen=True)
class Front:
    """The options of one kind that fit the chip and that no other beats, by rising space."""

    kind: Kind
    spaces: Sequence[int]
    costs: Sequence[int]
    rows: Sequence[Row]
    _made: dict[int, Option] = field(default_factory=dict)

    def option(self, level: int) -> Option:
        if level not in self._made:
            self._made[level] = self.kind.option(self.rows[level], self.costs[level])
        return self._made[level]

    def level(self, free: int) -> int:
        """The position of the best option within `free` bytes, or -1."""
        return bisect_right(self.spaces, free) - 1

    def spread(self, count: int) -> list[Option]:
        """At most `count` of them, with the smallest and the best."""
        last = len(self.spaces) - 1
        return [self.option(i) for i in sorted({i * last // (count - 1) for i in range(count)})]


ParetoSets: TypeAlias = Sequence[dict[Kind, Front]]


def pareto_sets_of(problem: Problem) -> ParetoSets:
    by_byte, by_cycle, by_energy = problem.weights

    @cache
    def front(table: Table, room: int) -> tuple[list[int], list[int], list[Row]]:
        spaces, costs, rows = list[int](), list[int](), list[Row]()
        for row in table.rows:
            cost = row[1] * by_byte + row[2] * by_cycle + row[3] * by_energy
            if costs and cost >= costs[-1]:
                continue
            if (space := problem.aligned(row[0])) > room:
                break
            if spaces and space == spaces[-1]:
                costs[-1], rows[-1] = cost, row
            else:
                spaces.append(space)
                costs.append(cost)
                rows.append(row)
        return spaces, costs, rows

    return [
        {
            kind: Front(kind, *columns)
            for kind, table in op.kinds.items()
            if (columns := front(table, problem.capacity - problem.held(kind)))[0]
        }
        for op in problem.operators
    ]
