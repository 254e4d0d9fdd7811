"""Prints BLOCKED, the sparse convolution with an instruction for each non-zero weight."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import gcd

import numpy as np

from accc.backends.cfamily.addressing import condition, unproven
from accc.backends.cuda.sparse import SparseKernel
from accc.dialects import looptree as lt
from accc.dialects.index import Index, unflatten
from accc.dialects.weights import Weights
from accc.passes.gpu import sparse
from accc.passes.gpu.family import ceil_div, round_up
from accc.passes.gpu.matrix import padded
from accc.runtime.formats import Array
from accc.targets.gpu import WARP, Gpu

_LOADS_AHEAD = 4


class BlockedKernel(SparseKernel):
    """A block keeps to one block of filters, whose code then serves all of its tiles.

    Each block of filters is a function of its own, so that they compile side by side. Threads
    beyond the tile's rows copy the inputs.
    """

    PADDED = False
    MAX_PARTS = 1

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        finish, extents = self.sum.finish.block.first_op, nest.extents
        self.require(
            self.accumulator.level.data == "registers"
            and isinstance(finish, lt.ForOp)
            and (finish.dim.data, finish.step.data) == ("m", 1)
        )
        if self.threads <= self.rows:
            raise self.refuse("BLOCKED needs a thread for each row, and a warp or more that copies")
        self.resident, self.stages = self.resident or 1, min(self.stages, sparse.MAX_STAGES)
        self.result.registers = gpu.registers(self.threads, self.resident)
        if self.columns + extents["t"] + sparse.SPARE_REGISTERS > self.result.registers:
            raise self.refuse(f"{self.columns} sums and their taps do not fit a thread's registers")
        self.stages = min(self.stages, self.count)
        self._planes = self.stages * self.depth
        self.result.shared_bytes = self._planes * self.pitch * 4 + sparse.BARRIER_BYTES

        whole = padded(self.values, 1, self.columns, 1, 1)
        self._blocks = whole.reshape(-1, self.columns, *whole.shape[2:])
        self._tiles = ceil_div(extents["m"], self.rows)
        self._share = sparse.blocks_of_each(len(self._blocks), self._tiles, self.resident, gpu)
        self.result.blocks = self._share * len(self._blocks)
        loads = np.count_nonzero(self._blocks.any(axis=1))
        self.result.work["shared memory"] = loads * extents["m"] / WARP
        self._zeros_at = round_up(self.window.length, self.plane.banks)
        self.extents["filters"] = len(self._blocks)

    def print(self) -> list[str]:
        """The body of a block of filters' function, but for its products."""
        self.address(self.input)
        self._prologue()
        with self._own_tiles():
            self.declare(self.accumulator)
            self.product()
        self.out.line("end_thread();")
        body, self.out.lines = self.out.lines, []
        return body

    def _prologue(self) -> None:
        out, stages = self.out, f"{self.count}, {self.stages}"
        out.line("const int thread = threadIdx.x;")
        out.line("extern __shared__ __align__(128) float tiles[];")
        out.line("const uint32 stages = shared_address(tiles);")
        out.line(f"Handover<{stages}> handover{{stages + {self._planes * self.pitch * 4}, 0}};")

    @contextmanager
    def _own_tiles(self) -> Iterator[None]:
        row = self.counter("m", self._tiles)
        first = f"blockIdx.x % {self._share}"
        advance = f"{row} += {self._share}, ++handover.tile"
        groups = ceil_div(self.nest.extents["n"], self.columns)
        counters = dict(zip("gn", Index.of("filters").divmod(groups, self.extents), strict=True))
        self.out.line("#pragma unroll 1")
        with ExitStack() as scope:
            head = f"for (int {row} = {first}; {row} < {self._tiles}; {advance})"
            scope.enter_context(self.out.block(head))
            for loop in self.sum.loops:
                counter = counters.get(loop.dim.data, row)
                scope.enter_context(self.iteration(loop, counter, guarded=False))
            self.find_window()
            yield

    def product(self) -> None:
        out, array = self.out, self.arrays[self.sum.accumulator]
        row, corner = self.row_corner(Index.of("thread"))
        out.line(f"const int corner = {corner};")
        out.line("// Padding is read from zeros, in the bank that the lane would have used.")
        for tap, offset in enumerate(self.plane.tap_slots):
            slot = f"corner + {offset}".replace("+ -", "- ")
            if bounds := self.plane.bounds(tap, self.nest.extents):
                stored = condition(
                    [x.substitute({"m": row}, self.extents) for x in bounds], self.extents
                )
                slot = f"{stored} ? {slot} : {self._zeros_at} + (({slot}) & {self.plane.banks - 1})"
            out.line(
                f"const uint32 tap{tap} = kept(stages + {4 * self.plane.interleaved} * ({slot}));"
            )
        out.line(f"alignas(16) float {array.name}[{self.columns}] = {{}};")
        self._sums, self._products_at = array.name, len(out.lines)
        self.arrays[self.sum.accumulator] = replace(array, dims=["n"], shape=[self.columns])
        finish = self.sum.finish.block.first_op
        assert isinstance(finish, lt.ForOp)
        runs = finish.body.block.first_op
        if isinstance(runs, lt.ForOp) and runs.kind_name == "thread":
            self._finish_in_fours(finish, runs)
        else:
            self.block(self.sum.finish.block)

    def _finish_in_fours(self, rows: lt.ForOp, runs: lt.ForOp) -> None:
        """Four lanes trade sums, so that together they write 64 bytes of one row at a time."""
        if (runs.dim.data, runs.step.data, self.columns % 16) != ("n", 4, 0) or runs.next_op:
            raise self.refuse("threads share BLOCKED's columns by 4, in blocks of a multiple of 16")
        array = self.arrays[self.sum.accumulator]
        self.extents["worker"] = self.rows
        self.out.line("const int worker = thread;")
        four, member = Index.of("worker").divmod(4, self.extents)
        with self.repeat("run", self.columns // 16) as run:
            self.out.line(f"trade_in_fours(&{array.name}[{self.spell(run * 16)}]);")
            with (
                self.repeat("row", 4) as row,
                self.iteration(rows, four * 4 + row),
                self.iteration(runs, run * 4 + member),
            ):
                name = f"({array.name} + {self.spell(run * 16 + row * 4)})"
                self.arrays[self.sum.accumulator] = replace(array, name=name, origin=self.corner())
                self.in_thread = True
                self.block(runs.body.block)
                self.in_thread = False

    def assemble(self, body: Sequence[str]) -> None:
        arguments = self.result.arguments
        assumed = [f"  __builtin_assume(__isGlobal({x.name}));" for x in arguments]
        before, after = body[: self._products_at], body[self._products_at :]
        for number, block in enumerate(self._blocks):
            # A function that never returns does not save its caller's registers.
            head = f'extern "C" __device__ __attribute__((noreturn)) void filters_{number}'
            lines = [f'#include "{self.HEADER}"\n', f"{head}({self.signature}) {{", *assumed]
            lines += [f"  const int filters = {number};", *before, *self._products(block), *after]
            self.result.parts.append("\n".join([*lines, "}\n"]))
            self.declarations.append(f"{head}({', '.join(x.declaration for x in arguments)});")
        self._print_kernel(", ".join(x.name for x in arguments))
        super().assemble(self.out.lines)

    def _print_kernel(self, arguments: str) -> None:
        out, count, copiers = self.out, len(self._blocks), self.threads - self.rows
        self._prologue()
        own = f"blockIdx.x / {self._share}"
        out.line(f"const int filters = {own};")
        with out.block(f"if (thread < {self.stages})"):
            out.line(f"init_barrier(handover.full(thread), {copiers});")
            out.line(f"init_barrier(handover.empty(thread), {self.rows // WARP});")
        if zeros := self.plane.zeros * (each := self.plane.interleaved):
            total = self._planes // each * zeros
            with out.block(f"for (int i = thread; i < {total}; i += {self.threads})"):
                start = f"i / {zeros} * {self.pitch * each} + {self._zeros_at * each}"
                out.line(f"tiles[{start} + i % {zeros}] = 0;")
        out.line("__syncthreads();")
        out.line("if (!await_inputs()) return;")
        with out.block(f"if (thread < {self.rows}) switch (filters)"):
            for number in range(count):
                out.line(f"case {number}: filters_{number}({arguments});")
        copier, step = self.counter("copier", copiers), self.counter("step", self.count)
        out.line(f"const int {copier} = thread - {self.rows};")
        with self._own_tiles():
            out.line("#pragma unroll 1")
            with out.block(f"for (int {step} = 0; {step} < {self.count}; ++{step})"):
                size = self.depth * self.pitch * 4
                out.line(f"const uint32 stage = stages + {step} % {self.stages} * {size};")
                out.line(f"handover.await_room({step});")
                if self.plane.interleaved > 1:
                    self._fetch_interleaved(step, copier, copiers)
                else:
                    self.fetch_inputs(step, 0, copier, copiers)
                out.line(f"arrive_after_inputs(handover.full({step}), {self.address(self.input)});")
        out.line("commit_copies();")
        out.line("wait_copies<0>();")

    def _fetch_interleaved(self, step: Index, thread: Index, threads: int) -> None:
        """Neighbouring threads copy the channels of one position, four each."""
        plane, out = self.plane, self.out
        fours = self.depth // 4
        together = gcd(fours, threads)
        position, own = thread.divmod(together, self.extents)
        across = threads // together
        with self.repeat("part", fours // together) as part:
            four = part * together + own
            point = {**self.corner(), "k": step * self.depth + four * 4}
            exists = unproven([point["k"] - plane.channels], self.extents)
            start = self.spell(plane.channel.substitute(point, self.extents) + plane.origin)
            out.line(f"const float* channels = {self.address(self.input)} + {start};")
            out.line("#pragma unroll 8")
            with self.repeat("round", ceil_div(self.window.length, across), False) as round:
                slot = round * across + position
                with self.guard([slot - self.window.length]):
                    at = self.counter("slot", plane.slots)
                    out.line(f"const int {at} = first + {self.spell(slot)};")
                    digits = unflatten(at, [count for count, _ in plane.runs], self.extents)
                    terms = (x * stride for x, (_, stride) in zip(digits, plane.runs, strict=True))
                    present = f"uint32({at}) < {plane.slots} && {condition(exists, self.extents)}"
                    out.line(f"copy_async(stage + {self.spell((four * self.pitch + slot) * 16)},")
                    out.line(f"           channels + {self.spell(sum(terms, Index()))},")
                    out.line(f"           {present});")

    def _products(self, block: Array) -> Iterator[str]:
        """PTX that loads each input once, and adds it to every sum that has a weight for it."""
        name, taps = self._sums, block.shape[1]
        sums = ", ".join(f'"+f"({name}[{n}])' for n in range(self.columns))
        addresses = ", ".join(f'"r"(tap{tap})' for tap in range(taps))
        yield f'#define OPERANDS : {sums} : {addresses} : "memory"'
        each = self.plane.interleaved
        # [step, slot's channels, tap, channel in the slot, filter]
        steps = padded(block, 1, 1, self.depth).reshape(
            self.columns, taps, -1, self.depth // each, each
        )
        for step, weights in enumerate(steps.transpose(2, 3, 1, 4, 0)):
            yield f"    handover.await_data({step});"
            loads, products = [], []
            for i, (k, t) in enumerate(np.argwhere(weights.any(axis=(2, 3))).tolist()):
                offset = (step % self.stages * self.depth + k * each) * self.pitch * 4
                offset += k * self.plane.skewed_run % 4 * 4
                values = ", ".join(f"x{i * each + lane}" for lane in range(each))
                load = f".f32 {values}" if each == 1 else f".v4.f32 {{{values}}}"
                loads.append(f'    "ld.shared{load}, [%{self.columns + t}+{offset}];\\n"')
                lanes, used = np.nonzero(weights[k, t])
                bits = weights[k, t, lanes, used].view(np.uint32).tolist()
                terms = zip(used.tolist(), (lanes + i * each).tolist(), bits, strict=True)
                products.append(
                    [f'    "fma.rn.f32 %{n}, x{x}, 0f{w:08X}, %{n};\\n"' for n, x, w in terms]
                )
            if loads:
                ahead = max(_LOADS_AHEAD // each, 2)
                yield f'    asm volatile("{{ .reg .f32 x<{len(loads) * each}>;\\n"'
                yield from loads[:ahead]
                for i, lines in enumerate(products):
                    yield from (*lines, *loads[i + ahead :][:1])
                yield '    "}" OPERANDS);'
            yield f"    handover.done({step});"
