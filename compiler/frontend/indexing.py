"""Gathers and scatters, as a gather along one axis."""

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
from accc.dialects.nn.deferred import without_repeats
from accc.dialects.nn.expression import Scalar, select
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, INTEGERS, Array, identity, working_format


def positions(sizes: Sequence[int], axis: int) -> Array:
    """0, 1, 2... along `axis`, shaped to broadcast over `sizes`."""
    check_folded_size([sizes[axis]], "int32")
    along = [size if i == axis else 1 for i, size in enumerate(sizes)]
    return np.arange(sizes[axis], dtype=np.int32).reshape(along)


def wrapped(b: NnBuilder, indices: Value, size: int) -> Value:
    """Negative indices count from the end."""
    if format(indices) not in INTEGERS:
        raise Error(f"indices must be integers, not {format(indices)}")
    return b.compute(lambda i: select(i < 0, i + size, i), b.cast(indices, "int64"))


def _offsets(b: NnBuilder, indices: Value, size: int, stride: int) -> Value:
    """`indices * stride`. One beyond its axis lies beyond any tensor, not in a neighbour."""

    def offset(i: Scalar) -> Scalar:
        return select((i >= 0) & (i < size), i * stride, MAX_ELEMENTS)

    return b.compute(offset, wrapped(b, indices, size))


def element_offsets(b: NnBuilder, sizes: Sequence[int], indices: Value, axis: int) -> Value:
    """The row-major position of each element that `indices` name along `axis`."""
    own, strides = shape(indices), row_major_strides(sizes)
    if len(own) != len(sizes) or any(own[i] > n for i, n in enumerate(sizes) if i != axis):
        raise Error(f"indices of shape {list(own)} do not suit a tensor {list(sizes)}")
    total = _offsets(b, indices, sizes[axis], strides[axis])
    for i, size in enumerate(own):
        if i != axis and size > 1:
            total = b.apply("add", total, positions(own, i).astype(np.int64) * strides[i])
    return total


def row_offsets(b: NnBuilder, sizes: Sequence[int], indices: Value, batch: int) -> Value:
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
    """Constant indices are held once for the first axes along which they repeat."""
    sizes, batch = shape(x), 0
    while isinstance(indices, np.ndarray) and batch < axis and indices.size:
        if indices.shape[:1] != (sizes[batch],) or len(without_repeats(indices)) > 1:
            break
        indices, batch = np.asarray(indices[0]), batch + 1
    offsets = element_offsets(b, sizes[batch:], indices, axis - batch)
    return b.gather(b.reshape(x, [*sizes[:batch], prod(sizes[batch:])]), offsets, batch)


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


def scattered(
    b: NnBuilder, table: Value, rows: int, targets: Value, updates: Value, mode: str
) -> Value:
    """`table`, as `rows` rows, with `updates` put at `targets`, or reduced there by `mode`."""
    count, size = prod(shape(targets)), prod(shape(table)) // max(rows, 1)
    x, updates = b.reshape(table, (rows, size)), b.reshape(updates, (count, size))
    targets, own = b.reshape(targets, [count]), format(x)
    if isinstance(targets, np.ndarray) and (targets >= rows).any():
        raise Error("an index is outside the tensor")
    if not count:
        return table
    if (
        isinstance(targets, np.ndarray)
        and mode == "none"
        and np.array_equal(targets, np.arange(rows))
    ):
        return b.reshape(updates, shape(table))
    if not isinstance(targets, np.ndarray):  # a gather refuses an index that is out of range
        check_working_size((rows, count))
        targets = b.gather(np.arange(rows), targets, 0)
    if mode == "none":
        y = b.gather(b.concat([x, updates], 0), _last_writers(b, targets, rows), 0)
        return b.reshape(y, shape(table))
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
    return b.reshape(b.cast(y, own), shape(table))
