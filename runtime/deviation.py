"""How far a result is from its reference."""

import math
from collections.abc import Iterator

import numpy as np

from accc.runtime.formats import Array

# At and below this, a value is an additive mask.
_MASK = -1e4
_PIECE = 1 << 15


def relative_error(actual: Array, expected: Array) -> float:
    """|actual - expected| / |expected| in the 2-norm. What is not finite must match exactly.

    Masked values would drown all others, so those others are also compared by themselves.
    """
    if actual.shape != expected.shape:
        return math.inf
    deviation = Deviation()
    for pair in pieces(actual, expected):
        deviation.add(*pair)
    return deviation.relative


def pieces(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Of arrays of one shape, in step, and small enough for the cache."""
    flat = [np.ravel(x) for x in arrays]
    return (tuple(x[i : i + _PIECE] for x in flat) for i in range(0, flat[0].size, _PIECE))


class Deviation:
    """The `relative_error` of results that come piece by piece."""

    def __init__(self) -> None:
        self._matches = True
        # The squares of the errors and of the expected values: of all, and of the unmasked ones.
        self._all, self._unmasked = np.zeros((2, 2))
        self._largest, self._least_mask = 0.0, math.inf

    def add(self, actual: Array, expected: Array) -> None:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(actual) & np.isfinite(expected)
        if not finite.all():
            self._matches &= np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
            actual, expected = actual[finite], expected[finite]
        errors, rest = actual - expected, expected > _MASK
        self._all += (squares := (errors @ errors, expected @ expected))
        if not rest.all():
            self._least_mask = min(self._least_mask, -expected[~rest].max())
            errors, expected = errors[rest], expected[rest]
            squares = errors @ errors, expected @ expected
        self._unmasked += squares
        self._largest = max(self._largest, np.abs(expected).max(initial=0))

    @property
    def relative(self) -> float:
        if not self._matches:
            return math.inf
        drowned = self._largest * 32 < self._least_mask
        norms = np.sqrt([self._all, self._unmasked][: 1 + int(drowned)])
        return max(float(error / (whole or 1.0)) for error, whole in norms)
