"""nn-decompose"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn
from accc.dialects.attributes import format_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import weights_of
from accc.runtime.formats import working_format


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    """Expand composites into reductions and elementwise ops."""

    name = "nn-decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for softmax in [x for x in op.walk() if isinstance(x, nn.SoftmaxOp)]:
            b = NnBuilder(InsertPoint.before(softmax), weights_of(ctx, op))
            b.location = softmax.location
            x, axes, format = softmax.input, [softmax.axis.data], format_of(softmax.input)
            wide = working_format(format)
            largest = b.cast(b.reduce("max", x, axes), wide)
            powers = b.apply("exp", b.apply("sub", b.cast(x, wide), largest))
            y = b.cast(b.apply("div", powers, b.reduce("add", powers, axes)), format)
            Rewriter.replace_op(softmax, [], [b.materialise(y)])
