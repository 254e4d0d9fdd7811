"""Rewrites a float scalar body to take and give codes.

Sums, products, minima and maxima become 64-bit integer arithmetic with constant multipliers, and
one rounding shift at the end. A body with any other function computes in float32 between its
codes, as a vector unit's lookup table would.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from accc.dialects.nn.expression import Scalar, call, clamp, select
from accc.runtime.formats import FLOATS, parse_number
from accc.runtime.numbers import limits
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import Body, BodyBuilder

_SUM_BITS = 60
_TERM_BITS = 40  # which leaves the rest of a sum's bits to the multiplier
_LEAST_MULTIPLIER = 1 << 14
_FLOAT32_BITS = 24


@dataclass(frozen=True)
class Port:
    """An argument of a body, stored in `holder`. It means its stored value times `step`.

    `bound` limits the magnitude of the stored value, which wraps at `bits` if that is given.
    """

    holder: str
    step: float = 1.0
    bound: float = math.inf
    bits: int | None = None

    @staticmethod
    def of(spec: Spec) -> "Port":
        return Port(spec.holder, spec.step, 2.0 ** (spec.bits - spec.signed))


class _NotInteger(Exception):
    """The body has no faithful form in 64-bit integers."""


def integer_body(body: Body, ports: Sequence[Port], result: Spec | None) -> Body | None:
    """`body` in integers alone, if it has such a form."""
    if result is None or result.is_float or any(port.holder in FLOATS for port in ports):
        return None
    builder = BodyBuilder([port.holder for port in ports])
    try:
        return builder.finish(_Integers(builder, result).run(body, ports).number)
    except _NotInteger:
        return None


def float_body(
    body: Body, ports: Sequence[Port], result: Spec | None, clears_nan: bool = True
) -> Body:
    """`body` between conversions. Without a `result` format, its own stays.

    What NaN casts to depends on the processor, unless the body `clears_nan` first.
    """
    builder = BodyBuilder([port.holder for port in ports])
    arguments = []
    for i, (port, format) in enumerate(zip(ports, body.arguments, strict=True)):
        x = _argument(builder, i, port)
        arguments.append((x if port.step == 1 else x.to("float32") * port.step).to(format).number)
    y = Scalar(builder, builder.inline(body, arguments))
    return builder.finish((y if result is None else _encoded(y, result, clears_nan)).number)


def _argument(builder: BodyBuilder, number: int, port: Port) -> Scalar:
    x = Scalar(builder, number)
    return x if port.bits is None else _wrapped(x.to("int64"), *limits(port.bits))


def _encoded(y: Scalar, spec: Spec, clears_nan: bool) -> Scalar:
    y = y if spec.step == 1 else y.to("float32") * (1 / spec.step)
    if spec.is_float:
        return y.to(spec.holder)
    y = y.to("float32")
    y = select(y.equals(y), y, 0) if clears_nan else y
    if spec.rounding in ("half_even", "floor") and spec.overflow in ("saturate", "symmetric"):
        whole = call("floor" if spec.rounding == "floor" else "round", y)
        return clamp(whole, *limits(spec.bits, spec.signed, spec.overflow)).to(spec.holder)
    reach = 2.0**_SUM_BITS
    fine = call("floor", clamp(y * 2.0**_FLOAT32_BITS, -reach, reach)).to("int64")
    return _narrowed(_shifted(fine, _FLOAT32_BITS, spec.rounding), spec)


def _shifted(x: Scalar, amount: int, rounding: str) -> Scalar:
    """As `numbers.shift_right`."""
    if amount == 0:
        return x
    half = 1 << amount - 1
    match rounding:
        case "zero":
            x = select(x < 0, x + (2 * half - 1), x)
        case "half_up":
            x = x + half
        case "half_down":
            x = x + (half - 1)
        case "half_zero":
            x = x + (half - 1) + (x < 0).to("int64")
        case "half_away":
            x = x + half - (x < 0).to("int64")
        case "half_even":
            x = x + (half - 1) + (call("shr", x, amount) & 1)
    return call("shr", x, amount)


def _wrapped(x: Scalar, low: int, high: int) -> Scalar:
    return ((x - low) & (high - low)) + low


def _narrowed(x: Scalar, spec: Spec) -> Scalar:
    """As `numbers.narrow`."""
    low, high = limits(spec.bits, spec.signed, spec.overflow)
    if spec.overflow == "wrap":
        return _wrapped(x, low, high).to(spec.holder)
    if spec.overflow == "zero":
        return select((x < low) | (x > high), 0, x).to(spec.holder)
    return clamp(x, low, high).to(spec.holder)


@dataclass(frozen=True)
class _Sum:
    """A real value: `constant`, plus integers of the body, by number, times their coefficients."""

    terms: Mapping[int, float] = field(default_factory=dict)
    constant: float = 0.0

    def __add__(self, other: "_Sum") -> "_Sum":
        terms = dict(self.terms)
        for number, coefficient in other.terms.items():
            terms[number] = terms.get(number, 0) + coefficient
        return _Sum({n: c for n, c in terms.items() if c}, self.constant + other.constant)

    def __mul__(self, factor: float) -> "_Sum":
        terms = {n: c * factor for n, c in self.terms.items() if factor}
        return _Sum(terms, self.constant * factor)


class _Integers:
    """Keeps linear arithmetic symbolic, and emits it only where an actual integer is needed."""

    def __init__(self, builder: BodyBuilder, result: Spec) -> None:
        self._builder, self._result = builder, result
        self._bounds: dict[int, float] = {}

    def run(self, body: Body, ports: Sequence[Port]) -> Scalar:
        if not set(body.formats) <= set(FLOATS):
            raise _NotInteger
        values = [
            self._term(_argument(self._builder, i, port).to("int64"), port.step, port.bound)
            for i, port in enumerate(ports)
        ]
        pairs = list(zip(values, ports, strict=True))[1:]
        biases = {n for value, port in pairs if port.holder == "int32" for n in value.terms}
        for step in body.steps:
            if step.function == "literal":
                values.append(_Sum(constant=parse_number(step.literal)))
            else:
                values.append(self._apply(step.function, [values[i] for i in step.operands]))
                if step.function in ("add", "sub") and self._rounds(values[-1], biases):
                    raise _NotInteger
        return self._finish(values[-1])

    def _rounds(self, value: _Sum, biases: set[int]) -> bool:
        """Whether a sum's constants are so large that float32 rounds it by more than a step.

        A model may want that, as in `(y + c) - c`, and integers would keep every bit.
        """
        constants = _Sum({n: c for n, c in value.terms.items() if n in biases}, value.constant)
        return self._reach(constants) > self._result.step * 2.0 ** (_FLOAT32_BITS - 1)

    def _term(self, x: Scalar, coefficient: float, bound: float) -> _Sum:
        self._bounds[x.number] = bound
        return _Sum({x.number: coefficient})

    def _reach(self, value: _Sum) -> float:
        return abs(value.constant) + sum(abs(c) * self._bounds[n] for n, c in value.terms.items())

    def _apply(self, function: str, operands: Sequence[_Sum]) -> _Sum:
        a, b = operands[0], operands[-1]
        match function:
            case "cast":
                return a
            case "neg":
                return a * -1
            case "add" | "sub":
                return a + b * (1 if function == "add" else -1)
            case "div" if not b.terms and b.constant:
                return a * (1 / b.constant)
            case "mul" if not (a.terms and b.terms):
                return a * b.constant if a.terms else b * a.constant
            case "mul":
                (x, unit), (y, other) = self._factor(a), self._factor(b)
                bound = self._bounds[x.number] * self._bounds[y.number]
                return self._term(x * y, unit * other, bound)
            case "abs":
                return self._extreme("max", a, a * -1)
            case "max" | "min":
                return self._extreme(function, a, b)
        raise _NotInteger

    def _extreme(self, function: str, a: _Sum, b: _Sum) -> _Sum:
        a, b = (a, b) if a.terms else (b, a)
        if not b.terms and b.constant * (1 if function == "min" else -1) >= self._reach(a):
            return a  # a limit that is never met, such as the infinite one of a Clip
        reach = max(self._reach(a), self._reach(b))
        unit = self._unit(reach)
        x = call(function, self._emit(a, unit), self._emit(b, unit))
        return self._term(x, unit, reach / unit)

    def _unit(self, reach: float) -> float:
        """The finest unit in which a sum fits. It is a shift away from the result's step."""
        if not 0 < reach < math.inf:
            raise _NotInteger
        return math.ldexp(self._result.step, math.frexp(reach / self._result.step)[1] - _SUM_BITS)

    def _shrunk(self, number: int, coefficient: float, bits: int) -> tuple[Scalar, float]:
        """A term without the low bits that take it beyond `bits`."""
        excess = max(math.ceil(math.log2(max(self._bounds[number], 1))) - bits, 0)
        x = _shifted(Scalar(self._builder, number), excess, "half_up")
        self._bounds[x.number] = self._bounds[number] / 2**excess
        return x, coefficient * 2**excess

    def _factor(self, value: _Sum) -> tuple[Scalar, float]:
        if len(value.terms) > 1 or value.constant:
            unit = self._unit(reach := self._reach(value))
            value = self._term(self._emit(value, unit), unit, reach / unit)
        ((number, coefficient),) = value.terms.items()
        return self._shrunk(number, coefficient, _SUM_BITS // 2)

    def _emit(self, value: _Sum, unit: float) -> Scalar:
        parts = []
        for number, coefficient in value.terms.items():
            x = Scalar(self._builder, number)
            if coefficient / unit % 1:
                x, coefficient = self._shrunk(number, coefficient, _TERM_BITS)
            if (multiplier := coefficient / unit) % 1 and abs(multiplier) < _LEAST_MULTIPLIER:
                raise _NotInteger  # the terms differ too much in size
            parts.append(x if multiplier == 1 else x * round(multiplier))
        if value.constant or not parts:
            parts.append(Scalar(self._builder, 0).literal(round(value.constant / unit), "int64"))
        return sum(parts[1:], parts[0])

    def _finish(self, value: _Sum) -> Scalar:
        step, coefficients = self._result.step, list(value.terms.values())
        in_place = len(coefficients) == 1 and not value.constant
        if in_place and math.frexp(coefficients[0] / step)[0] == 0.5 and coefficients[0] <= step:
            unit = coefficients[0]
        else:
            unit = self._unit(self._reach(value))
        shift = round(math.log2(step / unit))
        if not 0 <= shift <= _SUM_BITS:
            unit, shift = math.ldexp(step, -_SUM_BITS), _SUM_BITS
            if self._reach(value) > step:
                raise _NotInteger
        return _narrowed(
            _shifted(self._emit(value, unit), shift, self._result.rounding), self._result
        )
