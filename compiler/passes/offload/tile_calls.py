"""accel-tile-calls"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.passes import ModulePass

from accc.dialects import program
from accc.dialects.accel.calls import CallOp
from accc.targets.offload import accelerators


@dataclass(frozen=True)
class TileCallsPass(ModulePass):
    """Give each call that has no `tiles` the loops of least traffic that fit its workspace."""

    name = "accel-tile-calls"
    target: str = ""
    code: tuple[str, ...] = ()

    @accelerators.blaming_users()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        found = accelerators.load(accelerators.target_of(op, self.target, self.code))
        for call in program.main_block(op).ops:
            if isinstance(call, CallOp) and call.numbers is not None and call.tiles is None:
                name, mapping = accelerators.mapping_of(call, found)
                placement = accelerators.placement_of(call, found[name])
                if loops := mapping.tile(accelerators.layer_of(call), placement):
                    call.tiles = StringAttr(str(loops))
                    call.hoisted = UnitAttr() if loops.hoisted else None
