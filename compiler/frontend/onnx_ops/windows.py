"""Convolution and pooling."""

from collections.abc import Sequence

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.ops import window_positions
from accc.frontend.onnx_ops.linear import mean
from accc.frontend.onnx_ops.node import Node, imports, per_channel
from accc.runtime.errors import Error
from accc.runtime.formats import numpy_type, working_format


def geometry(
    node: Node, sizes: Sequence[int], window: Sequence[int]
) -> tuple[list[int], list[int], list[int]]:
    """The strides, dilations and pads of a windowed op, with `auto_pad` worked out."""
    rank = len(sizes)
    strides = node.attribute("strides", None) or [1] * rank
    dilations = node.attribute("dilations", None) or [1] * rank
    pads = node.attribute("pads", None) or [0] * 2 * rank
    lengths = {len(window), len(strides), len(dilations), len(pads) / 2}
    if lengths != {rank} or min([*window, *strides, *dilations], default=0) < 1:
        raise Error(f"its window, strides, dilations and pads do not suit {rank} spatial axes")
    mode = node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode.startswith("SAME"):
        totals = [
            max((n - 1) // stride * stride + (w - 1) * dilation + 1 - n, 0)
            for n, w, stride, dilation in zip(sizes, window, strides, dilations, strict=True)
        ]
        small, large = [t // 2 for t in totals], [t - t // 2 for t in totals]
        pads = small + large if mode == "SAME_UPPER" else large + small
    return strides, dilations, [0] * 2 * rank if mode == "VALID" else pads


@imports("Conv")
def _conv(b: NnBuilder, node: Node) -> Value:
    x, w, bias = node[0], node[1], node.optional(2)
    window = node.choice("kernel_shape", list(shape(w)[2:]))
    y = b.conv(x, w, *geometry(node, shape(x)[2:], window), node.attribute("group", 1))
    return y if bias is None else b.apply("add", y, per_channel(b, bias, y))


@imports("MaxPool", "AveragePool")
def _pool(b: NnBuilder, node: Node) -> Value:
    x, window = node[0], node.attribute("kernel_shape")
    sizes, rank = shape(x)[2:], len(window)
    strides, dilations, declared = geometry(node, sizes, window)
    pads = list(declared)
    if node.attribute("ceil_mode", 0):
        for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            room = size + pads[i] + pads[rank + i] - (window[i] - 1) * dilations[i] - 1
            # One more window is added only if it starts before the padding at the end.
            if -(-room // stride) * stride < size + pads[i]:
                pads[rank + i] += -room % stride
    if node.op_type == "MaxPool":
        node.attribute("storage_order", 0)  # it concerns the indices, which are not an output here
        return b.pool("max", x, window, strides, dilations, pads)

    counts = np.ones((), np.int64)
    with_pads = node.attribute("count_include_pad", 0)
    for i, positions in enumerate(window_positions(sizes, window, strides, dilations, pads)):
        taps = np.add.outer(np.arange(positions) * strides[i], np.arange(window[i]) * dilations[i])
        end = pads[i] + sizes[i] + (declared[rank + i] if with_pads else 0)
        inside = ((taps >= (0 if with_pads else pads[i])) & (taps < end)).sum(1)
        counts = np.multiply.outer(counts, inside[:1] if (inside == inside[0]).all() else inside)
    wide = working_format(format(x))
    total = b.pool("add", x, window, strides, dilations, pads, wide)
    return b.cast(b.apply("div", total, counts.astype(numpy_type(wide))), format(x))


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(b: NnBuilder, node: Node) -> Value:
    axes = range(2, len(shape(node[0])))
    if node.op_type == "GlobalMaxPool":
        return b.reduce("max", node[0], axes)
    return mean(b, node[0], axes)
