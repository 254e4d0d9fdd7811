"""Control expressions: the part of an ILA that says what happens, and where.

They read a command's fields, variables and control memories, and never a sample's data. A value is
a whole number of any size, or an array of them, which addresses many tiles at once.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array


class Scope(dict[str, Any]):
    """The fields of a command and the variables of its program, beside the control memories."""

    def __init__(self, fields: Mapping[str, Any], memories: Mapping[str, Array]) -> None:
        super().__init__(fields)
        self.memories = memories


def _binary(function: str, swapped: bool = False) -> Callable[[Expression, Control], Expression]:
    def build(left: Expression, right: Control) -> Expression:
        return Compute(function, (right, left) if swapped else (left, right))

    return build


class Expression(ABC):
    """Python's operators build expressions. `==` compares their text, so write `eq` for that."""

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __floordiv__, __mod__ = _binary("div"), _binary("mod")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __and__, __or__ = _binary("and"), _binary("or")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs; use If, or choose")

    def eq(self, other: Control) -> Expression:
        return Equal(self, other)

    def bits(self, low: Control, width: int) -> Expression:
        return (self >> low) & (1 << width) - 1

    @abstractmethod
    def evaluate(self, scope: Mapping[str, Any]) -> Any: ...


Control: TypeAlias = "Expression | int | str | tuple[Any, ...]"


def control(expression: Control, scope: Mapping[str, Any]) -> Any:
    """The value of a control expression."""
    if isinstance(expression, int | str):
        return expression
    if isinstance(expression, tuple):
        return tuple([control(item, scope) for item in expression])
    return expression.evaluate(scope)


@dataclass(frozen=True)
class Field(Expression):
    """The value of one field of the command, or of a variable."""

    name: str

    def evaluate(self, scope: Mapping[str, Any]) -> Any:
        try:
            return scope[self.name]
        except KeyError:
            raise SimulationError(f"a command lacks the field {self.name!r}") from None


@dataclass(frozen=True)
class Equal(Expression):
    left: Control
    right: Control

    def evaluate(self, scope: Mapping[str, Any]) -> Any:
        return control(self.left, scope) == control(self.right, scope)


@dataclass(frozen=True)
class Peek(Expression):
    """`width` bits of a control memory, from bit `low` of the byte at `address` upwards."""

    memory: str
    address: Control
    low: Control
    width: int

    def evaluate(self, scope: Mapping[str, Any]) -> Any:
        assert isinstance(scope, Scope)
        data, mask = scope.memories[self.memory], (1 << self.width) - 1
        skipped, low = divmod(control(self.low, scope), 8)
        at, size = control(self.address, scope) + skipped, (low + self.width + 7) // 8
        many = isinstance(at, np.ndarray)
        first, last = (at.min(initial=0), at.max(initial=0)) if many else (at, at)
        if first < 0 or last + size > len(data):
            raise SimulationError(f"a read of {self.memory} at {last} is out of range")
        if many:
            return sum(data[at + i].astype(np.int64) << 8 * i for i in range(size)) >> low & mask
        return int.from_bytes(data[at : at + size].tobytes(), "little") >> low & mask


def _either(scalar: Callable[..., Any], vector: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: (vector if np.ndarray in (type(a), type(b)) else scalar)(a, b)


def _multiply(a: Any, b: Any) -> Any:
    """Zero times an array is one zero: a loop that moves no address adds no axis to it."""
    return 0 if any(type(x) is int and x == 0 for x in (a, b)) else a * b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _multiply,
    "div": operator.floordiv,
    "mod": operator.mod,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "lt": operator.lt,
    "le": operator.le,
    "min": _either(min, np.minimum),
    "max": _either(max, np.maximum),
    "choose": np.where,
    "count": lambda n, axis, rank: np.arange(n).reshape([1] * axis + [n] + [1] * (rank - axis - 1)),
    "all": lambda x: bool(np.all(x)),
    "sum": lambda x: int(np.sum(x)),
    "size": np.size,
    "lowest": lambda x: int(np.min(x)),
    "highest": lambda x: int(np.max(x)),
    "distinct": lambda x: len(np.unique(x)),
    "shared": lambda a, b: len(np.intersect1d(a, b)),
}


@dataclass(frozen=True)
class Compute(Expression):
    """A function of control values. Arrays broadcast."""

    function: str
    operands: tuple[Control, ...]

    def evaluate(self, scope: Mapping[str, Any]) -> Any:
        first = control(self.operands[0], scope)
        if self.function == "choose" and not isinstance(first, np.ndarray):
            return control(self.operands[1 if first else 2], scope)
        if first is False and self.function == "and":
            return False
        rest = [control(operand, scope) for operand in self.operands[1:]]
        try:
            return _FUNCTIONS[self.function](first, *rest)
        except (ZeroDivisionError, ValueError) as error:
            raise SimulationError(f"{self.function} in a control expression: {error}") from None


def choose(condition: Control, then: Control, otherwise: Control) -> Expression:
    return Compute("choose", (condition, then, otherwise))


def least(a: Control, b: Control) -> Expression:
    return Compute("min", (a, b))


def most(a: Control, b: Control) -> Expression:
    return Compute("max", (a, b))


def count(size: Control, axis: int = 0, rank: int = 1) -> Expression:
    """0, 1, ... up to `size`, along one axis of an array."""
    return Compute("count", (size, axis, rank))


def summary(function: str, *arrays: Control) -> Expression:
    """One number for whole arrays: all, sum, size, lowest, highest, or how many values are
    `distinct` in one or `shared` by two."""
    return Compute(function, arrays)


def uniform(array: Expression) -> Expression:
    return summary("lowest", array).eq(summary("highest", array))
