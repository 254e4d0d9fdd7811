"""The systolic engine as numbers: its knobs, a layer's tiling on it, and their trees.

The trees here are what `read_tree` finds in the engine's nests, with loops flattened, so that the
coarse model can judge a whole space of engines without building any IR.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.scheduling.fpga.tree import (
    RAM_RECURRENCE,
    Count,
    Loop,
    Memory,
    Step,
    Tasks,
    Transfer,
    Tree,
    Use,
)

# Words in each channel: one RAM block deep.
CHANNEL_DEPTH = 512
SUM_BYTES = 4
# A phase of fewer cycles loses too much to filling the pipeline.
_LONG_PHASE = 2048
# Words that a loader should find side by side.
_BURST_WORDS = 4
_LETTERS = {"a": "a_depth", "b": "b_depth", "s": "sums", "v": "vector"}


def ceil_div(a: Count, b: Count) -> Count:
    return np.ceil(a / b)


@dataclass(frozen=True)
class Design:
    """`rows` by `columns` dot products of `lanes`, each with room for `sums` partial sums.

    Each row has a double buffer of `a_depth` words, and each column one of `b_depth`. The kernels
    beside the engine work on up to `vector` elements a cycle.
    """

    rows: Count
    columns: Count
    lanes: Count
    a_depth: Count
    b_depth: Count
    sums: Count
    vector: Count = 1

    @property
    def id(self) -> str:
        tail = "".join(f"-{letter}{getattr(self, key)}" for letter, key in _LETTERS.items())
        return f"{self.rows}x{self.columns}x{self.lanes}{tail}"

    @staticmethod
    def knobs_of(id: str) -> dict[str, int]:
        """The knobs that an ID fixes; "best" fixes none."""
        array, *rest = id.split("-")
        sizes = map(int, re.findall("[0-9]+", array))
        knobs = dict(zip(("rows", "columns", "lanes"), sizes, strict=False))
        return knobs | {_LETTERS[part[0]]: int(part[1:]) for part in rest}

    @property
    def knobs(self) -> tuple[Count, ...]:
        return tuple(vars(self).values())

    def take(self, which: Any) -> "Design":
        return Design(*(knob[which] if np.ndim(knob) else knob for knob in self.knobs))


@dataclass(frozen=True)
class Operand:
    """`share` of it is not padding. It lies `reach` elements in a row, and rows `pitch` apart."""

    share: float
    reach: int
    pitch: int


@dataclass(frozen=True)
class Layer:
    """`batch` matrix products of `m` by `n`, each over `taps` times `depth`.

    Operands have `width` bytes. For each result, the epilogue reads `extra_widths` and writes
    `result_width`; a row of results is `result_pitch` elements from the next.
    """

    batch: int
    m: int
    n: int
    taps: int
    depth: int
    a: Operand
    b: Operand
    width: int
    extra_widths: tuple[int, ...]
    result_width: int
    result_pitch: int

    def words(self, lanes: Count) -> Count:
        return self.taps * ceil_div(self.depth, lanes)


@dataclass(frozen=True)
class Candidate:
    """One of Shoehorn's tilings. With `keeps`, the outer loop's operand stays on chip."""

    m: int
    n: int
    n_outer: bool
    keeps: bool


@dataclass(frozen=True)
class Tiling:
    """Tiles of `m` by `n` results, and `k` words of the reduction."""

    m: Count
    n: Count
    k: Count
    n_outer: bool


def fit_candidate(candidate: Candidate, layer: Layer, design: Design) -> Tiling:
    """The candidate in whole blocks of the array, cut down to the design's buffers."""
    sides = [
        (candidate.m, layer.m, design.rows, design.a_depth),
        (candidate.n, layer.n, design.columns, design.b_depth),
    ]
    if candidate.n_outer:
        sides.reverse()
    words = layer.words(design.lanes)
    least = words if candidate.keeps else np.minimum(words, _BURST_WORDS)

    def blocks(side: int, wanted: Count, room: Count) -> Count:
        """Tiles are made equal, which costs no traffic."""
        _, extent, size, depth = sides[side]
        count = np.maximum(np.minimum(wanted, np.floor(np.minimum(room, depth / least))), 1)
        total = ceil_div(extent, size)
        return ceil_div(total, ceil_div(total, count))

    outer = blocks(0, ceil_div(sides[0][0], sides[0][2]), design.sums)
    # The inner tile is free to grow: until sums can interleave, and phases are long.
    wanted = np.maximum(ceil_div(sides[1][0], sides[1][2]), ceil_div(RAM_RECURRENCE, outer))
    wanted = np.maximum(wanted, ceil_div(_LONG_PHASE, outer * words))
    if candidate.keeps:  # or loading the kept tile would outlast the phase that hides it
        wanted = np.maximum(wanted, sides[0][2])
    inner = blocks(1, wanted, design.sums / outer)
    most = np.floor(np.minimum(sides[0][3] / outer, sides[1][3] / inner))
    k = ceil_div(words, ceil_div(words, most))
    m, n = (inner, outer) if candidate.n_outer else (outer, inner)
    return Tiling(m * design.rows, n * design.columns, k, candidate.n_outer)


@dataclass(frozen=True)
class Work:
    """Cycles that each part of the engine needs for a layer, were it never kept waiting."""

    a_words: Count
    b_words: Count
    steps: Count
    result_words: Count
    tiles: Count
    phases: Count


def work_of(layer: Layer, design: Design, tiling: Tiling) -> Work:
    words = layer.words(design.lanes)
    down, across = ceil_div(layer.m, tiling.m), ceil_div(layer.n, tiling.n)
    slices = ceil_div(words, tiling.k)
    a_times = across if tiling.n_outer else np.where(slices == 1, 1, across)
    b_times = np.where(slices == 1, 1, down) if tiling.n_outer else down
    columns = ceil_div(layer.n, design.columns) * layer.batch
    tiles = layer.batch * down * across
    return Work(
        a_words=layer.batch * layer.m * words * a_times,
        b_words=layer.batch * layer.n * words * b_times,
        steps=ceil_div(layer.m, design.rows) * columns * words,
        result_words=layer.m * columns,
        tiles=tiles,
        phases=tiles * slices,
    )


def layer_tree(layer: Layer, design: Design, tiling: Tiling) -> Tree:
    work, word = work_of(layer, design, tiling), design.lanes * layer.width
    slices = work.phases / work.tiles
    words = layer.words(design.lanes) / slices

    def loader(operand: Operand, count: Count, rows: Count) -> tuple[Loop]:
        run = np.maximum(np.minimum(words * design.lanes, operand.reach), design.lanes)
        run = np.where(run >= operand.pitch, run * rows, run) * layer.width
        load = Transfer(False, count * word * operand.share, run, operand.pitch * layer.width, word)
        return (Loop("pipelined", count, (Step(transfers=(load,)),)),)

    def results(store: bool, width: int) -> Transfer:
        run = np.where(tiling.n >= layer.result_pitch, tiling.m * layer.n, tiling.n) * width
        total, jump = layer.batch * layer.m * layer.n * width, layer.result_pitch * width
        return Transfer(store, total, run, jump, design.columns * width)

    def beats(count: Count) -> Loop:
        return Loop("pipelined", count, (Step(),))

    moves = (*(results(False, x) for x in layer.extra_widths), results(True, layer.result_width))
    filling = beats(np.maximum(work.a_words, work.b_words) / work.phases)
    blocks = beats(work.steps / (work.phases * words))
    phase = filling, Loop("pipelined", words, (blocks,), recurrence="ram")
    tile = Loop("pipelined", slices, phase, staged=True), beats(work.result_words / work.tiles)
    tasks = (
        loader(layer.a, work.a_words, tiling.m),
        loader(layer.b, work.b_words, tiling.n),
        (Loop("pipelined", work.tiles, tile, staged=True),),
        (Loop("pipelined", work.result_words, (Step(transfers=moves),)),),
    )
    return Tree((Tasks(tasks),))


def circuit_tree(design: Design, width: int) -> Tree:
    """The hardware that all layers share, for operands of `width` bytes. Epilogues come on top."""
    rows, columns, word = design.rows, design.columns, design.lanes * width
    cells = rows * columns
    memories = (
        Memory(False, 8 * word, 2 * design.a_depth, rows),
        Memory(False, 8 * word, 2 * design.b_depth, columns),
        Memory(False, 8 * SUM_BYTES, 2 * design.sums, cells),
        Memory(True, 8 * word, 2, cells),  # both operands, on their way to the next cell
    )
    kinds = ("float_multiply", "float_add") if width > 1 else ("narrow_multiply", "logic")
    uses = (
        *(Use(0, True), Use(1, True), Use(0, False, rows), Use(1, False, columns)),
        *(Use(2, False, cells), Use(2, True, cells), Use(2, False, columns)),
    )

    def task(step: Step) -> tuple[Loop]:
        return (Loop("pipelined", 2, (Loop("pipelined", 2, (step,)),)),)

    load = Step(transfers=(Transfer(False, word, word, word, word),))
    store = Step(transfers=(Transfer(True, word, word, word, columns * width),))
    array = Step(dict.fromkeys(kinds, cells * design.lanes), uses=uses)
    channels = tuple(Memory(False, 8 * x, CHANNEL_DEPTH) for x in (word, word, columns * SUM_BYTES))
    return Tree((Tasks(tuple(map(task, (load, load, array, store)))),), memories, channels)
