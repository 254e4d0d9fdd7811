"""The floor of an offloaded program: each needed weight, input and output, crossing once."""

from collections import Counter
from math import prod

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp, DecodeOp, EncodeOp, WindowsOp
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.formats import Array, width

_MOVES = WindowsOp | EncodeOp | DecodeOp | nn.ReshapeOp | nn.TransposeOp | nn.SliceOp | nn.PadOp


def _unpadded(x: Array) -> int:
    """The elements of a weight, without the zeros at the end of each axis."""
    return prod(int(used.max(initial=-1)) + 1 for used in _used(x))


def _used(x: Array) -> list[Array]:
    axes = range(x.ndim)
    return [np.flatnonzero(x.any(tuple(other for other in axes if other != axis))) for axis in axes]


def floor_bytes(block: Block, weights: Weights) -> Counter[Operation]:
    """Each call's share. What the host only repeats or pads is needed once, or not at all."""
    early: set[SSAValue] = set(block.args)  # needs nothing from an accelerator
    for op in block.ops:
        if not isinstance(op, CallOp) and set(op.operands) <= early:
            early.update(op.results)
    late = set(program.returned(block))  # reaches an output by the host alone
    for op in reversed(list(block.ops)):
        if not isinstance(op, CallOp) and not late.isdisjoint(op.results):
            late.update(op.operands)

    shares: Counter[Operation] = Counter()
    counted: set[SSAValue] = set()
    for op in block.ops:
        if not isinstance(op, CallOp):
            continue
        for x in early.intersection(op.inputs):
            source, count = x, prod(shape_of(x))
            while isinstance(source.owner, _MOVES) and not isinstance(source.owner, nn.SliceOp):
                source = source.owner.operands[0]
                count = min(count, prod(shape_of(source)))
            if source not in counted:
                constant = weights.constant(source)
                shares[op] += (count if constant is None else _unpadded(constant)) * width(
                    format_of(x)
                )
                counted.add(source)
        if op.result in late:
            y: SSAValue = op.result
            count = prod(shape_of(y))
            while isinstance(user := y.get_user_of_unique_use(), _MOVES):
                y = user.results[0]
                count = min(count, prod(shape_of(y)))
            shares[op] += count * width(format_of(op.result))
    return shares
