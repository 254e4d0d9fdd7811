"""Shapes and data movement."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format, shape
from accc.dialects.nn.expression import select
from accc.frontend.onnx.ops.constants import sizes_in
from accc.frontend.onnx.ops.differences import difference
from accc.frontend.onnx.ops.entries import Dequantised, Entry, type_of, typed
from accc.frontend.onnx.ops.linear import transposed
from accc.frontend.onnx.ops.node import Node, Results, axis_of, imports, moves
from accc.runtime.errors import Error
from accc.runtime.formats import Array, numpy_type
from accc.runtime.integers import ceil_div


@imports("Identity")
def _identity(b: NnBuilder, node: Node) -> Entry:
    return node.entry(0)


@imports("Dropout")
def _dropout(b: NnBuilder, node: Node) -> Results:
    node.ignore("ratio", "seed")  # they concern training alone
    if node.has(2) and node.scalar(2) and (not node.has(1) or node.scalar(1)):
        raise Error("training mode is not supported; export the model for inference")
    kept = "bool" if node.opset >= 10 else type_of(node.entry(0)).format
    return node.entry(0), np.broadcast_to(np.ones((), numpy_type(kept)), node.shape(0))


@imports("Reshape")
@moves
def _reshape(b: NnBuilder, node: Node) -> Value:
    old, new = shape(node[0]), [int(size) for size in node.constant(1).ravel()]
    if not node.flag("allowzero"):
        new = [old[i] if size == 0 and i < len(old) else size for i, size in enumerate(new)]
    if new.count(-1) == 1 and (rest := -prod(new)) > 0 and prod(old) % rest == 0:
        new[new.index(-1)] = prod(old) // rest
    return b.reshape(node[0], new)


@imports("Flatten")
@moves
def _flatten(b: NnBuilder, node: Node) -> Value:
    sizes, axis = shape(node[0]), node.attribute("axis", 1)
    axis = axis if axis == len(sizes) else axis_of(axis, len(sizes))
    return b.reshape(node[0], (prod(sizes[:axis]), prod(sizes[axis:])))


@imports("Squeeze")
@moves
def _squeeze(b: NnBuilder, node: Node) -> Value:
    sizes = shape(node[0])
    given = node.integers("axes", 1) or [axis for axis, size in enumerate(sizes) if size == 1]
    axes = {axis_of(axis, len(sizes)) for axis in given}
    return b.reshape(node[0], [size for axis, size in enumerate(sizes) if axis not in axes])


@imports("Unsqueeze")
@moves
def _unsqueeze(b: NnBuilder, node: Node) -> Value:
    sizes, given = list(shape(node[0])), node.integers("axes", 1) or []
    axes = sorted({axis_of(axis, len(sizes) + len(given)) for axis in given})
    if len(axes) < len(given):
        raise Error(f"the axes {given} repeat one")
    for axis in axes:
        sizes.insert(axis, 1)
    return b.reshape(node[0], sizes)


@imports("Transpose")
def _transpose(b: NnBuilder, node: Node) -> Entry:
    x, order = node.entry(0), list(node.attribute("perm", range(len(node.shape(0)))[::-1]))
    if isinstance(x, Dequantised):
        return transposed(b, replace(x, names=(*x.names, node.place.name)), order)
    return typed(b.transpose(node[0], order), type_of(x))


@imports("Expand")
@moves
def _expand(b: NnBuilder, node: Node) -> Value:
    return b.expand(node[0], sizes_in(node, 1))


def repeated(b: NnBuilder, x: Value, counts: Sequence[int], whole: bool) -> Value:
    """Repeat each axis `whole`, or else each element along it."""
    order = 1 if whole else -1
    pairs = list(zip(counts, shape(x), strict=True))
    apart = [n for count, size in pairs for n in ((1, size)[::order] if count != 1 else [size])]
    full = [n for count, size in pairs for n in ((count, size)[::order] if count != 1 else [size])]
    return b.reshape(b.expand(b.reshape(x, apart), full), [count * size for count, size in pairs])


@imports("Tile")
@moves
def _tile(b: NnBuilder, node: Node) -> Value:
    if len(counts := sizes_in(node, 1)) != len(node.shape(0)):
        raise Error(f"a tensor of rank {len(node.shape(0))} cannot be repeated {counts} times")
    return repeated(b, node[0], counts, whole=True)


@imports("Concat")
def _concat(b: NnBuilder, node: Node) -> Entry:
    axis, first = axis_of(node.attribute("axis"), len(node.shape(0))), node.entry(0)
    alike = [x for x in node.operands if isinstance(x, Dequantised) and x.is_scaled_as(first)]
    if len(alike) == len(node.operands):
        names = (*(name for x in alike for name in x.names), node.place.name)
        return replace(alike[0], value=b.concat([x.value for x in alike], axis), names=names)
    return typed(b.concat(node.all(), axis), type_of(first))


def split(b: NnBuilder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != shape(x)[axis] or min(sizes, default=0) < 0:
        raise Error(f"cannot split {shape(x)[axis]} elements into parts of {list(sizes)}")
    return [b.along(x, axis, range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


@imports("Split")
@moves
def _split(b: NnBuilder, node: Node) -> Sequence[Value]:
    axis = axis_of(node.attribute("axis", 0), len(node.shape(0)))
    size, count = node.shape(0)[axis], node.choice("num_outputs", len(node.needed))
    step = ceil_div(size, count)
    sizes = node.integers("split", 1) or [max(min(step, size - i * step), 0) for i in range(count)]
    if len(sizes) != count:
        raise Error(f"it has {count} outputs for {len(sizes)} parts")
    return split(b, node[0], axis, sizes)


@imports("Slice")
@moves
def _slice(b: NnBuilder, node: Node) -> Value:
    sizes = shape(node[0])
    if node.has(2) and isinstance(node[1], SSAValue) and (part := _slice_at(b, node)) is not None:
        return part
    starts, ends = node.integers("starts", 1) or [], node.integers("ends", 2) or []
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Error("starts, ends, axes and steps must be equally long, with no step of 0")
    ranges = [range(size) for size in sizes]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = sizes[axis := axis_of(axis, len(sizes))]
        # onnxruntime reads the largest integer as "to the end", in either direction.
        stop = None if end in (2**31 - 1, 2**63 - 1) else end
        # Unlike Python, ONNX starts a backward slice at 0 if it is asked to start before that.
        ranges[axis] = range(size)[max(start, -size) : stop : step]
    return b.slice(node[0], ranges)


def _slice_at(b: NnBuilder, node: Node) -> Value | None:
    """A part of one size from a start on data. Where ONNX would cut it short, it is an error."""
    x, count = node[0], node.shape(1)[0]
    axes, steps = node.integers("axes", 3) or range(count), node.integers("steps", 4) or [1] * count
    for i, (given, step) in enumerate(zip(axes, steps, strict=True)):
        size = shape(x)[axis := axis_of(given, len(shape(x)))]
        first, last = (difference(b, node[n], np.zeros(count, np.int64), i) for n in (1, 2))
        if first is not None and last is not None and step > 0:
            x = b.along(x, axis, range(size)[first:last:step])
            continue
        length = difference(b, node[2], node[1], i)
        if length is None or not 0 < length <= size or step < 1:
            return None
        start = b.cast(b.along(node[1], 0, range(i, i + 1)), "int64")
        x = b.gather(x, _places(b, start, np.arange(0, length, step), length, size), axis)
    return x


def _places(b: NnBuilder, start: Value, steps: Array, length: int, size: int) -> Value:
    """A negative start counts from the end, if the part's end is negative too."""
    return b.compute(lambda at, step: select(at < -length, at + size, at) + step, start, steps)


def _bordered(b: NnBuilder, x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """A border that is one slice on each side needs no gather, which accelerators lack."""
    size = shape(x)[axis]
    check_folded_size([size + before + after], "int64")
    sources = np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]
    parts = []
    for part in np.split(sources, [before, before + size]):
        if part.size and (part == part[0]).all():
            sizes = [part.size if i == axis else n for i, n in enumerate(shape(x))]
            parts.append(b.expand(b.gather(x, part[:1], axis), sizes))
        else:
            parts.append(b.gather(x, part, axis))
    return b.concat(parts, axis)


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
    fill = node.optional(2)
    value = node.attribute("value", 0.0)
    kept = zip(before, after, shape(x), strict=True)
    if mode != "constant":
        x = b.slice(x, [range(max(-first, 0), size + min(last, 0)) for first, last, size in kept])
        for axis in range(rank):
            x = _bordered(b, x, axis, max(before[axis], 0), max(after[axis], 0), mode)
        return x
    pads = [max(pad, 0) for pad in before + after]
    if fill is None or isinstance(fill, np.ndarray):
        y = b.pad(x, pads, value if fill is None or not fill.size else fill.item(0))
    else:
        inside = b.pad(np.broadcast_to(np.True_, shape(x)), pads, 0)
        y = b.apply("select", inside, b.pad(x, pads, 0), b.cast(b.reshape(fill, ()), format(x)))
    ends = zip(before, after, shape(y), strict=True)
    return b.slice(y, [range(max(-first, 0), size + min(last, 0)) for first, last, size in ends])


@imports("DepthToSpace", "SpaceToDepth")
@moves
def _blocks(b: NnBuilder, node: Node) -> Value:
    size, depth_last = node.attribute("blocksize"), node.choice("mode", "DCR", "CRD") == "DCR"
    if size < 1 or len(node.shape(0)) != 4:
        raise Error("it needs a positive blocksize, and an input of rank 4")
    n, c, h, w = node.shape(0)
    # The axes [n, c, h, row, w, column] in the order in which they are stored as depth.
    order = [0, 3, 5, 1, 2, 4] if depth_last else [0, 1, 3, 5, 2, 4]
    if node.op_type == "SpaceToDepth":
        x = b.transpose(b.reshape(node[0], (n, c, h // size, size, w // size, size)), order)
        return b.reshape(x, (n, c * size * size, h // size, w // size))
    sizes = n, c // size**2, h, size, w, size
    x = b.transpose(b.reshape(node[0], [sizes[i] for i in order]), np.argsort(order).tolist())
    return b.reshape(x, (n, c // size**2, h * size, w * size))
