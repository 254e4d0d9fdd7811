"""Shortens the menus, which can hold hundreds of options, to those that can matter.

What an operator has for buffers is the capacity less the tensors on chip, and few sums of those are
possible. One menu keeps the best option at each such level. Its optimistic twin lets each kept
option stand for all that were dropped below it, so a bound found with it holds for the full menu.
"""

from bisect import bisect_right
from dataclasses import replace
from itertools import groupby

from accc.scheduling.cosma.problem import Option, Problem

_LEVELS = 8


def _bystanders(problem: Problem) -> list[list[int]]:
    """For each operator, the sizes of the tensors that could stay on chip while it runs."""
    before, after = problem.relatives
    everyone = (1 << len(problem.operators)) - 1
    users: dict[int, list[int]] = {}
    for i, op in enumerate(problem.operators):
        for tensor in frozenset().union(*(option.resident for option in op.options)):
            users.setdefault(tensor, []).append(i)
    sizes: list[list[int]] = [[] for _ in problem.operators]
    for tensor, uses in users.items():
        earlier = later = everyone
        for i in uses:
            earlier &= before[i] | 1 << i
            later &= after[i] | 1 << i
        between = everyone & ~earlier & ~later
        while between:
            sizes[between.bit_length() - 1].append(problem.sizes[tensor])
            between ^= 1 << between.bit_length() - 1
    return sizes


def _spread(values: list[int], count: int) -> list[int]:
    if len(values) <= count:
        return values
    return [values[i * (len(values) - 1) // (count - 1)] for i in range(count)]


def shorten(problem: Problem) -> tuple[Problem, Problem]:
    """The problem with short menus, and with their optimistic twins, option for option."""
    real, optimistic = [], []
    for op, bystanders in zip(problem.operators, _bystanders(problem), strict=True):
        sums = [0]
        for size in bystanders:
            grown = {*sums, *(s + size for s in sums if s + size <= problem.capacity)}
            sums = _spread(sorted(grown), 8 * _LEVELS)
        kept: list[Option] = []
        twins: list[Option] = []
        ordered = sorted(op.options, key=lambda o: (sorted(o.resident), o.space, o.traffic))
        for resident, group in groupby(ordered, key=lambda option: option.resident):
            front: list[Option] = []
            for option in group:
                if not front or option.traffic < front[-1].traffic:
                    front.append(option)
            room = problem.capacity - sum(problem.sizes[tensor] for tensor in resident)
            spaces = [option.space for option in front]
            levels = sorted({bisect_right(spaces, room - taken) - 1 for taken in sums} - {-1})
            previous = -1
            for level in _spread(levels, _LEVELS):
                kept.append(front[level])
                twins.append(replace(front[level], space=spaces[previous + 1]))
                previous = level
        real.append(replace(op, options=tuple(kept)))
        optimistic.append(replace(op, options=tuple(twins)))
    return replace(problem, operators=tuple(real)), replace(problem, operators=tuple(optimistic))
