"""cuda-plan-launch"""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import cuda, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of, format_of
from accc.dialects.weights import Weights, weights_of
from accc.passes.cuda.tile_gpu import checked_gpu
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda import shared
from accc.targets.cuda.fragments import SharedTile
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.narrow import NarrowProduct
from accc.targets.cuda.product import Product, has_fragments, is_shared, product_unit
from accc.targets.cuda.shared import (
    PIPELINE_BARRIER_BYTES,
    TILE_ALIGNMENT,
    Layout,
    SharedPlan,
    shape_of_buffer,
)
from accc.targets.cuda.sparse import SPARSE_PRODUCTS, blocks_of_each
from accc.targets.cuda.units import Family

_VECTOR_BYTES = 16
# Beside a kernel's other tensors, one of this size does not stay in L2 as a whole.
_LARGE_BYTES = 8 << 20


@dataclass(frozen=True)
class PlanLaunchPass(ModulePass):
    """Give each buffer in shared memory its offset and layout, and each nest its launch's size.

    A nest with `spread` asks for so much shared memory that a multiprocessor holds only its share
    of the blocks. Otherwise a kernel that starts early piles them on those that were free first.

    A kernel starts at the end of a large tensor that was touched last, which L2 still holds.
    """

    name = "cuda-plan-launch"
    arch: str = "sm_90a"
    multiprocessors: int = 132

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        gpu = checked_gpu(self.arch, self.multiprocessors)
        nests = [x for x in program.main_block(op).ops if isinstance(x, lt.NestOp)]
        ends: dict[SSAValue, bool] = {}
        for nest in nests:
            if any(isinstance(x, cuda.LaunchOp) for x in nest.body.ops):
                continue
            plan = _plan(nest, gpu, weights_of(ctx, op))
            for tile, layout in plan.buffers.items():
                old = lt.tile_op(tile)
                assert isinstance(old, lt.StorageOp)
                new = cuda.SharedOp.make([tile.type], like=old.like, over=old.over, **vars(layout))
                Rewriter.replace_op(old, new)
            pipelines = [x for x in nest.body.ops if isinstance(x, cuda.PipelineOp)]
            for number, pipeline in enumerate(pipelines):
                pipeline.barriers = IntAttr((plan.barriers or 0) + number * PIPELINE_BARRIER_BYTES)
            blocks, cluster = _grid(nest, gpu)
            size, most = plan.size, nest.spread.data if nest.spread else 0
            shares = (n for n in range(1, most + 1) if blocks <= gpu.blocks_at_once(n, cluster))
            if (share := next(shares, 0)) and nest is not nests[0]:  # which finds the GPU idle
                size = max(size, gpu.shared_share(share + 1) + 128)
            nest.spread = None
            launch = cuda.LaunchOp.make(blocks=blocks, shared=size, backwards=_turns(nest, ends))
            Rewriter.insert_op(launch, InsertPoint.at_start(nest.body.block))


def _turns(nest: lt.NestOp, ends: dict[SSAValue, bool]) -> bool:
    """Whether to run backwards. `ends` says of the last kernel's tensors if it did."""
    large = [x for x in nest.sources if x in ends and bytes_of(x) >= _LARGE_BYTES]
    unit = product_unit(nest)
    free = not (unit and unit.family in SPARSE_PRODUCTS) and not any(
        isinstance(x, cuda.PersistentOp) and x.snake for x in nest.walk()
    )
    backwards = free and bool(large) and not ends[max(large, key=bytes_of)]
    ends.clear()
    for tensor in nest.tensors:
        ends[tensor] = backwards
        if join := lt.join_of(tensor):
            ends[join.result] = backwards
    return backwards


def _grid(nest: lt.NestOp, gpu: Gpu) -> tuple[int, int]:
    """The blocks of the launch, and how many of them share a reduction as a cluster."""
    work = [x for x in nest.walk() if isinstance(x, lt.LeafOp | lt.CopyOp)]
    loops = [x for x in work[0].loops if x.kind_name == "grid"] if work else []
    blocks, per_sm = prod(x.trips for x in loops), nest.blocks_per_sm
    count = per_sm.data if per_sm else 1
    if (unit := product_unit(nest)) and unit.family == Family.BLOCKED:
        filters = prod(x.trips for x in loops if x.dim.data != "m")
        blocks = filters * blocks_of_each(filters, blocks // filters, count, gpu)
    elif any(isinstance(x, cuda.PersistentOp) for x in nest.walk()):
        blocks = min(blocks, count * gpu.multiprocessors)
    return blocks, prod(x.trips for x in loops if x.dim.data in nest.reduced)


def _plan(nest: lt.NestOp, gpu: Gpu, weights: Weights) -> SharedPlan:
    if (unit := product_unit(nest)) is None:
        return _streams(nest) if has_fragments(nest) else _end_to_end(nest)
    product = Product(nest, gpu, weights)
    if unit.family != Family.SPECIALISED:
        product.require(is_shared(product.accumulator) == (unit.family != Family.BLOCKED))
    if unit.family == Family.NARROW:
        return NarrowProduct(product).layouts()
    if unit.family in SPARSE_PRODUCTS:
        return SPARSE_PRODUCTS[unit.family](product).layouts()
    return _tensor_core_plan(product)


def _end_to_end(nest: lt.NestOp) -> SharedPlan:
    buffers, size = dict[SSAValue, Layout](), 0
    for op in nest.walk():
        if isinstance(op, lt.StorageOp) and is_shared(op):
            shape, pitch = shape_of_buffer(op), _pitch(op)
            buffers[op.result] = Layout(size, pitch=pitch)
            count = prod(shape[:-1]) * pitch if pitch else prod(shape)
            size += round_up(count * width(format_of(op.result)), _VECTOR_BYTES)
    return SharedPlan(buffers, size)


def _pitch(op: lt.StorageOp) -> int | None:
    """mma.sync reads a run of eight rows at once. An odd number of runs keeps their banks apart."""
    users = [use.operation for use in op.result.uses]
    products = [x for x in users if isinstance(x, lt.ContractOp) and x.unit]
    if not products or len(shape := shape_of_buffer(op)) < 2:
        return None
    summed = any(x.target is op.result for x in products)
    run = shared.SUM_PADDING if summed else _VECTOR_BYTES // width(format_of(op.result))
    return shape[-1] + run if shape[-1] % (2 * run) == 0 else None


def _streams(nest: lt.NestOp) -> SharedPlan:
    """The stages of each pipeline in turn, and then their barriers."""
    buffers, size = dict[SSAValue, Layout](), 0
    for op in (x for x in nest.walk() if isinstance(x, lt.ReceiveOp)):
        buffer, pipeline = op.tile.owner, op.channel.owner
        if isinstance(buffer, lt.BufferOp) and isinstance(pipeline, cuda.PipelineOp):
            tile = SharedTile.of(buffer)
            buffers[op.tile] = Layout(size, shared.swizzle(tile.panel_bytes), None, tile.stride)
            size += tile.stride * pipeline.stages.data
    return SharedPlan(buffers, size + len(buffers) * PIPELINE_BARRIER_BYTES, size)


def _tensor_core_plan(product: Product) -> SharedPlan:
    """Stages of two operands. A sum in shared memory reuses their room once they are consumed."""
    shape, depth, unit = shape_of_buffer(product.accumulator), product.depth, product.unit
    product.require(len(shape) >= 2 and len(product.sources) == 2)
    *_, rows, columns = shape
    first = round_up(rows * depth * product.width, TILE_ALIGNMENT)
    stride = first + round_up(unit.weight_bytes(columns, depth, product.width), TILE_ALIGNMENT)
    swizzle = shared.swizzle(depth * product.width)
    if swizzle not in cuda.LAYOUTS:
        swizzle = "row_major"  # the leaf refuses this step, with its rule
    buffers = {
        tile: Layout(at, swizzle, None, stride)
        for tile, at in zip(product.leaf.inputs, (0, first), strict=True)
    }
    stages, size = product.stages, 0
    if is_shared(product.accumulator):
        pitch = columns + (shared.SPARSE_SUM_PADDING if unit.is_sparse else shared.SUM_PADDING)
        buffers[product.sum.accumulator] = Layout(0, pitch=pitch)
        size = rows * (columns + shared.SUM_PADDING) * 4
    if product.pipeline is None:
        steps = ceil_div(shared.block_sizes(product.sum)["k"], depth)
        return SharedPlan(buffers, max(size, min(stages, steps) * stride))
    size = max(size, stages * stride)
    return SharedPlan(buffers, size + PIPELINE_BARRIER_BYTES, size)
