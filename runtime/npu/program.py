"""The stored form of an instruction stream.

Commands of a loop differ mostly in their addresses, so the rest of each is kept once, as a
descriptor. In the stream, a command is its descriptor's number followed by its addresses.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accc.runtime.formats import Array

ILA = "ila.json"
DESCRIPTORS = "descriptors.json"
STREAM = "stream.npy"
# A row for each command: how many commands of each unit must have ended before it starts; and then
# its op, as a position among the plan's `ops`, each of which has a `label` and a layer's `name`.
WAITS = "waits.npy"
# With `rtl`: all of DRAM before a run, with the weights and the encoded commands.
IMAGE = "memory.bin"


@dataclass(frozen=True)
class Descriptor:
    """The fixed `fields` of a command, and the names of those that the stream supplies."""

    fields: Mapping[str, Any]
    streamed: Sequence[str]


def commands(descriptors: Sequence[Descriptor], stream: Array) -> Iterator[tuple[int, list[int]]]:
    """Each command of a stream, as its descriptor's number and its streamed values."""
    lengths = [len(descriptor.streamed) + 1 for descriptor in descriptors]
    words: list[int] = stream.tolist()
    position = 0
    while position < len(words):
        end = position + lengths[words[position]]
        yield words[position], words[position + 1 : end]
        position = end
