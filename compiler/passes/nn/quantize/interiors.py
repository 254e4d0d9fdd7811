"""Finds the insides of norms and softmaxes, however a model spells them.

Their values span too many orders of magnitude for one scale, and every result depends on them.
"""

from math import prod

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.evaluation import tensor_ops
from accc.passes.nn.normalise_last import are_sums_of_powers
from accc.runtime.formats import FLOATS


def unnormalised(module: ModuleOp) -> dict[SSAValue, SSAValue]:
    """The sums by which a softmax is divided only after a product, each with its powers."""
    return {
        x: op.left
        for op in tensor_ops(module)
        if isinstance(op, nn.MatmulOp)
        for x in op.epilogue_operands
        if are_sums_of_powers(x, op.left)
    }


def interiors(module: ModuleOp) -> set[SSAValue]:
    """Statistics that are broadcast back over a tensor, what they are taken from, and that tensor.

    Those are a norm's input, mean, squares and variance, and a softmax's scores, powers and sums.
    Powers that go straight into a product are not.
    """
    # For each statistic, the tensors from the reduced one up to itself.
    chains: dict[SSAValue, set[SSAValue]] = {}
    found = set(unnormalised(module))
    for op in tensor_ops(module):
        size = prod(shape_of(op.result))
        behind = [x for x in op.operands if x in chains]
        if isinstance(op, nn.ReduceOp):
            chains[op.result] = {op.result, *op.operands}.union(*(chains[x] for x in behind))
        elif behind and isinstance(op, nn.ElementwiseOp | nn.ReshapeOp):
            chain = set[SSAValue]().union(*(chains[x] for x in behind))
            if all(prod(shape_of(x)) == size for x in behind):
                chains[op.result] = chain | {op.result}
            elif program.HOST not in op.attributes:
                found |= chain | {x for x in op.operands if prod(shape_of(x)) == size}
    return {x for x in found if format_of(x) in FLOATS and not isinstance(x.owner, nn.WeightOp)}
