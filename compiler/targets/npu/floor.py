"""The floor: each needed element of the weights, inputs and outputs, crossing once."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from math import prod

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.dialects.index import Extents, Index
from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div


def _origin(tensor: SSAValue) -> SSAValue:
    while isinstance(tensor.owner, accel.MoveOp | nn.ReshapeOp):
        tensor = tensor.owner.operands[0]
    return tensor


def _touched(index: Index, size: int, extents: Extents) -> Array:
    """The positions of an axis that a linear index reaches."""
    positions = np.array([index.constant])
    for dim, coefficient in index.terms:
        positions = np.unique(np.add.outer(positions, np.arange(extents[str(dim)]) * coefficient))
    return positions[(positions >= 0) & (positions < size)]


def _unmasked(view: lt.ViewOp, conditions: Sequence[Index]) -> Fraction:
    """The share of a view that attention needs, if its queries `i` see only a band of keys `j`."""
    if not conditions or any(x.variables - {"i", "j"} for x in conditions):
        return Fraction(not conditions)
    if "j" not in view.used_dims:
        return Fraction(1)
    rows, columns = (view.nest.extents.get(dim, 1) for dim in "ij")
    low, high = np.zeros(rows, np.int64), np.full(rows, columns - 1)
    for index in conditions:
        reach, slope = (
            index.coefficient("i") * np.arange(rows) + index.constant,
            index.coefficient("j"),
        )
        low = np.maximum(low, ceil_div(-reach, slope)) if slope > 0 else low
        high = np.minimum(high, reach // -slope) if slope < 0 else high
    if "i" in view.used_dims:
        return Fraction(int(np.maximum(high - low + 1, 0).sum()), rows * columns)
    seen = low <= high
    return (
        Fraction(int(high[seen].max() - low[seen].min()) + 1, columns)
        if seen.any()
        else Fraction(0)
    )


def floor_bytes(block: Block) -> Counter[Operation]:
    """Each nest's share. Where the host prepares an input or finishes an output, what the
    accelerator takes or gives stands for it."""
    early: set[SSAValue] = set(block.args)  # needs nothing from the accelerator
    for op in block.ops:
        if isinstance(op, nn.WeightOp | nn.TensorOp) and set(map(_origin, op.operands)) <= early:
            early.add(op.result)
    late = set(map(_origin, program.returned(block)))  # reaches an output by the host alone
    for op in reversed(list(block.ops)):
        if isinstance(op, nn.TensorOp | accel.JoinOp) and op.result in late:
            late.update(map(_origin, op.operands))

    shares: Counter[Operation] = Counter()
    counted: dict[SSAValue, Array | None] = {}  # None once all of a tensor is
    for nest in block.ops:
        if not isinstance(nest, lt.NestOp):
            continue
        shares[nest] += sum(bytes_of(result) for result in nest.outputs if result in late)
        masking = (x for x in nest.walk() if isinstance(x, lt.AttendOp | lt.ForOp))
        conditions = [index for x in masking if x.conditions for index in x.conditions.data]
        for view in nest.views:
            tensor, shape = _origin(view.source), view.shape.data
            seen = counted.get(tensor, np.zeros(0, bool))
            if tensor not in early or seen is None:
                continue
            axes = [_touched(i, n, nest.extents) for i, n in zip(view.indices, shape, strict=True)]
            before, after = np.count_nonzero(seen), prod(map(len, axes))
            counted[tensor] = None
            if (share := _unmasked(view, conditions)) < 1:
                after = max(int(after * share), int(before))
            elif after < prod(shape):
                seen = seen if seen.size else np.zeros(shape_of(tensor), bool)
                seen.reshape(shape)[np.ix_(*axes)] = True
                counted[tensor], after = seen, int(np.count_nonzero(seen))
            shares[nest] += int(after - before) * width(format_of(tensor))
    return shares
