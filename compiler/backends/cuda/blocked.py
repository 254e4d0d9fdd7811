"""Prints BLOCKED, the sparse convolution with an instruction for each non-zero weight."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from accc.backends.cfamily.addressing import condition
from accc.backends.cuda.blocked_stages import BlockedStages
from accc.dialects import looptree as lt
from accc.dialects.index import Index
from accc.dialects.weights import Weights
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.sparse import SPARE_REGISTERS
from accc.targets.cuda.weights import padded

_LOADS_AHEAD = 4
_INSTRUCTION_BYTES = 16
# Where TMA streams much input, up to so many blocks of filters take the launch's blocks in turn,
# and so read a tile together.
_MOST_IN_TURN = 8
# Code that comes from L2 keeps the warps together. In cached code they drift apart, until each
# fetches for itself. So where a layer has few non-zeros, and enough columns that shared memory can
# catch up after a barrier, they meet after so many products.
_CACHED_NONZEROS, _LOCKSTEP_COLUMNS, _LOCKSTEP_PRODUCTS = 7000, 48, 600


class BlockedKernel(BlockedStages):
    """A block keeps to one block of filters, whose code then serves all of its tiles.

    Each block of filters is a function of its own, so that they compile side by side.
    """

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        if self.backwards:
            raise self.refuse("BLOCKED takes its tiles forwards")
        epilogue, extents = self.sum.epilogue.block.first_op, nest.extents
        self.require(
            isinstance(self.accumulator, lt.BufferOp)
            and self.accumulator.level.data == "registers"
            and isinstance(epilogue, lt.ForOp)
            and (epilogue.dim.data, epilogue.step.data, epilogue.kind_name) == ("m", 1, "thread")
        )
        self.result.registers = gpu.registers(self.threads, self.form.blocks_per_sm)
        if self.columns + extents["t"] + SPARE_REGISTERS > self.result.registers:
            raise self.refuse(f"{self.columns} sums and their taps do not fit a thread's registers")

        whole = padded(self.values, 1, self.columns, 1, 1)
        self._blocks = whole.reshape(-1, self.columns, *whole.shape[2:])
        self._swizzled = bool(self.boxes and self.boxes.swizzle)
        cached = np.count_nonzero(self.values) <= _CACHED_NONZEROS
        self._lockstep = bool(self.boxes and cached and self.columns >= _LOCKSTEP_COLUMNS)
        self._tiles = ceil_div(extents["m"], self.rows)
        self._share, rest = divmod(self.result.blocks, len(self._blocks))
        if rest:
            raise self.refuse(f"{len(self._blocks)} blocks of filters must share the launch evenly")
        # With little input, it is better that two multiprocessors with one cache run the same code.
        count, streams = len(self._blocks), self._tiles > self._share or extents["t"] == 1
        self._own_filters, self._first_tile = (
            (f"blockIdx.x % {count}", f"blockIdx.x / {count}")
            if self.multicast or (self.boxes and streams and count <= _MOST_IN_TURN)
            else (f"blockIdx.x / {self._share}", f"blockIdx.x % {self._share}")
        )
        loads = np.count_nonzero(self._blocks.any(axis=1))
        self.result.work["shared memory"] = loads * extents["m"] / WARP
        self.extents["filters"] = len(self._blocks)

    def print(self) -> list[str]:
        """The body of a block of filters' function, but for its products."""
        if not self.boxes:
            self.address(self.input)
        self.declare_stages()
        with self._own_tiles():
            self.declare(self.accumulator)
            self.product()
        self.out.line("end_thread();")
        body, self.out.lines = self.out.lines, []
        return body

    @contextmanager
    def _own_tiles(self) -> Iterator[None]:
        row = self.counter("m", self._tiles)
        advance = f"{row} += {self._share}, ++handover.tile"
        groups = ceil_div(self.nest.extents["n"], self.columns)
        counters = dict(zip("gn", Index.of("filters").divmod(groups, self.extents), strict=True))
        self.out.line("#pragma unroll 1")
        with ExitStack() as scope:
            head = f"for (int {row} = {self._first_tile}; {row} < {self._tiles}; {advance})"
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
                slot = f"{stored} ? {slot} : {self.zeros_at} + (({slot}) & {self.plane.banks - 1})"
            place = (
                f"swizzled<{self.slot}>({slot})" if self._swizzled else f"{self.slot} * ({slot})"
            )
            out.line(f"uint32 tap{tap} = kept(stages + {place});")
        out.line(f"alignas(16) float {array.name}[{self.columns}] = {{}};")
        self._sums, self._products_at = array.name, len(out.lines)
        self.arrays[self.sum.accumulator] = replace(array, dims=["n"], shape=[self.columns])
        epilogue = self.sum.epilogue.block.first_op
        assert isinstance(epilogue, lt.ForOp)
        runs = epilogue.body.block.first_op
        if isinstance(runs, lt.ForOp) and runs.kind_name == "thread":
            self._epilogue_in_fours(epilogue, runs)
        else:
            self.block(self.sum.epilogue.block)
        self._epilogue_end = len(out.lines)

    def _epilogue_in_fours(self, rows: lt.ForOp, runs: lt.ForOp) -> None:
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
        before = [
            "  // On the stack, these leave the registers to loads that run ahead of the products.",
            *(f"  auto* volatile saved_{x.name} = {x.name};" for x in arguments),
            *body[: self._products_at],
        ]
        after = [
            f"    [&]({', '.join(f'{x.declaration} {x.name}' for x in arguments)}) {{",
            "      const int thread = opaque_thread();",
            *(f"      __builtin_assume(__isGlobal({x.name}));" for x in arguments),
            *(f"  {line}" for line in body[self._products_at : self._epilogue_end]),
            f"    }}({', '.join(f'saved_{x.name}' for x in arguments)});",
            *body[self._epilogue_end :],
        ]
        for number, block in enumerate(self._blocks):
            # A function that never returns does not save its caller's registers.
            head = f'extern "C" __device__ __attribute__((noreturn)) void filters_{number}'
            lines = [f'#include "{self.HEADER}"\n', f"{head}({self.signature}) {{"]
            lines += [f"  const int filters = {number};", *before, *self._products(block), *after]
            self.result.parts.append("\n".join([*lines, "}\n"]))
            self.declarations.append(f"{head}({', '.join(x.declaration for x in arguments)});")
        self._print_kernel(", ".join(x.name for x in arguments))
        super().assemble(self.out.lines)

    def _print_kernel(self, arguments: str) -> None:
        out, numbers = self.out, range(len(self._blocks))
        self.declare_stages()
        out.line(f"const int filters = {self._own_filters};")
        out.line("const void* code = nullptr;")
        for number in numbers:
            out.line(f"if (filters == {number}) code = (const void*)filters_{number};")
        # Most lines are one instruction, and each sum's epilogue takes a few more.
        lines = max(part.count("\n") for part in self.result.parts) + 12 * self.columns
        out.line(f"prefetch_code(code, {lines * _INSTRUCTION_BYTES});")
        self.prepare_stages()
        out.line("if (!await_inputs()) return;")
        with out.block(f"if (thread < {self.rows}) switch (filters)"):
            for number in numbers:
                out.line(f"case {number}: filters_{number}({arguments});")
        with self._own_tiles():
            self.fill_stages()
        if self.multicast:
            out.line(f"if (thread == {self.rows}) handover.await_all_done();")
        out.line("commit_copies();")
        out.line("wait_copies<0>();")

    def _products(self, block: Array) -> Iterator[str]:
        """PTX that loads each input once, and adds it to every sum that has a weight for it."""
        name, taps = self._sums, block.shape[1]
        sums = ", ".join(f'"+f"({name}[{n}])' for n in range(self.columns))
        addresses = ", ".join(f'"+r"(tap{tap})' for tap in range(taps))
        yield f'#define OPERANDS : {sums}, {addresses} : : "memory"'
        each = self.plane.interleaved
        # [step, slot's channels, tap, channel in the slot, filter]
        steps = padded(block, 1, 1, self.depth).reshape(
            self.columns, taps, -1, self.depth // each, each
        )
        vectors = [0] * taps  # which one of its position a swizzled address points to
        for step, weights in enumerate(steps.transpose(2, 3, 1, 4, 0)):
            yield f"    handover.await_data({step});"
            loads, products = [], []
            for i, (k, t) in enumerate(np.argwhere(weights.any(axis=(2, 3))).tolist()):
                offset, tap, turn = step % self.stages * self.stage, f"%{self.columns + t}", ""
                if not self._swizzled:
                    offset += k * self.layer + k * self.plane.skewed_run % 4 * 4
                elif k != vectors[t]:
                    turn, vectors[t] = f"xor.b32 {tap}, {tap}, {(k ^ vectors[t]) * self.layer}; ", k
                values = ", ".join(f"x{i * each + lane}" for lane in range(each))
                load = f".f32 {values}" if each == 1 else f".v4.f32 {{{values}}}"
                # Volatile, or the assembler splits a vector whose lanes are not all used.
                loads.append(f'    "{turn}ld.volatile.shared{load}, [{tap}+{offset}];\\n"')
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
                unmet = 0
                for i, lines in enumerate(products):
                    if self._lockstep and unmet > _LOCKSTEP_PRODUCTS:
                        unmet = 0
                        yield f'    "bar.sync 1, {self.rows};\\n"'
                    unmet += len(lines)
                    yield from (*lines, *loads[i + ahead :][:1])
                yield '    "}" OPERANDS);'
            yield f"    handover.done({step});"
