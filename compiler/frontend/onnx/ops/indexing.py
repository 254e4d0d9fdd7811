"""Gathers and scatters. All of them become a gather along one axis."""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects.index import row_major_strides
from accc.dialects.nn.builder import (
    MAX_ELEMENTS,
    NnBuilder,
    Value,
    check_folded_size,
    check_working_size,
    format,
    shape,
)
from accc.dialects.nn.expression import Scalar, select
from accc.frontend.onnx.ops.node import Node, axis_of, imports, known, moves
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, INTEGERS, Array, identity, working_format


def positions(sizes: Sequence[int], axis: int) -> Array:
    """0, 1, 2... along `axis`, shaped to broadcast over `sizes`."""
    check_folded_size([sizes[axis]], "int32")
    along = [size if i == axis else 1 for i, size in enumerate(sizes)]
    return np.arange(sizes[axis], dtype=np.int32).reshape(along)


def _wrapped(b: NnBuilder, indices: Value, size: int) -> Value:
    """Negative indices count from the end."""
    if format(indices) not in INTEGERS:
        raise Error(f"indices must be integers, not {format(indices)}")
    return b.compute(lambda i: select(i < 0, i + size, i), b.cast(indices, "int64"))


def _offsets(b: NnBuilder, indices: Value, size: int, stride: int) -> Value:
    """`indices * stride`. One beyond its axis lies beyond any tensor, not in a neighbour."""

    def offset(i: Scalar) -> Scalar:
        return select((i >= 0) & (i < size), i * stride, MAX_ELEMENTS)

    return b.compute(offset, _wrapped(b, indices, size))


def _element_offsets(b: NnBuilder, sizes: Sequence[int], indices: Value, axis: int) -> Value:
    """The row-major position of each element that `indices` name along `axis`."""
    own, strides = shape(indices), row_major_strides(sizes)
    if len(own) != len(sizes) or any(own[i] > n for i, n in enumerate(sizes) if i != axis):
        raise Error(f"indices of shape {list(own)} do not suit a tensor {list(sizes)}")
    total = _offsets(b, indices, sizes[axis], strides[axis])
    for i, size in enumerate(own):
        if i != axis and size > 1:
            total = b.apply("add", total, positions(own, i).astype(np.int64) * strides[i])
    return total


def _row_offsets(b: NnBuilder, sizes: Sequence[int], indices: Value, batch: int) -> Value:
    """The row that each tuple in the last axis of `indices` names, among those of `sizes`."""
    *outer, depth = shape(indices)
    if (
        not 0 <= batch <= len(outer)
        or len(sizes) != batch + depth
        or outer[:batch] != list(sizes[:batch])
    ):
        raise Error(f"indices of shape {list(shape(indices))} do not suit the tensor")
    strides = row_major_strides(sizes)
    starts = np.arange(prod(sizes[:batch])) * prod(sizes[batch:])
    total: Value = starts.reshape([*outer[:batch], *[1] * (len(outer) - batch)])
    for i in range(depth):
        part = b.reshape(b.along(indices, len(outer), range(i, i + 1)), outer)
        offset = _offsets(b, part, sizes[batch + i], strides[batch + i])
        total = b.apply("add", total, offset)
    return b.expand(total, outer)


def take_along(b: NnBuilder, x: Value, indices: Value, axis: int) -> Value:
    offsets = _element_offsets(b, shape(x), indices, axis)
    return b.gather(b.reshape(x, [prod(shape(x))]), offsets, 0)


@imports("Gather")
@moves
def _gather(b: NnBuilder, node: Node) -> Value:
    axis = axis_of(node.attribute("axis", 0), len(node.shape(0)))
    return b.gather(node[0], _wrapped(b, node[1], node.shape(0)[axis]), axis)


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
    return b.gather(table, _row_offsets(b, sizes[:used], node[1], batch), 0)


def _last_writers(b: NnBuilder, targets: Value, rows: int) -> Value:
    """For each row, its own number, or `rows` plus that of the last update that names it."""
    (count,) = shape(targets)
    check_folded_size([rows], "int64")
    if isinstance(targets, np.ndarray):
        sources = np.arange(rows)
        np.maximum.at(sources, targets, rows + np.arange(count))
        return sources
    check_working_size((rows, count))
    hits = b.compute(
        lambda row, target, at: select(row.to("int64").equals(target), at + rows, row),
        positions((rows, 1), 0),
        targets,
        positions((1, count), 1),
    )
    return b.reshape(b.reduce("max", hits, [1]), [rows])


def _combined(b: NnBuilder, function: str, updates: Value, targets: Value, rows: int) -> Value:
    """For each row, the reduction of the updates that name it."""
    (count, size), neutral = shape(updates), identity(function, format(updates))
    if isinstance(
        targets, np.ndarray
    ):  # a table of each row's updates, filled up with a neutral one
        order = np.argsort(targets, kind="stable")
        turns = np.arange(count) - np.searchsorted(targets[order], targets[order])
        check_folded_size([rows, int(turns.max()) + 1], "int64")
        table = np.full((rows, turns.max() + 1), count)
        table[targets[order], turns] = order
        spread = b.gather(b.pad(updates, (0, 0, 1, 0), neutral), table, 0)
    else:
        check_working_size((rows, count, size))
        spread = b.compute(
            lambda update, row, target: select(row.to("int64").equals(target), update, neutral),
            updates,
            positions((rows, 1, 1), 0),
            b.reshape(targets, (count, 1)),
        )
    return b.reshape(b.reduce(function, spread, [1]), (rows, size))


def _scatter(b: NnBuilder, node: Node, targets: Value, rows: int) -> Value:
    """The first input, as `rows` rows, with the rows of the third put at `targets`."""
    mode = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    count, size = prod(shape(targets)), prod(node.shape(0)) // max(rows, 1)
    x, updates = b.reshape(node[0], (rows, size)), b.reshape(node[2], (count, size))
    targets, own = b.reshape(targets, [count]), format(x)
    if isinstance(targets, np.ndarray) and (targets >= rows).any():
        raise Error("an index is outside the tensor")
    if not count:
        return node[0]
    if not isinstance(targets, np.ndarray):  # a gather refuses an index that is out of range
        check_working_size((rows, count))
        targets = b.gather(np.arange(rows), targets, 0)
    if mode == "none":
        y = b.gather(b.concat([x, updates], 0), _last_writers(b, targets, rows), 0)
        return b.reshape(y, node.shape(0))
    function = {"mean": "add"}.get(mode, mode)
    if own == "bool":
        function = {"add": "max", "mul": "min"}.get(function, function)
    wide = "int64" if mode == "mean" and own not in FLOATS else working_format(own)
    y = b.apply(
        function, b.cast(x, wide), _combined(b, function, b.cast(updates, wide), targets, rows)
    )
    if mode == "mean":

        def divided(total: Scalar, others: Scalar) -> Scalar:
            n = others.to(wide) + 1
            return total / n if own in FLOATS else select(total < 0, total - n + 1, total) / n

        y = b.compute(divided, y, _combined(b, "add", np.ones((count, 1), np.int32), targets, rows))
    return b.reshape(b.cast(y, own), node.shape(0))


@imports("ScatterElements", "Scatter")
def _scatter_elements(b: NnBuilder, node: Node) -> Value:
    sizes = node.shape(0)
    axis = axis_of(node.attribute("axis", 0), len(sizes))
    return _scatter(b, node, _element_offsets(b, sizes, node[1], axis), prod(sizes))


@imports("ScatterND")
def _scatter_nd(b: NnBuilder, node: Node) -> Value:
    indexed = node.shape(0)[: node.shape(1)[-1]]
    return _scatter(b, node, _row_offsets(b, indexed, node[1], 0), prod(indexed))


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
    indices = b.reshape(_wrapped(b, b.cast(node[0], "int64"), depth), sizes)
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
def _non_zero(b: NnBuilder, node: Node) -> Value:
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
