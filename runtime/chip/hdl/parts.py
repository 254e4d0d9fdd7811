"""What the units are built from: delays, queues, and the loops that walk a command's tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.lib.memory import Memory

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
    """A queue of records. Set `tail` and `push` to add one, and `pop` to drop the `head`.

    `has_room` and `has_data` are registers, so that no path runs from one end to the other.
    The depth is a power of two.
    """

    def __init__(self, m: Module, name: str, depth: int, **fields: Any) -> None:
        m.submodules[name] = memory = Memory(shape=data.StructLayout(fields), depth=depth, init=[])
        write, read = memory.write_port(), memory.read_port(domain="comb")
        self.tail, self.head = write.data, read.data
        self.push, self.pop = Signal(name=f"{name}_push"), Signal(name=f"{name}_pop")
        self.has_room = Signal(name=f"{name}_has_room", init=1)
        self.has_data = Signal(name=f"{name}_has_data")
        self.level = level = Signal(range(depth + 1), name=f"{name}_level")
        grows, shrinks = self.push & self.has_room, self.pop & self.has_data
        m.d.comb += write.en.eq(self.has_room)  # a free entry may hold anything
        for port, moves in ((write, grows), (read, shrinks)):
            with m.If(moves):
                m.d.sync += port.addr.eq(port.addr + 1)
        with m.If(grows != shrinks):
            m.d.sync += [
                level.eq(Mux(grows, level + 1, level - 1)),
                self.has_data.eq(grows | (level != 1)),
                self.has_room.eq(shrinks | (level != depth - 1)),
            ]


class Walker:
    """Nested loops that go to their first point on `start`, and to the next on `step`.

    Their `last` indices must stand for a cycle before `start`. Which loop `turns` at a step is
    known a step ahead.
    """

    def __init__(self, m: Module, last: Any, bits: int, start: Any, step: Any) -> None:
        self._m, self._bits, self._start, self._step = m, bits, start, step
        self._first, self._last, self._turns, ended, ends = (
            Signal(len(last), name=name, reset_less=True)
            for name in ("at_first", "at_last", "turns", "ended", "ends")
        )
        self.at_end = ended[-1]
        for i, carry in enumerate([C(1), *ended[:-1]]):
            left, most = Signal(bits, name=f"left{i}", reset_less=True), last[i][:bits]
            once, restarts = delayed(m, ~most.any(), 1, "once"), start | self._last[i]
            m.d.comb += ends[i].eq(
                Mux(start | carry, Mux(restarts, once, left == 1), self._last[i])
            )
            with m.If(start | step & carry):
                m.d.sync += [left.eq(Mux(restarts, most, left - 1)), self._first[i].eq(restarts)]
            with m.If(start | step):
                m.d.sync += [self._last[i].eq(ends[i]), ended[i].eq(ends[: i + 1].all())]
                m.d.sync += self._turns[i].eq(ends[:i].all() & ~ends[i])

    def at_first(self, loops: Any) -> Any:
        return (self._first | ~loops).all()

    def at_last(self, loops: Any) -> Any:
        return (self._last | ~loops).all()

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
