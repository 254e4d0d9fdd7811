"""A unit's queue of commands, which it fetches from DRAM one ahead."""

from collections.abc import Sequence

from amaranth import Cat, Elaboratable, Module, Signal

from accc.runtime.chip.hdl.parts import delayed, shape_of
from accc.runtime.integers import ceil_div
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.design import Design


class Queue(Elaboratable):
    """The `command` is `ready` once each unit has `done` as many as it waits for: those counts are
    the dependence tokens. The unit pulses `start`, and then `finish`.

    The host sets `address` and `left`. While the queue `wants` a command, the top asks DRAM for its
    `beats` and pulses `asked`; each of them then `arrives` as `data`.
    """

    def __init__(self, design: Design, unit: str) -> None:
        self._pitch, self._bus = encoding.command_pitch(unit), design.bus
        self.beats = ceil_div(encoding.command_bytes(unit), design.bus)
        self.command = Signal(shape_of(encoding.COMMANDS[unit]), name="command", reset_less=True)
        self.ready, self.start, self.finish = Signal(), Signal(), Signal()
        self.done, self.peers = Signal(encoding.WAIT), list[Signal]()
        self.launch, self.running, self.idle = Signal(), Signal(), Signal()
        self.set_address, self.set_left, self.value = Signal(), Signal(), Signal(32)
        self.address, self.left = Signal(encoding.ADDRESS), Signal(encoding.WAIT)
        self.wants, self.asked, self.arrives = Signal(), Signal(), Signal()
        self.data = Signal(8 * design.bus)

    def follow(self, queues: Sequence["Queue"]) -> None:
        self.peers = [queue.done for queue in queues]

    def elaborate(self, platform: object) -> Module:
        m = Module()
        words = [
            Signal.like(self.data, name=f"next{i}", reset_less=True) for i in range(self.beats)
        ]
        expected = Signal(self.beats)  # one bit, for the beat that comes next
        fetching, fetched, loaded, started = Signal(), Signal(), Signal(), Signal()
        has_more = delayed(m, self.left.any(), 1, "has_more", True)
        m.d.sync += self.wants.eq(self.running & has_more & ~fetching & ~fetched & ~self.asked)
        m.d.comb += self.idle.eq(~has_more & ~fetching & ~fetched & ~loaded)
        with m.If(self.set_address):
            m.d.sync += self.address.eq(self.value)
        with m.If(self.set_left):
            m.d.sync += self.left.eq(self.value)
        with m.If(self.asked):
            m.d.sync += fetching.eq(1)
        with m.If(delayed(m, self.asked, 1, "was_asked", True)):
            m.d.sync += [self.address.eq(self.address + self._pitch), self.left.eq(self.left - 1)]
            m.d.sync += expected.eq(1)
        for word, turn in zip(words, expected, strict=True):
            with m.If(turn):
                m.d.sync += word.eq(self.data)
        with m.If(self.arrives):
            m.d.sync += expected.eq(expected << 1)
            with m.If(expected[-1]):
                m.d.sync += [fetching.eq(0), fetched.eq(1)]
        with m.If(~loaded):
            m.d.sync += self.command.eq(Cat(words))
        with m.If(fetched & ~loaded):
            m.d.sync += [fetched.eq(0), loaded.eq(1)]

        met = Cat(done >= n for done, n in zip(self.peers, self.command.waits, strict=True)).all()
        m.d.sync += self.ready.eq(loaded & met & ~started & ~self.start)
        with m.If(self.start):
            m.d.sync += started.eq(1)
        with m.If(self.finish):
            m.d.sync += [started.eq(0), loaded.eq(0), self.done.eq(self.done + 1)]
        with m.If(self.launch):
            m.d.sync += self.done.eq(0)
        return m
