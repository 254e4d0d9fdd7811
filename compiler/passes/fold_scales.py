"""nn-fold-scales"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import FLOATS, Array, parse_number


@dataclass(frozen=True)
class FoldScalesPass(ModulePass):
    """Fold constant scales and shifts of each channel, such as batch norm, into the weights.

    `(conv(x, w) + b) * s + t` becomes `conv(x, w * s) + (b * s + t)`.
    """

    name = "nn-fold-scales"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, weights = program.main_block(op), weights_of(ctx, op)
        for each in list(block.ops):
            if isinstance(each, nn.ConvOp | nn.MatmulOp) and each.epilogue is None:
                _fold(each, weights)
        program.erase_unused(block)


def _affine_step(
    x: SSAValue, axis: int, weights: Weights
) -> tuple[nn.ElementwiseOp, str, Array] | None:
    """The only use of `x`, if that is `x op constant` with a constant for each channel."""
    user = x.get_user_of_unique_use()
    if not isinstance(user, nn.ElementwiseOp) or user.result.type != x.type:
        return None
    body = user.full_body
    constants = [weights.constant(operand) for operand in user.inputs]
    constants += [
        np.asarray(parse_number(s.literal)) if s.literal else None for s in body.steps[:-1]
    ]
    if len(constants) != 2 or not body.steps:
        return None
    step, position = body.steps[-1], list(user.inputs).index(x)
    constant = constants[1 - position]
    forward = step.operands == (position, 1 - position)
    swapped = step.operands == (1 - position, position)
    if constant is None or any(n > 1 for i, n in enumerate(constant.shape) if i != axis):
        return None
    if (step.function in ("add", "mul") and swapped) or (
        step.function in ("add", "sub", "mul", "div") and forward
    ):
        return user, step.function, constant.astype(np.float64).ravel()
    return None


def _fold(op: nn.ConvOp | nn.MatmulOp, weights: Weights) -> None:
    w, shape = weights.constant(op.operands[1]), shape_of(op.result)
    if w is None or w.dtype.name not in FLOATS or format_of(op.result) != w.dtype.name:
        return
    axis, filter_axis = (1, 0) if isinstance(op, nn.ConvOp) else (len(shape) - 1,) * 2
    scale, shift = np.ones(shape[axis]), np.zeros(shape[axis])
    last: SSAValue = op.result
    functions, names = [], program.node_names(op)
    with np.errstate(all="ignore"):
        while step := _affine_step(last, axis, weights):
            user, function, constant = step
            last = user.result
            if function in ("mul", "div"):
                factor = constant if function == "mul" else 1 / constant
                scale, shift = scale * factor, shift * factor
            else:
                shift = shift + (constant if function == "add" else -constant)
            functions.append(function)
            names += program.node_names(user)
        if functions in ([], ["add"]):
            return
        along = [-1 if i == filter_axis else 1 for i in range(w.ndim)]
        scaled = np.multiply(w, scale.reshape(along), out=np.empty_like(w), casting="unsafe")
        bias = shift.astype(w.dtype).reshape([-1 if i == axis else 1 for i in range(len(shape))])
    if not (np.isfinite(scaled).all() and np.isfinite(bias).all()):
        return  # the separate steps may stay in range where their product does not

    op.operands[1] = NnBuilder(InsertPoint.before(op), weights).materialise(scaled)
    op.location = program.location(names)
    b = NnBuilder(InsertPoint.after(op), weights)
    b.location = op.location
    shifted = "add" in functions or "sub" in functions
    last.replace_all_uses_with(
        b.materialise(b.apply("add", op.result, bias) if shifted else op.result)
    )
