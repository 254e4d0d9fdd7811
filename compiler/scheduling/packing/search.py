"""Splits a problem into independent parts, and tries quick methods before the full search."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from math import gcd, inf

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.errors import expect
from accc.scheduling.packing.greedy import first_fit, squeaky_wheel
from accc.scheduling.packing.problem import LARGEST, Buffer, Solution
from accc.scheduling.packing.skyline import OutOfWork, Part, Skyline, Work
from accc.scheduling.packing.validate import validate

# What repeated first fit may take of the work that is left.
_GREEDY_SHARE = 0.15


def solve(buffers: Sequence[Buffer], capacity: int, effort: float = 60) -> Solution:
    """Offsets within `capacity` bytes. `effort` is a deterministic limit, roughly in seconds.

    Without gaps and given offsets, the answer depends neither on the order of the buffers nor on
    the direction of time.
    """
    expect(0 <= capacity <= LARGEST, f"the capacity must be from 0 to 2^60, not {capacity}")
    real = [i for i, buffer in enumerate(buffers) if buffer.size and buffer.lower < buffer.upper]
    peak, when = _peak([buffers[i] for i in real])
    if peak > capacity:
        return Solution(None, peak, True, f"{peak} bytes are alive at time {when}")
    if (
        top := max(((buffers[i].offset or 0) + buffers[i].size for i in real), default=0)
    ) > capacity:
        return Solution(None, peak, True, f"a buffer ends at byte {top}")
    offsets, work = [buffer.offset or 0 for buffer in buffers], Work(effort)
    for members in _independent(buffers, real):
        group = [buffers[i] for i in members]
        try:
            pack = _plain if all(buffer.is_plain for buffer in group) else _constrained
            found = pack(group, capacity, work)
        except OutOfWork:
            return Solution(None, peak, False, "the work limit was reached")
        if found is None:
            start, end = buffers[members[0]].lower, max(buffers[i].upper for i in members)
            reason = f"no arrangement fits the buffers between times {start} and {end}"
            return Solution(None, peak, True, reason)
        for i, offset in zip(members, found, strict=True):
            offsets[i] = offset
    validate(buffers, offsets, capacity)
    return Solution(tuple(offsets), peak, True, "every buffer is placed")


def _plain(buffers: Sequence[Buffer], capacity: int, work: Work) -> list[int] | None:
    """A packing that makes no use of gaps, and knows no given offset."""
    order, unit, part = _normalised(buffers, capacity)
    if (found := _search(part, work)) is None:
        return None
    return [offset * unit for offset in found[np.argsort(order)].tolist()]


def _constrained(buffers: Sequence[Buffer], capacity: int, work: Work) -> list[int] | None:
    from accc.scheduling.packing import constrained

    if (found := constrained.first_fit(buffers, capacity)) is not None:
        return found
    solid = [Buffer(b.lower, b.upper, b.size, b.alignment) for b in buffers]
    if all(b.offset is None for b in buffers) and _peak(solid)[0] <= capacity:
        with suppress(OutOfWork):  # the skyline is far quicker, and gaps only add room
            if (found := _plain(solid, capacity, Work(work.take(0.5, inf)))) is not None:
                return found
    return constrained.exactly(buffers, capacity, work.take(0.9, inf))


def _search(part: Part, work: Work) -> Array | None:
    """Each method has problems that it alone finds easy. The last is complete."""
    found = first_fit(part)
    if found is not None or (found := squeaky_wheel(part, work, _GREEDY_SHARE)).min() >= 0:
        return found
    skyline = Skyline(part)
    with suppress(OutOfWork):
        return skyline.solve(Work(work.take(0.3, 2)))
    if seconds := work.take(0.8, 3):
        from accc.scheduling.packing.program import solve_program

        if (found := solve_program(part, seconds)) is not None:
            return found
    return skyline.solve(work)


def place_most(buffers: Sequence[Buffer], capacity: int, effort: float) -> list[int | None]:
    """Offsets for as many buffers as a quick search can place, and None for the others."""
    offsets: list[int | None] = [0] * len(buffers)
    real = [i for i, buffer in enumerate(buffers) if buffer.size and buffer.lower < buffer.upper]
    for members in _independent(buffers, real):
        order, unit, part = _normalised([buffers[i] for i in members], capacity)
        found = squeaky_wheel(part, Work(effort), len(members) / len(real))
        for position, offset in zip(order.tolist(), found.tolist(), strict=True):
            offsets[members[position]] = None if offset < 0 else offset * unit
    return offsets


def _peak(buffers: Sequence[Buffer]) -> tuple[int, int]:
    changes: Counter[int] = Counter()
    for lower, upper, first, end in (x for buffer in buffers for x in buffer.rectangles()):
        changes[lower] += end - first
        changes[upper] -= end - first
    times = sorted(changes)
    loads = zip(accumulate(changes[time] for time in times), times, strict=True)
    return max(loads, key=lambda load: load[0], default=(0, 0))


def _independent(buffers: Sequence[Buffer], which: Sequence[int]) -> Iterator[list[int]]:
    """Groups of buffers such that none is alive together with one of another group."""
    group: list[int] = []
    end = 0
    for i in sorted(which, key=lambda i: buffers[i].lower):
        if group and buffers[i].lower >= end:
            yield group
            group = []
        end = max(end, buffers[i].upper) if group else buffers[i].upper
        group.append(i)
    if group:
        yield group


def _normalised(buffers: Sequence[Buffer], capacity: int) -> tuple[Array, int, Part]:
    """The buffers in a canonical order and direction of time, and in their largest common unit."""
    unit = gcd(*(b.size for b in buffers), *(b.alignment for b in buffers if b.alignment > 1))
    rows = [(b.lower, b.upper, b.size // unit, max(b.alignment // unit, 1)) for b in buffers]
    lower, upper, size, alignment = np.array(rows, np.int64).T
    # A section is a time at which a set of buffers is alive that no other time's set includes.
    starts, ends = np.unique(lower), np.unique(upper)
    sections = np.unique(starts[np.searchsorted(starts, ends) - 1])
    first, end = np.searchsorted(sections, lower), np.searchsorted(sections, upper)
    directions = []
    for span in ((first, end), (len(sections) - end, len(sections) - first)):
        columns = np.stack([*span, size, alignment, upper - lower])
        order = np.lexsort(columns[::-1])
        directions.append((columns[:, order].tolist(), order))
    table, order = min(directions, key=lambda direction: direction[0])
    first, end, size, alignment, duration = np.array(table, np.int64)
    return order, unit, Part(first, end, size, alignment, duration, capacity // unit)
