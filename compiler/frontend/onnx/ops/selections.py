"""Finds the mask behind a tensor of flags, so that all that it selects has one count."""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import nn
from accc.dialects.attributes import shape_of
from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.frontend.onnx.ops.differences import linear
from accc.frontend.onnx.ops.lengths import Count, Varying


def source_of(flags: SSAValue) -> SSAValue:
    """What they are reshaped or cast from. Each of its flags may be repeated in place."""
    while isinstance(op := flags.owner, nn.ReshapeOp | nn.ElementwiseOp):
        if isinstance(op, nn.ElementwiseOp):
            body = op.full_body
            if body.arguments != ("bool",) or [x.function for x in body.steps] not in (
                [],
                ["cast"],
            ):
                break
            own, full = shape_of(op.inputs[0]), shape_of(flags)
            leading = max((i + 1 for i, size in enumerate(own) if size > 1), default=0)
            if own[:leading] != full[:leading]:
                break
        flags = op.operands[0]
    return flags


def counted(b: NnBuilder, mask: SSAValue) -> Count:
    flags = b.cast(mask, "bool")
    total = b.reduce("add", b.cast(flags, "int32"), range(len(shape(mask))))
    return Count(prod(shape(mask)), b.reshape(total, ()), flags)


def as_sizes(b: NnBuilder, sizes: Value, count: Count) -> Value | Varying:
    """A shape in which the model has counted the mask's flags for itself."""
    if not isinstance(count.mask, SSAValue) or len(shape(sizes)) != 1:
        return sizes
    columns = []
    for at in range(shape(sizes)[0]):
        terms = linear(b, sizes, at)
        column = np.full(count.most + 1, terms.pop(None, 0))
        for key, factor in terms.items():
            op = key and key[0].owner
            sums = isinstance(op, nn.ReduceOp) and op.function.data == "add" and not op.epilogue
            if not (isinstance(op, nn.ReduceOp) and sums and prod(shape_of(op.result)) == 1):
                return sizes
            if source_of(op.input) is not source_of(count.mask):
                return sizes
            column += count.values * factor * (prod(shape_of(op.input)) // count.most)
        columns.append(column)
    return Varying.of(count, np.stack(columns, 1))
