"""nn-widen-float8"""

from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import element_type, format_of, shape_of, tensor_type
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.nn.expression import Scalar
from accc.dialects.nn.masks import factors
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import FLOAT8
from accc.runtime.scalar import Body, BodyBuilder

_CARRIER = "float16"


@dataclass(frozen=True)
class WidenFloat8Pass(ModulePass):
    """Hold float8 tensors in float16, which has all their values, and round to them by arithmetic.

    If the target `multiplies` float8, and the program has such a product, only outputs are widened.
    """

    name = "nn-widen-float8"
    multiplies: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function, weights = program.main_function(op), weights_of(ctx, op)
        block = function.body.block
        ops = [each for each in block.ops if isinstance(each, nn.TensorOp | nn.WeightOp)]
        products = (factors(each) for each in ops if isinstance(each, nn.TensorOp))
        if self.multiplies and any(format_of(x) == FLOAT8 for pair in products for x in pair):
            assert block.last_op is not None
            b = NnBuilder(InsertPoint.before(block.last_op), weights)
            block.last_op.operands = [
                b.materialise(b.cast(x, _widened(format_of(x)))) for x in block.last_op.operands
            ]
        else:
            for x in [x for x in block.args if format_of(x) == FLOAT8]:
                Rewriter.replace_value_with_new_type(x, tensor_type(shape_of(x), _CARRIER))
            for each in ops:
                _widen(each, weights)
        function.update_function_type()


def _widened(format: str) -> str:
    return _CARRIER if format == FLOAT8 else format


def _widen(op: nn.TensorOp | nn.WeightOp, weights: Weights) -> None:
    format = format_of(op.result)
    if isinstance(op, nn.WeightOp):
        if format == FLOAT8:
            Rewriter.replace_op(op, weights.add(weights.of(op).astype(np.float16)))
    elif FLOAT8 in (format, *(body.formats if (body := op.scalar_body) else ())):
        new = op.rebuilt(op.operands, _widened(format), body and _emulated(body))
        if op.plain_attributes.get("accumulator") == FLOAT8:
            new.properties["accumulator"] = element_type(_CARRIER)
        Rewriter.replace_op(op, new)


def _emulated(body: Body) -> Body:
    # Its ml_dtypes takes a second to import, which most programs can spare.
    from accc.dialects.nn.small_floats import rounded_to

    builder = BodyBuilder([*map(_widened, body.arguments)])
    values = list(range(len(body.arguments)))
    for step in body.steps:
        operands = tuple(values[i] for i in step.operands)
        if (step.function, step.format) == ("cast", FLOAT8):
            x = rounded_to(FLOAT8, Scalar(builder, operands[0]).to("float32"))
            values.append(x.to(_CARRIER).number)
        else:
            values.append(
                builder.add(replace(step, format=_widened(step.format), operands=operands))
            )
    return builder.finish(values[-1])
