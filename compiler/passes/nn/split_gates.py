"""nn-split-gates"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import weights_of


@dataclass(frozen=True)
class SplitGatesPass(ModulePass):
    """Split a product whose two halves only meet in one elementwise op, as in a gated MLP.

    That op then becomes the epilogue of one half, and needs no pass over memory.
    """

    name = "nn-split-gates"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        for whole in [x for x in block.ops if isinstance(x, nn.MatmulOp)]:
            b = NnBuilder(InsertPoint.before(whole), weights_of(ctx, op))
            for half in _halves(whole):
                start, sizes = half.starts.data[-1], shape_of(half.result)
                kept = range(start, start + sizes[-1])
                part = whole.clone()
                part.operands = [whole.left, *(_columns(b, x, kept) for x in whole.operands[1:])]
                Rewriter.insert_op(part, InsertPoint.before(whole))
                result = tensor_type(sizes, format_of(half.result))
                Rewriter.replace_op(
                    half, [], [Rewriter.replace_value_with_new_type(part.result, result)]
                )
        program.erase_unused(block)


def _halves(whole: nn.MatmulOp) -> list[nn.SliceOp]:
    *rows, columns = shape_of(whole.result)
    users = [use.operation for use in whole.result.uses]
    halves = [
        x
        for x in users
        if isinstance(x, nn.SliceOp)
        and shape_of(x.result) == (*rows, columns / 2)
        and set(x.steps.data) == {1}
    ]
    gates = {x.result.get_user_of_unique_use() for x in halves}
    weighted = all(isinstance(x.owner, nn.WeightOp) for x in whole.operands[1:])
    meet = len(gates) == 1 and isinstance(gates.pop(), nn.ElementwiseOp)
    found = weighted and meet and len(users) == len(halves) == 2
    return sorted(halves, key=lambda x: x.starts.data) if found else []


def _columns(b: NnBuilder, x: SSAValue, kept: range) -> SSAValue:
    sizes = shape_of(x)
    return b.materialise(b.along(b.known(x), len(sizes) - 1, kept)) if sizes[-1] > 1 else x
