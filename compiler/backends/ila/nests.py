"""Unrolls an `accel` nest into `npu` commands. Each op is visited once, for all its iterations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from accc.backends.ila.stream import Commands, StreamBuilder, interleave
from accc.backends.storage import Arena
from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import row_major_strides
from accc.dialects.looptree.geometry import Axis, Ranges, axes_of, buffer_bytes, buffer_shape
from accc.dialects.nn.scalar import to_body
from accc.runtime.errors import Error
from accc.runtime.formats import Array, width
from accc.runtime.ila.npu import VECTOR_PORTS

_MAX_VISITS = 10_000_000


def partials_bytes(nest: lt.NestOp) -> int:
    return sum(buffer_bytes(op) for op in nest.body.ops if isinstance(op, accel.PartialsOp))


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
    tiles: dict[SSAValue, _Placement] = field(default_factory=dict)

    def take(self, which: Array) -> "_Visits":
        tiles = {tile: replace(p, base=p.base[which]) for tile, p in self.tiles.items()}
        return _Visits(self.ranges.take(which), self.repeated[which], tiles)

    def box(self, tile: SSAValue) -> tuple[list[Array], list[Array]]:
        """The first stored position and the number of them, on each axis."""
        boxes = [axis.stored(self.ranges) for axis in self.tiles[tile].axes]
        return [first for first, _ in boxes], [count for _, count in boxes]


class NestEmitter:
    """`dram_bytes` counts what the DMA of the nest moves across the chip's boundary."""

    def __init__(self, nest: lt.NestOp, arena: Arena, stream: StreamBuilder) -> None:
        self._nest, self._arena, self._stream = nest, arena, stream
        self._partials = 0
        self.dram_bytes = 0
        whole = _Visits(Ranges.whole(nest.extents), np.zeros(1, bool))
        self.commands = self._block(nest.body.block, whole)

    def _refuse(self, problem: str) -> Error:
        return Error(f"in {program.describe(self._nest)}: {problem}")

    def _block(self, block: Block, visits: _Visits) -> Commands:
        parts: list[Commands] = []
        for op in block.ops:
            match op:
                case lt.WindowOp() | accel.BufferOp() | accel.PartialsOp():
                    visits.tiles[op.result] = self._place(op, visits.ranges)
                case lt.ForOp() if not op.operands:
                    if visits.ranges.count * op.trips > _MAX_VISITS:
                        raise self._refuse(
                            f"it has over {_MAX_VISITS:,} tiles; use a larger buffer"
                        )
                    ranges, parents = visits.ranges.split(op.dim.data, op.step.data)
                    repeated = np.diff(parents, prepend=-1) == 0
                    inner = replace(visits.take(parents), ranges=ranges, repeated=repeated)
                    parts.append(self._block(op.body.block, inner).regrouped(parents))
                case accel.WhenOp():
                    chosen = np.flatnonzero(op.holds(*self._first_and_last(visits.ranges)))
                    parts.append(self._block(op.body.block, visits.take(chosen)).regrouped(chosen))
                case accel.DmaOp():
                    parts += self._dma(op, visits)
                case accel.InvokeOp():
                    parts.append(self._invoke(op, visits))
                case _:
                    raise self._refuse(f"this {op.name} has no instruction")
        return interleave(parts)

    def _first_and_last(self, ranges: Ranges) -> tuple[Array, Array]:
        first = last = np.ones(ranges.count, bool)
        for dim, extent in self._nest.reduced.items():
            first = first & (ranges.starts[dim] == 0)
            last = last & (ranges.starts[dim] + ranges.sizes[dim] == extent)
        return first, last

    def _place(self, op: lt.TileOp, ranges: Ranges) -> _Placement:
        axes, size = axes_of(op.result), width(format_of(op.result))
        if isinstance(op, lt.WindowOp):
            address = accel.resident_address(op.tensor)
            base = self._arena.address(op.tensor) if address is None else address
            strides = [stride * size for stride in row_major_strides(op.shape.data)]
            base += sum(axis.offset * stride for axis, stride in zip(axes, strides, strict=True))
            strides = [axis.scale * stride for axis, stride in zip(axes, strides, strict=True)]
            return _Placement(axes, np.full(ranges.count, base), strides)
        assert isinstance(op, lt.StorageOp)
        if isinstance(op, accel.PartialsOp):
            base = self._arena.scratch_address(self._nest) + self._partials
            self._partials += buffer_bytes(op)
        elif isinstance(op, accel.BufferOp) and op.offset is not None:
            base = op.offset.data
        else:
            raise self._refuse("a buffer has no address; run accel-place-buffers")
        strides = [stride * size for stride in row_major_strides(buffer_shape(op))]
        origin = sum(axis.stored(ranges)[0] * n for axis, n in zip(axes, strides, strict=True))
        return _Placement(axes, np.full(ranges.count, base) - origin, strides)

    def _dma(self, op: accel.DmaOp, visits: _Visits) -> list[Commands]:
        source, target = visits.tiles[op.source], visits.tiles[op.target]
        if source.axes != target.axes:
            raise self._refuse("DMA needs a buffer that is `like` the other tile")
        format = format_of(op.source)
        firsts, counts = visits.box(op.source)
        parts = []
        if (axis := _sliding_axis(op, target.axes)) is not None:
            # What the last iteration brought and this one needs moves to the buffer's start.
            end_before = np.roll(firsts[axis] + counts[axis], 1)
            kept = np.where(visits.repeated, np.clip(end_before - firsts[axis], 0, counts[axis]), 0)
            halo = [kept if i == axis else count for i, count in enumerate(counts)]
            before = replace(target, base=np.roll(target.base, 1))
            parts.append(self._transfer("move", format, before, target, firsts, halo))
            firsts[axis], counts[axis] = firsts[axis] + kept, counts[axis] - kept
        on_chip = accel.is_on_chip(op.source), accel.is_on_chip(op.target)
        name = "move" if all(on_chip) else "store" if on_chip[0] else "load"
        if name != "move":
            elements = prod(counts, start=np.ones(visits.ranges.count, np.int64))
            self.dram_bytes += int(elements.sum()) * width(format)
        return [*parts, self._transfer(name, format, source, target, firsts, counts)]

    def _transfer(
        self,
        name: str,
        format: str,
        source: _Placement,
        target: _Placement,
        firsts: Sequence[Array],
        counts: Sequence[Array],
    ) -> Commands:
        busy = np.flatnonzero(prod(counts, start=np.ones(len(source.base), np.int64)))
        moving = [i for i, axis in enumerate(source.axes) if axis.terms]
        fields: dict[str, Any] = {"op": name}
        for port, placement in (("out", target), ("in0", source)):
            fields |= _port(
                port,
                format=format,
                address=placement.address(firsts, counts)[busy],
                shape=[counts[i][busy] for i in moving],
                strides=[placement.strides[i] for i in moving],
            )
        return self._stream.commands(busy, fields)

    def _invoke(self, op: accel.InvokeOp, visits: _Visits) -> Commands:
        if len(op.inputs) > VECTOR_PORTS:
            raise self._refuse(f"the vector unit has {VECTOR_PORTS} ports, not {len(op.inputs)}")
        used = frozenset().union(*(lt.tile_op(tile).used_dims for tile in op.operands))
        dims = [dim for dim in self._nest.extents if dim in used]
        written, target = lt.tile_op(op.target).used_dims, visits.tiles[op.target]
        terms = [dict(axis.terms) for axis in target.axes]
        corner = [sum(visits.ranges.starts[d] * c for d, c in axis.items()) for axis in terms]
        fields: dict[str, Any] = {"op": op.instruction.data}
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
        elif op.program is not None:
            fields["program"] = to_body(op.program).to_json()
        else:
            fields["axes"] = [i for i, dim in enumerate(dims) if dim not in written]
        if op.function is not None:
            fields["function"] = op.function.data
        return self._stream.commands(np.arange(visits.ranges.count), fields)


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
