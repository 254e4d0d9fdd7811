"""Another compiler, which borrows accc's passes through the `xdsl.universe` entry point.

python examples/outside_compiler.py

Its dialect `mlp` has dense layers, which it lowers to `nn` for accc to fuse and tile. Its own op
`mlp.send` passes through accc's passes untouched.
"""

import numpy as np
from xdsl import irdl
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.passes import PassPipeline
from xdsl.rewriter import Rewriter
from xdsl.universe import Universe

from accc.dialects.weights import Weights, attach_weights

SOURCE = """
func.func @network(%x: tensor<64x256xf32>) {
  %w1 = nn.weight "w1" : tensor<256x128xf32>
  %w2 = nn.weight "w2" : tensor<128x10xf32>
  %h = "mlp.dense"(%x, %w1) : (tensor<64x256xf32>, tensor<256x128xf32>) -> tensor<64x128xf32>
  %y = "mlp.dense"(%h, %w2) : (tensor<64x128xf32>, tensor<128x10xf32>) -> tensor<64x10xf32>
  "mlp.send"(%y) : (tensor<64x10xf32>) -> ()
  func.return
}
"""
DENSE = """
func.func @dense(%x: {x}, %w: {w}) -> {y} {{
  %product = nn.matmul %x by %w in f32 : {y}
  %y = nn.elementwise %product : {y} {{
  ^bb0(%sum: f32):
    %squashed = nn.scalar tanh %sum : f32
    nn.yield %squashed
  }}
  func.return %y : {y}
}}
"""
PIPELINE = (
    "nn-simplify,nn-fuse,convert-nn-to-looptree,looptree-allot-space{capacity=8192},looptree-tile"
)


@irdl.irdl_op_definition
class DenseOp(irdl.IRDLOperation):
    """tanh(input @ weights)"""

    name = "mlp.dense"
    input = irdl.operand_def(TensorType)
    weights = irdl.operand_def(TensorType)
    result = irdl.result_def(TensorType)


@irdl.irdl_op_definition
class SendOp(irdl.IRDLOperation):
    """Hands a tensor to the rest of the system."""

    name = "mlp.send"
    tensor = irdl.operand_def(TensorType)


def lower_dense(ctx: Context, op: DenseOp) -> None:
    types: dict[str, Attribute] = {"x": op.input.type, "w": op.weights.type, "y": op.result.type}
    template = Parser(ctx, DENSE.format(**types)).parse_op().regions[0].block
    values: dict[SSAValue, SSAValue] = dict(zip(template.args, op.operands, strict=True))
    clones: list[Operation] = [each.clone(values) for each in list(template.ops)[:-1]]
    Rewriter.replace_op(op, clones)


def compile_network() -> tuple[ModuleOp, Weights]:
    installed, ctx = Universe.get_multiverse(), Context()
    for name, dialect in installed.all_dialects.items():
        ctx.register_dialect(name, dialect)
    ctx.load_dialect(Dialect("mlp", [DenseOp, SendOp]))

    random, shapes = np.random.default_rng(0), {"w1": (256, 128), "w2": (128, 10)}
    weights = Weights({name: random.normal(0, 0.1, x).astype("f4") for name, x in shapes.items()})
    attach_weights(ctx, weights)

    module = Parser(ctx, SOURCE).parse_module()
    for op in [op for op in module.walk() if isinstance(op, DenseOp)]:
        lower_dense(ctx, op)
    PassPipeline.parse_spec(installed.all_passes, PIPELINE).apply(ctx, module)
    module.verify()
    return module, weights


if __name__ == "__main__":
    module, weights = compile_network()
    print(module)
    print("weights:", {name: x.shape for name, x in weights.used_by(module).items()})
