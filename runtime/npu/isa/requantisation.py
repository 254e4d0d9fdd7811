"""Brings a scalar program into the one form that the chip's vector unit computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from accc.runtime.errors import Error
from accc.runtime.npu.isa.encoding import FORMATS, OPERANDS
from accc.runtime.scalar import Body, Step


class Unsupported(Error):
    """The chip has no command for something. The text follows "the chip"."""


@dataclass(frozen=True)
class Requantisation:
    """`clamp((constant + sum of terms) >> shift, low, high)`, in 64 bits.

    A term is one argument, or the product of one and an 8-bit second one, times a multiplier. With
    `to_even`, a result is made even if the shift drops only zeros. `function` may be `or` instead.
    """

    terms: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    constant: int = 0
    shift: int = 0
    to_even: bool = False
    low: float = -inf
    high: float = inf
    function: str = "add"

    @property
    def is_linear(self) -> bool:
        return self == Requantisation(self.terms, self.constant)

    @property
    def argument(self) -> int | None:
        """Which one it is, if it is nothing else."""
        first = next(iter(self.terms), (0,))[0]
        return first if self == Requantisation({(first,): 1}) else None

    @property
    def scale(self) -> int | None:
        return next((term[1] for term in self.terms if term[1:]), None)

    def mapped(self, rising: Callable[[int], int]) -> "Requantisation":
        """With its limits passed through a function that never falls."""
        low, high = (x if abs(x) == inf else rising(int(x)) for x in (self.low, self.high))
        return replace(self, low=low, high=high)


@dataclass(frozen=True)
class _Parity:
    """The lowest bit of `(terms + constant) >> shift`, which breaks a tie; and what it is added
    to."""

    of: Requantisation
    beside: Requantisation | None = None


_Value = Requantisation | _Parity


def check_formats(formats: Sequence[str]) -> None:
    for format in (x for x in formats if x not in FORMATS):
        raise Unsupported(f"has no {format}")


def requantisation(body: Body) -> Requantisation:
    """Like `nn-quantize`, this takes it that no sum overflows 64 bits."""
    check_formats([*body.arguments, body.result])
    values: list[_Value] = [Requantisation({(i,): 1}) for i in range(len(body.arguments))]
    for step in body.steps:
        if step.format != "int64":
            check_formats([step.format])
        operands = [values[i] for i in step.operands]
        if (value := _step(step, operands, body.arguments)) is None:
            raise Unsupported(f"cannot fit this {step.function} into one sum, shift and clamp")
        values.append(value)
    form = values[-1]
    if not isinstance(form, Requantisation) or len({x[1:] for x in form.terms} - {()}) > 1:
        raise Unsupported("has one sum, shift and clamp, with one 8-bit factor")
    if len(form.terms) + (form.scale is not None) > OPERANDS:
        raise Unsupported(f"reads at most {OPERANDS} operands")
    limits = np.iinfo(body.result)
    low, high = (min(max(x, limits.min), limits.max) for x in (form.low, form.high))
    return replace(form, low=low, high=high)


def _step(step: Step, operands: Sequence[_Value], formats: Sequence[str]) -> _Value | None:
    wide = step.format == "int64"
    match step.function, operands:
        case "literal", []:
            return Requantisation(constant=int(step.literal))
        case "cast", [Requantisation() as x]:
            return x if wide or _fits(x, formats, step.format) else None
        case "add", [Requantisation() as x, _Parity(of, None)] if wide:
            return _Parity(of, x)
        case "shr", [_Parity(of, Requantisation() as x), Requantisation() as count]:
            return _rounded_to_even(of, x, count)
        case function, [Requantisation() as x, Requantisation() as y]:
            if function in ("add", "mul", "max", "min") and not x.terms:
                x, y = y, x
            if function == "or" or not (wide or function in ("max", "min")):
                return _joined(x, y) if function == "or" else None
            if y.terms or not y.is_linear:
                return _of_two(function, x, y, formats)
            return _with_constant(function, x, y.constant)
    return None


def _fits(x: Requantisation, formats: Sequence[str], format: str) -> bool:
    low, high = x.low, x.high
    plain = replace(x, low=-inf, high=inf)
    if plain.argument is not None or x.function == "or":
        own = [np.iinfo(formats[term[0]]) for term in x.terms]
        low, high = max(low, min(y.min for y in own)), min(high, max(y.max for y in own))
    elif x.is_linear and not x.terms:
        low = high = x.constant
    return np.iinfo(format).min <= low and high <= np.iinfo(format).max


def _joined(x: Requantisation, y: Requantisation) -> Requantisation | None:
    parts = all(each.argument is not None or each.function == "or" for each in (x, y))
    unlimited = all((each.low, each.high) == (-inf, inf) for each in (x, y))
    return Requantisation({**x.terms, **y.terms}, function="or") if parts and unlimited else None


def _of_two(
    function: str, x: Requantisation, y: Requantisation, formats: Sequence[str]
) -> Requantisation | None:
    if function == "add" and x.is_linear and y.is_linear:
        terms = {key: x.terms.get(key, 0) + y.terms.get(key, 0) for key in {**x.terms, **y.terms}}
        return Requantisation(terms, x.constant + y.constant)
    if function == "mul" and x.argument is not None and y.argument is not None:
        for first, second in ((x.argument, y.argument), (y.argument, x.argument)):
            if np.iinfo(formats[second]).bits == 8:
                return Requantisation({(first, second): 1})
    return None


def _with_constant(function: str, x: Requantisation, n: int) -> _Value | None:
    if function in ("max", "min"):
        pick = max if function == "max" else min
        return replace(x, low=pick(x.low, n), high=pick(x.high, n))
    if function == "and" and n == 1 and x.shift:
        return _Parity(x)
    if x.shift or x.function != "add":
        return None
    if function == "add":
        return replace(x.mapped(lambda limit: limit + n), constant=x.constant + n)
    if function == "mul" and (n > 0 or x.is_linear):
        terms = {key: multiplier * n for key, multiplier in x.terms.items()}
        return replace(x.mapped(lambda limit: limit * n), terms=terms, constant=x.constant * n)
    if function == "shr" and 0 <= n < 64:
        return replace(x.mapped(lambda limit: limit >> n), shift=n)
    return None


def _rounded_to_even(
    of: Requantisation, x: Requantisation, count: Requantisation
) -> Requantisation | None:
    """`(y + half - 1 + (y >> n & 1)) >> n`, where `x` is `y + half - 1`, and `of` is `y >> n`."""
    n, half = of.shift, 1 << of.shift - 1
    if count != Requantisation(constant=n) or x.shift:
        return None
    y = _with_constant("add", x, 1 - half)
    if not isinstance(y, Requantisation) or _with_constant("shr", y, n) != of:
        return None
    y = y.mapped(lambda limit: limit + half - 1 + (limit >> n & 1) >> n)
    return replace(y, constant=y.constant + half, shift=n, to_even=True)
