"""Constants, shapes and data movement."""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format, shape
from accc.frontend.onnx_ops.node import Node, axis_of, imports
from accc.runtime.errors import Error


def _sizes(node: Node, position: int) -> list[int]:
    sizes = [int(size) for size in node.constant(position).ravel()]
    if min(sizes, default=0) < 0:
        raise Error(f"the shape {sizes} has a negative size")
    return sizes


@imports("Constant")
def _constant(b: NnBuilder, node: Node) -> Value:
    for name, dtype in (("", None), ("_float", np.float32), ("_int", np.int64)):
        for key in (f"value{name}", f"value{name}s"):
            if (value := node.attribute(key, None)) is not None:
                return np.asarray(value, dtype)
    raise Error("only dense numeric constants are supported")


@imports("ConstantOfShape")
def _constant_of_shape(b: NnBuilder, node: Node) -> Value:
    value, sizes = b.reshape(node.attribute("value", np.zeros(1, np.float32)), ()), _sizes(node, 0)
    check_folded_size(sizes, format(value))
    return np.broadcast_to(np.asarray(value), sizes)


@imports("Shape")
def _shape(b: NnBuilder, node: Node) -> Value:
    sizes = shape(node[0])[node.attribute("start", 0) : node.attribute("end", None)]
    return np.array(sizes, np.int64)


@imports("Identity")
def _identity(b: NnBuilder, node: Node) -> Value:
    return node[0]


@imports("Dropout")
def _dropout(b: NnBuilder, node: Node) -> Sequence[Value]:
    for name in ("ratio", "seed"):  # they concern training alone
        node.attribute(name, None)
    if node.optional(2) is not None and node.constant(2).any():
        raise Error("training mode is not supported; export the model for inference")
    mask = np.broadcast_to(np.True_, shape(node[0]))
    return [node[0], mask] if node.opset >= 10 else [node[0]]


@imports("Reshape")
def _reshape(b: NnBuilder, node: Node) -> Value:
    old, new = shape(node[0]), [int(size) for size in node.constant(1).ravel()]
    if not node.attribute("allowzero", 0):
        new = [old[i] if size == 0 and i < len(old) else size for i, size in enumerate(new)]
    if new.count(-1) == 1 and (rest := -prod(new)) > 0 and prod(old) % rest == 0:
        new[new.index(-1)] = prod(old) // rest
    return b.reshape(node[0], new)


@imports("Flatten")
def _flatten(b: NnBuilder, node: Node) -> Value:
    sizes, axis = shape(node[0]), node.attribute("axis", 1)
    axis = axis if axis == len(sizes) else axis_of(axis, len(sizes))
    return b.reshape(node[0], (prod(sizes[:axis]), prod(sizes[axis:])))


@imports("Squeeze")
def _squeeze(b: NnBuilder, node: Node) -> Value:
    sizes = shape(node[0])
    given = node.integers("axes", 1) or [axis for axis, size in enumerate(sizes) if size == 1]
    axes = {axis_of(axis, len(sizes)) for axis in given}
    return b.reshape(node[0], [size for axis, size in enumerate(sizes) if axis not in axes])


@imports("Unsqueeze")
def _unsqueeze(b: NnBuilder, node: Node) -> Value:
    sizes, given = list(shape(node[0])), node.integers("axes", 1) or []
    for axis in sorted(axis_of(axis, len(sizes) + len(given)) for axis in given):
        sizes.insert(axis, 1)
    return b.reshape(node[0], sizes)


@imports("Transpose")
def _transpose(b: NnBuilder, node: Node) -> Value:
    return b.transpose(node[0], node.attribute("perm", range(len(shape(node[0])))[::-1]))


@imports("Expand")
def _expand(b: NnBuilder, node: Node) -> Value:
    return b.expand(node[0], _sizes(node, 1))


@imports("Concat")
def _concat(b: NnBuilder, node: Node) -> Value:
    return b.concat(node.all(), axis_of(node.attribute("axis"), len(shape(node[0]))))


@imports("Slice")
def _slice(b: NnBuilder, node: Node) -> Value:
    sizes = shape(node[0])
    starts, ends = node.integers("starts", 1) or [], node.integers("ends", 2) or []
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Error("starts, ends, axes and steps must be equally long, with no step of 0")
    ranges = [range(size) for size in sizes]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = sizes[axis := axis_of(axis, len(sizes))]
        # Unlike Python, ONNX starts a backward slice at 0 if it is asked to start before that.
        ranges[axis] = range(size)[max(start, -size) : end : step]
    return b.slice(node[0], ranges)


@imports("Gather")
def _gather(b: NnBuilder, node: Node) -> Value:
    x, indices = node[0], b.cast(node[1], "int64")
    axis = axis_of(node.attribute("axis", 0), len(shape(x)))
    wrapped = b.apply("add", indices, shape(x)[axis])
    return b.gather(x, b.apply("select", b.apply("lt", indices, 0), wrapped, indices), axis)


@imports("Pad")
def _pad(b: NnBuilder, node: Node) -> Value:
    x, rank = node[0], len(shape(node[0]))
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    given, axes = node.integers("pads", 1) or [], node.integers("axes", 3) or range(rank)
    if len(given) != 2 * len(axes):
        raise Error(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(given)}")
    before, after = [0] * rank, [0] * rank
    for axis, first, last in zip(axes, given, given[len(axes) :], strict=False):
        before[axis_of(axis, rank)], after[axis_of(axis, rank)] = first, last
    kept = zip(before, after, shape(x), strict=True)
    x = b.slice(x, [range(max(-first, 0), size + min(last, 0)) for first, last, size in kept])
    pads = [max(pad, 0) for pad in before + after]
    if mode == "constant":
        fill = node.attribute("value", 0) if node.optional(2) is None else node.constant(2).item(0)
        return b.pad(x, pads, fill)
    for axis, size in enumerate(shape(x)):
        check_folded_size([size + pads[axis] + pads[rank + axis]], "int64")
        x = b.gather(x, np.pad(np.arange(size), (pads[axis], pads[rank + axis]), mode), axis)
    return x
