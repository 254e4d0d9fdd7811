"""The weight-stationary systolic array, and the sequencer that streams tiles through it."""

from collections.abc import Sequence
from typing import Any

from amaranth import C, Cat, Elaboratable, Module, Mux, Signal, signed

from accc.runtime.chip.hdl.memory import ACCUMULATORS, READ_LATENCY, Port
from accc.runtime.chip.hdl.parts import Walker, below, delayed, named, record
from accc.runtime.chip.hdl.queue import Queue
from accc.runtime.npu.hardware import SUM_LATENCY
from accc.runtime.npu.isa.design import Design


def _widened(byte: Any, is_signed: Any) -> Any:
    return Cat(byte, byte[7] & is_signed).as_signed()


def _grid(m: Module, inputs: Sequence[Any], weights: Sequence[Any], opens: Any) -> list[Any]:
    """Inputs flow right and sums flow down. A column's sum takes `rows + columns + 1` cycles.

    `weights` has row `r` of a block `r` cycles after it `opens`. Just then the block's first
    inputs reach the row, so weights need no second register and blocks no pause between them.
    """
    rows, columns, loads = len(inputs), len(weights), [opens]
    for _ in range(rows + columns - 2):
        loads.append(delayed(m, loads[-1], 1, "load"))
    flowing, sums = [delayed(m, x, r, f"skew{r}") for r, x in enumerate(inputs)], []
    for c in range(columns):
        offered, total = delayed(m, weights[c], c, f"offered{c}"), C(0, signed(1))
        for r in range(rows):
            flowing[r] = delayed(m, flowing[r], 1, f"input_{r}_{c}")
            weight = Signal(signed(9), name=f"weight_{r}_{c}", reset_less=True)
            with m.If(loads[r + c]):
                m.d.sync += weight.eq(offered)
            above, product = total, delayed(m, flowing[r] * weight, 1, f"product_{r}_{c}")
            total = Signal(signed(17 + r.bit_length()), name=f"sum_{r}_{c}", reset_less=True)
            m.d.sync += total.eq(above + product)
        sums.append(delayed(m, total, columns - 1 - c, f"deskew{c}"))
    return sums


class SystolicArray(Elaboratable):
    """A block is one pass of the `streamed` loops, with the same weights. It lasts until all rows
    are loaded, and until its first sums can be read again. Nothing stalls the array: its ports go
    before all others."""

    def __init__(self, design: Design, queue: Queue) -> None:
        self._design, self._queue = design, queue
        self.inputs = Port("inputs", design, design.rows)
        self.weights = Port("weights", design, design.columns)
        self.old, self.new = (Port(x, design, 4 * design.columns) for x in ("old", "new"))
        self.streaming = Signal()

    def elaborate(self, platform: object) -> Module:
        m, queue, bits = Module(), self._queue, self._design.offset_bits
        rows, columns, command = self._design.rows, self._design.columns, queue.command
        period, streaming = max(rows, SUM_LATENCY), self.streaming
        m.d.comb += queue.start.eq(queue.ready)
        walker = Walker(m, command.last, bits, queue.start, streaming)

        # `age` counts a block's first cycles. The stream may end before they do.
        running, exhausted, age = Signal(), Signal(), Signal(range(period))
        opens = named(m, running & ~age.any(), "opens")
        pauses = named(m, ~streaming | walker.at_last(command.streamed), "pauses")
        is_final = named(m, Mux(streaming, walker.at_end, exhausted), "is_final")
        closes = named(m, running & pauses & (age == period - 1), "closes")
        m.d.sync += exhausted.eq(is_final)
        with m.If(closes):
            m.d.sync += [age.eq(0), running.eq(~is_final), streaming.eq(~is_final)]
        with m.Elif(running):
            m.d.sync += [age.eq(age + (age != period - 1)), streaming.eq(~pauses)]
        with m.If(queue.start):
            m.d.sync += [running.eq(1), streaming.eq(1)]

        # Reading the factors. `unloaded` has a bit for each row that still gets weights.
        unloaded, row = Signal(rows), Signal(rows, reset_less=True)
        address = Signal(bits, name="weight_address", reset_less=True)
        m.d.sync += [unloaded.eq(unloaded >> 1), row.eq(row << 1)]
        m.d.sync += address.eq(address + command.weights.pitch)
        first_row = walker.counter(command.weights, "weights")
        with m.If(opens):
            m.d.sync += [unloaded.eq(below(walker.width(command.rows), rows)), row.eq(1)]
            m.d.sync += address.eq(first_row)
        m.d.comb += [
            self.weights.request.eq(unloaded[0]),
            self.weights.address.eq(delayed(m, address, 1, "weights_at")),
            self.inputs.address.eq(delayed(m, walker.counter(command.inputs, "inputs"), 2, "at")),
        ]
        wanted = Mux(command.diagonal, row, (1 << columns) - 1)[:columns]
        kept = delayed(m, Mux(unloaded[0], wanted, 0), 1 + READ_LATENCY, "kept")
        padded = delayed(m, walker.padding(command.guards).any(), 2 + READ_LATENCY, "padded")
        inputs = [
            _widened(
                Mux(padded, command.inputs.fill, self.inputs.data.word_select(r, 8)),
                command.inputs.signed,
            )
            for r in range(rows)
        ]
        weights = [
            _widened(Mux(kept[c], self.weights.data.word_select(c, 8), 0), command.weights.signed)
            for c in range(columns)
        ]
        sums = _grid(m, inputs, weights, delayed(m, opens, 2 + READ_LATENCY, "opened"))

        # Adding to the accumulators, which are read so as to arrive with the sums.
        target = record("target", word=bits - 2, columns=columns.bit_length(), fresh=1)
        m.d.comb += [
            target.word.eq(walker.counter(command.sums, "sums")[2:]),
            target.columns.eq(walker.width(command.columns)),
            target.fresh.eq(command.overwrites & walker.at_first(command.reduced)),
        ]
        target = delayed(m, target, 3 + rows + columns, "target")
        m.d.comb += self.old.address.eq(target.word << 2)
        target = delayed(m, target, READ_LATENCY, "target")
        totals = Cat(
            (Mux(target.fresh, command.initial, self.old.data.word_select(c, 32)) + total)[:32]
            for c, total in enumerate(sums)
        )
        target, depth = delayed(m, target, 1, "target"), 4 + rows + columns + READ_LATENCY
        m.d.comb += [
            self.new.request.eq(delayed(m, streaming, depth - 1, "valid", True)),
            self.new.memory.eq(ACCUMULATORS),
            self.new.address.eq(target.word << 2),
            self.new.data.eq(delayed(m, totals, 1, "totals")),
            self.new.mask.eq(Cat(x.replicate(4) for x in below(target.columns, columns))),
            queue.finish.eq(delayed(m, closes & is_final, depth, "ending", True)),
        ]
        return m
