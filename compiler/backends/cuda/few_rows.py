"""Prints the sparse product of few rows, in which a team of lanes shares each filter."""

import numpy as np

from accc.backends.cfamily import scalars
from accc.backends.cfamily.kernel import KernelPrinter
from accc.backends.cuda.product import ProductKernel
from accc.dialects import looptree as lt
from accc.dialects.index import Index, flatten
from accc.dialects.weights import Weights
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.packets import packet_lists
from accc.targets.cuda.sparse import FewRows, lanes_in_step


class FewRowsKernel(ProductKernel):
    HEADER = "sparse.cuh"
    MAX_PARTS = 1

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self.follow((few := FewRows(self.form)).layouts())
        self._values, self._input, self._inputs = few.values, few.input, few.inputs
        self._rows, self._columns, self._team = few.rows, few.columns, few.team
        products = np.count_nonzero(few.values) * nest.extents["m"]
        self.result.work = {"arithmetic": products / 128, "shared memory": products / WARP}

    def print(self) -> list[str]:
        return KernelPrinter.print(self)  # without the wait, which is in `product`

    def product(self) -> None:
        out, array, extents = self.out, self.arrays[self.sum.accumulator], self.nest.extents
        self.require(array.dims[-2:] == ("m", "n"))
        lanes = lanes_in_step(self._rows, self._team)
        weights = self.pass_packed(packet_lists(self._values, self._columns, self.depth, lanes))
        corner, steps = self.corner(), ceil_div(extents["k"], self.depth)
        digits = [corner["g"], corner["n"].divmod(self._columns, self.extents)[0]]
        block = flatten(digits, [1, ceil_div(extents["n"], self._columns)], self.extents)

        out.line("extern __shared__ __align__(16) float tile[];")
        start = self.layout_of(self.sum.accumulator).at // 4
        out.line(f"float* const {array.name} = tile + {start};")
        shape = f"{self._rows}, {self._columns}, {self._team}, {self._inputs}"
        out.line(f"TeamProduct<{shape}> product({weights}, {self.spell(block * steps)});")
        out.line("if (!await_inputs()) return;")
        if steps > 1:
            out.line("#pragma unroll 1")
        with self.repeat("step", steps, False) as step:
            if steps > 1:
                with out.block(f"if ({step})"):
                    out.line("product.open_next();")
                    out.line("__syncthreads();")
            self._fill(step)
            out.line("__syncthreads();")
            out.line("product.add(tile);")
        out.line(f"product.store({array.name});")
        self.epilogue_from_shared(self._columns)

    def _fill(self, step: Index) -> None:
        """A non-zero's inputs are neighbours in the tile, so that one load gives it four."""
        out, rounds = self.out, ceil_div(self._inputs, self.threads)
        if rounds > 1:
            out.line(f"#pragma unroll {max(24 // self._rows, 2)}")
        with self.repeat("round", rounds, False) as round, out.block(""):
            # Threads beyond the end repeat the last item: a branch would keep the loads apart.
            item = self.counter("item", self._inputs)
            own = self.spell(round * self.threads + "thread")
            out.line(f"const int {item} = min({own}, {self._inputs - 1});")
            tap, channel = item.divmod(self.depth, self.extents)
            out.line(f"alignas(16) float inputs[{self._rows}];")
            with self.repeat("row", self._rows) as row:
                point = self.corner() | {"t": tap, "k": step * self.depth + channel}
                point["m"] += row
                for dim in "mk":  # ragged edges read what is there, and nothing uses it
                    size = self.nest.extents[dim]
                    if point[dim].range(self.extents)[1] >= size:
                        held = self.counter(dim, size)
                        out.line(f"const int {held} = min({self.spell(point[dim])}, {size - 1});")
                        point[dim] = held
                value = self.load(self.element(self._input, point))
                value = scalars.convert(value, self.format, "float32")
                out.line(f"inputs[{self.spell(row)}] = {value};")
            out.line(f"product.put(tile, {item}, inputs);")
