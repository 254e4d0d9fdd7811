"""What the kernels share in which a whole block works on one reduction."""

from abc import abstractmethod
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily.kernel import Array as Buffer
from accc.backends.cuda.kernel import Argument, CudaKernel
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import access_of
from accc.dialects.weights import Weights
from accc.passes.gpu.matrix import weight_matrix
from accc.runtime.formats import Array
from accc.targets.gpu import WARP, Gpu


class ProductKernel(CudaKernel):
    """The nest is grid loops around one sum, which the loops over `REDUCED` add tiles to."""

    MAX_PARTS = 8
    REDUCED = "k"
    FORM = ""

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        sums = [op for op in nest.walk() if isinstance(op, lt.AccumulateOp)]
        self.require(len(sums) == 1)
        self.sum = sums[0]
        self.loops: list[lt.ForOp] = []
        block = self.sum.body.block
        while isinstance(loop := block.first_op, lt.ForOp) and not (loop.next_op or loop.operands):
            self.loops.append(loop)
            block = loop.body.block
        leaf = block.last_op
        self.require(isinstance(leaf, lt.ContractOp))
        assert isinstance(leaf, lt.ContractOp)
        self.leaf, self.unit = leaf, leaf.unit.data if leaf.unit else "none"
        self.copies = {x.target: x for x in block.ops if isinstance(x, lt.CopyOp)}
        accumulator = lt.tile_op(self.sum.accumulator)
        self.require(
            "".join(each.dim.data for each in self.loops) == self.REDUCED
            and all(each.kind_name in ("sequential", "pipelined") for each in self.loops)
            and [x for x in block.ops if not isinstance(x, lt.CopyOp | lt.BufferOp)] == [leaf]
            and self.copies.keys() <= set(leaf.inputs)
            and all(isinstance(x.source.owner, lt.ViewOp) for x in self.copies.values())
            and leaf.target is self.sum.accumulator
            and (format_of(leaf.target), float(self.sum.initial.data)) == ("float32", 0)
            and len(set(map(format_of, leaf.inputs))) == 1
            and isinstance(accumulator, lt.BufferOp)
            and accumulator.over is not None
            and all(x.dim.data in nest.reduced for x in self.sum.loops[len(accumulator.loops) :])
            and all(x.kind_name == "grid" for x in self.sum.loops if x.dim.data in nest.reduced)
        )
        assert isinstance(accumulator, lt.BufferOp)
        self.accumulator, self.format = accumulator, format_of(leaf.inputs[0])
        self.depth, stages = self.loops[-1].step.data, self.loops[-1].stages
        ahead = stages is not None and all(x.asynchronous for x in self.copies.values())
        self.stages = stages.data if stages and ahead else 1

    def require(self, condition: object) -> None:
        if not condition:
            raise self.refuse(f"a block accumulates once, from 0, into float32. {self.FORM}")

    def steps(self) -> dict[str, int]:
        """The block's share of each of g, m, n, t and k, which at most one grid loop cuts."""
        cuts = {loop.dim.data: loop.step.data for loop in self.sum.loops}
        extents = self.nest.extents
        self.require(
            extents.keys() == set("gmntk")
            and self.nest.reduced.keys() == set("tk")
            and len(cuts) == len(self.sum.loops)
            and all(loop.kind_name == "grid" for loop in self.sum.loops)
            and cuts.keys() >= set("gmn")
            and cuts["g"] == 1
            and all(
                lt.tile_op(tile).used_dims.isdisjoint(other)
                for tile, other in zip(self.leaf.inputs, "nm", strict=True)
            )
        )
        return {**extents, "k": -(-extents["k"] // self.depth) * self.depth, **cuts}

    def constant(self, view: SSAValue) -> Array | None:
        """The weights behind a view, over g, n, t and k."""
        access = access_of(view)
        array = self.weights.constant(access.source) if access.source else None
        if array is None or access.lookups:
            return None
        return weight_matrix(access, self.nest.extents, array)

    def pass_image(self, image: Array) -> str:
        """Add an argument for weights in the leaf's own format."""
        data = np.ascontiguousarray(image).reshape(-1).view(np.uint8)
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
        """Print the reduction, and then its finish."""

    def finish_from_shared(self, pitch: int, barrier: str = "__syncthreads();") -> None:
        """The sums are in shared memory, in rows of `pitch`. A cluster's blocks add theirs up."""
        array: Buffer = self.arrays[self.sum.accumulator]
        self.require(self.accumulator.level.data == "shared" and prod(array.shape[:-2]) == 1)
        self.arrays[self.sum.accumulator] = replace(array, shape=[*array.shape[:-1], pitch])
        barrier = "sync_cluster();" if self.parts > 1 else barrier
        self.out.line(barrier)
        self.block(self.sum.finish.block)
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
