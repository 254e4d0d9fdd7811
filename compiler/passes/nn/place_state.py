"""nn-place-state"""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.runtime.formats import FLOATS


@dataclass(frozen=True)
class PlaceStatePass(ModulePass):
    """Keep state in the format that it is computed in, and not convert it in every run.

    With `whole`, a cache's output is the cache joined to its new entries, so that those can be
    computed in place.
    """

    name = "nn-place-state"
    whole: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function, block = program.main_function(op), program.main_block(op)
        end = block.last_op
        assert end is not None
        for argument, position, axis in list(program.state_of(op)):
            old, new = _narrowed(argument, end.operands[position])
            joins = _joins(old, new, axis if self.whole else None)
            end.operands[position] = next(joins, new)
        program.erase_unused(block)
        function.update_function_type()


def _is_conversion(op: object) -> bool:
    if not isinstance(op, nn.ElementwiseOp) or shape_of(op.inputs[0]) != shape_of(op.result):
        return False
    body = op.full_body
    return [x.function for x in body.steps] == ["cast"] and set(body.formats) <= set(FLOATS)


def _narrowed(old: SSAValue, new: SSAValue) -> tuple[SSAValue, SSAValue]:
    """Both without their conversions, if those are to and from one format."""
    users = [use.operation for use in old.uses]
    if not users or not all(map(_is_conversion, (*users, new.owner))):
        return old, new
    assert isinstance(new.owner, nn.ElementwiseOp)
    format = format_of(new.owner.inputs[0])
    if any(format_of(user.results[0]) != format for user in users):
        return old, new
    narrow = Rewriter.replace_value_with_new_type(old, tensor_type(shape_of(old), format))
    for user in users:
        Rewriter.replace_op(user, [], [narrow])
    return narrow, new.owner.inputs[0]


def _joins(old: SSAValue, new: SSAValue, axis: int | None) -> Iterator[SSAValue]:
    for user in (use.operation for use in old.uses):
        if isinstance(user, nn.ConcatOp) and (*user.inputs, user.axis.data) == (old, new, axis):
            yield user.result
