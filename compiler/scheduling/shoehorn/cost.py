"""Space and traffic of one loop structure, for a whole grid of tile sizes at once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import isqrt, prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.scheduling.shoehorn.problem import Axis, Memory, Operand, Problem, Stage


@dataclass(frozen=True)
class Structure:
    """A tiling without its tile sizes."""

    nodes: tuple[str | Stage, ...]
    hoisted: bool

    @property
    def loops(self) -> list[str]:
        return [node for node in self.nodes if isinstance(node, str)]


@dataclass(frozen=True)
class Cost:
    """Arrays over the grid. `spaces` has one for each memory."""

    traffic: Any
    spaces: Sequence[Any]
    trips: Sequence[Any]

    @property
    def tiles(self) -> Any:
        return _product(self.trips)


def _size(value: Any) -> int:
    return getattr(value, "size", 0)


def _product(factors: Iterable[Any]) -> Any:
    """Small factors first, so that few products span the whole grid."""
    return reduce(np.multiply, sorted(factors, key=_size), np.int64(1))


def _total(terms: Iterable[Any]) -> Any:
    return sum(sorted(terms, key=_size), np.int64(0))


def least_steps(extent: int, unit: int) -> Array:
    """For each number of tiles, the least multiple of `unit` that gives it; and the extent."""
    units = ceil_div(extent, unit)
    few = np.arange(1, isqrt(units) + 2)
    counts = np.concatenate([few, ceil_div(units, few)])
    steps: Array = np.minimum(np.unique(ceil_div(units, counts)) * unit, extent)
    return steps


def window(extents: Mapping[str, int], axis: Axis, dim: str | None) -> tuple[int, int]:
    """How far the other dimensions of an axis reach, down and up."""
    reaches = [c * (extents[d] - 1) for d, c in axis.terms if d != dim]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)


def axis_loads(
    extents: Mapping[str, int], axis: Axis, dim: str | None, step: int
) -> tuple[int, int]:
    """The positions that all tiles of an axis load, without and with keeping the halo."""
    below, above = window(extents, axis, dim)
    coefficient, extent = (dict(axis.terms)[dim], extents[dim]) if dim else (0, 1)
    if coefficient == 1 and below == above == 0:
        whole = max(min(extent - 1, axis.high) - max(0, axis.low) + 1, 0)
        return whole, whole
    return _window_loads(extent, step, coefficient, below, above, axis.low, axis.high)


@lru_cache(1 << 14)
def _window_loads(
    extent: int, step: int, coefficient: int, below: int, above: int, low: int, high: int
) -> tuple[int, int]:
    starts = np.arange(0, extent, step)
    ends = starts * coefficient, (np.minimum(starts + step, extent) - 1) * coefficient
    first = np.maximum(ends[coefficient < 0] + below, low)
    last = np.minimum(ends[coefficient > 0] + above, high)
    plain = int(np.maximum(last - first + 1, 0).sum())
    if coefficient < 0:
        return plain, plain
    first[1:] = np.maximum(first[1:], last[:-1] + 1)
    return plain, int(np.maximum(last - first + 1, 0).sum())


def untiled_dims(extents: Mapping[str, int], operands: Iterable[Operand]) -> set[str]:
    """The window of a sliding axis, and a dimension that walks several axes of one operand."""
    fixed = set()
    for operand in operands:
        uses = Counter(dim for axis in operand.axes for dim, _ in axis.terms)
        fixed |= {dim for dim, count in uses.items() if count > 1}
        for axis in operand.axes:
            fixed |= set([dim for dim in extents if dim in dict(axis.terms)][1:])
    return fixed


class CostModel:
    """Tile sizes are given as positions in `steps`, which has all that no other size dominates."""

    def __init__(self, problem: Problem, memories: Sequence[Memory]) -> None:
        self.problem, self.memories = problem, memories
        self.extents = problem.extents
        fixed = untiled_dims(self.extents, problem.inputs + problem.extras)
        self.steps = {
            dim: self._useful_steps(dim)
            for dim, extent in self.extents.items()
            if dim not in fixed and extent > problem.unit(dim)
        }
        self._tables: dict[tuple[Axis, str | None], tuple[Array, Array, Array]] = {}

    def _useful_steps(self, dim: str) -> Array:
        """The least size for each number of tiles, and larger ones that load less.

        A larger one can where it puts a cut so near an edge that the halo is padding.
        """
        extent, unit = self.extents[dim], self.problem.unit(dim)
        least = least_steps(extent, unit)
        useful = set(least.tolist())
        for operand in self.problem.inputs + self.problem.extras:
            for axis in operand.axes:
                coefficient = abs(dict(axis.terms).get(dim, 0))
                below, above = window(self.extents, axis, dim)
                if not coefficient or above - below + 1 == coefficient:  # tiles just abut
                    continue
                reach = dict(axis.terms)[dim] * (extent - 1)
                if axis.low <= below + min(reach, 0) and above + max(reach, 0) <= axis.high:
                    continue
                padding = axis.low - below - min(reach, 0), above + max(reach, 0) - axis.high
                near = above - below + 1 + coefficient + max(*padding, 0)
                sizes = np.arange(unit, extent, unit)
                sizes = sizes[((extent - 1) % sizes * coefficient <= near) | (sizes <= near)]
                usual = least[np.searchsorted(least, sizes, "right") - 1]
                for size, smaller in zip(sizes.tolist(), usual.tolist(), strict=True):
                    ours, theirs = (axis_loads(self.extents, axis, dim, n) for n in (size, smaller))
                    if ours[0] < theirs[0] or ours[1] < theirs[1]:
                        useful.add(size)
        return np.array(sorted(useful), np.int64)

    def table(self, axis: Axis, dim: str | None) -> tuple[Array, Array, Array]:
        """For each step of `dim`: an axis's span, and what its tiles load without and with halo."""
        if (axis, dim) not in self._tables:
            below, above = window(self.extents, axis, dim)
            steps = self.steps[dim] if dim else np.ones(1, np.int64)
            span = abs(dict(axis.terms).get(dim or "", 0)) * (steps - 1) + above - below + 1
            plain, sliding = np.array(
                [axis_loads(self.extents, axis, dim, n) for n in steps.tolist()]
            ).T
            self._tables[axis, dim] = span, plain, sliding
        return self._tables[axis, dim]

    def _operand(
        self, operand: Operand, loops: Sequence[str], grid: Mapping[str, Array], sliding: bool
    ) -> tuple[Any, Any]:
        """Bytes of the buffer and of all loads, for an operand that is staged inside `loops`."""
        rooms: list[Any] = [operand.width]
        loads: list[Any] = [operand.width]
        for axis in operand.axes:
            dim = next((d for d, _ in axis.terms if d in loops), None)
            span, plain, kept = self.table(axis, dim)
            at, stored = grid[dim] if dim else 0, max(axis.high - axis.low + 1, 0)
            rooms.append(span[at] if operand.stores_padding else np.minimum(span[at], stored))
            loads.append((kept if sliding and dim == loops[-1] else plain)[at])
        used = operand.dims
        loads += [self._trips(dim, grid) for dim in loops if dim not in used]
        return _product(rooms), _product(loads)

    def _trips(self, dim: str, grid: Mapping[str, Array]) -> Any:
        return ceil_div(self.extents[dim], self.steps[dim][grid[dim]])

    def _thinnest_slice(self, sizes: Mapping[str, Any], tile: Any) -> Any:
        """The fewest elements in which a finished tile can leave: it is cut along one dimension."""
        if not (self.problem.reductions and sizes):
            return tile
        if not self.problem.multiples:
            return tile // reduce(np.maximum, sorted(sizes.values(), key=_size))
        return reduce(np.minimum, (tile // n * self.problem.unit(d) for d, n in sizes.items()))

    def evaluate(
        self, structure: Structure, grid: Mapping[str, Array], slice: int | None = None
    ) -> Cost:
        """`slice` is the number of elements that leave at once; by default the fewest possible."""
        problem = self.problem
        # For each memory, the buffers that are always in use, only while the reduction runs, and
        # only while an output tile is finished.
        held, reducing, finishing = ([list[Any]() for _ in self.memories] for _ in range(3))

        def allot(phase: list[list[Any]], memory: int, room: Any, in_loop: object) -> None:
            bank = self.memories[memory].bank
            room = room if bank == 1 else round_up(room, bank)
            if problem.double_buffered:
                phase, room = held, room * 2 if in_loop else room
            phase[memory].append(room)

        loops: list[str] = []
        traffic: list[Any] = []
        outside = None  # the loops around the accumulator
        for node in structure.nodes:
            if isinstance(node, str):
                loops.append(node)
            elif node.operand == problem.output:
                outside = list(loops)
            else:
                operand = problem.inputs[node.operand]
                room, loaded = self._operand(operand, loops, grid, node.sliding)
                allot(held if outside is None else reducing, operand.memory, room, loops)
                traffic.append(loaded)
        assert outside is not None

        sizes = {d: self.steps[d][grid[d]] if d in outside else n for d, n in problem.dims}
        tile, elements = _product(sizes.values()), prod(extent for _, extent in problem.dims)
        visits = _product([self._trips(d, grid) for d, _ in problem.reductions if d in outside])
        allot(held, problem.accumulator_memory, tile * problem.accumulator_width, outside)
        traffic.append(
            elements * (problem.store_width + 2 * (visits - 1) * problem.accumulator_width)
        )

        parallel = [dim for dim in outside if dim in sizes]
        drained = [(problem.result_memory, problem.result_width)] if problem.result_width else []
        for extra in problem.extras:
            whole = structure.hoisted and problem.broadcasts(extra)
            room, loaded = self._operand(extra, [] if whole else parallel, grid, False)
            traffic.append(loaded)
            if problem.drains(extra):
                drained.append((extra.memory, extra.width))
            else:
                allot(held if whole else finishing, extra.memory, room, outside and not whole)
        if drained:
            leaving = slice or self._thinnest_slice(sizes, tile)
            for memory, width in drained:
                allot(finishing, memory, leaving * width, outside)

        spaces = [
            _total(always) + np.maximum(_total(first), _total(then))
            for always, first, then in zip(held, reducing, finishing, strict=True)
        ]
        return Cost(_total(traffic), spaces, [self._trips(dim, grid) for dim in loops])
