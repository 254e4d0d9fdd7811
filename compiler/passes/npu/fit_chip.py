"""accel-fit-chip"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.evaluation import tensor_ops
from accc.dialects.nn.scalar import to_region
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.lowering import check_product
from accc.runtime.npu.isa.requantisation import Unsupported, check_formats, requantisation

# What a note on formats says of a layer's sums, and not of its result.
_OF_SUMS = "weights", "accumulator"


@dataclass(frozen=True)
class FitChipPass(ModulePass):
    """Mark each op that the generated chip has no commands for to run on the host, and say why.

    If only its epilogue is at fault, the chip computes the sums and the host the rest, to the same
    bits.
    """

    name = "accel-fit-chip"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in list(tensor_ops(op)):
            if program.HOST in each.attributes or isinstance(each, nn.ReshapeOp):
                continue
            culprit = each
            try:
                _check(each)
                if isinstance(each, nn.AccumulatingOp):
                    try:
                        requantisation(each.full_epilogue)
                    except Unsupported:
                        culprit = _split(each)
                        raise
            except Unsupported as error:
                culprit.attributes[program.HOST] = StringAttr(f"the chip {error}")


def _check(op: nn.TensorOp) -> None:
    """All but an epilogue."""
    shapes = [shape_of(x) for x in (op.result, *op.operands)]
    if max(sum(n > 1 for n in shape) for shape in shapes) > encoding.VECTOR_LOOPS:
        raise Unsupported(f"walks at most {encoding.VECTOR_LOOPS} axes")
    if isinstance(op, nn.ConvOp | nn.PoolOp) and len(shapes[0]) > 2 + encoding.ARRAY_GUARDS:
        raise Unsupported(f"slides windows over at most {encoding.ARRAY_GUARDS} axes")
    if isinstance(op, nn.ConvOp | nn.MatmulOp):
        first, second = map(format_of, op.main_operands)
        check_product(first, second, format_of(op.accumulator))
    elif isinstance(op, nn.PoolOp | nn.ReduceOp):
        check_formats([format_of(op.input), format_of(op.accumulator)])
        if op.function.data not in encoding.FUNCTIONS:
            raise Unsupported(f"cannot reduce by {op.function.data}")
    elif isinstance(op, nn.ElementwiseOp):
        requantisation(op.full_body)
    else:
        check_formats([format_of(op.result)])
    if isinstance(op, nn.ConcatOp) and len(op.inputs) > encoding.OPERANDS:
        raise Unsupported(f"reads at most {encoding.OPERANDS} operands")
    if isinstance(op, nn.PadOp):
        rank, pads = len(shapes[0]), op.pads.data
        if sum(map(any, zip(pads[:rank], pads[rank:], strict=True))) > encoding.VECTOR_GUARDS:
            raise Unsupported(f"pads at most {encoding.VECTOR_GUARDS} axes")


def _split(op: nn.AccumulatingOp) -> nn.TensorOp:
    """Gives the epilogue, as an op of its own."""
    sums = op.rebuilt(op.main_operands, format_of(op.accumulator), None)
    inputs, body = [sums.result, *op.epilogue_operands], to_region(op.full_epilogue)
    epilogue = nn.ElementwiseOp.make([op.result.type], [body], inputs=inputs)
    epilogue.location = op.location
    if notes := program.note(op, program.FORMATS):
        for part in (sums, epilogue):
            own = {key: x for key, x in notes.items() if (key in _OF_SUMS) == (part is sums)}
            part.attributes[program.FORMATS] = program.to_attribute(own)
    Rewriter.replace_op(op, [sums, epilogue])
    return epilogue
