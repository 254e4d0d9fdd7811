"""What the commands of a stream touch and cost, read from their descriptors, all at once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array, width
from accc.runtime.npu.hardware import ARRAY, UNITS, Hardware
from accc.runtime.npu.isa.lowering import lower
from accc.runtime.npu.model import DRAM, memory_of, reads_output, unit_of
from accc.runtime.npu.program import Descriptor


@dataclass(frozen=True)
class Port:
    """A strided tile, whose address is word number `word` of its command."""

    memory: str
    writes: bool
    word: int
    width: int
    shape: Sequence[int]
    strides: Sequence[int]

    @property
    def size(self) -> int:
        return prod(self.shape) * self.width

    @property
    def reach(self) -> tuple[int, int]:
        """From its address to its lowest byte, and to just beyond its highest."""
        ends = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(x, 0) for x in ends), sum(max(x, 0) for x in ends) + self.width

    def runs(self) -> tuple[Array, int]:
        """Where its runs of consecutive bytes start, from its address and rising; their length."""
        starts, length = np.array([self.reach[0]]), self.width
        for stride, count in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if len(starts) == 1 and stride <= length:
                length += (count - 1) * stride
            else:
                starts = np.add.outer(np.arange(count) * stride, starts).ravel()
        return np.sort(starts), length

    def bursts(self, addresses: Array, burst: int) -> Array:
        """How many bursts it touches at each of these addresses."""
        starts, length = self.runs()
        phases, which = np.unique(addresses % burst, return_inverse=True)
        counts = []
        for phase in phases:
            first, last = (starts + phase) // burst, (starts + phase + length - 1) // burst
            first[1:] = np.maximum(first[1:], last[:-1] + 1)
            counts.append((last - first + 1).sum())
        found: Array = np.array(counts, np.int64)[which]
        return found


def ports_of(descriptor: Descriptor) -> list[Port]:
    fields, ports = descriptor.fields, []
    for word, name in enumerate(descriptor.streamed, 1):
        port = name.removesuffix(".address")
        size, shape = width(fields[f"{port}.format"]), fields[f"{port}.shape"]
        memory = memory_of(fields["op"], port)
        ports.append(Port(memory, port == "out", word, size, shape, fields[f"{port}.strides"]))
    return [port for port in ports if port.size]


def _product(fields: Mapping[str, Any], hardware: Hardware) -> tuple[int, int]:
    """The cycles and the multiply-accumulates of a product."""
    terms = groups = channels = positions = 1
    for axis, (a, b) in enumerate(zip(fields["in0.extents"], fields["in1.extents"], strict=True)):
        if axis in fields["axes"]:
            terms *= a if "records" in fields else max(a, b)
        elif a == b:
            groups *= a
        else:
            positions, channels = positions * a, channels * b
    cycles = hardware.product_cycles(groups, terms, channels, positions)
    return int(cycles), terms * groups * channels * positions


class Footprints:
    """Arrays with an entry for each command of a stream. `unit` counts in `UNITS`."""

    def __init__(
        self, descriptors: Sequence[Descriptor], stream: Array, hardware: Hardware
    ) -> None:
        self.descriptors, self._stream = descriptors, stream.astype(np.int64)
        lengths, words = [len(x.streamed) + 1 for x in descriptors], stream.tolist()
        starts, position = [], 0
        while position < len(words):
            starts.append(position)
            position += lengths[words[position]]
        self.starts = np.array(starts, np.int64)
        self.kind = self._stream[self.starts]
        self.ports = [ports_of(descriptor) for descriptor in descriptors]
        self.unit, self.cycles, self.dram_bytes, self.bursts, self.chip_bytes, self.macs = np.zeros(
            (6, len(starts)), np.int64
        )
        for kind, commands in self.by_kind():
            self._count(kind, commands, hardware)
        self.energy = hardware.energy(self.bursts, self.chip_bytes, self.macs)

    def by_kind(self) -> Iterator[tuple[int, Array]]:
        """Each descriptor that is used, with its commands."""
        order = np.argsort(self.kind, kind="stable")
        kinds, firsts = np.unique(self.kind[order], return_index=True)
        return zip(kinds.tolist(), np.split(order, firsts[1:]), strict=False)

    def addresses(self, commands: Any, port: Port) -> Any:
        return self._stream[self.starts[commands] + port.word]

    def _far(self, kind: int, commands: Array) -> Any:
        """The addresses of a transfer's side in DRAM, or else of its source."""
        own = self.descriptors[kind]
        name = "out.address" if own.fields["op"] == "store" else own.streamed[-1]
        return self._stream[self.starts[commands] + 1 + own.streamed.index(name)]

    def _count(self, kind: int, commands: Array, hardware: Hardware) -> None:
        fields, ports = self.descriptors[kind].fields, self.ports[kind]
        unit, written = unit_of(fields["op"]), sum(x.size for x in ports if x.writes)
        self.unit[commands] = UNITS.index(unit)
        on_chip = sum(port.size for port in ports if port.memory != DRAM)
        self.chip_bytes[commands] = on_chip + written * reads_output(fields["op"])
        if far := next((port for port in ports if port.memory == DRAM), None):
            bursts = far.bursts(self.addresses(commands, far), hardware.burst)
            self.dram_bytes[commands], self.bursts[commands] = far.size, bursts
            cycles = hardware.transfers(1, bursts)
        elif fields["op"] in ("move", "shift"):
            cycles = hardware.moves(1, written)
        elif unit == ARRAY:
            cycles, self.macs[commands] = _product(fields, hardware)
            cycles += hardware.issue_cycles
        else:
            points = fields["in0.extents" if "axes" in fields else "out.shape"]
            cycles = hardware.lane_cycles(prod(points)) + hardware.issue_cycles
        if hardware.rtl:
            cycles = lower(fields, hardware).duration(hardware, self._far(kind, commands))
        self.cycles[commands] = np.ceil(np.asarray(cycles) - 1e-9)
