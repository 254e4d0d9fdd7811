"""nn-fold-quantisation"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import nn, program
from accc.dialects.attributes import format_of
from accc.dialects.weights import weights_of
from accc.passes.nn.quantize.affine import refold
from accc.runtime.formats import BYTES, FLOAT8
from accc.runtime.scalar import Body


@dataclass(frozen=True)
class FoldQuantisationPass(ModulePass):
    """Fold the scales, zero points, bias and limits of each quantised epilogue together.

    What is left is one multiply-add by constants of each channel, a rounding and a clamp. A value
    beside a tie may move by one step. The quantising of a float tensor keeps its exact division.
    """

    name = "nn-fold-quantisation"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, weights = program.main_block(op), weights_of(ctx, op)
        for each in list(block.ops):
            if not isinstance(each, nn.ElementwiseOp | nn.AccumulatingOp) or not each.regions:
                continue
            body, reads = each.scalar_body, _reads_codes(each)
            assert body is not None
            if isinstance(each, nn.ElementwiseOp) and _quantises(body):
                refold(each, weights, body, each.inputs, exact=not reads)
            elif isinstance(each, nn.AccumulatingOp) and (reads or _quantises(body)):
                refold(each, weights, body, each.epilogue_operands)
        program.erase_unused(block)


def _quantises(body: Body) -> bool:
    rounds = any(step.function == "round" or step.format == FLOAT8 for step in body.steps)
    return rounds and any(step.format in BYTES for step in body.steps)


def _reads_codes(op: nn.TensorOp) -> bool:
    return any(format_of(x) in BYTES for x in op.operands)


def is_quantised(op: nn.TensorOp) -> bool:
    """Whether `op` computes from quantised tensors, or quantises what it computes."""
    body = op.scalar_body
    return body is not None and (_reads_codes(op) or _quantises(body))
