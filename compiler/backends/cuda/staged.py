"""Prints a tensor-core product whose threads copy the operands, through a pipeline of cp.async."""

from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue

from accc.backends.cfamily.addressing import LANE, condition, unproven
from accc.backends.cfamily.kernel import VECTOR_BYTES
from accc.backends.cfamily.scalars import type_name
from accc.backends.cuda import tensor_cores
from accc.backends.cuda.product import ProductKernel
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.targets.cuda.shared import SUM_PADDING, TILE_ALIGNMENT, Layout


@dataclass(frozen=True)
class Operand:
    """A tensor-core input: its view, the dimension of its rows, and its place within a stage."""

    view: SSAValue
    dim: str
    rows: int
    offset: int


class StagedKernel(ProductKernel):
    HEADER = "tensor_cores.cuh"

    def product(self) -> None:
        array, k = self.arrays[self.sum.accumulator], self.depth
        used = [lt.tile_op(x).used_dims - set(array.dims[:-2]) for x in self.form.leaf.inputs]
        self.require(
            list(self.nest.reduced) == ["k"]
            and len(self.form.copies) == 2
            and used == [{dim, "k"} for dim in array.dims[-2:]]
        )
        *_, m, n = array.shape
        try:
            spelled = tensor_cores.staged_leaf(self.unit, self.form.formats, m, n, k, self.threads)
        except ValueError as error:
            raise self.refuse(str(error)) from error
        self.declarations += filter(None, [spelled.declarations])

        starts, stage_bytes = self.operand_stages([rows * k * self.form.width for rows in (m, n)])
        views = [self.form.sources[tile] for tile in self.form.leaf.inputs]
        operands = list(map(Operand, views, array.dims[-2:], (m, n), starts))
        steps, ahead, pitch = ceil_div(self.spans["k"].size, k), self.stages - 1, n + SUM_PADDING
        self.expect(self.sum.accumulator, Layout(0, pitch=pitch))
        self.needs_shared(max(min(ahead + 1, steps) * stage_bytes, m * pitch * 4))
        self.result.work = {
            "arithmetic": prod(self.nest.extents.values()) / self.unit.peak,
            "shared memory": self.blocks * steps * 2 * stage_bytes / 128,
        }

        out = self.out
        sum = type_name(self.unit.sums)
        out.line(f"extern __shared__ __align__({TILE_ALIGNMENT}) {sum} {array.name}[];")
        out.line(
            f"const uint32 stages = shared_address({array.name});  // the sum reuses their room"
        )
        out.line(f"{spelled.type} product;")
        step = self.counter("k", steps)
        with out.block(f"auto fetch = [&](int {step})", ";"):
            with out.block(f"if ({step} < {steps})"):
                out.line(f"const uint32 stage = stages + {step} % {ahead + 1} * {stage_bytes};")
                for operand in operands:
                    self._fetch(operand, step)
            out.line("commit_copies();")
        places = (f"stage + {at}" if at else "stage" for at in starts)
        self.pipeline(steps, stage_bytes, ", ".join(places))
        out.line(f"product.store({array.name});")
        self.epilogue_from_shared(pitch)

    def pipeline(
        self, steps: int, stage_bytes: int, operands: str, barrier: str = "__syncthreads();"
    ) -> None:
        """The loop in which `product` starts on the `operands` of each stage that `fetch` fills."""
        out, ahead = self.out, self.stages - 1
        if ahead:
            with self.repeat("early", ahead) as early:
                out.line(f"fetch({early});")
        out.line("#pragma unroll 1")
        with out.block(f"for (int step = 0; step < {steps}; ++step)"):
            if not ahead:
                out.line(barrier)
                out.line("fetch(step);")
            out.line(f"wait_copies<{max(ahead - 1, 0)}>();")
            out.line("product.publish_copies();")
            out.line(barrier)
            out.line(f"const uint32 stage = stages + step % {ahead + 1} * {stage_bytes};")
            lines = [f"product.start({operands});"]
            if ahead:  # behind an asynchronous product, and ahead of one that takes the warps
                lines.insert(bool(self.unit.instructions), f"fetch(step + {ahead});")
            for line in (*lines, "product.wait();"):
                out.line(line)
        out.line("__syncthreads();")

    def _fetch(self, operand: Operand, step: Index) -> None:
        """The block's threads copy one tile of an input."""
        chunks = self.depth * width(format_of(operand.view)) // VECTOR_BYTES
        with self.distribute(operand.rows * chunks, Index.of("thread"), self.threads) as item:
            self.copy_chunk(operand, step, *item.divmod(chunks, self.extents))

    def copy_chunk(self, operand: Operand, step: Index, row: Index, chunk: Index) -> None:
        """Copy 16 bytes of a step's tile to the `stage`."""
        source, depth, k, span = operand.view, "k", self.depth, self.spans["k"]
        lanes = VECTOR_BYTES // width(format_of(source))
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
