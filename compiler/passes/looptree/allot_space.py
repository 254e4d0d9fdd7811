"""looptree-allot-space"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import IntAttr
from accc.dialects.looptree.operator import read_operator
from accc.passes.looptree.tiling_problem import is_tileable


@dataclass(frozen=True)
class AllotSpacePass(ModulePass):
    """Give each untiled nest `capacity` bytes, in which `looptree-tile` then tiles it by itself.

    No tensor stays on chip between nests. A nest with indirect indices is left untiled.
    """

    name = "looptree-allot-space"
    capacity: int

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.capacity < 1:
            raise PassFailedException(f"the capacity must be positive, not {self.capacity}")
        for nest in program.main_block(op).ops:
            if isinstance(nest, lt.NestOp) and (x := read_operator(nest)) and is_tileable(x):
                nest.space = IntAttr(self.capacity)
