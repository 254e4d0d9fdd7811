"""nn-normalise-last"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import weights_of
from accc.runtime.scalar import Step


@dataclass(frozen=True)
class NormaliseLastPass(ModulePass):
    """Divide by a softmax's sums after the product with the values, and not before it.

    In a long row most shares round to 0 in eight bits, whereas the powers reach 1 in every row. It
    also saves a pass over the scores. A softmax whose node is in `keep` stays as it is.
    """

    name = "nn-normalise-last"
    keep: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        for product in [x for x in block.ops if isinstance(x, nn.MatmulOp) and not x.epilogue]:
            shares, values = product.left, product.right
            if isinstance(shares.owner, nn.ReshapeOp) and shares.has_one_use():
                shares = shares.owner.input
            division, shape = shares.owner, shape_of(product.left)
            if not (isinstance(division, nn.ElementwiseOp) and _normalises(division)):
                continue
            private = shares.has_one_use() and shape_of(shares)[-1] == shape[-1]
            named = not {*self.keep}.isdisjoint(program.node_names(division))
            if private and not named and not isinstance(values.owner, nn.WeightOp):
                b = NnBuilder(InsertPoint.before(product), weights_of(ctx, op))
                b.location = division.location
                powers = b.reshape(division.inputs[0], shape)
                sums = b.reduce("add", powers, [len(shape) - 1])
                b.location = product.location
                result = b.apply("div", b.matmul(powers, values), sums)
                Rewriter.replace_op(product, [], [b.materialise(result)])
        program.erase_unused(block)


def _normalises(op: nn.ElementwiseOp) -> bool:
    """Whether it divides exponentials by their sums along the last axis."""
    if op.full_body.steps != (Step("div", format_of(op.result), (0, 1)),):
        return False
    return are_sums_of_powers(op.inputs[1], op.inputs[0])


def are_sums_of_powers(sums: SSAValue, powers: SSAValue) -> bool:
    total, source = sums.owner, powers.owner
    if not (isinstance(total, nn.ReduceOp) and total.input is powers and not total.epilogue):
        return False
    while isinstance(source, nn.ReshapeOp):
        source = source.input.owner
    body = source.scalar_body if isinstance(source, nn.TensorOp) else None
    along_rows = total.function.data == "add" and shape_of(sums) == (*shape_of(powers)[:-1], 1)
    return along_rows and body is not None and [x.function for x in body.steps[-1:]] == ["exp"]
