"""Scalar bodies in the IR, and their translation to and from `Body`."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl import irdl
from xdsl.ir import Block, Region, SSAValue
from xdsl.traits import IsTerminator, Pure

from accc.dialects.attributes import NumberAttr, WordAttr, element_type, format_of
from accc.dialects.syntax import ClauseOp, require
from accc.runtime.formats import FLOATS, identity, parse_number
from accc.runtime.scalar import Body, BodyBuilder, Step, type_error


def verify_number(number: NumberAttr, format: str) -> None:
    value = parse_number(number.data)
    fits = format in FLOATS or (
        isinstance(value, int) and identity("max", format) <= value <= identity("min", format)
    )
    require(fits, f"{number.data} is not a value of {format}")


@irdl.irdl_op_definition
class LiteralOp(ClauseOp):
    """A scalar constant."""

    name = "nn.literal"
    value = irdl.prop_def(NumberAttr)
    result = irdl.result_def()
    traits = irdl.traits_def(Pure())
    SYNTAX: ClassVar[str] = "$value"

    def verify_(self) -> None:
        verify_number(self.value, format_of(self.result))


@irdl.irdl_op_definition
class ScalarOp(ClauseOp):
    """A scalar function, such as `add`, `exp`, `select` or `cast`."""

    name = "nn.scalar"
    function = irdl.prop_def(WordAttr)
    inputs = irdl.var_operand_def()
    result = irdl.result_def()
    traits = irdl.traits_def(Pure())
    SYNTAX: ClassVar[str] = "$function | $inputs"

    def verify_(self) -> None:
        formats = [format_of(x) for x in self.inputs]
        problem = type_error(self.function.data, formats, format_of(self.result))
        require(problem is None, str(problem))


@irdl.irdl_op_definition
class YieldOp(ClauseOp):
    """The result of a scalar body."""

    name = "nn.yield"
    value = irdl.operand_def()
    traits = irdl.traits_def(IsTerminator())
    SYNTAX: ClassVar[str] = "$value"


def to_region(body: Body) -> Region:
    block = Block(arg_types=[element_type(format) for format in body.arguments])
    values: list[SSAValue] = list(block.args)
    for step in body.steps:
        types = [element_type(step.format)]
        op = (
            LiteralOp.make(types, value=step.literal)
            if step.function == "literal"
            else ScalarOp.make(
                types, function=step.function, inputs=[values[i] for i in step.operands]
            )
        )
        block.add_op(op)
        values.append(op.results[0])
    block.add_op(YieldOp.make(value=values[-1]))
    return Region(block)


def to_body(region: Region) -> Body:
    block = region.block
    builder = BodyBuilder([format_of(argument) for argument in block.args])
    numbers: dict[SSAValue, int] = {argument: argument.index for argument in block.args}
    for op in block.ops:
        require(all(x in numbers for x in op.operands), "a scalar body uses only its own values")
        operands = tuple(numbers[x] for x in op.operands)
        if isinstance(op, LiteralOp):
            numbers[op.result] = builder.add(
                Step("literal", format_of(op.result), (), op.value.data)
            )
        elif isinstance(op, ScalarOp):
            numbers[op.result] = builder.add(Step(op.function.data, format_of(op.result), operands))
        else:
            require(isinstance(op, YieldOp), f"{op.name} cannot be in a scalar body")
    require(isinstance(block.last_op, YieldOp), "a scalar body ends in nn.yield")
    assert block.last_op is not None
    return builder.finish(numbers[block.last_op.operands[0]])


def verify_body(region: Region, arguments: Sequence[str], result: str) -> None:
    def spelled(*formats: str) -> str:
        return ", ".join(str(element_type(format)) for format in formats)

    body = to_body(region)
    require(
        body.arguments == tuple(arguments),
        f"the body must take ({spelled(*arguments)}), not ({spelled(*body.arguments)})",
    )
    require(
        body.result == result, f"the body must yield {spelled(result)}, not {spelled(body.result)}"
    )
