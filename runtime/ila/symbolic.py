"""The Z3 evaluator of the ILA language, for integer formats.

A command's fields are concrete and the contents of memory are symbolic, so what is proved about an
instruction holds for all data at the command's shapes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from accc.runtime.errors import Error, SimulationError, UnavailableError
from accc.runtime.formats import INTEGERS, Array, parse_number, width
from accc.runtime.ila import language as ila
from accc.runtime.ila.control import Scope
from accc.runtime.ila.datapath import RESPONSE
from accc.runtime.ila.sequencer import Sequencer, low_bytes
from accc.runtime.scalar import Body

try:
    import z3
except ImportError as error:
    raise UnavailableError(
        "proofs need Z3: install the extra `verify`, or pip install z3-solver"
    ) from error


@dataclass(frozen=True)
class Symbolic:
    """A tile of Z3 bit vectors."""

    format: str
    elements: Array


def _bits(format: str) -> int:
    if format not in (*INTEGERS, "bool"):
        raise Error(f"proofs cover integer formats, not {format}")
    return 8 * width(format)


def _each(function: Callable[..., Any], *tiles: Array) -> Array:
    result = np.empty(np.broadcast_shapes(*(tile.shape for tile in tiles)), object)
    spread = [np.broadcast_to(tile, result.shape) for tile in tiles]
    for index in np.ndindex(result.shape):
        result[index] = function(*(tile[index] for tile in spread))
    return result


def _constant(value: str | int, format: str) -> Symbolic:
    number = int(parse_number(value) if isinstance(value, str) else value)
    return Symbolic(format, _each(lambda: z3.BitVecVal(number, _bits(format))))


def _flag(condition: Any) -> Any:
    return z3.If(condition, z3.BitVecVal(1, 8), z3.BitVecVal(0, 8))


def _cast(x: Symbolic, format: str) -> Symbolic:
    if x.format == format:
        return x
    grow = _bits(format) - _bits(x.format)
    extend = z3.SignExt if x.format.startswith("int") else z3.ZeroExt

    def convert(value: Any) -> Any:
        if format == "bool":
            return _flag(value != 0)
        return extend(grow, value) if grow >= 0 else z3.Extract(_bits(format) - 1, 0, value)

    return Symbolic(format, _each(convert, x.elements))


def _direct(make: Callable[..., Any], a: Any, b: Any) -> Any:
    """Z3's own operators spend ten times as long on checking their operands."""
    return z3.BitVecRef(make(a.ctx.ctx, a.ast, b.ast), a.ctx)


def _function(name: str, format: str) -> Callable[..., Any]:
    signed = format.startswith("int")

    def less(a: Any, b: Any) -> Any:
        return a < b if signed else z3.ULT(a, b)

    functions: dict[str, Callable[..., Any]] = {
        "add": partial(_direct, z3.Z3_mk_bvadd),
        "sub": lambda a, b: a - b,
        "mul": partial(_direct, z3.Z3_mk_bvmul),
        "div": lambda a, b: z3.If(b == 0, b, a / b if signed else z3.UDiv(a, b)),
        "neg": lambda a: -a,
        "abs": lambda a: z3.If(less(a, 0), -a, a),
        "min": lambda a, b: z3.If(less(a, b), a, b),
        "max": lambda a, b: z3.If(less(a, b), b, a),
        "and": lambda a, b: a & b,
        "or": lambda a, b: a | b,
        "xor": lambda a, b: a ^ b,
        "shl": lambda a, b: a << b,
        "shr": lambda a, b: a >> b if signed else z3.LShR(a, b),
        "eq": lambda a, b: _flag(a == b),
        "lt": lambda a, b: _flag(less(a, b)),
        "le": lambda a, b: _flag(z3.Not(less(b, a))),
        "select": lambda condition, a, b: z3.If(condition != 0, a, b),
    }
    if name not in functions:
        raise Error(f"proofs do not cover the scalar function {name}")
    return functions[name]


def _apply(name: str, format: str, operands: Sequence[Symbolic]) -> Symbolic:
    if name == "cast":
        return _cast(operands[0], format)
    function = _function(name, operands[-1].format)
    return Symbolic(format, _each(function, *(x.elements for x in operands)))


def _fold(name: str, x: Symbolic, axes: Sequence[int]) -> Symbolic:
    elements = x.elements
    for axis in axes:
        layers = [Symbolic(x.format, a) for a in np.split(elements, elements.shape[axis], axis)]
        elements = reduce(lambda a, b: _apply(name, x.format, [a, b]), layers).elements
    return Symbolic(x.format, elements)


def _entry(table: Sequence[int], format: str, signed: bool, index: Any) -> Any:
    value = z3.BitVecVal(int(table[-1]), _bits(format))
    for i in reversed(range(len(table) - 1)):
        reached = index <= i if signed else z3.ULE(index, i)
        value = z3.If(reached, z3.BitVecVal(int(table[i]), _bits(format)), value)
    return value


class SymbolicState:
    """The state of an ILA, in which every byte starts as a free variable.

    With `abstract`, declared functions stay uninterpreted. `abstracted` names those that were met.
    """

    def __init__(self, model: ila.Ila, abstract: bool = False) -> None:
        self._model, self._abstract = model, abstract
        self.abstracted: set[str] = set()
        self._bodies: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._sizes = {memory.name: memory.size for memory in (*model.memories, RESPONSE)}
        # An element stays whole while it is only read as it was written, which keeps terms small.
        self._bytes: dict[tuple[str, int], tuple[Any, int]] = {}

    def byte(self, memory: str, address: int) -> Any:
        return self._load(memory, address, 1)

    def _load(self, memory: str, address: int, size: int) -> Any:
        parts = []
        for at in self._span(memory, address, size):
            if (memory, at) not in self._bytes:
                self._bytes[memory, at] = z3.BitVec(f"{memory}[{at}]", 8), 0
            parts.append(self._bytes[memory, at])
        whole = parts[0][0]
        intact = all(v is whole and i == n for n, (v, i) in enumerate(parts))
        if intact and whole.size() == 8 * size:
            return whole
        pieces = [z3.Extract(8 * i + 7, 8 * i, value) for value, i in reversed(parts)]
        return z3.Concat(*pieces) if size > 1 else pieces[0]

    def _span(self, memory: str, address: int, size: int) -> range:
        if not 0 <= address <= self._sizes[memory] - size:
            raise SimulationError(f"an access to {memory} at {address} is out of range")
        return range(address, address + size)

    @staticmethod
    def addresses(tile: ila.Tile, command: Mapping[str, Any]) -> Array:
        address, shape, strides = (
            ila.control(x, command) for x in (tile.address, tile.shape, tile.strides)
        )
        offsets = np.tensordot(np.array(strides, int), np.indices(shape), 1)
        return np.asarray(np.add.outer(address, offsets))

    def execute(self, command: Mapping[str, Any]) -> None:
        self.update(self._model.decode(command).updates, command)

    def update(self, updates: Sequence[ila.Write], command: Mapping[str, Any]) -> None:
        values = [self.evaluate(update.value, command) for update in updates]
        for update, value in zip(updates, values, strict=True):
            memory, addresses = update.target.memory, self.addresses(update.target, command)
            elements = np.broadcast_to(value.elements, addresses.shape)
            for address, element in zip(addresses.flat, elements.flat, strict=True):
                for i, at in enumerate(self._span(memory, int(address), width(value.format))):
                    self._bytes[memory, at] = element, i

    def evaluate(
        self, node: ila.Vector, command: Mapping[str, Any], known: dict[int, Symbolic] | None = None
    ) -> Symbolic:
        """`known` has the nodes of the same expression that have been evaluated."""
        known = {} if known is None else known
        if id(node) not in known:
            known[id(node)] = self._evaluate(node, command, known)
        return known[id(node)]

    def _call(self, node: ila.Call, x: Symbolic, parameters: tuple[int, ...]) -> Symbolic:
        function, format = self._model.definition(node.name), str(node.format)
        bits = _each(lambda value: z3.Extract(function.bits - 1, 0, value), x.elements)
        if self._abstract:
            self.abstracted.add(node.name)
            sorts = z3.BitVecSort(function.bits), z3.BitVecSort(_bits(format))
            return Symbolic(format, _each(z3.Function(f"{node.name}{parameters}", *sorts), bits))
        if (node.name, parameters) not in self._bodies:
            variable, known = z3.FreshConst(z3.BitVecSort(function.bits)), {}
            for each, _ in ila.uses(function.body).values():
                if isinstance(each, ila.Argument):
                    extend = z3.SignExt if each.format.startswith("int") else z3.ZeroExt
                    whole = extend(_bits(each.format) - function.bits, variable)
                    known[id(each)] = Symbolic(each.format, _each(lambda whole=whole: whole))
            scope = dict(zip(function.parameters, parameters, strict=True))
            body = self.evaluate(function.body, scope, known).elements.item()
            self._bodies[node.name, parameters] = variable, body
        variable, body = self._bodies[node.name, parameters]
        return Symbolic(format, _each(lambda value: z3.substitute(body, (variable, value)), bits))

    def _evaluate(
        self, node: ila.Vector, command: Mapping[str, Any], known: dict[int, Symbolic]
    ) -> Symbolic:
        def control(expression: ila.Control) -> Any:
            return ila.control(expression, command)

        def value(operand: ila.Vector) -> Symbolic:
            return self.evaluate(operand, command, known)

        match node:
            case ila.Argument():
                raise SimulationError("an Argument stands outside any function")
            case ila.Bytes():
                data = low_bytes(control(node.value), node.size)
                return Symbolic("uint8", _each(lambda byte: z3.BitVecVal(int(byte), 8), data))
            case ila.Lookup():
                x = value(node.index)
                entry = partial(_entry, control(node.table), node.format, x.format[0] == "i")
                return Symbolic(node.format, _each(entry, x.elements))
            case ila.Call():
                return self._call(node, value(node.operand), control(node.parameters))
            case ila.Tile(memory):
                size = _bits(control(node.format)) // 8
                addresses = self.addresses(node, command)
                elements = _each(lambda at: self._load(memory, int(at), size), addresses)
                return Symbolic(control(node.format), elements)
            case ila.Splat():
                return _constant(control(node.value), control(node.format))
            case ila.Pad():
                x = value(node.tile)
                widths = list(zip(control(node.before), control(node.after), strict=True))
                positions = np.arange(x.elements.size).reshape(x.elements.shape)
                fill = _constant(control(node.value), x.format).elements
                padded = np.pad(positions, widths, constant_values=-1) if widths else positions
                return Symbolic(x.format, np.append(x.elements, fill)[padded, ...])
            case ila.Slide():
                x = value(node.tile)
                points = np.moveaxis(np.indices(control(node.shape)), 0, -1)
                at = points @ np.array(control(node.steps), int) + control(node.origin)
                return Symbolic(x.format, x.elements[tuple(np.moveaxis(at, -1, 0))])
            case ila.Widen():
                raise Error("proofs have no floats, in which narrow weights are widened")
            case ila.Apply():
                operands = [value(operand) for operand in node.operands]
                return _apply(control(node.function), control(node.format), operands)
            case ila.Run():
                body = Body.from_json(control(node.program))
                values = [value(p) for p in node.ports[: len(body.arguments)]]
                for step in body.steps:
                    values.append(
                        _constant(step.literal, step.format)
                        if step.function == "literal"
                        else _apply(step.function, step.format, [values[i] for i in step.operands])
                    )
                return values[-1]
            case ila.Dot():
                format = control(node.format)
                pair = [_cast(value(x), format) for x in (node.left, node.right)]
                return _fold("add", _apply("mul", format, pair), control(node.axes))
            case ila.Fold():
                x = _cast(value(node.tile), control(node.format))
                return _fold(control(node.function), x, control(node.axes))
            case ila.Opaque():
                x, format = (
                    value(node.operand),
                    self._model.function(node.name).format,
                )
                self.abstracted.add(node.name)
                sorts = z3.BitVecSort(_bits(x.format)), z3.BitVecSort(_bits(format))
                return Symbolic(format, _each(z3.Function(node.name, *sorts), x.elements))


class SymbolicMachine(Sequencer):
    """An ILA with programs, stepped as a trace would be. Its control state is concrete."""

    def __init__(self, model: ila.Ila, abstract: bool) -> None:
        self.state = SymbolicState(model, abstract)
        super().__init__(model, fast=False)

    def perform(self, write: ila.Write) -> None:
        self._write((write,), self.scope({}))

    def read(self, tile: ila.Tile) -> Array:
        return self.state.evaluate(tile, {}).elements

    def _write(self, writes: Sequence[ila.Write], scope: Scope) -> None:
        self.state.update(writes, scope)
        for tile in (write.target for write in writes if write.target.memory in self.registers):
            within = np.arange(width(ila.control(tile.format, scope)))
            for at in np.add.outer(self.state.addresses(tile, scope), within).ravel().tolist():
                byte = z3.simplify(self.state.byte(tile.memory, at))
                if not z3.is_bv_value(byte):
                    raise SimulationError(f"{tile.memory} would depend on the data")
                self.registers[tile.memory][at] = byte.as_long()
