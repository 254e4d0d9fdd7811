"""nn-pool-first"""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import weights_of
from accc.runtime.formats import FLOATS, parse_number
from accc.runtime.scalar import Step


@dataclass(frozen=True)
class PoolFirstPass(ModulePass):
    """Move a strided average pool before the plain 1x1 convolution that feeds it.

    Both are linear, and the convolution then has fewer positions, as in a DenseNet's transitions.
    """

    name = "nn-pool-first"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        for pool in [x for x in block.ops if isinstance(x, nn.PoolOp)]:
            conv, mean = pool.input.owner, _mean_of(pool)
            if mean and isinstance(conv, nn.ConvOp) and _is_pointwise(conv):
                b = NnBuilder(InsertPoint.before(mean), weights_of(ctx, op))
                b.location = conv.location
                geometry = pool.strides.data, pool.dilations.data, pool.pads.data
                sums = b.pool(
                    "add", conv.input, pool.window.data, *geometry, format_of(pool.result)
                )
                means = b.elementwise(mean.full_body, [sums])
                b.location = program.location(program.node_names(conv, pool, mean))
                new = b.conv(
                    means, conv.filter, conv.strides.data, conv.dilations.data, conv.pads.data
                )
                Rewriter.replace_op(mean, [], [b.materialise(new)])
        program.erase_unused(block)


def _mean_of(pool: nn.PoolOp) -> nn.ElementwiseOp | None:
    """The division that ends an average without padding."""
    user = pool.result.get_user_of_unique_use()
    plain = pool.function.data == "add" and pool.epilogue is None and not any(pool.pads.data)
    if not plain or max(pool.strides.data) == 1 or not isinstance(user, nn.ElementwiseOp):
        return None
    match user.full_body.steps:
        case [Step("literal", literal=count), Step("div", operands=(0, 1))] if (
            parse_number(count) == prod(pool.window.data)
            and user.result.type == pool.result.type
            and format_of(user.result) == format_of(pool.input)
        ):
            return user
    return None


def _is_pointwise(conv: nn.ConvOp) -> bool:
    formats = {format_of(x) for x in (*conv.operands, conv.result)}
    single = prod(shape_of(conv.filter)[2:]) == max(conv.strides.data) == conv.groups.data == 1
    plain = conv.epilogue is None and conv.result.has_one_use() and not any(conv.pads.data)
    return single and plain and len(formats) == 1 and formats <= {*FLOATS}
