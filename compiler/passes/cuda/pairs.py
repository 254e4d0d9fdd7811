"""Two layers that become one nest, since only the second reads the first one's result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.ir import Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import Access, NestBuilder, Operator, initial_value
from accc.dialects.nn.scalar import to_region
from accc.passes.cuda.matrix import moved_bytes, result_bytes
from accc.runtime.scalar import Body, Step


@dataclass(frozen=True)
class Pair:
    """A dimension that both operators have is the same in both."""

    nests: tuple[Operation, Operation]
    first: Operator
    second: Operator

    @property
    def link(self) -> SSAValue:
        return self.nests[0].results[0]

    @property
    def extents(self) -> dict[str, int]:
        return self.first.extents | self.second.extents

    @cached_property
    def moved(self) -> int:
        """The bytes of all tensors but the link."""
        return moved_bytes(self.first) + moved_bytes(self.second) - 2 * result_bytes(self.first)


class PairBuilder(NestBuilder):
    """The nest has the second operator's output, and a view of all else that the two read."""

    def __init__(self, pair: Pair, threads: int) -> None:
        first, second = pair.first, pair.second
        accesses = [x for y in (first, second) for x in y.inputs + y.epilogue_operands]
        macs = sum(program.note(x, program.MACS) or 0 for x in pair.nests)
        whole = replace(
            second,
            reductions={**second.reductions, **first.reductions},
            inputs=(),
            epilogue_operands=tuple(
                dict.fromkeys(x for x in accesses if x.source is not pair.link)
            ),
            location=program.location(program.node_names(*pair.nests)),
            attributes={**second.attributes, program.MACS: program.to_attribute(macs)},
        )
        super().__init__(whole, threads)

    def view_of(self, access: Access) -> SSAValue:
        return self.epilogue_operands[self.operator.epilogue_operands.index(access)]

    def mapped(
        self, body: Body, inputs: Sequence[SSAValue], over: Sequence[str], level: str, hint: str
    ) -> SSAValue:
        target = self.buffer(over, level, body.result, hint)
        return self.add(lt.MapOp.make((), [to_region(body)], inputs=inputs, target=target)).target

    def cleared(self, over: Sequence[str], level: str, operator: Operator) -> SSAValue:
        """A new buffer, from which the operator's reduction can start."""
        start = Step("literal", operator.accumulator, literal=initial_value(operator))
        return self.mapped(Body((), (start,)), [], over, level, "sums")
