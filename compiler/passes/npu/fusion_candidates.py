"""looptree-offer-fusion"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.looptree.operator import Operator, read_operator
from accc.passes.looptree.chains import Chain, Poser, poser
from accc.passes.looptree.searches import Searches
from accc.passes.npu.residency import resident_choices, room_of
from accc.targets.npu.chip import Chip


@dataclass(frozen=True)
class FusionCandidatesPass(ModulePass, Chip):
    """Add to each nest's Pareto sets the chains that end in its nest, and run band by band.

    A chain has at most `longest` nests. Each tensor inside it has one consumer.
    """

    name = "looptree-offer-fusion"
    capacity: int
    longest: int = 6

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        nests = [x for x in program.main_block(op).ops if isinstance(x, lt.NestOp) and x.menu]
        operators = {nest: x for nest in nests if (x := read_operator(nest))}
        searches, pose = Searches(self, self.capacity), poser(self, operators)
        for nest in operators:
            assert nest.menu is not None
            candidates = list(nest.menu.data)
            for path, chain in self._chains(Chain([nest], [operators[nest]]), (), operators):
                candidates += self._candidates(searches, pose, chain, path)
            nest.menu = lt.ParetoSetsAttr(tuple(candidates))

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
        self, searches: Searches, pose: Poser, chain: Chain, path: tuple[int, ...]
    ) -> Iterator[lt.ParetoSet]:
        tensors, cuts = accel.chain_tensors(chain.nests), list(chain.cuts())
        for chosen in resident_choices(chain.nests, self, self.capacity):
            room = self.capacity - sum(room_of(tensors[i], self.bank) for i in chosen)
            if room < 0:
                continue
            posed = chain.posed({tensors[i] for i in chosen}, pose)
            ways = (chain.members(posed, cut) for cut in cuts)
            if found := searches.fused(ways, room, resident=chosen, fuses=path):
                yield found
