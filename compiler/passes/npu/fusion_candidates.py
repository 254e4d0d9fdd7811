"""looptree-offer-fusion"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.dialects.looptree.concatenation import concatenation
from accc.dialects.looptree.operator import Operator, read_operator
from accc.passes.looptree.chains import Chain, NestPoser, poser
from accc.passes.looptree.lockstep import Group, groups_ending_in
from accc.passes.looptree.searches import Fused, Searches
from accc.passes.npu.residency import Bystanders, assured_space, resident_choices, room_of
from accc.targets.npu.chip import Chip

_MOST_PARTS = 3
# The work limit grows with a graph of more nests than this, or of more different ones.
_NESTS, _DIFFERENT_NESTS = 500, 50
# What it takes to pose a Pareto set, here and in COSMA, apart from Shoehorn's searches.
_EFFORT_PER_SET = 6e-4


@dataclass(frozen=True)
class FusionCandidatesPass(ModulePass, Chip):
    """Add to each nest's Pareto sets the chains that end in its nest, and run band by band.

    A chain has at most `longest` nests, and each tensor inside it has one consumer. With an
    `objective`, nests that share tensors, as those of a softmax do, may also run in lockstep.

    `effort` limits the work. Groups in lockstep go first, and then the chains with the largest
    tensors inside. If some are left out, the module gets a note, so that no bound ignores them.
    """

    name = "looptree-offer-fusion"
    capacity: int
    longest: int = 6
    effort: int = 10

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        nests = [x for x in program.main_block(op).ops if isinstance(x, lt.NestOp) and x.menu]
        pinned = {name for name, text in self.settings.mappings.items() if "|" in text}
        nests = [nest for nest in nests if pinned.isdisjoint(program.node_names(nest))]
        operators = {nest: x for nest in nests if (x := read_operator(nest)) and _may_fuse(x)}
        searches, pose = Searches(self, self.capacity), poser(self, operators)
        bystanders = Bystanders(program.main_block(op), self.bank, self.capacity)
        different = {pose(nest, frozenset()).problem for nest in operators}
        limit = self.effort * max(len(nests) / _NESTS, len(different) / _DIFFERENT_NESTS, 1)
        offered: dict[lt.NestOp, list[lt.ParetoSet]] = {}
        count, every = 0, (x for nest in operators for x in self._fusions(nest, operators))
        for path, group in sorted(every, key=lambda x: _urgency(x[1])) if limit else every:
            if searches.effort + count * _EFFORT_PER_SET >= limit:
                program.extend_note(op, program.SCHEDULE, lacks_chains=True)
                break
            found = [*self._candidates(searches, pose, group, path, bystanders.rooms(group.nests))]
            offered.setdefault(group.nests[-1], []).extend(found)
            count += len(found) + 1
        for nest, found in offered.items():
            assert nest.menu is not None
            found.sort(key=lambda x: x.fuses)
            nest.menu = lt.ParetoSetsAttr((*nest.menu.data, *found))

    def _fusions(
        self, last: lt.NestOp, operators: Mapping[lt.NestOp, Operator]
    ) -> Iterator[tuple[tuple[int, ...], Group]]:
        chains = self._chains(Chain([last], [operators[last]]), (), operators)
        found = {frozenset(x.nests): (path, x.nests) for path, x in chains}
        for path, group in groups_ending_in(last, operators) if self.objective else ():
            found.setdefault(frozenset(group.nests), (path, group.nests))
        return ((path, Group(nests, operators)) for path, nests in found.values())

    def _chains(
        self, chain: Chain, path: tuple[int, ...], operators: Mapping[lt.NestOp, Operator]
    ) -> Iterator[tuple[tuple[int, ...], Chain]]:
        """The longer chains that end in this one, with the sources that lead up them."""
        for i, x in enumerate(chain.nests[0].sources if len(chain.nests) < self.longest else ()):
            producer = x.owner
            private = isinstance(producer, lt.NestOp) and producer in operators and x.has_one_use()
            if private:
                assert isinstance(producer, lt.NestOp)
                longer = Chain([producer, *chain.nests], [operators[producer], *chain.operators])
                if any(longer.cuts()):
                    yield (*path, i), longer
                    yield from self._chains(longer, (*path, i), operators)

    def _candidates(
        self,
        searches: Searches,
        pose: NestPoser,
        group: Group,
        path: tuple[int, ...],
        bystanders: Mapping[SSAValue, int],
    ) -> Iterator[lt.ParetoSet]:
        chain = Chain(group.nests, [group.operators[nest] for nest in group.nests])
        tensors, cuts = accel.chain_tensors(chain.nests), list(chain.cuts())
        rooms = [room_of(tensor, self.bank) for tensor in tensors]
        for chosen in resident_choices(chain.nests, self, self.capacity):
            room = self.capacity - sum(rooms[i] for i in chosen)
            resident = {tensors[i] for i in chosen}
            spare = rooms[-1] if tensors[-1] in resident else 0
            if room + spare < 0:
                continue
            in_lockstep = list(group.ways(resident, pose, self))
            for i in (None, *chosen[:-1]) if spare else (None,):
                ways: list[Fused] = [
                    way.lockstep
                    for way in in_lockstep
                    if i is None or group.may_overwrite(tensors[i], way)
                ]
                if i is None:
                    posed = chain.posed(resident, pose)
                    ways += [chain.members(posed, cut) for cut in cuts]
                space = room + spare * (i is not None)
                if ways and space >= 0:
                    assured = assured_space(space, bystanders, resident)
                    if found := searches.fused(tuple(ways), space, assured):
                        yield replace(found, resident=chosen, overwrites=i, fuses=path)


def _urgency(group: Group) -> tuple[bool, int, int]:
    """A chain comes after the shorter ones that it consists of."""
    sizes = [bytes_of(nest.outputs[0]) for nest in group.nests[:-1]]
    in_lockstep = bool(group.shared and group.rows)
    return not in_lockstep, -(max if in_lockstep else min)(sizes), len(sizes)


def _may_fuse(operator: Operator) -> bool:
    """Attention is fused already. A wide concatenation would multiply the chains, for a fraction of
    its result each."""
    whole = concatenation(operator)
    return not operator.softmax and not (whole and len(whole.parts) > _MOST_PARTS)
