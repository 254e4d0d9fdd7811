"""Prints a product whose weights stay packed until they are in registers."""

from math import prod

from accc.backends.cfamily.kernel import VECTOR_BYTES, KernelPrinter
from accc.backends.cfamily.scalars import literal, type_name
from accc.backends.cuda.staged import Operand, StagedKernel
from accc.backends.cuda.tensor_cores import wgmma_types
from accc.dialects import looptree as lt
from accc.dialects.index import Index
from accc.dialects.weights import Weights
from accc.runtime.integers import round_up
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.narrow import NarrowProduct
from accc.targets.cuda.shared import SPARSE_SUM_PADDING, TILE_ALIGNMENT
from accc.targets.cuda.strips import CHUNK


def _listed(*arguments: object) -> str:
    return ", ".join(str(x).lower() if isinstance(x, bool) else str(x) for x in arguments)


class NarrowKernel(StagedKernel):
    HEADER = "narrow.cuh"

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self._narrow = narrow = NarrowProduct(self.form)
        self.follow(narrow.layouts())
        self.result.work = {
            "arithmetic": prod(nest.extents.values()) / self.unit.peak,
            "shared memory": self.blocks * narrow.steps * 2 * narrow.stage_bytes / 128,
        }

    def print(self) -> list[str]:
        return KernelPrinter.print(self)  # without the wait, which is in `product`

    def _leaf_type(self) -> str:
        narrow, extents, grouped = self._narrow, self.nest.extents, bool(self.unit.instructions)
        strips, shares, stored = narrow.strips, narrow.shares, narrow.strips.weights
        zero = 0 if strips.has_zeros else stored.zeros.item()
        layout = (
            *(type_name(self.format), stored.bits, strips.block, type_name(strips.zero_format)),
            *(strips.has_zeros, zero, stored.table is not None, extents["n"], extents["k"]),
        )
        self.declarations += [f"using Weights = NarrowWeights<{_listed(*layout)}>;"]
        self.declarations += [wgmma_types(self.unit, self.form.formats, narrow.rows)]
        mma = "Wgmma" if grouped else self.unit.mma(*self.form.formats)
        shape = narrow.rows, self.depth, shares.across, shares.strips, shares.slices
        ragged = narrow.steps * self.depth * self.parts > round_up(extents["k"], CHUNK)
        return f"NarrowProduct<Weights, {_listed(mma, grouped, *shape, ragged)}>"

    def product(self) -> None:
        out, narrow, corner = self.out, self._narrow, self.corner()
        name, count = self.arrays[self.sum.accumulator].name, self.stages
        out.line(f"extern __shared__ __align__({TILE_ALIGNMENT}) float {name}[];")
        out.line(f"const uint32 stages = shared_address({name});  // the sum reuses their room")
        place = f"{self.spell(corner['g'])}, {self.spell(corner['n'])}"
        weights = self.pass_packed(narrow.strips.packed())
        out.line(
            f"{self._leaf_type()} product({weights}, {place}, {name} + {narrow.table_at // 4});"
        )

        step = self.counter("k", narrow.steps)
        channel = self.spell(corner["k"] + step * self.depth)
        stage, ahead = f"stages + {step} % {count} * {narrow.stage_bytes}", count - 1
        fetch = f"product.fetch({stage} + {narrow.input_bytes}, {channel});"
        out.line("#pragma unroll")
        with out.block(f"for (int {step} = 0; {step} < {min(ahead, narrow.steps)}; ++{step})"):
            out.line(fetch)
        out.line("if (!await_inputs()) return;")
        with out.block(f"auto fetch = [&](int {step})", ";"):
            with out.block(f"if ({step} < {narrow.steps})"):
                out.line(f"const uint32 stage = {stage};")
                out.line(f"if ({step} >= {ahead}) {fetch}")
                self._fetch_inputs(step)
            out.line("commit_copies();")
        packed = f"(const uint8*){name} + (stage - stages) + {narrow.input_bytes}"
        self.pipeline(narrow.steps, narrow.stage_bytes, f"stage, {packed}", "product.sync_slice();")
        factor = literal(str(2.0 ** -narrow.strips.exponent()), "float32")
        out.line(f"product.store<{narrow.used_rows}>({name}, {factor});")
        self.epilogue_from_shared(narrow.columns + SPARSE_SUM_PADDING)

    def _fetch_inputs(self, step: Index) -> None:
        """Each slice's warps copy what they read. A row that the product lacks is left as it is."""
        narrow, team = self._narrow, self._narrow.shares.across * WARP
        inputs = Operand(self.form.sources[narrow.tile], "m", narrow.rows, 0)
        chunks = self.depth // narrow.shares.slices * self.form.width // VECTOR_BYTES
        slice, worker = Index.of("thread").divmod(team, self.extents)
        with self.distribute(narrow.used_rows * chunks, worker, team) as item:
            row, chunk = item.divmod(chunks, self.extents)
            self.copy_chunk(inputs, step, row, slice * chunks + chunk)
