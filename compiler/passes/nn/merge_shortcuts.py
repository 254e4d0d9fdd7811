"""nn-merge-shortcuts"""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import FLOATS, Array

# Channels are written in place in whole vectors.
_VECTOR = 8
# A strided input has to be copied, which pays only if the result is too large for a cache.
_LARGE = 20_000_000
# Pruned layers have kernels of their own.
_MOST_ZEROS = 0.1


@dataclass(frozen=True)
class MergeShortcutsPass(ModulePass):
    """Compute the sum of two widening 1x1 convolutions as one, of their concatenated inputs.

    That is a ResNet's projection shortcut, whose result is then never stored.
    """

    name = "nn-merge-shortcuts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, weights = program.main_block(op), weights_of(ctx, op)
        for each in list(block.ops):
            terms = [_term(x, weights) for x in each.operands] if _is_sum(each) else []
            if len(terms) == 2 and terms[0] and terms[1]:
                assert isinstance(each, nn.ElementwiseOp)
                _merge(each, [terms[0], terms[1]], weights)
        program.erase_unused(block)


@dataclass(frozen=True)
class _Term:
    conv: nn.ConvOp
    filter: Array
    bias: Array | None
    nodes: list[str]


def _is_sum(op: object) -> bool:
    if not isinstance(op, nn.ElementwiseOp) or len(op.inputs) != 2:
        return False
    return [(step.function, sorted(step.operands)) for step in op.full_body.steps] == [
        ("add", [0, 1])
    ]


def _term(x: SSAValue, weights: Weights) -> _Term | None:
    """A pointwise convolution, perhaps with a bias, that only the sum uses."""
    last, bias = x.owner, None
    if isinstance(last, nn.ElementwiseOp) and _is_sum(last) and x.has_one_use():
        x, constant = sorted(last.inputs, key=lambda y: isinstance(y.owner, nn.WeightOp))
        if (bias := weights.constant(constant)) is None or bias.size != bias.shape[1]:
            return None
    conv = x.owner
    if not isinstance(conv, nn.ConvOp) or not x.has_one_use() or conv.epilogue is not None:
        return None
    filter = weights.constant(conv.filter)
    if filter is None or prod(filter.shape[2:]) > 1 or any(conv.pads.data) or conv.groups.data > 1:
        return None
    formats = {format_of(y) for y in (*conv.operands, x)}
    dense = np.count_nonzero(filter) > (1 - _MOST_ZEROS) * filter.size
    if len(formats) > 1 or formats - {*FLOATS} or filter.shape[1] % _VECTOR or not dense:
        return None
    assert isinstance(last, nn.TensorOp)
    return _Term(conv, filter, bias, program.node_names(conv, last))


def _merge(total: nn.ElementwiseOp, terms: list[_Term], weights: Weights) -> None:
    shape = shape_of(total.result)
    strided = any(max(x.conv.strides.data) > 1 for x in terms)
    # Even if the inputs are copied, that moves less than storing a term does.
    if sum(x.filter.shape[1] for x in terms) > shape[1] or (strided and prod(shape) < _LARGE):
        return
    if any(x.conv.result.type != total.result.type for x in terms):
        return
    b = NnBuilder(InsertPoint.before(total), weights)
    b.location = program.location([*terms[0].nodes, *terms[1].nodes, *program.node_names(total)])
    inputs: list[Value] = []
    for conv in (x.conv for x in terms):
        steps = (1, 1, *conv.strides.data)
        ranges = [range(0, n, step) for n, step in zip(shape_of(conv.input), steps, strict=True)]
        inputs.append(b.slice(conv.input, ranges))
    filter, ones = np.concatenate([x.filter for x in terms], 1), [1] * (len(shape) - 2)
    result = b.conv(b.concat(inputs, 1), filter, ones, ones, [0] * 2 * len(ones))
    if biases := [x.bias for x in terms if x.bias is not None]:
        result = b.apply("add", result, sum(biases[1:], biases[0]))
    Rewriter.replace_op(total, [], [b.materialise(result)])
