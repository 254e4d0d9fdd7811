"""nn-simplify"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import IntsAttr, bytes_of, format_of, shape_of
from accc.dialects.nn.builder import MAX_FOLDED_BYTES, NnBuilder
from accc.dialects.nn.deferred import spreads
from accc.dialects.weights import Weights, weights_of
from accc.passes.nn import layer_norms
from accc.runtime.formats import identity, parse_number
from accc.runtime.scalar import Step


@dataclass(frozen=True)
class SimplifyPass(ModulePass):
    """Fold constants, join reshapes and transposes, and drop dead ops and those that do nothing.

    Zero padding moves into convolutions, quantising moves before a concatenation, and a layer norm
    that is spelt out becomes one op. A large mask that is computed from positions is left to
    `nn-recognise-attention` and `nn-decompose`.
    """

    name = "nn-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, weights = program.main_block(op), weights_of(ctx, op)
        for each in list(block.ops):
            if isinstance(each, nn.DequantizeOp):
                continue
            if not isinstance(each, nn.TensorOp) or _fold(each, weights):
                continue
            if isinstance(each, nn.ReshapeOp):
                _join_reshapes(each)
            elif isinstance(each, nn.ConvOp):
                _absorb_padding(each)
            elif isinstance(each, nn.TransposeOp):
                _join_transposes(each, weights)
            elif isinstance(each, nn.ElementwiseOp) and not (
                _drop_identity(each) or _narrow_before_joining(each, weights)
            ):
                layer_norms.recognise(each, weights)
        program.erase_unused(block)


def _fold(op: nn.TensorOp, weights: Weights) -> bool:
    sources = [x.owner for x in op.operands if isinstance(x.owner, nn.WeightOp)]
    if len(sources) < len(op.operands) or bytes_of(op.result) > MAX_FOLDED_BYTES:
        return False
    if isinstance(op, nn.ElementwiseOp) and spreads(shape_of(op.result), map(shape_of, op.inputs)):
        return False
    Rewriter.replace_op(op, weights.add(op.to_host()(*map(weights.of, sources))))
    return True


def _join_reshapes(op: nn.ReshapeOp) -> None:
    if isinstance(inner := op.input.owner, nn.ReshapeOp):
        op.operands[0] = inner.input
        op.location = program.location(program.node_names(inner, op))
    if op.input.type == op.result.type:
        Rewriter.replace_op(op, [], [op.input])


def _join_transposes(op: nn.TransposeOp, weights: Weights) -> None:
    if isinstance(inner := op.input.owner, nn.TransposeOp):
        b = NnBuilder(InsertPoint.before(op), weights)
        b.location = program.location(program.node_names(inner, op))
        order = [inner.permutation.data[axis] for axis in op.permutation.data]
        Rewriter.replace_op(op, [], [b.materialise(b.transpose(inner.input, order))])


def _drop_identity(op: nn.ElementwiseOp) -> bool:
    """Exporters add masks of zeros, and multiply by 1."""
    if len(op.inputs) != 1 or op.inputs[0].type != op.result.type:
        return False
    match op.full_body.steps:
        case [
            Step("literal", literal=text),
            Step("add" | "mul" as function, operands=(0, 1) | (1, 0)),
        ]:
            if parse_number(text) == identity(function, format_of(op.result)):
                Rewriter.replace_op(op, [], [op.inputs[0]])
                return True
    return False


def _narrow_before_joining(op: nn.ElementwiseOp, weights: Weights) -> bool:
    """Quantise the parts of a concatenation, so that it moves bytes and not floats."""
    joined = op.inputs[0].owner if len(op.inputs) == 1 else None
    if not isinstance(joined, nn.ConcatOp) or joined.result.get_user_of_unique_use() is not op:
        return False
    if bytes_of(op.result) >= bytes_of(joined.result) or shape_of(op.result) != shape_of(
        joined.result
    ):
        return False
    b = NnBuilder(InsertPoint.before(op), weights)
    b.location = op.location
    parts = [b.elementwise(op.full_body, [b.known(part)]) for part in joined.inputs]
    b.location = program.location(program.node_names(joined, op))
    Rewriter.replace_op(op, [], [b.materialise(b.concat(parts, joined.axis.data))])
    return True


def _absorb_padding(conv: nn.ConvOp) -> None:
    pad = conv.input.owner
    if not isinstance(pad, nn.PadOp) or parse_number(pad.fill.data) != 0:
        return
    pads, rank = pad.pads.data, len(shape_of(pad.input))
    if any(pads[:2] + pads[rank : rank + 2]):
        return
    total = map(sum, zip(conv.pads.data, pads[2:rank] + pads[rank + 2 :], strict=True))
    operands, format = [pad.input, *conv.operands[1:]], format_of(conv.result)
    new = conv.rebuilt(operands, format, conv.scalar_body, pads=IntsAttr(tuple(total)))
    new.location = program.location(program.node_names(conv, pad))
    Rewriter.replace_op(conv, new)
