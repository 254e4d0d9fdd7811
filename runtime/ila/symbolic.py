"""The Z3 evaluator of the ILA language, for integer formats.

A command's fields are concrete and the contents of memory are symbolic, so what is proved about an
instruction holds for all data at the command's shapes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from accc.runtime.errors import Error, SimulationError, UnavailableError
from accc.runtime.formats import INTEGERS, Array, parse_number, width
from accc.runtime.ila import language as ila
from accc.runtime.scalar import Body

try:
    import z3
except ImportError as error:
    raise UnavailableError("proofs need Z3: pip install z3-solver") from error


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


def _constant(text: str, format: str) -> Symbolic:
    return Symbolic(format, _each(lambda: z3.BitVecVal(int(parse_number(text)), _bits(format))))


def _flag(condition: Any) -> Any:
    return z3.If(condition, z3.BitVecVal(1, 8), z3.BitVecVal(0, 8))


def _cast(x: Symbolic, format: str) -> Symbolic:
    grow = _bits(format) - _bits(x.format)
    extend = z3.SignExt if x.format.startswith("int") else z3.ZeroExt

    def convert(value: Any) -> Any:
        if format == "bool":
            return _flag(value != 0)
        return extend(grow, value) if grow >= 0 else z3.Extract(_bits(format) - 1, 0, value)

    return Symbolic(format, _each(convert, x.elements))


def _function(name: str, format: str) -> Callable[..., Any]:
    signed = format.startswith("int")

    def less(a: Any, b: Any) -> Any:
        return a < b if signed else z3.ULT(a, b)

    functions: dict[str, Callable[..., Any]] = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "div": lambda a, b: z3.If(b == 0, b, a / b if signed else z3.UDiv(a, b)),
        "neg": lambda a: -a,
        "abs": lambda a: z3.If(less(a, 0), -a, a),
        "min": lambda a, b: z3.If(less(a, b), a, b),
        "max": lambda a, b: z3.If(less(a, b), b, a),
        "and": lambda a, b: a & b,
        "or": lambda a, b: a | b,
        "xor": lambda a, b: a ^ b,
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


class SymbolicState:
    """The state of an ILA, in which every byte starts as a free variable."""

    def __init__(self, model: ila.Ila) -> None:
        self._model = model
        self._sizes = {memory.name: memory.size for memory in model.memories}
        # An element stays whole while it is only read as it was written, which keeps terms small.
        self._bytes: dict[tuple[str, int], tuple[Any, int]] = {}

    def byte(self, memory: str, address: int) -> Any:
        return self._load(memory, address, 1)

    def _load(self, memory: str, address: int, size: int) -> Any:
        parts = [
            self._bytes.get((memory, at), (z3.BitVec(f"{memory}[{at}]", 8), 0))
            for at in self._span(memory, address, size)
        ]
        whole = parts[0][0]
        if whole.size() == 8 * size and all(
            v.eq(whole) and i == n for n, (v, i) in enumerate(parts)
        ):
            return whole
        pieces = [z3.Extract(8 * i + 7, 8 * i, value) for value, i in reversed(parts)]
        return z3.Concat(*pieces) if size > 1 else pieces[0]

    def _span(self, memory: str, address: int, size: int) -> range:
        if not 0 <= address <= self._sizes[memory] - size:
            raise SimulationError(f"an access to {memory} at {address} is out of range")
        return range(address, address + size)

    @staticmethod
    def _addresses(tile: ila.Tile, command: Mapping[str, Any]) -> Array:
        address, shape, strides = (
            ila.control(x, command) for x in (tile.address, tile.shape, tile.strides)
        )
        return np.asarray(address + np.tensordot(np.array(strides, int), np.indices(shape), 1))

    def execute(self, command: Mapping[str, Any]) -> None:
        updates = self._model.decode(command).updates
        values = [self.evaluate(update.value, command) for update in updates]
        for update, value in zip(updates, values, strict=True):
            memory, addresses = update.target.memory, self._addresses(update.target, command)
            elements = np.broadcast_to(value.elements, addresses.shape)
            for address, element in zip(addresses.flat, elements.flat, strict=True):
                for i, at in enumerate(self._span(memory, int(address), width(value.format))):
                    self._bytes[memory, at] = element, i

    def evaluate(self, node: ila.Vector, command: Mapping[str, Any]) -> Symbolic:
        def control(expression: ila.Control) -> Any:
            return ila.control(expression, command)

        match node:
            case ila.Tile(memory):
                size = _bits(control(node.format)) // 8
                addresses = self._addresses(node, command)
                elements = _each(lambda at: self._load(memory, int(at), size), addresses)
                return Symbolic(control(node.format), elements)
            case ila.Splat():
                return _constant(control(node.value), control(node.format))
            case ila.Pad():
                x = self.evaluate(node.tile, command)
                widths = list(zip(control(node.before), control(node.after), strict=True))
                positions = np.arange(x.elements.size).reshape(x.elements.shape)
                fill = _constant(control(node.value), x.format).elements
                padded = np.pad(positions, widths, constant_values=-1) if widths else positions
                return Symbolic(x.format, np.append(x.elements, fill)[padded, ...])
            case ila.Slide():
                x = self.evaluate(node.tile, command)
                points = np.moveaxis(np.indices(control(node.shape)), 0, -1)
                at = points @ np.array(control(node.steps), int) + control(node.origin)
                return Symbolic(x.format, x.elements[tuple(np.moveaxis(at, -1, 0))])
            case ila.Apply():
                operands = [self.evaluate(operand, command) for operand in node.operands]
                return _apply(control(node.function), control(node.format), operands)
            case ila.Run():
                body = Body.from_json(control(node.program))
                values = [self.evaluate(p, command) for p in node.ports[: len(body.arguments)]]
                for step in body.steps:
                    values.append(
                        _constant(step.literal, step.format)
                        if step.function == "literal"
                        else _apply(step.function, step.format, [values[i] for i in step.operands])
                    )
                return values[-1]
            case ila.Dot():
                format = control(node.format)
                pair = [_cast(self.evaluate(x, command), format) for x in (node.left, node.right)]
                return _fold("add", _apply("mul", format, pair), control(node.axes))
            case ila.Fold():
                x = _cast(self.evaluate(node.tile, command), control(node.format))
                return _fold(control(node.function), x, control(node.axes))
            case ila.Opaque():
                x, format = (
                    self.evaluate(node.operand, command),
                    self._model.function(node.name).format,
                )
                sorts = z3.BitVecSort(_bits(x.format)), z3.BitVecSort(_bits(format))
                return Symbolic(format, _each(z3.Function(node.name, *sorts), x.elements))
