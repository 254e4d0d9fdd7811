"""looptree-fuse-epilogues"""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import program
from accc.dialects.looptree import views
from accc.dialects.looptree.contraction import fastest_dim, suits_attention
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.nn.builder import MAX_OPERANDS
from accc.passes.nn.fuse import MAX_STEPS
from accc.runtime.formats import BYTES
from accc.runtime.scalar import BodyBuilder

_VECTOR = 8


@dataclass(frozen=True)
class FuseEpiloguesPass(ModulePass):
    """Merge each elementwise nest into the nest that feeds it, across reshapes and transposes."""

    name = "looptree-fuse-epilogues"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for nest in list(program.main_block(op).ops):
            merged: Operation | None = nest
            while merged is not None:
                merged = into_producer(merged)


def into_producer(nest: Operation) -> Operation | None:
    """The nest that replaces an elementwise one and its producer, if there can be one."""
    consumer = read_operator(nest)
    if consumer is None or consumer.function or any(x.lookups for x in consumer.epilogue_operands):
        return None
    found = []
    for access in consumer.epilogue_operands:
        assert access.source is not None
        alone = all(use.operation.parent_op() is nest for use in access.source.uses)
        producer = views.producer_of(access.source) if alone else None
        if producer and (merged := _merged(producer, consumer, access)):
            found.append((access.source.owner, merged))
    if not found:
        return None
    # Elementwise producers go first, since what they give can merge again.
    owner, merged = min(found, key=lambda x: x[1].function is not None)
    assert isinstance(owner, Operation)
    location = program.location(program.node_names(owner, nest))
    Rewriter.replace_op(nest, new := build_untiled(replace(merged, location=location)))
    Rewriter.erase_op(owner)
    return new


def _merged(producer: Operator, consumer: Operator, link: Access) -> Operator | None:
    assert link.source is not None
    extents = producer.extents
    # A concatenation's parts are better written in place, which leaves nothing to merge with.
    if program.note(producer, program.KIND) == "concat" and not consumer.is_copy:
        return None
    point = views.point_at(link, consumer.dims, views.offset(producer.output, extents), extents)
    if point is None or set(views.reads_of(consumer, link.source)) != {link}:
        return None
    moved = {
        x: views.simplified(x.substitute(point, extents), extents)
        for x in (*consumer.epilogue_operands, consumer.output)
        if x != link
    }
    cheap = all(_is_cheap(x, producer) for x in moved.values())
    output = moved.pop(consumer.output)
    # Attention's threads hold few columns of a row, which only quantising makes up for.
    computes = consumer.body.steps and consumer.body.result not in BYTES
    if producer.softmax and (computes or not suits_attention(output, "e", producer)):
        return None
    own, first, second = producer.epilogue_operands, producer.body, consumer.body
    operands = list(dict.fromkeys([*own, *moved.values()]))
    lead = first.arguments[: len(first.arguments) - len(own)]  # the accumulator, if there is one
    if len(lead) + len(operands) > MAX_OPERANDS or len(first.steps + second.steps) > MAX_STEPS:
        return None
    builder = BodyBuilder([*lead, *(x.format for x in operands)])
    number = {x: len(lead) + i for i, x in enumerate(operands)}
    value = builder.inline(first, [*range(len(lead)), *(number[x] for x in own)])
    arguments = [value if x == link else number[moved[x]] for x in consumer.epilogue_operands]
    merged = replace(
        producer,
        epilogue_operands=tuple(operands),
        body=builder.finish(builder.inline(second, arguments)),
        output=output,
        result_type=consumer.result_type,
    )
    if cheap:
        return merged
    # A group norm's channels and positions are one dimension, which its scale needs as two.
    split = merged if producer.function else views.without_divisions(merged)
    accesses = (*split.epilogue_operands, split.output)
    return split if split is not merged and all(_is_cheap(x, split) for x in accesses) else None


def _is_cheap(access: Access, producer: Operator) -> bool:
    """Layouts can be changed to suit a linear view. Any other must keep vectors whole."""
    extents, dim = producer.extents, fastest_dim(producer)
    if access.fill is None and not views.is_inside(access, extents):
        return False
    if all(index.is_linear for index in access.indices) or dim not in access.dims:
        return True
    return dim is not None and views.is_contiguous(access, dim, _VECTOR, extents)
