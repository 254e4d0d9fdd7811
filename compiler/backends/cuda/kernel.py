"""The base of the CUDA printers: the launch, windows in registers, and reductions within a warp."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import LANE, Element, Point, condition, unproven
from accc.backends.cfamily.kernel import FAULT, VECTOR_BYTES, KernelPrinter
from accc.backends.cuda import races
from accc.backends.cuda.approximations import approximations
from accc.backends.cuda.saturation import before_saturation
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, flatten
from accc.dialects.nn.scalar import to_body
from accc.dialects.weights import Weights
from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div
from accc.runtime.scalar import Body
from accc.targets.cuda.gpu import Gpu, team_size
from accc.targets.cuda.shared import shape_of_buffer
from accc.targets.cuda.units import UNITS

ENTRY = "accc_kernel"
_MAX_WINDOW = 1024
_MAX_UNROLLED_ROUNDS = 16


@dataclass(frozen=True)
class Argument:
    """A tensor of the IR, or weights in a leaf's own format. With `map`, passed as a tensor map."""

    declaration: str
    name: str
    value: SSAValue | Array
    map: dict[str, Any] | None = None


@dataclass
class Printed:
    """A kernel. `parts` are compiled on their own, within `registers`, and linked to it.

    `work` is what bounds its time: the cycles of one multiprocessor that each unit needs in all.
    """

    blocks: int
    threads: int
    cluster: int = 1
    source: str = ""
    shared_bytes: int = 0
    parts: list[str] = field(default_factory=list)
    registers: int = 0
    arguments: list[Argument] = field(default_factory=list)
    work: dict[str, float] = field(default_factory=dict)


def _fills_window(op: lt.CopyOp) -> bool:
    view, window = op.source.owner, op.target.owner
    like = isinstance(window, lt.BufferOp) and window.like is not None
    direct = isinstance(view, lt.ViewOp) and not view.lookups
    return like and direct and lt.tile_op(op.source).indices == lt.tile_op(op.target).indices


def _busiest_leaf(nest: lt.NestOp) -> float:
    """The most cycles that one op needs. A row's reductions and its results take turns."""

    def cycles(op: lt.LeafOp | lt.CopyOp) -> float:
        peak = UNITS[op.unit.data].peak if isinstance(op, lt.ContractOp) and op.unit else 0
        return prod(nest.extents[dim] for dim in lt.dims_used_by(op.operands)) / (peak or 128)

    leaves = (op for op in nest.walk() if isinstance(op, lt.LeafOp | lt.CopyOp))
    return max((cycles(op) for op in leaves if not any(x.upper for x in op.loops)), default=0)


class CudaKernel(KernelPrinter):
    """What every kernel has: a launch, arguments, and what one thread or one team of lanes does."""

    BLOCK_ID = "blockIdx.x"
    THREAD_ID = "threadIdx.x"
    HEADER = "prelude.cuh"
    MAX_PARTS = 1

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest)
        self.gpu, self.weights, self.header = gpu, weights, self.HEADER
        launch = next((x for x in nest.body.ops if isinstance(x, cuda.LaunchOp)), None)
        if launch is None:
            raise self.refuse("a kernel needs a `cuda.launch`; compile from the stage `looptree`")
        self.result = Printed(launch.blocks.data, self.threads, self.parts)
        self.result.shared_bytes = launch.shared.data
        self.result.work["arithmetic"] = _busiest_leaf(nest)
        self.blocks_per_sm = nest.blocks_per_sm.data if nest.blocks_per_sm else None
        self.persistent = any(isinstance(x, cuda.PersistentOp) for x in nest.walk())
        if self.result.blocks > self.blocks or (
            self.result.blocks < self.blocks and not self.persistent
        ):
            raise self.refuse(
                f"the grid loops make {self.blocks} tiles, so the launch has that many blocks; "
                "only a persistent kernel has fewer"
            )
        self.backwards = launch.backwards is not None
        for loop, digit in self.grid.items():
            if self.backwards and loop.dim.data not in nest.reduced:
                self.grid[loop] = digit * -1 + loop.trips - 1
        self.declarations: list[str] = []
        self._addressed: set[SSAValue] = set(nest.outputs)
        self.windows: dict[SSAValue, tuple[str, list[Index], list[int]]] = {}
        self._team = 1
        if self.parts > (most := min(gpu.cluster_blocks, self.MAX_PARTS)):
            raise self.refuse(
                f"{gpu.arch} splits a reduction over at most {most} blocks, not {self.parts}"
            )

    def tasks(self) -> Sequence[Operation]:
        return [x for x in self.nest.walk() if isinstance(x, cuda.WarpsOp)] or [self.nest]

    def needs_shared(self, size: int) -> None:
        if size > self.result.shared_bytes:
            raise self.refuse(
                f"the buffers end at byte {size} of shared memory, and the launch has "
                f"{self.result.shared_bytes}"
            )

    def printed(self) -> Printed:
        body = self.print()
        if self.result.shared_bytes > self.gpu.shared_bytes:
            raise self.refuse(
                f"the tiles take {self.result.shared_bytes} bytes of shared memory, and "
                f"{self.gpu.arch} has {self.gpu.shared_bytes}; use smaller tiles or fewer stages"
            )
        for tensor, name in self.parameters.items():
            if tensor in self._addressed:
                constant = "" if tensor in self.nest.outputs else "const "
                pointer = f"{constant}{scalars.type_name(format_of(tensor))}* __restrict__"
                self.result.arguments.append(Argument(pointer, name, tensor))
        self.assemble(body)
        return self.result

    @property
    def signature(self) -> str:
        parameters = [f"{x.declaration} {x.name}" for x in self.result.arguments]
        parameters += [f"int* {FAULT}"] * (self.nest.checked_size is not None)
        return ",".join(f"\n    {parameter}" for parameter in parameters)

    def assemble(self, body: Sequence[str]) -> None:
        bounds = ", ".join(str(n) for n in (self.result.threads, self.blocks_per_sm) if n)
        cluster = f" __cluster_dims__({self.result.cluster})" if self.result.cluster > 1 else ""
        head = f'extern "C" __global__ void __launch_bounds__({bounds}){cluster} {ENTRY}'
        lines = [f'#include "{self.header}"\n', *self.declarations, f"{head}({self.signature}) {{"]
        self.result.source = "\n".join([*lines, *body, "}\n"])

    def print(self) -> list[str]:
        self.out.line("if (!await_inputs()) return;")
        return super().print()

    def declare_registers(self, format: str, name: str, count: int) -> str:
        return f"alignas({VECTOR_BYTES}) {scalars.type_name(format)} {name}[{count}];"

    def statements(self, body: Body, arguments: Sequence[str]) -> tuple[list[str], str]:
        return scalars.statements(body, arguments, approximations(body))

    def address(self, tensor: SSAValue) -> str:
        """The name of a tensor's pointer, which thereby becomes an argument."""
        self._addressed.add(tensor)
        return self.parameters[tensor]

    def element(self, tile: SSAValue, point: Point) -> Element:
        op = lt.tile_op(tile)
        if tile in self.windows:
            name, origin, shape = self.windows[tile]
            at = (index.substitute(point, self.extents) for index in op.indices)
            local = [index - first for index, first in zip(at, origin, strict=True)]
            return Element(name, flatten(local, shape, self.extents), format_of(tile))
        if isinstance(op, lt.WindowOp):
            self.address(op.tensor)
        return super().element(tile, point)

    def op(self, op: Operation) -> None:
        match op:
            case cuda.LaunchOp():
                pass
            case lt.BufferOp() if self.in_thread and op.level.data == "registers" and op.like:
                self._declare_window(op)
            case lt.CopyOp() if self.in_thread and _fills_window(op):
                self._load_window(op)
            case lt.ContractOp() if op.unit and self.in_thread:
                raise self.refuse(f"one thread cannot contract on {op.unit.data}")
            case lt.ContractOp() if dim := self._run_of_bytes(op):
                self._dot_bytes(op, dim)
            case lt.ForOp() if op.kind_name == "pipelined":
                raise self.refuse("only the loop over k of a product on a unit can be pipelined")
            case lt.ForOp(kind_name="sequential") if self.in_thread and op.upper:
                self._bounded_loop(op, op.upper)
            case lt.BarrierOp():
                self.out.line("__syncthreads();")
            case _:
                super().op(op)

    def _bounded_loop(self, loop: lt.ForOp, upper: SSAValue) -> None:
        if len(loop.operands) > 1 or loop.step.data > 1 or loop.conditions:
            raise self.refuse("a thread's loop with a `to` has the step 1, and no other clause")
        counter, start = self.counter(loop.dim.data, loop.trips), self.spans[loop.dim.data].start
        end = self.load(self.element(upper, self.corner()))
        tests = f"{counter} < {loop.trips} && {self.spell(start + counter)} < {end}"
        self.out.line("#pragma unroll 1")
        with (
            self.out.block(f"for (int {counter} = 0; {tests}; ++{counter})"),
            self.iteration(loop, counter),
        ):
            self.block(loop.body.block)

    def _leaf(self, op: lt.LeafOp) -> None:
        """A map that fills registers with bytes rounds and packs them four at a time."""
        target, array = lt.tile_op(op.target), self.arrays.get(op.target)
        held = isinstance(target, lt.BufferOp) and target.parent is op.parent and array
        count = prod(array.shape) if array and held and op.target not in op.inputs else 1
        body = isinstance(op, lt.MapOp) and count % 4 == 0 and before_saturation(to_body(op.body))
        if not (body and array) or any(map(self.is_combined, op.operands)):
            return super()._leaf(op)
        name = self.out.name("unrounded")
        self.out.line(f"float {name}[{count}] = {{}};")
        with self.points(self.used(op.operands)) as point, self.out.block(""):
            inputs = [self.load(self.element(tile, point)) for tile in op.inputs]
            lines, value = scalars.statements(body, inputs, approximations(body, to_bytes=True))
            place = self.place(replace(self.element(op.target, point), array=name))
            for line in (*lines, f"{place} = {value};"):
                self.out.line(line)
        self.out.line(f"saturate({array.name}, {name});")

    # Windows

    def _declare_window(self, op: lt.BufferOp) -> None:
        shape = shape_of_buffer(op)
        if prod(shape) > _MAX_WINDOW:
            raise self.refuse(f"{prod(shape)} elements do not fit a thread; use smaller steps")
        name = self.out.name(op.result.name_hint)
        origin = [index.substitute(self.corner(), self.extents) for index in op.indices]
        self.windows[op.result] = name, origin, shape
        self.out.line(self.declare_registers(format_of(op.result), name, prod(shape)))

    def _run_of_bytes(self, op: lt.ContractOp) -> str | None:
        """The reduced dimension along which two windows of bytes are multiplied, if it is whole."""
        dims = [x for x in self.used(op.inputs) if x not in self.used([op.target])]
        dim = next((x for x in reversed(dims) if self.spans[x].size > 1), None)
        if dim is None or self.spans[dim].size != self.nest.extents[dim]:
            return None
        for tile in op.inputs:
            words = tile in self.windows and prod(self.windows[tile][2]) % 4 == 0
            rests = (x - Index.of(dim) * x.coefficient(dim) for x in lt.tile_op(tile).indices)
            bytes_ = format_of(tile) in ("int8", "uint8")
            if not (words and bytes_) or any(dim in x.variables for x in rests):
                return None
        return dim if format_of(op.target) == "int32" and not self.is_combined(op.target) else None

    def _dot_bytes(self, op: lt.ContractOp, dim: str) -> None:
        with self.points([x for x in self.used(op.operands) if x != dim]) as point:
            arguments = [self.place(self.element(op.target, point))]
            for tile in op.inputs:
                first, second = (self.element(tile, {**point, dim: point[dim] + n}) for n in (0, 1))
                steps = first.offset, second.offset - first.offset
                arguments += [first.array, *map(self.spell, steps)]
            self.out.line(f"dot_bytes<{self.spans[dim].size}>({', '.join(arguments)});")

    def _load_window(self, op: lt.CopyOp) -> None:
        """Each element once, however many points of the ranges read it."""
        view, (name, origin, shape) = op.source.owner, self.windows[op.target]
        assert isinstance(view, lt.ViewOp)
        format, sizes = format_of(op.source), view.shape.data
        fill, array = view.fill.data if view.fill else "0", self.address(view.source)

        def element(local: Sequence[Index]) -> Element:
            at = [first + index for first, index in zip(origin, local, strict=True)]
            bounds = [b for x, size in zip(at, sizes, strict=True) for b in (x * -1 - 1, x - size)]
            offset = flatten(at, sizes, self.extents)
            return Element(array, offset, format, unproven(bounds, self.extents), fill)

        last = max((axis for axis, size in enumerate(shape) if size > 1), default=0)

        def steps(lanes: int) -> list[int]:
            return [lanes if axis == last else 1 for axis in range(len(shape))]

        def is_vector(lanes: int) -> bool:
            local = []
            for axis, (size, step) in enumerate(zip(shape, steps(lanes), strict=True)):
                self.extents |= {f"any{axis}": size // step, LANE: lanes}
                some = Index.of(f"any{axis}" if size > step else 0)
                local.append(some * step + (LANE if axis == last else 0))
            return shape[last] % lanes == 0 and element(local).is_vector(lanes)

        lanes = VECTOR_BYTES // width(format) if shape else 1
        while lanes > 1 and not is_vector(lanes):
            lanes //= 2
        with ExitStack() as scope:
            local = [
                scope.enter_context(self.repeat("at", size // step)) * step
                for size, step in zip(shape, steps(lanes), strict=True)
            ]
            source = element(local)
            target = Element(name, flatten(local, shape, self.extents), format)
            if lanes == 1:
                self.out.line(f"{self.place(target)} = {self.load(source)};")
            else:
                present = condition(source.bounds, self.extents)
                places = f"&{self.place(target)}, &{self.place(source)}"
                self.out.line(
                    f"load_vector<{lanes}>({places}, {present}, {scalars.literal(fill, format)});"
                )

    # Rows

    def workers(self) -> tuple[Index, int]:
        return Index.of("thread").divmod(self._team, self.extents)[0], self.threads // self._team

    def _thread_loops(self, loop: lt.ForOp) -> None:
        """Thread loops further inside a thread loop share a team of a warp's lanes."""
        if self.in_thread:
            with self._team_rounds(loop.trips) as item, self.iteration(loop, item):
                return self.block(loop.body.block)
        inner = [x for x in loop.walk() if isinstance(x, lt.ForOp) and x.kind_name == "thread"]
        shared = [x for x in inner[1:] if x.prev_op or x.next_op or x.parent_op() not in inner]
        if any(len(x.loops) > len(loop.loops) + 1 for x in shared) or (
            shared and self.threads % 32
        ):
            raise self.refuse("a row is shared by whole warps, in thread loops that are not nested")
        for each in (x for x in inner if x not in shared and races.conflicts(x)):
            raise self.refuse(f"the threads over {each.dim.data} would write the same element")
        # Otherwise one thread runs the inner loops in turn.
        if races.team_can_share(loop, shared):
            self._team = max((team_size(x.trips) for x in shared), default=1)
        super()._thread_loops(loop)
        self._team = 1

    @contextmanager
    def _team_rounds(self, count: int) -> Iterator[Index]:
        rounds, lane = (
            ceil_div(count, self._team),
            Index.of("thread").divmod(self._team, self.extents)[1],
        )
        if rounds > _MAX_UNROLLED_ROUNDS:
            self.out.line("#pragma unroll 4")
        with self.repeat("round", rounds, rounds <= _MAX_UNROLLED_ROUNDS) as round:
            item = round * self._team + lane
            with self.guard([item - count]), self.out.block(""):
                yield item

    def _accumulate(self, op: lt.AccumulateOp) -> None:
        if (function := races.shared_reduction(op)) is None:
            return super()._accumulate(op)
        format, array = format_of(op.accumulator), self.arrays[op.accumulator]
        total = f"{array.name}[0]"
        self.out.line(f"{total} = {scalars.literal(op.initial.data, format)};")
        self.block(op.body.block)
        if self._team > 1:
            self.out.line("#pragma unroll")
            with self.out.block(f"for (int distance = {self._team // 2}; distance; distance /= 2)"):
                other = f"exchange<{self._team}>({total}, distance)"
                self.out.line(f"const auto other = {other};")
                self.out.line(
                    f"{total} = {scalars.call(function, format, [total, 'other'], format)};"
                )
        self.block(op.epilogue.block)
