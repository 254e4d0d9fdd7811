"""nn-fold-quantisation"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import nn, program
from accc.dialects.nn.quantised import quantises, reads_codes
from accc.dialects.weights import weights_of
from accc.passes.nn.quantize.affine import refold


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
            body, reads = each.scalar_body, reads_codes(each)
            assert body is not None
            if isinstance(each, nn.ElementwiseOp) and quantises(body):
                refold(each, weights, body, each.inputs, exact=not reads)
            elif isinstance(each, nn.AccumulatingOp) and (reads or quantises(body)):
                refold(each, weights, body, each.epilogue_operands)
        program.erase_unused(block)
