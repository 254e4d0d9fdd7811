"""Encodes a stream as the four queues of commands that the chip fetches from DRAM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accc.runtime.formats import Array, width
from accc.runtime.npu.hardware import ARRAY, DRAM, UNITS, Hardware
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.design import Design
from accc.runtime.npu.isa.lowering import lower
from accc.runtime.npu.isa.requantisation import Unsupported
from accc.runtime.npu.model import memory_of, unit_of
from accc.runtime.npu.program import Descriptor, commands


@dataclass(frozen=True)
class Launch:
    """The commands between two ops of the host: for each unit, their address and their number."""

    queues: Sequence[int]
    lengths: Sequence[int]


class _Template:
    """A descriptor's command, with the bits of its waits and addresses still clear."""

    def __init__(self, descriptor: Descriptor, hardware: Hardware, design: Design) -> None:
        fields, self._design = descriptor.fields, design
        self.unit, lowered = unit_of(fields["op"]), lower(fields, hardware)
        if lowered.reach >> design.offset_bits:
            raise Unsupported(f"counts to {1 << design.offset_bits}, and not to {lowered.reach}")
        layout = encoding.COMMANDS[self.unit]
        self._word = encoding.packed(layout, lowered.fields)
        self._places = [
            (
                descriptor.streamed.index(f"{port}.address"),
                offset,
                encoding.position_of(layout, (*path, "start")),
                None if self.unit == ARRAY else encoding.position_of(layout, (*path, "memory")),
                memory_of(fields["op"], port) == DRAM,
                # Only a transfer takes elements apart.
                1 if lowered.runs is not None else width(fields[f"{port}.format"]),
                port == "out",
            )
            for path, port, offset in lowered.places
        ]

    def filled(self, addresses: Sequence[int], waits: Sequence[int]) -> bytes:
        word = self._word + sum(n << i * encoding.WAIT for i, n in enumerate(waits))
        for index, offset, start, flag, in_dram, size, written in self._places:
            address = addresses[index]
            if not in_dram:
                memory = address >= self._design.scratchpad
                if flag is None and memory != written:
                    raise Unsupported("multiplies from `buffer` into `accumulator_buffer` only")
                if address % size:
                    raise Unsupported(f"needs {size}-byte elements aligned, and not at {address}")
                word |= 0 if flag is None else memory << flag
                address -= memory * self._design.scratchpad
                address = address + offset & (1 << encoding.OFFSET) - 1
            word |= address << start
        return word.to_bytes(encoding.command_pitch(self.unit), "little")


def assemble(
    descriptors: Sequence[Descriptor],
    streams: Sequence[Array],
    waits: Array,
    hardware: Hardware,
    design: Design,
    address: int,
) -> tuple[bytes, list[Launch]]:
    """The queues of some consecutive `streams`, to lie from the page at `address` on.

    A launch counts its commands from 0 again, so its waits leave out those of earlier ones.
    """
    templates = [_Template(descriptor, hardware, design) for descriptor in descriptors]
    rows: Iterator[list[int]] = iter(waits.tolist())
    image, launches, before = bytearray(), [], [0] * len(UNITS)
    for stream in streams:
        queues: dict[str, list[bytes]] = {unit: [] for unit in UNITS}
        for number, addresses in commands(descriptors, stream):
            own = [max(n - done, 0) for n, done in zip(next(rows), before, strict=True)]
            queues[templates[number].unit].append(templates[number].filled(addresses, own))
        starts, lengths = [], [len(queue) for queue in queues.values()]
        for unit, queue in queues.items():
            image += bytes(-len(image) % encoding.command_pitch(unit))
            starts.append(address + len(image))
            image += b"".join(queue)
        if max(lengths) >> encoding.WAIT or address + len(image) >> encoding.ADDRESS:
            raise Unsupported("addresses 4 GiB, and runs under 2**24 commands of a unit at once")
        launches.append(Launch(starts, lengths))
        before = [done + n for done, n in zip(before, lengths, strict=True)]
    return bytes(image), launches
