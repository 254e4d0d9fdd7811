"""CUDA's part of the kernel printer: shared memory, pipelined copies, tensor cores and clusters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import LANE, condition, unproven
from accc.backends.cfamily.kernel import VECTOR_BYTES, Array, KernelPrinter
from accc.backends.cuda import tensor_cores
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.runtime.formats import width
from accc.targets.gpu import Gpu

ENTRY = "accc_kernel"
PRELUDE = "prelude.cuh"
_TILE_ALIGNMENT = 1024  # the period of the widest swizzle
_ACCUMULATOR_PADDING = 8  # as in the prelude's store_fragment


@dataclass(frozen=True)
class _Operand:
    """A tensor-core input: its copy, the dimension of its rows, and its place within a stage."""

    copy: lt.CopyOp
    dim: str
    rows: int
    offset: int


class CudaKernel(KernelPrinter):
    BLOCK_ID = "blockIdx.x"
    THREAD_ID = "threadIdx.x"

    def __init__(self, nest: lt.NestOp, gpu: Gpu) -> None:
        super().__init__(nest)
        self.gpu = gpu
        self.shared_bytes = 0
        self._declarations = ""
        self._accumulator: SSAValue | None = None
        if self.parts > gpu.cluster_blocks:
            raise self.refuse(
                f"{gpu.arch} splits a reduction over at most {gpu.cluster_blocks} blocks, "
                f"not {self.parts}"
            )
        body = self.print()
        if self.shared_bytes > gpu.shared_bytes:
            raise self.refuse(
                f"the tiles take {self.shared_bytes} bytes of shared memory, and {gpu.arch} has "
                f"{gpu.shared_bytes}; use smaller tiles or fewer stages"
            )
        self.source = self._source(body)

    def _source(self, body: Sequence[str]) -> str:
        parameters = ",\n".join(
            f"    {'' if x in self.nest.outputs else 'const '}"
            f"{scalars.type_name(format_of(x))}* __restrict__ {name}"
            for x, name in self.parameters.items()
        )
        cluster = f" __cluster_dims__({self.parts})" if self.parts > 1 else ""
        lines = [
            f'#include "{PRELUDE}"\n',
            *filter(None, [self._declarations]),
            f'extern "C" __global__ void __launch_bounds__({self.threads}){cluster} {ENTRY}(',
            parameters + ") {",
            *body,
            "}\n",
        ]
        return "\n".join(lines)

    def declare_registers(self, format: str, name: str, count: int) -> str:
        return f"alignas({VECTOR_BYTES}) {scalars.type_name(format)} {name}[{count}];"

    def copy_vector(self, target: str, source: str, format: str, lanes: int) -> str:
        return f"copy_vector<{lanes}>({target}, {source});"

    def is_combined(self, tile: SSAValue) -> bool:
        return self.parts > 1 and tile is self._accumulator

    def combine_vector(self, target: str, source: str, lanes: int) -> str:
        return f"add_parts<{lanes}, {self.parts}>({target}, {source});"

    def workers(self) -> tuple[Index, int]:
        """The blocks of a cluster finish their common tile together."""
        part = Index.of("block").divmod(self.parts, self.extents)[1]
        return part * self.threads + "thread", self.parts * self.threads

    def op(self, op: Operation) -> None:
        if self.in_thread:
            return super().op(op)
        match op:
            case lt.BufferOp() if op.level.data == "shared" and op.over:
                self.declare(op)
            case lt.AccumulateOp():
                self._product(op)
            case lt.BarrierOp():
                self.out.line("__syncthreads();")
            case _:
                super().op(op)

    def _product(self, op: lt.AccumulateOp) -> None:
        """A reduction on tensor cores. Its sum stays in registers until it is complete."""
        loop, leaf, copies = self._match(op)
        array, depth = self.arrays[op.accumulator], loop.dim.data
        *_, m, n = array.shape
        k = loop.step.data
        format = format_of(leaf.inputs[0])
        unit = leaf.unit.data if leaf.unit else "none"
        try:
            spelled = tensor_cores.leaf(unit, format, m, n, k, self.threads, self.gpu)
        except ValueError as error:
            raise self.refuse(str(error)) from error
        self._declarations = spelled.declarations

        operands, stage_bytes = [], 0
        for copy, dim, rows in zip(copies, array.dims[-2:], (m, n), strict=True):
            operands.append(_Operand(copy, dim, rows, stage_bytes))
            stage_bytes += -(-rows * k * width(format) // _TILE_ALIGNMENT) * _TILE_ALIGNMENT
        steps = -(-self.spans[depth].size // k)
        ahead = loop.stages.data - 1 if loop.stages and all(c.asynchronous for c in copies) else 0
        pitch = n + _ACCUMULATOR_PADDING
        self.shared_bytes = max(min(ahead + 1, steps) * stage_bytes, m * pitch * 4)

        out = self.out
        out.line(f"extern __shared__ __align__({_TILE_ALIGNMENT}) float {array.name}[];")
        out.line(
            f"const uint32 stages = shared_address({array.name});  // the sum reuses their room"
        )
        out.line(f"{spelled.type} product;")
        step = self.counter(depth, steps)
        with out.block(f"auto fetch = [&](int {step})", ";"):
            with out.block(f"if ({step} < {steps})"):
                out.line(f"const uint32 stage = stages + {step} % {ahead + 1} * {stage_bytes};")
                for operand in operands:
                    self._fetch(operand, depth, step, k)
            out.line("commit_copies();")
        if ahead:
            with self.repeat("early", ahead) as early:
                out.line(f"fetch({early});")
        out.line("#pragma unroll 1")
        with out.block(f"for (int step = 0; step < {steps}; ++step)"):
            if not ahead:
                out.line("__syncthreads();")
                out.line("fetch(step);")
            out.line(f"wait_copies<{max(ahead - 1, 0)}>();")
            out.line("product.publish_copies();")
            out.line("__syncthreads();")
            out.line(f"const uint32 stage = stages + step % {ahead + 1} * {stage_bytes};")
            lines = [f"product.start(stage, stage + {operands[1].offset});"]
            if ahead:  # behind an asynchronous product, and ahead of one that takes the warps
                lines.insert(unit == "wgmma", f"fetch(step + {ahead});")
            for line in (*lines, "product.wait();"):
                out.line(line)
        barrier = "sync_cluster();" if self.parts > 1 else "__syncthreads();"
        for line in ("__syncthreads();", f"product.store({array.name});", barrier):
            out.line(line)

        self._accumulator = op.accumulator
        self.arrays[op.accumulator] = replace(array, shape=[*array.shape[:-1], pitch])
        self.block(op.finish.block)
        # No block may leave, or start on another tile, while its sum is still being read.
        if self.parts > 1 or any(outer.kind_name != "grid" for outer in op.loops):
            out.line(barrier)

    def _match(self, op: lt.AccumulateOp) -> tuple[lt.ForOp, lt.ContractOp, list[lt.CopyOp]]:
        """The loop, the leaf and the two copies of a block's reduction."""
        loop, array = op.body.block.first_op, self.arrays.get(op.accumulator)
        if isinstance(loop, lt.ForOp) and not (loop.next_op or loop.operands) and array:
            leaf = loop.body.block.last_op
            copies = {x.target: x for x in loop.body.ops if isinstance(x, lt.CopyOp)}
            others = [x for x in loop.body.ops if not isinstance(x, lt.CopyOp | lt.BufferOp)]
            if (
                isinstance(leaf, lt.ContractOp)
                and others == [leaf]
                and copies.keys() == set(leaf.inputs)
                and self._is_matrix_product(op, array, loop, leaf)
            ):
                return loop, leaf, [copies[tile] for tile in leaf.inputs]
        raise self.refuse(
            "a block accumulates once, from 0, into shared float32 over rows and columns. Inside, "
            "one loop over the only reduced dimension copies two views to shared buffers and "
            "contracts them. Any other loop over that dimension is on the grid"
        )

    def _is_matrix_product(
        self, op: lt.AccumulateOp, array: Array, loop: lt.ForOp, leaf: lt.ContractOp
    ) -> bool:
        depth, outer = loop.dim.data, set(array.dims[:-2])
        used = [lt.tile_op(tile).used_dims - outer for tile in leaf.inputs]
        declared_in = lt.tile_op(op.accumulator).loops
        return (
            self._accumulator is None
            and leaf.target is op.accumulator
            and (format_of(op.accumulator), float(op.initial.data)) == ("float32", 0)
            and len(set(map(format_of, leaf.inputs))) == 1
            and list(self.nest.reduced) == [depth]
            and loop.kind_name in ("sequential", "pipelined")
            and prod(array.shape[:-2]) == 1
            and used == [{dim, depth} for dim in array.dims[-2:]]
            and all(x.dim.data == depth for x in op.loops[len(declared_in) :])
            and all(x.kind_name == "grid" for x in op.loops if x.dim.data == depth)
        )

    def _fetch(self, operand: _Operand, depth: str, step: Index, k: int) -> None:
        """The block's threads copy one tile of an input, a 16-byte chunk at a time."""
        source, span = operand.copy.source, self.spans[depth]
        lanes = VECTOR_BYTES // width(format_of(source))
        count = operand.rows * k // lanes
        with self.distribute(count, Index.of("thread"), self.threads) as item:
            row, chunk = item.divmod(k // lanes, self.extents)
            point = self.corner()
            point[operand.dim] += row
            point[depth] += step * k + chunk * lanes
            self.extents[LANE] = lanes
            lanewise = {**point, depth: point[depth] + LANE}

            def guards(at: dict[str, Index]) -> tuple[Index, ...]:
                ragged = [
                    *self.within(at, [operand.dim, depth]),
                    at[depth] - span.start - span.size,
                ]
                return unproven(ragged, self.extents)

            element = self.element(source, point) if isinstance(source.owner, lt.ViewOp) else None
            if (
                element is None
                or float(element.fill) != 0
                or not self.element(source, lanewise).is_vector(lanes, guards(lanewise))
            ):
                raise self.refuse(
                    f"tensor cores need zero-filled views that are contiguous along {depth}, in "
                    f"aligned runs of {lanes}"
                )
            layout = f"Operand<{operand.rows}, {k * width(element.format)}>"
            place = f"{layout}::offset({self.spell(row)}, {self.spell(chunk)})"
            present = condition([*element.bounds, *guards(point)], self.extents)
            self.out.line(f"copy_async(stage + {operand.offset} + {place},")
            self.out.line(f"           &{self.place(element)},")
            self.out.line(f"           {present});")
