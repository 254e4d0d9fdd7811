"""The fine model: it schedules each loop body, and follows every access to RAM and to DDR."""

from collections.abc import Sequence

import numpy as np

from accc.scheduling.fpga.board import Board
from accc.scheduling.fpga.coarse import (
    SUSTAINED,
    Constants,
    Span,
    Timing,
    distance,
    in_turn,
    misses,
    overlap,
    side_by_side,
    unrolled,
)
from accc.scheduling.fpga.tree import (
    LINE_BYTES,
    RAM_RECURRENCE,
    Count,
    Loop,
    Node,
    Step,
    Tasks,
    Tree,
    has_rolled_loop,
    largest,
    trips_of,
)

PRIORS = {
    # Latencies, in cycles.
    "float_add_cycles": 8.0,
    "float_multiply_cycles": 5.0,
    "logic_cycles": 1.0,
    "ram_cycles": 4.0,
    "loop_cycles": 8.0,
    "load_cycles": 50.0,
    "store_cycles": 30.0,
    "ordered_store_cycles": 30.0,  # for each further store that must wait for the one before
    # Stalls, as a share of a cycle.
    "write_port_stall": 0.3,  # for each word written to one bank
    "read_port_stall": 0.02,  # for each SIMD lane beyond a bank's ports, and doubling of its words
    "loop_exit_stall": 0.5,  # for each entry to a loop in a loop of work-items
    # DDR.
    "load_ns": 10.0,
    "store_ns": 10.0,
    "distance": 0.3,
    "cache_miss": 0.1,
    "simd_miss": 0.5,
    "wide_port_stall": 0.5,  # for each line's width of a port that work-items share
    "contention": 0.05,  # for each doubling of the ports that compete
    "sharpness": 4.0,  # the norm in which a work-item pipeline's time and DDR's add up
}
# A multiple of a multiplication's latency, for what the measured kernels do not have.
_LIKE_A_MULTIPLY = {"float_function": 4.0, "narrow_multiply": 0.6, "wide_multiply": 0.8}
# Reads that a double-pumped bank serves without arbitration.
_READ_PORTS = 3
# The same norm for tasks, whose queues absorb more of the stalls.
_TASK_SHARPNESS = 4


def timing(tree: Tree, board: Board, constants: Constants, clock_mhz: Count) -> Timing:
    span = Schedule(tree, constants).block(tree.body, ())
    jumps, lines = (ns * clock_mhz / 1000 for ns in _ddr_ns(tree, board, constants))
    ddr, waiting = jumps + lines, span.latency + span.fill
    parts = [span.busy, waiting, ddr] if tree.threaded else [span.total, ddr]
    top, norm = largest(parts), constants["sharpness"] if tree.threaded else _TASK_SHARPNESS
    cycles = top * sum((part / top) ** norm for part in parts) ** (1 / norm)
    return Timing(cycles, {"busy": span.busy, "latency": waiting, "ddr": ddr, "jumps": jumps})


def _ddr_ns(tree: Tree, board: Board, c: Constants) -> tuple[Count, Count]:
    """The time to start bursts, and to move their lines. A line is paid for whole."""
    jumps = lines = ports = 0.0
    for each, loops in tree.transfers():
        bursts = each.bytes / each.run * misses(tree, loops, each, c["cache_miss"], c["simd_miss"])
        length = np.where(each.aligned, np.ceil(each.run / LINE_BYTES), 1 + each.run / LINE_BYTES)
        start = c["store_ns" if each.store else "load_ns"] * distance(each, c["distance"])
        jumps = jumps + bursts * start
        lines = lines + bursts * np.minimum(length, np.maximum(each.jump, each.run) / LINE_BYTES)
        ports = ports + each.ports * trips_of(loops, "unit")
    crowding = 1 + c["contention"] * np.log2(np.maximum(ports, 1))
    return jumps * crowding, lines * LINE_BYTES * 1e9 / (board.ddr_bytes_per_second * SUSTAINED)


class Schedule:
    """Initiation intervals and pipeline depths, from the innermost loop outwards."""

    def __init__(self, tree: Tree, constants: Constants) -> None:
        self._tree, self._c = tree, constants

    def block(self, body: Sequence[Node], loops: tuple[Loop, ...]) -> Span:
        return in_turn([self._node(node, loops) for node in body], self._tree.threaded)

    def _node(self, node: Node, loops: tuple[Loop, ...]) -> Span:
        if isinstance(node, Step):
            return Span(self._interval(node, loops), self._depth(node, loops))
        if isinstance(node, Tasks):
            return side_by_side([self.block(body, loops) for body in node.bodies])
        return self._loop(node, loops) if isinstance(node, Loop) else Span(1.0)

    def _interval(self, step: Step, loops: Sequence[Loop]) -> Count:
        """Cycles between two starts: ports that RAM lacks, and words wider than DDR's bus."""
        c, waits = self._c, [each.width / LINE_BYTES for each in step.transfers]
        if self._tree.threaded:
            simd = trips_of(loops, "simd") > 1
            waits += [
                1 + (x.width / LINE_BYTES) ** 2 * c["wide_port_stall"] * simd
                for x in step.transfers
            ]
        for use in step.uses:
            memory = self._tree.memories[use.memory]
            words = use.words / memory.banks
            if memory.registers:
                continue
            if use.store:
                waits.append(np.where(words > 1, words * c["write_port_stall"], 1))
            else:
                # Straight code gets a port for each read. In a rolled loop, lanes share them.
                kinds = [loop.kind for loop in loops]
                own = loops[kinds.index("simd") :] if "simd" in kinds else ()
                rolled = trips_of(own, "sequential", "pipelined") > 1
                beyond = np.maximum(trips_of(loops, "simd") - _READ_PORTS, 0) * rolled
                waits.append(1 + beyond * np.log2(2 * words + 1) * c["read_port_stall"])
        return largest(waits, 1.0)

    def _depth(self, step: Step, loops: Sequence[Loop]) -> Count:
        c = self._c
        depth = sum(count * self._latency(kind) for kind, count in step.chain.items())
        if any(not self._tree.memories[use.memory].registers for use in step.uses):
            depth = depth + c["ram_cycles"]
        # In a body that a loop cuts up, a work-item's stores each wait for the one before.
        rolled = [loop for loop in loops if loop.kind in ("sequential", "pipelined")]
        ordered = self._tree.threaded and bool(rolled) and has_rolled_loop(rolled[-1].body)
        further = (trips_of(loops, "unrolled") - 1) * ordered * c["ordered_store_cycles"]
        waits = [
            c["store_cycles"] + further if x.store else c["load_cycles"] for x in step.transfers
        ]
        return depth + largest(waits)

    def _latency(self, kind: str) -> Count:
        if kind in ("float_add", "float_multiply"):
            return self._c[f"{kind}_cycles"]
        if kind in _LIKE_A_MULTIPLY:
            return self._c["float_multiply_cycles"] * _LIKE_A_MULTIPLY[kind]
        return self._c["logic_cycles"]

    def _loop(self, loop: Loop, loops: tuple[Loop, ...]) -> Span:
        c, inside = self._c, (*loops, loop)
        if loop.staged:
            return overlap(loop.trips, [self._node(part, inside) for part in loop.body])
        body = self.block(loop.body, inside)
        if loop.kind == "unit":  # neighbours are a register apart
            return Span(body.busy, body.latency + loop.trips, body.fill)
        if loop.kind == "unrolled":
            return unrolled(loop, body, self._tree.threaded)
        if loop.kind == "simd":
            return body
        if loop.kind in ("grid", "thread"):
            return Span(loop.trips * body.busy, body.latency)
        rolled = loop.trips > 1
        latency = body.latency + c["loop_cycles"] * rolled
        if self._tree.threaded:
            nested = sum(x.trips > 1 for x in loops if x.kind in ("sequential", "pipelined")) > 1
            exits = c["loop_exit_stall"] * (rolled & nested)
            return Span(loop.trips * body.busy + exits, loop.trips * latency)
        if loop.kind == "sequential":
            return Span(loop.trips * (body.busy + body.fill + latency))
        interval = body.busy + body.fill
        if loop.recurrence:
            waits = {"float": c["float_add_cycles"], "ram": RAM_RECURRENCE, "logic": 1}
            # Through RAM the interval is built into the hardware, however short the loop.
            binding = True if loop.recurrence == "ram" else rolled
            interval = np.maximum(interval, waits[loop.recurrence] * binding)
        if loop.shifts:
            interval = np.maximum(interval, latency * has_rolled_loop(loop.body))
        return Span(loop.trips * interval, latency)
