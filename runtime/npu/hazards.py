"""Finds two commands that touch the same bytes, with a write, while no dependence orders them.

The simulator computes in program order. Without such a hazard, every order that the dependences
allow gives the same result. This shares no code with the pass that writes the dependences.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.npu.footprints import Footprints, Port
from accc.runtime.npu.hardware import UNITS
from accc.runtime.npu.model import DRAM


@dataclass(frozen=True)
class Hazard:
    earlier: int
    later: int
    memory: str


def _finished(commands: Footprints, waits: Array) -> Array:
    """For each command and unit, the last command that is certain to have ended before it."""
    queues = [[-1, *np.flatnonzero(commands.unit == unit).tolist()] for unit in range(len(UNITS))]
    nothing = [-1] * len(UNITS)
    clocks: list[list[int]] = []
    latest = [nothing] * len(UNITS)
    for command, (unit, counts) in enumerate(
        zip(commands.unit.tolist(), waits.tolist(), strict=True)
    ):
        clock = latest[unit].copy()
        for queue, count, known in zip(queues, counts, latest[unit], strict=True):
            if known < queue[count] < command:
                clock = list(map(max, clock, clocks[queue[count]]))
        clock[unit], latest[unit] = command, clock
        clocks.append(clock)
    return np.array(clocks, np.int64).reshape(len(clocks), len(UNITS))


def _spans(commands: Footprints) -> Array:
    """Rows of a command, whether it writes, and the bounds of a tile. DRAM lies above the chip."""
    parts = [np.zeros((0, 4), np.int64)]
    for kind, own in commands.by_kind():
        for port in commands.ports[kind]:
            at = commands.addresses(own, port) + ((port.memory == DRAM) << 60)
            columns = own, port.writes, at + port.reach[0], at + port.reach[1]
            parts.append(np.stack(np.broadcast_arrays(*columns), axis=1))
    spans = np.concatenate(parts)
    return spans[np.argsort(spans[:, 0], kind="stable")]


def _suspects(commands: Footprints, finished: Array) -> Iterator[tuple[int, int, int]]:
    """A command, another unit, and its last command whose tiles' bounds conflict with it."""
    spans = _spans(commands)
    edges, pieces = np.unique(spans[:, 2:], return_inverse=True)
    spans[:, 2:] = pieces.reshape(-1, 2)
    writes = spans[spans[:, 1] == 1]
    opened = np.bincount(writes[:, 2], minlength=len(edges))
    written = np.cumsum(opened - np.bincount(writes[:, 3], minlength=len(edges))) > 0
    before = np.append(0, np.cumsum(written))
    spans = spans[before[spans[:, 3]] > before[spans[:, 2]]]  # weights are never written
    # For each unit and piece of memory, the last command that wrote it, and that touched it.
    wrote, touched = np.full((2, len(UNITS), len(edges)), -1, np.int32)
    units = commands.unit.tolist()
    for command, writing, low, high in spans.tolist():
        rivals = np.maximum.reduce((touched if writing else wrote)[:, low:high], axis=1).tolist()
        for unit, (rival, known) in enumerate(zip(rivals, finished[command].tolist(), strict=True)):
            if rival > known:
                yield command, unit, rival
        touched[units[command], low:high] = command
        if writing:
            wrote[units[command], low:high] = command


def _meet(commands: Footprints, first: int, one: Port, second: int, other: Port) -> bool:
    at, there = commands.addresses(first, one), commands.addresses(second, other)
    if max(at + one.reach[0], there + other.reach[0]) >= min(
        at + one.reach[1], there + other.reach[1]
    ):
        return False
    (starts, length), (theirs, their_length) = one.runs(), other.runs()
    bounds = (starts + at - their_length + 1, starts + at + length)
    low, high = (np.searchsorted(theirs + there, bound) for bound in bounds)
    return bool((high > low).any())


def first_hazard(commands: Footprints, waits: Array) -> Hazard | None:
    finished = _finished(commands, waits)
    for later, unit, last in _suspects(commands, finished):
        for earlier in range(last, finished[later, unit], -1):
            for one in commands.ports[commands.kind[earlier]] * int(commands.unit[earlier] == unit):
                for other in commands.ports[commands.kind[later]]:
                    clash = one.memory == other.memory and (one.writes or other.writes)
                    if clash and _meet(commands, earlier, one, later, other):
                        return Hazard(earlier, later, one.memory)
    return None
