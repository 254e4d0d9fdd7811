"""The NumPy evaluator of the ILA language.

Each descriptor is decoded once, into closures over whole tiles. They take a command's streamed
values, and every tile in them has a leading lane axis.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from accc.runtime import scalar
from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array, numpy_type, parse_number
from accc.runtime.ila import language as ila
from accc.runtime.ila.memory import MemoryState, Pattern
from accc.runtime.ila.program import Descriptor, commands
from accc.runtime.tiles import plan_dot

Words = Sequence[int]


@dataclass(frozen=True)
class _Value:
    shape: tuple[int, ...]
    format: str
    get: Callable[[Words], Array]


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
        """What all lanes did together since the last call."""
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
        return Counter({name: count * self.lanes for name, count in counts.items()})


class _Decoder:
    def __init__(self, simulator: Simulator, descriptor: Descriptor) -> None:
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
        if value.format != format or _broadcast(value.shape, shape) != shape:
            raise SimulationError(
                f"cannot write {value.format}{list(value.shape)} to {format}{list(shape)}"
            )
        return *self._access(write.target), value.get

    def _vector(self, node: ila.Vector) -> _Value:
        control = self._control
        match node:
            case ila.Tile():
                pattern, address = self._access(node)
                shape = tuple(control(node.shape))
                return _Value(shape, control(node.format), lambda w: pattern.read(address(w)))
            case ila.Splat():
                format = control(node.format)
                number = np.full(1, parse_number(control(node.value)), numpy_type(format))
                return _Value((), format, lambda _: number)
            case ila.Pad():
                widths = control(node.before), control(node.after)
                return _pad(self._vector(node.tile), *widths, control(node.value))
            case ila.Slide():
                shape = tuple(control(node.shape))
                return _slide(
                    self._vector(node.tile), shape, control(node.origin), control(node.steps)
                )
            case ila.Apply():
                operands = [self._vector(operand) for operand in node.operands]
                indices = tuple(range(len(operands)))
                step = scalar.Step(control(node.function), control(node.format), indices)
                return _run(scalar.Body(tuple(x.format for x in operands), (step,)), operands)
            case ila.Run():
                body = scalar.Body.from_json(control(node.program))
                return _run(body, [self._vector(p) for p in node.ports[: len(body.arguments)]])
            case ila.Dot():
                a, b = self._vector(node.left), self._vector(node.right)
                axes, format = control(node.axes), control(node.format)
                dot = plan_dot(a.shape, b.shape, axes, format)
                shape = _reduced(_broadcast(a.shape, b.shape), axes)
                return _Value(shape, format, lambda w: dot(a.get(w), b.get(w)))
            case ila.Fold():
                x, function = self._vector(node.tile), control(node.function)
                axes, format = control(node.axes), control(node.format)
                after_lanes = tuple(axis + 1 for axis in axes)
                return _Value(
                    _reduced(x.shape, axes),
                    format,
                    lambda w: scalar.fold(function, x.get(w), after_lanes, format),
                )
            case ila.Opaque():
                x, declared = self._vector(node.operand), self._simulator.model.function(node.name)
                table = np.array(declared.table, numpy_type(declared.format))
                bits = f"u{numpy_type(x.format).itemsize}"
                return _Value(x.shape, declared.format, lambda w: table[x.get(w).astype(bits)])


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Tiles combine at equal rank only, so that their lane axes meet. Splats have no rank."""
    try:
        if len({len(shape) for shape in shapes if shape}) <= 1:
            return np.broadcast_shapes(*shapes)
    except ValueError:
        pass
    raise SimulationError(f"tiles of shapes {[list(shape) for shape in shapes]} do not combine")


def _reduced(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _pad(x: _Value, before: Sequence[int], after: Sequence[int], value: str) -> _Value:
    if not any(before) and not any(after):
        return x
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    inside: Any = (..., *(slice(b, b + n) for b, n in zip(before, x.shape, strict=True)))
    number = parse_number(value)

    def get(words: Words) -> Array:
        tile = x.get(words)
        padded = np.full((len(tile), *shape), number, tile.dtype)
        padded[inside] = tile
        return padded

    return _Value(shape, x.format, get)


def _slide(
    x: _Value, shape: tuple[int, ...], origin: Sequence[int], steps: Sequence[Sequence[int]]
) -> _Value:
    for axis, size in enumerate(x.shape):
        reaches = [(n - 1) * step[axis] for n, step in zip(shape, steps, strict=True)]
        low = origin[axis] + sum(min(reach, 0) for reach in reaches)
        high = origin[axis] + sum(max(reach, 0) for reach in reaches)
        if low < 0 or high >= size:
            raise SimulationError(f"a window reaches {low} to {high} on an axis of {size}")
    corner: Any = (..., *(slice(start, None) for start in origin))
    strides_for: dict[tuple[int, ...], tuple[int, ...]] = {}
    bits = f"u{numpy_type(x.format).itemsize}"  # as_strided knows NumPy's own formats only

    def get(words: Words) -> Array:
        tile = x.get(words)[corner]
        if tile.strides not in strides_for:
            moves = (int(np.dot(step, tile.strides[1:])) for step in steps)
            strides_for[tile.strides] = (tile.strides[0], *moves)
        window = as_strided(tile.view(bits), (len(tile), *shape), strides_for[tile.strides])
        typed: Array = window.view(tile.dtype)
        return typed

    return _Value(shape, x.format, get)


def _run(body: scalar.Body, operands: Sequence[_Value]) -> _Value:
    formats = body.formats
    if body.arguments != tuple(x.format for x in operands):
        raise SimulationError(f"a program on {body.arguments} got {[x.format for x in operands]}")
    for step in body.steps:
        given = [formats[i] for i in step.operands]
        if step.function != "literal" and (
            problem := scalar.type_error(step.function, given, step.format)
        ):
            raise SimulationError(problem)
    shape = _broadcast(*(x.shape for x in operands))
    return _Value(shape, body.result, lambda words: body(*[x.get(words) for x in operands]))
