"""How far a result is from its reference."""

import numpy as np

from accc.runtime.formats import Array

# At and below this, a value is an additive mask.
_MASK = -1e4


def relative_error(actual: Array, expected: Array) -> float:
    """|actual - expected| / |expected| in the 2-norm. What is not finite must match exactly.

    Masked values would drown all others, so those others are also compared by themselves.
    """
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return float("inf")
        actual, expected = actual[finite], expected[finite]
    error, rest = _ratio(actual, expected), expected > _MASK
    if not rest.all() and np.abs(expected[rest]).max(initial=0) * 32 < -expected[~rest].max():
        return max(error, _ratio(actual[rest], expected[rest]))
    return error


def _ratio(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))
