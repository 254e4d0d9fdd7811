"""Tilings of a chain of operators that run band by band, so that no inner result exists whole.

Each member loops over one of its dimensions. Within a band, every operand is loaded once:

- One that the band does not index, such as a filter, is held for the whole chain, or else streamed
  through again for each band. A member does the same with all of these.
- An input that the band indexes has a buffer of its own, which keeps its halo.
- An extra that the band indexes plainly, such as a residual, is streamed through.

What is streamed is tiled by Shoehorn, in a workspace that the members share.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from math import prod

from accc.runtime.integers import ceil_div
from accc.scheduling.bands import Link
from accc.scheduling.shoehorn.cost import axis_loads, least_steps, window
from accc.scheduling.shoehorn.problem import Memory, Operand, Problem, Tiling
from accc.scheduling.shoehorn.search import Shoehorn

# Roughly the seconds of a member's part in one tiling, and of a search for its workspace.
_EFFORT_PER_STEP, _EFFORT_PER_SEARCH = 4e-6, 2e-3


@dataclass(frozen=True)
class Member:
    """`problem` has the operands that come from DRAM, and `dim` is cut into bands.

    All but the first have a `link` to the member before, whose rows take `row_bytes` each.
    """

    problem: Problem
    dim: str
    link: Link | None = None
    row_bytes: int = 0

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.problem, self.dim, self.link))

    @cached_property
    def untimed(self) -> "Member":
        return replace(self, problem=self.problem.untimed)


@dataclass(frozen=True)
class Banded:
    """A member's tiling. Operands are numbered through the inputs and on through the extras.

    `held` ones are loaded before the loop over the bands, and `sliding` ones just inside it.
    `inner` tiles `problem`, which is one band with the other operands.
    """

    step: int
    held: tuple[int, ...]
    sliding: tuple[int, ...]
    problem: Problem
    inner: Tiling


@dataclass(frozen=True)
class _Point:
    holds: tuple[bool, ...]
    steps: tuple[int, ...]
    kept: tuple[int, ...]  # in each memory, the bytes that are in use from start to end
    space: int
    traffic: int


def _box(problem: Problem, x: Operand, dim: str | None = None, step: int = 1) -> tuple[int, int]:
    """The room of an operand that is staged inside one loop or none, and all its loads."""
    extents, room, loads = problem.extents, x.width, x.width
    for axis in x.axes:
        coefficient = dict(axis.terms).get(dim or "", 0)
        below, above = window(extents, axis, dim)
        room *= min(coefficient * (step - 1) + above - below + 1, max(axis.high - axis.low + 1, 0))
        loads *= axis_loads(extents, axis, dim if coefficient else None, step)[1]
    return room, loads


class _Costs:
    """One member's share of a chain's space and traffic."""

    def __init__(self, member: Member, memories: Sequence[Memory]) -> None:
        self.problem, self.dim, self.memories = member.problem, member.dim, memories
        self.extent = self.problem.extents[self.dim]
        self.operands = self.problem.inputs + self.problem.extras
        self.sliding, self.fixed, self.optional = list[int](), list[int](), list[int]()
        for i, x in enumerate(self.operands):
            plain = all(len(axis.terms) <= 1 for axis in x.axes)
            own = [axis for axis in x.axes if self.dim in dict(axis.terms)]
            padded = any(axis.low > 0 or axis.high < self.extent - 1 for axis in own)
            if not own:
                (self.optional if plain else self.fixed).append(i)
            elif i < self.problem.output or not plain or padded:
                self.sliding.append(i)
        self.at = cache(self._at)

    def held(self, holds: bool) -> list[int]:
        return sorted(self.fixed + self.optional) if holds else self.fixed

    def inner(self, holds: bool, step: int) -> Problem:
        problem, outer = self.problem, {*self.held(holds), *self.sliding}
        return replace(
            problem,
            dims=tuple((d, step if d == self.dim else n) for d, n in problem.dims),
            inputs=tuple(x for i, x in enumerate(problem.inputs) if i not in outer),
            extras=tuple(x for i, x in enumerate(problem.extras, problem.output) if i not in outer),
        )

    def _at(self, holds: bool, step: int) -> tuple[list[int], int]:
        """What it keeps in each memory, and its traffic."""
        problem, held = self.problem, self.held(holds)
        kept, traffic = [0] * len(self.memories), prod(dict(problem.dims).values())
        traffic *= problem.store_width
        for i, x in enumerate(self.operands):
            room, loads = _box(problem, x, self.dim if i in self.sliding else None, step)
            traffic += loads * (
                ceil_div(self.extent, step) if i in self.optional and not holds else 1
            )
            if i in held or i in self.sliding:
                kept[x.memory] += room + -room % self.memories[x.memory].bank
        return kept, traffic


class Fuser:
    """Finds the tilings of chains in some memories. It remembers what chains have in common."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        self._memories, self.effort = memories, 0.0
        self._costs: Callable[[Member], _Costs] = cache(lambda member: _Costs(member, memories))
        self._height = cache(lambda link, producer, consumer: link.height(producer, consumer)[0])
        self._workspace = cache(self._least_workspace)
        self._once = cache(self._space_to_load_once)
        self.front = cache(self._front)

    def _left(self, kept: Sequence[int]) -> list[Memory]:
        return [replace(x, size=x.size - n) for x, n in zip(self._memories, kept, strict=True)]

    def _least_workspace(self, costs: _Costs, holds: bool, others: tuple[int, ...]) -> int | None:
        return self._once(costs.inner(holds, costs.extent), others)

    def _space_to_load_once(self, problem: Problem, others: tuple[int, ...]) -> int | None:
        once = sum(_box(problem, x)[1] for x in problem.inputs + problem.extras)
        once += prod(dict(problem.dims).values()) * problem.store_width
        search = Shoehorn(problem, self._left((0, *others)))
        self.effort += _EFFORT_PER_SEARCH
        return int(search.space[-1]) if once in search.traffic[-1:] else None

    def _point(
        self,
        members: Sequence[Member],
        costs: Sequence[_Costs],
        holds: tuple[bool, ...],
        steps: Sequence[int],
    ) -> _Point | None:
        shares = [x.at(hold, step) for x, hold, step in zip(costs, holds, steps, strict=True)]
        kept = [sum(column) for column in zip(*(kept for kept, _ in shares), strict=True)]
        for member, producer, consumer in zip(members[1:], steps, steps[1:], strict=False):
            band = self._height(member.link, producer, consumer) * member.row_bytes
            kept[0] += band + -band % self._memories[0].bank
        if any(n > memory.size for n, memory in zip(kept, self._memories, strict=True)):
            return None
        others = tuple(kept[1:])
        needs = [self._workspace(x, hold, others) for x, hold in zip(costs, holds, strict=True)]
        if None in needs:
            return None
        space = kept[0] + max(need or 0 for need in needs)
        return _Point(holds, tuple(steps), tuple(kept), space, sum(moved for _, moved in shares))

    def _paces(self, members: Sequence[Member], costs: Sequence[_Costs], last: int) -> list[int]:
        """The steps at which all members keep up with a step of the last."""
        paces = [last]
        for consumer, producer in zip(members[:0:-1], costs[-2::-1], strict=True):
            assert consumer.link is not None
            pace = paces[0] * consumer.link.stride
            paces.insert(
                0, min(pace + -pace % producer.problem.unit(producer.dim), producer.extent)
            )
        return paces

    def _points(self, members: Sequence[Member]) -> Iterator[_Point]:
        """A member that streams nothing again takes its least step. The others keep pace."""
        costs = [self._costs(member) for member in members]
        units = [x.problem.unit(x.dim) for x in costs]
        lasts = least_steps(costs[-1].extent, units[-1]).tolist()
        paces = [self._paces(members, costs, last) for last in lasts]
        for holds in product(*([True, False] if x.optional else [True] for x in costs)):
            for pace in paces[:1] if all(holds) else paces:
                self.effort += _EFFORT_PER_STEP * len(members)
                steps = [u if hold else n for u, hold, n in zip(units, holds, pace, strict=True)]
                least = sum(x.at(h, n)[0][0] for x, h, n in zip(costs, holds, steps, strict=True))
                least += sum(x.row_bytes * n for x, n in zip(members[1:], steps, strict=False))
                if least > self._memories[0].size:  # and it only grows with the steps
                    break
                if point := self._point(members, costs, holds, steps):
                    yield point

    def _front(self, members: tuple[Member, ...]) -> list[tuple[int, int]]:
        """The Pareto front of space in the first memory against traffic."""
        front: list[tuple[int, int]] = []
        for space, traffic in sorted((x.space, x.traffic) for x in self._points(members)):
            if not front or traffic < front[-1][1]:
                front.append((space, traffic))
        return front

    def best(self, members: Sequence[Member], space: int) -> list[Banded]:
        """A tiling of least traffic within `space` bytes, which must be on or above the front."""
        fitting = (x for x in self._points(members) if x.space <= space)
        point = tight = min(fitting, key=lambda x: (x.traffic, x.space))
        # Taller bands make fewer tiles. They may take half of what is spare.
        costs = [self._costs(member) for member in members]
        for last in least_steps(costs[-1].extent, costs[-1].problem.unit(costs[-1].dim)).tolist():
            paces = zip(self._paces(members, costs, last), tight.holds, tight.steps, strict=True)
            steps = [pace if holds else step for pace, holds, step in paces]
            taller = self._point(members, costs, tight.holds, steps)
            if (
                taller
                and taller.traffic == tight.traffic
                and 2 * taller.space <= space + tight.space
            ):
                point = taller
        left, tilings = self._left(point.kept), []
        left[0] = replace(left[0], size=space - point.kept[0])
        for x, holds, step in zip(costs, point.holds, point.steps, strict=True):
            problem = x.inner(holds, step)
            inner = Shoehorn(problem, left).best(left[0].size)
            assert inner is not None
            tilings.append(Banded(step, tuple(x.held(holds)), tuple(x.sliding), problem, inner))
        return tilings
