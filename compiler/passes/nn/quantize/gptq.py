"""Rounds a matrix of weights to few bits in blocks, and compensates the errors as GPTQ does.

Weights are [outputs, inputs]. `H` is the sum of `x x^T` over the inputs that calibration saw, so
the error `e` of a row costs `e H e^T` in its output.
"""

import numpy as np

from accc.runtime.formats import Array

# The shares of a block's range that are tried: with few codes, rare large weights must give way.
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
# Of the mean of H's diagonal. It keeps H invertible, and compensation modest where data is thin.
_DAMPING = 0.01
# So many inputs are rounded between the updates of all later ones.
_BATCH = 128


def block_parameters(w: Array, bits: int, block: int, importance: Array) -> tuple[Array, Array]:
    """The scale and the zero point of least weighted error, for each `block` of the last axis.

    `w` is [..., inputs], and `importance` broadcasts over it. Scales are float16 if all fit that.
    """
    top, spare = (1 << bits) - 1, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % block)]
    w, importance = (
        np.pad(x, spare).reshape(*x.shape[:-1], -1, block) for x in (w, importance.astype(w.dtype))
    )
    low, high = np.minimum(w.min(-1, keepdims=True), 0), np.maximum(w.max(-1, keepdims=True), 0)
    full = high / top - low / top
    full = np.where(full > 0, full, full.max() or 1)
    half = np.finfo(np.float16)
    fits = half.tiny * 2 <= np.median(full) and full.max() <= half.max
    format = np.finfo(np.float16 if fits else np.float32)
    zeros = np.clip(np.rint(-low / full), 0, top)
    best, least = full.astype(format.dtype), np.full(full.shape, np.inf, w.dtype)
    for shrink in _SHRINKS if bits < 8 else _SHRINKS[:1]:
        scales = np.maximum(full * shrink, format.smallest_subnormal).astype(format.dtype)
        step = scales.astype(w.dtype)
        left = (np.clip(np.rint(w / step), -zeros, top - zeros) * step - w) / full
        error = (left * left * importance).sum(-1, keepdims=True)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return best[..., 0], zeros[..., 0].astype(np.uint8)


def nearest_codes(w: Array, bits: int, scales: Array, zeros: Array) -> Array:
    return np.asarray(np.clip(np.rint(w / scales) + zeros, 0, (1 << bits) - 1))


def compensated_codes(w: Array, bits: int, scales: Array, zeros: Array, hessian: Array) -> Array:
    """Inputs are rounded from the most active on, and each one's error moves into the others."""
    order = np.argsort(-np.diag(hessian), kind="stable")
    h = hessian[np.ix_(order, order)].astype(np.float64)
    h[np.diag_indices_from(h)] += _DAMPING * (np.diag(h).mean() or 1)
    factor = np.linalg.cholesky(np.linalg.inv(h)).T
    factor = (factor / np.diag(factor)[:, None]).astype(np.float32)
    w, scales, zeros = (np.ascontiguousarray(x.T[order], np.float32) for x in (w, scales, zeros))
    codes = np.empty(w.shape, np.uint8)
    for start in range(0, len(w), _BATCH):
        end = min(start + _BATCH, len(w))
        errors = np.empty_like(w[start:end])
        for i in range(start, end):
            wanted = w[i] - factor[start:i, i] @ errors[: i - start]
            codes[i] = code = nearest_codes(wanted, bits, scales[i], zeros[i])
            errors[i - start] = wanted - (code - zeros[i]) * scales[i]
        w[end:] -= factor[start:end, end:].T @ errors
    return codes[np.argsort(order)].T
