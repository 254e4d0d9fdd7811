"""Parts of a nest that run side by side, and the channels between them."""

from abc import ABC
from typing import ClassVar

from xdsl import irdl
from xdsl.traits import NoTerminator

from accc.dialects.attributes import (
    IntAttr,
    format_of,
)
from accc.dialects.looptree.attributes import (
    ChannelType,
    TileType,
)
from accc.dialects.looptree.ops import NestedOp, NestOp, verify_write
from accc.dialects.syntax import require


@irdl.irdl_op_definition
class ConcurrentOp(NestedOp):
    """Runs its regions as tasks side by side, and waits for all of them."""

    name = "looptree.concurrent"
    tasks = irdl.var_region_def("single_block")
    traits = irdl.traits_def(NoTerminator())

    def verify_in(self, nest: NestOp) -> None:
        require(len(self.tasks) > 1, "concurrency needs at least two tasks")


@irdl.irdl_op_definition
class ChannelOp(NestedOp):
    """A queue between tasks that holds `depth` tiles."""

    name = "looptree.channel"
    depth = irdl.prop_def(IntAttr)
    result = irdl.result_def(ChannelType)
    SYNTAX: ClassVar[str] = "depth $depth"

    def verify_in(self, nest: NestOp) -> None:
        require(self.depth.data > 0, "a channel holds at least one tile")


class PortOp(NestedOp, ABC):
    tile = irdl.operand_def(TileType)
    channel = irdl.operand_def(ChannelType)

    def verify_in(self, nest: NestOp) -> None:
        require(format_of(self.tile) == format_of(self.channel), "the channel has another format")


@irdl.irdl_op_definition
class SendOp(PortOp):
    """Queues the current ranges of a tile, waiting while the channel is full."""

    name = "looptree.send"
    SYNTAX: ClassVar[str] = "$tile | to $channel"


@irdl.irdl_op_definition
class ReceiveOp(PortOp):
    """Fills the current ranges of a tile, waiting while the channel is empty."""

    name = "looptree.receive"
    SYNTAX: ClassVar[str] = "$tile | from $channel"

    def verify_in(self, nest: NestOp) -> None:
        super().verify_in(nest)
        verify_write(self, self.tile, [], False)
