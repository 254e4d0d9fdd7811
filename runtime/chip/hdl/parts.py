"""What the units are built from: delays, queues, and the loops that walk a command's tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.lib.fifo import SyncFIFO

from accc.runtime.npu.isa.encoding import Layout


def shape_of(layout: Layout) -> Any:
    if isinstance(layout, int):
        return layout
    if isinstance(layout, Mapping):
        return data.StructLayout({name: shape_of(part) for name, part in layout.items()})
    return data.ArrayLayout(shape_of(layout[0]), len(layout))


def record(name: str, **fields: Any) -> Any:
    """Only the signals that say whether data are valid are reset."""
    return Signal(data.StructLayout(fields), name=name, reset_less=True)


def named(m: Module, value: Any, name: str) -> Any:
    signal = Signal(value.shape(), name=name)
    m.d.comb += signal.eq(value)
    return signal


def delayed(m: Module, value: Any, cycles: int, name: str, reset: bool = False) -> Any:
    for _ in range(cycles):
        register = Signal(value.shape(), name=name, reset_less=not reset)
        m.d.sync += register.eq(value)
        value = register
    return value


def chosen(flags: Sequence[Any], values: Sequence[Any]) -> Any:
    """The value whose flag is set, of which there is at most one."""
    terms = [Mux(flag, value, 0) for flag, value in zip(flags, values, strict=True)]
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] | terms[1]]
    return terms[0]


def below(count: Any, size: int) -> Any:
    """A mask of `size` bits, of which the lowest `count` are set."""
    return Cat(count > i if i + 1 < 1 << len(count) else C(0, 1) for i in range(size))


class Fifo:
    """A queue of records. Set `tail` and `push` to add one, and `pop` to drop the `head`."""

    def __init__(self, m: Module, name: str, depth: int, **fields: Any) -> None:
        layout = data.StructLayout(fields)
        m.submodules[name] = fifo = SyncFIFO(width=layout.size, depth=depth)
        self.tail, self.push, self.has_room = layout(fifo.w_data), fifo.w_en, fifo.w_rdy
        self.head, self.pop, self.has_data = layout(fifo.r_data), fifo.r_en, fifo.r_rdy
        self.level = fifo.level


class Walker:
    """Nested loops that go to their first point on `start`, and to the next on `step`."""

    def __init__(self, m: Module, last: Any, bits: int, start: Any, step: Any) -> None:
        self._m, self._bits, self._start, self._step = m, bits, start, step
        self._first = Signal(len(last), name="at_first", reset_less=True)
        self._last = Signal(len(last), name="at_last", reset_less=True)
        self._turns = Signal(len(last), name="turns")
        for i in range(len(last)):
            left, most = Signal(bits, name=f"left{i}", reset_less=True), last[i][:bits]
            carry = self._last[:i].all()
            m.d.comb += self._turns[i].eq(carry & ~self._last[i])
            with m.If(start | step & carry & self._last[i]):
                m.d.sync += [left.eq(most), self._first[i].eq(1), self._last[i].eq(most == 0)]
            with m.Elif(step & carry):
                m.d.sync += [left.eq(left - 1), self._first[i].eq(0), self._last[i].eq(left == 1)]

    def at_first(self, loops: Any) -> Any:
        return (self._first | ~loops).all()

    def at_last(self, loops: Any) -> Any:
        return (self._last | ~loops).all()

    @property
    def at_end(self) -> Any:
        return self._last.all()

    def counter(self, fields: Any, name: str, bits: int = 0) -> Signal:
        value = Signal(bits or self._bits, name=name, reset_less=True)
        deltas = [delta[: len(value)] for delta in fields.deltas]
        with self._m.If(self._start):
            self._m.d.sync += value.eq(fields.start)
        with self._m.Elif(self._step):
            self._m.d.sync += value.eq(value + chosen(list(self._turns), deltas))
        return value

    def padding(self, guards: Any) -> Value:
        """For each guard, whether this point is beyond it."""
        bits = self._bits + 1
        return Cat(
            self.counter(x, f"guard{i}", bits) > x.highest[:bits] for i, x in enumerate(guards)
        )

    def width(self, fields: Any) -> Any:
        return Mux(self.at_last(fields.loops), fields.tail, fields.full)
