"""Interval arithmetic over the diagonals of the scores, on which causal masks are constant.

It takes time linear in the tokens, also for masks that are computed from positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accc.passes.nn.attention.terms import Term
from accc.runtime.formats import FLOATS, Array, identity, numpy_type

# Up to here a format holds every integer. Bounds are float64, which limits the widest.
_EXACT = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24}
_EXACT_IN_BOUNDS = 2**52


@dataclass(frozen=True)
class Interval:
    """At query i on the diagonal d, a value lies within `slope` * i + [low[d], high[d]].

    Only whole numbers that are computed exactly have a slope.
    """

    low: Array
    high: Array
    slope: int = 0

    def number(self, within: slice = slice(None)) -> float | None:
        """The one value that it takes on these diagonals."""
        least = self.low[within].min()
        return float(least) if least == self.high[within].max() and not self.slope else None

    @property
    def whole(self) -> bool:
        return bool((self.low == self.high).all() and (self.low % 1 == 0).all())


class Diagonals:
    """Those of `rows` queries and `columns` keys. `offsets` gives each one's j - i."""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        self.offsets = np.arange(1 - rows, columns)
        self._first = np.maximum(0, -self.offsets)
        self._last = np.minimum(rows - 1, columns - 1 - self.offsets)

    def between(self, low: float | Array, high: float | Array) -> Interval:
        low, high = (np.broadcast_to(np.float64(x), self.offsets.shape) for x in (low, high))
        return Interval(low, high)

    def anything(self, format: str) -> Interval:
        return self.between(identity("max", format), identity("min", format))

    def of_constant(self, x: Array) -> Interval:
        """`x` broadcasts to [batch, rows, columns]."""
        format, moving = x.dtype.name, [size > 1 for size in x.shape]
        if sum(moving) == 1 and not moving[0]:
            line = x.ravel().astype(np.float64)
            step = line[1] - line[0]
            start = line[0] + step * self.offsets * moving[2]
            whole = (line % 1 == 0).all() and abs(line).max() <= _EXACT_IN_BOUNDS
            if whole and (np.diff(line) == step).all():
                return self._checked(Interval(start, start, int(step)), format)
        if x.shape[1:] != (self.rows, self.columns):
            return self._checked(self.between(x.min(), x.max()), format)
        low, high = np.full(len(self.offsets), np.inf), np.full(len(self.offsets), -np.inf)
        for i in range(self.rows):
            on = slice(self.rows - 1 - i, self.rows - 1 - i + self.columns)
            row = x[:, i].astype(np.float64)
            low[on], high[on] = np.minimum(low[on], row.min(0)), np.maximum(high[on], row.max(0))
        return self._checked(Interval(low, high), format)

    def flat(self, x: Interval) -> Interval:
        """Without a slope."""
        ends = x.slope * self._first, x.slope * self._last
        return Interval(x.low + np.minimum(*ends), x.high + np.maximum(*ends)) if x.slope else x

    def of_term(self, term: Term, operands: Sequence[Interval]) -> Interval:
        if term.value is not None:
            return self._checked(self.between(term.value, term.value), term.format)
        found = self._sloped(term, operands) if any(x.slope for x in operands) else None
        if found is None or not self._exact(found, term.format):
            found = _bounds(term, [self.flat(x) for x in operands])
        return self._checked(found, term.format) if found else self.anything(term.format)

    def _sloped(self, term: Term, operands: Sequence[Interval]) -> Interval | None:
        if not all(x.whole for x in operands):
            return None
        a, b = operands[0], operands[-1]
        match term.function:
            case "cast" if term.format != "bool":
                return a
            case "neg":
                return Interval(-a.low, -a.low, -a.slope)
            case "add":
                return Interval(a.low + b.low, a.low + b.low, a.slope + b.slope)
            case "sub":
                return Interval(a.low - b.low, a.low - b.low, a.slope - b.slope)
            case "lt" | "le" | "eq" if a.slope == b.slope:
                return _bounds(term, operands)
        return None

    def _exact(self, x: Interval, format: str) -> bool:
        flat, own = self.flat(x), self.anything(format)
        limit = _EXACT.get(format, _EXACT_IN_BOUNDS)
        return bool(
            flat.low.min() >= max(own.low[0], -limit) and flat.high.max() <= min(own.high[0], limit)
        )

    def _checked(self, x: Interval, format: str) -> Interval:
        """Rounded to the format. Integers that may wrap, and NaN, may be anything."""
        if x.slope or format not in FLOATS:
            return x if self._exact(x, format) else self.anything(format)
        low, high = (y.astype(numpy_type(format)).astype(np.float64) for y in (x.low, x.high))
        unknown = np.isnan(low) | np.isnan(high)
        return Interval(np.where(unknown, -np.inf, low), np.where(unknown, np.inf, high))


def _truth(surely: Array, possibly: Array) -> Interval:
    return Interval(surely.astype(np.float64), possibly.astype(np.float64))


def _sum(a: Interval, b: Interval) -> Interval:
    """What is added to -inf is taken to be less than +inf."""
    masked = (a.high == -np.inf) | (b.high == -np.inf)
    low, high = (np.where(masked, -np.inf, x) for x in (a.low + b.low, a.high + b.high))
    return Interval(low, high)


def _bounds(term: Term, operands: Sequence[Interval]) -> Interval | None:
    a, b = operands[0], operands[-1]
    floats, logical = term.format in FLOATS, term.format == "bool"
    match term.function:
        case "add":
            return _sum(a, b)
        case "sub":
            return _sum(a, Interval(-b.high, -b.low))
        case "neg":
            return Interval(-a.high, -a.low)
        case "abs":
            return Interval(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high))
        case "mul" | "div" if term.function == "mul" or (floats and (b.low * b.high > 0).all()):
            combine = np.multiply if term.function == "mul" else np.divide
            corners = [combine(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            return Interval(np.min(corners, 0), np.max(corners, 0))
        case "min" | "and" if logical or term.function == "min":
            return Interval(np.minimum(a.low, b.low), np.minimum(a.high, b.high))
        case "max" | "or" if logical or term.function == "max":
            return Interval(np.maximum(a.low, b.low), np.maximum(a.high, b.high))
        case "xor" if logical:
            known = (a.low == a.high) & (b.low == b.high)
            return _truth(known & (a.low != b.low), ~known | (a.low != b.low))
        case "lt":
            return _truth(a.high < b.low, a.low < b.high)
        case "le":
            return _truth((a.high <= b.low) & (a.high < np.inf), a.low <= b.high)
        case "eq":
            meet = (a.low <= b.high) & (b.low <= a.high)
            return _truth((a.low == b.high) & (a.high == b.low), meet)
        case "tanh":
            return Interval(np.tanh(a.low) - 1e-6, np.tanh(a.high) + 1e-6)
        case "select":
            yes, no, may_be_yes, may_be_no = operands[1], b, a.high > 0, a.low < 1
            low = np.minimum(
                np.where(may_be_yes, yes.low, np.inf), np.where(may_be_no, no.low, np.inf)
            )
            high = np.maximum(
                np.where(may_be_yes, yes.high, -np.inf), np.where(may_be_no, no.high, -np.inf)
            )
            return Interval(low, high)
        case "cast" if logical:
            return _truth((a.low > 0) | (a.high < 0), (a.low != 0) | (a.high != 0))
        case "cast":
            return a if floats else Interval(np.trunc(a.low), np.trunc(a.high))
    return None
