"""An LSTM on FlexASR. Manager 0 multiplies the input, and manager 1 the hidden state."""

from collections import abc
from typing import ClassVar

from accc.runtime.ila.datapath import WORD
from accc.runtime.ila.language import Dot, Splat, Tile, Vector
from accc.runtime.numbers.adaptivfloat import FIXED_FRACTION
from accc.runtime.offload.flexasr import layout, numbers
from accc.runtime.offload.flexasr.layout import ADD, DEQUEUE, MULTIPLY, PES, SIGMOID, TANH
from accc.scheduling.cosma import Option
from accc.targets.distribution import Distribution
from accc.targets.offload import tiles
from accc.targets.offload.flexasr import common
from accc.targets.offload.flexasr.common import GROUP, ONE, STEPS, FlexasrMapping, Region, configure
from accc.targets.offload.mapping import Driver, Layer, Placement, arranged, part
from accc.targets.offload.tiles import Loops

_INPUT, _OUTPUT, _FORGET, _CELL = range(4)
_ORDER = _INPUT, _CELL, _FORGET, _OUTPUT  # in which the program takes the gates
_SMALLEST_STATE_BIAS, _LARGEST_STATE_BIAS = 2, 5


def _gate(register: int, function: int) -> list[tuple[int, int, int]]:
    both = (DEQUEUE, register, 0), (DEQUEUE, register + 1, 0)
    return [*both, (ADD, register, register + 1), (function, register, 0)]


_PROGRAM = (
    *(*_gate(0, SIGMOID), *_gate(1, TANH), (MULTIPLY, 0, 1)),
    *(*_gate(1, SIGMOID), (layout.LOAD, 2, 0), (MULTIPLY, 1, 2), (ADD, 0, 1)),
    *((layout.STORE, 0, 0), (TANH, 0, 0)),
    *(*_gate(1, SIGMOID), (MULTIPLY, 0, 1), (layout.EMIT, 0, 0)),
)


class Lstm(FlexasrMapping):
    operation: ClassVar[str] = "lstm"
    multiples: ClassVar[abc.Mapping[str, int]] = {"inputs": WORD, "hidden": GROUP}

    def refusal(self, layer: Layer) -> str | None:
        inputs, hidden = layer["inputs"], layer["hidden"]
        if hidden * (inputs + hidden) > self.weight_bytes:
            return "the weights of this LSTM do not fit in its PEs"
        if inputs + 3 * hidden > layout.INPUT_VECTORS * WORD:
            return "the inputs, state and biases of this LSTM do not fit in its PEs"
        if STEPS * (inputs + hidden) > self.buffer_bytes:
            return "its global buffer is too small"
        return None

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        """One bias serves the hidden state and the cell. Beyond 8, a cell's size hardly matters."""
        given = [common.clipped(common.covering(values)) for values in ranges[:4]]
        state = min(max(common.covering(ranges[-1]), _SMALLEST_STATE_BIAS), _LARGEST_STATE_BIAS)
        return common.spelled(*given, state, state, state)

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        (steps, batch, inputs), hidden = layer.shapes[0], layer["hidden"]
        parameters = 4 * hidden * (inputs + hidden + 2)
        sequence = steps * (inputs + hidden) + (PES + 2) * hidden
        return [Option(frozenset(), STEPS * (inputs + hidden), parameters + batch * sequence)]

    @staticmethod
    def _most(layer: Layer, placement: Placement) -> int:
        return placement.space // (STEPS * (layer["inputs"] + layer["hidden"])) * STEPS

    def tile(self, layer: Layer, placement: Placement) -> Loops:
        return common.row_loops(layer["steps"], self._most(layer, placement))

    def lower(self, layer: Layer, driver: Driver) -> None:
        x, _, _, _, first_hidden, first_cell = driver.operands
        (steps, batch, inputs), hidden, placement = (
            layer.shapes[0],
            layer["hidden"],
            driver.placement,
        )
        shares = tiles.pieces(range(hidden), hidden // PES)
        for pe, share in enumerate(shares):
            self._set_up(layer, driver, pe, share)
        span = self._most(layer, placement)
        source = Region(placement.workspace, inputs)
        target = Region(placement.workspace + span * inputs, hidden)
        common.set_regions(driver, source, target)
        for sample in range(batch):
            for pe, share in enumerate(shares):
                driver.write(
                    common.in_pe("inputs", pe, inputs // WORD, hidden), part(first_hidden, sample)
                )
                driver.write(
                    common.in_pe("state", pe, 0, len(share)), part(first_cell, sample, share)
                )
            # The PEs keep the state, so a long sequence can go through in parts.
            for times in common.row_tiles(driver, steps, span, STEPS):
                source.send(driver, part(x, times, sample))
                sizes = {
                    "vectors1": inputs // WORD,
                    "vectors2": hidden // WORD,
                    "steps1": len(times),
                }
                common.start(driver, layout.CONTROL, rnn=1, region2=1, **sizes)
                target.receive(driver, part(driver.result, times, sample))
            for pe, share in enumerate(shares):
                driver.write(
                    part(driver.result, steps, sample, share),
                    common.in_pe("state", pe, 0, len(share)),
                )

    def _set_up(self, layer: Layer, driver: Driver, pe: int, share: range) -> None:
        """A PE's inputs are x, h, the biases, and zeros for the bias that manager 1 must add."""
        _, w, r, bias, _, _ = driver.operands
        b_x, b_w, b_r, b_bias, b_state, _, _ = common.biases_of(layer)
        inputs, hidden, outputs = (
            layer["inputs"] // WORD,
            layer["hidden"] // WORD,
            len(share) // WORD,
        )
        biases, zeros, second = inputs + hidden, inputs + 2 * hidden, hidden * inputs * WORD
        for position, gate in enumerate(_ORDER):
            for matrix, vectors, base in ((w, inputs, 0), (r, hidden, second)):
                place = common.in_pe("weights", pe, base, outputs, 4, vectors, WORD, WORD)
                axes = (outputs, 0, WORD), (vectors, 1, WORD), (WORD, 0, 1), (WORD, 1, 1)
                driver.write(
                    part(place, range(outputs), position),
                    arranged(part(matrix, gate, share), *axes),
                )
            place = part(
                common.in_pe("inputs", pe, biases, outputs, 4, WORD), range(outputs), position
            )
            driver.write(place, arranged(part(bias, gate, share), (outputs, 0, WORD), (WORD, 0, 1)))
        driver.write(common.in_pe("inputs", pe, zeros, hidden * WORD), Splat(0, "uint8"))
        configure(driver, layout.CORE, pe, valid=1, use_bias=1, managers=2, outputs=4 * outputs)
        fields = {"b_weight": b_w, "b_input": b_x, "inputs": inputs, "base_bias": biases}
        configure(driver, layout.MANAGERS[0], pe, b_bias=b_bias, **fields)
        fields = {"b_weight": b_r, "b_input": b_state, "inputs": hidden, "base_bias": zeros}
        configure(driver, layout.MANAGERS[1], pe, base_weight=second, base_input=inputs, **fields)
        fields = {"length": len(_PROGRAM), "outputs": outputs, "output_base": pe * outputs}
        configure(driver, layout.ACTIVATION, pe, valid=1, b=b_state, **fields)
        common.load_program(driver, pe, _PROGRAM)

    def specify(self, layer: Layer, driver: Driver) -> None:
        x, w, r, bias, state, cell = driver.operands
        b_x, b_w, b_r, b_bias, b_state, _, _ = common.biases_of(layer)
        (steps, batch, _), hidden = layer.shapes[0], layer["hidden"]
        samples, units = (batch, 0, 1), (hidden, 0, 1)

        def by_unit(tile: Tile) -> Tile:
            return arranged(tile, samples, (hidden, 1, 1), ONE)

        def product(v: Tile, matrix: Tile, size: int, biases: int, added: Vector) -> Vector:
            pair = (
                arranged(v, samples, ONE, (size, 1, 1)),
                arranged(matrix, ONE, units, (size, 1, 1)),
            )
            total = Dot(numbers.INTEGER(pair[0]), numbers.INTEGER(pair[1]), (2,), "int32")
            return numbers.finished(total, FIXED_FRACTION - biases, added)

        zero = numbers.fixed(Splat(0, "uint8"), 0)
        for step in range(steps):
            sums = []
            for gate in range(4):
                added = numbers.fixed(arranged(part(bias, gate), ONE, units, ONE), b_bias)
                fresh = product(part(x, step), part(w, gate), layer["inputs"], b_x + b_w, added)
                carried = product(state, part(r, gate), hidden, b_state + b_r, zero)
                sums.append(numbers.add(fresh, carried))
            i, o, f = map(numbers.SIGMOID, sums[:_CELL])
            kept = numbers.multiply(f, numbers.fixed(by_unit(cell), b_state))
            exact = numbers.add(numbers.multiply(i, numbers.TANH(sums[_CELL])), kept)
            state, cell = part(driver.result, step), part(driver.result, steps)
            shown = numbers.ENCODE(numbers.multiply(numbers.TANH(exact), o), b_state)
            driver.write(by_unit(state), shown)
            driver.write(by_unit(cell), numbers.ENCODE(exact, b_state))

    def examples(self) -> abc.Sequence[Layer]:
        shapes = (2, 1, 16), (4, 64, 16), (4, 64, 64), (4, 64), (1, 64), (1, 64)
        return [Layer("lstm", shapes, {}, common.spelled(4, 1, 1, 2, 3, 3, 3))]
