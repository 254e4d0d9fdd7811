"""The ops that work along a ragged axis."""

from functools import cache
from itertools import takewhile
from math import prod
from typing import cast

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import nn
from accc.dialects.nn.builder import NnBuilder, Value, check_folded_size, format, shape
from accc.dialects.nn.expression import Scalar, call, select
from accc.frontend.indexing import positions, row_offsets, scattered
from accc.frontend.onnx.ops.lengths import Ragged
from accc.frontend.onnx.ops.node import Importer, Node, Results, axis_of
from accc.frontend.onnx.ragged.across import across, plainly
from accc.runtime.formats import Array, identity

_REDUCTIONS = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}


def selected(b: NnBuilder, node: Node) -> Results | None:
    """`x[mask]` and `y[mask] = ...`, which need no indices."""
    at = node.operands[1] if node.op_type in ("GatherND", "ScatterND") else None
    if not isinstance(at, Ragged) or at.count.mask is None or isinstance(node.entry(0), Ragged):
        return None
    sizes, depth = node.shape(0), shape(at.value)[-1]
    rows = (prod(sizes[:depth]), *sizes[depth:])
    whole = at.axis == 0 and sizes[:depth] == at.coordinates
    if node.op_type == "GatherND":
        plain = whole and not node.attribute("batch_dims", 0)
        return [at.holding(b.reshape(node[0], rows))] if plain else None
    new, mode = node.entry(2), node.choice("reduction", "none", "add", "mul", "max", "min")
    if not isinstance(new, Ragged) or (new.axis, new.size) != (at.axis, at.size):
        return None
    x = b.reshape(node[0], rows)
    if whole:
        value = new.value if mode == "none" else b.apply(mode, x, new.value)
        return [b.reshape(b.apply("select", new.valid(b), value, x), sizes)]
    # The padding goes to a row of its own.
    valid = b.reshape(flags := at.valid(b), shape(flags)[:-1])
    targets = b.apply("select", valid, row_offsets(b, sizes[:depth], at.value, 0), rows[0])
    table = b.concat([x, b.along(x, 0, range(1))], 0)
    table = scattered(b, table, rows[0] + 1, targets, new.value, mode)
    return [b.reshape(b.along(table, 0, range(rows[0])), sizes)]


def imported(importer: Importer, b: NnBuilder, node: Node) -> Results | None:
    x, kind, rest = node.operands[0], node.op_type, node.operands[1:]
    if kind == "Concat":
        return _concat(b, node)
    if not isinstance(x, Ragged):
        return None
    if kind == "MatMul":
        return _contraction(b, x, node)
    if kind in ("Gather", "GatherND"):
        return _lookup(importer, b, x, node)
    if kind == "ScatterND":
        return _overwritten(b, x, node)
    if any(isinstance(each, Ragged) for each in rest):
        return None

    def on(value: Value) -> Value:
        (result,) = plainly(importer, b, node, [value, *rest])
        assert not isinstance(result, Ragged)
        return result  # type: ignore[return-value]

    if kind in _REDUCTIONS:
        return [on(x.padded_with(b, identity(_REDUCTIONS[kind], format(x.value))))]
    if kind in ("Softmax", "LogSoftmax"):
        return [x.holding(on(x.padded_with(b, -np.inf)), zeros=kind == "Softmax")]
    if kind == "CumSum":
        return [x.holding(on(x.padded_with(b, 0)))]
    if x.count.mask is not None:
        flat = kind == "Reshape" and x.axis == 0 and len(shape(line := on(x.value))) == 1
        return [Ragged(line, 0, x.count, x.lengths * (shape(line)[0] // x.size))] if flat else None
    x = x.laid_out(b, False)
    if kind == "Trilu":
        return [x.holding(on(x.value))]
    return _flattened(b, x, on(x.value)) if kind in ("Reshape", "Flatten") else None


def _overwritten(b: NnBuilder, x: Ragged, node: Node) -> Results | None:
    """`x[:, :length] = y`, which PyTorch exports as a scatter to every position in turn."""
    at, new = node.operands[1:]
    if not (isinstance(at, Ragged) and isinstance(new, Ragged)) or x.count.mask is not None:
        return None
    sizes, indices = shape(x.value), _constant(b, at.value)
    alike = all(
        each.axis == x.axis and np.array_equal(each.lengths, x.lengths) for each in (at, new)
    )
    if indices is None or not alike or at.gapped or indices.shape != (*sizes, len(sizes)):
        return None
    whole = all((indices[..., i] == positions(sizes, i)).all() for i in range(len(sizes)))
    return [new] if whole and node.attribute("reduction", "none") == "none" else None


def _constant(b: NnBuilder, x: Value) -> Array | None:
    """Ragged constants are not folded as they are made, so that their axis can be followed."""

    @cache
    def of(y: SSAValue) -> Array | None:
        if not isinstance(op := y.owner, nn.TensorOp):
            return b.weights.constant(y)
        operands = list(takewhile(lambda each: each is not None, map(of, op.operands)))
        check_folded_size(shape(y), format(y))
        return (
            op.to_host()(*cast(list[Array], operands))
            if len(operands) == len(op.operands)
            else None
        )

    return x if isinstance(x, np.ndarray) else of(x)


def _concat(b: NnBuilder, node: Node) -> Results | None:
    ragged = [(i, x) for i, x in enumerate(node.operands) if isinstance(x, Ragged)]
    (position, x), *others = ragged
    if (
        others
        or not x.follows_count
        or axis_of(node.attribute("axis"), len(shape(x.value))) != x.axis
    ):
        return None
    if before := [node[i] for i in range(position)]:
        joined = b.concat([*before, x.laid_out(b, False).value], x.axis)
        x = Ragged(joined, x.axis, x.count, x.lengths + shape(joined)[x.axis] - x.size)
    after = [node[i] for i in range(position + 1, len(node.operands))]
    return [x.followed_by(b, b.concat(after, x.axis)) if after else x]


def _contraction(b: NnBuilder, left: Ragged, node: Node) -> Results | None:
    right = node.operands[1]
    if not isinstance(right, Ragged) or not np.array_equal(left.lengths, right.lengths):
        return None
    if (left.axis - len(shape(left.value)), right.axis - len(shape(right.value))) != (-1, -2):
        return None
    pair = (x.laid_out(b, left.gapped or right.gapped).padded_with(b, 0) for x in (left, right))
    return [b.matmul(next(pair), next(pair))]


def _lookup(importer: Importer, b: NnBuilder, table: Ragged, node: Node) -> Results | None:
    """Indices into the ragged axis. Negative ones count from its end at run time."""
    entry = node.entry(1)
    indices = entry.value if isinstance(entry, Ragged) else node[1]
    if node.op_type == "Gather":
        mine = np.asarray(axis_of(node.attribute("axis", 0), len(shape(table.value))) == table.axis)
    else:
        mine = np.arange(shape(indices)[-1]) + node.attribute("batch_dims", 0) == table.axis
    if table.count.mask is not None or not mine.any():
        return None
    indices = b.compute(
        lambda i, mine, length: select(mine & (i < 0), i + length.to(i.format), i),
        indices,
        mine,
        table.length(b),
    )
    operands = [table.laid_out(b, False).value, indices]
    if not isinstance(entry, Ragged):
        return plainly(importer, b, node, operands)
    node.operands = [operands[0], entry.holding(indices)]
    return across(importer, b, node)


def _flattened(b: NnBuilder, x: Ragged, result: Value) -> Results | None:
    """Rows that become one vector close up, and move apart when they become rows again."""
    total, rows = prod(shape(result)), int(x.lengths[1] - x.lengths[0])
    if x.size == total == rows * shape(result)[-1] and not (x.lengths % rows).any():
        row, at = (positions((rows, total // rows), axis) for axis in (0, 1))
        starts = b.compute(lambda row, n: row * (n.to(row.format) / rows), row, x.length(b))
        apart = b.gather(b.reshape(x.value, [total]), b.apply("add", starts, at), 0)
        last = len(shape(result)) - 1
        return [Ragged(b.reshape(apart, shape(result)), last, x.count, x.lengths // rows)]
    if prod(shape(x.value)[x.axis + 1 :]) > 1 or total not in shape(result):
        return None
    axis = shape(result).index(total)

    def source(at: Scalar, length: Scalar) -> Scalar:
        each = call("max", length.to(at.format), 1)
        return call("min", at / each * (x.size - each) + at, total - 1)

    sources = b.compute(source, positions([total], 0), x.length(b))
    return [Ragged(b.gather(result, sources, axis), axis, x.count, x.lengths * (total // x.size))]
