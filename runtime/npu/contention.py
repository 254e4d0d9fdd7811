"""The timeline with `stalls`: units take each other's ports, and commands come over DRAM's bus.

A command stands still while one that goes before it has a port that it needs. That depends
on what overlaps, so the timeline is counted again with the longer commands, a few times.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.npu.footprints import Footprints, product_sizes
from accc.runtime.npu.hardware import ARRAY, LOAD, OUTPUTS, SCRATCHPAD, UNITS, VECTOR, Hardware
from accc.runtime.npu.isa.design import GRAIN
from accc.runtime.npu.isa.lowering import lower
from accc.runtime.npu.timeline import Timeline, count_cycles

_ROUNDS = 3
# Of the chip's queues, beyond DRAM's latency and the command's beats.
_FETCH_STAGES = 4


@dataclass
class _Uses:
    """For each command, the cycles in which it takes a port of the scratchpad from those after it:
    to read weights, to read them without a gap, and to read or to write for DMA. Or else, the
    share of its own cycles in which it needs a port that each of those takes.

    A vector command that reads only held operands from the scratchpad gets by in the gaps.
    """

    weights: Array
    solid_weights: Array
    dma_reads: Array
    dma_writes: Array


def _weight_share(given: Mapping[str, Any], hardware: Hardware) -> float:
    """The share of a product's cycles in which it reads a row of the factor that stays."""
    if hardware.rtl:
        return lower(given, hardware).weight_share
    stays = {"ws": "in1", "is": "in0"}.get(hardware.dataflow)
    if given.get(f"{stays}.level") != SCRATCHPAD:
        return 0
    down, _, streamed = hardware.laid_out(*product_sizes(given)[1:])
    return float(down / max(hardware.row_blocks(down), 1) / hardware.block_cycles(streamed))


def _operands(given: Mapping[str, Any], hardware: Hardware) -> tuple[Sequence[str], Sequence[str]]:
    """The ports of a vector command that are held for many points, and those read at each.

    Sums are in neither if they have banks of their own, as they do in `npu`'s scratchpad.
    """
    if hardware.rtl:
        lowered = lower(given, hardware)
        ports, held = [port for _, port, _ in lowered.places[1:]], lowered.fields["held"]
        return ports[:held], ports[held:]
    ports = [x.removesuffix(".strides") for x in given if x.startswith("in") and ".strides" in x]
    ports = [x for x in ports if x != "in0" or given.get("in0.operand") != OUTPUTS]

    def distinct(port: str) -> int:
        axes = zip(given[f"{port}.shape"], given[f"{port}.strides"], strict=True)
        return prod(n for n, stride in axes if stride)

    held = [x for x in ports if "axes" not in given and distinct(x) < distinct("out")]
    return held, [x for x in ports if x not in held]


def _port_bytes(hardware: Hardware) -> float:
    """What DMA takes through a port in a cycle."""
    widest = hardware.burst if hardware.rtl else max(hardware.burst, GRAIN * hardware.vector_lanes)
    return hardware.levels[0].width or widest


def _beats(commands: Footprints, kind: int, own: Array) -> Any:
    """The cycles in which transfers have a port of the scratchpad."""
    given, hardware = commands.descriptors[kind].fields, commands.hardware
    if hardware.rtl:
        moving = (commands.cycles[own] - lower(given, hardware).cycles) * (given["op"] == "move")
        return np.maximum(commands.bursts[own], moving)
    moved = sum(x.size for x in commands.ports[kind] if x.writes)
    return np.maximum(commands.bursts[own] * hardware.burst, moved) / _port_bytes(hardware)


def _uses(commands: Footprints) -> tuple[_Uses, _Uses]:
    """What each command takes, and what stops it."""
    count, hardware = (len(fields(_Uses)), len(commands.unit)), commands.hardware
    takes, stops = _Uses(*np.zeros(count)), _Uses(*np.zeros(count))
    for kind, own in commands.by_kind():
        given, unit = commands.descriptors[kind].fields, UNITS[commands.unit[own[0]]]
        here = {key.removesuffix(".level") for key, x in given.items() if x == SCRATCHPAD}
        if unit == ARRAY:
            share = _weight_share(given, hardware)
            takes.weights[own] = share * (commands.cycles[own] - hardware.issue_cycles)
            takes.solid_weights[own] = takes.weights[own] * (share == 1)
        elif unit == VECTOR:
            held, streamed = _operands(given, hardware)
            holds, streams = (not here.isdisjoint(x) for x in (held, streamed))
            stops.weights[own] = stops.dma_reads[own] = streams
            stops.solid_weights[own] = holds and not streams
            each = len(streamed) if hardware.rtl else 1
            stops.dma_writes[own] = ("out" in here and "axes" not in given) / each
        else:
            beats, op = _beats(commands, kind, own), given["op"]
            takes.dma_reads[own] = beats * (reads := op != "load" and "in0" in here)
            takes.dma_writes[own] = beats * (op != "store" and "out" in here)
            pace = hardware.burst / _port_bytes(hardware) / hardware.burst_cycles
            stops.weights[own] = reads * (min(pace, 1) if op == "store" else 1)
    return takes, stops


def _fetches(commands: Footprints, waits: Array) -> tuple[Array, Array]:
    """The cycles of the bus that fetch commands: before each one, and as it starts.

    A launch opens with a load that waits for everything before it. The first command of each unit
    arrives ahead of that load's data, and each later one while the one before it runs.
    """
    hardware, numbers = commands.hardware, np.arange(len(waits))
    opens = (waits.sum(1) == numbers) & (commands.unit == UNITS.index(LOAD))
    launch = np.maximum.accumulate(opens * numbers)
    opening, fetches = np.zeros((2, len(waits)), np.int64)
    for number, unit in enumerate(UNITS):
        cycles, own = hardware.fetch_cycles(unit), np.flatnonzero(commands.unit == number)
        first = np.diff(launch[own], prepend=-1) > 0
        np.add.at(opening, launch[own[first]], cycles)
        fetches[own[:-1]] = cycles * ~first[1:]
    itself = opens * (hardware.transfer_cycles + hardware.fetch_cycles(LOAD))
    return np.maximum(opening, itself), fetches


def _late(timeline: Timeline) -> Array:
    """How long each command has yet to arrive. The chip fetches only one ahead, so it asks for a
    command as the last but one ends."""
    commands, late = timeline.commands, np.zeros(len(timeline.start), np.int64)
    hardware = commands.hardware
    for number, unit in enumerate(UNITS if hardware.rtl else ()):
        own = np.flatnonzero(commands.unit == number)
        trip = hardware.transfer_cycles + hardware.fetch_cycles(unit) + _FETCH_STAGES
        late[own[2:]] = np.maximum(timeline.end[own[:-2]] + trip - timeline.start[own[2:]], 0)
    return late


def _in_turn(start: Array, cycles: Array) -> Array:
    """When some jobs end, which are served one at a time in the order of their `start`."""
    order, end = np.argsort(start, kind="stable"), np.empty_like(start)
    served = np.cumsum(cycles[order])
    end[order] = served + np.maximum.accumulate(start[order] - served + cycles[order])
    return end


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
    """With `stalls`, the commands' cycles grow by what they lose to others."""
    if not commands.hardware.stalls or not len(waits):
        return count_cycles(commands, waits)
    takes, stops = _uses(commands)
    opening, fetches = _fetches(commands, waits)
    alone, transfers = commands.cycles + opening, commands.bursts > 0
    # A transfer needs neither the bus nor a port while it waits for DRAM.
    exposed = np.maximum(alone - transfers * commands.hardware.transfer_cycles, 1)
    commands.cycles = alone
    for attempt in range(_ROUNDS):
        timeline = count_cycles(commands, waits)
        start, end = timeline.start, timeline.end
        times = np.unique(np.concatenate([start, end]))
        fetched = _in_turn(start, fetches)
        lost = [_taken(fetched - fetches, fetched, fetches, times)]
        lost += [_taken(start, end, x, times) for x in vars(takes).values()]
        kinds, which = np.unique([transfers, *vars(stops).values()], axis=1, return_inverse=True)
        commands.cycles = alone + _late(timeline)
        spans, taken = np.diff(times), np.diff(lost)
        for number, needs in enumerate(kinds.T):
            own = np.flatnonzero(which.ravel() == number)
            steps = spans - sum(
                np.maximum(x - (1 - need) * spans, 0) / need
                for x, need in zip(taken, needs, strict=True)
                if need
            )
            free = np.append(0, np.cumsum(np.maximum(steps, 1e-6)))
            goal = np.interp(start[own], times, free) + exposed[own]
            # What comes after a command may wait for it, so only a first guess looks that far.
            most = np.interp(end[own], times, free) if attempt else free[-1]
            done = np.interp(np.minimum(goal, most), free, times) + np.maximum(goal - most, 0)
            commands.cycles[own] += np.rint(done - start[own] - exposed[own]).clip(0).astype(int)
    return count_cycles(commands, waits)
