"""nn-share-concatenations"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import weights_of


@dataclass(frozen=True)
class ShareConcatenationsPass(ModulePass):
    """Build each concatenation on the longest earlier one that it starts with.

    In a DenseNet every tensor is then a part of just one, so all can be written in place.
    """

    name = "nn-share-concatenations"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        known: dict[tuple[int, tuple[SSAValue, ...]], SSAValue] = {}
        leaves: dict[tuple[int, SSAValue], tuple[SSAValue, ...]] = {}
        for each in [x for x in block.ops if isinstance(x, nn.ConcatOp)]:
            axis, result = each.axis.data, SSAValue.get(each.result)
            parts = tuple(leaf for x in each.inputs for leaf in leaves.get((axis, x), (x,)))
            count = next((n for n in range(len(parts), 1, -1) if (axis, parts[:n]) in known), 0)
            if count > len(leaves.get((axis, each.inputs[0]), ())):
                b = NnBuilder(InsertPoint.before(each), weights_of(ctx, op))
                b.location = each.location
                result = b.materialise(b.concat([known[axis, parts[:count]], *parts[count:]], axis))
                Rewriter.replace_op(each, [], [result])
            known[axis, parts], leaves[axis, result] = result, parts
        program.erase_unused(block)
