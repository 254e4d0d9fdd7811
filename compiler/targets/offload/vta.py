"""Linear layers on VTA: int8 products, an int32 bias, and requantisation in its ALU."""

import math
from collections import abc
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

from accc.runtime.ila.language import Bytes, Dot, Tile
from accc.runtime.numbers.spec import Spec
from accc.runtime.offload import vta
from accc.runtime.offload.routine import geometry
from accc.runtime.offload.vta import BLOCK, DRAM
from accc.scheduling import shoehorn
from accc.scheduling.cosma import Option
from accc.targets.distribution import Distribution
from accc.targets.offload import tiles
from accc.targets.offload.mapping import Accelerator, Driver, Layer, Mapping, Placement, arranged
from accc.targets.offload.tiles import Loops

_INPUT, _WEIGHTS, _SUMS = range(3)
_LARGEST_IMMEDIATE = (1 << 15) - 1
# The Xilinx design reads a shift's distance as five signed bits.
_LONGEST_SHIFT = 15
_MOST_DROPPED_BITS = 30
# VTA's own simulator takes address 0 for a null pointer.
_FIRST_ADDRESS = 4096


def _rescaling(layer: Layer) -> tuple[int, int, int]:
    """Sums become results by a shift, a multiplier and a rounding shift, none of which can wrap.

    The multiplier is 1 for the formats that `Linear.numbers` chooses.
    """
    x, w, _, y = (Spec.parse(number).step for number in layer.numbers)
    dropped = -math.log2(x * w / y)
    if 0.5 < dropped < _MOST_DROPPED_BITS + 0.5 and abs(dropped - round(dropped)) < 1e-7:
        return 0, 1, round(dropped)
    before = min(max(math.floor(dropped) - 7, 0), 31)
    after = min(max(14 - math.floor(before - dropped), 1), 31)
    return before, min(round(x * w / y * 2.0 ** (before + after)), _LARGEST_IMMEDIATE), after


@dataclass(frozen=True)
class Linear(Mapping):
    """`memories` are the bytes of the accumulators, the inputs and the weights."""

    memories: tuple[int, int, int]
    operation: ClassVar[str] = "linear"
    multiples: ClassVar[abc.Mapping[str, int]] = {"inputs": BLOCK, "outputs": BLOCK}
    # Sums of int8 products stay within int32, and DRAM strides within their field.
    limits: ClassVar[abc.Mapping[str, int]] = {"inputs": 1 << 16, "outputs": 1 << 19}

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        int8 = Spec("int", 8)
        x, y = (int8.covering(each.clip(127) * each.headroom) for each in (ranges[0], ranges[3]))
        # Weights that are tiny beside the bias must not leave it without room.
        w = int8.covering(max(ranges[1].largest, ranges[2].largest / x.step * 2.0**-23))
        # The hardware has no multiplier, so the weights' scale makes the rescaling a shift.
        dropped = min(math.floor(math.log2(y.step / (x.step * w.step))), _MOST_DROPPED_BITS)
        if dropped < 1:
            y, dropped = Spec.parse(str(replace(y, parameter=2 * x.step * w.step))), 1
        w = replace(w, parameter=y.step / x.step / 2**dropped)
        return str(x), str(w), str(Spec("int", 32, x.step * w.step)), str(y)

    def describe(self, layer: Layer) -> dict[str, Any]:
        return {"formats": super().describe(layer)["formats"] | {"accumulator": layer.numbers[2]}}

    def _problem(self, layer: Layer) -> shoehorn.Problem:
        extents = {"m": layer["rows"], "n": layer["outputs"], "k": layer["inputs"]}
        return shoehorn.Problem(
            (("m", extents["m"]), ("n", extents["n"])),
            (("k", extents["k"]),),
            (tiles.operand(extents, "mk", 1, 1), tiles.operand(extents, "nk", 1, 2)),
            (tiles.operand(extents, "n", 4, 0),),
            accumulator_width=4 if _rescaling(layer)[1] == 1 else 8,  # with a copy, for `_scale`
            result_width=0,
            store_width=1,
            multiples=(("n", BLOCK), ("k", BLOCK)),
            spills=False,  # a store keeps only the low bytes
        )

    def _best(self, layer: Layer) -> shoehorn.Tiling:
        return tiles.best(self._problem(layer), self.memories, self.memories[0])

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        return [Option(frozenset(), 0, self._best(layer).traffic)]

    def tile(self, layer: Layer, placement: Placement) -> Loops:
        return Loops.of(self._best(layer))

    def traffic(self, layer: Layer, placement: Placement, loops: Loops) -> int:
        return loops.tiling(self._problem(layer), self.memories).traffic

    def lower(self, layer: Layer, driver: Driver) -> None:
        (x, w, bias), problem = driver.operands, self._problem(layer)
        tiling = driver.loops.tiling(problem, self.memories)
        m, n, k = layer["rows"], layer["outputs"] // BLOCK, layer["inputs"] // BLOCK
        blocks = arranged(w, (n, 0, BLOCK), (k, 1, BLOCK), (BLOCK, 0, 1), (BLOCK, 1, 1))
        driver.allocate(DRAM, "uint8", _FIRST_ADDRESS)
        places = []
        for tile in (x, blocks, bias):
            places.append(driver.allocate(DRAM, str(tile.format), *geometry(tile)[1]))
            driver.write(places[-1], tile)
        result = driver.allocate(DRAM, "int8", m, n * BLOCK)
        program = _LinearProgram(layer, [*places, result], tiling.hoisted, self.memories[0])
        for event in tiles.walk(problem, tiling):
            program.follow(event)
        program.send(driver)
        driver.write(driver.result, result)

    def specify(self, layer: Layer, driver: Driver) -> None:
        (x, w, bias), (m, n), k = driver.operands, layer.result, layer["inputs"]
        before, multiplier, after = _rescaling(layer)
        rows, columns, depth, one = (m, 0, 1), (n, 0, 1), (k, 1, 1), (1, None, 0)
        total = Dot(arranged(x, rows, one, depth), arranged(w, one, columns, depth), (2,), "int32")
        y = (total + arranged(bias, one, columns, one)) >> before
        if multiplier != 1:
            y = y.min(_LARGEST_IMMEDIATE).max(-_LARGEST_IMMEDIATE) * multiplier
        y = ((y >> after - 1) + 1) >> 1
        y = y.min(127).max(0 if layer.options["relu"] else -128)
        driver.write(arranged(driver.result, rows, (n, 1, 1), one), y.cast("int8"))

    def examples(self) -> abc.Sequence[Layer]:
        numbers = "int8*0.05", "int8*0.01", "int32*0.0005", "int8*0.256"
        return [
            Layer("linear", ((m, k), (n, k), (n,)), {"relu": relu}, numbers)
            for m, n, k, relu in ((2, 16, 32, False), (1, 32, 16, True))
        ]


class _Program:
    """Instructions, and the micro-ops that they use."""

    def __init__(self) -> None:
        self._instructions: list[dict[str, int]] = []
        self._table: list[int] = []
        self._in_table: dict[tuple[int, ...], int] = {}
        self._on_chip: dict[tuple[int, ...], int] = {}
        self._free = 0

    def move(
        self, opcode: int, kind: int, sram: int, dram: int, y: int, x: int, pitch: int
    ) -> None:
        fields = {"sram": sram, "dram": dram, "y_size": y, "x_size": x, "x_stride": pitch}
        self._instructions.append({"opcode": opcode, "type": kind, **fields})

    def compute(
        self,
        opcode: int,
        uops: abc.Sequence[tuple[int, int, int]],
        outer: int,
        inner: int,
        **fields: int,
    ) -> None:
        """Micro-ops are (dst, src, wgt). They are loaded when first needed."""
        words = tuple(dst | src << 11 | wgt << 22 for dst, src, wgt in uops)
        if words not in self._on_chip:
            if self._free + len(words) > vta.UOPS:
                self._on_chip, self._free = {}, 0
            if words not in self._in_table:
                self._in_table[words] = len(self._table)
                self._table += words
            self._on_chip[words] = self._free
            self.move(vta.LOAD, vta.UOP, self._free, self._in_table[words], 1, *[len(words)] * 2)
            self._free += len(words)
        # A loop of one step needs no factor, and its factor might not fit.
        idle = ("_out",) * (outer == 1) + ("_in",) * (inner == 1)
        fields = {name: value for name, value in fields.items() if not name.endswith(idle)}
        begin = self._on_chip[words]
        loops = {"uop_begin": begin, "uop_end": begin + len(words), "iter_out": outer}
        self._instructions.append({"opcode": opcode, **loops, "iter_in": inner, **fields})

    def send(self, driver: Driver) -> None:
        table = driver.allocate(DRAM, "uint8", 4 * len(self._table))
        packed = b"".join(word.to_bytes(4, "big") for word in reversed(self._table))
        driver.write(table, Bytes(packed.hex(), len(packed)))
        for fields in _serialised([*self._instructions, {"opcode": vta.FINISH}]):
            if (fields["opcode"], fields.get("type")) == (vta.LOAD, vta.UOP) and "dram" in fields:
                fields["dram"] += geometry(table)[0] // 4
            assert all(0 <= value < 1 << vta.FIELDS[name][1] for name, value in fields.items())
            driver.issue(word=sum(value << vta.FIELDS[name][0] for name, value in fields.items()))


def _queue(fields: abc.Mapping[str, int]) -> int:
    loads = fields["opcode"] == vta.LOAD and fields["type"] in (vta.INP, vta.WGT)
    return 0 if loads else 2 if fields["opcode"] == vta.STORE else 1


def _serialised(instructions: abc.Sequence[dict[str, int]]) -> list[dict[str, int]]:
    """With a token wherever the queue changes, so that the hardware keeps the program's order."""
    chain = [instructions[0]]
    for fields in instructions[1:]:
        if abs(_queue(fields) - _queue(chain[-1])) == 2:  # tokens pass through the compute queue
            chain.append({"opcode": vta.LOAD, "type": vta.UOP})
        chain.append(fields)
    for first, second in pairwise(chain):
        if _queue(first) < _queue(second):
            first["push_next"] = second["pop_prev"] = 1
        elif _queue(first) > _queue(second):
            first["push_prev"] = second["pop_next"] = 1
    return chain


class _LinearProgram(_Program):
    """Each buffer holds its box row by row, from entry 0. The bias ends the accumulators."""

    def __init__(self, layer: Layer, places: abc.Sequence[Tile], hoisted: bool, room: int) -> None:
        super().__init__()
        self._layer, self._hoisted, self._end = layer, hoisted, room // (4 * BLOCK)
        sizes = BLOCK, BLOCK * BLOCK, 4 * BLOCK, BLOCK
        self._x, self._w, self._bias, self._y = (
            geometry(tile)[0] // size for tile, size in zip(places, sizes, strict=True)
        )
        self._n, self._k = layer["outputs"] // BLOCK, layer["inputs"] // BLOCK
        self._held: dict[int, tiles.Box] = {}
        if hoisted:
            self._load_bias(range(self._n))

    def _load_bias(self, n: range) -> None:
        self.move(vta.LOAD, vta.ACC, self._end - len(n), self._bias + n.start, 1, len(n), len(n))

    def follow(self, event: tiles.Event) -> None:
        m = event.box["m"]
        n, k = (range(event.box[d].start // BLOCK, event.box[d].stop // BLOCK) for d in "nk")
        self._held[event.what] = {"m": m, "n": n, "k": k}
        if event.what in (_INPUT, _WEIGHTS):
            kind, base, rows = (
                (vta.INP, self._x, m) if event.what == _INPUT else (vta.WGT, self._w, n)
            )
            first = base + rows.start * self._k + k.start
            self.move(vta.LOAD, kind, 0, first, len(rows), len(k), self._k)
        elif event.what == _SUMS:
            self.compute(vta.GEMM, [(0, 0, 0)], 1, len(m) * len(n), reset=1, dst_in=1)
        elif event.what == tiles.COMPUTE:
            self._multiply(m, n, k)
        else:
            self._finish(m, n)

    def _multiply(self, m: range, n: range, k: range) -> None:
        x, w, y = (self._held[what] for what in (_INPUT, _WEIGHTS, _SUMS))
        dst = y["m"].index(m.start) * len(y["n"]) + y["n"].index(n.start)
        src = x["m"].index(m.start) * len(x["k"]) + x["k"].index(k.start)
        wgt = w["n"].index(n.start) * len(w["k"]) + w["k"].index(k.start)
        factors = {"dst_out": len(y["n"]), "src_out": len(x["k"]), "wgt_in": len(w["k"])}
        uops = [(dst, src + i, wgt + i) for i in range(len(k))]
        self.compute(vta.GEMM, uops, len(m), len(n), dst_in=1, **factors)

    def _finish(self, m: range, n: range) -> None:
        if not self._hoisted:
            self._load_bias(n)
        bias = self._end - (self._n - n.start if self._hoisted else len(n))
        factors = {"dst_out": len(n), "dst_in": 1, "src_in": 1}
        self.compute(vta.ALU, [(0, bias, 0)], len(m), len(n), op=vta.ADD, **factors)
        count, (before, multiplier, after) = len(m) * len(n), _rescaling(self._layer)
        if multiplier != 1:
            self._shift(count, before)
            self._apply(count, (vta.MIN, _LARGEST_IMMEDIATE), (vta.MAX, -_LARGEST_IMMEDIATE))
            self._scale(count, multiplier)
        self._shift(count, after - 1)
        self._apply(count, (vta.ADD, 1), (vta.SHR, 1), (vta.MIN, 127))
        self._apply(count, (vta.MAX, 0 if self._layer.options["relu"] else -128))
        first = self._y + m.start * self._n + n.start
        self.move(vta.STORE, vta.OUT, 0, first, len(m), len(n), self._n)

    def _apply(self, count: int, *steps: tuple[int, int]) -> None:
        """ALU operations with immediates, on the first `count` accumulators."""
        for op, imm in steps:
            self.compute(
                vta.ALU, [(0, 0, 0)], 1, count, op=op, use_imm=1, imm=imm & 0xFFFF, dst_in=1
            )

    def _shift(self, count: int, distance: int) -> None:
        parts = tiles.pieces(range(distance), _LONGEST_SHIFT)
        self._apply(count, *((vta.SHR, len(part)) for part in parts))

    def _scale(self, count: int, multiplier: int) -> None:
        """By doubling and adding, from a copy in the next `count` accumulators."""

        def add(target: int, source: int) -> None:
            self.compute(vta.ALU, [(target, source, 0)], 1, count, op=vta.ADD, dst_in=1, src_in=1)

        self.compute(vta.GEMM, [(count, 0, 0)], 1, count, reset=1, dst_in=1)
        add(count, 0)
        for bit in f"{multiplier:b}"[1:]:
            add(0, 0)
            if bit == "1":
                add(0, count)
        if not multiplier:
            self._apply(count, (vta.MIN, 0), (vta.MAX, 0))


def accelerator(settings: abc.Mapping[str, Any]) -> Accelerator:
    weights, inputs, sums = (settings[f"{x}_buffer"] for x in ("weight", "input", "accumulator"))
    return Accelerator(vta.vta(weights, inputs, sums), [Linear((sums, inputs, weights))])
