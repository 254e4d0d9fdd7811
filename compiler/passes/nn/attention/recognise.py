"""nn-recognise-attention"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import MAX_OPERANDS, NnBuilder, Value, shape
from accc.dialects.nn.deferred import without_repeats
from accc.dialects.nn.expression import select
from accc.dialects.weights import Weights, weights_of
from accc.passes.nn.attention import softmaxes
from accc.passes.nn.attention.diagonals import Diagonals, Interval
from accc.passes.nn.attention.padding import with_empty_rows
from accc.passes.nn.attention.pattern import Match, match
from accc.passes.nn.attention.scores import Analysis
from accc.passes.nn.attention.terms import Term
from accc.passes.nn.attention.views import View, axis, length, split, varies
from accc.passes.nn.simplify import SimplifyPass
from accc.runtime.formats import working_format


@dataclass(frozen=True)
class RecogniseAttentionPass(ModulePass):
    """Make `nn.attention` of two products around a softmax, for heads no wider than `widest`.

    Scales join, repeated key heads become grouped queries, and a causal or window mask becomes a
    band. Attention whose scores or shares have another user stays as it is, and so does that in
    `float64` if this is off.
    """

    name = "nn-recognise-attention"
    widest: int = 256
    float64: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, weights = program.main_block(op), weights_of(ctx, op)
        if any(isinstance(each, nn.MatmulOp) for each in block.ops):
            for last in [x for x in block.ops if isinstance(x, nn.ElementwiseOp)]:
                softmaxes.recognise(last, weights)
            program.erase_unused(block)
        if any(isinstance(each, nn.SoftmaxOp) for each in block.ops):
            rewriter = _Rewriter(weights, self)
            for second in [x for x in block.ops if isinstance(x, nn.MatmulOp)]:
                with np.errstate(all="ignore"):
                    _ = rewriter.replace(second, False) or rewriter.replace(second, True)
            program.erase_unused(block)
        SimplifyPass().apply(ctx, op)


class _Rewriter:
    """Layers that share a mask share its analysis, and its operand."""

    def __init__(self, weights: Weights, options: RecogniseAttentionPass) -> None:
        self._weights, self._options = weights, options
        self._operands: dict[View, Value] = {}
        self._bounds: dict[View, Interval] = {}

    def replace(self, second: nn.MatmulOp, transposed: bool) -> bool:
        found = match(second, transposed)
        if found is None or self._weights.constant(found.keys.tensor) is not None:
            return False
        q, k, v = found.queries, found.keys, found.values
        formats = {format_of(x.tensor) for x in (q, k, v)}
        if len(formats) > 1:
            formats = set(map(working_format, formats))
        if len(formats) > 1 or max(length(q.axes[2]), length(v.axes[2])) > self._options.widest:
            return False
        if "float64" in formats and not self._options.float64:
            return False
        format, diagonals = formats.pop(), Diagonals(length(q.axes[1]), length(k.axes[1]))
        b = NnBuilder(InsertPoint.before(second), self._weights)
        b.location = program.location(program.node_names(*found.ops))
        analysis = Analysis(
            found.product, format, diagonals, lambda x: self._bound(x, diagonals, b)
        )
        if (scores := analysis.scores(found.scores)) is None:
            return False
        reads = [x for x in scores.term.reads() if x is not scores.product]
        if len(reads) + 3 > MAX_OPERANDS:
            return False
        zeroed = found.zeroed.reads() if found.zeroed else []
        masks = [x.view for x in (*reads, *zeroed) if x.view]
        heads = _heads(found, masks, shape_of(second.result)[:-2])
        queries, keys, values = (b.cast(x.build(b), format) for x in _grouped(found, heads))
        result = b.attention(
            queries,
            keys,
            values,
            found.scale * scores.scale,
            scores.term.body([scores.product, *reads]),
            [self._operand(x, heads, b) for x in reads],
            scores.band,
            "zero" if found.guarded and scores.may_be_empty else "nan",
        )
        if scores.padding and scores.band:
            padding = self._tensor(scores.padding, heads, b)
            result = with_empty_rows(b, result, values, padding, scores.band)
        if found.guarded and analysis.may_overflow(found.scores):
            result = b.compute(lambda x: select(x.equals(x), x, 0), result)
        if found.zeroed:
            test = self._tensor(found.zeroed, heads, b)
            if not isinstance(test, np.ndarray) or test.any():
                result = b.compute(lambda x, test: select(test, 0, x), result, test)
        result = b.cast(result, format_of(second.result))
        result = b.transpose(result, (0, 1, 3, 2)) if transposed else result
        second.result.replace_all_uses_with(
            b.materialise(b.reshape(result, shape_of(second.result)))
        )
        return True

    def _bound(self, view: View, diagonals: Diagonals, b: NnBuilder) -> Interval | None:
        if view not in self._bounds and self._weights.constant(view.tensor) is not None:
            batch = tuple(digit for digit in view.axes[0] if digit.stride)
            array = view.with_axes({0: batch}).compact().build(b)
            assert isinstance(array, np.ndarray)
            self._bounds[view] = diagonals.of_constant(without_repeats(array))
        return self._bounds.get(view)

    def _tensor(self, term: Term, heads: int, b: NnBuilder) -> Value:
        reads = term.reads()
        return b.elementwise(term.body(reads), [self._operand(x, heads, b) for x in reads])

    def _operand(self, read: Term, heads: int, b: NnBuilder) -> Value:
        view = read.view and read.view.with_heads(heads)
        assert view is not None
        if (view := view.compact()) not in self._operands:
            x = view.build(b)
            if isinstance(x, np.ndarray):
                x = without_repeats(x)
            self._operands[view] = b.materialise(x) if prod(shape(x)) > 1 else x
        return self._operands[view]


def _heads(found: Match, masks: Sequence[View], batch: Sequence[int]) -> int:
    """Where to divide the batch of matrices into samples and heads, so that the least is copied."""
    views = [found.queries, found.keys, found.values, *masks]
    counts = [prod(batch[1:] or batch), prod(batch)]
    counts += [length(x.axes[0][at:]) for x in views for at in range(len(x.axes[0]))]

    def copied(heads: int) -> float:
        operands = [view.with_heads(heads) for view in views]
        if None in operands:
            return np.inf
        return sum(x.copied for x in (*_grouped(found, heads), *operands[3:]) if x)

    return min(counts, key=copied)


def _grouped(found: Match, heads: int) -> list[View]:
    """[b, h, tokens, width]. Keys and values drop the repeats that `nn.attention` implies."""
    q, *others = (
        x for view in (found.queries, found.keys, found.values) if (x := view.with_heads(heads))
    )
    last = [x.axes[1][-1] for x in others if x.axes[1]]
    repeats = gcd(*(1 if stride else size for size, stride in last)) or 1
    grouped = []
    for x in others:
        parts = split(x.axes[1], repeats)
        assert parts is not None
        grouped.append(x.with_axes({0: x.axes[0] if varies(x.axes[0]) else axis(), 1: parts[0]}))
    return [q, *grouped]
