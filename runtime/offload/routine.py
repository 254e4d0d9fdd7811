"""A routine: what the host does to make an accelerator compute one operation.

It is a list of commands, and of writes that move data between the host's memory and the
accelerator's. On a bus, such a write stands for one command for each word, and a trace spells
those out.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Protocol

import numpy as np

from accc.runtime.errors import Error, SimulationError
from accc.runtime.formats import Array, width
from accc.runtime.ila import language as ila
from accc.runtime.ila.datapath import ANSWER, WORD, dense
from accc.runtime.ila.machine import Machine
from accc.runtime.ila.replay import off_chip_memory
from accc.runtime.ila.traces import Access, Case, Image

HOST = "host"


@dataclass(frozen=True)
class Routine:
    """`operands` and `result` lie in the host's memory; one that stays on chip is None."""

    operands: tuple[ila.Tile | None, ...]
    result: ila.Tile | None
    actions: tuple[ila.Write | ila.Command, ...]

    def to_json(self) -> Any:
        return ila.to_json((self.operands, self.result, self.actions))

    @staticmethod
    def from_json(data: Any) -> "Routine":
        return Routine(*ila.from_json(data))

    def put(self, machine: Machine, operands: Sequence[Array | None]) -> None:
        for tile, value in zip(self.operands, operands, strict=True):
            if tile is not None:
                machine.view(tile)[...] = value

    def run(self, machine: "Runner") -> None:
        for number, action in enumerate(self.actions):
            try:
                _act(machine, action)
            except SimulationError as error:
                raise SimulationError(f"step {number}: {error}") from None

    def transfers(self, model: ila.Ila) -> Counter[str]:
        """The commands and the traffic of the writes."""
        on_chip = {memory.name for memory in model.memories if not memory.off_chip} - {HOST}
        counts: Counter[str] = Counter()
        for write in self.actions:
            for tile, inwards in accesses(write) if isinstance(write, ila.Write) else ():
                if any(port.memory == tile.memory for port in model.ports):
                    counts["instructions"] += tile_bytes(tile) // WORD
                if tile.memory in on_chip:
                    counts["dram_read_bytes" if inwards else "dram_write_bytes"] += tile_bytes(tile)
        return counts

    def record(self, machine: Machine, name: str) -> Case:
        """Run it in one lane, and note every command with what it should give."""
        if machine.model.trace == "words":
            return self._record_words(machine, name)
        case = Case(name)
        for action in self.actions:
            _act(machine, action)
            if isinstance(action, ila.Command):
                mode, address, data = (dict(action.fields)[k] for k in ("mode", "address", "data"))
                if mode == "R":
                    data = int.from_bytes(machine.view(ANSWER).tobytes(), "little")
                case.accesses.append(Access(mode, address, data))
                continue
            for tile, inwards in accesses(action):
                case.accesses += _spelled(machine, tile, inwards)
        return case

    def _record_words(self, machine: Machine, name: str) -> Case:
        dram, case = off_chip_memory(machine.model), Case(name)

        def image(inwards: bool) -> list[Image]:
            """Everything that the host touches, or only what it reads."""
            writes = [x for x in self.actions if isinstance(x, ila.Write)]
            touched = (pair for write in writes for pair in accesses(write))
            spans = [_span(x) for x, way in touched if x.memory == dram and way in (inwards, False)]
            start, end = min(low for low, _ in spans), max(high for _, high in spans)
            return [Image(start, machine.view(dense(dram, "uint8", start, end - start)).tobytes())]

        for action in self.actions:
            if isinstance(action, ila.Command):
                case.before = case.before or image(inwards=True)
                case.words.append(dict(action.fields)["word"])
            elif case.words and action.target.memory == dram:
                raise Error(f"a trace of {name!r} cannot hold a write of {dram} between commands")
            _act(machine, action)
        case.after = image(inwards=False)
        return case


class Runner(Protocol):
    """Either evaluator."""

    def issue(self, fields: Mapping[str, Any]) -> None: ...

    def perform(self, write: ila.Write) -> None: ...


def _act(machine: Runner, action: ila.Write | ila.Command) -> None:
    if isinstance(action, ila.Write):
        machine.perform(action)
    else:
        machine.issue(dict(action.fields))


def with_host(model: ila.Ila, sizes: Counter[str]) -> ila.Ila:
    """The ILA beside the host's memory, with as much off chip as its routines take."""
    memories = (replace(m, size=sizes[m.name]) if m.off_chip else m for m in model.memories)
    return replace(model, memories=(*memories, ila.Memory(HOST, sizes[HOST])))


def accesses(write: ila.Write) -> Iterator[tuple[ila.Tile, bool]]:
    """The tiles that a write reads, and then the one that it writes, with whether it does."""
    for node, _ in ila.uses(write.value).values():
        if isinstance(node, ila.Tile):
            yield node, False
    yield write.target, True


def geometry(tile: ila.Tile) -> tuple[int, tuple[int, ...], tuple[int, ...], int]:
    """The address, shape, strides and element size of a tile that the host names."""
    address, shape, strides, format = ila.control(
        (tile.address, tile.shape, tile.strides, tile.format), {}
    )
    return address, shape, strides, width(format)


def tile_bytes(tile: ila.Tile) -> int:
    _, shape, _, size = geometry(tile)
    return prod(shape) * size


def _span(tile: ila.Tile) -> tuple[int, int]:
    address, shape, strides, size = geometry(tile)
    return address, address + size + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def _spelled(machine: Machine, tile: ila.Tile, inwards: bool) -> list[Access]:
    """One command for each word of a tile, if it lies on the bus."""
    address, shape, strides, size = geometry(tile)
    for port in machine.model.ports:
        if port.memory == tile.memory and 0 <= address - port.offset < port.size:
            words = np.indices((*shape[:-1], shape[-1] * size // WORD))
            places = np.tensordot([*strides[:-1], WORD], words, 1) + address
            content, mode = machine.view(tile).tobytes(), port.modes[not inwards]
            return [
                Access(mode, at, int.from_bytes(content[i * WORD : (i + 1) * WORD], "little"))
                for i, at in enumerate((places + (port.base - port.offset)).ravel().tolist())
            ]
    return []
