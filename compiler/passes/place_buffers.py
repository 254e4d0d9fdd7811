"""accel-place-buffers"""

from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of
from accc.dialects.looptree.geometry import buffer_bytes
from accc.scheduling.arena import largest_gap


@dataclass(frozen=True)
class PlaceBuffersPass(ModulePass):
    """Give each nest's buffers addresses in the largest gap between the resident tensors.

    A buffer is in use from its declaration to its last use, so later ones reuse its room.
    """

    name = "accel-place-buffers"
    capacity: int

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each, live in accel.live_residents(program.main_block(op)):
            where = program.describe(each)
            taken = sorted((accel.resident_address(x) or 0, bytes_of(x)) for x in live)
            for (address, size), (limit, _) in pairwise([*taken, (self.capacity, 0)]):
                if address + size > limit:
                    raise PassFailedException(
                        f"in {where}: the tensor at {address} ends at byte {address + size}, but "
                        f"has room up to {limit} only"
                    )
            if isinstance(each, lt.NestOp):
                start, free = largest_gap(taken, self.capacity)
                if (needed := _place(each.body.block, start) - start) > free:
                    raise PassFailedException(
                        f"in {where}: the buffers take {needed} bytes, and {free} are free; "
                        "use smaller tiles"
                    )


def _place(block: Block, base: int) -> int:
    """Place the buffers of a block and of all within it as a stack, and give its peak."""
    position = {op: i for i, op in enumerate(block.ops)}
    stack: list[tuple[int, int]] = []  # the end of each buffer, and the position of its last use
    highest = base
    for i, op in enumerate(block.ops):
        while stack and stack[-1][1] < i:
            stack.pop()
        top = stack[-1][0] if stack else base
        if isinstance(op, accel.BufferOp):
            users = (block.find_ancestor_op_in_block(use.operation) for use in op.result.uses)
            last = max((position[user] for user in users if user), default=i)
            if op.circular:  # it must outlast the iteration, and all that the next one places first
                top, last = highest, len(position)
            op.offset = IntAttr(top)
            stack.append((top + buffer_bytes(op), last))
            highest = max(highest, stack[-1][0])
        for region in op.regions if isinstance(op, lt.ForOp | accel.WhenOp) else ():
            highest = max(highest, _place(region.block, top))
    return highest
