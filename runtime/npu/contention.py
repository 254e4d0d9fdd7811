"""The timeline of the generated chip, whose units take each other's ports and share the bus.

A command stands still while one that goes before it has a port that it needs. That depends
on what overlaps, so the timeline is counted again with the longer commands, a few times.
"""

from dataclasses import dataclass, fields

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.runtime.npu.footprints import Footprints
from accc.runtime.npu.hardware import LOAD, SCRATCHPAD, UNITS
from accc.runtime.npu.isa.encoding import command_bytes
from accc.runtime.npu.isa.lowering import lower
from accc.runtime.npu.timeline import Timeline, count_cycles

_ROUNDS = 3


@dataclass
class _Uses:
    """For each command, the cycles in which it takes a port of the scratchpad from those after it:
    to read weights, to read them without a gap, and to read or to write for DMA. Or else, whether
    each of those stops it.

    A vector command that reads only held operands from the scratchpad gets by in the gaps.
    """

    weights: Array
    solid_weights: Array
    dma_reads: Array
    dma_writes: Array


def _uses(commands: Footprints) -> tuple[_Uses, _Uses]:
    """What each command takes, and what stops it."""
    count, hardware = (len(fields(_Uses)), len(commands.unit)), commands.hardware
    takes, stops = _Uses(*np.zeros(count)), _Uses(*np.zeros(count, bool))
    for kind, own in commands.by_kind():
        given = commands.descriptors[kind].fields
        lowered, op = lower(given, hardware), given["op"]
        here = {key.removesuffix(".level") for key, x in given.items() if x == SCRATCHPAD}
        if lowered.runs is not None:
            beats = np.maximum(
                commands.bursts[own], (commands.cycles[own] - lowered.cycles) * (op == "move")
            )
            takes.dma_reads[own] = beats * (stopped := op != "load" and "in0" in here)
            takes.dma_writes[own] = beats * (op != "store" and "out" in here)
            stops.weights[own] = stopped
        elif lowered.weight_share:
            takes.weights[own] = lowered.weight_share * lowered.cycles
            takes.solid_weights[own] = takes.weights[own] * (lowered.weight_share == 1)
        else:
            operands = [port for _, port, _ in lowered.places[1:]]
            streams = not here.isdisjoint(operands[lowered.fields["held"] :])
            stops.weights[own] = stops.dma_reads[own] = streams
            stops.solid_weights[own] = not streams and not here.isdisjoint(operands)
            stops.dma_writes[own] = "out" in here and not lowered.fields["folds"]
    return takes, stops


def _fetches(commands: Footprints, waits: Array) -> tuple[Array, Array]:
    """The cycles of the bus that fetch commands: before each one, and as it starts.

    A launch opens with a load that waits for everything before it. The first two commands of each
    unit arrive ahead of that load's data, and each later one while the one before it runs.
    """
    hardware, numbers = commands.hardware, np.arange(len(waits))
    opens = (waits.sum(1) == numbers) & (commands.unit == UNITS.index(LOAD))
    launch = np.maximum.accumulate(opens * numbers)
    opening, fetches = np.zeros((2, len(waits)), np.int64)
    for number, unit in enumerate(UNITS):
        cycles = round(ceil_div(command_bytes(unit), hardware.burst) * hardware.burst_cycles)
        own = np.flatnonzero(commands.unit == number)
        early = np.arange(len(own)) - np.searchsorted(launch[own], launch[own]) < 2
        np.add.at(opening, launch[own[early]], cycles)
        fetches[own[:-1]] = cycles * ~early[1:]
    return opening, fetches


def _taken(start: Array, end: Array, cycles: Array, times: Array) -> Array:
    """How many of their `cycles` some commands have had by these times, at an even pace."""
    own = cycles > 0
    edges = np.concatenate([[0], start[own], end[own]])
    pace = cycles[own] / (end[own] - start[own])
    order = np.argsort(edges, kind="stable")
    rate = np.minimum(np.cumsum(np.concatenate([[0], pace, -pace])[order]), 1)
    so_far = np.append(0, np.cumsum(rate[:-1] * np.diff(edges[order])))
    found: Array = np.interp(times, edges[order], so_far)
    return found


def timeline_of(commands: Footprints, waits: Array) -> Timeline:
    """With `rtl`, the commands' cycles grow by what they lose to others."""
    if not commands.hardware.rtl:
        return count_cycles(commands, waits)
    takes, stops = _uses(commands)
    opening, fetches = _fetches(commands, waits)
    alone, transfers = commands.cycles + opening, commands.bursts > 0
    commands.cycles = alone
    for _ in range(_ROUNDS):
        timeline = count_cycles(commands, waits)
        start, end = timeline.start, timeline.end
        times = np.unique(np.concatenate([start, end]))
        lost = [_taken(start, start + fetches, fetches, times)]
        lost += [_taken(start, end, x, times) for x in vars(takes).values()]
        kinds, which = np.unique([transfers, *vars(stops).values()], axis=1, return_inverse=True)
        commands.cycles = alone.copy()
        for number, stopped in enumerate(kinds.T):
            own = np.flatnonzero(which.ravel() == number)
            steps = np.diff(times) - np.diff(stopped @ np.array(lost))
            free = np.append(0, np.cumsum(np.maximum(steps, 1e-6)))
            goal = np.interp(start[own], times, free) + alone[own]
            done = np.interp(goal, free, times) + np.maximum(goal - free[-1], 0)
            commands.cycles[own] = np.maximum(np.rint(done - start[own]), alone[own])
    return count_cycles(commands, waits)
