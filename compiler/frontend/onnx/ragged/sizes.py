"""Shape arithmetic on a length that varies, and the ops that take its results as sizes.

The arithmetic is done for every length at once, so whatever does not vary is still a constant.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.frontend.indexing import positions
from accc.frontend.onnx.ops.entries import Entry
from accc.frontend.onnx.ops.lengths import Count, Ragged, Varying
from accc.frontend.onnx.ops.node import Importer, Node, Results, axis_of
from accc.frontend.onnx.ops.selections import as_sizes
from accc.frontend.onnx.ragged.across import plainly
from accc.runtime.errors import Error
from accc.runtime.formats import Array

_POINTWISE = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Ceil", "Floor", "Sqrt"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"),
    *("Where", "Cast", "CastLike"),
)
_MOVES = ("Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Expand", "Transpose")
# A larger tensor is no shape, and is computed at run time.
_MOST_ELEMENTS = 16


def imported(importer: Importer, b: NnBuilder, node: Node) -> Entry | Results | None:
    """None leaves the node to the other rules, with the sizes that it reads at their greatest."""
    kind, first = node.op_type, node.entry(0)
    count = next(x.count for x in node.operands if isinstance(x, Ragged | Varying))
    if kind in ("Shape", "Size"):
        table = _shapes(first, count)
        start, end = node.attribute("start", 0), node.attribute("end", None)
        return Varying.of(count, table[:, start:end] if kind == "Shape" else table.prod(1))
    if all(isinstance(x, Varying | np.ndarray | None) for x in node.operands):
        data = node.operands if kind == "Concat" else node.operands[:1]
        if kind in _POINTWISE and (result := _pointwise(importer, b, node, count)) is not None:
            return result
        small = sum(_table(x, count)[0].size for x in data) <= _MOST_ELEMENTS
        if kind in _MOVES and small and not _any_varies(node.operands[len(data) :]):
            return _moved(importer, b, node, count, len(data))
        if kind == "Range":
            return _range(b, node, count)
    if kind in ("Reshape", "Expand") and isinstance(sizes := node.operands[-1], SSAValue):
        node.operands[-1] = as_sizes(b, sizes, count)
    if isinstance(first, Varying) and kind != "ConstantOfShape":
        node.operands[0] = first.at_run_time(b)
    if kind == "Slice":
        return _slice(b, node, count)
    if kind in ("Reshape", "Expand", "ConstantOfShape"):
        return _sized(importer, b, node)
    return None


def _any_varies(operands: Sequence[Entry | None]) -> bool:
    return any(isinstance(x, Varying) for x in operands)


def _table(x: Entry | None, count: Count) -> Array:
    if isinstance(x, Varying):
        return x.table
    if not isinstance(x, np.ndarray):
        raise Error("its sizes depend both on a length that varies and on the data")
    return np.broadcast_to(x, (count.most + 1, *x.shape))


def _shapes(x: Entry, count: Count) -> Array:
    sizes = shape(x.value) if isinstance(x, Ragged) else _table(x, count).shape[1:]
    table = np.tile(np.array(sizes, np.int64), (count.most + 1, 1))
    if isinstance(x, Ragged):
        table[:, x.axis] = x.lengths
    return table


def _pointwise(importer: Importer, b: NnBuilder, node: Node, count: Count) -> Entry | None:
    tables = [_table(x, count) for x in node.operands]
    sizes = np.broadcast_shapes(*(x.shape[1:] for x in tables))
    if prod(sizes) > _MOST_ELEMENTS:
        return None
    aligned = [np.expand_dims(x, tuple(range(1, len(sizes) + 2 - x.ndim))) for x in tables]
    return Varying.of(count, np.asarray(plainly(importer, b, node, aligned)[0]))


def _moved(importer: Importer, b: NnBuilder, node: Node, count: Count, parts: int) -> Entry:
    """The op moves the numbers of the elements, which then pick the tables' columns."""
    tables = [_table(x, count) for x in node.operands[:parts]]
    starts = np.cumsum([0, *(x[0].size for x in tables)])
    numbers = [
        np.arange(start, start + x[0].size).reshape(x.shape[1:])
        for start, x in zip(starts, tables, strict=False)
    ]
    (moved,) = plainly(importer, b, node, [*numbers, *node.operands[parts:]])
    columns = np.concatenate([x.reshape(len(x), -1) for x in tables], 1)
    return Varying.of(count, columns[:, np.asarray(moved)])


def _ragged(value: Value, axis: int, count: Count, lengths: Array) -> Ragged:
    if lengths.max() != lengths[-1] or shape(value)[axis] != lengths[-1]:
        raise Error("it makes a length that does not grow with the one that it depends on")
    if count.mask is not None and (lengths != count.values * (lengths[-1] // count.most)).any():
        raise Error("it makes a data-dependent shape")
    return Ragged(value, axis, count, lengths)


def _range(b: NnBuilder, node: Node, count: Count) -> Entry:
    start, limit = (_table(x, count).reshape(-1) for x in node.operands[:2])
    if not (step := node.scalar(2)) or count.mask is not None:
        raise Error("its step is 0, or it makes a data-dependent shape")
    lengths = np.maximum(np.ceil((limit - start) / step), 0).astype(np.int64)
    steps = (positions([int(lengths[-1])], 0) * step).astype(start.dtype)
    first = Varying.of(count, start)
    line = b.apply("add", steps, first.at_run_time(b) if isinstance(first, Varying) else first)
    return line if (lengths == lengths[0]).all() else _ragged(line, 0, count, lengths)


def _sized(importer: Importer, b: NnBuilder, node: Node) -> Entry | None:
    sizes, x = node.operands[-1], node.operands[0]
    if not isinstance(sizes, Varying):
        return None
    table = sizes.table.reshape(len(sizes.table), -1)
    axis, *others = (int(i) - table.shape[1] for i in np.flatnonzero((table != table[0]).any(0)))
    node.operands[-1] = np.asarray(table[-1])
    if others or (node.op_type == "Reshape" and not isinstance(x, Ragged)):
        raise Error("only one axis of a tensor can have a length that varies")
    if isinstance(x, Ragged):
        if node.op_type == "Expand" and x.axis - len(shape(x.value)) != axis:
            raise Error("only one axis of a tensor can have a length that varies")
        return None
    value: Value = importer(b, node)  # type: ignore[assignment]
    return _ragged(value, len(shape(value)) + axis, sizes.count, table[:, axis])


def _slice(b: NnBuilder, node: Node, count: Count) -> Entry | None:
    """Axis by axis. A part of one size from a start that varies is a gather."""
    x = node.entry(0) if isinstance(node.entry(0), Ragged) else node[0]
    if not node.has(1):
        return None
    starts, ends = (_table(each, count) for each in node.operands[1:3])
    axes = node.integers("axes", 3) or range(starts.shape[1])
    steps = node.integers("steps", 4) or [1] * len(axes)
    for start, end, given, step in zip(starts.T, ends.T, axes, steps, strict=True):
        axis = axis_of(given, len(shape(x.value if isinstance(x, Ragged) else x)))  # type: ignore[arg-type]
        x = _cut(b, x, axis, count, start, end, step)  # type: ignore[arg-type]
    return x


def _cut(
    b: NnBuilder, x: Ragged | Value, axis: int, count: Count, start: Array, end: Array, step: int
) -> Ragged | Value:
    ragged = x if isinstance(x, Ragged) else None
    value, own = x.value if isinstance(x, Ragged) else x, ragged and ragged.axis == axis
    size = ragged.lengths if ragged and own else shape(value)[axis]
    if not own and not np.ptp(start) and not np.ptp(end):
        kept = range(shape(value)[axis])[int(start[0]) : int(end[0]) : step]
        part = b.along(value, axis, kept)
        return ragged.holding(part) if ragged else part
    first, last = (np.clip(np.where(at < 0, at + size, at), 0, size) for at in (start, end))
    lengths = np.maximum(last - first, 0)
    if step == 1 and (lengths == size).all():
        return x
    if step != 1 or count.mask is not None:
        raise Error("it makes a data-dependent shape, or takes steps along a length that varies")
    if ragged and own:
        value, ragged = ragged.laid_out(b, False).value, None
    at, offset = np.arange(lengths[-1]), Varying.of(count, first)
    if isinstance(offset, Varying):
        part = b.gather(value, b.apply("add", at, offset.at_run_time(b)), axis)
    else:
        part = b.gather(value, at + offset, axis)
    if not np.ptp(lengths):
        return ragged.holding(part) if ragged else part
    if ragged:
        raise Error("only one axis of a tensor can have a length that varies")
    return _ragged(part, axis, count, lengths)
