"""nn-fuse"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import MAX_OPERANDS
from accc.runtime.formats import BYTES
from accc.runtime.scalar import BodyBuilder

# Keeps bodies readable, and the time to fuse a long chain linear.
MAX_STEPS = 64


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Merge elementwise ops with each other, and into the epilogue of the op that feeds them.

    A bias, an activation and a residual add all end up in their convolution.
    """

    name = "nn-fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ops = list(program.main_block(op).ops)
        position = {each: i for i, each in enumerate(ops)}
        for i, each in enumerate(ops):
            while isinstance(each, nn.ElementwiseOp) and program.HOST not in each.attributes:
                # Elementwise producers go first: they may hold another use of the same anchor.
                producers = sorted(
                    _producers(each), key=lambda p: (isinstance(p, nn.AccumulatingOp), -position[p])
                )
                fused = next(filter(None, (_fuse(producer, each) for producer in producers)), None)
                if fused is None:
                    break
                each, position[fused] = fused, i


def _producers(consumer: nn.ElementwiseOp) -> list[nn.ElementwiseOp | nn.AccumulatingOp]:
    """The ops whose work would not be repeated inside `consumer`."""
    return [
        x.owner
        for x in dict.fromkeys(consumer.inputs)
        if isinstance(x.owner, nn.ElementwiseOp | nn.AccumulatingOp)
        and program.HOST not in x.owner.attributes
        and shape_of(x) == shape_of(consumer.result)
        and all(use.operation is consumer for use in x.uses)
        and not _dequantises_early(x, consumer)
    ]


def _dequantises_early(x: SSAValue, consumer: nn.ElementwiseOp) -> bool:
    """Bytes are better widened in the op that follows, such as a residual add, than when stored."""
    user = consumer.result.get_user_of_unique_use()
    widens = format_of(x) in BYTES and format_of(consumer.result) not in BYTES
    follows = isinstance(user, nn.ElementwiseOp) and shape_of(user.result) == shape_of(x)
    return (
        widens
        and follows
        and not any(isinstance(y.owner, nn.TensorOp) for y in {*consumer.inputs} - {x})
    )


def _fuse(
    producer: nn.ElementwiseOp | nn.AccumulatingOp, consumer: nn.ElementwiseOp
) -> Operation | None:
    main: list[SSAValue] = []
    if isinstance(producer, nn.AccumulatingOp):
        main, own = list(producer.main_operands), list(producer.epilogue_operands)
        first = producer.full_epilogue
    else:
        own, first = list(producer.inputs), producer.full_body
    second = consumer.full_body
    operands = list(
        dict.fromkeys([*own, *(x for x in consumer.inputs if x is not producer.result)])
    )
    lead = first.arguments[: len(first.arguments) - len(own)]  # the accumulator, if there is one
    if len(lead) + len(operands) > MAX_OPERANDS or len(first.steps + second.steps) > MAX_STEPS:
        return None
    builder = BodyBuilder([*lead, *map(format_of, operands)])
    number = {x: len(lead) + i for i, x in enumerate(operands)}
    number[producer.result] = builder.inline(first, [*range(len(lead)), *(number[x] for x in own)])
    body = builder.finish(builder.inline(second, [number[x] for x in consumer.inputs]))
    fused = producer.rebuilt([*main, *operands], body.result, body)
    fused.location = program.location(program.node_names(producer, consumer))
    Rewriter.replace_op(consumer, fused)
    Rewriter.erase_op(producer)
    return fused
