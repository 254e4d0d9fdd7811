"""The space and the cost of whole tilings: stagings, at tile sizes, with double buffers.

Transfers, the array and the vector unit work side by side as far as double buffers let them. So an
operator takes as long as the longest of three paths: the array's, with all that it has to wait
for; the vector unit's; and DRAM's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.objective import Cost
from accc.scheduling.shoehorn.flows import CYCLES, ENERGY, FIRST, ROOM, TRAFFIC, Flows, Loops


@dataclass(frozen=True)
class Staging:
    """The loops around each input's buffer and, last, the accumulator's; the dimension along which
    each input keeps its halo, if any; and whether extras that broadcast are loaded whole."""

    loops: tuple[Loops, ...]
    slides: tuple[str | None, ...]
    hoisted: bool


@dataclass(frozen=True)
class Tilings:
    """Arrays with an entry for each tiling: the numbers of its `staging` and its `point`, and which
    stages are `double`. `rooms` is by stage and memory; what is hoisted counts as a last stage."""

    staging: Array
    point: Array
    double: Array
    rooms: Array
    cost: Cost


class _Variants:
    """The distinct ways in which some stagings treat one stage, with their figures stacked."""

    def __init__(self, keys: Sequence[Hashable], make: Callable[[Any], Any]) -> None:
        numbers = {key: i for i, key in enumerate(dict.fromkeys(keys))}
        self.of = np.array([numbers[key] for key in keys])
        self._made = [make(key) for key in numbers]
        self._stacks: dict[str, Array] = {}

    def stack(self, name: str) -> Array:
        """Its last two axes are the variant and the point."""
        if name not in self._stacks:
            self._stacks[name] = np.stack([getattr(x, name) for x in self._made], axis=-2)
        return self._stacks[name]

    def at(self, name: str, staging: Array, point: Array) -> Array:
        return self.stack(name)[..., self.of[staging], point]


class Overlap:
    """In a fused chain, other operators come between two iterations of the loop over the `band`."""

    def __init__(self, flows: Flows, stagings: Sequence[Staging], band: str | None = None) -> None:
        self._flows, self._band, problem = flows, band, flows.problem
        self._inputs = [
            _Variants([(x, s.loops[i], s.slides[i]) for s in stagings], lambda x: flows.input(*x))
            for i, x in enumerate(problem.inputs)
        ]
        keys = [(s.loops[-1], s.hoisted) for s in stagings]
        self._output = _Variants(keys, lambda key: flows.output(*key))
        self._lasting = np.array([[band in (None, x) for x in s.slides] for s in stagings], bool)
        self._choices = np.array([*product((False, True), repeat=problem.output + 1)]).T

    def least(self, stagings: Array) -> tuple[Array, Cost]:
        """By staging and point: the room with single buffers, and a bound on the cost."""
        output = self._output
        table = output.stack("least")[:, output.of[stagings]]
        for own in self._inputs:
            table += own.stack("table")[:, own.of[stagings]]
        computing = output.stack("computing")[output.of[stagings]]
        cycles = np.maximum(table[FIRST] + computing, table[CYCLES])
        cycles = np.floor(cycles)
        energy = np.rint(table[ENERGY] + self._flows.hardware.leak * cycles)
        return table[ROOM], Cost(table[TRAFFIC], cycles, energy)

    def tilings(self, staging: Array, point: Array) -> Tilings:
        """Those of these pairs, with each choice of double buffers, that fit the memories."""
        flows, output, problem = self._flows, self._output, self._flows.problem
        tables = [own.at("table", staging, point) for own in (*self._inputs, output)]
        visits = np.array([own.at("visits", staging, point) for own in (*self._inputs, output)])
        hoisted, tiles = (output.at(name, staging, point) for name in ("hoisted", "tiles"))
        may = (visits > 1) & (problem.may_double or problem.double_buffered)
        if not problem.double_buffered:  # sums that spill, or gather in the result, have no copy
            may[-1] &= (visits[-1] == tiles) & (
                problem.accumulator_width > 0 or not flows.work.factors
            )
        choices = self._choices[:, :, None]
        allowed = choices == may[:, None] if problem.double_buffered else choices <= may[:, None]
        spaces = hoisted[ROOM, None] + sum(
            table[ROOM, None] * (1 + double) for table, double in zip(tables, choices, strict=True)
        )
        sizes = np.array([memory.size for memory in flows.memories])[:, None, None]
        choice, pair = np.nonzero(allowed.all(0) & (spaces <= sizes).all(0))
        double = self._choices[:, choice]
        rooms = [table[ROOM, pair] * (1 + own) for table, own in zip(tables, double, strict=True)]
        sums = sum(tables[:-1], output.at("least", staging, point))
        cycles = self._cycles(staging, point, [x[CYCLES] for x in tables], visits, hoisted[CYCLES])
        energy = np.rint(sums[ENERGY, pair] + flows.hardware.leak * cycles[choice, pair])
        cost = Cost(sums[TRAFFIC, pair], cycles[choice, pair], energy)
        return Tilings(
            staging[pair], point[pair], double, np.array([*rooms, hoisted[ROOM, pair]]), cost
        )

    def _cycles(
        self, staging: Array, point: Array, dram: Sequence[Array], visits: Array, hoisted: Array
    ) -> Array:
        """By choice of double buffers and by pair. `dram` has each stage's transfer cycles."""
        flows, double = self._flows, self._choices[:, :, None]
        compute, leaves = flows.compute[point], flows.leaves[point]
        vector, loading, storing, tiles = (
            self._output.at(name, staging, point)
            for name in ("vector", "loading", "storing", "tiles")
        )
        inputs = list(zip(dram[:-1], visits, strict=False))
        starts = np.take(flows.trips[self._band], point) if self._band else 1

        def blocking(cycles: Array, count: Array) -> Any:
            """The wait behind long transfers, since an inner buffer is only one tile ahead, and a
            result has to leave before the next but one is made."""
            wait: Any = 0
            for theirs, often in (*inputs, (storing, np.where(storing > 0, tiles, 1))):
                late = cycles - 2 * np.maximum(compute - theirs, 0) / often * count
                wait = np.maximum(wait, np.maximum(late, 0) * (often > count) * (1 - 1 / count))
            return wait

        waiting = first = hoisted
        for i, (cycles, count) in enumerate(inputs):
            ahead = (
                cycles / count * np.where(self._lasting[staging, i], 1, np.minimum(starts, count))
            )
            exposed = self._inputs[i].at("exposed", staging, point)
            hidden = np.minimum(ahead + exposed + blocking(cycles, count), cycles)
            waiting, first = waiting + np.where(double[i], hidden, cycles), first + ahead
        # A single accumulator is busy until its results have left it.
        held, share = vector + (0 if flows.problem.result_width else storing), starts / tiles
        held = np.where(double[-1], held * share if flows.work.is_product else vector, held)
        held = held + storing / tiles + blocking(loading + storing, tiles)
        spilling = dram[-1] - loading - storing
        by_array = waiting + compute + spilling + np.minimum(held, vector + loading + storing)
        # The first extras come while the first sums are made.
        lead = loading / tiles if flows.work.factors else 0
        ends = np.where(double[-1], (storing + loading) / tiles, storing + loading) - lead
        by_vector = first + compute * share + vector + ends
        # With one buffer for results, DRAM rests during each epilogue that no load comes with.
        alone = np.maximum(1 - np.max(visits[:-1], 0, initial=0) / tiles, 0) * (storing > 0)
        resting = np.maximum(np.where(double[-1], 0, vector * alone), vector / tiles)
        by_dram = hoisted + sum(dram) + compute / leaves + resting
        by_dram = by_dram + flows.fetching(leaves, tiles)
        longest: Array = np.ceil(np.maximum(np.maximum(by_array, by_vector), by_dram) - 1e-6)
        return longest
