"""Solves least squares from Gram matrices, with a ridge that held-out samples choose."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from accc.runtime.formats import Array

# Each ridge that is tried is this much stronger than the last, and must gain this share of error.
_RIDGE_STEP, _RIDGE_STEPS, _WORTHWHILE = 4.0, 6, 0.002
_FIRST_STRENGTH = 0.05

# Gives W from M, for H W = M with one layer's H. Both are [group, output, unknown].
Solver = Callable[[Array], Array]


def transposed(x: Array) -> Array:
    return x.swapaxes(1, 2)


def diagonal(gram: Array) -> Array:
    """A view that can be written."""
    return np.asarray(np.einsum("gii->gi", gram))


def damp(gram: Array, strength: float) -> Array:
    """Add a ridge, which the callers centre on the old weights, and return it.

    `strength` is a share of each input's variance. Inputs that are always zero stay solvable.
    """
    variances = diagonal(gram)
    ridge = strength * variances + 1e-5 * (variances.mean() or 1.0)
    variances += ridge
    return np.asarray(ridge[:, None])


def least_strength(unknowns: int, columns: int) -> float:
    return 2e-4 + 0.1 * unknowns / columns


def best_strength(least: float, error: Callable[[float], float]) -> float:
    """Strengthen the ridge for as long as that lowers the error on held-out samples.

    No count of columns can tell: those of one image say much the same, and a late layer's
    channels fire on few images.
    """
    best, lowest = least, error(least)
    strength = max(least, _FIRST_STRENGTH / _RIDGE_STEP)
    for _ in range(_RIDGE_STEPS):
        strength *= _RIDGE_STEP
        if not (found := error(strength)) < lowest * (1 - _WORTHWHILE):
            break
        best, lowest = strength, found
    return best


def ridge_fit(gram: Array, moments: Array, old: Array, strength: float) -> Array:
    damped = gram.copy()
    prior = damp(damped, strength) * old
    return dense_solver(damped)(moments + prior)


def dense_solver(gram: Array) -> Solver:
    if gram.shape[1] <= 64:  # one call for all the groups of a depthwise convolution
        inverse = np.linalg.inv(gram.astype(np.float64))
        return lambda moments: (moments @ inverse).astype(np.float32)
    try:
        factors = [cho_factor(h.T, check_finite=False) for h in gram]
    except np.linalg.LinAlgError:  # rounding has outweighed the ridge
        stronger = gram.copy()
        diagonal(stronger)[:] *= 1.01
        factors = [cho_factor(h.astype(np.float64), check_finite=False) for h in stronger]
    return lambda moments: np.stack(
        [cho_solve(f, m.T, check_finite=False).T for f, m in zip(factors, moments, strict=True)]
    )
