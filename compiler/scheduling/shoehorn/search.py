"""Exact search by enumeration of the structures, and of all tile sizes in each."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.errors import expect
from accc.scheduling.shoehorn.cost import Cost, CostModel, Structure
from accc.scheduling.shoehorn.problem import Memory, Problem, Solution, Stage, Tiling
from accc.scheduling.shoehorn.structures import structures
from accc.scheduling.shoehorn.validate import validate

_GRID_POINTS = 1 << 20
_NEVER = np.iinfo(np.int64).max

Choices = dict[str, Array]


def solve(problem: Problem, memories: int | Sequence[Memory]) -> Solution:
    """The tiling of least traffic in these memories, or in one of so many bytes."""
    memories = _as_memories(memories)
    search = Shoehorn(problem, memories)
    if (tiling := search.best(memories[0].size)) is not None:
        return Solution(tiling, tiling.traffic, "every tiling was tried or is dominated")
    lacking = (
        f"memory {i} needs {least} bytes or more, and has {memory.size}"
        for i, (least, memory) in enumerate(zip(search.least_spaces, memories, strict=True))
        if least > memory.size
    )
    return Solution(None, 0, f"no tiling fits: {next(lacking, 'none suits all memories at once')}")


def _as_memories(memories: int | Sequence[Memory]) -> Sequence[Memory]:
    return memories if isinstance(memories, Sequence) else [Memory(memories)]


class Shoehorn:
    """The tilings of one operator that fit some memories, or one of so many bytes.

    `space` and `traffic` are the Pareto front, by rising space in the first memory. It is empty
    if nothing fits, and `least_spaces` says what each memory would need at the very least.
    """

    def __init__(self, problem: Problem, memories: int | Sequence[Memory]) -> None:
        self._memories = _as_memories(memories)
        count = len(self._memories)
        expect(max(problem.memories) < count, f"the problem names more than {count} memories")
        self._model = CostModel(problem, self._memories)
        self._structures = list(structures(self._model))
        self.space = self.traffic = np.zeros(0, np.int64)
        self.least_spaces = [int(_NEVER)] * count
        # For each structure, the least traffic that it can reach: most need no second look.
        self._floors = []
        for structure, neutral in self._structures:
            floor = _NEVER
            for _, cost in self._grids(structure, self._traded(structure, neutral)):
                for i, space in enumerate(cost.spaces):
                    self.least_spaces[i] = min(self.least_spaces[i], int(space.min()))
                fits, space, traffic = np.broadcast_arrays(
                    self._fits(cost, self._memories[0].size), cost.spaces[0], cost.traffic
                )
                space, traffic = space[fits], traffic[fits]
                floor = min(floor, int(traffic.min(initial=_NEVER)))
                self._extend_front(space, traffic)
            self._floors.append(floor)

    def _fits(self, cost: Cost, space: int) -> Any:
        fits = cost.spaces[0] <= space
        for needed, memory in zip(cost.spaces[1:], self._memories[1:], strict=True):
            fits = fits & (needed <= memory.size)
        return fits

    def _traded(self, structure: Structure, neutral: frozenset[str]) -> Choices:
        steps = self._model.steps
        return {d: np.arange(1 if d in neutral else len(steps[d])) for d in structure.loops}

    def _grids(self, structure: Structure, choices: Choices) -> Iterator[tuple[Choices, Cost]]:
        """The costs of all combinations, in pieces of bounded size."""
        if prod(map(len, choices.values())) > _GRID_POINTS:
            dim = max(choices, key=lambda d: len(choices[d]))
            for half in np.array_split(choices[dim], 2):
                yield from self._grids(structure, {**choices, dim: half})
        else:
            grid = dict(zip(choices, np.ix_(*choices.values()), strict=True))
            yield grid, self._model.evaluate(structure, grid)

    def _extend_front(self, space: Array, traffic: Array) -> None:
        known = np.append(self.traffic, _NEVER)[np.searchsorted(self.space, space, "right") - 1]
        better = traffic < known
        if not better.any():
            return
        space = np.concatenate([self.space, space[better]])
        traffic = np.concatenate([self.traffic, traffic[better]])
        order = np.lexsort((traffic, space))
        space, traffic = space[order], traffic[order]
        keep = traffic < np.minimum.accumulate(np.append(_NEVER, traffic))[:-1]
        self.space, self.traffic = space[keep], traffic[keep]

    def best(self, space: int) -> Tiling | None:
        """A tiling of least traffic within `space` bytes. Ties go to fewer tiles."""
        space = min(space, self._memories[0].size)
        affordable = self.traffic[self.space <= space]
        if not affordable.size:
            return None
        least = int(affordable[-1])
        winner: tuple[int, Structure, dict[str, int]] | None = None
        for (structure, neutral), floor in zip(self._structures, self._floors, strict=True):
            if floor > least or (choices := self._ties(structure, neutral, space, least)) is None:
                continue
            for grid, cost in self._grids(structure, choices):
                tied = self._fits(cost, space) & (cost.traffic == least)
                tiles, *columns = np.broadcast_arrays(
                    np.where(tied, cost.tiles, _NEVER), *grid.values()
                )
                at = tiles.argmin()
                if tiles.flat[at] < (winner[0] if winner else _NEVER):
                    point = {d: int(x.flat[at]) for d, x in zip(grid, columns, strict=True)}
                    winner = int(tiles.flat[at]), structure, point
        assert winner is not None
        tiling = self._tiling(winner[1], winner[2], space)
        first, *others = self._memories
        validate(self._model.problem, tiling, [Memory(space, first.bank), *others])
        return tiling

    def _ties(
        self, structure: Structure, neutral: frozenset[str], space: int, least: int
    ) -> Choices | None:
        """The tile sizes that take part in a best tiling, and all those of neutral loops."""
        used: dict[str, set[int]] = {}
        found = False
        for grid, cost in self._grids(structure, self._traded(structure, neutral)):
            tied = self._fits(cost, space) & (cost.traffic == least)
            tied, *columns = np.broadcast_arrays(tied, *grid.values())
            found |= bool(tied.any())
            for dim, column in zip(grid, columns, strict=True):
                used.setdefault(dim, set()).update(np.unique(column[tied]).tolist())
        choices = {
            dim: np.arange(len(self._model.steps[dim])) if dim in neutral else np.array(sorted(at))
            for dim, at in used.items()
        }
        # Thinning the neutral sizes can only cost tiles: the smallest stays, and it ties.
        while neutral and prod(map(len, choices.values())) > _GRID_POINTS // 4:
            dim = max(sorted(neutral), key=lambda d: len(choices[d]))
            if len(choices[dim]) <= 2:
                break
            choices[dim] = np.unique(np.append(choices[dim][::2], choices[dim][-1]))
        return choices if found else None

    def _tiling(self, structure: Structure, point: Mapping[str, int], space: int) -> Tiling:
        model, problem = self._model, self._model.problem
        sizes = {dim: int(model.steps[dim][at]) for dim, at in point.items()}
        steps = {dim: size for dim, size in sizes.items() if size < model.extents[dim]}
        nodes: list[str | Stage] = []
        for before, node in zip((None, *structure.nodes), structure.nodes, strict=False):
            if isinstance(node, Stage):
                nodes.append(Stage(node.operand, node.sliding and before in steps))
            elif node in steps:
                nodes.append(node)
        structure = Structure(tuple(nodes), structure.hoisted)
        grid = {dim: np.asarray(point[dim]) for dim in steps}

        drain, cost = None, model.evaluate(structure, grid)
        if problem.reductions and problem.dims:
            outside = nodes[: nodes.index(Stage(problem.output))]
            tile = {dim: steps[dim] if dim in outside else n for dim, n in problem.dims}
            dim = max(tile, key=lambda d: Fraction(tile[d], problem.unit(d)))
            widths = [*range(problem.unit(dim), tile[dim], problem.unit(dim)), tile[dim]]

            def drained(step: int) -> Cost:
                return model.evaluate(structure, grid, prod(tile.values()) // tile[dim] * step)

            step = widths[-1]
            if not self._fits(drained(step), space):
                fitting = bisect_left(widths, True, key=lambda n: not self._fits(drained(n), space))
                step = widths[fitting - 1]
            drain, cost = (dim, step) if step < tile[dim] else None, drained(step)
        spaces = tuple(map(int, cost.spaces))
        return Tiling(tuple(nodes), steps, structure.hoisted, drain, spaces, int(cost.traffic))
