"""Scalar programs: the bodies of elementwise operations, free of any IR.

The host executor, the ILA's vector unit, the interpreter and the C printer all take a `Body`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from accc.runtime.formats import (
    FLOATS,
    FORMATS,
    INTEGERS,
    Array,
    Number,
    converted,
    numpy_type,
    parse_number,
    working_format,
)


@dataclass(frozen=True)
class Function:
    """A scalar function. Its operands share one of `formats`, apart from select's condition."""

    arity: int
    formats: tuple[str, ...]
    evaluate: Callable[..., Any]
    predicate: bool = False


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, as in C and ONNX."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift(a: Array, count: Array, left: bool) -> Any:
    """A count that is negative or not below the width shifts every bit out."""
    bits = 8 * a.itemsize
    valid = (count >= 0) & (count < bits)
    if valid.all():
        return a << count if left else a >> count
    if left:
        return np.where(valid, a << np.where(valid, count, 0), 0)
    return np.where(valid, a >> np.where(valid, count, 0), (a >> (bits - 1)) * (a < 0))


@cache
def _erf_table() -> Array:
    return np.array([math.erf(i / 256) for i in range(6 * 256 + 1)])


def _erf(x: Array) -> Any:
    """NumPy has no erf: take a Taylor step from the nearest tabulated point."""
    size = np.minimum(np.abs(x.astype(np.float64)), 6.0)
    index = np.rint(np.nan_to_num(size) * 256)
    at = index / 256
    h = size - at
    series = h * (1 - h * (at - h * ((2 * at * at - 1) / 3 - h * at * (2 * at * at - 3) / 6)))
    slope = 2 / math.sqrt(math.pi) * np.exp(-at * at)
    return np.copysign(_erf_table()[index.astype(np.intp)] + slope * series, x)


_NUMBERS = (*FLOATS, *INTEGERS)
_BITS = (*INTEGERS, "bool")
_TRIGONOMETRY = (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
)

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, _NUMBERS, np.add),
    "sub": Function(2, _NUMBERS, np.subtract),
    "mul": Function(2, _NUMBERS, np.multiply),
    "div": Function(2, _NUMBERS, _divide),
    "pow": Function(2, FLOATS, np.power),
    "min": Function(2, FORMATS, np.minimum),
    "max": Function(2, FORMATS, np.maximum),
    "neg": Function(1, _NUMBERS, np.negative),
    "abs": Function(1, _NUMBERS, np.abs),
    "exp": Function(1, FLOATS, np.exp),
    "exp2": Function(1, FLOATS, np.exp2),
    "log": Function(1, FLOATS, np.log),
    "sqrt": Function(1, FLOATS, np.sqrt),
    "tanh": Function(1, FLOATS, np.tanh),
    "erf": Function(1, FLOATS, _erf),
    "log1p": Function(1, FLOATS, np.log1p),
    "expm1": Function(1, FLOATS, np.expm1),
    **{name: Function(1, FLOATS, getattr(np, name)) for name in _TRIGONOMETRY},
    "fmod": Function(2, FLOATS, np.fmod),
    "floor": Function(1, FLOATS, np.floor),
    "ceil": Function(1, FLOATS, np.ceil),
    "round": Function(1, FLOATS, np.rint),
    "and": Function(2, _BITS, np.bitwise_and),
    "or": Function(2, _BITS, np.bitwise_or),
    "xor": Function(2, _BITS, np.bitwise_xor),
    "shl": Function(2, INTEGERS, lambda a, count: _shift(a, count, True)),
    "shr": Function(2, INTEGERS, lambda a, count: _shift(a, count, False)),
    "eq": Function(2, FORMATS, np.equal, predicate=True),
    "lt": Function(2, _NUMBERS, np.less, predicate=True),
    "le": Function(2, _NUMBERS, np.less_equal, predicate=True),
    "select": Function(3, FORMATS, np.where),
    "cast": Function(1, FORMATS, lambda x: x),
}
_LONG_SUM = 4096
_PIECE = 1 << 15
REDUCTIONS = ("add", "mul", "max", "min")


def type_error(function: str, operands: Sequence[str], result: str) -> str | None:
    """Why `function` cannot map these formats to `result`, or None if it can."""
    if function not in FUNCTIONS:
        return f"unknown scalar function {function!r}"
    spec = FUNCTIONS[function]
    if len(operands) != spec.arity:
        return f"{function} takes {spec.arity} operands, not {len(operands)}"
    if function == "select":
        if operands[0] != "bool":
            return f"the condition of select must be bool, not {operands[0]}"
        operands = operands[1:]
    if len(set(operands)) > 1 or operands[0] not in spec.formats:
        return f"{function} is not defined on {' and '.join(operands)}"
    expected = "bool" if spec.predicate else operands[0]
    if function != "cast" and result != expected:
        return f"{function} of {operands[0]} gives {expected}, not {result}"
    return None


def apply(function: str, result: str, operands: Sequence[Array]) -> Array:
    """Apply a scalar function to every element, rounding once to the format `result`."""
    widened = [
        x.astype(np.float32) if x.itemsize <= 2 and x.dtype.kind not in "iub" else x
        for x in operands
    ]
    with np.errstate(all="ignore"):
        return converted(FUNCTIONS[function].evaluate(*widened), result)


def fold(function: str, x: Array, axes: tuple[int, ...], result: str) -> Array:
    """Reduce `axes` to size 1 with one of `REDUCTIONS`."""
    working = numpy_type(working_format(result))
    ufunc: Any = FUNCTIONS[function].evaluate
    # NumPy sums pairwise along a contiguous axis only, and else term by term.
    long = (
        function == "add"
        and working == np.float32
        and math.prod(x.shape[i] for i in axes) > _LONG_SUM
    )
    with np.errstate(all="ignore"):
        x = x.astype(working, copy=False)
        value = ufunc.reduce(x, axes, np.float64 if long else working, keepdims=True)
        return converted(value, result)


@dataclass(frozen=True)
class Step:
    """One operation. `operands` number the body's arguments first, then its earlier steps."""

    function: str
    format: str
    operands: tuple[int, ...] = ()
    literal: str = ""

    @staticmethod
    def constant(value: Number, format: str) -> "Step":
        if format not in FLOATS:
            return Step("literal", format, literal=str(int(value)))
        with np.errstate(over="ignore"):
            rounded = converted(value, format)
        return Step("literal", format, literal=str(rounded.astype(working_format(format))))


@dataclass(frozen=True)
class Body:
    """A straight-line scalar program. Its result is its last value."""

    arguments: tuple[str, ...]
    steps: tuple[Step, ...] = ()

    @property
    def formats(self) -> tuple[str, ...]:
        return (*self.arguments, *(step.format for step in self.steps))

    @property
    def result(self) -> str:
        return self.formats[-1]

    @property
    def is_identity(self) -> bool:
        return len(self.arguments) == 1 and not self.steps

    def cast_to(self, format: str) -> "Body":
        if format == self.result:
            return self
        return Body(self.arguments, (*self.steps, Step("cast", format, (len(self.formats) - 1,))))

    def __call__(self, *arguments: Array) -> Array:
        """Large arrays go piece by piece, so that the values in between stay in the cache."""
        if len(self.steps) < 2 or all(np.size(x) <= 4 * _PIECE for x in arguments):
            return self._evaluate(arguments)
        result = np.empty(np.broadcast_shapes(*map(np.shape, arguments)), numpy_type(self.result))
        modes: Any = [["readonly"]] * len(arguments) + [["writeonly"]]
        flags: Any = ["external_loop", "buffered"]
        with np.nditer([*arguments, result], flags, modes, buffersize=_PIECE) as pieces:
            for *operands, target in pieces:
                target[...] = self._evaluate(operands)
        return result

    def _evaluate(self, arguments: Sequence[Array]) -> Array:
        values = list(arguments)
        for step in self.steps:
            if step.function == "literal":
                values.append(np.asarray(parse_number(step.literal), numpy_type(step.format)))
            else:
                values.append(apply(step.function, step.format, [values[i] for i in step.operands]))
        return values[-1]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Body":
        steps = (Step(**{**step, "operands": tuple(step["operands"])}) for step in data["steps"])
        return Body(tuple(data["arguments"]), tuple(steps))


class BodyBuilder:
    """Assembles a `Body`. Values are their positions in it; equal steps are shared."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = tuple(arguments)
        self._steps: dict[Step, int] = {}
        self.formats = list(arguments)

    def add(self, step: Step) -> int:
        if step not in self._steps:
            self._steps[step] = len(self.formats)
            self.formats.append(step.format)
        return self._steps[step]

    def apply(self, function: str, *operands: int) -> int:
        format = "bool" if FUNCTIONS[function].predicate else self.formats[operands[-1]]
        return self.add(Step(function, format, operands))

    def cast(self, value: int, format: str) -> int:
        return value if self.formats[value] == format else self.add(Step("cast", format, (value,)))

    def inline(self, body: Body, arguments: Sequence[int]) -> int:
        values = list(arguments)
        for step in body.steps:
            values.append(self.add(replace(step, operands=tuple(values[i] for i in step.operands))))
        return values[-1]

    def finish(self, result: int) -> Body:
        steps = list(self._steps)
        if result != len(self.formats) - 1:
            steps.append(Step("cast", self.formats[result], (result,)))
        return Body(self._arguments, tuple(steps))
