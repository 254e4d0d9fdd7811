"""nn-assign-host"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from accc.dialects import nn, program


@dataclass(frozen=True)
class AssignHostPass(ModulePass):
    """Mark every op that is not among the accelerator's `ops` to run on the host, and say why.

    The conversions that `nn-quantize` added run there too, so that data crosses as codes.
    """

    name = "nn-assign-host"
    ops: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in op.walk():
            if format := program.note(each, program.CONVERSION):
                del each.attributes[program.CONVERSION]
                each.attributes[program.HOST] = StringAttr(f"data crosses in {format}")
            elif isinstance(each, nn.TensorOp) and each.kind not in (*self.ops, "reshape"):
                reason = StringAttr(f"the accelerator has no {each.kind}")
                each.attributes.setdefault(program.HOST, reason)
