"""The two memories on chip, and who gets their ports."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Elaboratable, Module, Mux, Signal
from amaranth.lib.memory import Memory

from accc.runtime.chip.hdl.parts import below, chosen, delayed, named
from accc.runtime.npu.isa.design import GRAIN, Design

# Data come so many cycles after their address.
READ_LATENCY = 4
SCRATCHPAD, ACCUMULATORS = 0, 1


class Port:
    """Reads or writes the bytes from `address` on. A write has a `mask`.

    Where units share a port, each makes a `request` for a `memory`. Its address, data and mask
    follow in the cycle after that was `granted`.
    """

    def __init__(self, name: str, design: Design, size: int) -> None:
        self.request, self.granted = Signal(name=f"{name}_request"), Signal(name=f"{name}_granted")
        self.memory = Signal(name=f"{name}_memory")
        self.address = Signal(design.offset_bits, name=f"{name}_address")
        self.data, self.mask = (
            Signal(8 * size, name=f"{name}_data"),
            Signal(size, name=f"{name}_mask"),
        )


class Banks(Elaboratable):
    """Interleaved banks of 32-bit words, which any address reaches side by side. Addresses wrap.

    There is one write port, and a copy of the banks for each of two read ports. `written` is the
    write of the cycle before.
    """

    def __init__(self, design: Design, size: int, width: int) -> None:
        self._size, self._width = size, width
        self.reads = [Port(f"read{i}", design, width) for i in range(2)]
        self.write, self.written = Port("write", design, width), Port("written", design, width)

    def _rows(self, address: Any) -> list[Any]:
        """The banks before the one in which an access starts give their next row."""
        low = self._width.bit_length() - 1
        row, bank = address[low : self._size.bit_length() - 1], address[2:low]
        return [Mux(x, row + 1, row)[: len(row)] for x in below(bank, self._width // GRAIN)]

    def elaborate(self, platform: object) -> Module:
        m, low, write, written = Module(), self._width.bit_length() - 1, self.write, self.written
        # No unit reads the bytes that are being written, so a collision may give anything.
        hints = {"ram_style": "block", "no_rw_check": 1}
        depth, count = self._size // self._width, self._width // GRAIN
        banks = [Memory(shape=8 * GRAIN, depth=depth, init=[], attrs=hints) for _ in range(count)]
        m.submodules += banks

        m.d.comb += [
            written.address.eq(delayed(m, write.address, 1, "write_address")),
            written.data.eq(delayed(m, write.data, 1, "write_data")),
            written.mask.eq(delayed(m, write.mask, 1, "write_mask", True)),
        ]
        turn = written.address[:low]
        data = delayed(m, _rotated(written.data, turn, -8), 1, "bank_data")
        mask = delayed(m, _rotated(written.mask, turn, -1), 1, "bank_mask", True)
        for i, (bank, row) in enumerate(zip(banks, self._rows(written.address), strict=True)):
            port = bank.write_port(granularity=8)
            m.d.comb += [
                port.addr.eq(delayed(m, row, 1, "write_row")),
                port.data.eq(data.word_select(i, 8 * GRAIN)),
                port.en.eq(mask.word_select(i, GRAIN)),
            ]

        for read in self.reads:
            ports = [bank.read_port() for bank in banks]
            for port, row in zip(ports, self._rows(read.address), strict=True):
                m.d.comb += port.addr.eq(delayed(m, row, 1, "read_row"))
            words = delayed(m, Cat(port.data for port in ports), 1, "words")
            turn = delayed(m, read.address[:low], 3, "turn")
            m.d.comb += read.data.eq(delayed(m, _rotated(words, turn, 8), 1, "rotated"))
        return m


def _rotated(value: Any, turn: Any, bits: int) -> Any:
    """To the right, by `turn` times so many bits."""
    for i, bit in enumerate(turn):
        value = Mux(bit, value.rotate_right(bits << i), value)
    return value


def _arbitrate(m: Module, clients: Sequence[Port], memory: int) -> list[Any]:
    """Whether each client gets this memory's port. Earlier ones go first."""
    wishes = [client.request & (client.memory == memory) for client in clients]
    return [named(m, x & ~Cat(wishes[:i]).any(), "wins") for i, x in enumerate(wishes)]


def share(m: Module, clients: Sequence[Port], ports: Sequence[Port], writing: bool) -> None:
    """Connect some clients to one port of each memory."""
    wins = [_arbitrate(m, clients, memory) for memory in range(len(ports))]
    for port, own in zip(ports, wins, strict=True):
        won = [delayed(m, x, 1, "won", True) for x in own]
        for name in ("address", "data", "mask") if writing else ("address",):
            m.d.comb += getattr(port, name).eq(chosen(won, [getattr(x, name) for x in clients]))
    for i, client in enumerate(clients):
        m.d.comb += client.granted.eq(Cat(own[i] for own in wins).any())
        if not writing:
            source = delayed(m, client.memory, 1 + READ_LATENCY, "source")
            m.d.comb += client.data.eq(Mux(source, *(port.data for port in ports[::-1])))
