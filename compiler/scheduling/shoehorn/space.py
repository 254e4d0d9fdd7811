"""The tile sizes and loop structures that are searched for time and energy."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import permutations, product
from math import prod

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.npu.hardware import OPERANDS, OUTPUTS, WEIGHTS, Hardware
from accc.scheduling.objective import Cost
from accc.scheduling.shoehorn.cost import untiled_dims
from accc.scheduling.shoehorn.flows import Loops
from accc.scheduling.shoehorn.leaves import Leaf
from accc.scheduling.shoehorn.overlap import Staging
from accc.scheduling.shoehorn.problem import Problem, Stage, Tiling

# An operator with more combinations of tile sizes than this gets fewer sizes for each dimension.
_MOST_POINTS = 30_000


def array_multiples(problem: Problem, hardware: Hardware) -> dict[str, int]:
    assert problem.work is not None
    return Leaf.of(problem).multiples(problem.work.mapping, hardware)


def tileable(problem: Problem) -> list[str]:
    assert problem.work is not None
    fixed = untiled_dims(problem.extents, problem.work.factors + problem.work.operands)
    staged = frozenset(dict(problem.dims)).union(*(x.dims for x in problem.inputs))
    return [d for d, n in problem.extents.items() if d in staged - fixed and n > problem.unit(d)]


def doublings(unit: int, extent: int) -> tuple[int, ...]:
    """`unit` times each power of two, and the extent."""
    return (*(unit << i for i in range((ceil_div(extent, unit) - 1).bit_length())), extent)


def even_splits(extent: int, unit: int, bits: int) -> set[int]:
    """The least multiple of `unit` for each number of tiles that has so many significant bits."""
    units = ceil_div(extent, unit)
    counts = (n << i for n in range(1, 1 << bits) for i in range(units.bit_length()))
    return {min(ceil_div(units, count) * unit, extent) for count in (*counts, units)}


def tile_sizes(problem: Problem, hardware: Hardware) -> dict[str, tuple[int, ...]]:
    """The least size for each number of tiles that has three significant bits.

    Along the array, those are multiples of it, and powers of two come below them.
    """
    if problem.work and problem.has_pinned_loops:
        steps = problem.work.mapping.outer_steps(problem.extents)
        cut = (dim for dim in steps if dim in tileable(problem))
        return {d: (min(round_up(steps[d], problem.unit(d)), problem.extents[d]),) for d in cut}
    along, sizes = array_multiples(problem, hardware), {}
    for bits in (3, 2, 1):
        for dim in tileable(problem):
            extent, unit = problem.extents[dim], problem.unit(dim)
            wide = along.get(dim, 1) if unit == 1 else unit
            small = doublings(unit, min(wide, extent))
            sizes[dim] = tuple(sorted(even_splits(extent, wide, bits).union(small)))
        if prod(map(len, sizes.values())) <= _MOST_POINTS:
            break
    return sizes


def all_points(steps: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    grid = np.indices([len(own) for own in steps.values()])
    return {dim: at.ravel() for dim, at in zip(steps, grid, strict=True)}


def _halos(problem: Problem, stage: int) -> Loops:
    axes = problem.inputs[stage].axes if problem.slides else ()
    return frozenset(d for axis in axes if len(axis.terms) > 1 for d, c in axis.terms if c > 0)


Nesting = dict[int, tuple[Loops, str | None]]


def nestings(problem: Problem, dims: Sequence[str], stages: Sequence[int]) -> list[Nesting]:
    """The loops around each of some stages, and the one that it slides along.

    A loop stands just outside a buffer that its dimension indexes.
    """
    uses = *(x.dims for x in problem.inputs), frozenset(dict(problem.dims))
    halos = *(_halos(problem, i) for i in range(problem.output)), frozenset[str]()
    spills = problem.spills or not problem.accumulator_width
    return _nestings(tuple(dims), tuple(stages), uses, halos, spills)


@lru_cache(256)
def _nestings(
    dims: tuple[str, ...],
    stages: tuple[int, ...],
    uses: tuple[Loops, ...],
    halos: tuple[Loops, ...],
    spills: bool,
) -> list[Nesting]:
    found = []
    for order in permutations(stages):
        places = [[i for i, stage in enumerate(order) if dim in uses[stage]] for dim in dims]
        for choice in product(*places):
            around = {
                stage: frozenset(d for d, place in zip(dims, choice, strict=True) if place <= i)
                for i, stage in enumerate(order)
            }
            if not (spills or around[len(uses) - 1] <= uses[-1]):
                continue
            slides = []
            for stage, loops in around.items():
                own = loops.difference(*(x for x in around.values() if x < loops))
                slides.append([None, *sorted(own & halos[stage])])
            for slide in product(*slides):
                nesting = dict(zip(order, zip(around.values(), slide, strict=True), strict=True))
                lasts = {x for x in nesting.values() if x[1]}
                if len(lasts) == len({loops for loops, _ in lasts}):  # only one loop is the last
                    found.append(nesting)
    return found


def _pinned_stages(problem: Problem) -> dict[int, Loops]:
    """The stages that the mapping places, each with the loops around it."""
    if not (problem.work and problem.is_pinned):
        return {}
    roles, keeps = [*OPERANDS[: problem.output], OUTPUTS], problem.work.mapping.outer_keeps
    if problem.output == 1 and problem.inputs[0].dims != problem.work.factors[0].dims:
        roles[0] = WEIGHTS  # the first factor lies on chip
    return {stage: keeps[role] for stage, role in enumerate(roles) if role in keeps}


def stagings(problem: Problem, dims: Sequence[str]) -> list[Staging]:
    stages = range(problem.output + 1)
    hoistings = [True, False] if any(map(problem.broadcasts, problem.extras)) else [False]
    if problem.has_pinned_loops:  # each buffer stands just inside the last loop that indexes it
        uses = *(x.dims for x in problem.inputs), frozenset(dict(problem.dims))
        depths = (max((i + 1 for i, dim in enumerate(dims) if dim in x), default=0) for x in uses)
        ways: list[Nesting] = [{i: (frozenset(dims[:n]), None) for i, n in enumerate(depths)}]
    else:
        ways = nestings(problem, dims, stages)
    pinned = {i: (loops.intersection(dims), None) for i, loops in _pinned_stages(problem).items()}
    found = (
        Staging(tuple(x[i][0] for i in stages), tuple(x[i][1] for i in stages[:-1]), hoisted)
        for x in (way | pinned for way in ways)
        for hoisted in hoistings
    )
    return list(dict.fromkeys(found))


def as_tiling(
    problem: Problem,
    staging: Staging,
    sizes: Mapping[str, int],
    double: Sequence[int],
    spaces: Sequence[int],
    cost: Cost,
    band: str | None = None,
) -> Tiling:
    """Weights load first, since they wait for no earlier layer."""
    steps = {dim: n for dim, n in sizes.items() if n < problem.extents[dim] or dim == band}
    packed = [x.packed for x in problem.inputs] + [False]
    nodes: list[str | Stage] = []
    for i in sorted(range(len(packed)), key=lambda i: (len(staging.loops[i]), not packed[i])):
        alike = [
            x
            for x, loops in zip(staging.slides, staging.loops, strict=False)
            if loops == staging.loops[i]
        ]
        new = [
            dim
            for dim in problem.extents
            if dim in staging.loops[i] & steps.keys() and dim not in nodes
        ]
        nodes += sorted(new, key=lambda dim: (dim != band, dim in alike))
        nodes.append(Stage(i, (*staging.slides, None)[i] in steps, bool(double[i])))
    nodes += [dim for dim in steps if dim not in nodes]
    return Tiling(tuple(nodes), steps, staging.hoisted, None, tuple(spaces), *cost.as_integers())
