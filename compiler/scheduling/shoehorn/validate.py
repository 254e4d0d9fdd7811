"""Recounts a tiling visit by visit. It shares no code with the cost model."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from accc.scheduling.errors import InvalidSolution
from accc.scheduling.shoehorn.problem import Operand, Problem, Tiling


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
    return operand.width * prod(map(min, spans, limits))


def measure(problem: Problem, tiling: Tiling) -> tuple[int, int]:
    """The space and the traffic of a tiling."""
    extents, dims = problem.extents, dict(problem.dims)
    loops: list[tuple[str, int]] = []
    held = reducing = finishing = traffic = 0
    in_output = False
    for node in tiling.nodes:
        if isinstance(node, str):
            loops.append((node, tiling.steps[node]))
            continue
        sizes = extents | dict(loops)
        if node.operand != problem.output:
            operand = problem.inputs[node.operand]
            traffic += _count(operand, extents, loops, node.sliding)
            if in_output:
                reducing += _room(operand, sizes)
            else:
                held += _room(operand, sizes)
            continue
        in_output = True
        sliced = sizes | dict([tiling.drain] if tiling.drain else [])
        visits = prod(len(range(0, extents[d], step)) for d, step in loops if d not in dims)
        stored = problem.store_width + 2 * (visits - 1) * problem.accumulator_width
        traffic += prod(dims.values()) * stored
        held += prod(sizes[dim] for dim in dims) * problem.accumulator_width
        finishing += prod(sliced[dim] for dim in dims) * problem.result_width
        for extra in problem.extras:
            if tiling.hoisted and problem.broadcasts(extra):
                held += _room(extra, extents)
                traffic += _count(extra, extents, [])
            else:
                finishing += _room(extra, sliced if problem.drains(extra) else sizes)
                traffic += _count(extra, extents, [loop for loop in loops if loop[0] in dims])
    return held + max(reducing, finishing), traffic


def validate(problem: Problem, tiling: Tiling, capacity: int) -> None:
    staged = sorted(node.operand for node in tiling.nodes if not isinstance(node, str))
    if staged != list(range(problem.output + 1)):
        raise InvalidSolution(f"each operand needs one stage, but these have one: {staged}")
    space, traffic = measure(problem, tiling)
    if space > capacity:
        raise InvalidSolution(f"the buffers take {space} bytes of {capacity}")
    if (space, traffic) != (tiling.space, tiling.traffic):
        raise InvalidSolution(
            f"the tiling claims {tiling.space} bytes of space and {tiling.traffic} of traffic, "
            f"but takes {space} and {traffic}"
        )
