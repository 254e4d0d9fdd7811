"""accel-fold-copies"""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import program
from accc.dialects.looptree import views
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator


@dataclass(frozen=True)
class FoldCopiesPass(ModulePass):
    """Remove the transposes and slices around products and attention, where DMA can read or write
    their tiles in place, as boxes."""

    name = "accel-fold-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for fold in (_into_consumers, _into_producer):
            for nest in list(program.main_block(op).ops)[:: -1 if fold is _into_consumers else 1]:
                copy = read_operator(nest) if nest.parent else None
                if copy and copy.is_copy and _is_box(copy.epilogue_operands[0]):
                    fold(nest, copy)


def _is_box(access: Access) -> bool:
    """Whether each of its dimensions has an axis to itself."""
    terms = [term for index in access.indices for term in index.terms]
    plain = all(index.is_linear and len(index.terms) < 2 for index in access.indices)
    return plain and len(dict(terms)) == len(terms) and access.fill is None and not access.lookups


def _is_product(operator: Operator) -> bool:
    return program.note(operator, program.KIND) in ("matmul", "attention")


def _into_consumers(nest: Operation, copy: Operator) -> None:
    result, moved = nest.results[0], dict[Operation, dict[Access, Access]]()
    for user, consumer in (views.consumers_of(result) or {}).items():
        for access in views.reads_of(consumer, result):
            found = views.through(access, consumer.extents, copy, copy.epilogue_operands[0])
            if not (found and _is_box(access) and _is_box(found) and _is_product(consumer)):
                return
            moved.setdefault(user, {})[access] = found
    for user, accesses in moved.items():
        again = read_operator(user)  # its other sources may be new
        assert again is not None
        new = again.map_accesses(lambda x, own=accesses: own.get(x, x))  # type: ignore[misc]
        Rewriter.replace_op(user, build_untiled(new))
    if moved:
        Rewriter.erase_op(nest)


def _into_producer(nest: Operation, copy: Operator) -> None:
    (read,) = copy.epilogue_operands
    producer = views.producer_of(read.source)
    if not (read.source and read.source.has_one_use() and producer and _is_product(producer)):
        return
    extents, owner = producer.extents, read.source.owner
    point = views.point_at(read, copy.dims, views.offset(producer.output, extents), extents)
    output = point and views.simplified(copy.output.substitute(point, extents), extents)
    if output and _is_box(output) and isinstance(owner, Operation):
        location = program.location(program.node_names(owner, nest))
        new = replace(producer, output=output, result_type=copy.result_type, location=location)
        Rewriter.replace_op(nest, build_untiled(new))
        Rewriter.erase_op(owner)
