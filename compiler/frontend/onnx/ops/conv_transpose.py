"""Transposed convolution, as an ordinary one whose channels are the phases of the stride.

The output at `q * stride + phase` takes only the taps `j * stride + phase`, from the input at
`q - j`. So no zero is put between the inputs, and none is multiplied.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.frontend.onnx.ops import integers
from accc.frontend.onnx.ops.entries import tensor_of
from accc.frontend.onnx.ops.movement import repeated
from accc.frontend.onnx.ops.node import Node, imports, on_axis
from accc.frontend.onnx.ops.windows import declared_geometry, halved
from accc.runtime.errors import Error
from accc.runtime.integers import ceil_div


def _kept_ranges(
    node: Node, full: Sequence[int], same: Sequence[int], pads: Sequence[int], mode: str
) -> list[range]:
    """The part of the `full` result that the pads leave, on each axis."""
    rank = len(full)
    extra = node.attribute("output_padding", None) or [0] * rank
    wanted = (node.attribute("output_shape", None) or [])[-rank:]
    if len(extra) != rank or min(extra) < 0 or len(wanted) not in (0, rank):
        raise Error(f"its output_padding and output_shape do not suit {rank} spatial axes")
    sizes = [size + more for size, more in zip(full, extra, strict=True)]
    if wanted or mode.startswith("SAME"):
        pads = halved([max(a - b, 0) for a, b in zip(sizes, wanted or same, strict=True)], mode)
    counts = wanted or [size - sum(pads[i::rank]) for i, size in enumerate(sizes)]
    if min(counts) < 1:
        raise Error("its pads leave no output")
    return [range(start, start + count) for start, count in zip(pads, counts, strict=False)]


def _spread(b: NnBuilder, w: Value, axis: int, dilation: int) -> Value:
    """The filter with zeros between its taps."""
    sizes, rank = list(shape(w)), len(shape(w))
    apart = b.reshape(w, [*sizes[: axis + 1], 1, *sizes[axis + 1 :]])
    padded = b.pad(apart, [(dilation - 1) * (i == rank + axis + 2) for i in range(2 * rank + 2)], 0)
    sizes[axis] *= dilation
    return b.along(b.reshape(padded, sizes), axis, range(sizes[axis] - dilation + 1))


def _by_phase(
    b: NnBuilder, w: Value, groups: int, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """[c, k / groups, *window] as the filter [k * phases, c / groups, *taps]."""
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        w = _spread(b, w, axis, dilation) if stride > 1 and dilation > 1 else w
    (c, k, *window), rank = shape(w), len(strides)
    taps = [ceil_div(size, stride) for size, stride in zip(window, strides, strict=True)]
    missing = [-size % stride for size, stride in zip(window, strides, strict=True)]
    w = b.pad(w, [0] * (rank + 4) + missing, 0)
    sizes = [groups, c // groups, k, *(n for pair in zip(taps, strides, strict=True) for n in pair)]
    tap_axes, phase_axes = range(3, len(sizes), 2), range(4, len(sizes), 2)
    flips = [range(n)[:: -1 if axis in tap_axes else 1] for axis, n in enumerate(sizes)]
    w = b.transpose(b.slice(b.reshape(w, sizes), flips), [0, 2, *phase_axes, 1, *tap_axes])
    return b.reshape(w, (groups * k * prod(strides), c // groups, *taps))


@imports("ConvTranspose")
def _conv_transpose(b: NnBuilder, node: Node) -> Value:
    (n, c, *sizes), groups = node.shape(0), node.attribute("group", 1)
    window, rank = node.choice("kernel_shape", list(node.shape(1)[2:])), len(sizes)
    (strides, dilations, pads), mode = declared_geometry(node, rank, window)
    if groups < 1 or c % groups or node.shape(1)[0] != c:
        raise Error(f"a filter {list(node.shape(1))} in {groups} groups does not suit {c} channels")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    full = [(size - 1) * s + span for size, s, span in zip(sizes, strides, spans, strict=True)]
    same = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    kept = _kept_ranges(node, full, same, pads, mode)

    # Only the positions q that reach the kept part are computed.
    reach = [(span - 1) // stride for span, stride in zip(spans, strides, strict=True)]
    firsts = [min(r.start // s, most) for r, s, most in zip(kept, strides, reach, strict=True)]
    before = [most - first for most, first in zip(reach, firsts, strict=True)]
    after = [max(r[-1] // s - size + 1, 0) for r, s, size in zip(kept, strides, sizes, strict=True)]
    steps = [d if stride == 1 else 1 for d, stride in zip(dilations, strides, strict=True)]
    geometry = [1] * rank, steps, before + after

    def each_phase(vector: Value) -> Value:
        flat = b.reshape(vector, [prod(shape(vector))])
        return on_axis(b, repeated(b, flat, [prod(strides)], whole=False), 1, rank + 2)

    bias = node.entry(2) if node.has(2) else None
    pair = integers.quantised_pair(node, [range(rank + 2), [0, *range(2, rank + 2)]])
    if pair and integers.Integers(pair[1].value, pair[1].zero).is_centred and groups == 1:
        x, w = pair
        filter = _by_phase(b, w.value, 1, strides, dilations)
        y = integers.scaled_product(
            b,
            (x, replace(w, value=filter, zero=np.zeros((), np.int8))),
            each_phase(w.scale) if shape(w.scale) else w.scale,
            lambda x, w, bias: integers.conv(b, x, w, geometry, 1, bias),
            None if bias is None else tensor_of(b, bias),
            each_phase,
        )
    else:
        y = b.conv(node[0], _by_phase(b, node[1], groups, strides, dilations), *geometry, groups)
        y = y if bias is None else b.apply("add", y, each_phase(node[2]))

    k, places = node.shape(1)[1] * groups, shape(y)[2:]
    order = [0, 1, *(axis for i in range(rank) for axis in (2 + rank + i, 2 + i))]
    y = b.transpose(b.reshape(y, (n, k, *strides, *places)), order)
    y = b.reshape(y, (n, k, *(count * s for count, s in zip(places, strides, strict=True))))
    shifts = [first * stride for first, stride in zip(firsts, strides, strict=True)]
    cuts = [range(r.start - by, r.stop - by) for r, by in zip(kept, shifts, strict=True)]
    return b.slice(y, [range(n), range(k), *cuts])
