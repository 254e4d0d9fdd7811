"""`nn.attention` as two matrix products around a softmax."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, select
from accc.dialects.weights import Weights
from accc.runtime.formats import parse_number, working_format
from accc.runtime.scalar import Body


def expand_all(
    module: ModuleOp, weights: Weights, chosen: Callable[[nn.AttentionOp], bool] = lambda _: True
) -> None:
    found = [op for op in module.walk() if isinstance(op, nn.AttentionOp) and chosen(op)]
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

    def product(left: Value, right: Value, format: str | None) -> Value:
        """With one query, a group's heads are the rows, so that a key is read once for all."""
        *batch, rows, depth = shape(left)
        if rows > 1 or groups == heads:
            return b.matmul(left, right, format)
        stacked = b.reshape(left, (*batch[:-1], 1, batch[-1], depth))
        return b.reshape(b.matmul(stacked, right, format), (*batch, 1, shape(right)[-1]))

    queries, wide = grouped(b.known(op.queries)), working_format(own)
    keys = (grouped(_transposed(b, part)) for part in _parts(b, op, op.keys))
    scores = b.concat([product(queries, part, wide) for part in keys], len(shape(queries)) - 1)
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
    values, axis = _parts(b, op, op.values), len(shape(shares)) - 1
    ends = pairwise(accumulate((shape(part)[2] for part in values), initial=0))
    sums = [
        product(b.along(shares, axis, range(*end)), grouped(part), wide if values[1:] else None)
        for part, end in zip(values, ends, strict=True)
    ]
    return b.reshape(b.cast(reduce(partial(b.apply, "add"), sums), own), shape_of(op.result))


def _parts(b: NnBuilder, op: nn.AttentionOp, x: SSAValue) -> Sequence[Value]:
    """What keys or values are joined from, if joining the scores instead moves less."""
    joined, (_, heads, rows, _), (_, groups, _, width) = x.owner, op.scores_shape, shape_of(x)
    smaller = heads * rows < groups * width and x.get_user_of_unique_use() is op
    if smaller and isinstance(joined, nn.ConcatOp) and joined.axis.data == 2:
        return [b.known(part) for part in joined.inputs]
    return [b.known(x)]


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
