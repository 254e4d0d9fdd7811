"""Reductions, running totals, and the search for the largest elements."""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Expression, call, select
from accc.frontend.indexing import take_along
from accc.frontend.onnx.ops import integers
from accc.frontend.onnx.ops.node import Node, axis_of, imports
from accc.frontend.ordering import best, best_position, running
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, working_format

_PLAIN = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}
# What is done to each element before the sum, and to the sum.
_SUMS: dict[str, tuple[Expression | None, str | None]] = {
    "ReduceL1": (abs, None),
    "ReduceSumSquare": (lambda x: x * x, None),
    "ReduceL2": (lambda x: x * x, "sqrt"),
    "ReduceLogSum": (None, "log"),
}


def mean(b: NnBuilder, node: Node, axes: Sequence[int]) -> Value:
    """Of the node's first input."""
    count = prod(node.shape(0)[axis] for axis in axes)
    exact = integers.average(b, node.entry(0), lambda x, to: b.reduce("add", x, axes, to), count)
    if exact is not None:
        return exact
    own = format(node[0])
    return b.cast(b.apply("div", b.reduce("add", node[0], axes, working_format(own)), count), own)


def _real(own: str) -> str:
    return working_format(own) if own in FLOATS else "float64"


def _log_sum_exp(b: NnBuilder, x: Value, axes: Sequence[int]) -> Value:
    largest = b.cast(b.reduce("max", x, axes), wide := _real(format(x)))
    shift = b.compute(lambda m: select(abs(m) < np.inf, m, 0), largest)
    powers = b.compute(lambda x, shift: call("exp", x.to(wide) - shift), x, shift, to=wide)
    return b.apply("add", b.apply("log", b.reduce("add", powers, axes)), shift)


def _reduced(b: NnBuilder, node: Node, axes: Sequence[int]) -> Value:
    if node.op_type == "ReduceMean":
        return mean(b, node, axes)
    x, own = node[0], format(node[0])
    if node.op_type in _PLAIN:
        return b.reduce(_PLAIN[node.op_type], x, axes)
    if node.op_type == "ReduceLogSumExp":
        return b.cast(_log_sum_exp(b, x, axes), own)
    before, after = _SUMS[node.op_type]
    wide = working_format(own)
    total = b.reduce("add", b.compute(before, x, to=wide) if before else x, axes, wide)
    return b.cast(b.apply(after, b.cast(total, _real(own))) if after else total, own)


def _dropping(b: NnBuilder, node: Node, y: Value, axes: Sequence[int]) -> Value:
    if node.flag("keepdims", True):
        return y
    return b.reshape(y, [size for axis, size in enumerate(shape(y)) if axis not in axes])


@imports("ReduceMean", "ReduceLogSumExp", *_PLAIN, *_SUMS)
def _reduce(b: NnBuilder, node: Node) -> Value:
    rank, nothing = len(node.shape(0)), node.flag("noop_with_empty_axes")
    given = node.integers("axes", 1) or ([] if nothing else range(rank))
    axes = sorted({axis_of(axis, rank) for axis in given})
    return _dropping(b, node, _reduced(b, node, axes), axes)


@imports("ArgMax", "ArgMin")
def _arg(b: NnBuilder, node: Node) -> Value:
    axis = axis_of(node.attribute("axis", 0), len(node.shape(0)))
    at = best_position(b, node[0], axis, node.op_type[3:].lower(), node.flag("select_last_index"))
    return _dropping(b, node, b.cast(at, "int64"), [axis])


@imports("CumSum", "CumProd")
def _running(b: NnBuilder, node: Node) -> Value:
    axis = axis_of(int(node.scalar(1)), len(node.shape(0)))
    function = "add" if node.op_type == "CumSum" else "mul"
    return running(b, function, node[0], axis, node.flag("exclusive"), node.flag("reverse"))


@imports("TopK")
def _top(b: NnBuilder, node: Node) -> Sequence[Value]:
    x, sizes = node[0], node.shape(0)
    axis = axis_of(node.attribute("axis", -1), len(sizes))
    k, largest = (
        int(node.scalar(1)) if node.has(1) else node.attribute("k"),
        node.flag("largest", True),
    )
    node.flag("sorted", True)  # sorted is one of the orders that an unsorted result may have
    if not 0 <= k <= sizes[axis]:
        raise Error(f"cannot take {k} of {sizes[axis]} elements")
    others = [i for i in range(len(sizes)) if i != axis]
    outer = [sizes[i] for i in others]
    keys = b.reshape(b.transpose(x, [*others, axis]), (prod(outer), sizes[axis]))
    if format(x) in FLOATS:
        keys = b.compute(lambda x: select(x.equals(x), x, np.inf), keys)
    at = b.reshape(best(b, keys, k, largest), (*outer, k))
    at = b.transpose(at, np.argsort([*others, axis]).tolist())
    return take_along(b, x, at, axis), b.cast(at, "int64")
