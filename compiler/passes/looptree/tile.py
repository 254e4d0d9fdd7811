"""looptree-tile"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.looptree.operator import NestBuilder, Operator, read_operator
from accc.passes.looptree.chains import Chain
from accc.passes.looptree.tiling_problem import Posed, can_overwrite, is_tileable, pose
from accc.scheduling.shoehorn import Operand, Stage, Tiling, solve
from accc.scheduling.shoehorn.fusion import Banded, Fuser
from accc.targets.npu.chip import UNLIMITED, Chip

SCRATCHPAD = accel.SCRATCHPAD


@dataclass(frozen=True)
class TilePass(ModulePass, Chip):
    """Build the loops, buffers and copies of Shoehorn's best tiling within each nest's `space`.

    Nests that are joined by bands are tiled together, in the space of the last.
    """

    name = "looptree-tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        best = cache(lambda problem, space: solve(problem, [*self.memories(space).values()]).tiling)
        fuser = Fuser([*self.memories(UNLIMITED).values()])
        for nest in list(program.main_block(op).ops):
            if not isinstance(nest, lt.NestOp) or nest.space is None:
                continue
            nests, space = accel.chain_of(nest), nest.space.data
            chain = Chain(nests, [_untiled(member) for member in nests])
            addresses = {x: accel.resident_address(x) for x in accel.chain_tensors(nests)}
            resident = {x for x, address in addresses.items() if address is not None}
            failure = PassFailedException(
                f"in {program.describe(nest)}: no tiling fits {space} bytes"
            )
            if len(nests) > 1:
                posed = chain.posed(resident, self)
                ways = (chain.members(posed, cut) for cut in chain.cuts())
                costs = [
                    (moved, x) for x in ways for need, moved in fuser.front(x) if need <= space
                ]
                if not costs:
                    raise failure
                members = min(costs, key=lambda entry: entry[0])[1]
                for old, x, member, banded in zip(
                    nests, posed, members, fuser.best(members, space), strict=True
                ):
                    Rewriter.replace_op(
                        old, _Tiler(_untiled(old), self).fused(x, member.dim, banded)
                    )
                continue
            (operator,), result = chain.operators, nest.outputs[0]
            under = [x for x in resident - {result} if addresses[x] == addresses[result]]
            if not all(can_overwrite(operator, x) for x in under):
                raise PassFailedException(
                    f"in {program.describe(nest)}: the result lies on an operand that it needs"
                )
            alone = pose(operator, resident, result in resident, self, bool(under))
            if (tiling := best(alone.problem, space)) is None:
                raise failure
            Rewriter.replace_op(nest, _Tiler(operator, self).tiled(alone, tiling))


def _untiled(nest: lt.NestOp) -> Operator:
    operator = read_operator(nest)
    if operator is None or not is_tileable(operator):
        where = program.describe(nest)
        raise PassFailedException(f"in {where}: only an untiled, linear nest can be tiled")
    return operator


class _Tiler:
    def __init__(self, operator: Operator, chip: Chip) -> None:
        self.b, self.levels = NestBuilder(operator), list(chip.memories(0))
        self.inputs, self.epilogue_operands = list(self.b.inputs), list(self.b.epilogue_operands)

    def fused(self, posed: Posed, dim: str, banded: Banded) -> lt.NestOp:
        operands = posed.problem.inputs + posed.problem.extras
        slots = [(self.inputs, i) for i in posed.inputs] + [
            (self.epilogue_operands, i) for i in posed.epilogue_operands
        ]

        def stage(which: Sequence[int], sliding: bool) -> None:
            for n in which:
                tiles, i = slots[n]
                tiles[i] = self._staged(tiles[i], operands[n], sliding)

        stage(banded.held, False)
        with self.b.loop(dim, banded.step):
            stage(banded.sliding, True)
            rest = [x for n, x in enumerate(slots) if n not in banded.held + banded.sliding]
            inputs, epilogue_operands = (
                [i for x, i in rest if x is own] for own in (self.inputs, self.epilogue_operands)
            )
            return self.tiled(Posed(banded.problem, inputs, epilogue_operands), banded.inner)

    def tiled(self, posed: Posed, tiling: Tiling) -> lt.NestOp:
        b, problem = self.b, posed.problem
        unstaged = dict(zip(posed.epilogue_operands, problem.extras, strict=True))
        if tiling.hoisted:
            self._stage_extras(unstaged, [i for i, x in unstaged.items() if problem.broadcasts(x)])
        kind = ("pipelined", 2) if problem.double_buffered else (None, None)
        accumulator = None
        with ExitStack() as scopes:
            for node in tiling.nodes:
                if not isinstance(node, Stage):
                    scopes.enter_context(b.loop(node, tiling.steps[node], *kind))
                elif node.operand != problem.output:
                    i, operand = posed.inputs[node.operand], problem.inputs[node.operand]
                    self.inputs[i] = self._staged(self.inputs[i], operand, node.sliding)
                elif b.operator.function is None:
                    self._finish(posed, tiling, unstaged, None)
                    break
                else:
                    accumulator = b.output
                    if problem.accumulator_width:
                        level = self.levels[problem.accumulator_memory]
                        format = b.operator.accumulator
                        accumulator = b.buffer_like(b.output, level, False, format, "acc")
                    reduction = b.accumulate(accumulator)
                    with b.inside(reduction.epilogue):
                        self._finish(posed, tiling, unstaged, accumulator)
                    scopes.enter_context(b.inside(reduction.body))
            if accumulator is not None:
                b.leaf(self.inputs, accumulator)
        return b.nest

    def _staged(self, view: SSAValue, operand: Operand, sliding: bool = False) -> SSAValue:
        return self.b.copy(view, self.b.buffer_like(view, self.levels[operand.memory], sliding))

    def _stage_extras(self, unstaged: dict[int, Operand], which: list[int]) -> None:
        for i in which:
            self.epilogue_operands[i] = self._staged(self.epilogue_operands[i], unstaged.pop(i))

    def _finish(
        self,
        posed: Posed,
        tiling: Tiling,
        unstaged: dict[int, Operand],
        accumulator: SSAValue | None,
    ) -> None:
        """Apply the epilogue to a complete tile, and send it out."""
        b, problem = self.b, posed.problem
        self._stage_extras(unstaged, [i for i, x in unstaged.items() if not problem.drains(x)])
        with ExitStack() as scope:
            if tiling.drain:
                scope.enter_context(b.loop(*tiling.drain))
            self._stage_extras(unstaged, list(unstaged))
            result = b.output
            if problem.result_width:
                result = b.buffer_like(b.output, SCRATCHPAD)
            elif problem.store_width and accumulator is not None:
                result = accumulator
            if result is not accumulator or not b.operator.body.is_identity:
                b.map([*filter(None, [accumulator]), *self.epilogue_operands], result)
            if result is not b.output:
                b.copy(result, b.output)
