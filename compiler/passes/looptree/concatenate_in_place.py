"""looptree-concatenate-in-place"""

from collections.abc import Container
from dataclasses import dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.concatenation import concatenation
from accc.dialects.looptree.operator import Operator, build_untiled, read_operator
from accc.dialects.looptree.parts import widened
from accc.dialects.nn.builder import MAX_OPERANDS
from accc.passes.looptree.moving import can_move, move
from accc.runtime.scalar import Body

_LARGE = 1 << 22


@dataclass(frozen=True)
class ConcatenateInPlacePass(ModulePass):
    """Let the producers of a concatenation's parts write them where they belong.

    Other consumers of a part then read it there. A part that cannot move, such as a weight, is
    copied. A concatenation stays if several such parts would be most of it.
    """

    name = "looptree-concatenate-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # From the end, so that one which is a part of another has its place by then.
        nest = program.main_block(op).last_op
        caches = {argument for argument, _, axis in program.state_of(op) if axis is not None}
        while nest is not None:
            operator = read_operator(nest)
            nest = ((operator and _join(nest, operator, caches)) or nest).prev_op


def _join(nest: Operation, operator: Operator, caches: Container[object]) -> lt.JoinOp | None:
    pieces = _pieces(nest, operator)
    lengths = [part.stop - part.start for _, part in pieces]
    # The steps of a recurrence share their kernels, unless each writes to a place of its own.
    stacks = len(lengths) == MAX_OPERANDS and len({*lengths}) == 1
    if stacks and prod(operator.dims.values()) < _LARGE:
        return None
    movable = [_is_movable(nest, operator, copy, part) for copy, part in pieces]
    saved = sum(n for n, moves in zip(lengths, movable, strict=True) if moves)
    if pieces and operator.epilogue_operands[0].source in caches:  # its copy goes away later
        saved += lengths[0]
    if not saved or (movable.count(False) > 1 and 2 * saved < sum(lengths)):
        return None
    join = lt.JoinOp.make([operator.result_type])
    for number, ((copy, part), moves) in enumerate(zip(pieces, movable, strict=True)):
        current = read_operator(nest)  # moving one part rebuilds its consumers, which may be others
        assert current is not None
        read = replace(copy.epilogue_operands[0], source=current.epilogue_operands[number].source)
        tensor, producer = read.source, views.producer_of(read.source)
        if moves:
            assert tensor is not None and producer is not None
            assert isinstance(tensor.owner, Operation)
            output = widened(producer.output, producer.extents, part)
            assert output is not None
            new = build_untiled(replace(producer, output=output, result_type=operator.result_type))
            Rewriter.insert_op(new, InsertPoint.before(tensor.owner))
            move(tensor, new.outputs[0], part, [nest])
        else:
            new = build_untiled(replace(copy, epilogue_operands=(read,)))
            Rewriter.insert_op(new, InsertPoint.before(nest))
        join.operands = [*join.operands, new.outputs[0]]
    join.location, last = nest.location, read_operator(nest)
    assert last is not None
    sources = (x.source for x, moves in zip(last.epilogue_operands, movable, strict=True) if moves)
    stale = [x for x in sources if x is not None]
    Rewriter.replace_op(nest, join)
    for owner in (x.owner for x in stale):
        assert isinstance(owner, Operation)
        Rewriter.erase_op(owner)
    return join


def _pieces(nest: Operation, operator: Operator) -> list[tuple[Operator, lt.Part]]:
    """A copy for each part of a concatenation, and where that lies in the result."""
    if (found := concatenation(operator)) is None:
        return []
    dim, position = found.dim, views.offset(operator.output, operator.extents)
    stride, whole = position.coefficient(dim), operator.dims[dim] * position.coefficient(dim)
    assert isinstance(nest, lt.NestOp)
    own = lt.written_part(nest.outputs[0]) or lt.Part(whole, 0, whole)
    if not position.is_linear or stride <= 0 or own.stop - own.start != whole:
        return []
    pieces = []
    for access, start, length in zip(found.parts, found.starts, found.lengths, strict=True):
        copy = replace(
            operator, epilogue_operands=(replace(access, fill=None),), body=Body((access.format,))
        ).reindexed({**operator.dims, dim: length}, {}, {dim: Index.of(dim) + start})
        first = own.start + start * stride
        part = lt.Part(own.period, first, first + length * stride)
        if lt.part_of(copy.output.shape, copy.output.indices, copy.extents) != part:
            return []
        pieces.append((copy.without_unit_dims(), part))
    return pieces


def _is_movable(nest: Operation, whole: Operator, copy: Operator, part: lt.Part) -> bool:
    """Whether the copy would find each element where it is to go."""
    (read,), extents = copy.epilogue_operands, copy.extents
    producer = views.producer_of(read.source)
    if read.source is None or producer is None:
        return False
    there, written = widened(read, extents, part), widened(producer.output, producer.extents, part)
    return (
        there is not None
        and written is not None
        and views.offset(there, extents) == views.offset(copy.output, extents)
        and lt.part_of(written.shape, written.indices, producer.extents) == part
        and prod(read.shape) == prod(extents.values())
        and len(views.reads_of(whole, read.source)) == 1
        and can_move(read.source, part, [nest])
    )
