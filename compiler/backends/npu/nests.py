"""Unrolls an `accel` nest into `npu` commands. Each op is visited once, for all its iterations."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.backends.npu.chains import turns_of
from accc.backends.npu.machine import Machine
from accc.backends.npu.stream import Commands, interleave
from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, row_major_strides
from accc.dialects.looptree.geometry import Axis, Ranges, axes_of, buffer_bytes, buffer_shape
from accc.dialects.nn.scalar import to_body
from accc.runtime.errors import Error
from accc.runtime.formats import Array, width
from accc.runtime.npu.model import VECTOR_PORTS
from accc.targets.npu.bands import band, band_bytes, band_loops, lockstep_depth, tile_steps
from accc.targets.npu.layouts import Packing, byte_strides
from accc.targets.npu.tiles import core_loop, own_cores

_MAX_VISITS = 10_000_000


@dataclass(frozen=True)
class _Placement:
    """The element at a position of each axis lies at `base + sum(position * stride)`."""

    axes: Sequence[Axis]
    base: Array
    strides: Sequence[int]

    def address(self, positions: Sequence[Array], counts: Sequence[Array]) -> Array:
        address, empty = self.base, np.zeros(len(self.base), bool)
        for position, count, stride in zip(positions, counts, self.strides, strict=True):
            address, empty = address + position * stride, empty | (count == 0)
        return np.where(empty, 0, address)


@dataclass(frozen=True)
class _Visits:
    """All the times that control reaches a block. `repeated`: not first in the innermost loop."""

    ranges: Ranges
    repeated: Array
    cores: Array
    tiles: dict[SSAValue, _Placement] = field(default_factory=dict)

    def take(self, which: Array) -> "_Visits":
        tiles = {tile: replace(p, base=p.base[which]) for tile, p in self.tiles.items()}
        return _Visits(self.ranges.take(which), self.repeated[which], self.cores[which], tiles)

    def box(self, tile: SSAValue) -> tuple[list[Array], list[Array]]:
        """The first stored position and the number of them, on each axis."""
        boxes = [axis.stored(self.ranges) for axis in self.tiles[tile].axes]
        return [first for first, _ in boxes], [count for _, count in boxes]


def nest_commands(nest: lt.NestOp, machine: Machine) -> Commands:
    """The commands of a nest and of those that are fused into it."""
    members = accel.chain_of(nest)
    if len(members) == 1:
        return _NestEmitter(nest, machine).whole()
    inner = {use.operation.parent_op() for x in members[:-1] for use in x.outputs[0].uses}
    forks = any(sum(map(accel.is_band, member.sources)) > 1 for member in members)
    if not inner <= {*members} or (forks and not lockstep_depth(nest)):
        raise Error(
            f"in {program.describe(nest)}: fused nests end in one, and each can read one band only "
            "unless they are in lockstep"
        )
    turns = turns_of(members)
    starts, loops = zip(*(_NestEmitter(x, machine).by_band() for x in members), strict=True)
    firsts = turns[0] if lockstep_depth(nest) else np.zeros(1, np.int64)
    heads = (own.regrouped(firsts) for own in starts)
    return interleave([*heads, *map(Commands.regrouped, loops, turns)])


class _NestEmitter:
    def __init__(self, nest: lt.NestOp, machine: Machine) -> None:
        self._nest, self._machine = nest, machine
        self._stream, self._partials = machine.stream, 0
        count = machine.hardware.cores
        self._cores = np.array(own_cores(nest) or range(count))
        if self._cores.max() >= count:
            raise self._refuse(f"the machine has no core {self._cores.max()}, but only {count}")
        self._start = _Visits(Ranges.whole(nest.extents), np.zeros(1, bool), self._cores[:1])

    def whole(self) -> Commands:
        return self._block(self._nest.body.ops, self._start)

    def by_band(self) -> tuple[Commands, Commands]:
        """The commands outside the loop over the bands, by the iteration that they come before; and
        those within it."""
        loops, visits, starts = band_loops(self._nest), self._start, []
        for depth, loop in enumerate(loops):
            assert loop.parent is not None
            outside = self._block([op for op in loop.parent.ops if op is not loop], visits)
            each = prod(inner.trips for inner in loops[depth:])
            starts.append(outside.regrouped(np.arange(visits.ranges.count) * each))
            visits, _ = self._iterations(loop, visits)
        for op in self._nest.body.ops:
            if isinstance(op, lt.WindowOp) and accel.is_band(op.tensor):
                strides = byte_strides(op.tensor.type, self._band_shape(op))
                skipped = sum(x * strides[axis] for axis, x in self._first_rows(op, visits).items())
                place = visits.tiles[op.result]
                visits.tiles[op.result] = replace(place, base=place.base - skipped)
        return interleave(starts), self._block(loops[-1].body.ops, visits)

    def _first_rows(self, op: lt.WindowOp, visits: _Visits) -> dict[int, Array]:
        """The axes along which a band is cut, and where it starts on them in each iteration."""
        if lockstep_depth(self._nest):
            return {axis: visits.box(op.result)[0][axis] for axis in tile_steps(op)}
        own = band(op.tensor)
        if not isinstance(op, lt.ViewOp):
            return {own.made_axis: own.turns.lowest[own.turns.owners]}
        if not isinstance(band_loops(self._nest)[0].body.block.last_op, accel.ShiftOp):
            raise self._refuse("its loop over a band must end in an accel.shift")
        return {own.read_axis: own.turns.lowest}

    def _band_shape(self, op: lt.WindowOp) -> list[int]:
        if lockstep_depth(self._nest):
            heights = tile_steps(op)
        else:
            own = band(op.tensor)
            heights = {
                own.read_axis if isinstance(op, lt.ViewOp) else own.made_axis: own.turns.height
            }
        return [heights.get(axis, size) for axis, size in enumerate(op.shape.data)]

    def _shift(self, op: accel.ShiftOp) -> list[Commands]:
        view = op.rows.owner
        assert isinstance(view, lt.ViewOp)
        own, address = band(view.tensor), self._band_address(view.tensor)
        turns = own.turns
        row = prod(view.shape.data[own.read_axis + 1 :]) * width(format_of(op.rows))
        dropped, kept = np.diff(turns.lowest), turns.made[:-1] - turns.lowest[1:]
        busy, pitch = np.flatnonzero((dropped > 0) & (kept > 0)), turns.height * row
        fields: dict[str, Any] = {"op": "shift"}
        core = (own_cores(op) or (0,))[0]
        fields |= self._core(np.full(len(busy), core))
        for port, offsets in (("out", 0 * busy), ("in0", dropped[busy] * row)):
            shape = [own.size // pitch, kept[busy] * row]
            fields |= _port(
                port, format="uint8", address=address + offsets, shape=shape, strides=[pitch, 1]
            )
        idle = np.setdiff1d(np.arange(len(turns.lowest)), busy)
        return [self._stream.commands(op, busy, fields), self._stream.marks(op, idle, core)]

    def _band_address(self, tensor: SSAValue) -> int:
        if (encoding := accel.band_of(tensor)) is None or encoding.address is None:
            raise self._refuse("a band has no address; run accel-place-buffers")
        return int(self._address(accel.SCRATCHPAD, encoding.address, band_bytes(tensor)))

    def _address(self, level: str, offset: int, size: int, cores: Any = 0) -> Any:
        if not (copies := self._machine.hardware.addresses.get(level)):
            known = self._machine.hardware.addresses
            raise self._refuse(f"a memory is {', '.join(known)}; not {level}")
        memory = copies[0]
        if not 0 <= offset <= len(memory) - size:
            raise self._refuse(
                f"{size} bytes at {offset} are out of range: {level} has {len(memory)} bytes"
            )
        return memory.start + offset + cores % len(copies) * len(memory)

    def _refuse(self, problem: str) -> Error:
        return Error(f"in {program.describe(self._nest)}: {problem}")

    def _iterations(self, loop: lt.ForOp, visits: _Visits) -> tuple[_Visits, Array]:
        if visits.ranges.count * loop.trips > _MAX_VISITS:
            raise self._refuse(f"it has over {_MAX_VISITS:,} tiles; use a larger buffer")
        ranges, parents = visits.ranges.split(loop.dim.data, loop.step.data)
        for index in loop.conditions.data if loop.conditions else ():
            kept = np.flatnonzero(_bounds(index, ranges)[1] >= 0)
            ranges, parents = ranges.take(kept), parents[kept]
        follows = np.diff(ranges.starts[loop.dim.data], prepend=0) == loop.step.data
        repeated = follows & (np.diff(parents, prepend=-1) == 0)
        inner = replace(visits.take(parents), ranges=ranges, repeated=repeated)
        if loop.kind_name == "unit":
            if loop.trips > (most := len(self._cores)) or core_loop(loop):
                raise self._refuse(
                    f"one loop `as unit` gives a tile to each of up to {most} cores, so the one "
                    f"over {loop.dim.data} cannot run; raise its step, or remove `as unit`"
                )
            turns = np.arange(len(parents)) - np.searchsorted(parents, parents)
            inner = replace(inner, cores=self._cores[turns])
        return inner, parents

    def _block(self, ops: Iterable[Operation], visits: _Visits) -> Commands:
        parts: list[Commands] = []
        for op in ops:
            match op:
                case lt.WindowOp() | accel.BufferOp() | accel.PartialsOp():
                    visits.tiles[op.result] = self._place(op, visits)
                    if isinstance(op, accel.BufferOp) and op.twin is not None:
                        parts.append(self._marks(op, visits, np.arange(visits.ranges.count)))
                case accel.ShiftOp():
                    parts += self._shift(op)
                case lt.ForOp() if not op.operands:
                    inner, parents = self._iterations(op, visits)
                    parts.append(self._block(op.body.ops, inner).regrouped(parents))
                case accel.WhenOp():
                    chosen = np.flatnonzero(op.holds(*self._first_and_last(visits.ranges)))
                    parts.append(self._block(op.body.ops, visits.take(chosen)).regrouped(chosen))
                case accel.DmaOp():
                    parts += self._dma(op, visits)
                case accel.InvokeOp():
                    parts += self._invokes(op, visits)
                case _:
                    raise self._refuse(f"this {op.name} has no instruction")
        return interleave(parts)

    def _marks(self, op: Operation, visits: _Visits, which: Array) -> Commands:
        return self._stream.marks(op, which, visits.cores[which])

    def _first_and_last(self, ranges: Ranges) -> tuple[Array, Array]:
        first = last = np.ones(ranges.count, bool)
        for dim, extent in self._nest.reduced.items():
            first = first & (ranges.starts[dim] == 0)
            last = last & (ranges.starts[dim] + ranges.sizes[dim] == extent)
        return first, last

    def _place(self, op: lt.TileOp, visits: _Visits) -> _Placement:
        axes, size, ranges = axes_of(op.result), width(format_of(op.result)), visits.ranges
        if isinstance(op, lt.WindowOp):
            shape, address = list(op.shape.data), accel.resident_address(op.tensor)
            if accel.is_band(op.tensor):
                shape, address = self._band_shape(op), self._band_address(op.tensor)
            base = self._machine.dram.address(op.tensor) if address is None else address
            strides = byte_strides(op.tensor.type, shape)
            base += sum(axis.offset * stride for axis, stride in zip(axes, strides, strict=True))
            strides = [axis.scale * stride for axis, stride in zip(axes, strides, strict=True)]
            return _Placement(axes, np.full(ranges.count, base), strides)
        assert isinstance(op, lt.StorageOp)
        if isinstance(op, accel.PartialsOp):
            places: list[Any] = [self._machine.dram.scratch_address(self._nest) + self._partials]
            self._partials += buffer_bytes(op)
        elif isinstance(op, accel.BufferOp) and op.offset is not None:
            offsets = (x.data for x in (op.offset, op.twin) if x is not None)
            places = [self._address(op.level, x, buffer_bytes(op), visits.cores) for x in offsets]
        else:
            raise self._refuse("a buffer has no address; run accel-place-buffers")
        strides = [stride * size for stride in row_major_strides(buffer_shape(op))]
        origin = sum(axis.stored(ranges)[0] * n for axis, n in zip(axes, strides, strict=True))
        turns = np.zeros(ranges.count, np.int64)  # each core alternates between the copies
        for core in range(self._machine.hardware.cores):
            turns[visits.cores == core] = np.arange(np.count_nonzero(visits.cores == core))
        return _Placement(axes, np.where(turns % 2, places[-1], places[0]) - origin, strides)

    def _dma(self, op: accel.DmaOp, visits: _Visits) -> list[Commands]:
        source, target = visits.tiles[op.source], visits.tiles[op.target]
        if source.axes != target.axes:
            raise self._refuse("DMA needs a buffer that is `like` the other tile")
        firsts, counts = visits.box(op.source)
        if op.packed:
            source = _packed(source, Packing.of(op, self._machine.dram.burst), firsts)
        parts, whole = [], self._machine.transfer(op, op.source, op.target)
        whole |= self._machine.notes({"out": op.target, "in0": op.source})
        if (axis := _sliding_axis(op, target.axes)) is not None:
            # What the last iteration brought and this one needs moves to the buffer's start.
            end_before = np.roll(firsts[axis] + counts[axis], 1)
            kept = np.where(visits.repeated, np.clip(end_before - firsts[axis], 0, counts[axis]), 0)
            halo = [kept if i == axis else count for i, count in enumerate(counts)]
            before = replace(target, base=np.roll(target.base, 1))
            moved = whole | {"op": "move"} | self._machine.notes({"in0": op.target})
            parts.append(self._transfer(op, moved, visits, before, target, firsts, halo))
            firsts[axis], counts[axis] = firsts[axis] + kept, counts[axis] - kept
        parts.append(self._transfer(op, whole, visits, source, target, firsts, counts))
        idle = np.setdiff1d(np.arange(visits.ranges.count), parts[-1].visits, True)
        return [*parts, self._marks(op, visits, idle)]

    def _transfer(
        self,
        op: accel.DmaOp,
        common: Mapping[str, Any],
        visits: _Visits,
        source: _Placement,
        target: _Placement,
        firsts: Sequence[Array],
        counts: Sequence[Array],
    ) -> Commands:
        elements = prod(counts, start=np.ones(len(source.base), np.int64))
        busy = np.flatnonzero(elements)
        moving = [i for i, axis in enumerate(source.axes) if axis.terms]
        fields, format = {**common, **self._core(visits.cores[busy])}, format_of(op.source)
        for port, placement in (("out", target), ("in0", source)):
            fields |= _port(
                port,
                format=format,
                address=placement.address(firsts, counts)[busy],
                shape=[counts[i][busy] for i in moving],
                strides=[placement.strides[i] for i in moving],
            )
        return self._stream.commands(op, busy, fields)

    def _core(self, cores: Array) -> dict[str, Array]:
        return {"core": cores} if self._machine.hardware.cores > 1 else {}

    def _invokes(self, op: accel.InvokeOp, visits: _Visits) -> list[Commands]:
        name = op.instruction.data
        if op.conditions:
            masks = [self._marks(op, visits, np.arange(visits.ranges.count))]
            for index in op.conditions.data:
                at = np.flatnonzero(_bounds(index, visits.ranges)[0] < 0)
                masks.insert(0, self._invoke(op, name, visits.take(at), index).regrouped(at))
            return masks
        if op.value is None or not op.inputs:
            return [self._invoke(op, name, visits)]
        later = np.zeros(visits.ranges.count, bool)
        for dim in op.folded:
            later |= visits.ranges.starts[dim] > 0
        kinds = (f"first_{name}", np.flatnonzero(~later)), (name, np.flatnonzero(later))
        return [self._invoke(op, x, visits.take(at)).regrouped(at) for x, at in kinds if len(at)]

    def _invoke(
        self, op: accel.InvokeOp, name: str, visits: _Visits, condition: Index | None = None
    ) -> Commands:
        if len(op.inputs) > VECTOR_PORTS:
            raise self._refuse(f"the vector unit has {VECTOR_PORTS} ports, not {len(op.inputs)}")
        used = lt.dims_used_by(op.operands)
        dims = [dim for dim in self._nest.extents if dim in used]
        written, target = lt.tile_op(op.target).used_dims, visits.tiles[op.target]
        terms = [dict(axis.terms) for axis in target.axes]
        corner = [sum(visits.ranges.starts[d] * c for d, c in axis.items()) for axis in terms]
        fields: dict[str, Any] = {"op": name}
        if op.widens is not None:
            axes = [
                dims.index(lt.BYTE),
                [(dims.index(x), n) for x, n in lt.record_dims(op).items()],
            ]
            fields = {
                "op": f"narrow_{name}",
                "records": asdict(op.widens.data),
                "record_axes": axes,
            }
        fields |= self._machine.instruction(op, dims) | self._core(visits.cores)
        fields |= _port(
            "out",
            format=format_of(op.target),
            address=target.base + sum(x * n for x, n in zip(corner, target.strides, strict=True)),
            shape=[visits.ranges.sizes[dim] if dim in written else 1 for dim in dims],
            strides=[
                sum(axis.get(dim, 0) * n for axis, n in zip(terms, target.strides, strict=True))
                for dim in dims
            ],
        )
        for i, tile in enumerate(op.inputs):
            fields |= _port(f"in{i}", **_window(tile, dims, visits))
        if op.value is not None:
            fields["value"] = op.value.data
        if condition is not None:
            low, high = _bounds(condition, visits.ranges)
            fields["masked"], fields["kept"] = (
                [np.minimum(high + 1, 0) - low],
                [np.maximum(high + 1, 0)],
            )
            fields["origin"] = [condition.evaluate(visits.ranges.starts) - low]
            fields["steps"] = [[condition.coefficient(dim)] for dim in dims]
        if op.program is not None:
            fields["program"] = to_body(op.program).to_json()
        elif op.inputs:
            fields["axes"] = [i for i, dim in enumerate(dims) if dim not in written]
        if op.function is not None:
            fields["function"] = op.function.data
        return self._stream.commands(op, np.arange(visits.ranges.count), fields)


def _bounds(index: Index, ranges: Ranges) -> tuple[Array, Array]:
    """The least and the greatest value of a linear index, on each visit."""
    terms = tuple((str(dim), coefficient) for dim, coefficient in index.terms)
    low, high = Axis(terms, 1, 0, 0, 0).span(ranges)
    return low + index.constant, high + index.constant


def _packed(whole: _Placement, packing: Packing, firsts: Sequence[Array]) -> _Placement:
    """The tiles that start at these positions, in a weight that lies tile by tile."""
    base, strides = whole.base, packing.element_strides
    for first, tile, far, near in zip(
        firsts, packing.tiles, packing.tile_strides, strides, strict=True
    ):
        base = base + first // tile * far - first * near
    return _Placement(whole.axes, base, strides)


def _port(port: str, **fields: Any) -> Mapping[str, Any]:
    return {f"{port}.{name}": value for name, value in fields.items()}


def _sliding_axis(op: accel.DmaOp, axes: Sequence[Axis]) -> int | None:
    """The axis along which the DMA's target keeps its halo, if it is circular and can."""
    buffer, loop = op.target.owner, op.parent_op()
    if not (isinstance(buffer, accel.BufferOp) and buffer.circular and isinstance(loop, lt.ForOp)):
        return None
    moves = [(i, c) for i, axis in enumerate(axes) for d, c in axis.terms if d == loop.dim.data]
    return (
        moves[0][0] if buffer.parent_op() is loop and len(moves) == 1 and moves[0][1] > 0 else None
    )


def _window(tile: SSAValue, dims: Sequence[str], visits: _Visits) -> dict[str, Any]:
    """The address generator's fields: a stored box, its padding, and the walk over both."""
    placement, ranges, op = visits.tiles[tile], visits.ranges, lt.tile_op(tile)
    view = op.like.owner if isinstance(op, lt.StorageOp) and op.like is not None else op
    firsts, counts = visits.box(tile)
    kept = [i for i, a in enumerate(placement.axes) if a.terms or not a.low <= 0 <= a.high]
    before, after, origin = [], [], []
    for i in kept:
        axis = placement.axes[i]
        first, last = axis.span(ranges)
        before.append(np.minimum(firsts[i], last + 1) - first)
        after.append(last + 1 - first - before[-1] - counts[i])
        origin.append(sum(ranges.starts[dim] * c for dim, c in axis.terms) - first)
    return {
        "format": format_of(tile),
        "address": placement.address(firsts, counts),
        "shape": [counts[i] for i in kept],
        "strides": [placement.strides[i] for i in kept],
        "before": before,
        "after": after,
        "fill": view.fill.data if isinstance(view, lt.ViewOp) and view.fill else "0",
        "extents": [ranges.sizes[dim] if dim in op.used_dims else 1 for dim in dims],
        "origin": origin,
        "steps": [[dict(placement.axes[i].terms).get(dim, 0) for i in kept] for dim in dims],
    }
