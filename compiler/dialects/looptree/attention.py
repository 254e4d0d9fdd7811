"""Builds the ops of attention with an online softmax, which sees the keys one tile at a time.

Each row keeps its largest score so far, the total of its weights, and the weighted sums of the
values. When the largest score rises, the total and the sums shrink to match. A tiling pass adds
the loops and the copies:

    softmax = OnlineSoftmax(b, level)
    with b.loop("j", step, conditions=skipping(b.operator)):
        softmax.add(softmax.weights(queries, keys, operands), values)
    softmax.finish(b.epilogue_operands, b.output)
"""

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.dialects.nn.expression import Expression, Scalar, call, select, trace
from accc.dialects.nn.scalar import to_region
from accc.runtime.formats import numpy_type, parse_number
from accc.runtime.scalar import Body, Step

_LOG2_E = math.log2(math.e)


def skipping(operator: Operator) -> list[Index]:
    """The conditions by which a loop over the keys can skip whole tiles."""
    assert operator.softmax is not None
    return [x for x in operator.softmax.conditions if x.is_linear and "j" in x.variables]


def starts_product(op: Operation) -> bool:
    """Whether an op sets a tile to a constant, just before one contraction adds all of its sums."""
    product = op.next_op
    if not (isinstance(op, lt.MapOp) and not op.inputs and isinstance(product, lt.ContractOp)):
        return False
    cut = {loop.dim.data for loop in op.loops} - lt.tile_op(op.target).used_dims
    return product.target is op.target not in product.inputs and cut.isdisjoint(op.nest.reduced)


def plain_scale(scores: Body) -> float | None:
    """The factor, if a score is just a positive multiple of its product."""
    factors = {0: 1.0}
    literals: dict[int, float] = {}
    for number, step in enumerate(scores.steps, len(scores.arguments)):
        known = [literals[i] for i in step.operands if i in literals]
        scaled = [factors[i] for i in step.operands if i in factors]
        if step.function == "literal":
            literals[number] = parse_number(step.literal)
        elif step.function == "mul" and len(known) == len(scaled) == 1:
            factors[number] = known[0] * scaled[0]
        elif step.function == "cast" and scaled and step.format == scores.arguments[0]:
            factors[number] = scaled[0]
    factor = factors.get(len(scores.formats) - 1, 0)
    return factor if 0 < factor < math.inf else None


class OnlineSoftmax:
    """Declares and clears the state of the current rows, in buffers at `level`.

    With `base_two`, weights are powers of two, which a GPU has one instruction for. Where they are
    rounded to 16 bits anyway, a plain scale then costs one multiply-add together with the shift.
    """

    def __init__(self, b: NestBuilder, level: str, base_two: bool = False) -> None:
        operator = b.operator
        assert operator.softmax is not None
        self._b, self._level, self._softmax = b, level, operator.softmax
        self._format, self._base_two = operator.accumulator, base_two
        self._rows = [dim for dim in operator.dims if dim != "e"]
        narrow = base_two and operator.inputs[2].format != self._format
        scale = plain_scale(self._softmax.scores) if narrow else None
        self._scale = scale and scale * _LOG2_E
        # A finite start keeps a row that has seen only -inf from subtracting infinities.
        self.peak = self.filled("peak", float(np.finfo(numpy_type(self._format)).min))
        self.total = self.filled("total", 0)
        self.sums = self.filled("sums", 0, "e")

    def buffer(self, hint: str, *columns: str, format: str = "") -> SSAValue:
        return self._b.buffer([*self._rows, *columns], self._level, format or self._format, hint)

    def filled(self, hint: str, value: float, *columns: str) -> SSAValue:
        tile = self.buffer(hint, *columns)
        return self._apply(Body((), (Step.constant(value, self._format),)), [], tile)

    def _apply(self, body: Body, inputs: Sequence[SSAValue], target: SSAValue) -> SSAValue:
        self._b.add(lt.MapOp.make((), [to_region(body)], inputs=inputs, target=target))
        return target

    def map(self, expression: Expression, inputs: Sequence[SSAValue], target: SSAValue) -> SSAValue:
        body = trace(expression, list(map(format_of, inputs)), format_of(target))
        return self._apply(body, inputs, target)

    def power(self, x: Scalar) -> Scalar:
        """The weight of a score that lies `x` above the peak, in the peak's units."""
        if self._scale:
            return call("exp2", x)
        return call("exp2", x * _LOG2_E) if self._base_two else call("exp", x)

    def product(self, queries: SSAValue, keys: SSAValue, unit: str | None) -> SSAValue:
        scores = self.filled("scores", 0, "j")
        self._b.add(lt.ContractOp.make(inputs=[queries, keys], target=scores, unit=unit))
        return scores

    def weights(
        self,
        queries: SSAValue,
        keys: SSAValue,
        operands: Sequence[SSAValue],
        unit: str | None = None,
    ) -> SSAValue:
        """The weights of the current keys. The state is brought to their scale."""
        b, scale = self._b, self._scale

        def scaled(x: Scalar) -> Scalar:
            return x * scale if scale else x

        scores = self.product(queries, keys, unit)
        if not scale and not self._softmax.scores.is_identity:
            self._apply(self._softmax.scores, [scores, *operands], scores)
        if self._softmax.conditions:
            b.add(lt.MaskOp.make(target=scores, conditions=self._softmax.conditions, fill="-inf"))
        top = self.filled("top", -math.inf)
        b.add(lt.ReduceOp.make(function="max", inputs=[scores], target=top))
        self.map(lambda top, peak: call("max", scaled(top), peak), [top, self.peak], top)
        shrink = self.buffer("shrink")
        self.map(lambda peak, top: self.power(peak - top), [self.peak, top], shrink)
        b.copy(top, self.peak)
        self.map(lambda score, top: self.power(scaled(score) - top), [scores, top], scores)
        for state in (self.total, self.sums):
            self.map(lambda x, shrink: x * shrink, [state, shrink], state)
        b.add(lt.ReduceOp.make(function="add", inputs=[scores], target=self.total))
        return scores

    def add(self, weights: SSAValue, values: SSAValue, unit: str | None = None) -> None:
        """A `unit` multiplies operands of one format, so the weights are rounded to the values'."""
        if unit and format_of(values) != self._format:
            narrow = self.buffer("weights", "j", format=format_of(values))
            weights = self.map(lambda x: x, [weights], narrow)
        self._b.add(lt.ContractOp.make(inputs=[weights, values], target=self.sums, unit=unit))

    def natural_peak(self) -> SSAValue:
        """The peak as a score, which `merge` takes."""
        if not self._scale:
            return self.peak
        return self.map(lambda peak: peak * (1 / _LOG2_E), [self.peak], self.buffer("score"))

    def merge(self, peak: SSAValue, total: SSAValue, sums: SSAValue) -> None:
        """Add the state that other keys gave."""
        top = self.map(lambda a, b: call("max", a, b), [self.peak, peak], self.buffer("top"))
        shrinks = [
            self.map(lambda x, top: self.power(x - top), [x, top], self.buffer("shrink"))
            for x in (self.peak, peak)
        ]
        for own, other in ((self.total, total), (self.sums, sums)):
            self.map(lambda x, y, a, b: x * a + y * b, [own, other, *shrinks], own)
        self._b.copy(top, self.peak)

    def finish(self, epilogue_operands: Sequence[SSAValue], target: SSAValue) -> None:
        """Divide the sums by the totals, and apply the operator's epilogue."""
        share = self.map(lambda total: 1 / total, [self.total], self.buffer("share"))

        def mean(x: Scalar, share: Scalar, total: Scalar) -> Scalar:
            return select(total > 0, x * share, 0) if self._softmax.empty == "zero" else x * share

        self.map(mean, [self.sums, share, self.total], self.sums)
        self._b.map([self.sums, *epilogue_operands], target)
