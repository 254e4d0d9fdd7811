"""The `nn` dialect: a small, closed set of operations on whole tensors."""

from xdsl.ir import Dialect

from accc.dialects.attributes import IntAttr, IntsAttr, NumberAttr, WordAttr, WordsAttr
from accc.dialects.nn.composites import AttentionOp, CompositeOp, LayerNormOp, LstmOp, SoftmaxOp
from accc.dialects.nn.narrow import DequantizeOp
from accc.dialects.nn.ops import (
    AccumulatingOp,
    ConcatOp,
    ConvOp,
    ElementwiseOp,
    GatherOp,
    MatmulOp,
    PadOp,
    PoolOp,
    ReduceOp,
    ReshapeOp,
    SliceOp,
    TensorOp,
    TransposeOp,
)
from accc.dialects.nn.scalar import LiteralOp, ScalarOp, YieldOp
from accc.dialects.weights import WeightOp

__all__ = [
    "NN",
    "AccumulatingOp",
    "AttentionOp",
    "CompositeOp",
    "ConcatOp",
    "ConvOp",
    "DequantizeOp",
    "ElementwiseOp",
    "GatherOp",
    "LayerNormOp",
    "LstmOp",
    "MatmulOp",
    "PadOp",
    "PoolOp",
    "ReduceOp",
    "ReshapeOp",
    "SliceOp",
    "SoftmaxOp",
    "TensorOp",
    "TransposeOp",
    "WeightOp",
]

NN = Dialect(
    "nn",
    [
        *(WeightOp, DequantizeOp, ConvOp, MatmulOp, PoolOp, ReduceOp, ElementwiseOp),
        *(SoftmaxOp, LayerNormOp, LstmOp, AttentionOp),
        *(ReshapeOp, TransposeOp, SliceOp, PadOp, ConcatOp, GatherOp),
        *(LiteralOp, ScalarOp, YieldOp),
    ],
    [IntAttr, IntsAttr, NumberAttr, WordAttr, WordsAttr],
)
