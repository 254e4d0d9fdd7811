"""What an operator computes, and what flows through each buffer, for many tile sizes at once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.npu.hardware import ARRAY, VECTOR, Accesses, Hardware
from accc.scheduling.shoehorn.cost import axis_loads, window
from accc.scheduling.shoehorn.leaves import Leaf, last_dim, leaf_costs, vector_cycles
from accc.scheduling.shoehorn.problem import Axis, Memory, Operand, Problem, Work

Loops = frozenset[str]


# The rows of a table: the room in each memory; bytes across the chip's boundary; DRAM's cycles;
# energy; and the cycles that come before any arithmetic.
ROOM, TRAFFIC, CYCLES, ENERGY, FIRST = slice(-4), -4, -3, -2, -1


@dataclass(frozen=True)
class Flow:
    """An operand's buffer, and all that passes through it."""

    table: Array
    visits: Array


@dataclass(frozen=True)
class Input(Flow):
    """A second copy cannot hide the `exposed` cycles, of loads that follow a short last tile."""

    exposed: Array


@dataclass(frozen=True)
class Output(Flow):
    """All that happens at the accumulator's level, apart from the extras that are `hoisted`.

    Of DRAM's cycles, `loading` are the extras', and `storing` the results'. `vector` are the
    epilogue's, for all `tiles`. `least` has all but the inputs' share of a bound on the cost, in
    which `computing` follows the first loads.
    """

    hoisted: Array
    loading: Array
    storing: Array
    vector: Array
    tiles: Array
    least: Array
    computing: Array


@lru_cache(4096)
def _axis_table(
    extents: tuple[tuple[str, int], ...], axis: Axis, dim: str | None, steps: tuple[int, ...]
) -> Array:
    """For each step: the span of an axis, and what its tiles load without and with their halo."""
    below, above = window(dict(extents), axis, dim)
    reach = abs(dict(axis.terms).get(dim or "", 0))
    rows = [
        (reach * (step - 1) + above - below + 1, *axis_loads(dict(extents), axis, dim, step))
        for step in steps
    ]
    return np.array(rows, np.float64).T


class Flows:
    """Point `i` has the tile size `steps[dim][points[dim][i]]`. Other dimensions are not tiled."""

    def __init__(
        self,
        problem: Problem,
        memories: Sequence[Memory],
        hardware: Hardware,
        steps: Mapping[str, tuple[int, ...]],
        points: Mapping[str, Array],
    ) -> None:
        assert problem.work is not None
        self.problem, self.memories, self.hardware = problem, memories, hardware
        self.work: Work = problem.work
        self.steps, self.points, self.extents = steps, points, problem.extents
        self.count = len(next(iter(points.values()))) if points else 1
        self.sizes = {dim: np.array(steps[dim])[at] for dim, at in points.items()}
        self.trips = {dim: ceil_div(self.extents[dim], n) for dim, n in self.sizes.items()}
        self._zero = np.zeros(self.count)
        self.flow, self.output = cache(self._transfers), cache(self._output)
        self._visits, self._axis = cache(self._count_visits), cache(self._walk_axis)
        self._epilogue = cache(self._finish)
        self.leaves = self._visits(frozenset(points))
        self.compute, self.compute_energy = self._leaf()

    def take(self, which: Array) -> "Flows":
        points = {dim: at[which] for dim, at in self.points.items()}
        return Flows(self.problem, self.memories, self.hardware, self.steps, points)

    def _count_visits(self, loops: Loops) -> Array:
        visits: Array = self._zero + prod(self.trips[dim] for dim in sorted(loops))
        return visits

    def _table(self, memory: int = 0, size: Any = 0) -> Array:
        table = np.zeros((len(self.memories) + 4, self.count))
        bank = self.memories[memory].bank
        table[memory] = size if bank == 1 else round_up(size, bank)
        return table

    def _shapes(self, dims: Iterable[str], loops: Loops) -> list[tuple[Any, dict[str, Any]]]:
        """The shapes of the tiles of some dimensions, each after its number: a last tile may be
        shorter."""
        choices = []
        for dim in dims:
            own: list[tuple[Any, str, Any]] = [(1, dim, self.extents[dim])]
            if dim in loops:
                full, rest = np.divmod(self.extents[dim], self.sizes[dim])
                own = [(full, dim, self.sizes[dim])]
                own += [(rest > 0, dim, np.maximum(rest, 1))] * bool(rest.any())
            choices.append(own)
        return [
            (prod(n for n, _, _ in shape), {dim: size for _, dim, size in shape})
            for shape in product(*choices)
        ]

    def _leaf(self) -> tuple[Array, Array]:
        """The cycles and the energy of the instructions that multiply or fold."""
        if not self.work.factors:
            return self._zero, self._zero
        steps = tuple(self.steps.items())
        costs = leaf_costs(Leaf.of(self.problem), self.work.mapping, self.hardware, steps)
        at = tuple(self.points.get(dim, 0) for dim in self.extents)
        return self._zero + costs.cycles[at], self._zero + costs.energy[at]

    def _table_of(self, axis: Axis, dim: str | None) -> Array:
        extents = tuple((d, self.extents[d]) for d, _ in axis.terms)
        return _axis_table(extents, axis, dim, self.steps[dim] if dim else (1,))

    def _walk_axis(self, axis: Axis, dim: str | None) -> Any:
        return self._table_of(axis, dim)[:, self.points[dim] if dim else 0]

    def least_loads(self, axis: Axis) -> int:
        """The fewest positions of an axis that any tile size loads."""
        dim = next((d for d, _ in axis.terms if d in self.points), None)
        return int(self._table_of(axis, dim)[2].min())

    def _walks(self, operand: Operand, loops: Loops) -> list[tuple[Axis, str | None, Any]]:
        dims = (next((d for d, _ in axis.terms if d in loops), None) for axis in operand.axes)
        return [(x, dim, self._axis(x, dim)) for x, dim in zip(operand.axes, dims, strict=True)]

    def _elements(self, operand: Operand, loops: Loops, slide: str | None) -> Any:
        walks = self._walks(operand, loops)
        loads = (table[2 if dim and dim == slide else 1] for _, dim, table in walks)
        return prod(loads, start=self._visits(loops - operand.dims))

    def _bursts(self, operand: Operand, loops: Loops, slide: str | None) -> Any:
        """Of an average tile. Its runs start at all multiples of their alignment equally often."""
        burst = self.hardware.burst
        span: Any = operand.width
        full: Any = operand.width  # the span of a tile that is not the last
        runs: Any = 1.0
        starts: Any = burst | operand.offset
        walks = zip(map(abs, operand.byte_strides), self._walks(operand, loops), strict=True)
        for stride, (axis, dim, table) in sorted(walks, key=lambda walk: walk[0]):
            if not axis.terms:
                continue
            count = most = table[1]
            if dim:
                count = table[2 if dim == slide else 1] / self.trips[dim]
                most = self.sizes[dim] if len(axis.terms) == 1 else np.ceil(count)
                step = self.sizes[dim] if len(axis.terms) == 1 and axis.low <= 0 else 1
                starts = starts | (self.trips[dim] > 1) * (stride * step)
            joins = (runs == 1) & (stride - span < burst)
            span = span + joins * np.maximum(count - 1, 0) * stride
            full = full + joins * np.maximum(most - 1, 0) * stride
            runs = np.where(joins, runs, runs * count)
            starts = starts | (np.logical_not(joins) & (count > 1)) * stride
        alignment = starts & -starts
        return runs * (span + -full % alignment + burst - alignment) / burst

    def room(self, operand: Operand, loops: Loops) -> Any:
        return operand.width * prod(
            np.minimum(table[0], max(axis.high - axis.low + 1, 0))
            for axis, _, table in self._walks(operand, loops)
        )

    def _transfers(
        self, operand: Operand, loops: Loops, slide: str | None, leaves: bool = False
    ) -> Flow:
        """An operand comes from DRAM, unless it `leaves` for there."""
        hardware, visits, room = self.hardware, self._visits(loops), self.room(operand, loops)
        moved, halos = self._elements(operand, loops, slide) * operand.width, 0
        each = np.ceil(moved / visits / hardware.burst)
        bursts = visits * (each if operand.packed else self._bursts(operand, loops, slide))
        cycles = hardware.transfers(visits, bursts, operand.in_flash)
        if slide:
            halos = self._elements(operand, loops, None) * operand.width - moved
            repeats = (visits - visits / self.trips[slide]) * (halos > 0)
            cycles = cycles + hardware.moves(repeats, halos)
        table = self._table(operand.memory, room)
        table[TRAFFIC], table[CYCLES], table[FIRST] = moved, cycles, cycles / visits
        near = hardware.memory(operand.memory).energy(
            halos + moved * leaves, halos + moved * (not leaves)
        )
        table[ENERGY] = hardware.burst_energy(bursts, operand.in_flash, leaves) + near
        return Flow(table, visits)

    def fetching(self, leaves: Any, tiles: Any) -> Any:
        """DRAM's cycles for the commands of so many products or folds, and epilogues."""
        work, fetch = self.work, self.hardware.fetch_cycles
        each = fetch(ARRAY if work.is_product else VECTOR) * bool(work.factors)
        return leaves * each + tiles * (work.has_epilogue * fetch(VECTOR))

    def input(self, operand: Operand, loops: Loops, slide: str | None) -> Input:
        flow, exposed = self.flow(operand, loops, slide), self._zero
        for dim in (d for d in self.extents if d in loops & operand.dims):  # the innermost counts
            size, trips = self.sizes[dim], self.trips[dim]
            last = self.extents[dim] - (trips - 1) * size
            late = np.maximum(flow.table[CYCLES] * size - self.compute * last, 0)
            late = late / self.extents[dim] * (1 - trips / flow.visits) * (last < size)
            exposed = np.where(trips > 1, late, exposed)
        return Input(flow.table, flow.visits, exposed)

    def _output(self, loops: Loops, hoists: bool) -> Output:
        problem, work, dims = self.problem, self.work, dict(self.problem.dims)
        parallel = loops.intersection(dims)
        tile = prod(self.sizes[dim] if dim in loops else n for dim, n in dims.items())
        tiles, visits = self._visits(parallel), self._visits(loops)
        table, hoisted = (
            self._table(problem.result_memory, tile * problem.result_width),
            self._table(),
        )
        table += self._table(problem.accumulator_memory, tile * problem.accumulator_width)
        for extra in problem.extras:
            if hoists and problem.broadcasts(extra):
                hoisted += self.flow(extra, frozenset(), None).table
            else:
                table += self.flow(extra, parallel, None).table
        loading, storing, vector = table[CYCLES].copy(), self._zero, self._zero
        if problem.store_width:
            stored = self.flow(
                replace(work.result, memory=self._result_memory), parallel, None, True
            )
            table[TRAFFIC:], storing = (
                table[TRAFFIC:] + stored.table[TRAFFIC:],
                stored.table[CYCLES],
            )
        if problem.accumulator_width and loops != parallel:
            sums = Operand(work.result.axes, problem.accumulator_width, problem.accumulator_memory)
            for leaves in (False, True):
                spilled = self.flow(sums, parallel, None, leaves).table
                table[TRAFFIC:] += spilled[TRAFFIC:] * (visits / tiles - 1)
        if work.has_epilogue:
            vector, energy = self._epilogue(parallel)
            table[ENERGY] += energy
        table[FIRST] = 0
        least = table + hoisted
        least[CYCLES] += self.compute / self.leaves + vector / tiles
        least[CYCLES] += self.fetching(self.leaves, tiles)
        least[ENERGY] += self.compute_energy
        computing = np.maximum(self.compute + vector / tiles, vector) + storing / tiles
        return Output(table, visits, hoisted, loading, storing, vector, tiles, least, computing)

    @property
    def _result_memory(self) -> int:
        """Results that need no buffer of their own take the place of the sums."""
        problem = self.problem
        in_place = problem.store_width and problem.accumulator_width and not problem.result_width
        return problem.accumulator_memory if in_place else 0

    def _finish(self, loops: Loops) -> tuple[Array, Any]:
        """The cycles and the energy of the epilogue, which the cores split evenly."""
        work, hardware, dims = self.work, self.hardware, dict(self.problem.dims)
        sums, accesses = prod(dims.values()) * work.sum_width, Accesses()
        inline = hardware.inline_epilogue and work.is_product
        touched = [(self.problem.accumulator_memory, *((0, -sums) if inline else (sums, 0)))]
        touched += [(self._result_memory, 0, prod(dims.values()) * work.result.width)]
        touched += [(x.memory, self._elements(x, loops, None) * x.width, 0) for x in work.operands]
        for memory, reads, writes in touched:
            accesses.add(hardware.memory(memory).name, "", reads, writes)
        ports = bool(work.factors) + sum(not self.problem.broadcasts(x) for x in work.operands)
        cycles = vector_cycles(hardware, self._shapes(dims, loops), last_dim(work.result), ports)
        sizes = (self.sizes[dim] if dim in loops else n for dim, n in dims.items())
        share = reduce(np.minimum, (ceil_div(n, hardware.cores) / n for n in sizes), 1)
        cycles = np.maximum(cycles, hardware.port_cycles(accesses)) * share
        return self._visits(loops) * hardware.issue_cycles + cycles, hardware.access_energy(
            accesses
        )
