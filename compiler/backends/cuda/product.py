"""What the kernels share in which a whole block works on one reduction."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily.kernel import Array as Buffer
from accc.backends.cuda.kernel import Argument, CudaKernel
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.index import Index
from accc.dialects.weights import Weights
from accc.runtime.formats import Array
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.product import Product, is_shared
from accc.targets.cuda.shared import TILE_ALIGNMENT, Layout, SharedPlan, swizzle


class ProductKernel(CudaKernel):
    """The sum of a `Product`, with its loops over reduced dimensions, is one hand-tuned leaf."""

    MAX_PARTS = 8

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self.form = form = Product(nest, gpu, weights)
        self.sum, self.accumulator, self.unit = form.sum, form.accumulator, form.unit
        self.format, self.depth, self.stages = form.format, form.depth, form.stages
        self.require = form.require

    def layout_of(self, tile: SSAValue) -> Layout:
        if not isinstance(op := lt.tile_op(tile), cuda.SharedOp):
            raise self.refuse("a buffer in shared memory is a `cuda.shared` at this stage")
        return Layout.of(op)

    def expect(self, tile: SSAValue, wanted: Layout) -> None:
        if self.layout_of(tile) != wanted:
            raise self.refuse(f"on {self.unit.name}, %{tile.name_hint} must be `{wanted}`")

    def follow(self, plan: SharedPlan) -> None:
        """For a leaf that has only one layout."""
        for tile, layout in plan.buffers.items():
            self.expect(tile, layout)
        self.needs_shared(plan.size)

    def operand_stages(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Where two tensor-core operands of these sizes lie in a stage, and the stages' stride."""
        tiles = self.form.leaf.inputs
        starts, stride = [self.layout_of(x).at for x in tiles], self.layout_of(tiles[0]).stride or 0
        for tile, at in zip(tiles, starts, strict=True):
            self.expect(tile, Layout(at, swizzle(self.depth * self.form.width), None, stride))
        (low, size), (high, last) = sorted(zip(starts, sizes, strict=True))
        if any(x % TILE_ALIGNMENT for x in (*starts, stride)) or not (
            low + size <= high <= stride - last
        ):
            raise self.refuse(
                f"operands of {sizes[0]} and {sizes[1]} bytes must lie apart within a stage's "
                f"stride, on multiples of {TILE_ALIGNMENT}"
            )
        return starts, stride

    def roles(self) -> tuple[cuda.WarpsOp, cuda.WarpsOp]:
        """The producer and the consumer."""
        roles = [x for x in self.nest.walk() if isinstance(x, cuda.WarpsOp)]
        roles.sort(key=lambda role: role.is_ancestor(self.sum))
        self.require(len(roles) == 2 and self.form.pipeline and not self.form.copies)
        self.require(self.form.loops[-1].kind_name == "sequential")
        for op in self.nest.walk():
            if getattr(op, "snake", None) or getattr(op, "cp_async", None):
                raise self.refuse("`snake` and `cp_async` are for kernels with fragments")
        producer, consumer = roles
        ends = consumer.first.data, consumer.end.data, producer.end.data * WARP
        if ends != (0, producer.first.data, self.result.threads):
            raise self.refuse("the consumer has a block's first warps, and the producer the rest")
        return producer, consumer

    def pass_packed(self, packed: Array) -> str:
        """Add an argument for weights in the leaf's own format."""
        data = np.ascontiguousarray(packed).reshape(-1).view(np.uint8)
        self.result.arguments.append(Argument("const uint8* __restrict__", "weights", data))
        return "weights"

    def op(self, op: Operation) -> None:
        if op is self.accumulator:
            self.declare(self.accumulator)
        elif op is self.sum:
            self.product()
        else:
            super().op(op)

    @abstractmethod
    def product(self) -> None:
        """Print the reduction, and then its epilogue."""

    def epilogue_from_shared(self, pitch: int, barrier: str = "__syncthreads();") -> None:
        """The sums are in shared memory, in rows of `pitch`. A cluster's blocks add theirs up."""
        array: Buffer = self.arrays[self.sum.accumulator]
        self.require(is_shared(self.accumulator) and prod(array.shape[:-2]) == 1)
        self.arrays[self.sum.accumulator] = replace(array, shape=[*array.shape[:-1], pitch])
        barrier = "sync_cluster();" if self.parts > 1 else barrier
        self.out.line(barrier)
        self.block(self.sum.epilogue.block)
        # No block may leave, or start on another tile, while its sum is still being read.
        if self.parts > 1 or any(outer.kind_name != "grid" for outer in self.sum.loops):
            self.out.line(barrier)

    def is_combined(self, tile: SSAValue) -> bool:
        return self.parts > 1 and tile is self.sum.accumulator

    def combine_vector(self, target: str, source: str, lanes: int) -> str:
        return f"add_parts<{lanes}, {self.parts}>({target}, {source});"

    def workers(self) -> tuple[Index, int]:
        """A cluster's blocks finish their tile warp by warp, so that they share a small one."""
        part = Index.of("block").divmod(self.parts, self.extents)[1]
        warp, lane = Index.of("thread").divmod(WARP, self.extents)
        return (warp * self.parts + part) * WARP + lane, self.parts * self.threads
