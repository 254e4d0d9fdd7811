"""Prints a kernel with fragments: the pipelines that bring its operands, and its loops."""

from dataclasses import dataclass, replace

from xdsl.ir import Block, Operation, SSAValue

from accc.backends.cfamily.addressing import LANE, condition, unproven
from accc.backends.cfamily.kernel import VECTOR_BYTES
from accc.backends.cfamily.scalars import type_name
from accc.backends.cuda import tma
from accc.backends.cuda.fragments import FragmentKernel
from accc.backends.cuda.roles import RoleKernel
from accc.dialects import cuda, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import access_of
from accc.dialects.weights import Weights
from accc.runtime.integers import round_up
from accc.targets.cuda.fragments import GRANULE, MAX_SIDE, SharedTile, sides, tensor_map
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.product import sender_of
from accc.targets.cuda.shared import MAX_PIPELINE_STAGES, TILE_ALIGNMENT, swizzle
from accc.targets.cuda.tensor_maps import TensorMap
from accc.targets.cuda.units import UNITS


@dataclass(frozen=True)
class _Stream:
    """The stages in which tiles of a view reach a buffer. Without a `map`, by cp.async."""

    name: str
    buffer: cuda.SharedOp
    tile: SharedTile
    map: TensorMap | None

    @property
    def type(self) -> str:
        element = type_name(format_of(self.buffer.result))
        return f"SharedTile<{element}, {self.tile.rows}, {self.tile.columns}>"


class StreamedKernel(RoleKernel, FragmentKernel):
    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        roles = sorted(self.tasks(), key=lambda x: any(isinstance(y, lt.SendOp) for y in x.walk()))
        match roles:
            case [cuda.WarpsOp() as consumer, cuda.WarpsOp() as producer] if (
                consumer.first.data,
                consumer.end.data,
                producer.end.data * WARP,
            ) == (0, producer.first.data, self.threads):
                self.assign_roles(producer, consumer)
            case _:
                raise self.refuse(
                    "the consumer has a block's first warps, and the producer the rest"
                )
        self.blocks_per_sm = self.blocks_per_sm or 1
        self._check_registers()
        self._taken: list[range] = []
        receives = [x for x in nest.walk() if isinstance(x, lt.ReceiveOp)]
        self._streams = {x.channel: self._stream(x) for x in receives}
        units = [UNITS[x.unit.data] for x in nest.walk() if isinstance(x, lt.ContractOp) and x.unit]
        peak = max((x.peak for x in units), default=0) or 1
        self.result.work = {"arithmetic": (program.note(nest, program.MACS) or 0) / peak}

    def _check_registers(self) -> None:
        start, _ = self.consumer_registers()
        for op in (x for x in self.nest.walk() if isinstance(x, lt.ContractOp) and x.unit):
            unit, columns = (
                UNITS[op.unit.data if op.unit else ""],
                op.tile_sizes[sides(op.target)[1]],
            )
            if unit.instructions and unit.least_registers(0, round_up(columns, GRANULE)) > start:
                raise self.refuse(
                    f"{columns} columns on {unit.name} do not fit the {start} registers that each "
                    f"of {self.result.threads} threads starts with"
                )

    def _claim(self, start: int, size: int) -> None:
        if any(x.start < start + size and start < x.stop for x in self._taken):
            raise self.refuse(f"the buffer at byte {start} of shared memory overlaps another")
        self._taken.append(range(start, start + size))
        self.needs_shared(start + size)

    def _stream(self, receive: lt.ReceiveOp) -> _Stream:
        view, pipeline, buffer = sender_of(receive).tile, receive.channel.owner, receive.tile.owner
        if not (
            isinstance(pipeline, cuda.PipelineOp)
            and isinstance(buffer, cuda.SharedOp)
            and isinstance(view.owner, lt.ViewOp)
            and len(pipeline.channels) == 1
            and buffer.parent is receive.parent
            and pipeline.stages.data <= MAX_PIPELINE_STAGES
        ):
            raise self.refuse(
                f"a pipeline of at most {MAX_PIPELINE_STAGES} stages brings one view to a buffer "
                "in shared memory, which stands beside its receive"
            )
        tile, dims = SharedTile.of(buffer), sides(receive.tile)
        stride, layout = buffer.stride.data if buffer.stride else 0, swizzle(tile.panel_bytes)
        if (
            (buffer.layout.data, buffer.pitch) != (layout, None)
            or stride < tile.bytes
            or (stride | buffer.at.data) % TILE_ALIGNMENT
            or not pipeline.barriers
            or pipeline.barriers.data % 8
        ):
            raise self.refuse(
                f"%{receive.tile.name_hint} is `{layout}`, in stages of at least {tile.bytes} "
                f"bytes on multiples of {TILE_ALIGNMENT}, and its barriers lie on a multiple of 8"
            )
        if any(x.dim.data in dims and x.trips > 1 and x.step.data % GRANULE for x in receive.loops):
            raise self.refuse(f"beside fragments, tiles are cut by multiples of {GRANULE}")
        self._claim(buffer.at.data, stride * pipeline.stages.data)
        self._claim(pipeline.barriers.data, 16 * pipeline.stages.data)
        stream = _Stream(self.out.name(view.name_hint), buffer, tile, None)
        if pipeline.cp_async:
            return stream
        found = tensor_map(access_of(view), self.nest.extents, *dims)
        if found is None or not self.gpu.has_tma or tile.rows > MAX_SIDE:
            raise self.refuse(f"TMA cannot copy %{view.name_hint}; give its pipeline `cp_async`")
        box = tile.panel_bytes // tile.width, tile.rows
        arguments = view.owner.source, found, format_of(view), tile.width, box, tile.panel_bytes
        self.result.arguments.append(tma.argument(stream.name, *arguments))
        self.declarations.append(tma.copy_function(stream.name, found))
        return replace(stream, map=found)

    def start_role(self, produces: bool) -> None:
        for stream in (x for x in self._streams.values() if produces and x.map):
            self.out.line(f"if (elected()) prefetch_map({stream.name}_map);")
        self.out.line("if (!await_inputs()) return;")
        if not produces:
            self.declare_lanes()

    def block(self, block: Block) -> None:
        """A stage is given back after the last op that reads it."""
        ops = [x for x in block.ops if not isinstance(x, lt.WindowOp)]
        done: dict[Operation, list[str]] = {op: [] for op in ops}
        for receive in (x for x in ops if isinstance(x, lt.ReceiveOp)):
            users = [use.operation for use in receive.tile.uses]
            last = next(x for x in reversed(ops) if any(map(x.is_ancestor, users)))
            done[last].append(self._streams[receive.channel].name)
        for op in ops:
            self.op(op)
            for name in done[op]:
                self.out.line(f"release({name}.empty());")
                self.out.line(f"{name}.advance();")
        if block.parent_op() is self.producer and not all(x.map for x in self._streams.values()):
            self.out.line("commit_copies();  // a warp may not end before its copies")
            self.out.line("wait_copies<0>();")

    def op(self, op: Operation) -> None:
        match op:
            case cuda.LaunchOp():
                pass
            case cuda.SharedOp() if any(op is x.buffer for x in self._streams.values()):
                pass
            case cuda.PipelineOp() if op.channels and op.channels[0] in self._streams:
                self._declare_ring(op, self._streams[op.channels[0]])
            case lt.SendOp() if op.channel in self._streams:
                self._send(op.tile, self._streams[op.channel])
            case lt.ForOp(kind_name="sequential") if not op.operands:
                self._steps(op)
            case lt.ForOp(kind_name="grid") | cuda.PersistentOp():
                super().op(op)
            case lt.NestedOp() if self.producer.is_ancestor(op):
                raise self.refuse(f"a producer sends, and cannot run {op.name}")
            case lt.ReceiveOp():
                self._receive(self._streams[op.channel])
            case _:
                super().op(op)

    # Loops

    def _steps(self, loop: lt.ForOp) -> None:
        """Only the tiles at an edge, of the range or of a mask, test each element."""
        counter = self.counter(loop.dim.data, loop.trips)
        with self.iteration(loop, counter if loop.trips > 1 else Index(), guarded=False):
            first, end = ["0"], [str(loop.trips)]
            for reach in map(self.largest, loop.conditions.data if loop.conditions else ()):
                if slope := reach.coefficient(str(counter)):
                    room = (reach - counter * slope).divmod(abs(slope), self.extents)[0]
                    (first if slope > 0 else end).append(
                        self.spell(room * -1 if slope > 0 else room + 1)
                    )
                else:
                    end.append(f"{self.spell(reach)} < 0 ? 0 : {loop.trips}")
            start, stop = _folded("max", first), _folded("min", end)
            self.out.line("#pragma unroll 1")
            with self.out.block(f"for (int {counter} = {start}; {counter} < {stop}; ++{counter})"):
                masks = [x for x in loop.body.ops if isinstance(x, lt.MaskOp) and _is_linear(x)]
                span = self.spans[loop.dim.data]
                tests = [self.largest(x * -1) - 1 for op in masks for x in op.conditions.data]
                tests += [span.start + span.size - 1 - end for end in span.ends]
                tests = list(unproven(tests, self.extents))
                never = any(x.range(self.extents)[0] >= 0 for x in tests)
                if never or not tests or self.producer.is_ancestor(loop):
                    return self.block(loop.body.block)
                with self.out.block(f"if ({condition(tests, self.extents)})"):
                    self.spans[loop.dim.data], self.idle_masks = replace(span, ends=()), masks
                    self.block(loop.body.block)
                    self.spans[loop.dim.data], self.idle_masks = span, ()
                with self.out.block("else"):
                    self.block(loop.body.block)

    # Pipelines

    def _declare_ring(self, op: cuda.PipelineOp, stream: _Stream) -> None:
        assert op.barriers and stream.buffer.stride
        at, copiers = stream.buffer.at.data, 1 if stream.map else WARP
        arguments = (
            f"shared_address(shared) + {at}, {op.barriers.data - at}, {self.warps}, {copiers}"
        )
        self.out.line(
            f"Ring<{op.stages.data}, {stream.buffer.stride.data}> {stream.name}({arguments});"
        )

    def _receive(self, stream: _Stream) -> None:
        name = self.out.name(stream.buffer.result.name_hint)
        self.out.line(f"{stream.name}.await_data();")
        if stream.map is None and self.gpu.has_wgmma:
            self.out.line('asm volatile("fence.proxy.async.shared::cta;" ::: "memory");')
        self.out.line(f"const {stream.type} {name}({stream.name}.stage());")
        self.declare_operand(stream.buffer.result, name)

    def _send(self, view: SSAValue, stream: _Stream) -> None:
        ring, tile, (_, columns) = stream.name, stream.tile, sides(stream.buffer.result)
        self.out.line(f"{ring}.await_room();")
        if stream.map is None:
            self._copy_chunks(view, stream)
            self.out.line(f"arrive_after_copies({ring}.full());")
        else:
            with self.out.block("if (elected())"):
                self.out.line(f"{ring}.expect({tile.bytes});")
                for first in range(0, tile.columns, tile.panel_bytes // tile.width):
                    point = self.corner()
                    point[columns] += first
                    at = ", ".join(
                        self.spell(x.substitute(point, self.extents)) for x in stream.map.start
                    )
                    place = f"{ring}.stage() + {first * tile.width * tile.rows}"
                    self.out.line(f"copy_{ring}({place}, {ring}_map, {ring}.full(), {at});")
        self.out.line(f"{ring}.advance();")

    def _copy_chunks(self, view: SSAValue, stream: _Stream) -> None:
        """The producer's lanes copy 16 bytes each, or what is left of a row."""
        tile, (rows, columns) = stream.tile, sides(stream.buffer.result)
        lanes, name = VECTOR_BYTES // tile.width, self.out.name("copier")
        across = tile.panel_bytes // VECTOR_BYTES
        self.extents |= {name: WARP, LANE: lanes}
        self.out.line(f"const int {name} = thread % {WARP};")
        row, chunk = Index.of(name).divmod(across, self.extents)
        self.out.line("#pragma unroll 4")
        with (
            self.repeat("down", tile.rows * across // WARP, unrolled=False) as down,
            self.repeat("panel", tile.columns // lanes // across) as panel,
        ):
            row, chunk = row + down * (WARP // across), chunk + panel * across
            point = self.corner()
            point[rows] += row
            point[columns] += chunk * lanes
            direct = isinstance(view.owner, lt.ViewOp) and not view.owner.lookups
            lanewise = {**point, columns: point[columns] + LANE}
            if not (direct and self.element(view, lanewise).is_vector(lanes)) or float(
                (source := self.element(view, point)).fill
            ):
                raise self.refuse(
                    f"tensor cores need zero-filled views that are contiguous along {columns}, in "
                    f"aligned runs of {lanes}"
                )
            present = [*source.bounds, *self.beyond(point, [rows, columns])]
            cuts = [x for x in self.beyond(lanewise, [columns]) if (x - LANE).divisor % lanes]
            size = _folded("min", ["16", *(self.spell((x - LANE) * -tile.width) for x in cuts)])
            place = f"{stream.type}::offset({self.spell(row)}, {self.spell(chunk)})"
            self.out.line(f"copy_async({stream.name}.stage() + {place}, &{self.place(source)},")
            self.out.line(f"           {condition(present, self.extents)}, {size});")


def _is_linear(op: lt.MaskOp) -> bool:
    return all(x.is_linear for x in op.conditions.data)


def _folded(function: str, values: list[str]) -> str:
    first, *rest = values
    return f"{function}({first}, {_folded(function, rest)})" if rest else first
