"""The `looptree` dialect: rolled loops, buffers at memory levels, copies and compute leaves."""

from xdsl.ir import Dialect

from accc.dialects.looptree.attributes import (
    AccessAttr,
    ChannelType,
    DimsAttr,
    ParetoSet,
    ParetoSetsAttr,
    TileType,
)
from accc.dialects.looptree.ops import (
    AccumulateOp,
    BarrierOp,
    BufferOp,
    ChannelOp,
    ConcurrentOp,
    ContractOp,
    CopyOp,
    ForOp,
    LeafOp,
    MapOp,
    NestedOp,
    NestOp,
    OutputOp,
    ReceiveOp,
    ReduceOp,
    SendOp,
    StorageOp,
    TileOp,
    TransferOp,
    ViewOp,
    WindowOp,
    YieldOp,
    tile_op,
)

__all__ = [
    "LOOPTREE",
    "AccumulateOp",
    "BarrierOp",
    "BufferOp",
    "ChannelOp",
    "ChannelType",
    "ConcurrentOp",
    "ContractOp",
    "CopyOp",
    "ForOp",
    "LeafOp",
    "MapOp",
    "NestOp",
    "NestedOp",
    "OutputOp",
    "ParetoSet",
    "ParetoSetsAttr",
    "ReceiveOp",
    "ReduceOp",
    "SendOp",
    "StorageOp",
    "TileOp",
    "TileType",
    "TransferOp",
    "ViewOp",
    "WindowOp",
    "YieldOp",
    "tile_op",
]

LOOPTREE = Dialect(
    "looptree",
    [
        *(NestOp, ViewOp, OutputOp, BufferOp, ForOp, YieldOp, CopyOp, BarrierOp),
        *(AccumulateOp, ContractOp, ReduceOp, MapOp),
        *(ConcurrentOp, ChannelOp, SendOp, ReceiveOp),
    ],
    [TileType, ChannelType, DimsAttr, AccessAttr, ParetoSetsAttr],
)
