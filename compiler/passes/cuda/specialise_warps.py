"""cuda-specialise-warps"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import cuda, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, element_type, format_of
from accc.dialects.index import flatten
from accc.dialects.looptree.operator import access_of
from accc.dialects.weights import weights_of
from accc.passes.cuda.hopper import Tile
from accc.passes.cuda.tile_gpu import checked_gpu
from accc.runtime.formats import width
from accc.targets.cuda.fragments import MAX_SIDE, SharedTile, sides, tensor_map
from accc.targets.cuda.gpu import REBALANCED, WARP, WARP_GROUP, Gpu
from accc.targets.cuda.product import Product, has_fragments, is_shared, product_unit, refusal
from accc.targets.cuda.shared import PIPELINE_BARRIER_BYTES
from accc.targets.cuda.sparse import Blocked
from accc.targets.cuda.units import Family


@dataclass(frozen=True)
class SpecialiseWarpsPass(ModulePass):
    """Split a Hopper or BLOCKED kernel, or one with fragments, into a producer and a consumer.

    The producer repeats the nest's loops, and sends each operand into a pipeline. The consumer
    receives it and does the rest. Where the sums stay in registers and there are more tiles than
    blocks fit the GPU, both roles become persistent.
    """

    name = "cuda-specialise-warps"
    arch: str = "sm_90a"
    multiprocessors: int = 132

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        gpu = checked_gpu(self.arch, self.multiprocessors)
        for nest in (x for x in program.main_block(op).ops if isinstance(x, lt.NestOp)):
            unit = product_unit(nest)
            if has_fragments(nest) and not any(isinstance(x, cuda.WarpsOp) for x in nest.walk()):
                _streamed(nest, gpu)
            if unit and unit.family in (Family.SPECIALISED, Family.BLOCKED):
                product = Product(nest, gpu, weights_of(ctx, op))
                if product.pipeline is None:
                    (_blocked if unit.family == Family.BLOCKED else _hopper)(product)


def _hopper(product: Product) -> None:
    cut, gpu, threads = product.steps(), product.gpu, product.threads
    if threads % WARP_GROUP:
        raise refusal(product.nest, f"{threads} threads cannot share a tile in warp groups of 128")
    groups, per_sm = threads // WARP_GROUP, product.blocks_per_sm
    shape = cut["m"], cut["n"], groups, product.depth, cut["t"], cut["k"]
    tile = Tile(product.unit.name, *shape, product.stages, per_sm)
    producer, consumer = _roles(product.nest, threads // WARP, tile.rebalances(gpu))

    loads, in_registers = product.full_size_loads(), not is_shared(product.accumulator)
    prefetches = []
    early = in_registers and tile.loads_early(gpu, sum(width(format_of(x.source)) for x in loads))
    tiles, extents = prod(loop.trips for loop in product.sum.loops), product.nest.extents
    persistent = in_registers and tiles > per_sm * gpu.multiprocessors
    for load in loads:
        view = load.source.owner
        assert isinstance(view, lt.ViewOp)
        if early:
            load.asynchronous = UnitAttr()
        # A short sum hides no load from DRAM, but a persistent producer is several tiles ahead.
        ahead = not early or (persistent and prod(view.shape.data) >= extents["m"] * extents["n"])
        if ahead and flatten(view.indices, view.shape.data, extents).coefficient("n") == 1:
            prefetches.append(cuda.PrefetchOp.make(source=load.source))
    _split(product, product.stages, producer, consumer, persistent, prefetches)


def _blocked(product: Product) -> None:
    blocked = Blocked(product)
    warps = blocked.rows // WARP
    _split(product, blocked.stages, _role(warps, product.threads // WARP), _role(0, warps), True)


def _streamed(nest: lt.NestOp, gpu: Gpu) -> None:
    """Each copy to shared memory gets a pipeline, with the stages of its loop.

    Outside pipelined loops, an `async` copy of a persistent block has a second stage if that fits.
    """
    copies = [
        x for x in nest.walk() if isinstance(x, lt.CopyOp) and is_shared(lt.tile_op(x.target))
    ]
    threads, work = nest.threads.data if nest.threads else 0, nest.body.block.last_op
    others = [x for x in nest.body.ops if x is not work and not isinstance(x, lt.WindowOp)]
    if not (copies and isinstance(work, lt.ForOp)) or others or threads % WARP:
        raise refusal(nest, "whole warps share fragments, in grid loops that copy their operands")
    per_sm = nest.blocks_per_sm.data if nest.blocks_per_sm else 1
    tiles = prod(x.trips for x in copies[0].loops if x.kind_name == "grid")
    persistent = tiles > per_sm * gpu.multiprocessors
    stages, sizes = dict[lt.CopyOp, int](), dict[lt.CopyOp, int]()
    for copy in copies:
        buffer, loop = lt.tile_op(copy.target), copy.parent_op()
        assert isinstance(buffer, lt.StorageOp) and isinstance(loop, lt.ForOp)
        stages[copy] = loop.stages.data if loop.stages and copy.asynchronous else 1
        sizes[copy] = SharedTile.of(buffer).stride
    for copy in (x for x in copies if x.asynchronous and not x.loops[-1].stages and persistent):
        used = sum(stages[x] * sizes[x] + PIPELINE_BARRIER_BYTES for x in copies)
        stages[copy] += used + sizes[copy] <= gpu.shared_share(per_sm)

    sends: dict[Operation, Operation] = {}
    for copy in copies:
        rows, columns = sides(copy.target)
        direct = isinstance(copy.source.owner, lt.ViewOp) and copy.tile_sizes[rows] <= MAX_SIDE
        mapped = direct and tensor_map(access_of(copy.source), nest.extents, rows, columns)
        sends |= _pipeline([copy], stages=stages[copy], cp_async=not (gpu.has_tma and mapped))

    def produced(op: Operation) -> list[Operation]:
        if not isinstance(op, lt.ForOp):
            return [sends[op]] if op in sends else []
        if op.kind_name == "pipelined":
            op.kind = op.stages = None
        inner = [x for each in op.body.ops for x in produced(each)]
        return _in_loops([op], inner) if inner else []

    groups, rest = divmod(threads, WARP_GROUP)
    rebalances = gpu.has_wgmma and per_sm == 1 and not rest and groups in REBALANCED
    skips = any(isinstance(x, lt.ForOp) and x.conditions for x in nest.walk())
    roles = _roles(nest, threads // WARP, rebalances)
    _share(work, produced(work), *roles, persistent, snake=skips)


def _role(first: int, end: int, registers: int | None = None) -> cuda.WarpsOp:
    return cuda.WarpsOp.make((), [Region(Block())], first=first, end=end, registers=registers)


def _roles(nest: lt.NestOp, warps: int, rebalances: bool) -> tuple[cuda.WarpsOp, cuda.WarpsOp]:
    """A producer after so many consumer warps. Registers change hands between whole warp groups."""
    end = warps + (WARP_GROUP // WARP if rebalances else 1)
    kept, taken = REBALANCED[warps * WARP // WARP_GROUP] if rebalances else (None, None)
    nest.threads = IntAttr(end * WARP)
    return _role(warps, end, kept), _role(0, warps, taken)


def _pipeline(copies: Sequence[lt.CopyOp], **fields: Any) -> dict[Operation, Operation]:
    """Turn the copies into receives from a new pipeline. Gives the send for each receive."""
    types = [lt.ChannelType(element_type(format_of(x.source))) for x in copies]
    pipeline, sends = cuda.PipelineOp.make(types, **fields), dict[Operation, Operation]()
    Rewriter.insert_op(pipeline, InsertPoint.before(copies[0].loops[0]))
    for copy, channel in zip(copies, pipeline.channels, strict=True):
        channel.name_hint = f"{copy.source.name_hint}_stages"
        receive = lt.ReceiveOp.make(tile=copy.target, channel=channel)
        sends[receive] = lt.SendOp.make(tile=copy.source, channel=channel)
        Rewriter.replace_op(copy, receive)
    return sends


def _split(
    product: Product,
    stages: int,
    producer: cuda.WarpsOp,
    consumer: cuda.WarpsOp,
    persistent: bool,
    prefetches: Sequence[Operation] = (),
) -> None:
    outermost = product.sum.loops[0]
    product.require(outermost.next_op is None)
    sends = list(_pipeline(product.copies, stages=stages).values())
    product.loops[-1].kind = product.loops[-1].stages = None
    produced = _in_loops(product.sum.loops, [*_in_loops(product.loops, sends), *prefetches])
    _share(outermost, produced, producer, consumer, persistent)


def _share(
    work: lt.ForOp,
    produced: list[Operation],
    producer: cuda.WarpsOp,
    consumer: cuda.WarpsOp,
    persistent: bool,
    snake: bool = False,
) -> None:
    body = work.nest.body.block
    body.detach_op(work)
    for role, ops in zip((producer, consumer), (produced, list[Operation]([work])), strict=True):
        if persistent:
            ops = [cuda.PersistentOp.make((), [Region(Block(ops))], snake=snake)]
        role.body.block.add_ops(ops)
    body.add_op(lt.ConcurrentOp.make((), [Region(Block([x])) for x in (producer, consumer)]))


def _in_loops(loops: Sequence[lt.ForOp], ops: list[Operation]) -> list[Operation]:
    for loop in reversed(loops):
        fields = {key: getattr(loop, key) for key in ("dim", "step", "kind", "conditions")}
        ops = [lt.ForOp.make((), [Region(Block(ops))], **fields)]
    return ops
