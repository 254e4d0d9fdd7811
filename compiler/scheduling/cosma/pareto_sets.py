"""An operator's options, grouped into Pareto fronts of space against cost."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from accc.scheduling.cosma.problem import Option, Problem

Kind: TypeAlias = tuple[frozenset[int], tuple[int, int] | None, tuple[int, ...]]


def kind_of(option: Option) -> Kind:
    """Options of one kind differ in space and cost alone."""
    return option.resident, option.overwrites, option.fuses


@dataclass(frozen=True)
class Front:
    """The options of one kind that fit the chip and that no other beats, by rising space."""

    options: Sequence[Option]
    spaces: Sequence[int]

    def level(self, free: int) -> int:
        """The position of the best option within `free` bytes, or -1."""
        return bisect_right(self.spaces, free) - 1

    def spread(self, count: int) -> list[Option]:
        """At most `count` of them, with the smallest and the best."""
        last = len(self.options) - 1
        return [self.options[i] for i in sorted({i * last // (count - 1) for i in range(count)})]


ParetoSets: TypeAlias = Sequence[dict[Kind, Front]]


def pareto_sets_of(problem: Problem) -> ParetoSets:
    pareto_sets = []
    for op in problem.operators:
        kinds: dict[Kind, list[Option]] = {}
        for option in op.options:
            kinds.setdefault(kind_of(option), []).append(option)
        fronts = {}
        for kind, options in kinds.items():
            room, kept = problem.capacity - problem.held(options[0]), list[Option]()
            for option in sorted(options, key=lambda o: (problem.aligned(o.space), o.cost)):
                better = not kept or option.cost < kept[-1].cost
                if better and problem.aligned(option.space) <= room:
                    kept.append(option)
            if kept:
                fronts[kind] = Front(kept, [problem.aligned(option.space) for option in kept])
        pareto_sets.append(fronts)
    return pareto_sets
