"""The operations that accelerators are asked for, and what the host does around them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from accc.runtime.formats import Array, numpy_type
from accc.runtime.host import HostOp
from accc.runtime.numbers.spec import Spec

Options = Mapping[str, Any]


def _linear(options: Options, x: Array, w: Array, bias: Array) -> Array:
    y: Array = x @ w.T + bias
    return np.maximum(y, 0) if options["relu"] else y


def _conv2d(options: Options, x: Array, w: Array) -> Array:
    geometry = {**options, "window": w.shape[2:], "dilations": (1, 1), "border": "zero"}
    filters = w.transpose(0, 2, 3, 1).reshape(len(w), -1)
    patches = _windows(geometry, x)
    return np.moveaxis(patches.reshape(*patches.shape[:3], -1) @ filters.T, -1, 1)


def _lstm(options: Options, x: Array, w: Array, r: Array, bias: Array, h: Array, c: Array) -> Array:
    states = []
    for step in x:
        i, o, f, candidate = step @ w.mT + h @ r.mT + bias[:, None]
        c = c / (1 + np.exp(-f)) + np.tanh(candidate) / (1 + np.exp(-i))
        states.append(h := np.tanh(c) / (1 + np.exp(-o)))
    return np.stack([*states, c])


def _layer_norm(options: Options, x: Array, gamma: Array, beta: Array) -> Array:
    spread = np.sqrt(x.var(-1, keepdims=True) + float(options["epsilon"]))
    return np.asarray((x - x.mean(-1, keepdims=True)) / spread * gamma + beta)


def _pool_rows(options: Options, x: Array) -> Array:
    groups = x.reshape(-1, 1 << options["rounds"], x.shape[1])
    return np.asarray(groups.max(1) if options["function"] == "max" else groups.mean(1))


def _attention(options: Options, queries: Array, memory: Array) -> Array:
    scores = queries @ memory.T
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True) @ memory)


@dataclass(frozen=True)
class Operation:
    """`operands` and `result` name the dimensions of each tensor.

    Zeros may be appended to a dimension in `pads`, and one in `splits` may be cut into parts.
    """

    operands: tuple[str, ...]
    result: str
    options: tuple[str, ...]
    reference: Callable[..., Array]
    pads: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()


OPERATIONS = {
    "linear": Operation(
        ("rows inputs", "outputs inputs", "outputs"),
        "rows outputs",
        ("relu",),
        _linear,
        pads=("rows", "inputs", "outputs"),
        splits=("rows", "inputs", "outputs"),
    ),
    "conv2d": Operation(
        ("images channels height width", "filters channels kernel_height kernel_width"),
        "images filters result_height result_width",
        ("strides", "pads"),
        _conv2d,
        pads=("channels", "filters"),
        splits=("images", "channels", "filters"),
    ),
    # The gates are input, output, forget and cell. After the hidden states comes the last cell.
    "lstm": Operation(
        (
            *("steps batch inputs", "gates hidden inputs", "gates hidden hidden"),
            *("gates hidden", "batch hidden", "batch hidden"),
        ),
        "states batch hidden",
        (),
        _lstm,
        pads=("inputs", "hidden"),
    ),
    "layer_norm": Operation(
        ("rows columns", "columns", "columns"), "rows columns", ("epsilon",), _layer_norm
    ),
    # The max or mean of each 2**rounds rows.
    "pool_rows": Operation(
        ("rows columns",),
        "groups columns",
        ("function", "rounds"),
        _pool_rows,
        pads=("columns",),
        splits=("columns",),
    ),
    # softmax(queries @ memory.T) @ memory
    "attention": Operation(
        ("queries columns", "steps columns"), "queries columns", (), _attention, pads=("columns",)
    ),
}


def _windows(options: Options, x: Array) -> Array:
    """From [n, c, *space] to [n, *positions, *window, c]."""
    rank, pads = x.ndim - 2, options["pads"]
    x = np.moveaxis(x, 1, -1)
    widths = [(0, 0), *zip(pads[:rank], pads[rank:], strict=True), (0, 0)]
    mode: Any = "edge" if options["border"] == "edge" else "constant"
    x = np.ascontiguousarray(np.pad(x, widths, mode) if any(pads) else x)
    spans = [(n - 1) * d + 1 for n, d in zip(options["window"], options["dilations"], strict=True)]
    axes: Any = tuple(range(1, 1 + rank))
    steps = (1, *options["strides"], 1, *options["dilations"])
    view = sliding_window_view(x, spans, axes)[tuple(slice(None, None, step) for step in steps)]
    return np.moveaxis(view, 1 + rank, -1)


def holder(number: str) -> str:
    """The type that stores the codes of a format."""
    spec = Spec.parse(number)
    return f"uint{8 if spec.bits <= 8 else 16}" if spec.family == "adaptivfloat" else spec.holder


@cache
def _values(number: str, format: str) -> Array:
    """What each bit pattern of a short format means."""
    codes = np.dtype(holder(number))
    patterns = np.arange(1 << 8 * codes.itemsize).astype(codes)
    return Spec.parse(number).format().decode(patterns).astype(numpy_type(format))


def _decode(number: str, codes: Array, format: str) -> Array:
    if codes.dtype.kind in "iu" and codes.itemsize <= 2:
        return _values(number, format).take(codes, mode="wrap")
    return Spec.parse(number).format().decode(codes)


class OffloadOp(HostOp):
    """`windows`, `encode`, `decode`, or the exact result of one of `OPERATIONS`."""

    NAMES = ("windows", "encode", "decode")

    def __call__(self, *operands: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.name == "windows":
                value = _windows(self.attributes, *operands)
            elif self.name == "encode":
                value = Spec.parse(self.attributes["number"]).format().encode(*operands)
            elif self.name == "decode":
                value = _decode(self.attributes["number"], operands[0], self.format)
            else:
                widened = (x.astype(np.result_type(np.float32, x.dtype)) for x in operands)
                value = OPERATIONS[self.attributes["operation"]].reference(
                    self.attributes, *widened
                )
            return value.astype(numpy_type(self.format), copy=False).reshape(self.shape)
