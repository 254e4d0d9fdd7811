"""looptree-cache-in-place"""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import shape_of
from accc.dialects.looptree import views
from accc.dialects.looptree.operator import read_operator
from accc.dialects.looptree.parts import widened


@dataclass(frozen=True)
class CacheInPlacePass(ModulePass):
    """Give a cache room for its new entries, in place of copying it into their concatenation."""

    name = "looptree-cache-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        returned = program.returned(program.main_block(op))
        for cache, position, _ in [x for x in program.state_of(op) if x[2] is not None]:
            join, view = returned[position].owner, cache.get_user_of_unique_use()
            if isinstance(join, lt.JoinOp) and isinstance(view, lt.ViewOp):
                nest, first = view.nest, join.parts[0]
                if first.owner is nest and first.has_one_use() and _only_copies(cache, first):
                    whole = Rewriter.replace_value_with_new_type(cache, join.result.type)
                    Rewriter.replace_op(nest, [], [whole])
        program.main_function(op).update_function_type()


def _only_copies(cache: SSAValue, result: SSAValue) -> bool:
    """Whether each element goes where it would be if the cache were as long as the result."""
    copy, part = read_operator(result.owner), lt.written_part(result)  # type: ignore[arg-type]
    if copy is None or part is None or copy.function or not copy.body.is_identity:
        return False
    there = widened(copy.epilogue_operands[0], copy.extents, part)
    return (
        there is not None
        and prod(shape_of(cache)) == prod(copy.extents.values())
        and views.offset(there, copy.extents) == views.offset(copy.output, copy.extents)
    )
