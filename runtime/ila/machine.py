"""The NumPy evaluator of an ILA with programs: the simulator of VTA, FlexASR and their like.

Samples run side by side in lanes, under one control flow. That flow cannot depend on their data,
so the writes of one run can be put on a tape, and played again for the next samples.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array, numpy_type, width
from accc.runtime.ila import language as ila
from accc.runtime.ila.control import Expression, Scope, control
from accc.runtime.ila.datapath import RESPONSE
from accc.runtime.ila.sequencer import Sequencer, low_bytes
from accc.runtime.ila.vectors import Value, VectorCompiler, Words, broadcast
from accc.runtime.integers import round_up

Tape = list[Callable[[], None]]
_MOST_TABLE_BITS = 20


@dataclass(frozen=True)
class _Layout:
    """A tile without its address. With `gathered` axes, an array of addresses leads it."""

    memory: str
    format: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    gathered: tuple[int, ...] | None

    @property
    def full_shape(self) -> tuple[int, ...]:
        return (*(self.gathered or ()), *self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """The first byte and the one after the last, from the address."""
        moves = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(x, 0) for x in moves), sum(max(x, 0) for x in moves) + width(self.format)


def _regular(addresses: Array) -> tuple[int, ...] | None:
    """The strides of addresses that are evenly spaced along every axis."""
    strides, rest = [], addresses
    for size in addresses.shape:
        steps = rest[1:] - rest[:-1]
        strides.append(int(steps.flat[0]) if size > 1 else 0)
        if (steps != strides[-1]).any():
            return None
        rest = rest[0]
    return tuple(strides)


class _Form:
    """What a write needs from the control state, and its code for each answer so far."""

    def __init__(self, write: ila.Write) -> None:
        self.write = write
        nodes = [node for node, _ in ila.uses(write.value).values()]
        self.tiles = [write.target, *(x for x in nodes if isinstance(x, ila.Tile))]
        self.data = [x for x in nodes if isinstance(x, ila.Bytes)]
        self.controls = [
            value
            for node in nodes
            if not isinstance(node, ila.Tile | ila.Bytes)
            for value in vars(node).values()
            if _varies(value)
        ]
        self.compiled: dict[Any, _Compiled] = {}


def _varies(value: Any) -> bool:
    return any(map(_varies, value)) if isinstance(value, tuple) else isinstance(value, Expression)


def _frozen(value: Any) -> Any:
    return tuple(value.ravel().tolist()) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class _Compiled:
    value: Callable[[Words], Array]
    store: Callable[[Words, Array], None]
    bytes_read: int
    bytes_written: int

    def run(self, words: Words) -> None:
        self.store(words, self.value(words))


class Machine(Sequencer):
    """The whole state of an ILA, which starts as zeros. `counters` are those of one lane."""

    def __init__(self, model: ila.Ila, lanes: int = 1, fast: bool = True) -> None:
        self.lanes = lanes
        self.counters: Counter[str] = Counter()
        self.tape: Tape | None = None
        self.memories = {memory.name: memory for memory in (*model.memories, RESPONSE)}
        self.data = {
            m.name: np.zeros((lanes, round_up(m.size, 64)), np.uint8)
            for m in self.memories.values()
            if not m.control
        }
        self._forms: dict[int, _Form] = {}
        self._tables: dict[tuple[Any, ...], Array] = {}
        super().__init__(model, fast)

    def issue(self, fields: Mapping[str, Any]) -> None:
        super().issue(fields)
        self.counters["instructions"] += 1

    def perform(self, write: ila.Write) -> None:
        """Make a write as the host does. It is no access by the accelerator, so nothing counts."""
        self._play(self._prepared(write, self.scope({}), counted=False))

    def view(self, tile: ila.Tile) -> Array:
        """The elements of a tile with plain numbers for its geometry, as a writable view."""
        layout, address = self._locate(tile, self.scope({}))
        return self.reader(layout)(address)

    def _play(self, action: Callable[[], None]) -> None:
        action()
        if self.tape is not None:
            self.tape.append(action)

    def _write(self, writes: Sequence[ila.Write], scope: Scope) -> None:
        if len(writes) == 1:
            self._play(self._prepared(writes[0], scope, counted=True))
            return
        pairs = [self._counted(write, scope) for write in writes]

        def together() -> None:
            values = [compiled.value(words).copy() for compiled, words in pairs]
            for (compiled, words), value in zip(pairs, values, strict=True):
                compiled.store(words, value)

        self._play(together)

    def _prepared(self, write: ila.Write, scope: Scope, counted: bool) -> Callable[[], None]:
        compiled, words = (self._counted if counted else self._compiled)(write, scope)
        if write.target.memory not in self.registers:
            return partial(compiled.run, words)
        values = compiled.value(words).copy()
        compiled.store(words, values[:1])

        def check() -> None:
            if (compiled.value(words) != values[:1]).any():
                raise SimulationError(f"{write.target.memory} would differ between samples")

        return check

    def _counted(self, write: ila.Write, scope: Scope) -> tuple[_Compiled, Words]:
        compiled, words = self._compiled(write, scope)
        if write.traffic:
            self.counters["dram_read_bytes"] += compiled.bytes_read
            self.counters["dram_write_bytes"] += compiled.bytes_written
        return compiled, words

    def _compiled(self, write: ila.Write, scope: Scope) -> tuple[_Compiled, Words]:
        if (form := self._forms.get(id(write))) is None:
            form = self._forms[id(write)] = _Form(write)
        layouts, addresses = zip(*[self._locate(tile, scope) for tile in form.tiles], strict=True)
        key = layouts, *[_frozen(control(each, scope)) for each in form.controls]
        if (compiled := form.compiled.get(key)) is None:
            compiled = form.compiled[key] = _WriteCompiler(self, form, layouts, scope).compile()
        data = [low_bytes(control(x.value, scope), x.size)[None] for x in form.data]
        return compiled, (*addresses, *data)

    def _locate(self, tile: ila.Tile, scope: Scope) -> tuple[_Layout, Any]:
        address, gathered = control(tile.address, scope), None
        shape, strides = control(tile.shape, scope), control(tile.strides, scope)
        first = last = address
        if isinstance(address, np.ndarray):
            if address.size and (steps := _regular(address)) is not None:
                shape, strides = (*address.shape, *shape), (*steps, *strides)
                first = last = address = int(address.flat[0])
            else:
                gathered, first, last = (
                    address.shape,
                    address.min(initial=0),
                    address.max(initial=0),
                )
        if tile.memory not in self.memories:
            raise SimulationError(f"{self.model.name} has no memory {tile.memory!r}")
        layout = _Layout(tile.memory, control(tile.format, scope), shape, strides, gathered)
        (low, high), size = layout.reach, self.memories[tile.memory].size
        if min(layout.full_shape, default=1) < 1:
            raise SimulationError(
                f"a tile of {tile.memory} has the shape {list(layout.full_shape)}"
            )
        if first + low < 0 or last + high > size:
            raise SimulationError(
                f"an access to {tile.memory} bytes {first + low} to {last + high} is out of range: "
                f"it has {size} bytes"
            )
        return layout, address

    def reader(self, layout: _Layout) -> Callable[[Any], Array]:
        """From an address to a view of the tile there; from many, to a copy."""
        if layout.gathered is not None:
            everywhere, low = self._everywhere(layout)
            return lambda addresses: everywhere[:, addresses + low]
        data, dtype = self._bytes(layout.memory), numpy_type(layout.format)
        shape, strides = (len(data), *layout.shape), (data.shape[1], *layout.strides)
        return lambda address: np.ndarray(shape, dtype, data, address, strides)

    def writer(self, layout: _Layout) -> Callable[[Words, Array], None]:
        if layout.gathered is not None:
            everywhere, low = self._everywhere(layout)
            return lambda words, tile: everywhere.__setitem__((slice(None), words[0] + low), tile)
        view = self.reader(layout)
        return lambda words, tile: view(words[0]).__setitem__(..., tile)

    def _bytes(self, memory: str) -> Array:
        return self.registers[memory][None] if memory in self.registers else self.data[memory]

    def _everywhere(self, layout: _Layout) -> tuple[Array, int]:
        """The tile at every byte of its memory, and what to add to an address to find one."""
        data, (low, high) = self._bytes(layout.memory), layout.reach
        shape = (len(data), data.shape[1] - (high - low) + 1, *layout.shape)
        strides = (data.shape[1], 1, *layout.strides)
        return np.ndarray(shape, numpy_type(layout.format), data, -low, strides), low

    def table(self, name: str, parameters: tuple[int, ...]) -> Array:
        """A function's value on every bit pattern."""
        if (name, parameters) not in self._tables:
            function = self.model.definition(name)
            text = json.dumps(ila.to_json((function, parameters)))
            self._tables[name, parameters] = _tabulated(text)
        return self._tables[name, parameters]


@lru_cache(maxsize=32)
def _tabulated(text: str) -> Array:
    """Keyed by the text of a function and its parameters, so that machines share their tables."""
    function, parameters = ila.from_json(json.loads(text))
    if not 0 < function.bits <= _MOST_TABLE_BITS:
        raise SimulationError(f"{function.name} must take 1 to {_MOST_TABLE_BITS} bits")
    scope = Scope(dict(zip(function.parameters, parameters, strict=True)), {})
    value = _TableCompiler(function.bits, scope).with_sharing(function.body)
    return np.ascontiguousarray(value.get(())[0])


class _TableCompiler(VectorCompiler):
    def __init__(self, bits: int, scope: Scope) -> None:
        super().__init__(ila.Ila("a function's body", (), ()))
        self._bits, self._scope = bits, scope

    def _control(self, expression: ila.Control) -> Any:
        return control(expression, self._scope)

    def _leaf(self, node: ila.Tile | ila.Bytes | ila.Argument) -> Value:
        if not isinstance(node, ila.Argument):
            raise SimulationError("the body of a function reads nothing but its argument")
        patterns = np.arange(1 << self._bits)
        if node.format.startswith("int"):
            patterns[len(patterns) // 2 :] -= len(patterns)
        return Value(patterns.shape, node.format, lambda _: patterns.astype(node.format)[None])


class _WriteCompiler(VectorCompiler):
    def __init__(
        self, machine: Machine, form: _Form, layouts: Sequence[_Layout], scope: Scope
    ) -> None:
        super().__init__(machine.model)
        self._machine, self._scope, self._form, self._layouts = machine, scope, form, layouts
        leaves: list[ila.Vector] = [*form.tiles, *form.data]
        self._slots = {id(leaf): slot for slot, leaf in enumerate(leaves)}

    def _control(self, expression: ila.Control) -> Any:
        return _frozen(control(expression, self._scope))

    def _table(self, call: ila.Call) -> Array:
        return self._machine.table(call.name, self._control(call.parameters))

    def compile(self) -> _Compiled:
        value, (target, *sources) = self.with_sharing(self._form.write.value), self._layouts
        shape = target.full_shape
        if value.format != target.format or broadcast(value.shape, shape) != shape:
            raise SimulationError(
                f"cannot write {value.format}{list(value.shape)} to {target.format}{list(shape)}"
            )
        store = self._machine.writer(target)
        return _Compiled(value.get, store, sum(map(self._traffic, sources)), self._traffic(target))

    def _traffic(self, layout: _Layout) -> int:
        off_chip = self._machine.memories[layout.memory].off_chip
        return prod(layout.full_shape) * width(layout.format) * off_chip

    def _leaf(self, node: ila.Tile | ila.Bytes | ila.Argument) -> Value:
        if isinstance(node, ila.Argument):
            raise SimulationError("an Argument stands outside any function")
        slot = self._slots[id(node)]
        if isinstance(node, ila.Bytes):
            return Value((node.size,), "uint8", lambda words: words[slot])
        if node.memory in self._machine.registers:
            raise SimulationError(f"{node.memory} is a control memory; read it with Peek")
        layout = self._layouts[slot]
        read = self._machine.reader(layout)
        return Value(layout.full_shape, layout.format, lambda words: read(words[slot]))
