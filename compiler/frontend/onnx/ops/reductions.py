"""Reductions, running totals, and the search for the largest elements."""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, check_working_size, format, shape
from accc.dialects.nn.expression import Expression, Scalar, call, select
from accc.frontend.onnx.ops import integers
from accc.frontend.onnx.ops.indexing import positions, take_along
from accc.frontend.onnx.ops.node import Node, axis_of, imports
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, identity, working_format
from accc.runtime.integers import ceil_div

_PLAIN = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}
# What is done to each element before the sum, and to the sum.
_SUMS: dict[str, tuple[Expression | None, str | None]] = {
    "ReduceL1": (abs, None),
    "ReduceSumSquare": (lambda x: x * x, None),
    "ReduceL2": (lambda x: x * x, "sqrt"),
    "ReduceLogSum": (None, "log"),
}
# TopK compares all pairs within groups of at least this many elements.
_GROUP = 64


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


def best_position(b: NnBuilder, x: Value, axis: int, function: str, last: bool = False) -> Value:
    """Where the `max` or `min` is along `axis`, as int32. A NaN wins."""
    size = shape(x)[axis]

    def found(x: Scalar, best: Scalar, at: Scalar) -> Scalar:
        hit = x.equals(best) | ~x.equals(x) if x.format in FLOATS else x.equals(best)
        return select(hit, at, 0 if last else size - 1)

    hits = b.compute(found, x, b.reduce(function, x, [axis]), positions(shape(x), axis))
    return b.reduce("max" if last else "min", hits, [axis])


@imports("ArgMax", "ArgMin")
def _arg(b: NnBuilder, node: Node) -> Value:
    axis = axis_of(node.attribute("axis", 0), len(node.shape(0)))
    at = best_position(b, node[0], axis, node.op_type[3:].lower(), node.flag("select_last_index"))
    return _dropping(b, node, b.cast(at, "int64"), [axis])


@imports("CumSum", "CumProd")
def _running(b: NnBuilder, node: Node) -> Value:
    """Each round doubles the number of elements that a total covers."""
    function, own = "add" if node.op_type == "CumSum" else "mul", format(node[0])
    x, rank = b.cast(node[0], working_format(own)), len(node.shape(0))
    axis, backwards = axis_of(int(node.scalar(1)), rank), node.flag("reverse")
    size = shape(x)[axis]

    def shifted(x: Value, by: int) -> Value:
        pads = [by * (i == axis + rank * backwards) for i in range(2 * rank)]
        kept = b.along(x, axis, range(by, size) if backwards else range(size - by))
        return b.pad(kept, pads, identity(function, format(x)))

    if node.flag("exclusive") and size:
        x = shifted(x, 1)
    for round in range(max(size - 1, 0).bit_length()):
        x = b.apply(function, x, shifted(x, 1 << round))
    return b.cast(x, own)


def _best_of_all_pairs(b: NnBuilder, x: Value, k: int, largest: bool) -> Value:
    """Where the k best of each row are. An element's rank is the number of those that beat it."""
    rows, n = shape(x)
    check_working_size((rows, n, n))
    mine, theirs = positions((1, n, n), 1), positions((1, n, n), 2)

    def beaten(a: Scalar, other: Scalar, i: Scalar, j: Scalar) -> Scalar:
        return (a < other if largest else a > other) | (a.equals(other) & (j < i))

    pair = b.reshape(x, (rows, n, 1)), b.reshape(x, (rows, 1, n))
    ranks = b.reduce("add", b.compute(beaten, *pair, mine, theirs, to="uint8"), [2], "int32")
    wanted = positions((1, k, 1), 1)
    placed = b.compute(
        lambda rank, wanted, at: select(rank.equals(wanted), at, 0),
        b.reshape(ranks, (rows, 1, n)),
        wanted,
        theirs,
    )
    return b.reshape(b.reduce("max", placed, [2]), (rows, k))


def _best(b: NnBuilder, x: Value, k: int, largest: bool) -> Value:
    """A tournament: the best of each group go on. Among equals the first wins, at every level."""
    (rows, n), group = shape(x), max(4 * k, _GROUP)
    if n <= group:
        return _best_of_all_pairs(b, x, k, largest)
    groups, worst = ceil_div(n, group), identity("max" if largest else "min", format(x))
    padded = b.pad(x, (0, 0, 0, groups * group - n), worst)
    local = _best_of_all_pairs(b, b.reshape(padded, (rows * groups, group)), k, largest)
    starts = positions((1, groups, 1), 1) * np.int32(group)
    winners = b.reshape(
        b.apply("add", b.reshape(local, (rows, groups, k)), starts), (rows, groups * k)
    )
    return take_along(b, winners, _best(b, take_along(b, padded, winners, 1), k, largest), 1)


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
    at = b.reshape(_best(b, keys, k, largest), (*outer, k))
    at = b.transpose(at, np.argsort([*others, axis]).tolist())
    return take_along(b, x, at, axis), b.cast(at, "int64")
