"""accel-order-axes"""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import element_type, format_of, shape_of
from accc.passes.npu.joins import joinable
from accc.targets.npu.layouts import strides_in


@dataclass(frozen=True)
class OrderAxesPass(ModulePass):
    """Store a feature map between two nests with its channels last, if it has more positions than
    channels.

    Tiles cut the longer side, so each is then a few long runs of bytes, and fills its bursts. The
    parts of a concatenation stay as they are if that lets them lie end to end.
    """

    name = "accel-order-axes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        joined = {x for nest in joinable(block) for x in nest.tensors}
        for nest in block.ops:
            for tensor in (
                [x for x in nest.outputs if x not in joined] if isinstance(nest, lt.NestOp) else ()
            ):
                shape = shape_of(tensor)
                order = (0, *range(2, len(shape)), 1)
                if len(shape) > 2 and 1 < shape[1] < prod(shape[2:]) and _may_order(tensor, order):
                    element, encoding = element_type(format_of(tensor)), accel.OrderAttr(order)
                    Rewriter.replace_value_with_new_type(
                        tensor, TensorType(element, shape, encoding)
                    )


def _may_order(tensor: SSAValue, order: tuple[int, ...]) -> bool:
    """Whether it is a feature map, which only nests see, and all of them axis by axis."""
    assert isinstance(tensor.owner, lt.NestOp)
    views = [use.operation for use in tensor.uses if isinstance(use.operation, lt.ViewOp)]
    outputs = (x for x in tensor.owner.body.ops if isinstance(x, lt.OutputOp))
    windows = [*views, *(x for x in outputs if x.tensor is tensor)]
    return (
        len(views) == len(list(tensor.uses))
        and any(program.note(x.nest, program.KIND) in ("conv", "pool") for x in windows)
        and all(strides_in(x.shape.data, shape_of(tensor), order) for x in windows)
    )
