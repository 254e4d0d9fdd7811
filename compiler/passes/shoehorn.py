"""looptree-shoehorn"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import bytes_of
from accc.dialects.looptree.operator import read_operator
from accc.passes.tiling_problem import is_tileable, pose
from accc.scheduling.shoehorn import Shoehorn

# How many tensors of one nest are considered for staying on chip: its result and the largest.
_MAX_RESIDENT = 5


@dataclass(frozen=True)
class ShoehornPass(ModulePass):
    """Attach to each untiled nest its menu: the least traffic for each amount of buffer space.

    There is one Pareto front for each choice of the tensors that lie whole on chip.
    """

    name = "looptree-shoehorn"
    capacity: int

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        solve = cache(lambda problem: Shoehorn(problem, self.capacity))
        too_large: list[tuple[int, lt.NestOp]] = []
        for nest in [x for x in program.main_block(op).ops if isinstance(x, lt.NestOp)]:
            operator = read_operator(nest)
            if operator is None or not is_tileable(operator):
                raise PassFailedException(
                    f"in {program.describe(nest)}: Shoehorn needs an untiled, linear nest"
                )
            if (least := solve(pose(operator, set(), False).problem).least_space) > self.capacity:
                too_large.append((least, nest))
                continue
            tensors, offers = nest.tensors, []
            candidates = self._candidates(nest)
            for count in range(len(candidates) + 1):
                for chosen in combinations(candidates, count):
                    resident = {tensors[i] for i in chosen}
                    room = self.capacity - sum(map(bytes_of, resident))
                    if room < 0:
                        continue
                    front = solve(pose(operator, resident, tensors[-1] in resident).problem)
                    if (fits := front.space <= room).any():
                        columns = (tuple(x[fits].tolist()) for x in (front.space, front.traffic))
                        offers.append(lt.Offer(chosen, *columns))
            nest.menu = lt.MenuAttr(tuple(offers))
        if too_large:
            least, nest = max(too_large, key=lambda entry: entry[0])
            raise PassFailedException(
                f"a buffer of {self.capacity} bytes is too small for {program.describe(nest)}; "
                f"the smallest that works is --set buffer={least}"
            )

    def _candidates(self, nest: lt.NestOp) -> list[int]:
        """Staying on chip can pay only for a tensor that another nest makes or reads as well."""
        tensors = nest.tensors

        def shared(i: int) -> bool:
            others = [tensors[i].owner, *(use.operation.parent_op() for use in tensors[i].uses)]
            return any(isinstance(x, lt.NestOp) and x is not nest for x in others)

        fitting = [i for i, x in enumerate(tensors) if bytes_of(x) <= self.capacity and shared(i)]
        fitting.sort(key=lambda i: (tensors[i].owner is not nest, -bytes_of(tensors[i])))
        return sorted(fitting[:_MAX_RESIDENT])
