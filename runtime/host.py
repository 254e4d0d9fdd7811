"""The host executor: every `nn` operation in NumPy.

It runs what an accelerator lacks, folds constants, and gives `nn` its meaning in the interpreter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from accc.runtime.errors import Error
from accc.runtime.formats import (
    Array,
    Number,
    converted,
    identity,
    numpy_type,
    parse_number,
    working_format,
)
from accc.runtime.narrow import NarrowWeights
from accc.runtime.scalar import Body, fold
from accc.runtime.tiles import multiply

# Attention takes so many queries at a time that it holds about this many scores.
_SCORES = 1 << 22


@dataclass(frozen=True)
class HostOp:
    """An `nn` operation as plain data. `body` is the scalar body or the epilogue."""

    name: str
    shape: tuple[int, ...]
    format: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    body: Body | None = None

    def __call__(self, *operands: Array) -> Array:
        if self.name == "elementwise":
            assert self.body is not None
            value = self.body(*operands)
        elif self.name == "attention":
            with np.errstate(all="ignore"):
                value = _attention(self, *operands)
        else:
            arity, kernel = _KERNELS[self.name]
            main = len(operands) if arity is None else arity
            with np.errstate(all="ignore"):
                value = kernel(self, *operands[:main])
            if self.body is not None:
                value = self.body(value, *operands[main:])
        value = converted(value, self.format)
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "HostOp":
        body = data["body"] and Body.from_json(data["body"])
        return HostOp(data["name"], tuple(data["shape"]), data["format"], data["attributes"], body)


def _padded(x: Array, pads: Sequence[int], value: Number) -> Array:
    """Pad the trailing axes; `pads` lists all the beginnings, then all the ends."""
    half = len(pads) // 2
    widths = [(0, 0)] * (x.ndim - half) + list(zip(pads[:half], pads[half:], strict=True))
    return np.pad(x, widths, constant_values=np.asarray(value, x.dtype)) if any(pads) else x


def windows(op: HostOp, x: Array, window: Sequence[int], fill: Number) -> Array:
    """A view of shape [n, c, *positions, *window]."""
    strides, dilations = op.attributes["strides"], op.attributes["dilations"]
    spans = tuple((w - 1) * d + 1 for w, d in zip(window, dilations, strict=True))
    axes: Any = tuple(range(2, x.ndim))
    view = sliding_window_view(_padded(x, op.attributes["pads"], fill), spans, axes)
    steps = [slice(None, None, step) for step in (1, 1, *strides, *dilations)]
    return view[tuple(steps)]


def _conv(op: HostOp, x: Array, w: Array) -> Array:
    rank, groups = x.ndim - 2, op.attributes["groups"]
    patches = windows(op, x, w.shape[2:], 0)
    columns = patches.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    filters = w.reshape(groups, w.shape[0] // groups, -1)
    product = _matmul(op, filters, columns.reshape(x.shape[0], groups, filters.shape[2], -1))
    return product.reshape(op.shape)


def _matmul(op: HostOp, a: Array, b: Array) -> Array:
    accumulator = op.attributes["accumulator"]
    return multiply(a, b, accumulator).astype(numpy_type(accumulator), copy=False)


def _pool(op: HostOp, x: Array) -> Array:
    function = op.attributes["function"]
    patches = windows(op, x, op.attributes["window"], identity(function, x.dtype.name))
    axes = tuple(range(x.ndim, patches.ndim))
    return fold(function, patches, axes, op.attributes["accumulator"]).reshape(op.shape)


def _reduce(op: HostOp, x: Array) -> Array:
    axes = tuple(op.attributes["axes"])
    return fold(op.attributes["function"], x, axes, op.attributes["accumulator"])


def _softmax(op: HostOp, x: Array) -> Array:
    axis = op.attributes["axis"]
    x = x.astype(working_format(op.format))
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / fold("add", powers, (axis,), powers.dtype.name))


def _layer_norm(op: HostOp, *operands: Array) -> Array:
    x, *extras = (each.astype(working_format(op.format)) for each in operands)
    centred = x - x.mean(-1, keepdims=True)
    variance = np.square(centred).mean(-1, keepdims=True)
    y = centred / np.sqrt(variance + parse_number(op.attributes["epsilon"]))
    for function, extra in zip((np.multiply, np.add), extras, strict=False):
        y = function(y, extra)
    return np.asarray(y)


def _lstm(op: HostOp, *operands: Array) -> Array:
    x, w, r, bias, hidden, cell = (each.astype(working_format(op.format)) for each in operands)
    states = []
    for projected in x @ w.T + bias:
        *sums, candidate = np.split(projected + hidden @ r.T, 4, -1)
        i, o, f = (1 / (1 + np.exp(-total)) for total in sums)
        cell = f * cell + i * np.tanh(candidate)
        states.append(hidden := o * np.tanh(cell))
    return np.stack(states)


def _attention(op: HostOp, q: Array, k: Array, v: Array, *extras: Array) -> Array:
    wide = numpy_type(working_format(op.format))
    (b, h, rows, _), (_, groups, columns, _) = q.shape, k.shape
    k, v = k.astype(wide).swapaxes(2, 3), v.astype(wide)
    scale = np.asarray(parse_number(op.attributes["scale"]), wide)
    lo, hi = op.attributes.get("band") or (-rows, columns)
    result = np.full(op.shape, np.nan if op.attributes["empty"] == "nan" else 0, wide)
    step = max(1, _SCORES // (b * h * columns))
    for start in range(0, rows, step):
        i = slice(start, min(start + step, rows))
        j = slice(max(start + lo, 0), min(i.stop + hi, columns))
        if j.start >= j.stop:
            continue
        grouped = q[:, :, i].astype(wide).reshape(b, groups, -1, q.shape[3])
        scores = (grouped @ k[..., j]).reshape(b, h, i.stop - i.start, -1) * scale
        if op.body is not None:
            parts = (np.broadcast_to(x, (*x.shape[:2], rows, columns))[..., i, j] for x in extras)
            scores = np.broadcast_to(op.body(scores, *parts), scores.shape)
        if op.attributes.get("band"):
            offsets = np.arange(j.start, j.stop) - np.arange(i.start, i.stop)[:, None]
            scores = np.where((lo <= offsets) & (offsets <= hi), scores, wide.type(-np.inf))
        largest = scores.max(3, keepdims=True)
        powers = np.exp(scores - largest)
        sums = powers.reshape(b, groups, -1, powers.shape[3]) @ v[:, :, j]
        means = sums.reshape(*powers.shape[:3], -1) / fold("add", powers, (3,), wide.name)
        np.copyto(result[:, :, i], means, where=largest != -np.inf)
    return result


def _slice(op: HostOp, x: Array) -> Array:
    ranges = zip(op.attributes["starts"], op.attributes["steps"], op.shape, strict=True)
    from_start = x[tuple(slice(start, None, step) for start, step, _ in ranges)]
    return np.asarray(from_start[tuple(slice(size) for size in op.shape)])


def _dequantize(op: HostOp, *arrays: Array) -> Array:
    bits, axis, blocks = (op.attributes[key] for key in ("bits", "axis", "blocks"))
    return NarrowWeights(op.shape, bits, axis, tuple(blocks), *arrays).values(op.format)


def index_error(size: int) -> str:
    return f"a gather index is out of range for an axis of {size} elements"


def _gather(op: HostOp, x: Array, indices: Array) -> Array:
    axis = op.attributes["axis"]
    outside = (indices < 0) | (indices >= x.shape[axis])
    if outside.any():
        raise Error(index_error(x.shape[axis]))
    return np.asarray(np.take(x, indices, axis))


# Name -> (operands that are not the epilogue's, or None for all of them; implementation).
_KERNELS: dict[str, tuple[int | None, Callable[..., Array]]] = {
    "conv": (2, _conv),
    "matmul": (2, _matmul),
    "pool": (1, _pool),
    "reduce": (1, _reduce),
    "softmax": (1, _softmax),
    "layer_norm": (None, _layer_norm),
    "lstm": (6, _lstm),
    "reshape": (1, lambda op, x: x.reshape(op.shape)),
    "transpose": (1, lambda op, x: x.transpose(op.attributes["permutation"])),
    "slice": (1, _slice),
    "pad": (
        1,
        lambda op, x: _padded(x, op.attributes["pads"], parse_number(op.attributes["fill"])),
    ),
    "concat": (None, lambda op, *parts: np.concatenate(parts, op.attributes["axis"])),
    "gather": (2, _gather),
    "dequantize": (None, _dequantize),
}
