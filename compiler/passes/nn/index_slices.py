"""nn-index-slices"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn, program
from accc.dialects.attributes import shape_of
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.weights import weights_of


@dataclass(frozen=True)
class IndexSlicesPass(ModulePass):
    """Where `least` or more slices each take one entry of the same axis, gather them instead.

    Those are the steps of a recurrence. With its number as data, every step has the same kernels.
    """

    name = "nn-index-slices"
    least: int = 16

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        steps: dict[tuple[SSAValue, int], list[nn.SliceOp]] = {}
        for each in program.main_block(op).ops:
            if isinstance(each, nn.SliceOp) and set(each.steps.data) == {1}:
                sizes = zip(shape_of(each.input), shape_of(each.result), strict=True)
                cut = [(axis, kept) for axis, (size, kept) in enumerate(sizes) if kept < size]
                if [kept for _, kept in cut] == [1]:
                    steps.setdefault((each.input, cut[0][0]), []).append(each)
        for (_, axis), slices in steps.items():
            for each in slices if len(slices) >= self.least else ():
                b = NnBuilder(InsertPoint.before(each), weights_of(ctx, op))
                b.location = each.location
                index = b.materialise(np.array([each.starts.data[axis]], np.int32))
                Rewriter.replace_op(each, [], [b.materialise(b.gather(each.input, index, axis))])
