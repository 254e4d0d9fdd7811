"""Runs a stream of descriptors on an ILA whose instructions are plain updates, as `npu`'s are.

Each descriptor is decoded once, into closures over whole tiles. They take a command's streamed
values, and every tile in them has a leading lane axis.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import prod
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
    """The state of an ILA, and the means to execute commands on it.

    `levels` has the first address of each level on chip. If it `counts_zeros`, `zeros` has each
    lane's products with a zero factor.
    """

    def __init__(
        self,
        model: ila.Ila,
        descriptors: Sequence[Descriptor],
        lanes: int = 1,
        levels: Mapping[str, int] | None = None,
        counts_zeros: bool = False,
    ) -> None:
        self.zeros = np.zeros(lanes, np.int64) if counts_zeros else None
        self.model = model
        self.lanes = lanes
        self.levels = levels or {}
        edges = list(self.levels.values())[1:]
        self.memories = {
            x.name: MemoryState(x, lanes, () if x.off_chip else edges) for x in model.memories
        }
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
        counts = Counter(dram_bytes=0, instructions=self.executed.total())
        self.executed.clear()
        for name, state in self.memories.items():
            for way, own in (("read", state.bytes_read), ("write", state.bytes_written)):
                names = [name] if state.memory.off_chip else self.levels
                counts.update({f"{x}_{way}_bytes": n for x, n in zip(names, own, strict=False)})
                counts["dram_bytes"] += own[0] * state.memory.off_chip
                own[:] = [0] * len(own)
        return counts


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

    def _dot(
        self, a: Value, b: Value, axes: Sequence[int], format: str
    ) -> Callable[[Array, Array], Array]:
        dot, zeros = super()._dot(a, b, axes, format), self._simulator.zeros
        if zeros is None:
            return dot
        shape = broadcast(a.shape, b.shape)

        def counted(x: Array, y: Array) -> Array:
            # Each factor's non-zeros add up along the axes that the other lacks.
            ours, theirs = (
                np.count_nonzero(
                    own, tuple(i + 1 for i, n in enumerate(other.shape) if n == 1), keepdims=True
                )
                for own, other in ((x, b), (y, a))
            )
            zeros[:] += prod(shape) - (ours * theirs).sum(tuple(range(1, len(shape) + 1)))
            return dot(x, y)

        return counted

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
