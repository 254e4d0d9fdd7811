"""looptree-fold-transposes"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import program
from accc.dialects.looptree import views
from accc.dialects.looptree.contraction import (
    is_chunked,
    matrix_roles,
    storage_order,
    suits_attention,
)
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.weights import weights_of
from accc.passes.looptree.fuse_epilogues import into_producer
from accc.passes.looptree.rolls import as_roll

_VECTOR = 8
_TMA_RANK = 5


@dataclass(frozen=True)
class FoldTransposesPass(ModulePass):
    """Remove nests that only move data, by changing the views of their consumers or their producer.

    Those are transposes, slices, broadcasts, padding and rolls. A model that was exported with its
    channels last then runs in that layout without a copy, and attention reads its heads where the
    projection wrote them.
    """

    name = "looptree-fold-transposes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, changed = program.main_block(op), True
        for nest in list(block.ops):
            operator = read_operator(nest)
            if operator and (roll := as_roll(nest, operator, weights_of(ctx, op))):
                Rewriter.replace_op(nest, build_untiled(roll))
        program.erase_unused(block)
        while changed:  # A nest that an earlier fold replaced has its turn in the next round.
            changed = False
            for nest in list(block.ops):
                if nest.parent and (operator := read_operator(nest)) and operator.is_copy:
                    changed |= _fold(nest, operator)


def _fold(nest: Operation, copy: Operator) -> bool:
    """A view with divisions cannot be merged any further, so it is the last choice."""
    return (
        _into_consumers(nest, copy, linear=True)
        or into_producer(nest) is not None
        or _into_consumers(nest, copy, linear=False)
    )


def _into_consumers(nest: Operation, copy: Operator, linear: bool) -> bool:
    consumers = views.consumers_of(nest.results[0])
    if consumers is None or not all(_reading(x, nest, copy, linear) for x in consumers.values()):
        return False
    for user in consumers:
        consumer = read_operator(user)  # again, since its other sources may be new
        new = consumer and _reading(consumer, nest, copy, linear)
        assert new is not None
        Rewriter.replace_op(user, build_untiled(new))
    Rewriter.erase_op(nest)
    return True


def _reading(old: Operator, nest: Operation, copy: Operator, linear: bool) -> Operator | None:
    """A consumer of the copy, which reads its source instead."""
    moved: dict[Access, Access] = {}
    for access in views.reads_of(old, nest.results[0]):
        found = views.through(access, old.extents, copy, copy.epilogue_operands[0])
        # A leaf folds only the dimensions that its tiles have.
        if found is None or (access.dims - found.dims) & old.reductions.keys():
            return None
        moved[access] = found
    new = old.map_accesses(lambda x: moved.get(x, x))
    places = [i for i, x in enumerate(_accesses(old)) if x in moved]
    if new.softmax:  # its heads may be any number of dimensions
        split = views.without_divisions(new)
        if all(split.extents[x] == new.extents[x] for x in "ijde") and _fits_tma(split):
            new = split
    changed = [_accesses(new)[i] for i in places]
    if linear and (old.is_copy or _are_linear(moved)) and not _are_linear(changed):
        return None
    return new if all(_suits(x, old, new) for x in changed) else None


def _accesses(operator: Operator) -> tuple[Access, ...]:
    return operator.inputs + operator.epilogue_operands


def _are_linear(accesses: Iterable[Access]) -> bool:
    return all(index.is_linear for access in accesses for index in access.indices)


def _fits_tma(attention: Operator) -> bool:
    return all(len(x.dims) <= _TMA_RANK for x in attention.inputs[:3])


def _suits(access: Access, old: Operator, new: Operator) -> bool:
    """Whether a nest's kernel is as fast with this view as with a copy."""
    linear = _are_linear([access])
    if access not in new.inputs:
        dim = next(reversed(storage_order(new)), None)
        return (
            linear
            or dim not in access.dims
            or (dim is not None and views.is_contiguous(access, dim, _VECTOR, new.extents))
        )
    if new.softmax:
        pairs = zip(new.inputs, "dde", strict=False)
        return linear and all(suits_attention(x, dim, new) for x, dim in pairs if x == access)
    if (before := matrix_roles(old)) is None:
        return linear
    after = matrix_roles(new)
    if not (linear and after and after.depth == before.depth):
        return False
    # A product's operand that is not in chunks is packed, and with all of its tensor.
    points = prod(new.extents[dim] for dim in access.dims)
    whole = all(x.terms or n == 1 for x, n in zip(access.indices, access.shape, strict=True))
    return {*after.columns} >= {*before.columns} and (
        (whole and 2 * points >= prod(access.shape))
        or is_chunked(new, access, after.depth)
        or _is_rotated_later(access, new)
    )


def _is_rotated_later(access: Access, product: Operator) -> bool:
    """A convolution's computed input gets its channels last."""
    computed = views.producer_of(access.source) is not None
    return computed and program.note(product, program.KIND) == "conv"
