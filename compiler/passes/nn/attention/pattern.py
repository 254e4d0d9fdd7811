"""Matches two matrix products around a softmax, from the second one backwards."""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import Operation

from accc.dialects import nn
from accc.dialects.attributes import format_of, shape_of
from accc.passes.nn.attention.terms import Reader, Term, factor_of, inlined, uncast
from accc.passes.nn.attention.views import View, axis, strides_of, varies
from accc.runtime.formats import FLOATS, working_format


@dataclass(frozen=True)
class Match:
    """Views of [batch, tokens, width], and the `scores` as a term of q.k times `scale`.

    A row without a visible key gives zeros if it is `guarded`, and so does one that is `zeroed`.
    """

    queries: View
    keys: View
    values: View
    scale: float
    product: Term
    scores: Term
    guarded: bool
    zeroed: Term | None
    ops: tuple[Operation, ...]


def match(second: nn.MatmulOp, transposed: bool) -> Match | None:
    """With `transposed`, the values stand on the left of the shares."""
    format = format_of(second.result)
    if not _is_plain(second):
        return None
    shares, values = (View.of_matrices(x, shape_of(second.result)[:-2]) for x in second.operands)
    if transposed:
        shares, values = values.picked(0, 2, 1), shares.picked(0, 2, 1)
    if shares.repeats:
        return None
    after = Reader()
    root = after.term(shares)
    found = _unguarded(root, format)
    if found is None or not after.owns(root, found[0], second):
        return None
    read, conditions = found
    assert read.view is not None
    softmax = read.view.tensor.owner
    if not isinstance(softmax, nn.SoftmaxOp) or read.view.repeats:
        return None
    sizes, along = shape_of(softmax.input), softmax.axis.data
    if read.view.axes[2] != axis((sizes[along], prod(sizes[along + 1 :]))):
        return None

    before = Reader()
    scores = before.term(View(softmax.input, read.view.axes))
    rows = [x for x in conditions if not _tests_emptiness(x, scores, before)]
    if len(rows) > 1:
        return None
    for product in scores.reads():
        factors = _factors(product)
        if product.view and factors and before.owns(scores, product, softmax):
            (q, q_scale), (k, k_scale) = (_source(x, format, True) for x in factors)
            dependants = scores.dependants(product)
            first = product.view.tensor.owner
            assert isinstance(first, nn.MatmulOp)
            ops = (
                first,
                *(op for op, term in before.opened if term in dependants),
                softmax,
                *(op for op, _ in after.opened),
                second,
            )
            guarded = len(rows) < len(conditions) or any(map(_is_nan_guard, root.walk()))
            v, zeroed = _source(values, format, False)[0], rows[0] if rows else None
            return Match(q, k, v, q_scale * k_scale, product, scores, guarded, zeroed, ops)
    return None


def _is_plain(op: nn.MatmulOp) -> bool:
    formats = {format_of(x) for x in (*op.operands, op.result)}
    wide = working_format(format_of(op.result))
    return op.epilogue is None and formats <= set(FLOATS) and format_of(op.accumulator) == wide


def _is_nan_guard(term: Term) -> bool:
    """Whether it is `0 if isnan(x) else x`."""
    if term.function != "select":
        return False
    test, kept, other = term.operands
    if test.function == "xor" and test.operands[1].value == 1:
        test, kept, other = test.operands[0], other, kept
    same = {uncast(x, term.format) for x in (*test.operands, kept)}
    return test.function == "eq" and len(same) == 1 and other.value == 0


def _unguarded(term: Term, format: str) -> tuple[Term, list[Term]] | None:
    """The read behind casts and guards, and the conditions on which whole rows are set to zero."""
    conditions = []
    while (term := uncast(term, format)).view is None:
        if term.function != "select":
            return None
        test, yes, no = term.operands
        if _is_nan_guard(term):
            term = no if yes.value == 0 else yes
        elif yes.value == 0 and not any(x.view and varies(x.view.axes[2]) for x in test.walk()):
            conditions.append(test)
            term = no
        else:
            return None
    return term, conditions


def _tests_emptiness(condition: Term, scores: Term, reader: Reader) -> bool:
    """Whether it asks if the largest of a row of the mask, which is added last, is -inf."""
    if condition.view is None or not isinstance(
        op := condition.view.tensor.owner, nn.ElementwiseOp
    ):
        return False
    largest = op.inputs[0].owner if len(op.inputs) == 1 else None
    if not isinstance(largest, nn.ReduceOp) or largest.function.data != "max" or largest.epilogue:
        return False
    test = inlined(op.full_body, [argument := Term("read", format_of(largest.result))])
    if test.function != "eq" or test.operands[0] is not argument:
        return False
    sizes, rows = shape_of(largest.input), condition.view.broadcast_from(largest.result)
    mask = rows and rows.moved(largest.input, strides_of(sizes))
    if mask is None or largest.axes.data != (len(sizes) - 1,) or test.operands[1].value != -np.inf:
        return False
    last = uncast(scores, argument.format)
    whole = reader.term(mask.with_axes({2: axis((sizes[-1], 1))}))
    return last.function == "add" and whole in last.operands


def _factors(product: Term) -> tuple[View, View] | None:
    """The queries and the keys, if `product` reads each element of q.k once."""
    view = product.view
    op = view and view.tensor.owner
    if view is None or view.repeats or not isinstance(op, nn.MatmulOp) or not _is_plain(op):
        return None
    sides = []
    for operand, inner in ((op.left, -1), (op.right, -2)):
        strides = strides_of(shape_of(operand))
        width, strides[inner] = axis((shape_of(operand)[inner], strides[inner])), 0
        if (moved := view.moved(operand, strides)) is None:
            return None
        sides.append(View(operand, (*moved.axes, width)))
    for q, k in (sides, sides[::-1]):
        if not varies(q.axes[2]) and not varies(k.axes[1]):
            return q.picked(0, 1, 3), k.picked(0, 2, 3)
    return None


def _source(view: View, format: str, scaled: bool) -> tuple[View, float]:
    """The view behind moves, casts from `format` and, if `scaled`, factors; and their product."""
    scale = 1.0
    while True:
        op, before = view.tensor.owner, view.before_moving()
        if before is None and isinstance(op, nn.ElementwiseOp) and len(op.inputs) == 1:
            argument = Term("read", format_of(op.inputs[0]))
            term, factor = uncast(inlined(op.full_body, [argument]), format), 1.0
            if scaled and (found := factor_of(term)):
                term, factor = uncast(found[0], format), found[1]
            if term is argument and argument.format in (format, format_of(op.result)):
                before = view.broadcast_from(op.inputs[0])
                scale *= factor if before else 1
        if before is None:
            return view, scale
        view = before
