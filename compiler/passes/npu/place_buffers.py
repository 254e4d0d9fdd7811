"""accel-place-buffers"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of, format_of
from accc.dialects.index import flatten
from accc.dialects.looptree.geometry import buffer_bytes
from accc.passes.npu.residency import room_of
from accc.runtime.formats import width
from accc.scheduling.arena import largest_gap
from accc.targets.npu.bands import band, band_loop
from accc.targets.npu.chip import Memories, scratchpad_size


@dataclass(frozen=True)
class PlaceBuffersPass(ModulePass, Memories):
    """Give each nest's buffers addresses in the largest gap between the resident tensors.

    A buffer is in use from its declaration to its last use, so later ones reuse its room. One in a
    pipelined loop gets two addresses. Fused nests keep their bands, and what they hold from one
    band to the next, throughout.
    """

    name = "accel-place-buffers"
    capacity: int | str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        memories = self.memories(scratchpad_size(op, self.capacity))
        capacity = memories[accel.SCRATCHPAD].size
        for buffer in op.walk():
            if isinstance(buffer, accel.BufferOp) and buffer.level not in memories:
                where = program.describe(buffer)
                raise PassFailedException(f"in {where}: the chip has no memory for {buffer.level}")
        for each, live in accel.live_residents(program.main_block(op)):
            where = program.describe(each)
            if any(map(accel.is_band, each.results)):
                continue
            replaced = _overwritten(each, live)
            taken = sorted(
                (accel.resident_address(x) or 0, room_of(x, self.bank))
                for x in live
                if x is not replaced
            )
            for (address, size), (limit, _) in pairwise([*taken, (capacity, 0)]):
                if address + size > limit:
                    raise PassFailedException(
                        f"in {where}: the tensor at {address} ends at byte {address + size}, but "
                        f"has room up to {limit} only"
                    )
            for level, memory in memories.items() if isinstance(each, lt.NestOp) else ():
                assert isinstance(each, lt.NestOp)
                start, free = largest_gap(taken if level == accel.SCRATCHPAD else [], memory.size)
                needed = _Placer(level, self.bank).chain(accel.chain_of(each), start) - start
                if needed > free:
                    place = "" if level == accel.SCRATCHPAD else f" in {level}"
                    raise PassFailedException(
                        f"in {where}: the buffers{place} take {needed} bytes, and {free} are free; "
                        "use smaller tiles"
                    )


def _overwritten(op: Operation, live: Sequence[SSAValue]) -> SSAValue | None:
    """The operand whose place a nest's result may take: its last use, element for element."""
    if not isinstance(op, lt.NestOp) or len(op.outputs) != 1 or len(accel.chain_of(op)) > 1:
        return None
    result = op.outputs[0]

    def layout(tensor: SSAValue) -> tuple[int | None, int, int]:
        return accel.resident_address(tensor), bytes_of(tensor), width(format_of(tensor))

    for x in (x for x in op.sources if x in live and layout(x) == layout(result)):
        consumers = [use.operation for use in x.uses]
        later = (
            op.parent and op.parent.find_ancestor_op_in_block(consumer) for consumer in consumers
        )
        windows = [w for w in op.body.ops if isinstance(w, lt.WindowOp) and w.tensor in (x, result)]
        places = {flatten(w.indices, w.shape.data, op.extents) for w in windows}
        users = {use.operation for w in windows for use in w.result.uses}
        steps = [user for user in users if not isinstance(user, lt.StorageOp)]
        if len(places) == len(steps) == 1 and not any(
            y and op.is_before_in_block(y) for y in later
        ):
            return x
    return None


class _Placer:
    """Places the buffers of one memory. Each method takes the first free address, and gives the
    first that it never uses."""

    def __init__(self, level: str, bank: int) -> None:
        self._level, self._bank = level, bank
        self._placed: set[Operation] = set()

    def _waits(self, op: Operation) -> bool:
        return isinstance(op, accel.BufferOp) and op.level == self._level and op not in self._placed

    def _buffer(self, op: Operation, top: int) -> int:
        assert isinstance(op, accel.BufferOp)
        self._placed.add(op)
        size = buffer_bytes(op) + -buffer_bytes(op) % self._bank
        double = any(map(_is_double, op.loops))
        op.offset, op.twin = IntAttr(top), IntAttr(top + size) if double else None
        return top + size * (1 + double)

    def chain(self, nests: Sequence[lt.NestOp], top: int) -> int:
        for nest in nests[:-1] if self._level == accel.SCRATCHPAD else ():
            size = band(tensor := nest.outputs[0]).size
            Rewriter.replace_value_with_new_type(tensor, accel.band_type(tensor, top))
            top += size + -size % self._bank
        for nest in nests:
            lasting: list[Operation] = []
            if any(map(_is_double, nest.walk())):  # the next tile loads while this one finishes
                lasting = list(nest.walk())
            elif len(nests) > 1:
                inside = band_loop(nest).body.ops
                sliding = [op for op in inside if isinstance(op, lt.StorageOp) and op.circular]
                lasting = [*nest.body.ops, *sliding]
            for op in filter(self._waits, lasting):
                top = self._buffer(op, top)
        return max(self._block(nest.body.block, top) for nest in nests)

    def _block(self, block: Block, base: int) -> int:
        """The buffers of a block and of all within it form a stack."""
        position = {op: i for i, op in enumerate(block.ops)}
        stack: list[tuple[int, int]] = []  # the end of each buffer, and where it is last used
        highest = base
        for i, op in enumerate(block.ops):
            while stack and stack[-1][1] < i:
                stack.pop()
            top = stack[-1][0] if stack else base
            if isinstance(op, accel.BufferOp) and self._waits(op):
                users = (block.find_ancestor_op_in_block(use.operation) for use in op.result.uses)
                last = max((position[user] for user in users if user), default=i)
                if op.circular:  # it outlasts the iteration, and all that the next places first
                    top, last = highest, len(position)
                stack.append((self._buffer(op, top), last))
                highest = max(highest, stack[-1][0])
            for region in op.regions if isinstance(op, lt.ForOp | accel.WhenOp) else ():
                highest = max(highest, self._block(region.block, top))
        return highest


def _is_double(op: Operation) -> bool:
    return isinstance(op, lt.ForOp) and op.stages is not None and op.stages.data > 1
