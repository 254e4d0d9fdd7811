"""nn-keep-on-device"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects import nn, program


@dataclass(frozen=True)
class KeepOnDevicePass(ModulePass):
    """Take back the ops that were marked for the host, for a device that can compute them all."""

    name = "nn-keep-on-device"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in program.main_block(op).ops:
            if isinstance(each, nn.TensorOp):
                each.attributes.pop(program.HOST, None)
