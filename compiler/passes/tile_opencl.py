"""looptree-tile-opencl"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import program
from accc.dialects.looptree.operator import read_operator
from accc.passes.thread_tiling import on_threads


@dataclass(frozen=True)
class TileOpenclPass(ModulePass):
    """Bind each untiled nest to work-groups and their work-items."""

    name = "looptree-tile-opencl"
    units: int = 16

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for nest in list(program.main_block(op).ops):
            if (operator := read_operator(nest)) is not None:
                Rewriter.replace_op(nest, on_threads(operator, self.units))
