"""Linear layers on FlexASR. Each row is a timestep, and each PE makes a quarter of the outputs."""

from collections import abc
from itertools import product
from typing import ClassVar

from accc.runtime.ila.datapath import WORD
from accc.runtime.ila.language import Dot
from accc.runtime.numbers.adaptivfloat import FIXED_FRACTION
from accc.runtime.offload.flexasr import layout, numbers
from accc.runtime.offload.flexasr.layout import PES
from accc.runtime.offload.routine import HOST
from accc.scheduling import shoehorn
from accc.scheduling.cosma import Option
from accc.targets.distribution import Distribution
from accc.targets.offload import tiles
from accc.targets.offload.flexasr import common
from accc.targets.offload.flexasr.common import GROUP, ONE, STEPS, FlexasrMapping, Region, configure
from accc.targets.offload.mapping import Driver, Layer, Placement, arranged, part
from accc.targets.offload.tiles import Loops

_X, _Y = 0, 3
_BIAS_VECTOR = 192  # a PE's inputs lie before it, and its biases from it on
_MOST_GAIN = 4  # how far the result's exponents may exceed a product's, before int32 sums wrap


def _registers(x: int, w: int, bias: int, y: int) -> tuple[tuple[int, int, int, int], int]:
    """Biases that the registers can hold, and the power of two that results are smaller by.

    A linear layer commutes with scaling, so the host's formats may have any bias.
    """
    held_x, held_w = common.clipped(x), common.clipped(w)
    while not 0 <= (result := y - (x - held_x) - (w - held_w)) <= 7:
        step = -1 if result > 7 else 1
        if 0 <= held_x + step <= 7:
            held_x += step
        elif 0 <= held_w + step <= 7:
            held_w += step
        else:
            break
    scale = x - held_x + w - held_w
    return (held_x, held_w, common.clipped(bias - scale), common.clipped(y - scale)), scale


class Linear(FlexasrMapping):
    operation: ClassVar[str] = "linear"
    multiples: ClassVar[abc.Mapping[str, int]] = {"inputs": WORD, "outputs": GROUP}
    limits: ClassVar[abc.Mapping[str, int]] = {"inputs": _BIAS_VECTOR * WORD, "outputs": 63 * GROUP}

    def refusal(self, layer: Layer) -> str | None:
        return (
            None if self._front(layer, False, False) else "its buffers are too small for one tile"
        )

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        x, w, bias, y = map(common.covering, ranges)
        bias = bias if ranges[2].largest else y
        y, w = max(y, bias - 7), max(w, y - x - _MOST_GAIN)
        held, scale = _registers(x, w, bias, y)
        return common.spelled(x, w, held[2] + scale, held[3] + scale)

    def _problem(self, layer: Layer, x_stays: bool, y_stays: bool) -> tuple[shoehorn.Problem, int]:
        """The problem, and the room that a last block's missing rows take on top of its answer."""
        m, n, k = layer["rows"], layer["outputs"], layer["inputs"]
        extents = {"m": m, "n": n, "k": k}
        x, y = int(not x_stays), int(not y_stays)
        problem = shoehorn.Problem(
            (("m", m), ("n", n)),
            (("k", k),),
            (tiles.operand(extents, "nk", 1, 1), *[tiles.operand(extents, "mk", 1, 0)] * x),
            (tiles.operand(extents, "n", 1, 2),),
            accumulator_width=y,
            result_width=0,
            store_width=y,
            multiples=(("m", STEPS), ("n", GROUP), ("k", k)),
            spills=False,
        )
        return problem, -m % STEPS * (k * x + n * y)

    @property
    def _memories(self) -> tuple[int, ...]:
        biases = (layout.INPUT_VECTORS - _BIAS_VECTOR) * GROUP
        return self.buffer_bytes, PES * self.weight_bytes, biases

    def _front(self, layer: Layer, x_stays: bool, y_stays: bool) -> list[Option]:
        stays = {_X: x_stays, _Y: y_stays}
        shapes = {_X: layer.shapes[0], _Y: layer.result}
        resident = frozenset(tensor for tensor in stays if stays[tensor])
        room = self.buffer_bytes - sum(self.resident_bytes(shapes[tensor]) for tensor in resident)
        if room < 0:
            return []
        problem, slack = self._problem(layer, x_stays, y_stays)
        search = tiles.search(problem, self._memories)
        points = zip((search.space + slack).tolist(), search.traffic.tolist(), strict=True)
        return [Option(resident, space, traffic) for space, traffic in points if space <= room]

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        return [x for stays in product((False, True), repeat=2) for x in self._front(layer, *stays)]

    def _placed(self, layer: Layer, placement: Placement) -> tuple[shoehorn.Problem, list[int]]:
        """The problem, and the memories that its buffers may take."""
        stays = (placement.address(tensor) is not None for tensor in (_X, _Y))
        problem, slack = self._problem(layer, *stays)
        return problem, [placement.space - slack, *self._memories[1:]]

    def tile(self, layer: Layer, placement: Placement) -> Loops:
        problem, sizes = self._placed(layer, placement)
        return Loops.of(tiles.best(problem, self._memories, sizes[0]))

    def traffic(self, layer: Layer, placement: Placement, loops: Loops) -> int:
        return loops.tiling(*self._placed(layer, placement)).traffic

    def lower(self, layer: Layer, driver: Driver) -> None:
        placement, (m, n), k = driver.placement, layer.result, layer["inputs"]
        at = {tensor: placement.address(tensor) for tensor in (_X, _Y)}
        problem, sizes = self._placed(layer, placement)
        tiling = driver.loops.tiling(problem, sizes)
        x, y = Region(at[_X] or 0, k), Region(at[_Y] or 0, n)
        if _X in placement.crossing:
            x.send_blocks(driver, driver.operands[0])
        _Tiles(layer, driver, problem, tiling, x, y).run()
        if _Y in placement.crossing:
            blocks = driver.allocate(HOST, "uint8", m + -m % STEPS, n)
            y.receive(driver, blocks)
            driver.write(driver.result, part(blocks, range(m)))
        roles = [role for role, tensor in (("input", _X), ("output", _Y)) if at[tensor] is not None]
        driver.schedule += f"; {' and '.join(roles)} on chip" * bool(roles)

    def specify(self, layer: Layer, driver: Driver) -> None:
        (x, w, bias), (m, n), k = driver.operands, layer.result, layer["inputs"]
        b_x, b_w, b_bias, b_y = _registers(*common.biases_of(layer))[0]
        rows, columns, depth = (m, 0, 1), (n, 0, 1), (k, 1, 1)
        pair = arranged(x, rows, ONE, depth), arranged(w, ONE, columns, depth)
        total = Dot(numbers.INTEGER(pair[0]), numbers.INTEGER(pair[1]), (2,), "int32")
        added = numbers.fixed(arranged(bias, ONE, columns, ONE), b_bias)
        y = numbers.finished(total, FIXED_FRACTION - b_x - b_w, added)
        y = numbers.ENCODE(y.max(0) if layer.options["relu"] else y, b_y)
        driver.write(arranged(driver.result, rows, (n, 1, 1), ONE), y)

    def examples(self) -> abc.Sequence[Layer]:
        shapes = (2, 16), (64, 16), (64,)
        return [Layer("linear", shapes, {"relu": True}, common.spelled(4, 1, 2, 5))]


class _Tiles:
    """Follows a tiling. The input's buffer comes first in the workspace, and then the output's."""

    def __init__(
        self,
        layer: Layer,
        driver: Driver,
        problem: shoehorn.Problem,
        tiling: shoehorn.Tiling,
        x: Region,
        y: Region,
    ) -> None:
        self._layer, self._driver, self._problem, self._tiling = layer, driver, problem, tiling
        self._k, self._step = layer["inputs"], tiling.steps.get("n", layer["outputs"])
        self._x, self._y = x, y
        whole = {dim: range(size) for dim, size in problem.extents.items()}
        self._held = dict.fromkeys(("x", "w", "bias", "y"), whole)

    def run(self) -> None:
        driver, problem = self._driver, self._problem
        events = list(tiles.walk(problem, self._tiling))
        staged = len(problem.inputs) == 2
        rows = max(len(box["m"]) for what, box in events if what == 1) if staged else 0
        first = driver.placement.workspace
        second = first + common.region_bytes(rows, self._k)
        relu = [(layout.RELU, 0, 0)] * bool(self._layer.options["relu"])
        for pe in range(PES):
            common.load_program(driver, pe, [(layout.DEQUEUE, 0, 0), *relu, (layout.EMIT, 0, 0)])
        if self._tiling.hoisted:
            self._send_bias(self._held["bias"])
        for what, box in events:
            if what == 0:
                self._send_weights(box)
            elif what == problem.output:
                if not self._tiling.hoisted:
                    self._send_bias(box)
                if problem.store_width:
                    self._y, self._held["y"] = Region(second, len(box["n"])), box
            elif what == 1:
                self._x, self._held["x"] = Region(first, self._k), box
                self._x.send(driver, part(driver.operands[0], box["m"]))
            elif what == tiles.COMPUTE:
                self._compute(box["m"], box["n"], 2 + len(relu))
            elif problem.store_width:
                self._y.receive(driver, part(driver.result, box["m"], box["n"]))

    def _shares(self, n: range) -> abc.Iterator[tuple[int, int, range]]:
        """Each PE, how many vectors of outputs it has before them, and its outputs of a tile."""
        for piece in tiles.pieces(n, self._step):
            for pe, share in enumerate(tiles.pieces(piece, len(piece) // PES)):
                yield pe, (piece.start - n.start) // GROUP, share

    def _send_weights(self, box: tiles.Box) -> None:
        self._held["w"], inputs = box, self._k // WORD
        for pe, before, share in self._shares(box["n"]):
            shape = len(share) // WORD, inputs, WORD, WORD
            axes = (shape[0], 0, WORD), (inputs, 1, WORD), (WORD, 0, 1), (WORD, 1, 1)
            blocks = arranged(part(self._driver.operands[1], share), *axes)
            self._driver.write(common.in_pe("weights", pe, before * self._k, *shape), blocks)

    def _send_bias(self, box: tiles.Box) -> None:
        self._held["bias"] = box
        for pe, before, share in self._shares(box["n"]):
            target = common.in_pe("inputs", pe, _BIAS_VECTOR + before, len(share))
            self._driver.write(target, part(self._driver.operands[2], share))

    def _compute(self, m: range, n: range, length: int) -> None:
        driver, held, inputs, outputs = self._driver, self._held, self._k // WORD, len(n) // GROUP
        b_x, b_w, b_bias, b_y = _registers(*common.biases_of(self._layer))[0]
        skipped = {name: (n.start - held[name]["n"].start) // GROUP for name in ("w", "bias", "y")}
        manager = {"b_weight": b_w, "b_bias": b_bias, "b_input": b_x, "inputs": inputs}
        manager |= {
            "base_weight": skipped["w"] * self._k,
            "base_bias": _BIAS_VECTOR + skipped["bias"],
        }
        for pe in range(PES):
            configure(driver, layout.CORE, pe, valid=1, use_bias=1, managers=1, outputs=outputs)
            configure(driver, layout.MANAGERS[0], pe, **manager)
            unit = {"b": b_y, "length": length, "output_base": skipped["y"] * PES + pe * outputs}
            configure(driver, layout.ACTIVATION, pe, valid=1, outputs=outputs, **unit)
        x, y = self._x.from_row(m.start - held["x"]["m"].start), self._y
        common.set_regions(driver, x, y.from_row(m.start - held["y"]["m"].start))
        sizes = {"vectors1": inputs, "vectors2": y.columns // WORD, "steps1": len(m)}
        common.start(driver, layout.CONTROL, region2=1, **sizes)
