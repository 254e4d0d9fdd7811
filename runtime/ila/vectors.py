"""The NumPy evaluator of vector expressions.

An expression is compiled once for each set of shapes, into closures over whole tiles. They take a
command's `words`, such as its addresses, and every tile in them has a leading lane axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from accc.runtime import scalar
from accc.runtime.errors import SimulationError
from accc.runtime.formats import INTEGERS, Array, numpy_type, parse_number
from accc.runtime.ila import language as ila
from accc.runtime.records import Records
from accc.runtime.tiles import plan_dot

Words = Sequence[Any]

# NumPy's shifts already empty a value when the count is negative or too large.
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {"shl": np.left_shift, "shr": np.right_shift}


@dataclass(frozen=True)
class Value:
    shape: tuple[int, ...]
    format: str
    get: Callable[[Words], Array]


class VectorCompiler(ABC):
    """Subclasses say what control expressions are worth, and how the state is read."""

    def __init__(self, model: ila.Ila) -> None:
        self._model = model
        self._uses: dict[int, tuple[ila.Vector, int]] = {}
        self._shared: dict[int, Value] = {}

    @abstractmethod
    def _control(self, expression: ila.Control) -> Any: ...

    @abstractmethod
    def _leaf(self, node: ila.Tile | ila.Bytes | ila.Argument) -> Value: ...

    def _table(self, call: ila.Call) -> Array:
        raise SimulationError(f"{call.name} cannot be called from here")

    def _dot(
        self, a: Value, b: Value, axes: Sequence[int], format: str
    ) -> Callable[[Array, Array], Array]:
        return plan_dot(a.shape, b.shape, axes, format)

    def with_sharing(self, root: ila.Vector) -> Value:
        """The value of an expression in which a node that is read twice is computed once."""
        self._uses, self._shared = ila.uses(root), {}
        return self._vector(root)

    def _vector(self, node: ila.Vector) -> Value:
        _, readers = self._uses.get(id(node), (node, 1))
        if readers == 1:
            return self._compile(node)
        if id(node) not in self._shared:
            self._shared[id(node)] = _kept(self._compile(node), readers)
        return self._shared[id(node)]

    def _compile(self, node: ila.Vector) -> Value:
        control = self._control
        match node:
            case ila.Tile() | ila.Bytes() | ila.Argument():
                return self._leaf(node)
            case ila.Splat():
                format = control(node.format)
                number = np.array([_number(control(node.value))]).astype(numpy_type(format))
                return Value((), format, lambda _: number)
            case ila.Pad():
                widths = control(node.before), control(node.after)
                return _pad(self._vector(node.tile), *widths, control(node.value))
            case ila.Slide():
                shape = tuple(control(node.shape))
                return _slide(
                    self._vector(node.tile), shape, control(node.origin), control(node.steps)
                )
            case ila.Widen():
                records = Records(**control(node.records))
                return _widen(self._vector(node.tile), records, *control(node.axes))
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
                dot = self._dot(a, b, axes, format)
                shape = _reduced(broadcast(a.shape, b.shape), axes)
                return Value(shape, format, lambda w: dot(a.get(w), b.get(w)))
            case ila.Fold():
                x, function = self._vector(node.tile), control(node.function)
                axes, format = control(node.axes), control(node.format)
                after_lanes = tuple(axis + 1 for axis in axes)
                return Value(
                    _reduced(x.shape, axes),
                    format,
                    lambda w: scalar.fold(function, x.get(w), after_lanes, format),
                )
            case ila.Opaque():
                x, declared = self._vector(node.operand), self._model.function(node.name)
                table = np.array(declared.table, numpy_type(declared.format))
                bits = f"u{numpy_type(x.format).itemsize}"
                return Value(x.shape, declared.format, lambda w: table[x.get(w).astype(bits)])
            case ila.Lookup():
                x, table = self._vector(node.index), np.array(control(node.table), node.format)
                return Value(x.shape, node.format, lambda w: table.take(x.get(w), mode="clip"))
            case ila.Call():
                x, table = self._vector(node.operand), self._table(node)
                return Value(x.shape, table.dtype.name, lambda w: table.take(x.get(w), mode="wrap"))


def _number(value: str | int) -> int | float:
    return parse_number(value) if isinstance(value, str) else value


def _kept(x: Value, readers: int) -> Value:
    """Each reader asks once in every evaluation, so the last one can let the tile go."""
    waiting: list[Array] = []

    def get(words: Words) -> Array:
        if not waiting:
            waiting.extend([x.get(words)] * readers)
        return waiting.pop()

    return replace(x, get=get)


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Tiles combine at equal rank only, so that their lane axes meet. Splats have no rank."""
    try:
        if len({len(shape) for shape in shapes if shape}) <= 1:
            return np.broadcast_shapes(*shapes)
    except ValueError:
        pass
    raise SimulationError(f"tiles of shapes {[list(shape) for shape in shapes]} do not combine")


def _reduced(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _widen(x: Value, records: Records, along: int, onto: Sequence[Sequence[int]]) -> Value:
    sizes = {pair[0]: pair[1] for pair in onto}
    found = x.format, x.shape[along], prod(sizes.values()), prod(x.shape[axis] for axis in sizes)
    if found != ("uint8", records.size, records.count, 1):
        raise SimulationError(f"{x.format}{list(x.shape)} is not records of {records.size} bytes")
    shape = tuple({along: 1, **sizes}.get(i, n) for i, n in enumerate(x.shape))
    after_lanes = {axis + 1: size for axis, size in sizes.items()}
    return Value(shape, records.format, lambda w: records.decode(x.get(w), along + 1, after_lanes))


def _pad(x: Value, before: Sequence[int], after: Sequence[int], value: str) -> Value:
    if not any(before) and not any(after):
        return x
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    inside: Any = (..., *(slice(b, b + n) for b, n in zip(before, x.shape, strict=True)))
    number = _number(value)

    def get(words: Words) -> Array:
        tile = x.get(words)
        padded = np.full((len(tile), *shape), number, tile.dtype)
        padded[inside] = tile
        return padded

    return Value(shape, x.format, get)


def _slide(
    x: Value, shape: tuple[int, ...], origin: Sequence[int], steps: Sequence[Sequence[int]]
) -> Value:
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

    return Value(shape, x.format, get)


def _run(body: scalar.Body, operands: Sequence[Value]) -> Value:
    formats = body.formats
    if body.arguments != tuple(x.format for x in operands):
        raise SimulationError(f"a program on {body.arguments} got {[x.format for x in operands]}")
    for step in body.steps:
        given = [formats[i] for i in step.operands]
        if step.function != "literal" and (
            problem := scalar.type_error(step.function, given, step.format)
        ):
            raise SimulationError(problem)
    shape = broadcast(*(x.shape for x in operands))
    if len(body.steps) == 1 and body.steps[0].operands == tuple(range(len(operands))):
        name = body.steps[0].function
        if name not in ("cast", "div", "literal") and body.result in INTEGERS:  # nothing to round
            function = _INTEGER_FUNCTIONS.get(name, scalar.FUNCTIONS[name].evaluate)
            return Value(shape, body.result, lambda w: function(*[x.get(w) for x in operands]))
    return Value(shape, body.result, lambda words: body(*[x.get(words) for x in operands]))
