"""The whole chip: its units and memories, an AXI4 master for DRAM, and AXI4-Lite for control."""

from types import SimpleNamespace
from typing import Any

from amaranth import C, Cat, Module, Mux, Signal
from amaranth.lib.wiring import Component, In, Out, Signature

from accc.runtime.chip.hdl.array import SystolicArray
from accc.runtime.chip.hdl.dma import Dma
from accc.runtime.chip.hdl.memory import Banks, share
from accc.runtime.chip.hdl.parts import Fifo, chosen, delayed
from accc.runtime.chip.hdl.queue import Queue
from accc.runtime.chip.hdl.vector import VectorUnit
from accc.runtime.npu.hardware import UNITS
from accc.runtime.npu.isa.design import Design
from accc.runtime.npu.isa.encoding import ADDRESS, PAGE, Register

_MEMORIES = "scratchpad", "accumulators"
# DMA has the ID 0, and the queues have the next four.
_ID_BITS = 3
_INCREMENTING = 1


def _channels(address: int, data: int, full: bool) -> dict[str, Any]:
    """AXI4's signals as its master sees them, or those of AXI4-Lite."""
    request = {"addr": address} | (
        {"id": _ID_BITS, "len": 8, "size": 3, "burst": 2} if full else {}
    )
    channels = {"aw": request, "ar": request, "w": {"data": data, "strb": data // 8}}
    channels |= {"b": {"resp": 2}, "r": {"resp": 2, "data": data}}
    if full:
        channels["w"] |= {"last": 1}
        channels["b"] |= {"id": _ID_BITS}
        channels["r"] |= {"id": _ID_BITS, "last": 1}
    signals: dict[str, Any] = {}
    for channel, payload in channels.items():
        along, against = (In, Out) if channel in "br" else (Out, In)
        signals |= {channel + name: along(bits) for name, bits in (payload | {"valid": 1}).items()}
        signals[f"{channel}ready"] = against(1)
    return signals


def interface(design: Design) -> Signature:
    """The `trace` outputs show each write on chip, and which units have just finished a command."""
    master, control = _channels(ADDRESS, 8 * design.bus, True), _channels(8, 32, False)
    members = {f"m_axi_{name}": x for name, x in master.items()}
    members |= {f"s_axil_{name}": x.flip() for name, x in control.items()}
    members |= {"busy": Out(1), "trace_finished": Out(len(UNITS))}
    for memory, width in zip(_MEMORIES, _widths(design), strict=True):
        parts = {"address": design.offset_bits, "data": 8 * width, "mask": width}
        members |= {f"trace_{memory}_{name}": Out(bits) for name, bits in parts.items()}
    return Signature(members)


def _widths(design: Design) -> tuple[int, int]:
    return design.scratchpad_width, design.accumulator_width


class Chip(Component):
    def __init__(self, design: Design) -> None:
        super().__init__(interface(design))
        self._design, self._axi, self._lite = design, self._port("m_axi_"), self._port("s_axil_")

    def _port(self, prefix: str) -> SimpleNamespace:
        own = (name for name in self.signature.members if name.startswith(prefix))
        return SimpleNamespace(**{x.removeprefix(prefix): getattr(self, x) for x in own})

    def elaborate(self, platform: object) -> Module:
        m, design = Module(), self._design
        queues = loads, stores, products, vectors = [Queue(design, unit) for unit in UNITS]
        for unit, queue in zip(UNITS, queues, strict=True):
            m.submodules[f"{unit}_queue"] = queue
            queue.follow(queues)
        m.submodules.dma = dma = Dma(design, loads, stores, self._axi)
        m.submodules.array = array = SystolicArray(design, products)
        m.submodules.vector = vector = VectorUnit(design, vectors)

        sizes = design.scratchpad, design.accumulators
        memories = [Banks(design, *x) for x in zip(sizes, _widths(design), strict=True)]
        for name, memory, own in zip(_MEMORIES, memories, (array.inputs, array.old), strict=True):
            m.submodules[name] = memory
            m.d.comb += [memory.reads[0].address.eq(own.address), own.data.eq(memory.reads[0].data)]
            for part in ("address", "data", "mask"):
                m.d.comb += getattr(self, f"trace_{name}_{part}").eq(getattr(memory.written, part))
        share(m, [array.weights, dma.read, vector.read], [x.reads[1] for x in memories], False)
        share(m, [array.new, dma.write, vector.write], [x.write for x in memories], True)
        m.d.sync += self.trace_finished.eq(Cat(queue.finish for queue in queues))

        base = Signal(ADDRESS + 1 - PAGE.bit_length())
        self._control(m, queues, base, self._master(m, queues, dma, base), array.streaming)
        return m

    def _master(self, m: Module, queues: list[Queue], dma: Dma, base: Signal) -> Any:
        """Commands are asked for before data. Gives whether DRAM answers with an error."""
        axi, low = self._axi, ADDRESS - len(base)

        def moved(address: Any) -> Any:
            return Cat(address[:low], address[low:] + base)

        reads = Fifo(m, "reads", 2, address=ADDRESS, length=8, id=_ID_BITS)
        wishes = [*(queue.wants for queue in queues), dma.offers & ~dma.storing]
        wins = [x & ~Cat(wishes[:i]).any() & reads.has_room for i, x in enumerate(wishes)]
        addresses = [*(queue.address for queue in queues), dma.address]
        m.d.comb += [
            reads.push.eq(Cat(wishes).any()),
            reads.tail.address.eq(chosen(wins, addresses)),
            reads.tail.length.eq(chosen(wins, [*(x.beats - 1 for x in queues), dma.length])),
            reads.tail.id.eq(chosen(wins, [*range(1, len(wins)), 0])),
            reads.pop.eq(axi.arready),
            axi.arvalid.eq(reads.has_data),
            axi.araddr.eq(moved(reads.head.address)),
            axi.arlen.eq(reads.head.length),
            axi.arid.eq(reads.head.id),
            axi.awvalid.eq(dma.offers & dma.storing),
            axi.awaddr.eq(moved(dma.address)),
            axi.awlen.eq(dma.length),
            dma.accepted.eq(Mux(dma.storing, axi.awready, wins[-1])),
            *(x.eq(self._design.bus.bit_length() - 1) for x in (axi.arsize, axi.awsize)),
            *(x.eq(_INCREMENTING) for x in (axi.arburst, axi.awburst)),
            axi.rready.eq(dma.has_room | dma.storing),
        ]
        arrives, data = axi.rvalid & axi.rready, delayed(m, axi.rdata, 1, "fetched")
        m.d.comb += dma.arrives.eq(arrives & ~axi.rid.any())
        for number, (queue, asked) in enumerate(zip(queues, wins, strict=False), 1):
            m.d.comb += [queue.asked.eq(asked), queue.data.eq(data)]
            m.d.sync += queue.arrives.eq(arrives & (axi.rid == number))
        return arrives & axi.rresp[1] | axi.bvalid & axi.bresp[1]

    def _control(
        self, m: Module, queues: list[Queue], base: Signal, fails: Any, streaming: Signal
    ) -> None:
        """Registers are written whole, and not while the chip is busy."""
        lite, busy, failed = self._lite, self.busy, Signal()
        cycles, array_cycles = Signal(32), Signal(32)
        m.d.sync += lite.awready.eq(lite.awvalid & lite.wvalid & ~lite.awready & ~lite.bvalid)
        m.d.sync += lite.bvalid.eq(lite.awready | lite.bvalid & ~lite.bready)
        m.d.comb += lite.wready.eq(lite.awready)

        value = delayed(m, lite.wdata, 1, "value")

        def names(address: Any, register: int) -> Any:
            return ~(address[2:] ^ register // 4).any()

        def written(register: int) -> Any:
            hit = lite.awready & ~busy & names(lite.awaddr, register)
            return delayed(m, hit, 1, "written", True)

        with m.If(busy):
            m.d.sync += [cycles.eq(cycles + 1), array_cycles.eq(array_cycles + streaming)]
            m.d.sync += [busy.eq(~Cat(x.idle for x in queues).all()), failed.eq(failed | fails)]
        launch = written(Register.CONTROL) & value[0]
        with m.If(launch):
            m.d.sync += [busy.eq(1), failed.eq(0), cycles.eq(0), array_cycles.eq(0)]
        with m.If(written(Register.BASE)):
            m.d.sync += base.eq(value[-len(base) :])
        values: dict[int, Any] = {
            Register.CONTROL: Cat(busy, failed),
            Register.ID: self._design.identity,
            Register.BASE: Cat(C(0, ADDRESS - len(base)), base),
            Register.CYCLES: cycles,
            Register.ARRAY_CYCLES: array_cycles,
        }
        for i, queue in enumerate(queues):
            m.d.comb += [
                queue.launch.eq(launch),
                queue.running.eq(busy),
                queue.value.eq(value),
            ]
            m.d.comb += queue.set_address.eq(written(Register.QUEUE + 4 * i))
            m.d.comb += queue.set_left.eq(written(Register.LENGTH + 4 * i))
            values |= {Register.QUEUE + 4 * i: queue.address, Register.LENGTH + 4 * i: queue.left}
            values[Register.DONE + 4 * i] = queue.done

        m.d.comb += lite.arready.eq(~lite.rvalid)
        m.d.sync += lite.rvalid.eq(Mux(lite.rvalid, ~lite.rready, lite.arvalid))
        with m.If(lite.arready):
            asked = [names(lite.araddr, register) for register in values]
            m.d.sync += lite.rdata.eq(chosen(asked, list(values.values())))
