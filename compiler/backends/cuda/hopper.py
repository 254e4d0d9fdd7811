"""Prints a warp-specialised Hopper kernel: a TMA producer warp, and wgmma consumer groups."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod

from xdsl.ir import Block, Operation, SSAValue

from accc.backends.cfamily.addressing import Point
from accc.backends.cfamily.scalars import type_name
from accc.backends.cuda import tensor_cores, tma
from accc.backends.cuda.kernel import Argument
from accc.backends.cuda.packed_weights import tensor_core_tiles
from accc.backends.cuda.product import ProductKernel
from accc.backends.cuda.roles import RoleKernel
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, flatten
from accc.dialects.looptree.operator import access_of
from accc.dialects.weights import Weights
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.targets.cuda import tensor_maps
from accc.targets.cuda.gpu import WARP, WARP_GROUP, Gpu
from accc.targets.cuda.product import HELD_COLUMN_BYTES, is_shared
from accc.targets.cuda.shared import (
    MAX_PIPELINE_STAGES,
    PIPELINE_BARRIER_BYTES,
    SPARSE_SUM_PADDING,
    SUM_PADDING,
    Layout,
)
from accc.targets.cuda.units import WGMMA_TF32
from accc.targets.cuda.weights import is_two_in_four

_LINE_BYTES = 128


class HopperKernel(RoleKernel, ProductKernel):
    HEADER = "hopper.cuh"

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        form, cut = self.form, self.form.steps()
        self.require(len(form.sources) == 2 and form.loops[0].step.data == 1)
        self.assign_roles(*self.roles())
        self.blocks_per_sm, self._groups = form.blocks_per_sm, self.threads // WARP_GROUP
        self._rows, self._columns, self._taps, self._span = (cut[dim] for dim in "mntk")
        self._width, self._in_registers = form.width, not is_shared(self.accumulator)
        self._check_tile()
        self._held = self._columns // self._groups // 32 if self.unit.is_sparse else 2
        self._lanes = self._epilogue_lanes() if self._in_registers else self._held
        self._input_bytes = self._rows * self.depth * self._width
        self._weight_bytes = self.unit.weight_bytes(self._columns, self.depth, self._width)
        starts, self._stride = self.operand_stages([self._input_bytes, self._weight_bytes])
        self.require(starts[0] == 0 and (self._in_registers or not self.persistent))
        self._weight_offset = starts[1]
        self._fragment: tuple[Index, ...] = ()
        self._early: dict[SSAValue, str] = {}

        a, b = (form.sources[x] for x in form.leaf.inputs)
        self._maps = {"a": self._map(a, "a", "m", self._rows)}
        constant = form.constant(b)
        if constant is None and self._lanes == 2 and self.unit.leaf == "DenseProduct":
            self._maps["b"] = self._map(b, "b", "n", self._columns)
        elif constant is None or (self.unit.is_sparse and not is_two_in_four(constant)):
            raise self.refuse(
                f"on {self.unit.name}, the second input must be weights that it can hold"
            )
        else:
            shape = self._columns, self.depth, self._lanes
            self.pass_packed(tensor_core_tiles(constant, self.unit, *shape))

    def _check_tile(self) -> None:
        rows, columns, unit = self._rows, self._columns, self.unit
        banded, other = (columns, rows) if unit.is_sparse else (rows, columns)
        if (
            self.threads % WARP_GROUP
            or banded % (self._groups * 64)
            or other % 32
            or max(banded, other) > 256
            or not self._fits_registers()
        ):
            raise self.refuse(
                f"{self.threads} threads cannot share a {rows} by {columns} tile: on {unit.name}, "
                "each 128 take a multiple of 64 by 32, within 256 and their registers"
            )
        if (size := self.depth * self._width) not in ((128,) if unit.is_sparse else (32, 64, 128)):
            raise self.refuse(f"a step of the reduction is 32, 64 or 128 bytes, not {size}")
        if self._span % self.depth or self.stages > MAX_PIPELINE_STAGES:
            raise self.refuse(f"a block takes whole steps, in at most {MAX_PIPELINE_STAGES} stages")
        # A step's stage is given back only once the next one has been issued.
        if self.stages < 2 and self._taps * self._span > self.depth:
            raise self.refuse("TMA needs asynchronous copies in a loop of at least 2 stages")

    def _fits_registers(self) -> bool:
        start, taken = self.consumer_registers()
        shape = self._rows, self._columns
        needed = self.unit.registers(*shape, self.depth, self._groups)
        return self.unit.least_registers(*shape) <= start and needed <= taken

    def _epilogue_lanes(self) -> int:
        rows = self.sum.epilogue.block.first_op
        runs = rows.body.block.first_op if isinstance(rows, lt.ForOp) else None
        self.require(isinstance(runs, lt.ForOp) and self.parts == 1)
        assert isinstance(rows, lt.ForOp) and isinstance(runs, lt.ForOp)
        self.require(
            (rows.dim.data, rows.step.data, runs.dim.data) == ("m", 1, "n")
            and rows.kind_name == runs.kind_name == "thread"
            and not (rows.next_op or runs.next_op)
            and runs.step.data in (2, 4, 8, 16)
            and self._columns % (4 * runs.step.data) == 0
        )
        if self.unit.is_sparse and runs.step.data != self._held:
            raise self.refuse(f"on {self.unit.name}, a thread finishes {self._held} columns a row")
        return runs.step.data

    def _map(self, view: SSAValue, name: str, row: str, rows: int) -> tensor_maps.TensorMap:
        access = access_of(view)
        found = tensor_maps.match(access, self.nest.extents, row)
        if found is None or (found.shared_channels and self.nest.extents["k"] % self.depth):
            raise self.refuse(
                "TMA needs zero-filled views of aligned rows that are contiguous in k"
            )
        assert access.source is not None
        format, size = "tfloat32" if self.unit is WGMMA_TF32 else self.format, self._width
        box = self.depth, rows
        self.result.arguments.append(
            tma.argument(name, access.source, found, format, size, box, self.depth * size)
        )
        self.declarations.append(tma.copy_function(name, found))
        return found

    def print(self) -> list[str]:
        extents, unit = self.nest.extents, self.unit
        steps = self.blocks / self.parts * extents["t"] * ceil_div(extents["k"], self.depth)
        traffic = unit.shared_traffic(self._rows, self._columns, self.depth, self._width)
        self.result.work = {
            "arithmetic": prod(extents.values()) / unit.peak,
            "shared memory": steps * traffic / 128,
        }
        columns = self._rows if unit.is_sparse else self._columns
        self.declarations.append(tensor_cores.wgmma_types(unit, self.form.formats, columns))
        return super().print()

    def op(self, op: Operation) -> None:
        match op:
            case cuda.PipelineOp():
                self._pipeline(op)
            case cuda.PersistentOp() | lt.ForOp(kind_name="grid"):
                super().op(op)
            case lt.ForOp() if self.producer.is_ancestor(op):
                self._copy_steps(op)
            case cuda.PrefetchOp() if self.producer.is_ancestor(op):
                self._prefetch(op.source)
            case lt.NestedOp() if self.producer.is_ancestor(op):
                raise self.refuse(f"a producer sends and prefetches, and cannot run {op.name}")
            case _:
                self._consume(op)

    def _pipeline(self, op: cuda.PipelineOp) -> None:
        room, at = self.stages * self._stride, op.barriers.data if op.barriers else 0
        if not self._in_registers:
            padding = SPARSE_SUM_PADDING if self.unit.is_sparse else SUM_PADDING
            self.expect(self.sum.accumulator, Layout(0, pitch=self._columns + padding))
            room = max(room, self._rows * (self._columns + padding) * 4)
        if at < room or at % 8:
            raise self.refuse(f"the barriers lie on a multiple of 8 bytes, from byte {room} on")
        self.needs_shared(at + PIPELINE_BARRIER_BYTES)
        ring = f"Ring<{self.stages}, {self._stride}>"
        self.out.line(f"{ring} ring(shared_address(shared), {at}, {self.consumer.count});")

    def start_role(self, produces: bool) -> None:
        if not produces:
            return self.out.line("await_inputs();")
        for name in self._maps:
            self.out.line(f"if (elected()) prefetch_map({name}_map);")

    def _count_steps(self) -> None:
        counts = []
        for dim, step in (("t", 1), ("k", self.depth)):
            span, total = self.spans[dim], ceil_div(self.nest.extents[dim], step)
            most = min(ceil_div(span.size, step), total)
            left = span.start.divmod(step, self.extents)[0] * -1 + total
            counts.append(f"min({most}, {self.spell(left)})" if total % most else str(most))
        self.out.line(f"const int chunks = {counts[1]}, steps = {counts[0]} * chunks;")

    def _copy_steps(self, loop: lt.ForOp) -> None:
        """The producer's loops over t and k, as one loop over the pipeline's steps."""
        kinds = [type(op) for op in loop.walk()]
        self.require(kinds == [lt.ForOp, lt.ForOp, lt.SendOp, lt.SendOp] and not loop.prev_op)
        out = self.out
        self._count_steps()
        self.extents |= {"tap": self._taps, "chunk": self._span // self.depth}
        point = self.corner()
        point["t"] += "tap"
        point["k"] += Index.of("chunk") * self.depth
        position = "const int tap = step / chunks, chunk = step % chunks;"
        weight_bytes, early = self._weight_bytes, "b" not in self._maps

        with out.block("auto open_stage = [&](const decltype(ring)& ring, int step)", ";"):
            out.line(position)
            out.line(f"ring.expect({self._input_bytes + weight_bytes});")
            target = f"ring.stage() + {self._weight_offset}"
            if early:
                place = f"weights + uint64({self.spell(self._packed_tile(point))}) * {weight_bytes}"
                out.line(f"copy_bulk({target}, {place}, {weight_bytes}, ring.full());")
            else:
                self._copy_tile("b", target, point)
        out.line(f"const int early = block == blockIdx.x ? min(steps, {self.stages * early}) : 0;")
        with out.block("if (block == blockIdx.x)"):
            if early:
                out.line("// Weights need not wait for the kernel before this one.")
                out.line("auto ahead = ring;")
                out.line("#pragma unroll 1")
                with out.block("for (int step = 0; step < early; ++step, ahead.advance())"):
                    out.line("if (elected()) open_stage(ahead, step);")
            out.line("await_inputs();")
        out.line("#pragma unroll 1")
        with out.block("for (int step = 0; step < steps; ++step, ring.advance())"):
            out.line(position)
            out.line("if (step >= early) ring.await_room();")
            with out.block("if (elected())"):
                out.line("if (step >= early) open_stage(ring, step);")
                self._copy_tile("a", "ring.stage()", point)

    def _packed_tile(self, point: Point) -> Index:
        steps = {"g": 1, "n": self._columns, "t": 1, "k": self.depth}
        digits = [point[dim].divmod(step, self.extents)[0] for dim, step in steps.items()]
        counts = [ceil_div(self.nest.extents[dim], step) for dim, step in steps.items()]
        return flatten(digits, counts, self.extents)

    def _copy_tile(self, name: str, target: str, point: Point) -> None:
        found = self._maps[name]
        values = (self.spell(x.substitute(point, self.extents)) for x in found.start + found.taps)
        self.out.line(f"copy_{name}({target}, {name}_map, ring.full(), {', '.join(values)});")

    def _prefetch(self, view: SSAValue) -> None:
        assert isinstance(view.owner, lt.ViewOp)
        # Under a name of its own: loads through a pointer that reaches PTX are never batched.
        name = self.out.name("ahead")
        pointer = f"const {type_name(format_of(view))}*"
        self.result.arguments.append(Argument(pointer, name, view.owner.source))
        run = _LINE_BYTES // width(format_of(view))
        lines = ceil_div(self._columns, run)
        self.extents["copier"] = WARP
        with self.out.block(""):
            self.out.line(f"const int copier = thread % {WARP};")
            with self.distribute(self._rows * lines, Index.of("copier"), WARP) as item:
                row, line = item.divmod(lines, self.extents)
                point = self.corner()
                point["m"] += row
                point["n"] += line * run
                element = self.element(view, point)
                with self.guard([*self.within(point, "mn"), *element.bounds]):
                    self.out.line(f"prefetch_line(&{self.place(replace(element, array=name))});")

    def product(self) -> None:
        out, unit = self.out, self.unit
        self._count_steps()
        shape = f"{self._rows}, {self._columns}, {self.depth * self._width}, {self._groups}"
        out.line(f"{unit.leaf}<{', '.join(x.name for x in unit.instructions)}, {shape}> product;")
        if self._in_registers:
            self._load_early()
        self.multiply()
        if self._in_registers:
            with self._fragments() as body:
                return self.block(body)
        self.require(self.arrays[self.sum.accumulator].dims[-2:] == ("m", "n"))
        barrier = f"sync_consumers<{self.threads}>();"
        name, sum = self.arrays[self.sum.accumulator].name, type_name(unit.sums)
        out.line(f"auto* const {name} = reinterpret_cast<{sum}*>(shared);")
        out.line(f"{barrier}  // the sum reuses the stages' room")
        out.line(f"product.store({name});")
        self.epilogue_from_shared(self.layout_of(self.sum.accumulator).pitch or 0, barrier)

    def multiply(self) -> None:
        self.out.line(f"product.run(ring, steps, {self._weight_offset});")

    def _load_early(self) -> None:
        """The epilogue's `async` loads start before the sums do."""
        shape = [
            self._rows // self._groups // 64,
            2,
            self._columns // (4 * self._lanes),
            self._lanes,
        ]
        if self.unit.is_sparse:
            shape = [self._rows // 8, 2, self._lanes]
        for copy in (x for x in self.form.full_size_loads() if x.asynchronous):
            name = self._early[copy.target] = self.out.name("early")
            sizes = "".join(f"[{size}]" for size in shape)
            self.out.line(f"alignas(16) {type_name(format_of(copy.source))} {name}{sizes};")
            with self._fragments():
                self.op(lt.tile_op(copy.target))
                super().op(copy)

    @contextmanager
    def _fragments(self) -> Iterator[Block]:
        """Each thread takes the iterations of the epilogue whose sums it holds.

        Where a column has many operands, all rows finish one run of columns before the next.
        """
        rows = self.sum.epilogue.block.first_op
        runs = rows.regions[0].block.first_op if rows else None
        assert isinstance(rows, lt.ForOp) and isinstance(runs, lt.ForOp)
        if self.unit.is_sparse:
            yield from self._transposed_fragments(rows, runs)
            return
        extents = self.extents
        group, inside = Index.of("thread").divmod(WARP_GROUP, extents)
        warp, lane = inside.divmod(WARP, extents)
        quad, member = lane.divmod(4, extents)
        bands, count = self._rows // self._groups // 64, self._columns // (4 * self._lanes)
        with ExitStack() as scope:

            def own_run() -> Index:
                run = scope.enter_context(self.repeat("run", count))
                scope.enter_context(self.iteration(runs, run * 4 + member))
                return run

            if by_columns := self._column_bytes() > HELD_COLUMN_BYTES:
                member = self.counter("member", 4)
                self.out.line(f"const int {member} = unknown(thread % 4);")
                run = own_run()
            band, half = (
                scope.enter_context(self.repeat(*x)) for x in (("band", bands), ("half", 2))
            )
            row = self.counter("m", self._rows)
            own = (group * bands + band) * 64 + warp * 16 + half * 8 + quad
            self.out.line(f"const int {row} = {self.spell(own)};")
            scope.enter_context(self.iteration(rows, row))
            self._fragment, self.in_thread = (band, half, run if by_columns else own_run()), True
            yield runs.body.block
            self.in_thread = False

    def _transposed_fragments(self, rows: lt.ForOp, runs: lt.ForOp) -> Iterator[Block]:
        """On sparse tensor cores, a thread has one run of columns, in two of every eight rows."""
        run, member = Index.of("thread").divmod(4, self.extents)
        with (
            self.repeat("eight", self._rows // 8) as eight,
            self.repeat("row", 2) as row,
            self.iteration(rows, eight * 8 + member * 2 + row),
            self.iteration(runs, run),
        ):
            self._fragment, self.in_thread = (eight, row), True
            yield runs.body.block
            self.in_thread = False

    def _column_bytes(self) -> int:
        """Of the epilogue's operands that all rows share."""
        views = {x.source for x in self.sum.epilogue.walk() if isinstance(x, lt.CopyOp)}
        shared = [x for x in views if lt.tile_op(x).used_dims & {"m", "n"} == {"n"}]
        return sum(width(format_of(x)) for x in shared if isinstance(x.owner, lt.ViewOp))

    def _consume(self, op: Operation) -> None:
        if isinstance(op, lt.BufferOp) and op.result in self._early:
            self.require(op.level.data == "registers")
            name = self._early[op.result] + "".join(f"[{index}]" for index in self._fragment)
            self.arrays[op.result] = array = replace(self.declare(op), name=name)
            return self.require(prod(array.shape) == self._lanes)
        if isinstance(op, lt.CopyOp) and op.target in self._early:
            return None
        if not (self._in_registers and self.in_thread and self.sum.accumulator in op.operands):
            return super().op(op)
        target = self.arrays.get(op.target) if isinstance(op, lt.CopyOp) else None
        self.require(target and prod(target.shape) == self._lanes)
        assert target is not None
        self.out.line(
            f"product.take<{self._lanes}>({target.name}, {', '.join(map(str, self._fragment))});"
        )
