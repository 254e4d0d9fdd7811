"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from accc.dialects.index import row_major_strides
from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format, shape
from accc.dialects.nn.expression import Scalar, call, select
from accc.dialects.nn.ops import window_positions
from accc.frontend.onnx.ops import integers
from accc.frontend.onnx.ops.entries import Dequantised
from accc.frontend.onnx.ops.node import Node, Results, imports, on_axis
from accc.frontend.onnx.ops.reductions import mean
from accc.runtime.errors import Error
from accc.runtime.formats import Array, identity, numpy_type, working_format
from accc.runtime.integers import ceil_div

# Strides, dilations, and pads: all beginnings, then all ends.
Geometry = tuple[list[int], list[int], list[int]]


def declared_geometry(node: Node, rank: int, window: Sequence[int]) -> tuple[Geometry, str]:
    """A windowed op's attributes as they stand, and its `auto_pad`."""
    strides = node.attribute("strides", None) or [1] * rank
    dilations = node.attribute("dilations", None) or [1] * rank
    pads = node.attribute("pads", None) or [0] * 2 * rank
    lengths = {len(window), len(strides), len(dilations), len(pads) / 2}
    if lengths != {rank} or min([*window, *strides, *dilations], default=0) < 1 or min(pads) < 0:
        raise Error(f"its window, strides, dilations and pads do not suit {rank} spatial axes")
    mode = node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    return (strides, dilations, [0] * 2 * rank if mode == "VALID" else pads), mode


def halved(totals: Sequence[int], mode: str) -> list[int]:
    """Pads from their total on each axis. SAME_UPPER puts an odd one at the end."""
    small, large = [t // 2 for t in totals], [t - t // 2 for t in totals]
    return small + large if mode == "SAME_UPPER" else large + small


def geometry(b: NnBuilder, node: Node, window: Sequence[int]) -> Geometry:
    """With `auto_pad` worked out, which may crop the node's first input."""
    sizes = node.shape(0)[2:]
    (strides, dilations, pads), mode = declared_geometry(node, len(sizes), window)
    if mode.startswith("SAME"):
        totals = [
            (n - 1) // stride * stride + (w - 1) * dilation + 1 - n
            for n, w, stride, dilation in zip(sizes, window, strides, dilations, strict=True)
        ]
        pads = halved([max(total, 0) for total in totals], mode)
        if "Conv" in node.op_type or node.op_type == "AveragePool":
            _centre(b, node, totals, mode)
        if "Pool" in node.op_type and max(dilations) > 1:
            node.place.warn("is padded for its dilated window, as ONNX says; onnxruntime differs")
    return strides, dilations, pads


def _centre(b: NnBuilder, node: Node, totals: Sequence[int], mode: str) -> None:
    """Where windows leave part of the input over, onnxruntime skips about half of that first."""
    less = ("Conv" in node.op_type) + (mode == "SAME_LOWER")
    skipped = [0, 0, *(max(-total - less, 0) // 2 for total in totals)]
    if any(skipped):
        ranges = [range(*ends) for ends in zip(skipped, node.shape(0), strict=True)]
        node.operands[0] = b.slice(node[0], ranges)


def conv_geometry(b: NnBuilder, node: Node, filter: Sequence[int]) -> Geometry:
    return geometry(b, node, node.choice("kernel_shape", list(filter[2:])))


@imports("Conv")
def conv(b: NnBuilder, node: Node) -> Value:
    shapes = node.shape(0), node.shape(1)
    steps, groups, rank = (
        conv_geometry(b, node, shapes[1]),
        node.attribute("group", 1),
        len(shapes[0]),
    )
    if node.has(2) and node.shape(2) != shapes[1][:1]:
        raise Error(f"a bias {list(node.shape(2))} does not suit a filter {list(shapes[1])}")
    if pair := integers.quantised_pair(node, [range(rank), range(1, rank)]):
        return integers.scaled_product(
            b,
            pair,
            integers.along_channels(b, pair[1].scale),
            lambda x, w, bias: integers.conv(b, x, w, steps, groups, bias),
            node.entry(2) if node.has(2) else None,
            lambda bias: on_axis(b, bias, 1, rank),
        )
    y = b.conv(node[0], node[1], *steps, groups)
    return b.apply("add", y, on_axis(b, node[2], 1, rank)) if node.has(2) else y


class _Windows:
    """A pool's windows. `pads` exceed the `declared` ones where `ceil_mode` adds a window."""

    def __init__(self, b: NnBuilder, node: Node) -> None:
        self.window, ceil = node.attribute("kernel_shape"), node.flag("ceil_mode")
        self.strides, self.dilations, self.declared = geometry(b, node, self.window)
        self.sizes = node.shape(0)[2:]
        pads, rank = list(self.declared), len(self.sizes)
        for i, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            span = (self.window[i] - 1) * self.dilations[i] + 1
            room = size + pads[i] + pads[rank + i] - span
            # onnxruntime rounds towards zero, which is up if the window exceeds the input.
            if room > -stride and (ceil or room < 0):
                # The last window must start before the padding at the end.
                last = ceil_div(room, stride)
                last -= last * stride >= size + pads[i]
                pads[rank + i] = max(last * stride + span - size - pads[i], 0)
        self.pads = pads
        self.counts = window_positions(self.sizes, self.window, self.strides, self.dilations, pads)

    def pool(self, b: NnBuilder, function: str, x: Value, accumulator: str | None = None) -> Value:
        steps = self.strides, self.dilations, self.pads
        return b.pool(function, x, self.window, *steps, accumulator)

    def taps(self, axis: int) -> Array:
        """The index of each tap of each window, along one axis."""
        check_folded_size((self.counts[axis], self.window[axis]), "int64")
        starts = np.arange(self.counts[axis]) * self.strides[axis] - self.pads[axis]
        return np.asarray(starts[:, None] + np.arange(self.window[axis]) * self.dilations[axis])


def _positions_of_maxima(b: NnBuilder, node: Node, windows: _Windows, maxima: Value) -> Value:
    x, sizes, rank = node[0], windows.sizes, len(windows.sizes)
    node.place.charge(prod(windows.window))
    check_folded_size([*windows.counts, *windows.window], "int64")
    pads = [0, 0, *windows.pads[:rank], 0, 0, *windows.pads[rank:]]
    padded = b.pad(x, pads, identity("max", format(x)))
    by_columns = node.flag("storage_order")
    strides = row_major_strides(sizes[::-1])[::-1] if by_columns else row_major_strides(sizes)
    taps = [windows.taps(axis) for axis in range(rank)]

    def earliest(value: Scalar, best: Scalar, here: Scalar, later: Scalar) -> Scalar:
        return select(value.equals(best) & (here >= 0), here, later)

    found: Value = np.zeros((), np.int64)
    for tap in reversed(list(product(*map(range, windows.window)))):
        at = np.ix_(*(taps[axis][:, i] for axis, i in enumerate(tap)))
        here, ranges = np.zeros((), np.int64), list(map(range, shape(x)[:2]))
        for axis, i in enumerate(at):
            inside = (i >= 0) & (i < sizes[axis]) & (here >= 0)
            here = np.where(inside, here + i * strides[axis], -1)
            first, step = tap[axis] * windows.dilations[axis], windows.strides[axis]
            ranges.append(range(first, first + i.size * step, step))
        found = b.compute(earliest, b.slice(padded, ranges), maxima, here, found)
    planes = np.arange(prod(shape(x)[:2])).reshape(*shape(x)[:2], *[1] * rank) * prod(sizes)
    return b.apply("add", found, planes)


@imports("MaxPool")
def _max_pool(b: NnBuilder, node: Node) -> Results:
    windows, x = _Windows(b, node), node.entry(0)
    node.flag("storage_order")  # it concerns the indices alone
    if isinstance(x, Dequantised) and x.keeps_order and not node.wants(1):
        names = (*x.names, node.place.name)
        return [replace(x, value=windows.pool(b, "max", x.value), names=names)]
    y = windows.pool(b, "max", node[0])
    return y, _positions_of_maxima(b, node, windows, y) if node.wants(1) else None


@imports("AveragePool")
def _average_pool(b: NnBuilder, node: Node) -> Value:
    windows, with_pads = _Windows(b, node), node.flag("count_include_pad")
    if not any(windows.pads):
        exact = integers.average(
            b, node.entry(0), lambda x, to: windows.pool(b, "add", x, to), prod(windows.window)
        )
        if exact is not None:
            return exact
    check_folded_size(windows.counts, "int64")
    counts, rank = np.ones((), np.int64), len(windows.sizes)
    for axis, size in enumerate(windows.sizes):
        before, after = windows.declared[axis::rank] if with_pads else (0, 0)
        taps = windows.taps(axis)
        if with_pads and windows.dilations[axis] > 1 and taps.max() >= size + after:
            raise Error(
                "ONNX and onnxruntime disagree on count_include_pad=1 with ceil_mode=1 and "
                "dilations; export the model with explicit pads"
            )
        inside = ((taps >= -before) & (taps < size + after)).sum(1)
        counts = np.multiply.outer(counts, inside[:1] if (inside == inside[0]).all() else inside)
    wide = working_format(own := format(node[0]))
    total = windows.pool(b, "add", node[0], wide)
    return b.cast(b.apply("div", total, np.maximum(counts, 1).astype(numpy_type(wide))), own)


@imports("LpPool", "GlobalLpPool")
def _lp_pool(b: NnBuilder, node: Node) -> Value:
    x, p = node[0], node.attribute("p", 2)
    if p < 1:
        raise Error(f"p={p} is not supported; it must be positive")
    wide = working_format(format(x))
    powers = b.compute(lambda x: x * x if p == 2 else call("pow", abs(x), p), x, to=wide)
    if node.op_type == "LpPool":
        total = _Windows(b, node).pool(b, "add", powers)
    else:
        total = b.reduce("add", powers, range(2, len(shape(x))))
    return b.cast(b.apply("sqrt", total) if p == 2 else b.apply("pow", total, 1 / p), format(x))


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(b: NnBuilder, node: Node) -> Value:
    axes = range(2, len(node.shape(0)))
    return b.reduce("max", node[0], axes) if "Max" in node.op_type else mean(b, node, axes)
