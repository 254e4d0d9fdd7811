"""Space and traffic of one loop structure, for a whole grid of tile sizes at once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.shoehorn.problem import Axis, Operand, Problem, Stage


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
    """Arrays over the grid. `space` assumes slices of one in the drain loop, of `slice` bytes."""

    traffic: Any
    space: Any
    tiles: Any
    finishing_space: Any
    slice: Any


def _product(factors: Sequence[Any]) -> Any:
    """Small factors first, so that few products span the whole grid."""
    return reduce(np.multiply, sorted(factors, key=np.size), np.int64(1))


class CostModel:
    """Tile sizes are given as positions in `steps`: the least size for each number of tiles."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.extents = problem.extents
        fixed = set()
        for operand in problem.inputs + problem.extras:
            uses = Counter(dim for axis in operand.axes for dim, _ in axis.terms)
            fixed |= {dim for dim, count in uses.items() if count > 1}
            for axis in operand.axes:
                by_order = [dim for dim in self.extents if dim in dict(axis.terms)]
                fixed |= set(by_order[1:])  # the window of a sliding axis
        self.steps = {
            dim: np.unique(-(-extent // np.arange(1, extent + 1)))
            for dim, extent in self.extents.items()
            if dim not in fixed and extent > 1
        }
        self._tables: dict[tuple[Axis, str | None], tuple[Array, Array, Array]] = {}

    def table(self, axis: Axis, dim: str | None) -> tuple[Array, Array, Array]:
        """For each step of `dim`: an axis's room, and what its tiles load without and with halo."""
        if (axis, dim) not in self._tables:
            reaches = [c * (self.extents[d] - 1) for d, c in axis.terms if d != dim]
            below, above = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
            coefficient, extent = (dict(axis.terms)[dim], self.extents[dim]) if dim else (0, 1)
            rows = []
            for step in self.steps[dim] if dim else [1]:
                starts = np.arange(0, extent, step)
                ends = np.stack([starts, np.minimum(starts + step, extent) - 1]) * coefficient
                first = np.maximum(ends.min(0) + below, axis.low)
                last = np.minimum(ends.max(0) + above, axis.high)
                fresh = np.maximum(first, np.concatenate([first[:1], last[:-1] + 1]))
                span = abs(coefficient) * (step - 1) + above - below + 1
                room = max(min(span, axis.high - axis.low + 1), 0)
                rows.append([room, *(np.maximum(last - f + 1, 0).sum() for f in (first, fresh))])
            room, plain, sliding = np.array(rows, np.int64).T
            self._tables[axis, dim] = room, plain, sliding
        return self._tables[axis, dim]

    def _operand(
        self, operand: Operand, loops: Sequence[str], grid: Mapping[str, Array], sliding: bool
    ) -> tuple[Any, Any]:
        """Bytes of the buffer and of all loads, for an operand that is staged inside `loops`."""
        rooms: list[Any] = [operand.width]
        loads: list[Any] = [operand.width]
        for axis in operand.axes:
            dim = next((d for d, _ in axis.terms if d in loops), None)
            room, plain, kept = self.table(axis, dim)
            at = grid[dim] if dim else 0
            rooms.append(room[at])
            loads.append((kept if sliding and dim == loops[-1] else plain)[at])
        loads += [self._trips(dim, grid) for dim in loops if dim not in operand.dims]
        return _product(rooms), _product(loads)

    def _trips(self, dim: str, grid: Mapping[str, Array]) -> Any:
        return -(-self.extents[dim] // self.steps[dim][grid[dim]])

    def evaluate(self, structure: Structure, grid: Mapping[str, Array]) -> Cost:
        problem = self.problem
        loops: list[str] = []
        outer: list[Any] = []  # buffers that live while an output tile is finished
        inner: list[Any] = []  # those that are dead by then
        traffic: list[Any] = []
        output_loops = None
        for node in structure.nodes:
            if isinstance(node, str):
                loops.append(node)
            elif node.operand == problem.output:
                output_loops = list(loops)
            else:
                room, loaded = self._operand(
                    problem.inputs[node.operand], loops, grid, node.sliding
                )
                (outer if output_loops is None else inner).append(room)
                traffic.append(loaded)
        assert output_loops is not None

        sizes: list[Any] = [
            self.steps[d][grid[d]] if d in output_loops else n for d, n in problem.dims
        ]
        tile, elements = _product(sizes), prod(extent for _, extent in problem.dims)
        visits = _product(
            [self._trips(d, grid) for d, _ in problem.reductions if d in output_loops]
        )
        outer.append(tile * problem.accumulator_width)
        traffic.append(
            elements * (problem.store_width + 2 * (visits - 1) * problem.accumulator_width)
        )

        parallel = [dim for dim in output_loops if dim in dict(problem.dims)]
        finishing: list[Any] = []
        drained_width = problem.result_width
        for extra in problem.extras:
            whole = structure.hoisted and problem.broadcasts(extra)
            room, loaded = self._operand(extra, [] if whole else parallel, grid, False)
            traffic.append(loaded)
            if problem.drains(extra):
                drained_width += extra.width
            else:
                (outer if whole else finishing).append(room)
        longest = reduce(np.maximum, sizes, np.int64(1)) if problem.reductions else 1
        slice = tile // longest * drained_width

        def total(terms: Sequence[Any]) -> Any:
            return sum(sorted(terms, key=np.size), np.int64(0))

        held, finishing_space = total(outer), total([*finishing, slice])
        return Cost(
            traffic=total(traffic),
            space=held + np.maximum(total(inner), finishing_space),
            tiles=_product([self._trips(dim, grid) for dim in loops]),
            finishing_space=held + finishing_space,
            slice=slice,
        )
