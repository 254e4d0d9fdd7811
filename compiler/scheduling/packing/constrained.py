"""Packing with gaps and given offsets, which the skyline's argument does not cover."""

from collections.abc import Sequence

import numpy as np
from ortools.sat.python import cp_model

from accc.scheduling.packing.problem import Buffer
from accc.scheduling.packing.program import solved
from accc.scheduling.packing.skyline import OutOfWork


def first_fit(buffers: Sequence[Buffer], capacity: int) -> list[int] | None:
    """The given offsets first, and then each buffer at its lowest, from the largest down."""
    taken = np.empty((sum(len(b.rectangles()) for b in buffers), 4), np.int64)
    offsets, count = [0] * len(buffers), 0

    def rank(i: int) -> tuple[bool, int, int, int]:
        b = buffers[i]
        return b.offset is None, -b.size, b.lower - b.upper, b.lower

    for i in sorted(range(len(buffers)), key=rank):
        buffer, others, rectangles = buffers[i], taken[:count], buffers[i].rectangles()
        # An offset is barred strictly between the two numbers of a pair.
        barred: list[list[int]] = []
        for lower, upper, first, end in rectangles:
            met = others[(others[:, 0] < upper) & (lower < others[:, 1])]
            barred += (met[:, 2:] - [end, first]).tolist()
        offset = buffer.offset or 0
        for below, above in sorted(barred):
            if below < offset < above:
                offset = above + -above % buffer.alignment
        if offset + buffer.size > capacity or buffer.offset not in (None, offset):
            return None
        for lower, upper, first, end in rectangles:
            taken[count], count = (lower, upper, offset + first, offset + end), count + 1
        offsets[i] = offset
    return offsets


def exactly(buffers: Sequence[Buffer], capacity: int, seconds: float) -> list[int] | None:
    """Offsets, or None if there are none. Raises `OutOfWork` if that stays open."""
    model, times, places, starts = cp_model.CpModel(), [], [], []
    ranks = sorted({time for b in buffers for x in b.rectangles() for time in x[:2]})
    rank = {time: i for i, time in enumerate(ranks)}
    for b in buffers:
        low, high = (0, capacity - b.size) if b.offset is None else (b.offset, b.offset)
        starts.append(model.new_int_var(low // b.alignment, high // b.alignment, "") * b.alignment)
        for lower, upper, first, end in b.rectangles():
            length = rank[upper] - rank[lower]
            times.append(model.new_fixed_size_interval_var(rank[lower], length, ""))
            places.append(model.new_fixed_size_interval_var(starts[-1] + first, end - first, ""))
    model.add_no_overlap_2d(times, places)
    solver, status = solved(model, seconds)
    if status == cp_model.INFEASIBLE:
        return None
    if status != cp_model.OPTIMAL:
        raise OutOfWork
    return [solver.value(start) for start in starts]
