"""Reads any tiled nest into the tree that the FPGA models judge.

A leaf, a copy or a channel's end is as wide as its tile: whatever is left of the ranges around it
happens in one cycle.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod

from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.nn.scalar import to_body
from accc.runtime.formats import FLOATS, width
from accc.runtime.integers import ceil_div
from accc.scheduling.fpga import tree as plain
from accc.scheduling.fpga.tree import LINE_BYTES, SPATIAL
from accc.targets.fpga import arithmetic
from accc.targets.fpga.addresses import inside_share, offset_of, pattern, stride_of

REGISTERS = "registers"
# The vendor's compiler unrolls a loop that has no directive, if trips times size is at most this.
_UNROLL_LIMIT = 20
# A stride, how often it is kept up, and how many such stretches there are.
_Move = tuple[int, int, int]
_STEPS = (lt.LeafOp, lt.TransferOp, lt.SendOp, lt.ReceiveOp)


@dataclass(frozen=True)
class _Level:
    """An enclosing loop, with its largest step and number of trips."""

    dim: str
    step: int
    trips: int
    kind: str
    staged: bool


@dataclass(frozen=True)
class _Place:
    """The loops around an op, and for each dimension how many tiles there are of each size."""

    levels: tuple[_Level, ...]
    tiles: Mapping[str, Mapping[int, int]]

    def size(self, dim: str) -> int:
        return max(self.tiles[dim])

    def count(self, dim: str) -> int:
        return sum(self.tiles[dim].values())

    def inside(self, loop: lt.ForOp, kind: str) -> "_Place":
        dim, step = loop.dim.data, loop.step.data
        tiles: Counter[int] = Counter()
        for size, count in self.tiles[dim].items():
            tiles[step] += size // step * count
            tiles[size % step] += count
        sizes = {size: count for size, count in tiles.items() if size and count}
        staged = loop.stages is not None and loop.stages.data > 1
        level = _Level(dim, max(sizes), ceil_div(self.size(dim), step), kind, staged)
        return _Place((*self.levels, level), {**self.tiles, dim: sizes})

    def has(self, *kinds: str) -> bool:
        return any(level.kind in kinds for level in self.levels)


def _spans(op: lt.TileOp, sizes: Mapping[str, int]) -> list[int]:
    return [high - low + 1 for low, high in (index.range(sizes) for index in op.indices)] or [1]


def read_tree(nest: lt.NestOp) -> plain.Tree:
    return _Reader(nest).read()


class _Reader:
    def __init__(self, nest: lt.NestOp) -> None:
        self._nest, self._extents, self._reduced = nest, nest.extents, nest.reduced
        ops = list(nest.walk())
        kinds = {op.kind_name for op in ops if isinstance(op, lt.ForOp)}
        self._threaded = not kinds.isdisjoint(("grid", "thread"))
        self._dims = {op: op.used_dims for op in ops if isinstance(op, lt.TileOp)}
        self._memories: dict[Operation, plain.Memory] = {}
        self._words: dict[Operation, int] = {}
        self._channels: dict[Operation, plain.Memory] = {}

    def read(self) -> plain.Tree:
        whole = _Place((), {dim: {extent: 1} for dim, extent in self._extents.items()})
        body = self._block(self._nest.body.block, whole)
        memories, channels = tuple(self._memories.values()), tuple(self._channels.values())
        return plain.Tree(body, memories, channels, self._threaded)

    def _block(self, block: Block, place: _Place) -> tuple[plain.Node, ...]:
        nodes: list[plain.Node] = []
        for op in block.ops:
            match op:
                case lt.ForOp():
                    nodes.append(self._loop(op, place))
                case lt.AccumulateOp():
                    nodes += self._block(op.body.block, place) + self._block(
                        op.epilogue.block, place
                    )
                case lt.ConcurrentOp():
                    nodes.append(plain.Tasks(tuple(self._block(x.block, place) for x in op.tasks)))
                case lt.BarrierOp():
                    nodes.append(plain.Barrier())
                case lt.BufferOp():
                    self._memories[op] = self._memory(op, place)
                case lt.LeafOp() | lt.TransferOp() | lt.SendOp() | lt.ReceiveOp():
                    nodes.append(self._step(op, place))
        return tuple(nodes)

    def _used(self, tiles: Sequence[SSAValue]) -> frozenset[str]:
        return frozenset().union(*(self._dims[lt.tile_op(tile)] for tile in tiles))

    # Loops

    def _loop(self, loop: lt.ForOp, place: _Place) -> plain.Loop:
        dim, kind = loop.dim.data, loop.kind_name
        inner = place.inside(loop, kind)
        level = inner.levels[-1]
        if kind == "sequential" and (place.has("thread") or not self._threaded):
            size = 1 + self._size(loop.body.block, inner)
            if level.trips * size <= _UNROLL_LIMIT:
                kind, inner = "unrolled", place.inside(loop, "unrolled")
        body = self._block(loop.body.block, inner)
        if kind in SPATIAL:
            return plain.Loop(kind, level.trips, body)
        shifts = any(isinstance(op, lt.BufferOp) and op.circular for op in loop.body.ops)
        shifts |= any(
            isinstance(op, lt.BufferOp) and bool(op.circular)
            for child in loop.body.ops
            if isinstance(child, lt.ForOp) and child.kind_name == "unrolled"
            for op in child.body.ops
        )
        trips = inner.count(dim) / place.count(dim)
        recurrence = None if level.staged else self._recurrence(loop)
        return plain.Loop(kind, trips, body, level.staged, recurrence, shifts)

    def _size(self, block: Block, place: _Place) -> int:
        """About how many instructions a loop body is, before the vendor's compiler unrolls it."""
        size = 0
        for op in block.ops:
            if isinstance(op, lt.ForOp):
                inner = place.inside(op, op.kind_name)
                trips, body = inner.levels[-1].trips, self._size(op.body.block, inner)
                size += body * trips if op.kind_name == "unrolled" else body + (trips > 1)
            elif isinstance(op, lt.LeafOp | lt.TransferOp):
                size += prod(map(place.size, self._used(op.operands)))
            else:
                size += sum(self._size(region.block, place) for region in op.regions)
        return size

    def _recurrence(self, loop: lt.ForOp) -> str | None:
        if loop.dim.data not in self._reduced:
            return "float" if loop.carried else None
        for op in loop.walk():
            if isinstance(op, lt.ContractOp | lt.ReduceOp):
                target = lt.tile_op(op.target)
                if not isinstance(target, lt.BufferOp) or target.level.data != REGISTERS:
                    return "ram"
                sums = isinstance(op, lt.ContractOp) or op.function.data in ("add", "mul")
                return "float" if sums and format_of(op.target) in FLOATS else "logic"
        return None

    # Memories

    def _memory(self, op: lt.BufferOp, place: _Place) -> plain.Memory:
        """A word is the least that any op takes along the buffer's last axis."""
        elements = prod(_spans(op, {dim: place.size(dim) for dim in self._extents}))
        banks, registers = op.banks.data if op.banks else 1, op.level.data == REGISTERS
        users = (use.operation for use in op.result.uses)
        taken = [_spans(op, x.tile_sizes)[-1] for x in users if isinstance(x, _STEPS)]
        word = self._words[op] = 1 if registers else min(taken, default=1)
        copies = 2 if place.levels and place.levels[-1].staged else 1
        if registers and self._threaded and not place.has("thread"):
            elements = 1  # each work-item carries its own part along the pipeline
        elif registers:
            copies *= prod(x.trips for x in place.levels if x.kind in ("unrolled", "simd"))
        depth = ceil_div(elements, banks * word) * copies
        return plain.Memory(registers, 8 * width(format_of(op.result)) * word, depth, banks)

    def _use(self, op: lt.BufferOp, store: bool, place: _Place) -> plain.Use:
        kinds = ("unrolled", "simd") if self._threaded else SPATIAL
        copies = prod(x.trips for x in place.levels if x.kind in kinds and x.dim in self._dims[op])
        elements = prod(_spans(op, {dim: place.size(dim) for dim in self._extents}))
        words = 1 if self._is_shared(place) else copies * ceil_div(elements, self._words[op])
        return plain.Use(list(self._memories).index(op), store, words)

    def _is_shared(self, place: _Place) -> bool:
        """Outside thread loops, the work-items of a group share an op, element by element."""
        return self._threaded and not place.has("thread")

    # Steps

    def _step(self, op: Operation, place: _Place) -> plain.Step:
        tiles = [x for x in op.operands if isinstance(x.type, lt.TileType)]
        dims = self._used(tiles)
        stores = [False] * (len(tiles) - 1) + [not isinstance(op, lt.SendOp)]
        accessed = list(zip(map(lt.tile_op, tiles), stores, strict=True))
        if isinstance(op, lt.ContractOp | lt.ReduceOp):
            accessed.append((accessed[-1][0], False))
        for tile, _ in accessed:  # it grows, as lookups may have lookups
            lookups = tile.lookups if isinstance(tile, lt.ViewOp) else ()
            accessed += [(lt.tile_op(lookup), False) for lookup in lookups]
        if isinstance(op, lt.SendOp):
            channel = op.channel.owner
            assert isinstance(channel, lt.ChannelOp)
            bits = prod(map(place.size, dims)) * 8 * width(format_of(op.tile))
            self._channels[channel] = plain.Memory(False, bits, channel.depth.data)

        transfers = tuple(
            self._transfer(op, tile, store, dims, place)
            for tile, store in accessed
            if isinstance(tile, lt.WindowOp)
        )
        uses = tuple(
            self._use(tile, store, place)
            for tile, store in accessed
            if isinstance(tile, lt.BufferOp)
        )
        if not isinstance(op, lt.LeafOp):
            return plain.Step({}, {}, transfers, uses)
        kept = self._used([op.target])
        terms, result = prod(map(place.size, dims - kept)), format_of(op.target)
        if isinstance(op, lt.MapOp):
            operations, chain = arithmetic.of_body(to_body(op.body))
        else:
            function = op.function.data if isinstance(op, lt.ReduceOp) else "add"
            factors = max(map(format_of, op.inputs), key=width) if len(op.inputs) > 1 else None
            operations = arithmetic.of_fold(function, result, terms, factors)[0]
            # Copies of the leaf that add to the same result make its tree deeper.
            joined = [x for x in place.levels if x.kind == "unrolled" and x.dim not in kept]
            chain = arithmetic.of_fold(
                function, result, terms * prod(x.trips for x in joined), factors
            )[1]
        results = prod(map(place.size, kept))
        counts = {kind: count * results for kind, count in operations.items()}
        return plain.Step(counts, dict(chain), transfers, uses)

    def _transfer(
        self, op: Operation, tile: lt.WindowOp, store: bool, dims: frozenset[str], place: _Place
    ) -> plain.Transfer:
        element, offset = width(format_of(tile.result)), offset_of(tile.indices, tile.shape.data)
        target = lt.tile_op(op.target) if isinstance(op, lt.TransferOp) else None
        mirrored = isinstance(target, lt.StorageOp) and target.like is not None
        if isinstance(target, lt.StorageOp) and target.circular and place.levels:
            sliding = place.levels[-1].dim  # what overlaps along it is already there
            dims -= {d for i in tile.indices if sliding in i.variables for d in i.variables} - {
                sliding
            }
        strides = {dim: stride_of(offset, dim, n) for dim, n in self._extents.items()}

        def moves(dim: str, step: int, count: int) -> _Move:
            stride, reach = strides[dim]
            kept = min(count, max(reach // step, 1))
            return stride * step, kept, ceil_div(count, kept)

        own = [moves(dim, 1, place.size(dim)) for dim in sorted(dims)]
        copies = [moves(x.dim, x.step, x.trips) for x in place.levels if x.kind in SPATIAL[:2]]
        at_once = pattern(move[:2] for move in own + copies)
        ports = at_once.pieces * prod(move[2] for move in own + copies)
        timed = [(x, moves(x.dim, x.step, x.trips)) for x in place.levels]
        run, jump = self._run(at_once.length, timed)
        if tile.operands[1:]:  # indirect indices go anywhere
            run, jump = at_once.length, prod(tile.shape.data)
        elif ports > 1 and self._is_shared(place):  # the pieces follow each other
            run, jump = at_once.length, min(x[0] for x in own if x[0] > at_once.length or x[2] > 1)

        # A copy that mirrors a view brings each element once. Anything else asks at every point.
        points = prod(
            extent if dim in dims else place.count(dim) for dim, extent in self._extents.items()
        )
        # A channel's word is read whole, and what lies past the last axis is replaced afterwards.
        checked = slice(-1 if isinstance(op, lt.SendOp) else None)
        share = inside_share(tile.indices[checked], tile.shape.data[checked], self._extents)
        if mirrored:
            alone = pattern(move[:2] for move in own)
            distinct = alone.length * alone.pieces * prod(move[2] for move in own)
            share *= distinct / prod(map(place.size, dims))
        # Copies of the loop body that want the same element share one request.
        shared = [
            x for x in place.levels if x.kind in SPATIAL[:2] and x.dim not in self._dims[tile]
        ]
        elements = points * share / (1 if store else prod(x.trips for x in shared))
        cooperative = self._is_shared(place)
        return plain.Transfer(
            store,
            elements * element,
            run * element,
            jump * element,
            element * (1 if cooperative else at_once.length),
            1 if cooperative else ports,
            int(self._is_aligned(offset, element, run)),
            elements / prod(tile.shape.data),
        )

    def _run(self, length: int, levels: Sequence[tuple[_Level, _Move]]) -> tuple[int, int]:
        """How far a piece of `length` grows as time passes, and the stride that ends it.

        Work-items take turns in a pipeline, so what follows an access is the next work-item's.
        """
        kinds = ("thread", "grid") if self._threaded else ("sequential", "pipelined")
        for level, (stride, count, stretches) in reversed(levels):
            if level.kind not in kinds or level.trips == 1 or (self._threaded and not stride):
                continue
            if not 0 < stride <= length or level.kind == "grid":
                return length, stride or length
            length += stride * (count - 1)
            if stretches > 1:
                return length, 2 * length
        return length, length

    def _is_aligned(self, offset: Index, element: int, run: int) -> bool:
        """Whether runs stay within lines, or start on one."""
        far = [c for _, c in offset.terms if abs(c) >= run]
        start = gcd(offset.constant, run, *far) * element
        return start % LINE_BYTES == 0 or (start >= run * element and LINE_BYTES % start == 0)
