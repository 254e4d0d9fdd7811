"""Moves a tensor into a part of a wider one, by changing the views of its consumers."""

from collections.abc import Collection
from dataclasses import replace

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree import views
from accc.dialects.looptree.contraction import CHUNK_BYTES
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.looptree.parts import widened
from accc.runtime.formats import width
from accc.targets.cuda.notes import is_direct_sparse


def can_move(tensor: SSAValue, part: lt.Part, ignored: Collection[Operation] = ()) -> bool:
    """Whether all but the `ignored` nests could read it there, in vectors as wide as before."""
    consumers = views.consumers_of(tensor)
    if consumers is None or any(n * width(format_of(tensor)) % CHUNK_BYTES for n in part):
        return False
    return all(
        not is_direct_sparse(consumer) and widened(access, consumer.extents, part)
        for nest, consumer in consumers.items()
        if nest not in ignored
        for access in views.reads_of(consumer, tensor)
    )


def move(
    tensor: SSAValue, wide: SSAValue, part: lt.Part, ignored: Collection[Operation] = ()
) -> None:
    """The consumers of `tensor` read this part of `wide` instead."""
    for nest in dict.fromkeys(use.operation.parent_op() for use in list(tensor.uses)):
        if nest is not None and nest not in ignored:
            consumer = read_operator(nest)
            assert consumer is not None
            Rewriter.replace_op(nest, build_untiled(_reading(consumer, tensor, wide, part)))


def _reading(consumer: Operator, tensor: SSAValue, wide: SSAValue, part: lt.Part) -> Operator:
    def moved(access: Access) -> Access:
        found = widened(access, consumer.extents, part) if access.source is tensor else None
        return replace(found, source=wide) if found else access

    return consumer.map_accesses(moved)
