"""looptree-shoehorn"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import Operator, read_operator
from accc.passes.looptree.tiling_problem import can_overwrite, is_tileable, pose
from accc.passes.npu.residency import resident_choices, room_of
from accc.scheduling.shoehorn import Problem, Shoehorn
from accc.targets.npu.chip import SETTINGS, Chip


@dataclass(frozen=True)
class ShoehornPass(ModulePass, Chip):
    """Give each untiled nest its Pareto sets of buffer space against traffic, as `menu`.

    There is one Pareto front for each choice of the tensors that lie whole on chip, and of the
    operand that the result overwrites. Without `residency`, no tensor does.
    """

    name = "looptree-shoehorn"
    capacity: int
    residency: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        memories = self.memories(self.capacity)
        solve = cache(lambda problem: Shoehorn(problem, list(memories.values())))
        too_large: list[tuple[list[int], lt.NestOp]] = []
        for nest in [x for x in program.main_block(op).ops if isinstance(x, lt.NestOp)]:
            operator = read_operator(nest)
            if operator is None or not is_tileable(operator):
                raise PassFailedException(
                    f"in {program.describe(nest)}: Shoehorn needs an untiled, linear nest"
                )
            candidates, needs = [], []
            for chosen, overwritten, held, search in self._searches(nest, operator, solve):
                if not chosen or not self.tiling:
                    needs.append([held + search.least_space, *search.least_spaces[1:]])
                if (fits := search.space <= self.capacity - held).any():
                    space, traffic = (
                        tuple(x[fits].tolist()) for x in (search.space, search.traffic)
                    )
                    candidates.append(lt.ParetoSet(chosen, space, traffic, overwritten))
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

    def _searches(
        self, nest: lt.NestOp, operator: Operator, solve: Callable[[Problem], Shoehorn]
    ) -> Iterator[tuple[tuple[int, ...], int | None, int, Shoehorn]]:
        """Resident tensors, the one that is overwritten, the bytes of them all, and the tilings."""
        tensors = nest.tensors
        replaceable = [i for i, x in enumerate(nest.sources) if can_overwrite(operator, x)]
        for chosen in resident_choices([nest], self, self.capacity if self.residency else 0):
            resident = {tensors[i] for i in chosen}
            made = tensors[-1] in resident
            for overwritten in (None, *(i for i in replaceable if made and i in chosen)):
                held = sum(room_of(tensors[i], self.bank) for i in chosen if i != overwritten)
                if held <= self.capacity or not self.tiling:
                    posed = pose(operator, resident, made, self, overwritten is not None)
                    yield chosen, overwritten, held, solve(posed.problem)
