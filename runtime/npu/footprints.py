"""What the commands of a stream touch and cost, read from their descriptors, all at once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from accc.runtime.formats import Array, width
from accc.runtime.npu.hardware import (
    ARRAY,
    DRAIN,
    DRAM,
    FETCH,
    FLASH,
    INPUTS,
    OPERANDS,
    OUTPUTS,
    SCRATCHPAD,
    Accesses,
    Hardware,
)
from accc.runtime.npu.isa.lowering import lower
from accc.runtime.npu.mapping import Mapping as ArrayMapping
from accc.runtime.npu.mapping import Product, array_accesses, array_cycles
from accc.runtime.npu.model import memory_of, reads_output, unit_of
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
    level: str = SCRATCHPAD
    operand: str = INPUTS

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
        level, operand = fields.get(f"{port}.level", memory), fields.get(f"{port}.operand", INPUTS)
        strides = fields[f"{port}.strides"]
        ports.append(Port(memory, port == "out", word, size, shape, strides, level, operand))
    return [port for port in ports if port.size]


def product_sizes(fields: Mapping[str, Any]) -> tuple[int, int, int, int]:
    """Its groups, terms, channels and positions."""
    terms = groups = channels = positions = 1
    for axis, (a, b) in enumerate(zip(fields["in0.extents"], fields["in1.extents"], strict=True)):
        if axis in fields["axes"]:
            terms *= a if "records" in fields else max(a, b)
        elif a == b:
            groups *= a
        else:
            positions, channels = positions * a, channels * b
    return groups, terms, channels, positions


def _mapped(fields: Mapping[str, Any], hardware: Hardware) -> tuple[Any, Accesses]:
    """The cycles and the accesses of a product that has a mapping."""
    dims, mapping = fields["dims"], ArrayMapping.parse(fields["mapping"])
    extents = dict(zip(dims, map(max, fields["in0.extents"], fields["in1.extents"]), strict=True))
    ports = "in0", "in1", "out"
    axes = [
        tuple(
            tuple((dim, step) for dim, step in zip(dims, steps, strict=True) if step)
            for steps in zip(*fields[f"{port}.steps"], strict=True)
        )
        for port in ports[:2]
    ]
    axes.append(tuple(((dim, 1),) for i, dim in enumerate(dims) if i not in fields["axes"]))
    own = Product(tuple(dims), tuple(axes), tuple(width(fields[f"{x}.format"]) for x in ports))

    def shapes(some: Sequence[str]) -> list[tuple[int, dict[str, int]]]:
        return [(1, {dim: extents[dim] for dim in some})]

    homes = [fields[f"{port}.level"] for port in ports]
    fresh = 0 if reads_output(fields["op"]) else prod(fields["out.shape"])
    accesses = array_accesses(own, mapping, hardware, shapes, homes, fresh)
    cycles = hardware.fed(
        array_cycles(own, mapping, shapes), accesses, prod(mapping.lanes.values())
    )
    for home, role, port in zip(homes, OPERANDS, ports, strict=True):
        accesses.add(home, fields[f"{port}.operand"], *accesses.pop((home, role)))
    return cycles + hardware.fill_and_drain, accesses


class Footprints:
    """Arrays with an entry for each command of a stream. `unit` counts in the hardware's units.

    `accesses` are those of all commands. `by_formula` is the part of them that is not simply a tile
    read or written once, as the simulator does it. `off_chip` has the bytes of the bursts.
    """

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
        self.hardware, self.energy = hardware, np.zeros(len(starts))
        self.unit, self.cycles, self.dram_bytes, self.bursts, self.macs = np.zeros(
            (5, len(starts)), np.int64
        )
        self.accesses, self.by_formula, self.off_chip = Accesses(), Accesses(), Accesses()
        for kind, commands in self.by_kind():
            self._count(kind, commands, hardware)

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
        op, unit = fields["op"], fields.get("unit") or unit_of(fields["op"])
        self.unit[commands] = hardware.unit_number(unit, fields.get("core", 0))
        tiles = Accesses()
        for port in (x for x in ports if x.memory == SCRATCHPAD):
            reads = not port.writes or reads_output(op)
            tiles.add(port.level, port.operand, port.size * reads, port.size * port.writes)
        accesses = Accesses(tiles)
        if far := next((port for port in ports if port.memory in (DRAM, FLASH)), None):
            bursts = far.bursts(self.addresses(commands, far), hardware.burst)
            self.dram_bytes[commands], self.bursts[commands] = far.size, bursts
            cycles = hardware.transfers_alone(1, bursts, far.memory == FLASH)
            if limit := hardware.level(next(iter(tiles))[0]).width:
                cycles = np.maximum(cycles, far.size / limit)
            self.energy[commands] = hardware.burst_energy(bursts, far.memory == FLASH, far.writes)
            ways = np.array([not far.writes, far.writes])
            self.accesses.add(far.memory, far.operand, *ways * far.size * len(commands))
            self.off_chip.add(far.memory, far.operand, *ways * bursts.sum() * hardware.burst)
        elif op in ("move", "shift"):
            cycles = hardware.issue_cycles + hardware.port_cycles(tiles)
            if unit not in (FETCH, DRAIN):
                cycles = max(cycles, hardware.moves(1, sum(x.size for x in ports if x.writes)))
        elif unit == ARRAY:
            sizes = product_sizes(fields)
            cycles, self.macs[commands] = hardware.product_cycles(*sizes), prod(sizes)
            if "mapping" in fields:
                cycles, accesses = _mapped(fields, hardware)
            else:
                cycles = hardware.fed(cycles, accesses, 1)
            cycles += hardware.issue_cycles
            self.energy[commands] = self.macs[commands] * hardware.mac_energy
        else:
            if fields.get("inline"):  # the last sums never reach their memory
                accesses.add(ports[1].level, OUTPUTS, -ports[1].size, -ports[1].size)
            points = fields["in0.extents" if "axes" in fields else "out.shape"]
            cycles = max(hardware.lane_cycles(prod(points)), hardware.port_cycles(accesses))
            cycles += hardware.issue_cycles + hardware.vector_latency
        if hardware.rtl:
            cycles = lower(fields, hardware).duration(hardware, self._far(kind, commands))
        self.cycles[commands] = np.ceil(np.asarray(cycles) - 1e-9)
        self.energy[commands] += hardware.access_energy(accesses)
        self.accesses.include(accesses, len(commands))
        if accesses != tiles:
            self.by_formula.include(accesses, len(commands))
            self.by_formula.include(tiles, -len(commands))
