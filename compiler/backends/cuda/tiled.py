"""Prints TILED, the sparse convolution whose non-zeros are data."""

from accc.backends.cfamily.kernel import KernelPrinter
from accc.backends.cuda.sparse import SparseKernel
from accc.dialects import looptree as lt
from accc.dialects.index import Index, flatten
from accc.dialects.weights import Weights
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.sparse import Tiled


class TiledKernel(SparseKernel):
    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self._tiled = Tiled(self.form)
        self.adopt(self._tiled)
        self.bands = self._tiled.bands

    def print(self) -> list[str]:
        return KernelPrinter.print(self)  # without the wait, which is in `fetch`

    def product(self) -> None:
        out, array, warps = self.out, self.arrays[self.sum.accumulator], self.threads // WARP
        self.require(array.dims[-2:] == ("n", "m"))
        tiled, pitch = self._tiled, self.rows + 4
        weights, packet_bytes = self.pass_packed(tiled.packets), tiled.packets[0].nbytes
        sum_bytes, stage_bytes = tiled.sum_bytes, tiled.stage_bytes

        out.line(f"extern __shared__ __align__(16) float {array.name}[];")
        out.line(f"const uint32 stages = shared_address({array.name}) + {sum_bytes};")
        self.find_window()
        step, ahead = self.counter("step", self.count), self.stages - 1
        with out.block(f"auto fetch = [&](int {step})", ";"):
            with out.block(f"if ({step} < {self.count})"):
                out.line(f"const uint32 stage = stages + {step} % {self.stages} * {stage_bytes};")
                self._fetch_packets(weights, step, packet_bytes)
                out.line(f"if ({step} == 0) await_inputs();  // weights need not wait")
                self.fetch_inputs(step, packet_bytes, Index.of("thread"), self.threads)
            out.line("commit_copies();")
        for early in range(ahead):
            out.line(f"fetch({early});")
        with out.block(f"for (int i = thread; i < {sum_bytes // 4}; i += {self.threads})"):
            out.line(f"{array.name}[i] = 0;")
        out.line(f"int corners[{self.rows // WARP}];")
        with self.repeat("part", self.rows // WARP) as part:
            lane = Index.of("thread").divmod(WARP, self.extents)[1]
            out.line(f"corners[{part}] = {self.row_corner(part * WARP + lane)[1]};")
        out.line("#pragma unroll 1")
        with out.block(f"for (int step = 0; step < {self.count}; ++step)"):
            if not ahead:
                out.line("__syncthreads();")
                out.line("fetch(step);")
            out.line(f"wait_copies<{max(ahead - 1, 0)}>();")
            out.line("__syncthreads();")
            if ahead:
                out.line(f"fetch(step + {ahead});")
            stage = f"{array.name} + {sum_bytes // 4} + step % {self.stages} * {stage_bytes // 4}"
            out.line(f"const float* stage = {stage};")
            own = f"shared_address(stage) + thread / {WARP} * {packet_bytes // warps}"
            operands = f"{array.name}, stage + {packet_bytes // 4}, corners, {own}"
            out.line(f"add_packets<{self.rows}, {pitch}>({operands});")
        self.epilogue_from_shared(pitch)

    def _fetch_packets(self, weights: str, step: Index, size: int) -> None:
        point, steps = self.corner(), {"g": 1, "n": self.columns, "k": self.depth}
        digits = [point[dim].divmod(count, self.extents)[0] for dim, count in steps.items()]
        counts = [1, ceil_div(self.nest.extents["n"], self.columns), self.parts * self.count]
        number = self.spell(flatten(digits, counts, self.extents) + step)
        self.out.line(f"const uint8* packets = {weights} + uint64({number}) * {size};")
        with self.out.block(f"for (int i = thread * 16; i < {size}; i += {self.threads * 16})"):
            self.out.line("copy_async(stage + i, packets + i, true);")
