"""The ops that pick or place elements by index."""

from math import prod

import numpy as np

from accc.dialects.nn.builder import (
    NnBuilder,
    Value,
    check_folded_size,
    shape,
)
from accc.dialects.nn.expression import Scalar, select
from accc.frontend.indexing import (
    element_offsets,
    positions,
    row_offsets,
    scattered,
    take_along,
    wrapped,
)
from accc.frontend.onnx.ops.entries import Entry
from accc.frontend.onnx.ops.lengths import Ragged
from accc.frontend.onnx.ops.node import Node, axis_of, imports, known, moves
from accc.runtime.errors import Error


@imports("Gather")
@moves
def _gather(b: NnBuilder, node: Node) -> Value:
    axis = axis_of(node.attribute("axis", 0), len(node.shape(0)))
    return b.gather(node[0], wrapped(b, node[1], node.shape(0)[axis]), axis)


@imports("GatherElements")
@moves
def _gather_elements(b: NnBuilder, node: Node) -> Value:
    return take_along(b, node[0], node[1], axis_of(node.attribute("axis", 0), len(node.shape(0))))


@imports("GatherND")
@moves
def _gather_nd(b: NnBuilder, node: Node) -> Value:
    sizes, batch = node.shape(0), node.attribute("batch_dims", 0)
    used = batch + node.shape(1)[-1]
    table = b.reshape(node[0], (prod(sizes[:used]), *sizes[used:]))
    return b.gather(table, row_offsets(b, sizes[:used], node[1], batch), 0)


def _scatter(b: NnBuilder, node: Node, targets: Value, rows: int) -> Value:
    mode = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    return scattered(b, node[0], rows, targets, node[2], mode)


@imports("ScatterElements", "Scatter")
def _scatter_elements(b: NnBuilder, node: Node) -> Value:
    sizes = node.shape(0)
    axis = axis_of(node.attribute("axis", 0), len(sizes))
    return _scatter(b, node, element_offsets(b, sizes, node[1], axis), prod(sizes))


@imports("ScatterND")
def _scatter_nd(b: NnBuilder, node: Node) -> Value:
    indexed = node.shape(0)[: node.shape(1)[-1]]
    return _scatter(b, node, row_offsets(b, indexed, node[1], 0), prod(indexed))


@imports("TensorScatter")
def _tensor_scatter(b: NnBuilder, node: Node) -> Value:
    cache, update, sizes = node[0], node[1], node.shape(0)
    axis = axis_of(node.attribute("axis", -2), len(sizes))
    size, count = sizes[axis], shape(update)[axis]
    circular = node.choice("mode", "linear", "circular") == "circular"
    starts = np.zeros(sizes[0], np.int64) if not node.has(2) else node[2]

    def source(at: Scalar, start: Scalar) -> Scalar:
        step = at.to("int64") - (start - start / size * size if circular else start)
        step = select(step < 0, step + size, step) if circular else step
        return select((step >= 0) & (step < count), step + size, at.to("int64"))

    each = b.reshape(starts, [sizes[0], *[1] * (len(sizes) - 1)])
    sources = b.expand(b.compute(source, positions(sizes, axis), each), sizes)
    return take_along(b, b.concat([cache, update], axis), sources, axis)


def reversed_prefixes(b: NnBuilder, x: Value, lengths: Value) -> Value:
    """[steps, batch, ...] with the first `lengths` steps of each sample in reverse."""
    steps, batch, *rest = shape(x)

    def source(step: Scalar, sample: Scalar, length: Scalar) -> Scalar:
        return select(step < length, length - 1 - step, step) * batch + sample

    at = (positions((steps, batch), axis) for axis in (0, 1))
    rows = b.compute(source, *at, b.reshape(b.cast(lengths, "int32"), (1, batch)))
    return b.gather(b.reshape(x, (steps * batch, *rest)), rows, 0)


@imports("ReverseSequence")
def _reverse_sequence(b: NnBuilder, node: Node) -> Value:
    time = node.choice("time_axis", 0, 1)
    if node.choice("batch_axis", 1, 0) == time:
        raise Error("time_axis and batch_axis must differ")
    order = [time, 1 - time, *range(2, len(node.shape(0)))]
    return b.transpose(reversed_prefixes(b, b.transpose(node[0], order), node[1]), order)


@imports("OneHot")
def _one_hot(b: NnBuilder, node: Node) -> Value:
    sizes, depth = list(node.shape(0)), int(node.scalar(1))
    axis = axis_of(node.attribute("axis", -1), len(sizes) + 1)
    if depth < 1 or prod(node.shape(2)) != 2:
        raise Error("it needs a positive depth, and two values")
    sizes.insert(axis, 1)
    indices = b.reshape(wrapped(b, b.cast(node[0], "int64"), depth), sizes)
    sizes[axis] = depth
    off, on = (b.along(b.reshape(node[2], [2]), 0, range(i, i + 1)) for i in (0, 1))
    hot = b.compute(lambda i, at: at.to("int64").equals(i), indices, positions(sizes, axis))
    return b.apply("select", hot, on, off)


@imports("Trilu")
def _triangle(b: NnBuilder, node: Node) -> Value:
    x, upper = node[0], node.flag("upper", True)
    k = b.reshape(node[1], ()) if node.has(1) else np.zeros((), np.int64)

    def kept(x: Scalar, row: Scalar, column: Scalar, k: Scalar) -> Scalar:
        above = (column - row).to("int64")
        return select(above >= k if upper else above <= k, x, 0)

    return b.compute(kept, x, *(positions(shape(x)[-2:], axis) for axis in (0, 1)), k)


@imports("NonZero")
def _non_zero(b: NnBuilder, node: Node) -> Entry:
    if node.shape(0) and (count := node.place.count_of(b.folded(node[0]))):
        sizes = node.shape(0)
        check_folded_size([len(sizes), *sizes], "int64")
        every = np.indices(sizes, np.int64).reshape(len(sizes), -1)
        return Ragged(
            every, 1, count, count.values * (prod(sizes) // count.most), coordinates=sizes
        )
    x = np.atleast_1d(known(b, node[0], "its result has a data-dependent shape"))
    check_folded_size([x.ndim, x.size], "int64")
    return np.array(np.nonzero(x), np.int64)


@imports("Compress")
@moves
def _compress(b: NnBuilder, node: Node) -> Value:
    kept = np.flatnonzero(known(b, node[1], "its result has a data-dependent shape"))
    if (axis := node.attribute("axis", None)) is None:
        return b.gather(b.reshape(node[0], [prod(node.shape(0))]), kept, 0)
    return b.gather(node[0], kept, axis_of(axis, len(node.shape(0))))
