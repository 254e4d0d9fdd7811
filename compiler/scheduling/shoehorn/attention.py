"""Tilings of attention with an online softmax, which sees the queries `i` and keys `j` in tiles.

There is one head at a time. Its keys and values are held whole, or streamed for each tile of
queries. Tiles that a band leaves empty are skipped. The array and the vector unit take turns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.npu.hardware import Hardware
from accc.scheduling.objective import Cost
from accc.scheduling.shoehorn.flows import CYCLES, ENERGY, FIRST, ROOM, TRAFFIC, Flows
from accc.scheduling.shoehorn.problem import Memory, Operand, Problem
from accc.scheduling.shoehorn.space import all_points, even_splits

Tile = tuple[frozenset[str], int]  # its dimensions, and the bytes of an element


@dataclass(frozen=True)
class Instruction:
    """A `product`, a `mask` or a `vector` instruction, for each tile of keys or only of queries.

    The last of its `tiles` is the target.
    """

    kind: str
    tiles: tuple[Tile, ...]
    by_keys: bool


@dataclass(frozen=True)
class Attention:
    """`problem` has the operands in DRAM, of which those in `held` may be held for a whole head.

    The `heads` are cut by 1; keys and values use the first `shared` of them. A pair counts where
    `a * i + b * j + c >= 0` for each of the `conditions`.
    """

    problem: Problem
    held: tuple[int, ...]
    heads: tuple[str, ...]
    shared: int
    conditions: tuple[tuple[int, int, int], ...]
    buffers: tuple[Tile, ...]
    instructions: tuple[Instruction, ...]


@dataclass(frozen=True)
class AttentionTiling:
    queries: int
    keys: int
    holds: bool
    double: bool
    cost: Cost


def _pairs(attention: Attention, rows: int, columns: int, fully: bool) -> list[int]:
    """How many tiles have a pair that counts, or only such pairs: with a full and with the last
    number of rows, each with a full and the last number of columns."""
    height, length = (attention.problem.extents[dim] for dim in "ij")
    starts, count = np.arange(0, height, rows), ceil_div(length, columns)
    ends = np.minimum(starts + rows, height) - 1
    low, high = np.zeros_like(starts), np.full_like(starts, length - 1)
    for a, b, c in attention.conditions:
        reach = (np.minimum if fully else np.maximum)(a * starts, a * ends) + c
        low, high = (
            (np.maximum(low, ceil_div(-reach, b)), high)
            if b > 0
            else (low, np.minimum(high, reach // -b))
        )
    if fully:
        first, last = (
            ceil_div(low, columns),
            np.where(high == length - 1, count, (high + 1) // columns) - 1,
        )
    else:
        first, last = np.where(low < length, low // columns, count), high // columns
    at_end = (first <= last) & (last == count - 1)
    inner = np.maximum(last - first + 1, 0) - at_end
    return [int(x) for x in (inner[:-1].sum(), at_end[:-1].sum(), inner[-1], at_end[-1])]


class AttentionSearch:
    """`space` and `cost` list all the tilings that fit the memories."""

    def __init__(
        self, attention: Attention, memories: Sequence[Memory], hardware: Hardware
    ) -> None:
        self._attention, self._hardware, problem = attention, hardware, attention.problem
        extents = problem.extents
        steps: dict[str, tuple[int, ...]] = dict.fromkeys(attention.heads, (1,))
        for dim, unit in (("i", 1), ("j", hardware.columns)):
            steps[dim] = tuple(sorted(even_splits(extents[dim], unit, 2) | {1}))
        self._flows = flows = Flows(problem, memories, hardware, steps, all_points(steps))
        self._heads = prod(extents[dim] for dim in attention.heads)
        sizes = list(zip(flows.sizes["i"].tolist(), flows.sizes["j"].tolist(), strict=True))
        self._seen, whole = (
            np.array([_pairs(attention, *x, y) for x in sizes]).T for y in (False, True)
        )
        self._masked = self._seen - whole
        self._compute, self._energy = map(
            sum, zip(*map(self._work, attention.instructions), strict=True)
        )
        doubles = (True,) if problem.double_buffered else (False, True)[: 1 + problem.may_double]
        self._choices = list(product((False, True)[: 1 + bool(attention.held)], doubles))
        table = np.concatenate([self._evaluate(*choice) for choice in self._choices], axis=1)
        self.least_spaces = [int(least) for least in table[3:].min(1)]
        self._fitting = np.flatnonzero(([x.size for x in memories] >= table[3:].T).all(1))
        self.space, self.cost = table[3, self._fitting], Cost(*table[:3, self._fitting])

    def _shapes(self, counts: Array | None) -> list[tuple[Any, dict[str, Any]]]:
        """Each shape of a tile after its number, in all heads: of pairs, or else of queries."""
        flows, extents = self._flows, self._attention.problem.extents
        sizes: dict[str, Any] = {**extents, **flows.sizes}
        rows, columns = ([sizes[d], extents[d] - (flows.trips[d] - 1) * sizes[d]] for d in "ij")
        shapes = [{**sizes, "i": i, "j": j} for i in rows for j in columns]
        if counts is None:
            return [(self._heads * (flows.trips["i"] - 1), shapes[0]), (self._heads, shapes[2])]
        return list(zip(self._heads * counts, shapes, strict=True))

    def _work(self, instruction: Instruction) -> tuple[Any, Any]:
        hardware, tiles = self._hardware, [dims for dims, _ in instruction.tiles]
        counts = self._masked if instruction.kind == "mask" else self._seen

        def one(sizes: Mapping[str, Any]) -> tuple[Any, Any]:
            def size(dims: frozenset[str]) -> Any:
                return prod((sizes[dim] for dim in sorted(dims)), start=1.0)

            points = size(frozenset().union(*tiles))
            touched = sum(size(dims) * width for dims, width in instruction.tiles)
            if instruction.kind != "product":
                cycles = hardware.lane_cycles(points) + hardware.vector_latency
                return cycles, hardware.energy(0, touched, 0)
            a, b, out = tiles
            cycles = hardware.product_cycles(1, size((a | b) - out), size(out - a), size(out & a))
            return cycles, hardware.energy(0, touched, points)

        costs = [
            (n, *one(sizes)) for n, sizes in self._shapes(counts if instruction.by_keys else None)
        ]
        return sum(n * (x + hardware.issue_cycles) for n, x, _ in costs), sum(
            n * x for n, _, x in costs
        )

    def _streamed(self, operand: Operand, loops: frozenset[str]) -> Array:
        """The table of an operand's flow, without the tiles that are skipped."""
        table: Array = self._flows.flow(operand, loops, None).table.copy()
        if "j" in loops:
            shapes = self._shapes(self._seen)
            moved = (
                sum(n * prod(sizes[d] for d in operand.dims) for n, sizes in shapes) * operand.width
            )
            table[TRAFFIC:] *= moved / table[TRAFFIC]
        return table

    def _evaluate(self, holds: bool, double: bool) -> Array:
        """Rows of the traffic, the cycles, the energy, and the room in each memory."""
        attention, flows, problem = self._attention, self._flows, self._attention.problem
        by_queries = frozenset((*attention.heads, "i"))
        result = flows.flow(flows.work.result, by_queries, None)
        total = result.table * bool(problem.store_width)
        waiting = total[CYCLES] / result.visits
        for number, operand in enumerate(problem.inputs):
            held = holds and number in attention.held
            loops = by_queries | (operand.dims & {"j"})
            table = self._streamed(
                operand, frozenset(attention.heads[: attention.shared]) if held else loops
            )
            twice = double and not held
            # One instruction of many reads a tile of keys, so the next comes during the others.
            hidden = table[CYCLES] if twice else self._compute / 2 * (not held and "j" in loops)
            waiting = waiting + np.maximum(table[CYCLES] - hidden, table[FIRST])
            table[ROOM] *= 1 + twice
            total += table
        sizes: dict[str, Any] = {**problem.extents, **flows.sizes}
        for dims, width in attention.buffers:
            total[0] += round_up(prod(sizes[dim] for dim in dims) * width, flows.memories[0].bank)
        cycles = np.ceil(np.maximum(waiting + self._compute, total[CYCLES]))
        energy = np.rint(total[ENERGY] + self._energy + self._hardware.leak * cycles)
        return np.array([np.rint(total[TRAFFIC]), cycles, energy, *total[ROOM]])

    def tiling(self, which: int) -> AttentionTiling:
        choice, point = divmod(int(self._fitting[which]), self._flows.count)
        queries, keys = (int(self._flows.sizes[dim][point]) for dim in "ij")
        return AttentionTiling(
            queries, keys, *self._choices[choice], self.cost.take(which).as_integers()
        )
