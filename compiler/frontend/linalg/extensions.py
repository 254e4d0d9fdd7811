"""IREE's `iree_linalg_ext` ops: arg max, sort, scan, scatter and affine quantisation."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from accc.dialects.nn.builder import Value, check_working_size
from accc.dialects.nn.expression import Scalar, clamp, select
from accc.dialects.nn.expression import call as function
from accc.dialects.syntax import require
from accc.frontend.indexing import positions, row_offsets, scattered, take_along
from accc.frontend.linalg.bodies import OPERAND, Evaluator, Node
from accc.frontend.linalg.literals import affine_map, bare, integers
from accc.frontend.linalg.reader import refs
from accc.frontend.linalg.structured import FOLDS
from accc.frontend.linalg.tensor_ops import Call
from accc.frontend.linalg.views import View, combine, read
from accc.frontend.ordering import best_position, first_by_rank, running


def _operands(call: Call) -> tuple[list[View], list[View]]:
    """The inputs and the outputs."""
    require(not call.op.generic, "print it in its custom syntax")
    ins, outs = (
        [call.values[x] for x in refs(call.op.after(key) or [])] for key in ("ins", "outs")
    )
    return ins, outs


def _body(call: Call, count: int = 2) -> tuple[list[Node], Node]:
    arguments = [Node(OPERAND, number=i) for i in range(count)]
    (result,) = call.body(arguments)
    return arguments, result


def _fold(call: Call) -> str:
    arguments, node = _body(call)
    folds = node.name in FOLDS and set(node.operands) == set(arguments)
    require(folds, "its body must be a sum, a product, a maximum or a minimum")
    return FOLDS[node.name]


def _arg_compare(call: Call) -> list[View]:
    b, axis, (ins, (best, index)) = call.b, call.setting("dimension"), _operands(call)
    (new, old), test = _body(call)
    relation, signed = test.detail[1:], test.name == "arith.cmpf" or test.detail.startswith("s")
    plain = signed and relation in ("gt", "ge", "lt", "le") and test.operands == (new, old)
    require(plain and len(ins) == 1, "it must compare one tensor's elements by size")
    require("index_base" not in call.op.words, "index_base is not supported")
    extremum, x = "max" if "g" in relation else "min", ins[0].dense(b)
    at = b.cast(best_position(b, x, axis, extremum, last="e" in relation), index.format)
    return [View.of(b.reshape(y, best.shape)) for y in (b.reduce(extremum, x, [axis]), at)]


def _scan(call: Call) -> list[View]:
    b, axis, ((x,), (_, start)) = call.b, call.setting("dimension"), _operands(call)
    fold, size = _fold(call), x.shape[axis]
    exclusive = call.op.after("inclusive") != ["true"]
    totals = running(b, fold, x.dense(b), axis, exclusive)
    if exclusive:
        column = b.reshape(start.dense(b), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        totals = b.apply(fold, totals, column)
    last = b.reshape(b.along(totals, axis, range(size - 1, size)), start.shape)
    return [View.of(totals), View.of(last)]


def _sort(call: Call) -> list[View]:
    """Stable, by any comparator: an element's place is the number of those that go before it."""
    b, axis, (ins, outs) = call.b, call.setting("dimension"), _operands(call)
    tensors, sizes = ins or outs, outs[0].shape
    order = [*(i for i in range(len(sizes)) if i != axis), axis]
    rows, n = prod(sizes) // sizes[axis], sizes[axis]
    check_working_size(pairs := (rows, n, n))
    lines = [b.reshape(x.dense(b, order), (rows, n)) for x in tensors]
    comparator = _body(call, 2 * len(tensors))[1]

    def in_order(*sides: Sequence[int]) -> Value:
        def operand(number: int) -> View:
            return View.of(b.reshape(lines[number // 2], sides[number % 2]), pairs)

        return Evaluator(b, pairs, operand)(comparator).dense(b)

    def beaten(ahead: Scalar, behind: Scalar, i: Scalar, j: Scalar) -> Scalar:
        return select(ahead.equals(behind), j < i, behind)

    mine, theirs = (rows, n, 1), (rows, 1, n)
    tests = in_order(mine, theirs), in_order(theirs, mine)
    places = (positions(pairs, each) for each in (1, 2))
    at = first_by_rank(b, b.compute(beaten, *tests, *places, to="uint8"), n)
    stored = [sizes[i] for i in order]
    return [View(b.reshape(take_along(b, x, at, 1), stored), tuple(order), sizes) for x in lines]


def _scatter(call: Call) -> list[View]:
    b, ((updates, indices), (table,)) = call.b, _operands(call)
    axes = integers(call.op.attributes["dimension_map"])
    require(axes == list(range(len(axes))), "only the leading axes can be indexed")
    count = prod(indices.shape) // len(axes)
    whole = prod(updates.shape) == count * prod(table.shape[len(axes) :])
    require(whole, "only whole slices can be scattered")
    (update, _), node = _body(call)
    indexed = table.shape[: len(axes)]
    targets = row_offsets(b, indexed, b.reshape(indices.dense(b), (count, len(axes))), 0)
    mode = "none" if node is update else _fold(call)
    return [View.of(scattered(b, table.dense(b), prod(indexed), targets, updates.dense(b), mode))]


def _affine(call: Call) -> tuple[View, View, View, str]:
    """The tensor, its scale and its zero point at each position, and the result's format."""
    ins, (out,) = _operands(call)
    *maps, last = map(affine_map, call.op.attributes["indexing_maps"])
    require([x.variable for x in last] == list(map(str, range(len(last)))), "it may not transpose")
    x, scale, *zero = (read(call.b, *pair, out.shape) for pair in zip(ins, maps, strict=True))
    return x, scale, zero[0] if zero else View.of(np.zeros((), np.int32)), out.format


def _signed_as(call: Call, word: str, x: Scalar) -> Scalar:
    unsigned = word in call.op.words and x.format.startswith("int")
    return x.to(f"u{x.format}") if unsigned else x


def _quantise(call: Call) -> list[View]:
    *views, to = _affine(call)
    low, high = (bare(call.op.attributes[f"quant_{end}"]) for end in ("min", "max"))

    def code(x: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        shift = _signed_as(call, "zp_unsigned", zero).to(x.format)
        return clamp(function("round", x / scale.to(x.format)) + shift, low, high).to("int64")

    return [combine(call.b, lambda *values: call.b.compute(code, *values, to=to), *views)]


def _dequantise(call: Call) -> list[View]:
    *views, to = _affine(call)

    def real(q: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        q, zero = _signed_as(call, "input_unsigned", q), _signed_as(call, "zp_unsigned", zero)
        return (q.to("int32") - zero.to("int32")).to(scale.format) * scale

    return [combine(call.b, lambda *values: call.b.compute(real, *values, to=to), *views)]


OPS: dict[str, Callable[[Call], list[View]]] = {
    "iree_linalg_ext.arg_compare": _arg_compare,
    "iree_linalg_ext.scan": _scan,
    "iree_linalg_ext.sort": _sort,
    "iree_linalg_ext.scatter": _scatter,
    "iree_linalg_ext.quantize_affine": _quantise,
    "iree_linalg_ext.dequantize_affine": _dequantise,
}
