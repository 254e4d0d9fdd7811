"""The coarse model: cycles from trip counts, loop kinds and bytes. It never reads a loop's body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from accc.scheduling.fpga.board import Board
from accc.scheduling.fpga.tree import (
    LINE_BYTES,
    RAM_RECURRENCE,
    SPATIAL,
    Count,
    Loop,
    Node,
    Step,
    Tasks,
    Transfer,
    Tree,
    has_rolled_loop,
    largest,
    trips_of,
)

Constants = Mapping[str, Count]

# Where a fit starts, and what it falls back on when the measurements say nothing.
PRIORS = {
    "coarse_loop_cycles": 30.0,  # once round a rolled loop
    "coarse_ddr_cycles": 50.0,  # from a request to its answer
    "coarse_load_ns": 10.0,  # for each jump of the address by a page
    "coarse_store_ns": 10.0,
    "coarse_distance": 0.3,  # the power by which a jump's cost grows with its length
    "coarse_cache_miss": 0.1,  # the share of repeated loads that reach DDR
    "coarse_simd_miss": 0.5,  # the same, where SIMD leaves no room for a cache
    "coarse_recurrence_cycles": 8.0,
}
# Long bursts sustain this share of DDR's peak, as STREAM does on an Arria 10 board.
SUSTAINED = 0.84
_PAGE_BYTES = 4096
_FARTHEST = 8


@dataclass(frozen=True)
class Span:
    """A part of a design is `busy` for so many cycles, and a result takes `latency` to cross it.

    `fill` is the time that double buffering cannot hide, at its start and its end.
    """

    busy: Count = 0.0
    latency: Count = 0.0
    fill: Count = 0.0

    @property
    def total(self) -> Count:
        return self.busy + self.latency + self.fill


def overlap(trips: Count, stages: Sequence[Span]) -> Span:
    """Stages that work at once, on successive tiles, and wait for each other after every tile."""
    times = [stage.busy + stage.latency for stage in stages]
    slowest = largest(times)
    return Span(trips * slowest, 0.0, sum(stage.fill for stage in stages) + sum(times) - slowest)


def side_by_side(tasks: Sequence[Span]) -> Span:
    busy = largest([task.busy + task.fill for task in tasks])
    return Span(busy, largest([task.latency for task in tasks]))


def in_turn(parts: Sequence[Span], threaded: bool) -> Span:
    """Work-items are in all parts of a body at once. A task is in one loop at a time."""
    times = [part.busy for part in parts]
    busy = largest(times, 1.0) if threaded else sum(times) - len(times) + 1
    return Span(busy, sum(part.latency for part in parts), sum(part.fill for part in parts))


def unrolled(loop: Loop, body: Span, threaded: bool) -> Span:
    """Copies of straight code lie side by side, but copies of a loop come one after another."""
    turns = np.where(has_rolled_loop(loop.body), loop.trips, 1)
    return Span(body.busy * (1 if threaded else turns), body.latency * turns, body.fill)


def is_cached(tree: Tree, loops: Sequence[Loop], each: Transfer) -> Count:
    """The vendor's compiler gives scalar work-items a cache for loads that return to their data."""
    return _returns(tree, each) & (trips_of(loops, "simd") == 1)


def _returns(tree: Tree, each: Transfer) -> Count:
    return tree.threaded and not each.store and each.reuse >= 8


def misses(tree: Tree, loops: Sequence[Loop], each: Transfer, cached: Count, simd: Count) -> Count:
    """The share of a transfer that reaches DDR."""
    return np.where(is_cached(tree, loops, each), cached, np.where(_returns(tree, each), simd, 1))


def distance(each: Transfer, power: Count) -> Count:
    """What a transfer's jumps cost, beside one of a page. Near ones find their row of DDR open."""
    return np.minimum(each.jump / _PAGE_BYTES, _FARTHEST) ** power


@dataclass(frozen=True)
class Timing:
    """`cycles` in all, and what each of the `limits` alone would give."""

    cycles: Count
    limits: Mapping[str, Count]


def timing(tree: Tree, board: Board, constants: Constants, clock_mhz: Count) -> Timing:
    span = _block(tree.body, tree.threaded, constants)
    pipeline = np.maximum(span.busy, span.latency) if tree.threaded else span.total
    ddr = _ddr_ns(tree, board, constants) * clock_mhz / 1000
    # The slower of the two decides, but near a tie each also stalls the other.
    cycles = np.sqrt(np.sqrt(np.square(np.square(pipeline)) + np.square(np.square(ddr))))
    return Timing(cycles, {"busy": span.busy, "latency": span.latency, "ddr": ddr})


def _ddr_ns(tree: Tree, board: Board, c: Constants) -> Count:
    per_byte, total = 1e9 / (board.ddr_bytes_per_second * SUSTAINED), 0.0
    for each, loops in tree.transfers():
        jump = c["coarse_store_ns" if each.store else "coarse_load_ns"]
        time = each.bytes * (per_byte + jump * distance(each, c["coarse_distance"]) / each.run)
        if tree.threaded:
            time = time * misses(tree, loops, each, c["coarse_cache_miss"], c["coarse_simd_miss"])
        total = total + time
    return total


def _block(body: Sequence[Node], threaded: bool, c: Constants) -> Span:
    return in_turn([_node(node, threaded, c) for node in body], threaded)


def _node(node: Node, threaded: bool, c: Constants) -> Span:
    if isinstance(node, Step):
        beats = largest([each.width / LINE_BYTES for each in node.transfers], 1.0)
        return Span(beats, c["coarse_ddr_cycles"] if node.transfers else 0.0)
    if isinstance(node, Tasks):
        return side_by_side([_block(body, threaded, c) for body in node.bodies])
    if not isinstance(node, Loop):
        return Span(1.0)
    if node.staged:
        return overlap(node.trips, [_node(part, threaded, c) for part in node.body])
    body = _block(node.body, threaded, c)
    if node.kind in SPATIAL:
        return unrolled(node, body, threaded) if node.kind == "unrolled" else body
    if node.kind in ("grid", "thread"):
        return Span(node.trips * body.busy, body.latency)
    turn = c["coarse_loop_cycles"] * (node.trips > 1)
    if threaded:  # one work-item's iterations never overlap
        return Span(node.trips * body.busy, node.trips * (body.latency + turn))
    if node.kind == "sequential":
        return Span(node.trips * body.total)
    interval = body.busy + body.fill
    if node.recurrence == "ram":
        interval = np.maximum(interval, RAM_RECURRENCE)
    elif node.recurrence == "float":
        wait = c["coarse_recurrence_cycles"] * (node.trips > 1)
        interval = np.maximum(interval, wait)
    if node.shifts:  # the register cannot move on while a loop still reads it
        interval = interval + body.latency * has_rolled_loop(node.body)
    return Span(node.trips * interval, body.latency + turn)
