"""Which concatenations can be left to their producers, who write the parts where they belong."""

from math import prod

from xdsl.ir import Block, SSAValue

from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import shape_of
from accc.dialects.looptree.concatenation import concatenation
from accc.dialects.looptree.operator import read_operator
from accc.dialects.looptree.views import offset


def joinable(block: Block) -> dict[lt.NestOp, list[SSAValue]]:
    """The concatenations whose parts lie end to end, with those parts. Each has one place only."""
    found: dict[lt.NestOp, list[SSAValue]] = {}
    taken: set[SSAValue] = set()
    for nest in block.ops:
        operator = read_operator(nest)
        if not (isinstance(nest, lt.NestOp) and operator and (whole := concatenation(operator))):
            continue
        parts, extents = [x.source for x in whole.parts if x.source], operator.extents
        written = offset(operator.output, extents)
        stride = written.coefficient(whole.dim)
        in_line = stride * extents[whole.dim] == prod(shape_of(nest.outputs[0])) and all(
            offset(part, extents) + start * stride == written
            and prod(part.shape) == length * stride
            for part, start, length in zip(whole.parts, whole.starts, whole.lengths, strict=True)
        )
        computed = all(isinstance(x.owner, lt.NestOp) for x in parts)
        plain = not any(map(accel.order_of, nest.tensors))
        if in_line and computed and plain and len({*parts} - taken) == len(parts):
            found[nest] = parts
            taken.update(parts)
    return found
