"""Finds a softmax that is spelt out as a maximum, an exponential, a sum and a division."""

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import Weights
from accc.runtime.formats import parse_number


def _operands(x: SSAValue, function: str) -> list[SSAValue] | None:
    """Those of the op that makes `x`, if it applies just this function to whole tensors."""
    op = _unmoved(x).owner
    if isinstance(op, nn.ElementwiseOp):
        steps = op.full_body.steps
        if len(steps) == 1 and steps[0].function == function:
            return [op.inputs[i] for i in steps[0].operands]
    return None


def _unmoved(x: SSAValue) -> SSAValue:
    """Behind reshapes that only add or drop axes of size 1, and behind max(x, -inf)."""
    while True:
        op = x.owner
        if isinstance(op, nn.ElementwiseOp) and len(op.inputs) == 1:
            steps = [
                (s.function, s.literal and parse_number(s.literal)) for s in op.full_body.steps
            ]
            if steps != [("literal", float("-inf")), ("max", "")]:
                return x
        elif not isinstance(op, nn.ReshapeOp):
            return x
        if [n for n in shape_of(op.operands[0]) if n > 1] != [n for n in shape_of(x) if n > 1]:
            return x
        x = op.operands[0]


def _axis(total: SSAValue, function: str, of: SSAValue) -> int | None:
    """The one axis along which `total` reduces `of`, if it broadcasts back along that."""
    op = _unmoved(total).owner
    if not isinstance(op, nn.ReduceOp) or op.epilogue or op.function.data != function:
        return None
    same = (op.input, shape_of(op.result)) == (of, shape_of(total))
    return op.axes.data[0] if same and len(op.axes.data) == 1 else None


def recognise(op: nn.ElementwiseOp, weights: Weights) -> None:
    """If `op` ends a softmax, give its users an `nn.softmax`."""
    if not (quotient := _operands(op.result, "div")):
        return
    powers, total = quotient
    shifted = _operands(powers, "exp")
    if not shifted or not (difference := _operands(shifted[0], "sub")):
        return
    x, largest = difference
    axis = _axis(total, "add", powers)
    if axis is None or axis != _axis(largest, "max", x) or x.type != op.result.type:
        return
    if shape_of(powers) == shape_of(x) and format_of(largest) == format_of(x):
        made = (_unmoved(y).owner for y in (largest, shifted[0], powers, total, op.result))
        b = NnBuilder(InsertPoint.before(op), weights)
        b.location = program.location(program.node_names(*made))  # type: ignore[arg-type]
        op.result.replace_all_uses_with(b.materialise(b.softmax(x, axis)))
