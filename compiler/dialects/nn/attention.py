"""`nn.attention` as two matrix products around a softmax."""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, select
from accc.dialects.weights import Weights
from accc.runtime.formats import parse_number, working_format
from accc.runtime.scalar import Body


def expand_all(module: ModuleOp, weights: Weights) -> None:
    found = [op for op in module.walk() if isinstance(op, nn.AttentionOp)]
    for op in found:
        b = NnBuilder(InsertPoint.before(op), weights)
        b.location = op.location
        Rewriter.replace_op(op, [], [b.materialise(expand(op, b))])
    if found:
        program.erase_unused(program.main_block(module))


def expand(op: nn.AttentionOp, b: NnBuilder) -> Value:
    heads, groups = shape_of(op.queries)[1], shape_of(op.keys)[1]
    own = format_of(op.result)

    def grouped(x: Value) -> Value:
        """The query heads that share a key head get an axis of their own."""
        batch, count, *rest = shape(x)
        if groups in (1, heads):
            return x
        return b.reshape(x, (batch, min(count, groups), max(count // groups, 1), *rest))

    keys = grouped(_transposed(b, b.known(op.keys)))
    scores = b.matmul(grouped(b.known(op.queries)), keys, working_format(own))
    if (scale := parse_number(op.scale.data)) != 1:
        scores = b.apply("mul", scores, scale)
    if body := op.scalar_body:
        extras = [grouped(b.known(x)) for x in op.score_operands]
        scores = b.elementwise(_without_widening(body), [scores, *extras])
    else:
        scores = b.cast(scores, own)
    if op.band:
        scores = _banded(b, scores, *op.band.data)
    shares = b.cast(b.softmax(scores, len(shape(scores)) - 1), own)
    if op.empty.data == "zero":
        shares = b.compute(lambda x: select(x.equals(x), x, 0), shares)
    return b.reshape(b.matmul(shares, grouped(b.known(op.values))), shape_of(op.result))


def _transposed(b: NnBuilder, keys: Value) -> Value:
    """[.., d, j], by one transpose of what the keys were transposed from."""
    if isinstance(keys, np.ndarray) or not isinstance(keys.owner, nn.TransposeOp):
        return b.transpose(keys, (0, 1, 3, 2))
    first, second, j, d = keys.owner.permutation.data
    return b.transpose(keys.owner.input, (first, second, d, j))


def _without_widening(body: Body) -> Body:
    """Scores that the body rounds to 16 bits are stored so."""
    *rest, last = body.steps or (None,)
    before = len(body.formats) - 2
    widens = last and last.function == "cast" and last.operands == (before,)
    if widens and rest and working_format(body.formats[before]) == body.result:
        return Body(body.arguments, body.steps[:-1])
    return body


def _banded(b: NnBuilder, scores: Value, lo: int, hi: int) -> Value:
    """Positions are compared as floats, which every vector unit has, while they are exact."""
    rows, columns = shape(scores)[-2:]
    kind = np.float32 if rows + columns < 1 << 24 else np.int64
    i, j = np.arange(rows, dtype=kind)[:, None], np.arange(columns, dtype=kind)

    def masked(score: Scalar, i: Scalar, j: Scalar) -> Scalar:
        if lo > 1 - rows:
            score = select(j - i >= min(lo, columns), score, -np.inf)
        return select(j - i <= max(hi, -rows), score, -np.inf) if hi < columns - 1 else score

    return b.compute(masked, scores, i, j, to=format(scores))
