"""Finds two commands that touch the same bytes, with a write, while no dependence orders them.

The simulator computes in program order. Without such a hazard, every order that the dependences
allow gives the same result. This shares no code with the pass that writes the dependences.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.npu.footprints import Footprints, Port
from accc.runtime.npu.hardware import DRAM, FLASH, SCRATCHPAD

# Where each memory lies in one space of addresses.
_BASES = {SCRATCHPAD: 0, DRAM: 1 << 60, FLASH: 2 << 60}


@dataclass(frozen=True)
class Hazard:
    earlier: int
    later: int
    memory: str


def _finished(commands: Footprints, waits: Array) -> Array:
    """For each command and unit, the last command that is certain to have ended before it."""
    units = waits.shape[1]
    queues = [[-1, *np.flatnonzero(commands.unit == unit).tolist()] for unit in range(units)]
    nothing = [-1] * units
    clocks: list[list[int]] = []
    latest = [nothing] * units
    for command, (unit, counts) in enumerate(
        zip(commands.unit.tolist(), waits.tolist(), strict=True)
    ):
        clock = latest[unit].copy()
        for queue, count, known in zip(queues, counts, latest[unit], strict=True):
            if known < queue[count] < command:
                clock = list(map(max, clock, clocks[queue[count]]))
        clock[unit], latest[unit] = command, clock
        clocks.append(clock)
    return np.array(clocks, np.int64).reshape(len(clocks), units)


def _spans(commands: Footprints) -> tuple[list[Port], Array]:
    """All ports; and in program order, rows of a command, whether it writes, the bounds of a tile,
    the number of its port, and its address."""
    ports, parts = list[Port](), [np.zeros((0, 6), np.int64)]
    for kind, own in commands.by_kind():
        for port in commands.ports[kind]:
            at = commands.addresses(own, port) + _BASES[port.memory]
            columns = own, port.writes, at + port.reach[0], at + port.reach[1], len(ports), at
            parts.append(np.stack(np.broadcast_arrays(*columns), axis=1))
            ports.append(port)
    spans = np.concatenate(parts)
    return ports, spans[np.argsort(spans[:, 0], kind="stable")]


def _suspects(
    commands: Footprints, spans: Array, finished: Array
) -> Iterator[tuple[list[int], Array]]:
    """A row of the spans, with earlier ones of another unit whose bounds conflict with its own."""
    edges, pieces = np.unique(spans[:, 2:4], return_inverse=True)
    spans[:, 2:4] = pieces.reshape(-1, 2)
    writes = spans[spans[:, 1] == 1]
    opened = np.bincount(writes[:, 2], minlength=len(edges))
    written = np.cumsum(opened - np.bincount(writes[:, 3], minlength=len(edges))) > 0
    before = np.append(0, np.cumsum(written))
    spans = spans[before[spans[:, 3]] > before[spans[:, 2]]]  # weights are never written
    # For each unit and piece of memory, the last command that wrote it, and that touched it.
    wrote, touched = np.full((2, finished.shape[1], len(edges)), -1, np.int32)
    units = commands.unit.tolist()
    own = [spans[commands.unit[spans[:, 0]] == x].T.copy() for x in range(finished.shape[1])]
    for row in spans.tolist():
        command, writing, low, high, _, _ = row
        rivals = np.maximum.reduce((touched if writing else wrote)[:, low:high], axis=1).tolist()
        for unit, (rival, known) in enumerate(zip(rivals, finished[command].tolist(), strict=True)):
            if rival > known:
                open = own[unit][:, slice(*np.searchsorted(own[unit][0], (known, rival), "right"))]
                yield row, open[:, (open[2] < high) & (low < open[3]) & (open[1] | writing > 0)]
        touched[units[command], low:high] = command
        if writing:
            wrote[units[command], low:high] = command


def _meet(one: Port, other: Port, apart: int) -> bool:
    """Whether two tiles share a byte, if the second's address is `apart` bytes higher."""
    if max(one.reach[0], apart + other.reach[0]) >= min(one.reach[1], apart + other.reach[1]):
        return False
    (starts, length), (theirs, their_length) = one.runs(), other.runs()
    bounds = (starts - their_length + 1, starts + length)
    low, high = (np.searchsorted(theirs + apart, bound) for bound in bounds)
    return bool((high > low).any())


def first_hazard(commands: Footprints, waits: Array) -> Hazard | None:
    ports, spans = _spans(commands)
    # Cores write interleaved parts of a tile, in the same way on every visit.
    meet = cache(lambda one, other, apart: _meet(ports[one], ports[other], apart))
    for (later, *_, port, at), rivals in _suspects(commands, spans, _finished(commands, waits)):
        keys = (at - rivals[5]) * len(ports) + rivals[4]
        for key in set(keys.tolist()):
            apart, theirs = divmod(key, len(ports))
            if meet(theirs, port, apart):
                return Hazard(int(rivals[0, keys == key][-1]), later, ports[port].level)
    return None
