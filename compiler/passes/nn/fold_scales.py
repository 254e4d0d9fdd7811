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

# Shifts may cancel down to this fraction of the largest on the way: of the results, and of itself.
_VISIBLE, _DELIBERATE = 2.0**-6, 2.0**-10
# Values on the way stay this factor clear of overflow, and of the subnormal numbers.
_MARGIN = 16.0


@dataclass(frozen=True)
class FoldScalesPass(ModulePass):
    """Fold constant scales and shifts of each channel, such as batch norm, into the weights.

    `(conv(x, w) + b) * s + t` becomes `conv(x, w * s) + (b * s + t)`. Folding stops before steps
    whose own rounding shows in the result, as in `(y + c) - c`.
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


@dataclass(frozen=True)
class _Chain:
    """Steps that end in `last`, as `product * scale + shift`.

    `peak` is the largest shift on the way, in the units of `last`.
    """

    last: SSAValue
    scale: Array
    shift: Array
    peak: Array
    functions: tuple[str, ...] = ()
    names: tuple[str, ...] = ()

    def then(self, user: nn.ElementwiseOp, function: str, constant: Array) -> "_Chain":
        factor = {"mul": constant, "div": 1 / constant}.get(function, 1)
        shift = self.shift * factor + {"add": constant, "sub": -constant}.get(function, 0)
        peak = np.maximum(self.peak * np.abs(factor), np.abs(shift))
        names = (*self.names, *program.node_names(user))
        functions = (*self.functions, function)
        return _Chain(user.result, self.scale * factor, shift, peak, functions, names)

    def size(self, norms: Array) -> float:
        """That of a typical result, for inputs of size 1 and filters with these norms."""
        return float(np.sqrt(np.mean(np.square(self.scale * norms) + np.square(self.shift))))

    def cancels(self, norms: Array) -> bool:
        lost = self.peak - np.abs(self.shift)
        everywhere = self.peak.any() and (np.abs(self.shift) <= self.peak * _DELIBERATE).all()
        return bool(everywhere or not lost.max() * _VISIBLE <= self.size(norms))


def _fold(op: nn.ConvOp | nn.MatmulOp, weights: Weights) -> None:
    w, shape = weights.constant(op.operands[1]), shape_of(op.result)
    if w is None or w.dtype.name not in FLOATS or format_of(op.result) != w.dtype.name:
        return
    axis, filter_axis = (1, 0) if isinstance(op, nn.ConvOp) else (len(shape) - 1,) * 2
    zeros = np.zeros(shape[axis])
    chains = [_Chain(op.result, zeros + 1, zeros, zeros, names=tuple(program.node_names(op)))]
    with np.errstate(all="ignore"):
        while step := _affine_step(chains[-1].last, axis, weights):
            chains.append(chains[-1].then(*step))
        if chains[-1].functions in ((), ("add",)):
            return
        from ml_dtypes import finfo  # Its import takes a second, which most commands can spare.

        others = tuple(i for i in range(w.ndim) if i != filter_axis)
        norms, limits = np.sqrt(np.square(w, dtype=np.float32).sum(others)), finfo(w.dtype)  # type: ignore[no-untyped-call]
        low, high = float(limits.tiny) * _MARGIN, float(limits.max) / _MARGIN
        chain = chains[0]
        for longer in chains[1:]:
            if longer.cancels(norms) or not low <= longer.size(norms) <= high:
                break
            chain = longer
        along = [-1 if i == filter_axis else 1 for i in range(w.ndim)]
        scaled = np.multiply(w, chain.scale.reshape(along), out=np.empty_like(w), casting="unsafe")
        bias = chain.shift.astype(w.dtype).reshape(
            [-1 if i == axis else 1 for i in range(len(shape))]
        )
        typical = np.sqrt(np.mean(np.square(chain.scale * norms)) * len(norms) / w.size)
    # The separate steps may stay in range where the weights that they make do not.
    in_range = np.isfinite(scaled).all() and np.isfinite(bias).all()
    if chain.functions in ((), ("add",)) or not in_range or 0 < typical < float(limits.tiny):
        return

    op.operands[1] = NnBuilder(InsertPoint.before(op), weights).materialise(scaled)
    op.location = program.location(chain.names)
    b = NnBuilder(InsertPoint.after(op), weights)
    b.location = op.location
    shifted = "add" in chain.functions or "sub" in chain.functions
    chain.last.replace_all_uses_with(
        b.materialise(b.apply("add", op.result, bias) if shifted else op.result)
    )
