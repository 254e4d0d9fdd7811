"""Fourier transforms, as products with their matrices."""

from math import isqrt, prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format, shape
from accc.frontend.onnx.ops.node import Node, axis_of, imports
from accc.runtime.errors import Error
from accc.runtime.formats import Array, working_format

# A longer transform is split into two shorter ones, where its length has factors.
_LONGEST_WHOLE = 1024


def _roots(rows: int, columns: int, n: int, sign: int) -> Array:
    """exp(sign * 2πi * row * column / n)"""
    check_folded_size((rows, columns, 4), "float64")
    turns = np.outer(np.arange(rows), np.arange(columns)) % n
    return np.asarray(np.exp(sign * 2j * np.pi / n * turns))


def _as_reals(factors: Array, parts: int) -> Array:
    """[rows, parts, columns, 2]: what each of a number's `parts` adds to those of its product."""
    by_part = np.stack([factors, 1j * factors][:parts], 1)
    return np.stack([by_part.real, by_part.imag], -1)


def _transform(b: NnBuilder, x: Value, n: int, bins: int, sign: int) -> Value:
    """The first `bins` of the transform of [..., samples, parts], padded with zeros to `n`."""
    *outer, samples, parts = shape(x)
    short = max(d for d in range(1, isqrt(n) + 1) if n % d == 0)
    if n <= _LONGEST_WHOLE or short == 1:
        matrix = _as_reals(_roots(samples, bins, n, sign), parts).reshape(samples * parts, -1)
        y = b.matmul(b.reshape(x, (prod(outer), samples * parts)), b.cast(matrix, format(x)))
        return b.reshape(y, (*outer, bins, 2))
    # Cooley and Tukey's split: down the columns of a [short, long] matrix, then along its rows.
    long, rows = n // short, prod(outer)
    x = b.pad(b.reshape(x, (rows, samples, parts)), (0, 0, 0, 0, n - samples, 0), 0)
    columns = b.transpose(b.reshape(x, (rows, short, long, parts)), (0, 2, 1, 3))
    y, turns = _transform(b, columns, short, short, sign), _roots(long, short, n, sign)[..., None]
    real, imaginary = (b.along(y, 3, range(i, i + 1)) for i in (0, 1))
    by = (b.cast(np.concatenate([z.real, z.imag], -1), format(x)) for z in (turns, 1j * turns))
    turned = b.compute(lambda x, y, a, b: x * a + y * b, real, imaginary, *by)
    y = _transform(b, b.transpose(turned, (0, 2, 1, 3)), long, long, sign)
    whole = b.reshape(b.transpose(y, (0, 2, 1, 3)), (*outer, n, 2))
    return b.along(whole, len(outer), range(bins))


def _signal(b: NnBuilder, x: Value) -> Value:
    if shape(x)[-1] not in (1, 2):
        raise Error(f"its last axis must hold 1 or 2 parts of a number, not {shape(x)[-1]}")
    return b.cast(x, working_format(format(x)))


@imports("DFT")
def _dft(b: NnBuilder, node: Node) -> Value:
    x, rank = _signal(b, node[0]), len(node.shape(0))
    given = node.scalar(2) if node.has(2) else node.attribute("axis", 1 if node.opset < 20 else -2)
    axis, inverse, half = axis_of(given, rank), node.flag("inverse"), node.flag("onesided")
    samples = shape(x)[axis]
    n = int(node.scalar(1)) if node.has(1) else 2 * (samples - 1) if inverse and half else samples
    if axis == rank - 1 or n < 1:
        raise Error("it needs a positive length, and an axis other than the last")
    order = [*(i for i in range(rank - 1) if i != axis), axis, rank - 1]
    kept = min(samples, n // 2 + 1 if inverse and half else n)
    x = b.transpose(b.along(x, axis, range(kept)), order)
    if inverse:  # half a spectrum stands for its mirror image too
        mirrored = half & (np.arange(kept) > 0) & (2 * np.arange(kept) != n)
        x = b.apply("mul", x, b.cast((1 + mirrored[:, None]) / n, format(x)))
    y = _transform(b, x, n, n // 2 + 1 if half and not inverse else n, 1 if inverse else -1)
    y = b.along(y, rank - 1, range(1 if inverse and half else 2))
    return b.cast(b.transpose(y, np.argsort(order).tolist()), format(node[0]))


@imports("STFT")
def _stft(b: NnBuilder, node: Node) -> Value:
    """A convolution, whose filters are the transform's rows under the window."""
    x = _signal(b, node[0] if len(node.shape(0)) == 3 else b.reshape(node[0], (*node.shape(0), 1)))
    (batch, samples, parts), hop = shape(x), int(node.scalar(1))
    n = int(node.scalar(3)) if node.has(3) else node.shape(2)[0] if node.has(2) else samples
    if node.has(2) and node.shape(2) != (n,):
        raise Error(f"its window must have the frame's length, {n}")
    bins = n // 2 + 1 if node.flag("onesided", True) else n
    matrix = _as_reals(_roots(n, bins, n, -1), parts).reshape(n, parts, 2 * bins)
    filters = b.cast(np.ascontiguousarray(matrix.T), format(x))
    if node.has(2):
        filters = b.apply("mul", filters, b.cast(node[2], format(x)))
    y = b.conv(b.transpose(x, (0, 2, 1)), filters, [hop], [1], [0, 0])
    frames = b.reshape(b.transpose(y, (0, 2, 1)), (batch, shape(y)[2], bins, 2))
    return b.cast(frames, format(node[0]))
