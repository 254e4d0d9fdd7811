"""Finds the layer norms that exporters spell out as means, a root and a division."""

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import Weights
from accc.runtime.formats import FLOATS, parse_number, working_format


@dataclass(frozen=True)
class _Term:
    """A tensor, or a value of the body that computes it. Casts that lose nothing are skipped."""

    tensor: SSAValue
    function: str = ""
    number: int = -1
    literal: float | None = None


class _Reader:
    """Reads expressions across ops, and remembers the ops that it has looked into.

    A cast to anything narrower than the result's `format` is a rounding that the model wants.
    """

    def __init__(self, format: str) -> None:
        self._exact = {format, working_format(format), "float64"}
        self.opened: list[nn.TensorOp] = []

    def term(self, tensor: SSAValue, number: int | None = None) -> _Term:
        op = tensor.owner
        if isinstance(op, nn.ReduceOp) and op.epilogue is None and op.function.data == "add":
            return _Term(tensor, "sum" if op.axes.data == (len(shape_of(tensor)) - 1,) else "")
        if not isinstance(op, nn.ElementwiseOp):
            return _Term(tensor)
        body = op.full_body
        number = len(body.formats) - 1 if number is None else number
        if number < len(op.inputs):
            return self.term(op.inputs[number])
        step = body.steps[number - len(op.inputs)]
        exact = step.function == "cast" and step.format in self._exact
        if exact and body.formats[step.operands[0]] in FLOATS:
            return self.term(tensor, step.operands[0])
        return _Term(
            tensor, step.function, number, parse_number(step.literal) if step.literal else None
        )

    def operands(self, term: _Term | None, function: str) -> list[_Term]:
        """Those of `term`, if it applies `function`."""
        if term is None or term.function != function:
            return []
        op = term.tensor.owner
        assert isinstance(op, nn.TensorOp)
        self.opened.append(op)
        if isinstance(op, nn.ElementwiseOp):
            step = op.full_body.steps[term.number - len(op.inputs)]
            return [self.term(term.tensor, number) for number in step.operands]
        return [self.term(op.operands[0])]

    def only(self, term: _Term | None, function: str) -> _Term | None:
        return next(iter(self.operands(term, function)), None)

    def averaged(self, term: _Term, count: int) -> _Term | None:
        """What `term` is the mean of, along the last axis."""
        pair = self.operands(term, "div")
        return self.only(pair[0], "sum") if pair and pair[1].literal == count else None

    def normalised(self, y: SSAValue) -> tuple[_Term, float] | None:
        """The x and the epsilon of y = (x - mean) / sqrt(variance + epsilon)."""
        top, count = self.term(y), shape_of(y)[-1]
        pair = self.operands(top, "div") or self.operands(top, "mul")
        if not pair:
            return None
        if top.function == "mul":
            pair.sort(key=lambda term: term.function == "div")
            inverse = self.operands(pair[1], "div")
            if not inverse or inverse[0].literal != 1:
                return None
            pair[1] = inverse[1]
        centred = self.operands(pair[0], "sub")
        if not centred or self.averaged(centred[1], count) != centred[0]:
            return None
        under = self.operands(self.only(pair[1], "sqrt"), "add")
        under.sort(key=lambda term: term.literal is not None)
        if not under or under[1].literal is None:
            return None
        factors = self.operands(self.averaged(under[0], count), "mul")
        if not factors or any(self.operands(factor, "sub") != centred for factor in factors):
            return None
        return centred[0], under[1].literal


def _next_step(y: SSAValue, function: str) -> tuple[nn.ElementwiseOp, SSAValue] | None:
    """The only user of `y`, if it is `y function weight`, and that weight."""
    user = y.get_user_of_unique_use()
    if not isinstance(user, nn.ElementwiseOp) or user.result.type != y.type:
        return None
    steps = [(step.function, sorted(step.operands)) for step in user.full_body.steps]
    others = [x for x in user.inputs if isinstance(x.owner, nn.WeightOp)]
    return (user, others[0]) if steps == [(function, [0, 1])] and len(others) == 1 else None


def recognise(op: nn.ElementwiseOp, weights: Weights) -> None:
    """If `op` ends a normalisation, give its users an `nn.layer_norm`, with any scale and shift."""
    y: SSAValue = op.result
    if format_of(y) not in FLOATS or not shape_of(y):
        return
    reader = _Reader(format_of(y))
    if (found := reader.normalised(y)) is None:
        return
    x, epsilon = found
    if shape_of(x.tensor) != shape_of(y) or reader.term(x.tensor) != x:
        return
    last, affine = op, []
    for function in ("mul", "add"):
        if (step := _next_step(last.result, function)) is None:
            break
        last = step[0]
        affine.append(step[1])
        reader.opened.append(last)
    b = NnBuilder(InsertPoint.before(last), weights)
    b.location = program.location(program.node_names(*reader.opened))
    new = b.layer_norm(b.cast(x.tensor, format_of(y)), affine, epsilon)
    last.result.replace_all_uses_with(b.materialise(new))
