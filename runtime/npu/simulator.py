"""Runs a stream of descriptors on an ILA whose instructions are plain updates, as `npu`'s are.

Each descriptor is decoded once, into closures over whole tiles. They take a command's streamed
values, and every tile in them has a leading lane axis.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array
from accc.runtime.ila import language as ila
from accc.runtime.ila.vectors import Value, VectorCompiler, Words, broadcast
from accc.runtime.npu.memory import MemoryState, Pattern
from accc.runtime.npu.program import Descriptor, commands


class Simulator:
    """The state of an ILA, and the means to execute commands on it."""

    def __init__(self, model: ila.Ila, descriptors: Sequence[Descriptor], lanes: int = 1) -> None:
        self.model = model
        self.lanes = lanes
        self.memories = {memory.name: MemoryState(memory, lanes) for memory in model.memories}
        self.executed: Counter[str] = Counter()
        self._descriptors = descriptors
        self._decoded: dict[int, tuple[str, Callable[[Words], None]]] = {}

    def execute(self, stream: Array) -> None:
        with np.errstate(all="ignore"):
            for position, (number, words) in enumerate(commands(self._descriptors, stream)):
                try:
                    if number not in self._decoded:
                        self._decoded[number] = _Decoder(self, self._descriptors[number]).decode()
                    name, update = self._decoded[number]
                    update(words)
                except SimulationError as error:
                    raise SimulationError(f"command {position}: {error}") from None
                self.executed[name] += 1

    def take_counters(self) -> Counter[str]:
        """What each lane did since the last call."""
        off_chip = [state for state in self.memories.values() if state.memory.off_chip]
        read = sum(state.bytes_read for state in off_chip)
        written = sum(state.bytes_written for state in off_chip)
        counts = {
            "dram_bytes": read + written,
            "dram_read_bytes": read,
            "dram_write_bytes": written,
            "instructions": self.executed.total(),
        }
        self.executed.clear()
        for state in off_chip:
            state.bytes_read = state.bytes_written = 0
        return Counter(counts)


class _Decoder(VectorCompiler):
    def __init__(self, simulator: Simulator, descriptor: Descriptor) -> None:
        super().__init__(simulator.model)
        self._simulator = simulator
        self._descriptor = descriptor

    def decode(self) -> tuple[str, Callable[[Words], None]]:
        instruction = self._simulator.model.decode(self._descriptor.fields)
        writes = [self._write(update) for update in instruction.updates]
        if len(writes) == 1:
            ((pattern, address, value),) = writes
            return instruction.name, lambda words: pattern.write(address(words), value(words))

        def update(words: Words) -> None:
            tiles = [value(words).copy() for _, _, value in writes]
            for (pattern, address, _), tile in zip(writes, tiles, strict=True):
                pattern.write(address(words), tile)

        return instruction.name, update

    def _control(self, expression: ila.Control) -> Any:
        return ila.control(expression, self._descriptor.fields)

    def _access(self, tile: ila.Tile) -> tuple[Pattern, Callable[[Words], int]]:
        layout = map(self._control, (tile.format, tile.shape, tile.strides))
        pattern = Pattern(self._simulator.memories[tile.memory], *layout)
        if isinstance(tile.address, ila.Field) and tile.address.name in self._descriptor.streamed:
            return pattern, itemgetter(self._descriptor.streamed.index(tile.address.name))
        address: int = self._control(tile.address)
        return pattern, lambda _: address

    def _write(
        self, write: ila.Write
    ) -> tuple[Pattern, Callable[[Words], int], Callable[[Words], Array]]:
        value = self._vector(write.value)
        shape, format = tuple(self._control(write.target.shape)), self._control(write.target.format)
        if value.format != format or broadcast(value.shape, shape) != shape:
            raise SimulationError(
                f"cannot write {value.format}{list(value.shape)} to {format}{list(shape)}"
            )
        return *self._access(write.target), value.get

    def _leaf(self, node: ila.Tile | ila.Bytes | ila.Argument) -> Value:
        if not isinstance(node, ila.Tile):
            raise SimulationError(f"{type(node).__name__} has no meaning in a descriptor")
        pattern, address = self._access(node)
        shape = tuple(self._control(node.shape))
        return Value(shape, self._control(node.format), lambda w: pattern.read(address(w)))
