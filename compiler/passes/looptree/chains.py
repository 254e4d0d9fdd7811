"""Chains of nests that can run band by band: how they link, and how they are posed to Shoehorn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.dialects.looptree.operator import Operator
from accc.passes.looptree.tiling_problem import Posed, Poser
from accc.scheduling.bands import Link
from accc.scheduling.shoehorn import Problem
from accc.scheduling.shoehorn.fusion import Member
from accc.targets.npu.bands import axis_walked, link_between
from accc.targets.npu.chip import Chip

NestPoser = Callable[[lt.NestOp, AbstractSet[SSAValue | None]], Posed]


def poser(chip: Chip, operators: Mapping[lt.NestOp, Operator]) -> NestPoser:
    """Poses a nest with some tensors on chip, once for all the chains that it is in."""
    own = {nest: (Poser(x, chip), frozenset(nest.tensors)) for nest, x in operators.items()}
    known: dict[Problem, Problem] = {}

    @cache
    def posed(nest: lt.NestOp, held: frozenset[SSAValue]) -> Posed:
        found = own[nest][0](held, nest.outputs[0] in held)
        # Equal problems become one object, since the searches compare them over and over.
        return replace(found, problem=known.setdefault(found.problem, found.problem))

    return lambda nest, on_chip: posed(nest, own[nest][1].intersection(on_chip))


@dataclass(frozen=True)
class Chain:
    """Untiled nests, of which each reads the one before, and alone does."""

    nests: Sequence[lt.NestOp]
    operators: Sequence[Operator]

    def cuts(self) -> Iterator[list[tuple[str, Link | None]]]:
        """Each way to cut it into bands: every member's dimension, and link to the one before."""
        links = pairwise(self.nests)
        is_line = all(a.outputs[0].has_one_use() and a.outputs[0] in b.sources for a, b in links)
        for dim in self.operators[-1].dims if is_line else ():
            cut: list[tuple[str, Link | None]] = []
            for i, operator in reversed(list(enumerate(self.operators))):
                reads = (*operator.inputs, *operator.epilogue_operands)
                if any(dim in x.dims and axis_walked(x, dim) is None for x in reads):
                    break
                if i == 0:
                    yield [(dim, None), *cut]
                    break
                (read,) = (x for x in reads if x.source is self.nests[i - 1].outputs[0])
                found = link_between(self.operators[i - 1].output, read, dim, operator.extents)
                if found is None:
                    break
                cut, dim = [(dim, found[1]), *cut], found[0]

    def posed(self, resident: AbstractSet[SSAValue], pose: NestPoser) -> list[Posed]:
        on_chip = {*resident, *(nest.outputs[0] for nest in self.nests[:-1])}
        return [pose(nest, on_chip) for nest in self.nests]

    @cached_property
    def _sizes(self) -> list[int]:
        return [0, *(bytes_of(nest.outputs[0]) for nest in self.nests)]

    def members(
        self, posed: Sequence[Posed], cut: Sequence[tuple[str, Link | None]]
    ) -> tuple[Member, ...]:
        return tuple(
            Member(x.problem, dim, link, size // link.rows if link else 0)
            for x, (dim, link), size in zip(posed, cut, self._sizes, strict=False)
        )
