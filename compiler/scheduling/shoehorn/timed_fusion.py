"""Tilings of a fused chain, for time and energy.

Each member loops over its bands. An input that the band indexes has a buffer there, which keeps its
halo. A member either holds all that the band does not index, or streams it again for each band.
What is streamed, the accumulators, and single buffers without a halo take turns in a workspace that
the members share.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import round_up
from accc.runtime.npu.hardware import Hardware
from accc.scheduling import arena
from accc.scheduling.objective import Cost, Measure, undominated
from accc.scheduling.shoehorn import space as search_space
from accc.scheduling.shoehorn.flows import Flows
from accc.scheduling.shoehorn.fusion import Member
from accc.scheduling.shoehorn.overlap import Overlap, Staging, Tilings
from accc.scheduling.shoehorn.problem import Memory, Operand, Problem, Tiling

# A workspace is a power of two, from 2 ** 6 bytes on.
_SMALLEST = 6
# The rows of a table, after the three of a cost. What is kept in each memory follows them.
_KEPT = 3
# Roughly the seconds of a search for a member's tilings, and of each staging and tile size in it;
# of a member's part in a chain, and of each sum that it adds to.
_EFFORT_PER_SEARCH, _EFFORT_PER_PAIR = 2e-3, 2e-6
_EFFORT_PER_MEMBER, _EFFORT_PER_SUM = 1.5e-4, 2e-7


class _Tilings:
    """A member's best tilings. `table` has, for [holds, prefetches, step, workspace], the cost, the
    room that is kept in each memory, and that in each workspace. It is infinite if none fits."""

    def __init__(
        self,
        problem: Problem,
        dim: str,
        memories: Sequence[Memory],
        hardware: Hardware,
        measure: Measure,
        workspaces: int,
    ) -> None:
        self._problem, self._dim = problem, dim
        along = search_space.array_multiples(problem, hardware)
        self._steps = {
            d: search_space.doublings(max(problem.unit(d), along.get(d, 1)), problem.extents[d])
            for d in dict.fromkeys([dim, *search_space.tileable(problem)])
        }
        if dim not in search_space.tileable(problem):
            self._steps[dim] = (problem.extents[dim],)
        self.steps = np.array(self._steps[dim])
        points = search_space.all_points(self._steps)
        self._model = model = Flows(problem, memories, hardware, self._steps, points)
        shape = 2, 2, len(self.steps), workspaces
        self.table = np.full((_KEPT + 2 * len(memories), *shape), np.inf)
        self._choices = np.zeros((3, *shape), np.int64)  # a staging, its double buffers, a point
        self._stagings = self._list_stagings()
        count = len(self._stagings)
        self.pairs = count * model.count
        pairs = np.indices((count, model.count)).reshape(2, -1)
        self._keep_best(Overlap(model, self._stagings, dim).tilings(*pairs), measure)

    def _keep_best(self, found: Tilings, measure: Measure) -> None:
        inputs, shape = range(self._problem.output), self.table.shape[1:]
        slides = np.array([[x.slides[i] is not None for x in self._stagings] for i in inputs], bool)
        slides = slides.reshape(len(inputs), len(self._stagings))[:, found.staging]
        holds = np.array([x.hoisted for x in self._stagings])[found.staging]
        lasts = np.array([*(slides | holds), holds & False, holds])[:, None]
        kept, shared = (found.rooms * lasts).sum(0), (found.rooms * ~lasts).sum(0)
        level = np.maximum(np.ceil(np.log2(np.maximum(shared[0], 1))) - _SMALLEST, 0).astype(int)
        prefetches = (found.double[:-1] & slides).any(0)
        step = self._model.points[self._dim][found.point]
        keys = np.ravel_multi_index((holds, prefetches, step, level), shape)
        # The inputs that the band indexes are all double, or none is.
        banded = np.array([self._dim in x.dims for x in self._problem.inputs], bool)[:, None]
        lasting = np.array([self._lasts(x) for x in self._problem.inputs], bool)[:, None]
        as_asked = (found.double[:-1] == prefetches) & (slides == (lasting | prefetches))
        order = np.flatnonzero(as_asked.all(0, where=banded))
        order = order[np.lexsort((measure.rank(found.cost)[order], keys[order]))]
        best = order[np.unique(keys[order], return_index=True)[1]]
        double = (1 << np.arange(len(found.double))) @ found.double
        for table, rows in (
            (self.table, [*found.cost, *kept, *shared]),
            (self._choices, [found.staging, double, found.point]),
        ):
            table.reshape(len(rows), -1)[:, keys[best]] = [row[best] for row in rows]
        ranks = measure.rank(Cost(*self.table[:3]))
        for level in range(1, shape[-1]):  # a smaller tiling serves a larger workspace too
            same = ranks[..., level - 1] <= ranks[..., level]
            for array in (ranks, self.table, self._choices):
                array[..., level] = np.where(same, array[..., level - 1], array[..., level])
        self.slides = any(self._dim in x.dims for x in self._problem.inputs)
        single = np.isinf(self.table[0, :, 1]) & (
            not self.slides or self.steps[:, None] >= self.steps[-1]
        )
        for array in (self.table, self._choices):  # where there is nothing to prefetch
            array[:, :, 1] = np.where(single, array[:, :, 0], array[:, :, 1])

    def _lasts(self, operand: Operand) -> bool:
        """Whether a single buffer of an input is needed after the member's turn: for its halo, or
        because the member only loads it for others."""
        has_halo = any(len(x.terms) > 1 and self._dim in dict(x.terms) for x in operand.axes)
        return has_halo or not self._model.work.factors

    def _list_stagings(self) -> list[Staging]:
        problem, band, found = (
            replace(self._problem, spills=False, slides=False),
            frozenset([self._dim]),
            [],
        )
        stages = range(problem.output + 1)
        sliding = [i for i, x in enumerate(problem.inputs) if self._dim in x.dims]
        others = [i for i in stages[:-1] if i not in sliding]
        self.may_hold = bool(others) or any(map(problem.broadcasts, problem.extras))
        lasting = [i for i in sliding if self._lasts(problem.inputs[i])]
        kept = sliding, lasting
        slides = [tuple(self._dim if i in own else None for i in stages[:-1]) for own in kept]
        for holds in (False, True)[: 1 + self.may_hold]:
            inner = [*others * (not holds), problem.output]
            used = frozenset(dict(problem.dims)).union(
                *(problem.inputs[i].dims for i in inner[:-1])
            )
            dims = [dim for dim in self._steps if dim in used - band]
            for nesting in search_space.nestings(problem, dims, inner):
                outside = dict.fromkeys(sliding, band) | {
                    i: x | band for i, (x, _) in nesting.items()
                }
                loops = tuple(outside.get(i, frozenset()) for i in stages)
                found += [Staging(loops, own, holds) for own in slides]
        return list(dict.fromkeys(found))

    def tiling(self, key: tuple[int, ...]) -> Tiling:
        number, choice, point = self._choices.T[key[::-1]].tolist()
        staging, row = self._stagings[number], self.table.T[key[::-1]]
        looped = frozenset().union(*staging.loops)
        sizes = {dim: int(n[point]) for dim, n in self._model.sizes.items() if dim in looped}
        double = [choice >> i & 1 for i in range(self._problem.output + 1)]
        spaces = [int(x) for x in row[_KEPT:].reshape(2, -1).sum(0)]
        return search_space.as_tiling(
            self._problem, staging, sizes, double, spaces, Cost(*row[:3]), self._dim
        )


@dataclass(frozen=True)
class Lockstep:
    """Operators, each with the dimension of its bands, that all take the same step. They do so
    `repeats` times over. `tiles` has a row of each tensor between them, with the turns in which it
    is in use."""

    members: tuple[tuple[Problem, str], ...]
    tiles: tuple[arena.Block, ...]
    repeats: int


@dataclass(frozen=True)
class Chains:
    """Tilings of a chain, by rising `space` in the first memory. `keys` has each member's."""

    space: Array
    cost: Cost
    keys: Array


class TimedFuser:
    """Finds the tilings of chains in some memories. It remembers what chains have in common.

    Within a workspace, a member takes its best tiling by the middle one of the `measures`.
    """

    def __init__(
        self,
        memories: Sequence[Memory],
        hardware: Hardware,
        measures: Sequence[Measure],
        slack: Cost,
    ) -> None:
        self._memories, self._hardware, self._measures, self._slack = (
            memories,
            hardware,
            measures,
            slack,
        )
        self._workspaces = max((memories[0].size - 1).bit_length() - _SMALLEST, 0) + 1
        self._tilings, self.effort = cache(self._search), 0.0
        self._height = cache(lambda link, producer, consumer: link.height(producer, consumer))
        self._room, self.front = cache(self._room_of_tiles), cache(self._front)

    def _search(self, problem: Problem, dim: str) -> _Tilings:
        middle = self._measures[len(self._measures) // 2]
        found = _Tilings(problem, dim, self._memories, self._hardware, middle, self._workspaces)
        self.effort += _EFFORT_PER_SEARCH + _EFFORT_PER_PAIR * found.pairs
        return found

    def _room_of_tiles(self, tiles: Sequence[arena.Block], rows: int) -> int:
        blocks = [replace(x, size=x.size * rows) for x in tiles]
        return arena.place(blocks, self._memories[0].bank)[1]

    def _paces(self, members: Sequence[Member], own: Sequence[_Tilings]) -> Array:
        """A column for each step of the last member: the positions of the steps that keep up with
        it. And one of everybody's least steps."""
        paces = [np.arange(len(own[-1].steps))]
        for consumer, theirs, producer in zip(members[:0:-1], own[:0:-1], own[-2::-1], strict=True):
            assert consumer.link is not None
            at = np.searchsorted(producer.steps, theirs.steps[paces[0]] * consumer.link.stride)
            paces.insert(0, np.minimum(at, len(producer.steps) - 1))
        return np.unique(
            np.column_stack([*np.array(paces).T, np.zeros(len(own), np.int64)]), axis=1
        )

    def _bands(self, members: Sequence[Member], own: Sequence[_Tilings], paces: Array) -> Array:
        """For each column of paces, the cycles and energy of the bands' shifts, and their room."""
        hardware, figures = self._hardware, np.zeros((3, paces.shape[1]))
        steps = [x.steps[at].tolist() for x, at in zip(own, paces, strict=True)]
        for member, made, taken in zip(members[1:], steps, steps[1:], strict=False):
            for column, pair in enumerate(zip(made, taken, strict=True)):
                rows, shifts, shifted = self._height(member.link, *pair)
                moved = shifted * member.row_bytes
                room = round_up(rows * member.row_bytes, self._memories[0].bank)
                cycles, energy = hardware.moves(shifts, moved), hardware.energy(0, 2 * moved, 0)
                figures[:, column] += round(cycles), round(energy + hardware.leak * cycles), room
        return figures

    def _own(self, fused: tuple[Member, ...] | Lockstep) -> list[_Tilings]:
        if isinstance(fused, Lockstep):
            return [self._tilings(*member) for member in fused.members]
        return [self._tilings(member.problem, member.dim) for member in fused]

    def _front(self, fused: tuple[Member, ...] | Lockstep, capacity: int, assured: int) -> Chains:
        own, count, repeats = self._own(fused), len(self._memories), 1
        if isinstance(fused, Lockstep):
            steps, repeats = reduce(np.intersect1d, (x.steps for x in own)), fused.repeats
            paces = np.array([np.searchsorted(x.steps, steps) for x in own])
            bands = np.outer([0, 0, 1], [self._room(fused.tiles, n) for n in steps.tolist()])
        else:
            paces = self._paces(fused, own)
            bands = self._bands(fused, own, paces)
        sizes = np.array([capacity, *(memory.size for memory in self._memories[1:])])[:, None]
        shape = 1 + any(x.slides for x in own), paces.shape[1], self._workspaces
        # Rows of `keys`: prefetching, the column of paces, the workspace; who holds, as bits.
        keys = np.concatenate(
            [np.indices(shape).reshape(3, -1), np.zeros((1, np.prod(shape)), int)]
        )
        sums = np.zeros((_KEPT + 2 * count, keys.shape[1]))
        sums[1 : _KEPT + 1] = bands[:, keys[1]]
        for i, tilings in enumerate(own):
            if tilings.may_hold:
                sums, keys = np.tile(sums, 2), np.tile(keys, 2)
                keys[3, keys.shape[1] // 2 :] |= 1 << i
            added = tilings.table[:, keys[3] >> i & 1, keys[0], paces[i, keys[1]], keys[2]]
            sums[:-count] += added[:-count]
            sums[-count:] = np.maximum(sums[-count:], added[-count:])
            fits = (sums[_KEPT:-count] + sums[-count:] <= sizes).all(0)
            sums, keys = sums[:, fits], keys[:, fits]
            self.effort += _EFFORT_PER_MEMBER + _EFFORT_PER_SUM * added.shape[1]
        # A workspace that is not half full repeats a smaller one.
        fresh = (keys[2] == 0) | (sums[-count] > 2.0 ** (keys[2] + _SMALLEST - 1))
        sums, keys = sums[:, fresh], keys[:, fresh]
        sums[:_KEPT] *= repeats
        space = (sums[_KEPT] + sums[-count]).astype(np.int64)
        best = undominated(space, Cost(*sums[:3]), self._measures, self._slack, assured)
        prefetches, column, workspace, holders = keys[:, best]
        each = [(holders >> i & 1, prefetches, at[column], workspace) for i, at in enumerate(paces)]
        return Chains(space[best], Cost(*sums[:3, best]), np.array(each))

    def tilings(
        self, fused: tuple[Member, ...] | Lockstep, chains: Chains, which: int
    ) -> list[Tiling]:
        keys = chains.keys[:, :, which].tolist()
        return [own.tiling(tuple(key)) for own, key in zip(self._own(fused), keys, strict=True)]
