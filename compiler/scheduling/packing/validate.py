"""Checks a packing by a sweep through time. It shares no code with the solver."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from accc.scheduling.errors import check
from accc.scheduling.packing.problem import Buffer


def validate(buffers: Sequence[Buffer], offsets: Sequence[int], capacity: int) -> None:
    events = []
    for i, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
        check(buffer.offset in (None, offset), f"buffer {i} has left its given offset")
        if buffer.size and buffer.lower < buffer.upper:
            check(0 <= offset <= capacity - buffer.size, f"buffer {i} at {offset} does not fit")
            check(offset % buffer.alignment == 0, f"buffer {i} at {offset} is not aligned")
            windows = {
                gap.lower: gap.window or (0, 0) for gap in buffer.gaps if gap.lower < gap.upper
            }
            times = {buffer.lower, buffer.upper, *windows}
            times.update(gap.upper for gap in buffer.gaps if gap.lower < gap.upper)
            for start, stop in pairwise(sorted(times)):
                first, end = windows.get(start, (0, buffer.size))
                extent = offset + first, offset + end, i
                events += [(start, True, extent), (stop, False, extent)] if first < end else []
    alive: list[tuple[int, int, int]] = []
    for time, starts, extent in sorted(events):
        at = bisect_left(alive, extent)
        if not starts:
            del alive[at]
            continue
        for first, end, other in alive[max(at - 1, 0) : at + 1]:
            apart = end <= extent[0] or extent[1] <= first
            check(apart, f"buffers {other} and {extent[2]} overlap at time {time}")
        alive.insert(at, extent)
