"""accel-place-buffers"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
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
from accc.runtime.integers import round_up
from accc.scheduling import arena
from accc.targets.npu.bands import (
    band_bytes,
    band_loops,
    have_same_tiles,
    lockstep_depth,
    output_of,
    tile_lifetimes,
)
from accc.targets.npu.chip import Memories, scratchpad_size

Span = tuple[int, int]  # an address and a size


@dataclass(frozen=True)
class PlaceBuffersPass(ModulePass, Memories):
    """Give each nest's buffers addresses in a gap between the resident tensors.

    A double buffer gets two. Buffers that share no room can be filled early, so they lie apart from
    each other and from the layer before, as far as the gap allows. Otherwise a buffer is in use
    from its declaration to its last use. Fused nests keep their bands, and what they hold from one
    band to the next, throughout, and share the rest. In lockstep, a tile may then take the place
    of one that has been read. Those with `cores` of their own run at once, so they lie apart too.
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
        before: dict[str, list[Span]] = {level: [] for level in memories}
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
                own = taken if level == accel.SCRATCHPAD else []
                before[level] = own + self._place(
                    each, level, arena.gaps(own, memory.size), before[level]
                )

    def _place(
        self, nest: lt.NestOp, level: str, free: Sequence[Span], before: Sequence[Span]
    ) -> list[Span]:
        """The room that a nest's buffers take of one memory."""
        chain, largest = accel.chain_of(nest), max((size for _, size in free), default=0)
        for sharing in _Sharing:
            placer = _Placer(chain, level, self.bank, sharing)
            if placer.size <= largest:
                break
        else:
            place = "" if level == accel.SCRATCHPAD else f" in {level}"
            raise PassFailedException(
                f"in {program.describe(nest)}: the buffers{place} take {placer.size} bytes, and "
                f"{largest} are free; use smaller tiles"
            )
        edges = {
            x for at, size in (*free, *before) for x in (at, at + size, at + size - placer.size)
        }
        starts = [x for x in edges if any(at <= x <= at + size - placer.size for at, size in free)]
        start = min(starts, key=lambda x: (placer.waiting(x, before), x), default=0)
        placer.commit(start)
        return [(start, placer.size)]


def _overwritten(op: Operation, live: Sequence[SSAValue]) -> SSAValue | None:
    """The operand whose place a nest's result may take: its last use, element for element, or in
    lockstep tile for tile."""
    if not isinstance(op, lt.NestOp) or len(op.outputs) != 1:
        return None
    result, chain = op.outputs[0], accel.chain_of(op)

    def layout(tensor: SSAValue) -> tuple[int | None, int, int]:
        return accel.resident_address(tensor), bytes_of(tensor), width(format_of(tensor))

    for x in (
        x for x in accel.chain_tensors(chain)[:-1] if x in live and layout(x) == layout(result)
    ):
        consumers = [use.operation for use in x.uses]
        later = (
            op.parent and op.parent.find_ancestor_op_in_block(consumer) for consumer in consumers
        )
        if any(y and op.is_before_in_block(y) for y in later):
            continue
        if len(chain) > 1:
            views = (view for view in consumers if view.parent_op() in chain)
            if (
                lockstep_depth(op)
                and x not in op.sources
                and have_same_tiles(output_of(result), views)
            ):
                return x
            continue
        windows = [w for w in op.body.ops if isinstance(w, lt.WindowOp) and w.tensor in (x, result)]
        places = {flatten(w.indices, w.shape.data, op.extents) for w in windows}
        users = {use.operation for w in windows for use in w.result.uses}
        steps = [user for user in users if not isinstance(user, lt.StorageOp)]
        if len(places) == len(steps) == 1:
            return x
    return None


class _Sharing(IntEnum):
    """What shares room, with all that is listed before it. Each step allows less to overlap."""

    WORKSPACES = 0  # of fused nests
    TURNS = 1  # what a fused nest loads for one turn only
    TILES = 2  # between nests in lockstep
    BUFFERS = 3  # of one nest


class _Placer:
    """Places the buffers of a chain of nests in one memory, from 0 on, in `size` bytes.

    Each private method takes the first free offset, and gives the first that it never uses.
    """

    def __init__(
        self, nests: Sequence[lt.NestOp], level: str, bank: int, sharing: _Sharing
    ) -> None:
        self._level, self._bank = level, bank
        self._buffers: dict[accel.BufferOp, Span] = {}
        bands = [nest.outputs[0] for nest in nests[:-1] if level == accel.SCRATCHPAD]
        in_turn = bands and sharing >= _Sharing.TILES and lockstep_depth(nests[-1])
        lifetimes = tile_lifetimes(nests) if in_turn else [(0, 0)] * len(bands)
        blocks = [arena.Block(band_bytes(x), *y) for x, y in zip(bands, lifetimes, strict=True)]
        offsets, top = arena.place(blocks, bank)
        self._bands = dict(zip(bands, offsets, strict=True))
        for nest in nests if len(nests) > 1 else ():
            *outer, inner = band_loops(nest)
            held = [*nest.body.ops, *(op for loop in outer for op in loop.body.ops)]
            staged = (op for op in inner.body.ops if isinstance(op, lt.StorageOp))
            early = sharing < _Sharing.TURNS
            lasting = [op for op in staged if op.circular or (early and _is_loaded(op))]
            top = self._apart([*held, *lasting], top)
        self.size = top
        for nest in nests:
            # With a double buffer, the next tile loads while this one finishes.
            if sharing >= _Sharing.BUFFERS and not any(map(_is_double, nest.walk())):
                self.size = max(self.size, self._block(nest.body.block, top))
            else:
                self.size = max(self.size, self._apart(nest.walk(), top))
            if nest.cores and sharing < _Sharing.TURNS:
                top = self.size

    def waiting(self, start: int, busy: Sequence[Span]) -> int:
        """From `start` on, how many bytes that DMA fills would lie on those that are `busy`."""
        overlap = 0
        for op, (offset, size) in self._buffers.items():
            if _is_loaded(op):
                low = start + offset
                overlap += sum(max(min(low + size, at + n) - max(low, at), 0) for at, n in busy)
        return overlap

    def commit(self, start: int) -> None:
        for op, (offset, size) in self._buffers.items():
            op.offset = IntAttr(start + offset)
            op.twin = IntAttr(start + offset + size) if op.is_double else None
        for tensor, offset in self._bands.items():
            band = (accel.band_of(tensor) or accel.Band(None))._replace(address=start + offset)
            Rewriter.replace_value_with_new_type(tensor, accel.band_type(tensor, band))

    def _waits(self, op: Operation) -> bool:
        return (
            isinstance(op, accel.BufferOp) and op.level == self._level and op not in self._buffers
        )

    def _buffer(self, op: Operation, top: int) -> int:
        assert isinstance(op, accel.BufferOp)
        size = round_up(buffer_bytes(op), self._bank)
        self._buffers[op] = top, size
        return top + size * (1 + op.is_double)

    def _apart(self, ops: Iterable[Operation], top: int) -> int:
        for op in filter(self._waits, ops):
            top = self._buffer(op, top)
        return top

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


def _is_loaded(op: lt.StorageOp) -> bool:
    users = (use.operation for use in op.result.uses)
    return any(isinstance(x, accel.DmaOp) and x.target is op.result for x in users)


def _is_double(op: Operation) -> bool:
    return isinstance(op, accel.BufferOp) and op.is_double
