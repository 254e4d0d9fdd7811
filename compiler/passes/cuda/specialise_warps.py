"""cuda-specialise-warps"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import cuda, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, element_type, format_of
from accc.dialects.index import flatten
from accc.dialects.weights import weights_of
from accc.passes.cuda.hopper import REBALANCED, Tile
from accc.passes.cuda.tile_gpu import checked_gpu
from accc.runtime.formats import width
from accc.targets.cuda.gpu import WARP, WARP_GROUP
from accc.targets.cuda.product import Product, is_shared, product_unit, refusal
from accc.targets.cuda.sparse import Blocked
from accc.targets.cuda.units import Family

# What a producer keeps of its registers, by the number of consumer groups that take the rest.
_PRODUCER_REGISTERS = {2: 40, 3: 32}


@dataclass(frozen=True)
class SpecialiseWarpsPass(ModulePass):
    """Split a Hopper or BLOCKED kernel into a producer role and a consumer role.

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
    warps, rebalances = threads // WARP, tile.rebalances(gpu)
    # Registers change hands between whole warp groups.
    end = warps + (WARP_GROUP // WARP if rebalances else 1)
    producer = _role(warps, end, _PRODUCER_REGISTERS[groups] if rebalances else None)
    consumer = _role(0, warps, REBALANCED[groups] if rebalances else None)
    product.nest.threads = IntAttr(end * WARP)

    loads, in_registers = product.full_size_loads(), not is_shared(product.accumulator)
    prefetches = []
    early = in_registers and tile.loads_early(gpu, sum(width(format_of(x.source)) for x in loads))
    for load in loads:
        view = load.source.owner
        assert isinstance(view, lt.ViewOp)
        if early:
            load.asynchronous = UnitAttr()
        elif flatten(view.indices, view.shape.data, product.nest.extents).coefficient("n") == 1:
            prefetches.append(cuda.PrefetchOp.make(source=load.source))
    tiles = prod(loop.trips for loop in product.sum.loops)
    persistent = in_registers and tiles > per_sm * gpu.multiprocessors
    _split(product, product.stages, producer, consumer, persistent, prefetches)


def _blocked(product: Product) -> None:
    blocked = Blocked(product)
    warps = blocked.rows // WARP
    _split(product, blocked.stages, _role(warps, product.threads // WARP), _role(0, warps), True)


def _role(first: int, end: int, registers: int | None = None) -> cuda.WarpsOp:
    return cuda.WarpsOp.make((), [Region(Block())], first=first, end=end, registers=registers)


def _split(
    product: Product,
    stages: int,
    producer: cuda.WarpsOp,
    consumer: cuda.WarpsOp,
    persistent: bool,
    prefetches: Sequence[Operation] = (),
) -> None:
    types = [lt.ChannelType(element_type(product.format))] * len(product.copies)
    pipeline = cuda.PipelineOp.make(types, stages=stages)
    product.loops[-1].kind = product.loops[-1].stages = None
    sends: list[Operation] = []
    for copy, channel in zip(product.copies, pipeline.channels, strict=True):
        channel.name_hint = f"{copy.source.name_hint}_stages"
        sends.append(lt.SendOp.make(tile=copy.source, channel=channel))
        Rewriter.replace_op(copy, lt.ReceiveOp.make(tile=copy.target, channel=channel))
    outermost, body = product.sum.loops[0], product.nest.body.block
    product.require(outermost.next_op is None)
    body.detach_op(outermost)
    produced = _in_loops(product.sum.loops, [*_in_loops(product.loops, sends), *prefetches])
    for role, ops in zip(
        (producer, consumer), (produced, list[Operation]([outermost])), strict=True
    ):
        if persistent:
            ops = [cuda.PersistentOp.make((), [Region(Block(ops))])]
        role.body.block.add_ops(ops)
    tasks = [Region(Block([role])) for role in (producer, consumer)]
    body.add_ops([pipeline, lt.ConcurrentOp.make((), tasks)])


def _in_loops(loops: Sequence[lt.ForOp], ops: list[Operation]) -> list[Operation]:
    for loop in reversed(loops):
        fields = {"dim": loop.dim, "step": loop.step, "kind": loop.kind}
        ops = [lt.ForOp.make((), [Region(Block(ops))], **fields)]
    return ops
