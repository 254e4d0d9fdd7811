"""Nests that run in lockstep over their rows, such as those of a softmax, a norm or attention.

All have the same outer loops, and only one tile of each tensor between them exists. Unlike a band
of a chain, such a tile may have several consumers.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from xdsl.ir import SSAValue

from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, shape_of
from accc.dialects.looptree.operator import MAC, Access, Operator
from accc.passes.looptree.chains import NestPoser
from accc.passes.looptree.tiling_problem import Posed, pose_load
from accc.scheduling.arena import Block
from accc.scheduling.shoehorn.timed_fusion import Lockstep
from accc.targets.npu.bands import Cut, cut_by, tile_lifetimes
from accc.targets.npu.chip import Chip

_MOST_NESTS = 12


@dataclass(frozen=True)
class Rows:
    """One loop of a group: each nest's dimension, and where it cuts each tensor. That is None for
    one that its nests cut in different places, or not at all."""

    dims: Mapping[lt.NestOp, str]
    cuts: Mapping[SSAValue, Cut | None]
    extent: int

    def joined(self, nest: lt.NestOp, operator: Operator, dim: str | None = None) -> "Rows | None":
        """With an earlier nest, if it can make its result along this loop."""
        if dim is None and (wanted := self.cuts[nest.outputs[0]]):
            made = (d for d in operator.dims if _cut(operator.output, d, operator) == wanted)
            dim = next(made, None)
        if dim is None:
            return None
        cuts = dict(self.cuts)
        for access in (*operator.inputs, *operator.epilogue_operands, operator.output):
            cut = _cut(access, dim, operator)
            if cut is None and dim in access.dims:
                return None
            if access.source is not None:
                cuts[access.source] = cut if cuts.get(access.source, cut) == cut else None
        return Rows({**self.dims, nest: dim}, cuts, self.extent)


@dataclass(frozen=True)
class Way:
    """A group with some `loops`. The `loaded` operands come on chip once for all their consumers.

    `posed` has each nest's problem within one iteration of all loops but the last.
    """

    loops: Sequence[Rows]
    loaded: Sequence[Access]
    posed: Sequence[Posed]
    lockstep: Lockstep


@dataclass(frozen=True)
class Group:
    """Untiled nests in a valid order. Only the last one's result is used outside."""

    nests: Sequence[lt.NestOp]
    operators: Mapping[lt.NestOp, Operator]

    def _reads(self, nest: lt.NestOp) -> tuple[Access, ...]:
        return self.operators[nest].inputs + self.operators[nest].epilogue_operands

    @cached_property
    def shared(self) -> list[SSAValue]:
        """The tensors that several nests read."""
        counts = Counter(x for nest in self.nests for x in nest.sources)
        return [x for x, count in counts.items() if count > 1]

    @cached_property
    def rows(self) -> list[Rows]:
        return [x for dim in self.operators[self.nests[-1]].dims if (x := self._follow(dim))]

    def _follow(self, last: str) -> Rows | None:
        """A dimension of the last nest, if all others can make their results along it."""
        alone = Rows({}, {}, self.operators[self.nests[-1]].dims[last])
        rows = alone.joined(self.nests[-1], self.operators[self.nests[-1]], last)
        for nest in reversed(self.nests[:-1]):
            rows = rows and rows.joined(nest, self.operators[nest])
        return rows

    def ways(self, resident: AbstractSet[SSAValue], pose: NestPoser, chip: Chip) -> Iterator[Way]:
        """With the first few loops, and perhaps the last. A plain chain has none."""
        rows, inner = self.rows if self.shared else [], [x.outputs[0] for x in self.nests[:-1]]
        firsts = [rows[: i + 1] for i in range(len(rows))]
        for loops in firsts + [[*rows[:i], rows[-1]] for i in range(len(rows) - 1)]:
            cut = [x for x in self.shared if all(loop.cuts[x] for loop in loops)]
            staged = [x for x in cut if x not in resident and x not in inner]
            reads = {x.source: x for nest in self.nests for x in self._reads(nest)}
            loaded = [reads[x] for x in staged if self._is_read_whole(x)]
            on_chip = {*resident, *inner, *(x.source for x in loaded)}
            posed, members = [], []
            for access in loaded:
                *outer, band = (load_dim(access, loop) for loop in loops)
                members.append((pose_load(access, band, chip).without(outer), band))
            for nest in self.nests:
                *outer, band = (loop.dims[nest] for loop in loops)
                own = pose(nest, on_chip)
                posed.append(replace(own, problem=own.problem.without(outer)))
                members.append((posed[-1].problem, band))
            repeats = prod(loop.extent for loop in loops[:-1])
            count = repeats * loops[-1].extent
            tiles = tuple(replace(x, size=x.size // count) for x in self._between)
            yield Way(loops, loaded, posed, Lockstep(tuple(members), tiles, repeats))

    @cached_property
    def _between(self) -> list[Block]:
        """The tensors between the nests, each with the turns in which its tile is in use."""
        members = accel.chain_of(self.nests[-1], lambda x: x.owner in self.nests)
        lifetimes = zip(members, tile_lifetimes(members), strict=False)
        return [Block(bytes_of(nest.outputs[0]), *turns) for nest, turns in lifetimes]

    def may_overwrite(self, tensor: SSAValue, way: Way) -> bool:
        """Whether each tile of the result covers just the tile of an operand that is done with."""
        last = self.nests[-1]
        result, operator = last.outputs[0], self.operators[last]
        cuts = (
            (x.cuts.get(tensor), _cut(operator.output, x.dims[last], operator)) for x in way.loops
        )
        return (
            tensor not in last.sources
            and (bytes_of(tensor), prod(shape_of(tensor)))
            == (bytes_of(result), prod(shape_of(result)))
            and all(theirs is not None and theirs == own for theirs, own in cuts)
        )

    def _is_read_whole(self, tensor: SSAValue) -> bool:
        return any(
            prod(self.operators[nest].extents[dim] for dim in x.dims) >= prod(x.shape)
            for nest in self.nests
            for x in self._reads(nest)
            if x.source is tensor
        )


def _cut(access: Access, dim: str, operator: Operator) -> Cut | None:
    found = cut_by(access, dim, operator.extents[dim])
    return found and found[1]


def load_dim(access: Access, loop: Rows) -> str:
    """The dimension of the nest that loads an operand, which has one for each axis of a view."""
    assert access.source is not None
    cuts = [(prod(access.shape[:axis]), size) for axis, size in enumerate(access.shape)]
    cut = loop.cuts[access.source]
    assert cut is not None
    return f"d{cuts.index(cut)}"


def groups_ending_in(
    last: lt.NestOp, operators: Mapping[lt.NestOp, Operator]
) -> Iterator[tuple[tuple[int, ...], Group]]:
    """Ever larger groups, each with the tensors that lead to its nests, as a menu names them.

    A group takes in all that the vector unit does before it, and products one by one. Once its
    nests share a tensor, it gives up no loop.
    """
    group, path = Group([last], operators), tuple[int, ...]()
    rows = group.rows
    while len(group.nests) < _MOST_NESTS:
        larger = []
        for i, x in enumerate(accel.chain_tensors(group.nests)[:-1]):
            private = all(use.operation.parent_op() in group.nests for use in x.uses)
            if private and isinstance(nest := x.owner, lt.NestOp) and nest in operators:
                left = [y for loop in rows if (y := loop.joined(nest, operators[nest]))]
                loses = len(left) < len(rows)
                if left and not (loses and group.shared):
                    key = loses, operators[nest].function == MAC, -bytes_of(x), i
                    larger.append((key, nest, left))
        if not larger:
            break
        (_, is_product, _, i), nest, rows = min(larger, key=lambda entry: entry[0])
        if is_product and group.shared:
            yield path, group
        group, path = Group([nest, *group.nests], operators), (*path, i)
    if group.shared:
        yield path, group
