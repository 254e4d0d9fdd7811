"""The vector unit: sums of scaled operands, folds, one rounding shift and a clamp."""

from typing import Any

from amaranth import C, Cat, Elaboratable, Module, Mux, Signal, signed
from amaranth.lib import data

from accc.runtime.chip.hdl.memory import READ_LATENCY, Port
from accc.runtime.chip.hdl.parts import Fifo, Walker, below, chosen, delayed, named
from accc.runtime.chip.hdl.queue import Queue
from accc.runtime.formats import width
from accc.runtime.npu.isa.design import Design
from accc.runtime.npu.isa.encoding import FORMATS, FUNCTIONS, OPERANDS

# An 18-bit signed multiplier takes a digit of so many bits.
_DIGIT = 17
# The stages of a lane, each named after what its register holds.
_ELEMENT, _PARTS, _SCALED, _PRODUCTS, _COLUMNS, _TERM = range(1, 7)
_SUM, _SHIFTED, _ROUNDED, _RESULT = range(7, 11)
_BUFFERED = 32


def _digits(value: Any) -> list[Any]:
    """Signed numbers, of which only the highest can be negative."""
    *low, high = (value[i : i + _DIGIT] for i in range(0, len(value), _DIGIT))
    return [*(Cat(x, 0).as_signed() for x in low), high.as_signed()]


def _times(m: Module, x: Any, multiplier: Any) -> Any:
    """The low 64 bits of a product, three cycles later."""
    columns: dict[int, list[Any]] = {}
    for i, a in enumerate(_digits(x)):
        for j, b in enumerate(_digits(multiplier)):
            if (place := (i + j) * _DIGIT) < 64:
                columns.setdefault(place, []).append(delayed(m, a * b, 1, "product"))
    parts = [delayed(m, sum(x[1:], x[0]), 1, "column") << place for place, x in columns.items()]
    return delayed(m, sum(parts[1:], parts[0])[:64].as_signed(), 1, "term")


def _accumulated(m: Module, term: Any, read: Any, command: Any) -> Any:
    """`base` keeps the sum of the held operands, from which each later point resumes."""
    total, base = (Signal(signed(64), name=x, reset_less=True) for x in ("total", "base"))
    start = Mux(read.restarts, command.constant.as_signed(), Mux(read.resumes, base, total))
    before = named(m, start, "before")
    grows = named(m, term[:32].as_signed() > before[:32].as_signed(), "grows")
    results = {"add": before + term, "or": before | term}
    results |= {"max": Mux(grows, term, before), "min": Mux(grows, before, term)}
    with m.If(read.turn.any()), m.Switch(command.function):
        for code, function in enumerate(FUNCTIONS):
            with m.Case(code):
                m.d.sync += total.eq(results[function])
    with m.If((read.turn >> command.held)[0]):
        m.d.sync += base.eq(before)
    return total


def _narrowed(m: Module, total: Any, dropped: Any, command: Any) -> Any:
    shifted = delayed(m, total >> command.shift, 1, "shifted")
    is_tie = delayed(m, command.to_even & ~(total & dropped).any(), 1, "is_tie")
    fits, sign = shifted[31:].all() | ~shifted[31:].any(), shifted[-1]
    value = Mux(fits, Cat(shifted[0] & ~is_tie, shifted[1:32]), Cat((~sign).replicate(31), sign))
    rounded = delayed(m, value.as_signed(), 1, "rounded")
    low, high = command.low.as_signed(), command.high.as_signed()
    return delayed(m, Mux(rounded < low, low, Mux(rounded > high, high, rounded)), 1, "result")


class VectorUnit(Elaboratable):
    """At each point it reads its operands, one in a cycle. The `held` ones come first, and are read
    only at the first point of the `inner` loops. If it `folds`, those loops give one result."""

    def __init__(self, design: Design, queue: Queue) -> None:
        self._design, self._queue, size = design, queue, 4 * design.lanes
        self.read, self.write = (Port(x, design, size) for x in ("vector_read", "vector_write"))

    def elaborate(self, platform: object) -> Module:
        m, queue, command = Module(), self._queue, self._queue.command
        bits, lanes = self._design.offset_bits, self._design.lanes
        results = Fifo(m, "results", _BUFFERED, address=bits, lanes=lanes, data=32 * lanes)

        # The walker queues a read for each operand, with what that is for.
        running, step, restarts, resumes = Signal(), Signal(), Signal(), Signal()
        turn, operands = Signal(OPERANDS), list(command.operands)
        walker = Walker(m, command.last, bits, queue.start, step)
        use = data.StructLayout(
            {"turn": OPERANDS, "beyond": len(command.guards), "restarts": 1, "resumes": 1}
        )
        target = data.StructLayout({"address": bits, "lanes": lanes.bit_length()})
        reads = Fifo(m, "reads", 2, memory=1, address=bits, use=use, target=target, emits=1, ends=1)
        addresses = [walker.counter(x, f"operand{i}") for i, x in enumerate(operands)]
        completes = named(m, (turn >> command.last_operand)[0], "completes")
        ends_inner = named(m, walker.at_last(command.inner), "ends_inner")
        # Reads go on only while all that they may lead to has room.
        depth, read = 1 + READ_LATENCY + _RESULT, reads.tail
        has_room = delayed(m, results.level < _BUFFERED - depth - 5, 1, "has_room")
        m.d.comb += [
            queue.start.eq(queue.ready),
            reads.push.eq(running & has_room & reads.has_room),
            step.eq(reads.push & completes),
            read.memory.eq(chosen(list(turn), [x.memory for x in operands])),
            read.address.eq(chosen(list(turn), addresses)),
            read.use.turn.eq(turn),
            read.use.beyond.eq(walker.padding(command.guards)),
            read.use.restarts.eq(restarts),
            read.use.resumes.eq(resumes),
            read.target.address.eq(walker.counter(command.out, "out")),
            read.target.lanes.eq(walker.width(command.lanes)),
            read.emits.eq(completes & (ends_inner | ~command.folds)),
            read.ends.eq(completes & walker.at_end),
        ]
        with m.If(queue.start):
            m.d.sync += [running.eq(1), turn.eq(1), restarts.eq(1)]
        with m.Elif(step):
            m.d.sync += [running.eq(~walker.at_end), restarts.eq(ends_inner)]
            m.d.sync += resumes.eq(~command.folds)
            m.d.sync += turn.eq(1 << Mux(ends_inner, 0, command.held))
        with m.Elif(reads.push):
            m.d.sync += [turn.eq(turn << 1), restarts.eq(0), resumes.eq(0)]

        # That goes down the pipeline beside its data.
        read, granted = reads.head, self.read.granted
        uses = [delayed(m, use(Mux(granted, read.use, 0)), READ_LATENCY, "use")]
        for _ in range(_SUM):
            uses.append(delayed(m, uses[-1], 1, "use"))
        place = delayed(m, read.target, depth, "target")
        m.d.comb += [
            self.read.request.eq(reads.has_data),
            self.read.memory.eq(read.memory),
            self.read.address.eq(delayed(m, read.address, 1, "read_address")),
            reads.pop.eq(granted),
            results.push.eq(delayed(m, granted & read.emits, depth, "emits", True)),
            results.tail.address.eq(place.address),
            results.tail.lanes.eq(below(place.lanes, lanes)),
            results.tail.data.eq(self._lanes(m, uses)),
        ]
        self._write(m, results)

        draining = Signal()
        m.d.comb += queue.finish.eq(draining & ~results.has_data)
        with m.If(delayed(m, granted & read.ends, depth, "ending", True)):
            m.d.sync += draining.eq(1)
        with m.Elif(queue.finish):
            m.d.sync += draining.eq(0)
        return m

    def _lanes(self, m: Module, reads: list[Any]) -> Any:
        """All lanes' results. `reads[stage]` is the read that enters a stage in the next cycle."""
        command = self._queue.command

        def field(name: str, stage: int) -> Any:
            values = [getattr(x, name) for x in command.operands]
            return delayed(m, chosen(list(reads[stage - 1].turn), values), 1, name)

        format, broadcast = field("format", _ELEMENT), field("broadcast", _ELEMENT)
        padded = named(m, (field("guards", _ELEMENT) & reads[_ELEMENT].beyond).any(), "padded")
        is_scale, is_scaled = field("is_scale", _PARTS), field("scaled", _PARTS)
        multiplier, results = field("multiplier", _PRODUCTS), []
        dropped = delayed(m, below(command.shift, 64), 1, "dropped")
        for lane in range(self._design.lanes):
            element = Signal(signed(32), name="element", reset_less=True)
            with m.Switch(format):
                for code, name in enumerate(FORMATS):
                    own, first = (self.read.data.word_select(i, 8 * width(name)) for i in (lane, 0))
                    value = Mux(broadcast, first, own)
                    with m.Default() if name == FORMATS[-1] else m.Case(code):
                        m.d.sync += element.eq(value if name[0] == "u" else value.as_signed())
            with m.If(padded):
                m.d.sync += element.eq(command.fill)
            scale = Signal(signed(9), name="scale", reset_less=True)
            with m.If(is_scale):
                m.d.sync += scale.eq(element)
            factor = named(m, Mux(is_scaled, scale, C(1, signed(9))), "factor")
            lower, upper = (delayed(m, digit * factor, 1, "part") for digit in _digits(element))
            scaled = delayed(m, (lower + (upper << _DIGIT))[:40], 1, "scaled")
            total = _accumulated(m, _times(m, scaled, multiplier), reads[_SUM], command)
            results.append(_narrowed(m, total, dropped, command))
        return Cat(results)

    def _write(self, m: Module, results: Fifo) -> None:
        out, head, write = self._queue.command.out, results.head, self.write
        m.d.comb += [write.request.eq(results.has_data), results.pop.eq(write.granted)]
        m.d.comb += [
            write.memory.eq(out.memory),
            write.address.eq(delayed(m, head.address, 1, "at")),
        ]
        flags, sizes = list((1 << out.format)[: len(FORMATS)]), [*map(width, FORMATS)]
        words = [head.data.word_select(i, 32) for i in range(self._design.lanes)]
        packed = chosen(flags, [Cat(x[: 8 * n] for x in words) for n in sizes])
        mask = chosen(flags, [Cat(x.replicate(n) for x in head.lanes) for n in sizes])
        m.d.comb += write.data.eq(delayed(m, packed, 1, "write_data"))
        m.d.comb += write.mask.eq(delayed(m, mask, 1, "write_mask"))
