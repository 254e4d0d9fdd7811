"""looptree-shoehorn"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import Operator, read_operator
from accc.passes.looptree.online_attention import pose_attention
from accc.passes.looptree.searches import Searches
from accc.passes.looptree.tiling_problem import Poser, can_overwrite, is_tileable
from accc.passes.npu.residency import Bystanders, assured_space, resident_choices, room_of
from accc.scheduling.shoehorn import Problem
from accc.scheduling.shoehorn.attention import Attention
from accc.targets.npu.chip import Chip
from accc.targets.npu.levels import SETTINGS


@dataclass(frozen=True)
class ShoehornPass(ModulePass, Chip):
    """Give each untiled nest its Pareto sets of buffer space against cost, as `menu`.

    There is one Pareto front for each choice of the tensors that lie whole on chip, and of the
    operand that the result overwrites. Without `residency`, no tensor does.
    """

    name = "looptree-shoehorn"
    capacity: int
    residency: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        memories = self.memories(self.capacity)
        searches = Searches(self, self.capacity)
        bystanders = Bystanders(program.main_block(op), self.bank, self.capacity * self.residency)
        too_large: list[tuple[list[int], lt.NestOp]] = []
        for nest in [x for x in program.main_block(op).ops if isinstance(x, lt.NestOp)]:
            operator = read_operator(nest)
            if operator is None or not is_tileable(operator):
                raise PassFailedException(
                    f"in {program.describe(nest)}: Shoehorn needs an untiled, linear nest"
                )
            candidates, needs, others, tensors = [], [], bystanders.rooms([nest]), nest.tensors
            for chosen, overwritten, held, problem in self._problems(nest, operator):
                space, resident = self.capacity - held, [tensors[i] for i in chosen]
                if found := searches.alone(problem, space, assured_space(space, others, resident)):
                    candidates.append(replace(found, resident=chosen, overwrites=overwritten))
                elif not chosen or not self.tiling:
                    first, *rest = searches.least_spaces(problem)
                    needs.append([held + first, *rest])
            if not candidates or (self.tiling and candidates[0].resident):
                too_large.append((min(needs), nest))
            nest.menu = lt.ParetoSetsAttr(tuple(candidates))
        for i, (level, memory) in enumerate(memories.items() if too_large else ()):
            least, nest = max(too_large, key=lambda entry: entry[0][i])
            if least[i] > memory.size:
                setting = SETTINGS[level]
                raise PassFailedException(
                    f"{'an' if setting[0] == 'a' else 'a'} {setting} of {memory.size} bytes is too "
                    f"small for {program.describe(nest)}; "
                    f"the smallest that works is --set {setting}={least[i]}"
                )
        if too_large:
            where = program.describe(too_large[0][1])
            raise PassFailedException(
                f"no tiling of {where} fits all memories at once; enlarge one"
            )

    def _problems(
        self, nest: lt.NestOp, operator: Operator
    ) -> Iterator[tuple[tuple[int, ...], int | None, int, Problem | Attention]]:
        """Resident tensors, the one that is overwritten, the bytes of them all, and the rest."""
        tensors, pose = nest.tensors, Poser(operator, self)
        replaceable = [i for i, x in enumerate(nest.sources) if can_overwrite(operator, x)]
        for chosen in resident_choices([nest], self, self.capacity if self.residency else 0):
            resident = {tensors[i] for i in chosen}
            made = tensors[-1] in resident
            for overwritten in (None, *(i for i in replaceable if made and i in chosen)):
                held = sum(room_of(tensors[i], self.bank) for i in chosen if i != overwritten)
                if operator.softmax and held <= self.capacity:
                    on_chip = {None if x is tensors[-1] else x for x in resident}
                    yield chosen, None, held, pose_attention(operator, on_chip, self)
                elif held <= self.capacity or not self.tiling:
                    posed = pose(resident, made, overwritten is not None)
                    yield chosen, overwritten, held, posed.problem
