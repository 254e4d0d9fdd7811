"""Weights of up to four bits, which cross the chip's boundary two to a byte.

The vector unit unpacks them on chip. A layer whose unpacked weights would crowd the scratchpad is
cut along its output channels, so that each piece is unpacked just before it is used.
"""

import numpy as np
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn
from accc.dialects.attributes import bytes_of, format_of, shape_of, tensor_type
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.nn.expression import Scalar, call
from accc.dialects.weights import Weights
from accc.runtime.formats import Array
from accc.runtime.numbers.integers import pack_nibbles

PACKED_BITS = 4
# The share of the scratchpad that the unpacked weights of one piece may take.
_SHARE = 4
_MOST_PIECES = 64


def pack_weights(op: nn.ConvOp | nn.MatmulOp, weights: Weights, capacity: int) -> bool:
    """Replace `op` by ops that read its weights packed, unless that would move more bytes."""
    w = weights.constant(op.operands[1])
    assert w is not None
    shape, axis = shape_of(op.result), 1 if isinstance(op, nn.ConvOp) else w.ndim - 1
    weight_axis = 0 if isinstance(op, nn.ConvOp) else axis
    channels = shape[axis]
    size = min(capacity // _SHARE // (w.size // channels), channels)
    if size < channels:
        size -= size % 2
        # Each piece reads the whole input, and their results are copied into one.
        crowded = bytes_of(op.operands[0]) + 2 * bytes_of(op.result) > capacity // 2
        if crowded or size * _MOST_PIECES < channels or op.plain_attributes.get("groups", 1) > 1:
            return False
    b = NnBuilder(InsertPoint.before(op), weights)
    b.location = op.location
    pieces: list[Value] = []
    for start in range(0, channels, size):
        kept = range(start, min(start + size, channels))
        epilogue_operands = [
            b.materialise(b.along(b.known(x), axis, kept) if shape_of(x)[axis] > len(kept) else x)
            for x in op.epilogue_operands
        ]
        operands = [op.operands[0], _unpacked(b, w.take(kept, weight_axis)), *epilogue_operands]
        piece = op.rebuilt(operands, format_of(op.result), op.scalar_body)
        Rewriter.insert_op(piece, InsertPoint.before(op))
        cut = [len(kept) if i == axis else n for i, n in enumerate(shape)]
        type = tensor_type(cut, format_of(op.result))
        pieces.append(Rewriter.replace_value_with_new_type(piece.result, type))
    whole = b.materialise(b.concat(pieces, axis))
    Rewriter.replace_op(op, [], [whole])
    return True


def _unpacked(b: NnBuilder, w: Array) -> SSAValue:
    """Each byte is read twice on chip: once shifted left, for its low half, and once as it is."""
    packed = b.materialise(pack_nibbles(w.ravel()).view(w.dtype).reshape(-1, 1))

    def nibble(byte: Scalar, shift: Scalar) -> Scalar:
        return call("shr", call("shl", byte, shift), PACKED_BITS)

    pairs = b.compute(nibble, packed, np.array([[PACKED_BITS, 0]], w.dtype))
    flat = b.reshape(pairs, [w.size + w.size % 2])
    return b.materialise(b.reshape(b.along(flat, 0, range(w.size)), w.shape))
