"""Exact search for the tilings of least time and energy, by enumeration with bounds."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.npu.hardware import Hardware
from accc.scheduling.errors import expect
from accc.scheduling.objective import Cost, Measure, front, undominated
from accc.scheduling.shoehorn import space as search_space
from accc.scheduling.shoehorn.flows import Flows
from accc.scheduling.shoehorn.overlap import Overlap, Tilings
from accc.scheduling.shoehorn.problem import Memory, Problem, Tiling
from accc.scheduling.shoehorn.validate import validate

# The rows of a table of tilings, after the three of a cost. The room in each memory, and each tile
# size, follow them.
_STAGING, _DOUBLE, _ROOM = 3, 4, 5
# A sample of so many tile sizes gives the first tilings to beat.
_SAMPLE = 200
# So many pairs of a staging and tile sizes are bounded at once, and so many evaluated first.
_PAIRS, _LIKELY = 200_000, 300
# Where time only breaks ties, the exact search covers the tiles that are so many times too slow.
_TOO_SLOW = 3


def least_spaces(problem: Problem, memories: Sequence[Memory], hardware: Hardware) -> list[int]:
    """What each memory would need at the very least."""
    steps = search_space.tile_sizes(problem, hardware)
    stagings = search_space.stagings(problem, list(steps))
    numbers, roomy = np.arange(len(stagings)), [Memory(1 << 62, x.bank) for x in memories]
    smallest = Flows(problem, roomy, hardware, steps, dict.fromkeys(steps, numbers[:1]))
    rooms = Overlap(smallest, stagings).tilings(numbers, 0 * numbers).rooms
    return [int(least) for least in rooms.sum(0).min(1)]


class TimedShoehorn:
    """The tilings of one operator that fit some memories.

    `space` and `cost` list them, by rising space in the first memory. For any space from `assured`
    on, the list has the best tiling by each of the `measures`, and by any in between, unless that
    is worse than the best of all by more than `slack`.
    """

    def __init__(
        self,
        problem: Problem,
        memories: Sequence[Memory],
        hardware: Hardware,
        measures: Sequence[Measure],
        slack: Cost = Cost(),  # noqa: B008 (it is frozen)
        assured: int = 0,
    ) -> None:
        expect(problem.work is not None, "time and energy need the problem's `work`")
        expect(max(problem.memories) < len(memories), "the problem names more memories than exist")
        self._problem, self._memories, self._assured = problem, memories, assured
        self._sizes = np.array([memory.size for memory in memories])[:, None]
        self._ends = list(dict.fromkeys((measures[0], measures[-1])))
        self._middle = measures[len(measures) // 2]
        self._margins = [slack.weighed(end.weights) for end in self._ends]
        self._steps = steps = search_space.tile_sizes(problem, hardware)
        self._stagings = search_space.stagings(problem, list(steps))
        self._front = np.zeros((_ROOM + len(memories) + len(steps), 0))
        self._found = [self._front]

        model = Flows(problem, memories, hardware, steps, search_space.all_points(steps))
        if model.count * len(self._stagings) > _PAIRS // 8:
            bounds = self._bounds(model)
            hopeful = self._promising(bounds)
            if len(hopeful) > 3 * _SAMPLE:
                spread = np.geomspace(1, len(hopeful), 2 * _SAMPLE).astype(int) - 1
                fastest = hopeful[np.argsort(bounds[1].cycles[hopeful], kind="stable")]
                self._search(model.take(np.unique(fastest[spread])), False)
            model = model.take(self._promising(bounds))
        self._search(model, True)
        table = np.concatenate(self._found, axis=1)
        self._table = table[
            :, undominated(table[_ROOM], Cost(*table[:3]), measures, slack, assured)
        ]
        self.space, self.cost = self._table[_ROOM].astype(np.int64), Cost(*self._table[:3])

    def _bounds(self, model: Flows) -> tuple[Array, Cost]:
        """For each tile size, the room and the cost that no staging gets below."""
        problem, every, hardware = self._problem, frozenset(self._steps), model.hardware
        elements, work = prod(dict(problem.dims).values()), model.work
        room = np.zeros((len(self._memories), model.count))
        tile = prod(model.sizes.get(dim, extent) for dim, extent in problem.dims)
        room[problem.accumulator_memory] += tile * problem.accumulator_width
        room[problem.result_memory] += tile * problem.result_width
        for x in problem.inputs + problem.extras:
            room[x.memory] += model.room(x, every)
        moved = elements * problem.store_width
        moved += sum(
            x.width * prod(map(model.least_loads, x.axes)) for x in problem.inputs + problem.extras
        )
        cycles = model.compute
        if not work.factors:  # each tile is an instruction or more
            lanes = hardware.vector_lanes * hardware.cores
            cycles = model.leaves * hardware.issue_cycles + elements // lanes
        energy = model.compute_energy + hardware.least_energy(moved) + hardware.leak * cycles
        if hardware.inline_epilogue:
            energy -= (
                elements * work.sum_width * hardware.memory(problem.accumulator_memory).write_energy
            )
        else:
            finished = elements * (work.sum_width + work.result.width) * work.has_epilogue
            energy += finished * hardware.cheapest_byte
        return room, Cost(np.full(model.count, moved), np.floor(cycles), np.floor(energy))

    def _promising(self, bounds: tuple[Array, Cost]) -> Array:
        room, cost = bounds
        kept = (room <= self._sizes).all(0)
        if self._middle.weights.traffic and kept.any():
            kept &= cost.cycles <= _TOO_SLOW * cost.cycles[kept].min()
        return np.flatnonzero(kept & ~self._is_beaten(room[0], cost))

    def _is_beaten(self, space: Array, cost: Cost) -> Any:
        """Whether a known tiling is as small and as good, or better by more than the slack."""
        if not self._front.size:
            return np.zeros(space.shape, bool)
        at = np.searchsorted(self._front[_ROOM], np.maximum(space, self._assured), "right") - 1
        matched, hopeless = at >= 0, True
        for end, ranks, margin in zip(self._ends, self._ranks, self._margins, strict=True):
            rank = end.rank(cost)
            matched &= ranks[at] <= rank
            hopeless &= ranks[-1] + margin < rank
        return matched | hopeless

    def _search(self, model: Flows, to_the_end: bool) -> None:
        """The pairs of least bounds go first, and then those that still have a chance."""
        if not model.count:
            return
        overlap, numbers = Overlap(model, self._stagings), np.arange(len(self._stagings))
        for some in np.array_split(
            numbers, min(len(numbers) * model.count // _PAIRS + 1, len(numbers))
        ):
            room, least = overlap.least(some)
            pairs = np.flatnonzero((room <= self._sizes[:, None]).all(0))
            space, cost, count = (
                room[0].ravel()[pairs],
                Cost(*(x.ravel()[pairs] for x in least)),
                _LIKELY,
            )
            while len(kept := np.flatnonzero(~self._is_beaten(space, cost))):
                pairs, space, cost = pairs[kept], space[kept], cost.take(kept)
                now = np.ones(len(pairs), bool)
                if len(pairs) > 2 * count:
                    now[np.argpartition(self._middle.rank(cost), count)[count:]] = False
                    now[:: len(pairs) // count] = True
                staging, point = np.divmod(pairs[now], model.count)
                self._add(model, overlap.tilings(some[staging], point))
                pairs, space, cost, count = pairs[~now], space[~now], cost.take(~now), 4 * count
                if not to_the_end:
                    break

    def _add(self, model: Flows, found: Tilings) -> None:
        spaces, sizes = found.rooms.sum(0), (size[found.point] for size in model.sizes.values())
        double = (1 << np.arange(len(found.double))) @ found.double
        new = np.array([*found.cost, found.staging, double, *spaces, *sizes], np.float64)
        new = new[:, ~self._is_beaten(spaces[0], found.cost)]
        table = np.concatenate([self._front, new], axis=1)
        self._front = table[:, front(table[_ROOM], self._middle.rank(Cost(*table[:3])))]
        self._ranks = [end.rank(Cost(*self._front[:3])) for end in self._ends]
        self._found += [self._front, new[:, ~self._is_beaten(new[_ROOM], Cost(*new[:3]))]]

    def best(self, measure: Measure) -> Tiling | None:
        if not self.space.size:
            return None
        problem, count = self._problem, len(self._memories)
        row = [int(x) for x in self._table[:, np.argmin(measure.rank(self.cost))]]
        staging = self._stagings[row[_STAGING]]
        sizes = dict(zip(self._steps, row[_ROOM + count :], strict=True))
        double = [row[_DOUBLE] >> i & 1 for i in range(problem.output + 1)]
        spaces = row[_ROOM : _ROOM + count]
        tiling = search_space.as_tiling(problem, staging, sizes, double, spaces, Cost(*row[:3]))
        validate(problem, tiling, self._memories)
        return tiling
