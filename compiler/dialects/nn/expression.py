"""Scalar bodies, written as Python expressions: `lambda x: select(x < 0, x * 0.1, x)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from accc.dialects.syntax import require
from accc.runtime.formats import Number, working_format
from accc.runtime.scalar import FUNCTIONS, Body, BodyBuilder, Step, type_error


@dataclass(frozen=True, eq=False)
class Scalar:
    """A value of a body under construction. Python numbers beside it take its format."""

    builder: BodyBuilder
    number: int

    @property
    def format(self) -> str:
        return self.builder.formats[self.number]

    def to(self, format: str) -> Scalar:
        return Scalar(self.builder, self.builder.cast(self.number, format))

    def literal(self, value: Number, format: str | None = None) -> Scalar:
        return Scalar(self.builder, self.builder.add(Step.constant(value, format or self.format)))

    def __add__(self, other: Operand) -> Scalar:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return call("mul", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return call("div", other, self)

    def __neg__(self) -> Scalar:
        return call("neg", self)

    def __abs__(self) -> Scalar:
        return call("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return call("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return call("le", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return call("or", self, other)

    def __invert__(self) -> Scalar:
        """Logical negation."""
        return call("xor", self, 1)

    def equals(self, other: Operand) -> Scalar:
        return call("eq", self, other)


Operand: TypeAlias = Scalar | int | float
Expression: TypeAlias = Callable[..., Scalar]


def call(function: str, *operands: Operand) -> Scalar:
    like = next(x for x in reversed(operands) if isinstance(x, Scalar))
    values = [x if isinstance(x, Scalar) else like.literal(x) for x in operands]
    formats = [x.format for x in values]
    problem = type_error(
        function, formats, "bool" if FUNCTIONS[function].predicate else formats[-1]
    )
    require(problem is None, str(problem))
    return Scalar(like.builder, like.builder.apply(function, *(x.number for x in values)))


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    return call("select", condition, if_true, if_false)


def clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return call("min", call("max", x, low), high)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (call("exp", -x) + 1)


def trace(expression: Expression, formats: Sequence[str], result: str | None = None) -> Body:
    """The body of `expression`, which sees 16-bit floats as float32.

    Its value is rounded once: to `result`, or else back to the first argument that was widened.
    """
    builder = BodyBuilder(formats)
    value = expression(*(Scalar(builder, i).to(working_format(f)) for i, f in enumerate(formats)))
    alike = (format for format in formats if working_format(format) == value.format)
    return builder.finish(value.to(result or next(alike, value.format)).number)
