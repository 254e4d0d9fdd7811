"""Prints a product on Hopper: a copying warp, multiplying groups, and a loop over tiles."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod

from xdsl.ir import Block, Operation, SSAValue

from accc.backends.cfamily.addressing import Point
from accc.backends.cfamily.scalars import type_name
from accc.backends.cuda import images, tensor_cores, tma
from accc.backends.cuda.kernel import Argument
from accc.backends.cuda.product import ProductKernel
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, flatten
from accc.dialects.looptree.operator import access_of
from accc.dialects.weights import Weights
from accc.passes.gpu import hopper, tensor_maps
from accc.passes.gpu.family import ceil_div, round_up
from accc.passes.gpu.matrix import is_two_in_four
from accc.runtime.formats import width
from accc.targets.gpu import WARP, WARP_GROUP, Gpu

_LEAVES = {hopper.COMPENSATED: "CompensatedProduct", hopper.SPARSE: "SparseProduct"}
_HALVES = ("float16", "bfloat16")
_LINE_BYTES = 128


class HopperKernel(ProductKernel):
    HEADER = "hopper.cuh"
    REDUCED = "tk"
    FORM = (
        "Grid loops cut g by 1, m, n and perhaps t and k. Inside, loops over t, by 1, and over k "
        "copy two views to shared buffers and contract them. A sum in registers is finished by "
        "thread loops over m, by 1, and n, by 2, 4 or 8, and cannot be split"
    )

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        cut, self.resident = self.steps(), self.resident or 1
        self.require(len(self.copies) == 2 and self.loops[0].step.data == 1)
        self.tile = tile = hopper.Tile(
            self.unit, cut["m"], cut["n"], self.threads // WARP_GROUP, self.depth,
            cut["t"], cut["k"], self.stages, self.resident,
        )  # fmt: skip
        self._width, self._lanes = width(self.format), 2
        self._persists = self.accumulator.level.data == "registers"
        self._check()
        self._fragment: tuple[Index, ...] = ()
        self._early: dict[SSAValue, str] = {}
        if self._persists:
            self.result.blocks = min(self.blocks, self.resident * gpu.multiprocessors)
        self.result.threads += WARP_GROUP if tile.rebalances(gpu) else WARP

        a, b = (self.copies[x].source for x in self.leaf.inputs)
        self._maps = {"a": self._map(a, "a", "m", tile.rows)}
        constant = self.constant(b)
        if constant is None and self._lanes == 2 and self.unit in (hopper.DENSE, hopper.TF32):
            self._maps["b"] = self._map(b, "b", "n", tile.columns)
        elif constant is None or (self.unit == hopper.SPARSE and not is_two_in_four(constant)):
            raise self.refuse(f"on {self.unit}, the second input must be weights that it can hold")
        else:
            self.pass_image(images.tensor_core_tiles(constant, tile, self._lanes))

    def _check(self) -> None:
        tile, sparse = self.tile, self.unit == hopper.SPARSE
        wide = self.unit in (hopper.TF32, hopper.COMPENSATED)
        if not self.gpu.has_wgmma or self.format not in (("float32",) if wide else _HALVES):
            raise self.refuse(f"{self.gpu.arch} has no unit {self.unit!r} for {self.format}")
        banded, other = (tile.columns, tile.rows) if sparse else (tile.rows, tile.columns)
        if (
            self.threads % WARP_GROUP
            or banded % (tile.groups * 64)
            or other % 32
            or max(banded, other) > 256
            or not tile.fits_registers(self.gpu)
        ):
            raise self.refuse(
                f"{self.threads} threads cannot share a {tile.rows} by {tile.columns} tile: on "
                f"{self.unit}, each 128 take a multiple of 64 by 32, within 256 and their registers"
            )
        if (size := tile.depth * self._width) not in ((128,) if sparse else (32, 64, 128)):
            raise self.refuse(f"a step of the reduction is 32, 64 or 128 bytes, not {size}")
        if tile.span % tile.depth or tile.stages > hopper.MAX_STAGES:
            raise self.refuse(f"a block takes whole steps, in at most {hopper.MAX_STAGES} stages")
        # A step's stage is given back only once the next one has been issued.
        if tile.stages < 2 and tile.taps * tile.span > tile.depth:
            raise self.refuse("TMA needs asynchronous copies in a loop of at least 2 stages")
        if self._persists:
            rows = self.sum.finish.block.first_op
            runs = rows.body.block.first_op if isinstance(rows, lt.ForOp) else None
            self.require(isinstance(runs, lt.ForOp) and self.parts == 1 and not sparse)
            assert isinstance(rows, lt.ForOp) and isinstance(runs, lt.ForOp)
            self._lanes = runs.step.data
            self.require(
                (rows.dim.data, rows.step.data, runs.dim.data) == ("m", 1, "n")
                and rows.kind_name == runs.kind_name == "thread"
                and not (rows.next_op or runs.next_op)
                and self._lanes in (2, 4, 8)
            )

    def _map(self, view: SSAValue, name: str, row: str, rows: int) -> tensor_maps.TensorMap:
        access = access_of(view)
        found = tensor_maps.match(access, self.nest.extents, row)
        if found is None or (found.shared_channels and self.nest.extents["k"] % self.depth):
            raise self.refuse(
                "TMA needs zero-filled views of aligned rows that are contiguous in k"
            )
        assert access.source is not None
        format, size = "tfloat32" if self.unit == hopper.TF32 else self.format, self._width
        box = self.depth, rows
        self.result.arguments.append(
            tma.argument(name, access.source, found, format, size, box, self.depth * size)
        )
        self.declarations.append(tma.copy_function(name, found))
        return found

    def print(self) -> list[str]:
        tile, out, extents = self.tile, self.out, self.nest.extents
        sparse = self.unit == hopper.SPARSE
        stage_bytes = tile.stage_bytes(self._width)
        room = max(tile.stages * stage_bytes, 0 if self._persists else tile.sum_bytes)
        self.result.shared_bytes = room + hopper.BARRIER_BYTES
        steps = self.blocks / self.parts * extents["t"] * ceil_div(extents["k"], tile.depth)
        self.result.work = {
            "arithmetic": prod(extents.values()) / hopper.PEAKS[self.unit],
            "shared memory": steps * tile.shared_traffic(self._width) / 128,
        }
        width = tile.rows if sparse else tile.columns
        self.declarations.append(tensor_cores.hopper_instruction(self.unit, self.format, width))

        out.line(f"extern __shared__ __align__({hopper.TILE_ALIGNMENT}) float shared[];")
        out.line("const int thread = threadIdx.x;")
        ring = f"Ring<{tile.stages}, {stage_bytes}>"
        out.line(f"{ring} ring(shared_address(shared), {room}, {self.threads // WARP});")
        with out.block(f"if (warp_number() >= {self.threads // WARP})"):
            if tile.rebalances(self.gpu):
                out.line(f"give_registers<{40 if tile.groups == 2 else 32}>();")
                out.line(f"if (warp_number() > {self.threads // WARP}) return;")
            for name in self._maps:
                out.line(f"if (elected()) prefetch_map({name}_map);")
            with self._tiles():
                self._copy_steps()
        with out.block("else"):
            if tile.rebalances(self.gpu):
                out.line(f"take_registers<{hopper.REBALANCED[tile.groups]}>();")
            out.line("await_inputs();")
            with self._tiles():
                self.declare(self.accumulator)
                self.product()
        return out.lines

    @contextmanager
    def _tiles(self) -> Iterator[None]:
        """Inside, the ranges are those of one tile, which takes `steps` steps."""
        head = f"for (int block = blockIdx.x; block < {self.blocks}; block += gridDim.x)"
        with ExitStack() as scope:
            if self.result.blocks < self.blocks:
                self.out.line("#pragma unroll 1")
                scope.enter_context(self.out.block(head))
            else:
                self.out.line("const int block = blockIdx.x;")
            for loop in self.sum.loops:
                counter = self.counter(loop.dim.data, loop.trips) if loop.trips > 1 else Index()
                if loop.trips > 1:
                    self.out.line(f"const int {counter} = {self.spell(self._grid[loop])};")
                scope.enter_context(self.iteration(loop, counter, guarded=False))
            counts = []
            for dim, step in (("t", 1), ("k", self.depth)):
                span, total = self.spans[dim], ceil_div(self.nest.extents[dim], step)
                most = min(ceil_div(span.size, step), total)
                left = span.start.divmod(step, self.extents)[0] * -1 + total
                counts.append(f"min({most}, {self.spell(left)})" if total % most else str(most))
            self.out.line(f"const int chunks = {counts[1]}, steps = {counts[0]} * chunks;")
            yield

    def _copy_steps(self) -> None:
        tile, out = self.tile, self.out
        self.extents |= {"tap": tile.taps, "chunk": tile.span // tile.depth}
        point = self.corner()
        point["t"] += "tap"
        point["k"] += Index.of("chunk") * tile.depth
        position = "const int tap = step / chunks, chunk = step % chunks;"
        weight_bytes, early = tile.weight_bytes(self._width), "b" not in self._maps

        with out.block("auto open_stage = [&](const decltype(ring)& ring, int step)", ";"):
            out.line(position)
            out.line(f"ring.expect({tile.input_bytes(self._width) + weight_bytes});")
            target = f"ring.stage() + {self._weight_offset}"
            if early:
                place = f"weights + uint64({self.spell(self._image_tile(point))}) * {weight_bytes}"
                out.line(f"copy_bulk({target}, {place}, {weight_bytes}, ring.full());")
            else:
                self._copy_tile("b", target, point)
        out.line(f"const int early = block == blockIdx.x ? min(steps, {tile.stages * early}) : 0;")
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
        self._prefetch_extras()

    @property
    def _weight_offset(self) -> int:
        return round_up(self.tile.input_bytes(self._width), hopper.TILE_ALIGNMENT)

    def _image_tile(self, point: Point) -> Index:
        steps = {"g": 1, "n": self.tile.columns, "t": 1, "k": self.tile.depth}
        digits = [point[dim].divmod(step, self.extents)[0] for dim, step in steps.items()]
        counts = [ceil_div(self.nest.extents[dim], step) for dim, step in steps.items()]
        return flatten(digits, counts, self.extents)

    def _copy_tile(self, name: str, target: str, point: Point) -> None:
        found = self._maps[name]
        values = (self.spell(x.substitute(point, self.extents)) for x in found.start + found.taps)
        self.out.line(f"copy_{name}({target}, {name}_map, ring.full(), {', '.join(values)});")

    def _extras(self) -> list[lt.CopyOp]:
        """The finish's copies of a value for each result, such as a residual's."""
        copies = (x for x in self.sum.finish.walk() if isinstance(x, lt.CopyOp))
        return [
            x
            for x in copies
            if isinstance(view := x.source.owner, lt.ViewOp)
            and view.used_dims >= {"m", "n"}
            and not view.lookups
            and lt.tile_op(x.target).parent is x.parent
        ]

    @property
    def _loads_early(self) -> bool:
        extra_width = sum(width(format_of(x.source)) for x in self._extras())
        return self._persists and self.tile.loads_early(self.gpu, extra_width)

    def _prefetch_extras(self) -> None:
        """The copying warp is ahead of the sums, so it asks L2 for what their finish will read."""
        for view in (x.source for x in self._extras() if not self._loads_early):
            assert isinstance(view.owner, lt.ViewOp)
            offset = flatten(view.owner.indices, view.owner.shape.data, self.nest.extents)
            if offset.coefficient("n") != 1:
                continue
            # Under a name of its own: loads through a pointer that reaches PTX are never batched.
            name = self.out.name("ahead")
            pointer = f"const {type_name(format_of(view))}*"
            self.result.arguments.append(Argument(pointer, name, view.owner.source))
            run = _LINE_BYTES // width(format_of(view))
            lines = ceil_div(self.tile.columns, run)
            self.extents["copier"] = WARP
            with self.out.block(""):
                self.out.line(f"const int copier = thread % {WARP};")
                with self.distribute(self.tile.rows * lines, Index.of("copier"), WARP) as item:
                    row, line = item.divmod(lines, self.extents)
                    point = self.corner()
                    point["m"] += row
                    point["n"] += line * run
                    element = self.element(view, point)
                    with self.guard([*self.within(point, "mn"), *element.bounds]):
                        self.out.line(
                            f"prefetch_line(&{self.place(replace(element, array=name))});"
                        )

    def product(self) -> None:
        tile, out = self.tile, self.out
        shape = f"{tile.rows}, {tile.columns}, {tile.depth * self._width}, {tile.groups}"
        instructions = "Wgmma, WgmmaPairs" if self.unit == hopper.COMPENSATED else "Wgmma"
        out.line(f"{_LEAVES.get(self.unit, 'DenseProduct')}<{instructions}, {shape}> product;")
        if self._loads_early:
            self._load_extras()
        out.line(f"product.run(ring, steps, {self._weight_offset});")
        if self._persists:
            with self._fragments() as body:
                return self.block(body)
        self.require(self.arrays[self.sum.accumulator].dims[-2:] == ("m", "n"))
        barrier = f"sync_multipliers<{self.threads}>();"
        out.line(f"float* const {self.arrays[self.sum.accumulator].name} = shared;")
        out.line(f"{barrier}  // the sum reuses the stages' room")
        out.line("product.store(shared);")
        padding = 4 if self.unit == hopper.SPARSE else tensor_cores.SUM_PADDING
        self.finish_from_shared(tile.columns + padding, barrier)

    def _load_extras(self) -> None:
        tile = self.tile
        shape = [tile.rows // tile.groups // 64, 2, tile.columns // (4 * self._lanes), self._lanes]
        for copy in self._extras():
            name = self._early[copy.target] = self.out.name("early")
            sizes = "".join(f"[{size}]" for size in shape)
            self.out.line(f"alignas(16) {type_name(format_of(copy.source))} {name}{sizes};")
            with self._fragments():
                self.op(lt.tile_op(copy.target))
                super().op(copy)

    @contextmanager
    def _fragments(self) -> Iterator[Block]:
        """Each thread takes the iterations of the finish whose sums it holds."""
        rows = self.sum.finish.block.first_op
        runs = rows.regions[0].block.first_op if rows else None
        assert isinstance(rows, lt.ForOp) and isinstance(runs, lt.ForOp)
        tile, extents = self.tile, self.extents
        group, inside = Index.of("thread").divmod(WARP_GROUP, extents)
        warp, lane = inside.divmod(WARP, extents)
        quad, member = lane.divmod(4, extents)
        bands = tile.rows // tile.groups // 64
        with self.repeat("band", bands) as band, self.repeat("half", 2) as half:
            row = self.counter("m", tile.rows)
            own = (group * bands + band) * 64 + warp * 16 + half * 8 + quad
            self.out.line(f"const int {row} = {self.spell(own)};")
            with (
                self.iteration(rows, row),
                self.repeat("run", tile.columns // (4 * self._lanes)) as run,
                self.iteration(runs, run * 4 + member),
            ):
                self._fragment, self.in_thread = (band, half, run), True
                yield runs.body.block
                self.in_thread = False

    def op(self, op: Operation) -> None:
        if isinstance(op, lt.BufferOp) and op.result in self._early:
            name = self._early[op.result] + "".join(f"[{index}]" for index in self._fragment)
            self.arrays[op.result] = array = replace(self.declare(op), name=name)
            return self.require(prod(array.shape) == self._lanes)
        if isinstance(op, lt.CopyOp) and op.target in self._early:
            return None
        if not (self._persists and self.sum.accumulator in op.operands):
            return super().op(op)
        target = self.arrays.get(op.target) if isinstance(op, lt.CopyOp) else None
        self.require(target and prod(target.shape) == self._lanes)
        assert target is not None
        self.out.line(
            f"product.take<{self._lanes}>({target.name}, {', '.join(map(str, self._fragment))});"
        )
