"""Fused chains as pipelines: each member has cores of its own, and works on another band.

A member holds all that its bands do not index, and takes a whole band as one tile. So it can make
the sums of its next band while its consumer still reads the last, and no load waits behind another
member's. Nothing shares room.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.npu.hardware import Hardware
from accc.scheduling.objective import Cost
from accc.scheduling.shoehorn import space as search_space
from accc.scheduling.shoehorn.flows import CYCLES, Flows
from accc.scheduling.shoehorn.fusion import Member
from accc.scheduling.shoehorn.overlap import Overlap, Staging
from accc.scheduling.shoehorn.problem import Memory, Problem, Tiling
from accc.scheduling.shoehorn.timed_fusion import Chains, Lockstep

# A pipeline is not tried if its slowest stage would take so many times the mean of all cores.
_IMBALANCE = 2
# Roughly the seconds of listing a member's tilings on some number of cores.
_EFFORT_PER_STAGE = 4e-3


def as_stage(problem: Problem) -> Problem:
    """With an accumulator of its own, where sums would gather in a band that is being read."""
    if not (work := problem.work) or not work.factors or problem.accumulator_width:
        return problem
    return replace(problem, accumulator_width=work.sum_width, work=replace(work, has_epilogue=True))


class _Stage(NamedTuple):
    """A member's tiling, and its cycles: to load what is `held`, and then to be `busy` with all its
    bands; for `reading` its producer's; of its `vector` epilogues; and of all its use of `dram`."""

    tiling: Tiling
    held: float
    busy: float
    reading: float
    vector: float
    dram: float


class Pipeliner:
    """Finds the pipelines of chains in some memories. It remembers what chains have in common."""

    def __init__(self, memories: Sequence[Memory], hardware: Hardware) -> None:
        self._memories, self._hardware, self.effort = memories, hardware, 0.0
        self._stages, self._pipelines = cache(self._list_stages), cache(self._list_pipelines)

    def _list_stages(
        self, problem: Problem, dim: str, cores: int
    ) -> dict[tuple[int, bool], _Stage]:
        """By step: the smallest tiling, and with `True` the fastest."""
        steps = search_space.doublings(problem.unit(dim), problem.extents[dim])[:-1]
        if dim not in search_space.tileable(problem):
            return {}
        problem, band, points = as_stage(problem), frozenset([dim]), np.arange(len(steps))
        hardware = self._hardware.some_cores(cores)
        self.effort += _EFFORT_PER_STAGE
        flows = Flows(problem, self._memories, hardware, {dim: steps}, {dim: points})
        loops = [band & x.dims for x in problem.inputs]
        staging = Staging((*loops, band), tuple(dim if x else None for x in loops), True)
        found = Overlap(flows, [staging], dim).tilings(0 * points, points)
        output = flows.output(band, True)
        held, moving = output.hoisted[CYCLES], output.table[CYCLES]
        for operand, own, slide in zip(problem.inputs, loops, staging.slides, strict=True):
            cycles = flows.flow(operand, own, slide).table[CYCLES]
            held, moving = (held, moving + cycles) if own else (held + cycles, moving)
        spaces, stages = found.rooms.sum(0), {}
        for fast, keys in enumerate(
            ((found.cost.cycles, spaces[0]), (spaces[0], found.cost.cycles))
        ):
            for i in np.lexsort(keys)[::-1]:  # the best for a step comes last
                at, cost = found.point[i], found.cost.take(i)
                sizes, double, rooms = (
                    {dim: steps[at]},
                    found.double[:, i].tolist(),
                    spaces[:, i].astype(int),
                )
                tiling = search_space.as_tiling(
                    problem, staging, sizes, double, rooms.tolist(), cost, dim
                )
                vector, is_product = output.vector[at], flows.work.is_product
                # With two accumulators, an epilogue runs beside the next products.
                busy = cost.cycles - held[at] - vector * (is_product and double[-1])
                reading = flows.compute[at] + vector * (not is_product)
                figures = held[at], max(busy, vector), reading, vector, held[at] + moving[at]
                stages[steps[at], bool(fast)] = _Stage(tiling, *figures)
        return stages

    def _shares(self, members: Sequence[Member]) -> list[int] | None:
        """Each member's number of cores: one, and each further one goes to the slowest."""
        alone = (self._stages(x.problem, x.dim, 1).values() for x in members)
        work = np.array([min((x.busy for x in own), default=np.inf) for own in alone])
        if not np.isfinite(work).all():
            return None
        shares, cores = np.ones(len(members), int), self._hardware.cores
        for _ in range(cores - len(members)):
            shares[np.argmax(work / shares)] += 1
        balanced = (work / shares).max() <= _IMBALANCE * work.sum() / cores
        return shares.tolist() if balanced else None

    def _paced(self, members: Sequence[Member], shares: Sequence[int]) -> Iterator[list[_Stage]]:
        """Stages whose steps let each make one band for each that its consumer takes."""
        own = [self._stages(x.problem, x.dim, n) for x, n in zip(members, shares, strict=True)]
        strides = [x.link.stride for x in members[:0:-1] if x.link]
        for last, fast in product(sorted({step for step, _ in own[-1]}), (False, True)):
            steps = [*accumulate(strides, int.__mul__, initial=last)][::-1]
            stages = [x.get((step, fast)) for x, step in zip(own, steps, strict=True)]
            if all(stages):
                yield [stage for stage in stages if stage]

    def _figures(self, members: Sequence[Member], stages: Sequence[_Stage]) -> tuple[Array, Cost]:
        """The room in each memory, and the cost.

        A band has one copy, so its consumer, its shift and its producer's epilogue take turns. The
        other stages run for their first bands before the slowest, or for their last after it.
        """
        hardware, tilings = self._hardware, [x.tiling for x in stages]
        steps = [x.steps[member.dim] for x, member in zip(tilings, members, strict=True)]
        rooms, times = np.sum([x.spaces for x in tilings], 0), np.array([x.busy for x in stages])
        energy = sum((x.energy or 0) - hardware.leak * (x.cycles or 0) for x in tilings)
        rows = np.array(steps, float)  # that a stage makes before the next can start
        for i, member in enumerate(members[1:]):
            assert member.link is not None
            height, shifts, shifted = member.link.height(*steps[i : i + 2])
            moved = shifted * member.row_bytes
            rooms[0] += round_up(height * member.row_bytes, self._memories[0].bank)
            in_turn = stages[i + 1].reading + hardware.moves(shifts, moved) + stages[i].vector
            times[i + 1] = max(times[i + 1], in_turn)
            energy += hardware.energy(0, 2 * moved, 0)
            rows[i] = round_up(
                max(steps[i] - member.link.stride + member.link.last + 1, 1), steps[i]
            )
        bands = [ceil_div(x.problem.extents[x.dim], n) for x, n in zip(members, steps, strict=True)]
        each, slowest = times / bands, times.argmax()
        filling = each @ (rows / steps) - each[slowest]
        by_cores = sum(x.held for x in stages) + times[slowest] + filling
        cycles = max(by_cores, sum(x.dram for x in stages) + each.sum())
        traffic = sum(x.traffic for x in tilings)
        return rooms, Cost(traffic, np.ceil(cycles), round(energy + hardware.leak * cycles))

    def _list_pipelines(self, members: tuple[Member, ...]) -> list[tuple[int, Cost, list[Tiling]]]:
        """Each with its room in the first memory."""
        if len(members) > self._hardware.cores or not (shares := self._shares(members)):
            return []
        cores = [tuple(range(*ends)) for ends in pairwise(accumulate(shares, initial=0))]
        found, sizes = [], [memory.size for memory in self._memories]
        for stages in self._paced(members, shares):
            rooms, cost = self._figures(members, stages)
            if (rooms <= sizes).all():
                tilings = [
                    replace(x.tiling, cores=own) for x, own in zip(stages, cores, strict=True)
                ]
                found.append((int(rooms[0]), cost, tilings))
        return found

    def front(self, fused: tuple[Member, ...] | Lockstep, capacity: int, assured: int) -> Chains:
        """All that fit, since they are few."""
        found = [] if isinstance(fused, Lockstep) else self._pipelines(fused)
        rows = [(space, *cost, i) for i, (space, cost, _) in enumerate(found) if space <= capacity]
        space, *cost, keys = np.array(sorted(rows), np.int64).reshape(-1, 5).T
        return Chains(space, Cost(*cost), keys)

    def tilings(
        self, fused: tuple[Member, ...] | Lockstep, chains: Chains, which: int
    ) -> list[Tiling]:
        return self._pipelines(fused)[int(chains.keys[which])][2]
