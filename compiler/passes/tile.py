"""looptree-tile"""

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
from accc.passes.tiling_problem import Posed, is_tileable, pose
from accc.scheduling.shoehorn import Shoehorn, Stage, Tiling

SCRATCHPAD = "scratchpad"


@dataclass(frozen=True)
class TilePass(ModulePass):
    """Build the loops, buffers and copies of Shoehorn's best tiling within each nest's `space`."""

    name = "looptree-tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        best = cache(lambda problem, space: Shoehorn(problem, space).best(space))
        for nest in list(program.main_block(op).ops):
            if not isinstance(nest, lt.NestOp) or nest.space is None:
                continue
            operator, where = read_operator(nest), program.describe(nest)
            if operator is None or not is_tileable(operator):
                raise PassFailedException(f"in {where}: only an untiled, linear nest can be tiled")
            resident = {x for x in nest.tensors if accel.resident_address(x) is not None}
            posed = pose(operator, resident, nest.outputs[0] in resident)
            if (tiling := best(posed.problem, nest.space.data)) is None:
                raise PassFailedException(f"in {where}: no tiling fits {nest.space.data} bytes")
            Rewriter.replace_op(nest, _Tiler(operator, posed, tiling).build())


class _Tiler:
    def __init__(self, operator: Operator, posed: Posed, tiling: Tiling) -> None:
        self.b = NestBuilder(operator)
        self.posed, self.problem, self.tiling = posed, posed.problem, tiling
        self.inputs, self.extras = list(self.b.inputs), list(self.b.extras)
        self.unstaged = dict(zip(posed.extras, posed.problem.extras, strict=True))

    def build(self) -> lt.NestOp:
        b, problem = self.b, self.problem
        if self.tiling.hoisted:
            self._stage_extras([i for i, x in self.unstaged.items() if problem.broadcasts(x)])
        accumulator = None
        with ExitStack() as scopes:
            for node in self.tiling.nodes:
                if not isinstance(node, Stage):
                    scopes.enter_context(b.loop(node, self.tiling.steps[node]))
                elif node.operand != problem.output:
                    i = self.posed.inputs[node.operand]
                    self.inputs[i] = self._staged(self.inputs[i], node.sliding)
                elif b.operator.function is None:
                    self._finish(None)
                    break
                else:
                    accumulator = self._accumulator()
                    reduction = b.accumulate(accumulator)
                    with b.inside(reduction.finish):
                        self._finish(accumulator)
                    scopes.enter_context(b.inside(reduction.body))
            if accumulator is not None:
                b.leaf(self.inputs, accumulator)
        return b.nest

    def _staged(self, view: SSAValue, sliding: bool = False) -> SSAValue:
        return self.b.copy(view, self.b.buffer_like(view, SCRATCHPAD, sliding))

    def _stage_extras(self, which: list[int]) -> None:
        for i in which:
            self.extras[i] = self._staged(self.extras[i])
            del self.unstaged[i]

    def _accumulator(self) -> SSAValue:
        if not self.problem.accumulator_width:
            return self.b.output
        return self.b.buffer_like(
            self.b.output, SCRATCHPAD, False, self.b.operator.accumulator, "acc"
        )

    def _finish(self, accumulator: SSAValue | None) -> None:
        """Apply the epilogue to a complete tile, and send it out."""
        b, problem = self.b, self.problem
        self._stage_extras([i for i, x in self.unstaged.items() if not problem.drains(x)])
        with ExitStack() as scope:
            if self.tiling.drain:
                scope.enter_context(b.loop(*self.tiling.drain))
            self._stage_extras(list(self.unstaged))
            result = b.output
            if problem.result_width:
                result = b.buffer_like(b.output, SCRATCHPAD)
            elif problem.store_width and accumulator is not None:
                result = accumulator
            if result is not accumulator or not b.operator.body.is_identity:
                b.map([*filter(None, [accumulator]), *self.extras], result)
            if result is not b.output:
                b.copy(result, b.output)
