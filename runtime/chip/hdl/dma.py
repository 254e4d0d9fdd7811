"""DMA: loads, stores and moves of strided boxes, a beat of the bus in each cycle."""

from typing import Any

from amaranth import C, Cat, Elaboratable, Module, Mux, Signal

from accc.runtime.chip.hdl.memory import READ_LATENCY, Port
from accc.runtime.chip.hdl.parts import Fifo, Walker, below, delayed, record
from accc.runtime.chip.hdl.queue import Queue
from accc.runtime.npu.isa.design import Design
from accc.runtime.npu.isa.encoding import ADDRESS

# A burst stays within an aligned group of so many beats, and so within a page.
_BURST = 16
_BUFFERED = 16


class Dma(Elaboratable):
    """Runs one transfer at a time, from whichever of its two queues was ready first.

    A transfer is runs of bytes, which are consecutive both *near*, on chip, and *far*: in DRAM, or
    for a move on chip too. Beats are aligned at the far end only.

    It offers bursts as `address` and `length`, to read or, if `storing`, to write.
    """

    def __init__(self, design: Design, loads: Queue, stores: Queue, axi: Any) -> None:
        self._design, self._loads, self._stores, self._axi = design, loads, stores, axi
        self.read, self.write = (Port(x, design, design.bus) for x in ("dma_read", "dma_write"))
        self.storing, self.offers, self.accepted = Signal(), Signal(), Signal()
        self.address, self.length = Signal(ADDRESS), Signal(8)
        self.arrives, self.has_room = Signal(), Signal()

    def _choose(self, m: Module, finish: Any) -> tuple[Any, Any]:
        """The pulse that starts a transfer, and its command."""
        loads, stores, busy, store_first = self._loads, self._stores, Signal(), Signal()
        with m.If(loads.ready != stores.ready):
            m.d.sync += store_first.eq(stores.ready)
        m.d.comb += [
            stores.start.eq(~busy & stores.ready & (store_first | ~loads.ready)),
            loads.start.eq(~busy & loads.ready & ~stores.start),
            loads.finish.eq(finish & ~self.storing),
            stores.finish.eq(finish & self.storing),
        ]
        with m.If(loads.start | stores.start):
            m.d.sync += [busy.eq(1), self.storing.eq(stores.start)]
        with m.If(finish):
            m.d.sync += busy.eq(0)
        command = Signal(loads.command.shape(), name="command", reset_less=True)
        m.d.sync += command.eq(Mux(self.storing, stores.command, loads.command))
        return delayed(m, loads.start | stores.start, 3, "start", True), command

    def elaborate(self, platform: object) -> Module:
        m, design, axi, finish = Module(), self._design, self._axi, Signal()
        start, command = self._choose(m, finish)
        bits, bus, low = design.offset_bits, design.bus, design.bus.bit_length() - 1
        in_dram, on_chip = ~command.move, self.storing | command.move

        # The walker gives runs, and `beat` goes through one.
        walking, cutting, active, step, advance = (Signal() for _ in range(5))
        walker = Walker(m, command.last, bits, start, step)
        far, near = (
            walker.counter(command.far, "far", ADDRESS),
            walker.counter(command.near, "near"),
        )
        beat = record("beat", far=ADDRESS - low, near=bits, left=bits + 2, skipped=low, first=1)
        ends_run = Signal(reset_less=True)
        m.d.comb += step.eq(walking & (~cutting | advance & ends_run))
        with m.If(advance):
            m.d.sync += [beat.far.eq(beat.far + 1), beat.near.eq(beat.near + bus)]
            m.d.sync += [beat.left.eq(beat.left - bus), beat.skipped.eq(0), beat.first.eq(0)]
            m.d.sync += [cutting.eq(~ends_run), ends_run.eq(beat.left <= 2 * bus)]
        with m.If(step):
            left = command.length[: bits + 1] + far[:low]
            m.d.sync += [beat.far.eq(far[low:]), beat.near.eq(near - far[:low]), beat.left.eq(left)]
            m.d.sync += [beat.skipped.eq(far[:low]), beat.first.eq(1), cutting.eq(1)]
            m.d.sync += [walking.eq(~walker.at_end), ends_run.eq(left <= bus)]
        with m.If(start):
            m.d.sync += [walking.eq(1), active.eq(1)]

        # Each beat is noted in `beats`, and its data follow in `buffer`.
        beats = Fifo(m, "beats", design.in_flight, near=bits, mask=bus, last=1)
        buffer = Fifo(m, "buffer", _BUFFERED, data=8 * bus)
        bursts = Fifo(m, "bursts", 2, far=ADDRESS - low, length=_BURST.bit_length() - 1)
        place = beat.far[: _BURST.bit_length() - 1]
        opens, further = in_dram & (beat.first | ~place.any()), (beat.left - 1)[low : bits + 1]
        reads, unanswered = Fifo(m, "reads", 2, address=bits), Signal(8)
        # This is known a cycle late. `unanswered` counts the bursts written, and must not wrap.
        limit = Mux(on_chip, _BUFFERED - 1, design.in_flight - 1)
        has_room = delayed(m, (beats.level < limit) & ~unanswered[-1], 1, "has_room")
        memory = Mux(self.storing, command.near.memory, command.far.memory)
        m.d.comb += [
            advance.eq(cutting & has_room & bursts.has_room & reads.has_room),
            reads.push.eq(advance & on_chip),
            reads.tail.address.eq(Mux(self.storing, beat.near, Cat(C(0, low), beat.far))),
            reads.pop.eq(self.read.granted),
            self.read.request.eq(reads.has_data),
            self.read.memory.eq(delayed(m, memory, 1, "memory")),
            self.read.address.eq(delayed(m, reads.head.address, 1, "read_address")),
            beats.push.eq(advance),
            beats.tail.near.eq(beat.near),
            beats.tail.mask.eq(below(beat.left, bus) & ~below(beat.skipped, bus)),
            beats.tail.last.eq(ends_run | place.all()),
            bursts.push.eq(advance & opens),
            bursts.tail.far.eq(beat.far),
            bursts.tail.length.eq(Mux(further < ~place, further, ~place)),
            self.offers.eq(bursts.has_data),
            self.address.eq(Cat(C(0, low), bursts.head.far)),
            self.length.eq(bursts.head.length),
            bursts.pop.eq(self.accepted),
            self.has_room.eq(buffer.has_room),
            buffer.push.eq(
                self.arrives | delayed(m, self.read.granted, 1 + READ_LATENCY, "read", True)
            ),
            buffer.tail.data.eq(Mux(on_chip, self.read.data, axi.rdata)),
        ]

        # A beat leaves for the chip's memory, or for DRAM, which answers each burst.
        leaves = Signal()
        m.d.comb += [
            self.write.request.eq(buffer.has_data & ~self.storing),
            self.write.memory.eq(command.near.memory),
            self.write.address.eq(delayed(m, beats.head.near, 1, "write_address")),
            self.write.data.eq(delayed(m, buffer.head.data, 1, "write_data")),
            self.write.mask.eq(delayed(m, beats.head.mask, 1, "write_mask")),
            axi.wvalid.eq(buffer.has_data & self.storing),
            axi.wdata.eq(buffer.head.data),
            axi.wstrb.eq(beats.head.mask),
            axi.wlast.eq(beats.head.last),
            axi.bready.eq(1),
            leaves.eq(self.write.granted | axi.wvalid & axi.wready),
            beats.pop.eq(leaves),
            buffer.pop.eq(leaves),
            finish.eq(active & ~walking & ~cutting & ~beats.has_data & ~unanswered.any()),
        ]
        m.d.sync += unanswered.eq(unanswered + (bursts.push & self.storing) - axi.bvalid)
        with m.If(finish):
            m.d.sync += active.eq(0)
        return m
