"""Recounts a tiling visit by visit. It shares no code with the cost model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from accc.scheduling.errors import check
from accc.scheduling.shoehorn.problem import Memory, Operand, Problem, Tiling


def _count(
    operand: Operand,
    extents: Mapping[str, int],
    loops: Sequence[tuple[str, int]],
    sliding: bool = False,
) -> int:
    """The bytes loaded over all visits of a stage that is inside `loops`."""
    starts = np.meshgrid(*(np.arange(0, extents[d], step) for d, step in loops), indexing="ij")
    ranges = {dim: (np.asarray(0), np.asarray(extent - 1)) for dim, extent in extents.items()}
    for (dim, step), start in zip(loops, starts, strict=True):
        ranges[dim] = start, np.minimum(start + step, extents[dim]) - 1
    loaded = np.full(starts[0].shape if loops else (), operand.width)
    for axis in operand.axes:
        first = np.maximum(sum(c * ranges[d][c < 0] for d, c in axis.terms), axis.low)
        last = np.minimum(sum(c * ranges[d][c > 0] for d, c in axis.terms), axis.high)
        if sliding and loops[-1][0] in dict(axis.terms):
            first[..., 1:] = np.maximum(first[..., 1:], last[..., :-1] + 1)
        loaded *= np.maximum(last - first + 1, 0)
    return int(loaded.sum())


def _room(operand: Operand, sizes: Mapping[str, int]) -> int:
    spans = [1 + sum(abs(c) * (sizes[d] - 1) for d, c in axis.terms) for axis in operand.axes]
    limits = [max(axis.high - axis.low + 1, 0) for axis in operand.axes]
    return operand.width * prod(spans if operand.stores_padding else map(min, spans, limits))


def measure(
    problem: Problem, tiling: Tiling, memories: Sequence[Memory]
) -> tuple[tuple[int, ...], int]:
    """The space in each memory, and the traffic, of a tiling."""
    extents, dims = problem.extents, dict(problem.dims)
    loops: list[tuple[str, int]] = []
    taken: Counter[tuple[int, str]] = Counter()
    traffic, phase, double = 0, "held", False

    def take(memory: int, size: int, phase: str, looped: bool = True) -> None:
        size += -size % memories[memory].bank
        if tiling.cycles is not None:
            phase, size = "held", size * (2 if looped and double else 1)
        elif problem.double_buffered:
            phase, size = "held", size * (2 if looped and loops else 1)
        taken[memory, phase] += size

    for node in tiling.nodes:
        if isinstance(node, str):
            loops.append((node, tiling.steps[node]))
            continue
        sizes, double = extents | dict(loops), node.double
        if node.operand != problem.output:
            operand = problem.inputs[node.operand]
            traffic += _count(operand, extents, loops, node.sliding)
            take(operand.memory, _room(operand, sizes), phase)
            continue
        phase = "reducing"
        sliced = sizes | dict([tiling.drain] if tiling.drain else [])
        visits = prod(len(range(0, extents[d], step)) for d, step in loops if d not in dims)
        check(problem.spills or visits == 1 or not problem.accumulator_width, "partial sums spill")
        stored = problem.store_width + 2 * (visits - 1) * problem.accumulator_width
        traffic += prod(dims.values()) * stored
        sums, results = prod(sizes[dim] for dim in dims), prod(sliced[dim] for dim in dims)
        take(problem.accumulator_memory, sums * problem.accumulator_width, "held")
        take(problem.result_memory, results * problem.result_width, "finishing")
        for extra in problem.extras:
            if tiling.hoisted and problem.broadcasts(extra):
                take(extra.memory, _room(extra, extents), "held", False)
                traffic += _count(extra, extents, [])
            else:
                room = _room(extra, sliced if problem.drains(extra) else sizes)
                take(extra.memory, room, "finishing")
                traffic += _count(extra, extents, [loop for loop in loops if loop[0] in dims])
    spaces = (
        taken[i, "held"] + max(taken[i, "reducing"], taken[i, "finishing"])
        for i in range(len(memories))
    )
    return tuple(spaces), traffic


def validate(problem: Problem, tiling: Tiling, memories: Sequence[Memory]) -> None:
    stages = [node for node in tiling.nodes if not isinstance(node, str)]
    staged = sorted(stage.operand for stage in stages)
    check(
        staged == list(range(problem.output + 1)),
        f"each operand needs one stage, but these have one: {staged}",
    )
    check(problem.slides or not any(stage.sliding for stage in stages), "a window keeps its halo")
    for dim, step in [*tiling.steps.items(), *([tiling.drain] if tiling.drain else [])]:
        unit = dict(problem.multiples).get(dim, 1)
        check(step % unit == 0, f"the tile of {dim} is {step}, which is no multiple of {unit}")
    spaces, traffic = measure(problem, tiling, memories)
    for space, memory in zip(spaces, memories, strict=True):
        check(space <= memory.size, f"the buffers take {space} bytes of {memory.size}")
    check(
        (spaces, traffic) == (tiling.spaces, tiling.traffic),
        f"the tiling claims {tiling.spaces} bytes of space and {tiling.traffic} of traffic, "
        f"but takes {spaces} and {traffic}",
    )
