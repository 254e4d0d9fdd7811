"""Branch and bound that fills the memory from the bottom up.

If a packing exists, so does one in which every buffer rests on another or on address 0. So the
search takes a buffer that can go lowest, and either puts it there or decides that it rests on one
that is still to be placed. Resting packings, and solving apart what no buffer connects any more,
are ideas of MiniMalloc (Moffitt, ASPLOS 2023).

Run times have a heavy tail, so short runs with different branching rules take turns. After a
failure they jump back over placements that had no part in it.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count, pairwise
from random import Random
from typing import Any, TypeAlias

import numpy as np

from accc.runtime.formats import Array

# Work is counted in cells of the table of buffers against sections.
_CELLS_PER_SECOND = 300_000_000
_CELLS_PER_NODE = 30_000
_LARGEST_TABLE = 30_000_000
_MOST_ROUNDS = 100

# How a run picks among the lowest buffers, and how it ranks them.
_STRATEGIES = (
    ("tightest section", "length"),
    ("fullest buffer", "load, area"),
    ("tightest section", "area"),
    ("rank", "load, length"),
    ("tightest section", "load, area"),
    ("fullest buffer", "length"),
    ("tightest section", "load, length"),
    ("fullest buffer", "load, length"),
)

# None for success. For a failure, the offset that each buffer had to reach to cause it, or -1.
Conflict: TypeAlias = Array | None
# A search yields the searches that it depends on, so that its depth is not Python's stack's.
Search: TypeAlias = Generator[Any, Conflict, Conflict]


class OutOfWork(Exception):
    pass


class _Restart(Exception):
    pass


class Work:
    def __init__(self, effort: float) -> None:
        self._left = effort * _CELLS_PER_SECOND

    def spend(self, cells: int) -> None:
        self._left -= cells + _CELLS_PER_NODE
        if self._left < 0:
            raise OutOfWork

    def take(self, share: float, most: float) -> float:
        """Set a share of what is left aside, and say how many seconds that is; `most` at most."""
        seconds = min(max(self._left, 0) * share / _CELLS_PER_SECOND, most)
        self._left -= seconds * _CELLS_PER_SECOND
        return seconds

    def rounds(self, share: float, cells: int) -> Iterator[None]:
        """As many rounds of so many cells as a share of what is left pays for, up to a limit."""
        for _ in range(min(int(self._left * share / cells), _MOST_ROUNDS)):
            self._left -= cells
            yield


@dataclass(frozen=True)
class Part:
    """Buffers by rising `first`. Each is alive in the sections from `first` up to `end`."""

    first: Array
    end: Array
    size: Array
    alignment: Array
    duration: Array
    capacity: int


def _luby(run: int) -> int:
    """1, 1, 2, 1, 1, 2, 4, ...: within a logarithm of the best fixed length of run."""
    while run & (run + 1):
        run -= (1 << run.bit_length() - 1) - 1
    return (run + 1) // 2


class Skyline:
    def __init__(self, part: Part) -> None:
        sections = np.arange(part.end.max())
        if len(sections) * len(part.size) > _LARGEST_TABLE:
            raise OutOfWork
        self._part, self._work, self._runs, self._random = part, Work(0), count(), Random(0)
        largest = max(part.capacity, int(part.alignment.max()))
        self._size = part.size.astype(np.int32 if largest < 1 << 28 else np.int64)
        self._alignment = part.alignment.astype(self._size.dtype)
        self._aligned = bool((part.alignment > 1).any())
        alive = (part.first[:, None] <= sections) & (sections < part.end[:, None])
        self._table = alive * self._size[:, None]
        self._load = (alive * self._table.sum(0, dtype=self._size.dtype)).max(1)
        self._offsets, self._rank = np.zeros((2, len(part.size)), np.int64)
        self._blame = np.zeros(len(part.size))
        self._rule, self._nodes_left, self._jumps = "", 0, True

    def solve(self, work: Work) -> Array | None:
        """The offsets, or None if there are none. After `OutOfWork`, a call goes on searching."""
        part, random, size, self._work = self._part, self._random, len(self._size), work
        for run in self._runs:
            turn, strategy = divmod(run, len(_STRATEGIES))
            self._rule, ranking = _STRATEGIES[strategy]
            noise = np.array([random.uniform(0.85, 1.15) for _ in range(size)])
            length = (part.duration if turn % 2 else part.end - part.first) * noise
            keys = {"length": length, "area": length * part.size, "load": self._load}
            self._rank = np.argsort(np.lexsort([keys[k] for k in ranking.split(", ")[::-1]]))
            self._nodes_left = 2 * size * _luby(turn // 2 + 1)
            self._blame[:] = 0
            everything = np.arange(size), np.zeros_like(self._size), np.ones(size, bool)
            try:
                if _run(self._connected(*everything)) is None:
                    return self._offsets
            except _Restart:
                continue
            if not self._jumps:
                break
            self._jumps = False  # a jump can skip a packing, so only a search without is a proof
        return None

    def _apart(self, ids: Array, low: Array, resting: Array) -> Search:
        """Place groups of buffers that do not meet, the one that has failed most first."""
        ends = np.maximum.accumulate(self._part.end[ids])
        cuts = np.flatnonzero(ends[:-1] <= self._part.first[ids[1:]]) + 1
        groups = [slice(*bounds) for bounds in pairwise([0, *cuts.tolist(), len(ids)])]
        if len(groups) > 1:
            groups.sort(key=lambda group: -self._blame[ids[group]].max())
        for group in groups if len(ids) else ():
            conflict = yield self._connected(ids[group], low[group], resting[group])
            if conflict is not None:
                return conflict
        return None

    def _connected(self, ids: Array, low: Array, resting: Array) -> Search:
        """Place buffers at `low` or above. One that is not `resting` has nothing under it there."""
        capacity, size, alignment = self._part.capacity, self._size[ids], self._alignment[ids]
        start = self._part.first[ids[0]]
        first, end = self._part.first[ids] - start, self._part.end[ids] - start
        sections = int(end.max())
        needed = np.full(len(self._size), -1)

        def align(offsets: Any, which: Any) -> Any:
            return offsets + -offsets % alignment[which] if self._aligned else offsets

        while True:
            self._work.spend(len(ids) * sections)
            self._nodes_left -= 1
            if self._nodes_left < 0:
                raise _Restart
            # In each section, the buffers that start at some level or higher must fit above it.
            order = np.argsort(-low, kind="stable")
            heights = self._table[ids[order], start : start + sections]
            np.cumsum(heights, axis=0, out=heights)
            load = heights[-1].copy()
            excess = heights.max(1) + low[order] - capacity
            if excess.max() > 0:
                row = int((excess > 0).argmax())
                section, above = heights[row].argmax(), order[: row + 1]
                culprits = ids[above[(first[above] <= section) & (section < end[above])]]
                self._blame[culprits] += 1
                level = capacity + 1 - heights[row, section]
                needed[culprits] = np.maximum(needed[culprits], level)
                return needed
            del heights

            floor = low.min()
            lowest = np.flatnonzero(low == floor)
            if len(floating := lowest[~resting[lowest]]):
                meets = (first < end[floating, None]) & (end > first[floating, None])
                meets[np.arange(len(floating)), floating] = False
                low[floating] = align(np.where(meets, low + size, capacity).min(1), floating)
                continue

            b = lowest[self._choose(ids[lowest], start, load, capacity - floor)]
            meets, others = (first < end[b]) & (end > first[b]), np.ones(len(ids), bool)
            meets[b] = others[b] = False
            top = align(floor + size[b], slice(None))
            lifted = meets & (low <= top)
            self._offsets[ids[b]] = floor
            raised = np.where(lifted, top, low)
            conflict = yield self._apart(ids[others], raised[others], (resting | lifted)[others])
            if conflict is None:
                return None
            levels = conflict[ids]
            needed[ids] = np.maximum(needed[ids], np.minimum(levels, low))
            if self._jumps and not (meets & (levels > low)).any():
                return needed
            needed[ids[b]] = max(needed[ids[b]], floor)
            # It loses nothing here if it is in nobody's way, or is a layer under all the others.
            layer = len(lowest) == len(ids) and end[b] - first[b] == sections and not self._aligned
            if layer or not (meets & (low < floor + size[b])).any():
                return needed
            twins = (first == first[b]) & (end == end[b]) & (size == size[b]) & (low == floor)
            twins &= alignment == alignment[b]
            low[twins], resting[twins] = align((low + size)[meets].min(), b), False

    def _choose(self, ids: Array, start: int, load: Array, room: int) -> int:
        """Which of the lowest buffers to branch on. `load` is what each section has to take yet."""
        score = self._rank[ids]
        if len(ids) > 1 and self._rule != "rank":
            alive = self._table[ids, start : start + len(load)].astype(bool)
            if self._rule == "fullest buffer":
                fullest = (alive * load).max(1)
                score = np.where(fullest == fullest.max(), score, -1)
            else:
                choices, slack = alive.sum(0), room - load
                section = np.lexsort((slack, choices, slack > 0, choices == 0))[0]
                score = np.where(alive[:, section], score, -1)
        return int(score.argmax())


def _run(search: Search) -> Conflict:
    stack, answer = [search], None
    while stack:
        try:
            stack.append(stack[-1].send(answer))
            answer = None
        except StopIteration as stop:
            stack.pop()
            answer = stop.value
    return answer
