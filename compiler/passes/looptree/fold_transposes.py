"""looptree-fold-transposes"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator


@dataclass(frozen=True)
class FoldTransposesPass(ModulePass):
    """Remove nests that only transpose, by changing the views of their readers or of their writer.

    A model that was exported with its channels last then runs in that layout without a copy.
    """

    name = "looptree-fold-transposes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        while transposes := [x for x in block.ops if (y := read_operator(x)) and _permutation(y)]:
            # A nest that an earlier fold replaced has its turn in the next round.
            if not sum(_fold(nest) for nest in transposes if nest.parent is not None):
                break


def _fold(nest: Operation) -> bool:
    operator = read_operator(nest)
    order = _permutation(operator) if operator else None
    assert operator is not None and order is not None
    return _into_readers(nest, operator, order) or _into_writer(nest, operator, order)


def _permutation(operator: Operator) -> list[int] | None:
    """For each axis that a transposition reads, the axis that it writes. Unit axes are left out."""
    if operator.function or len(operator.epilogue_operands) != 1 or operator.body.steps:
        return None
    read, written = (_moving(access) for access in (operator.epilogue_operands[0], operator.output))
    whole = read.items() == written.items() == operator.dims.items()
    if (
        not whole
        or operator.epilogue_operands[0].lookups
        or operator.epilogue_operands[0].fill is not None
    ):
        return None
    return [list(written).index(dim) for dim in read]


def _moving(access: Access) -> dict[str | None, int]:
    pairs = zip(access.indices, access.shape, strict=True)
    return {index.variable: size for index, size in pairs if size > 1 or index.terms}


def _regrouped(access: Access, sizes: Sequence[int], order: Sequence[int]) -> Access | None:
    """`access` once the axes of these sizes are in `order`, if none of its own straddles two."""
    groups: list[list[int]] = [[] for _ in sizes]
    number = 0
    for axis, size in enumerate(access.shape):
        if size > 1 and prod(access.shape[i] for i in groups[number]) == sizes[number]:
            number += 1
        groups[number].append(axis)
        if sizes[number] % prod(access.shape[i] for i in groups[number]):
            return None
    return access.permuted([axis for number in order for axis in groups[number]])


def _into_readers(nest: Operation, operator: Operator, order: Sequence[int]) -> bool:
    result, sizes = nest.results[0], list(_moving(operator.output).values())
    users = [x.operation.nest if isinstance(x.operation, lt.ViewOp) else None for x in result.uses]
    for user in users:
        if user is None or (reader := read_operator(user)) is None:
            return False
        for access in reader.inputs + reader.epilogue_operands:
            if access.lookups or (access.source is result and not _regrouped(access, sizes, order)):
                return False

    def moved(access: Access) -> Access:
        new = _regrouped(access, sizes, order) if access.source is result else None
        return replace(new, source=operator.epilogue_operands[0].source) if new else access

    for user in dict.fromkeys(filter(None, users)):
        reader = read_operator(user)  # again, since its sources may be new
        assert reader is not None
        Rewriter.replace_op(user, build_untiled(reader.map_accesses(moved)))
    Rewriter.erase_op(nest)
    return True


def _into_writer(nest: Operation, operator: Operator, order: Sequence[int]) -> bool:
    source = operator.epilogue_operands[0].source
    if source is None or not isinstance(owner := source.owner, Operation):
        return False
    if (writer := read_operator(owner)) is None or not source.has_one_use():
        return False
    inverse = sorted(range(len(order)), key=order.__getitem__)
    output = _regrouped(
        writer.output, list(_moving(operator.epilogue_operands[0]).values()), inverse
    )
    if output is None:
        return False
    location = program.location(program.node_names(owner, nest))
    new = replace(writer, output=output, result_type=operator.result_type, location=location)
    Rewriter.replace_op(nest, build_untiled(new))
    Rewriter.erase_op(owner)
    return True
