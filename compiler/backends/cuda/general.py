"""Prints any nest op by op: with buffers in shared memory, carried tiles, and mma.sync."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import prod

from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import Element, Point, unproven
from accc.backends.cfamily.kernel import Array
from accc.backends.cuda import races
from accc.backends.cuda.kernel import CudaKernel
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.weights import Weights
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.shared import shape_of_buffer
from accc.targets.cuda.units import UNITS

# One mma.sync: its rows, its columns, and the bytes of its reduction.
_ROWS, _COLUMNS, _DEPTH_BYTES = 16, 8, 32


class GeneralKernel(CudaKernel):
    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self._taken: list[range] = []

    def print(self) -> list[str]:
        if any(isinstance(x, cuda.SharedOp) for x in self.nest.walk()):
            self.out.line("extern __shared__ __align__(16) uint8 shared[];")
        return super().print()

    def op(self, op: Operation) -> None:
        match op:
            case cuda.SharedOp():
                self._declare_shared(op)
            case lt.ForOp() if op.carried and len(op.carried) == len(op.operands):
                self._carry(op)
            case lt.ForOp() if op.kind_name == "grid" and races.conflicts(op):
                raise self.refuse(f"the blocks over {op.dim.data} would write the same element")
            case lt.YieldOp():
                self._pass_on(op)
            case lt.ContractOp() if op.unit and not self.in_thread:
                self._mma(op, op.unit.data)
            case _:
                super().op(op)

    def may_distribute(self, loop: lt.ForOp) -> bool:
        return True  # unless its threads conflict, which is checked for every loop

    def _declare_shared(self, op: cuda.SharedOp) -> None:
        if any(x.kind_name == "thread" and x.trips > 1 for x in op.loops):
            raise self.refuse("a buffer in shared memory is the block's, not one thread's")
        shape, format = shape_of_buffer(op), format_of(op.result)
        pitch = op.pitch.data if op.pitch else None
        if op.layout.data != "row_major" or op.stride or (pitch and pitch < (shape or [1])[-1]):
            raise self.refuse("this buffer is row_major in one stage, and its pitch holds a row")
        shape = [*shape[:-1], pitch] if pitch and shape else shape
        room = range(op.at.data, op.at.data + prod(shape) * width(format))
        if any(x.start < room.stop and room.start < x.stop for x in self._taken):
            raise self.refuse(f"the buffer at byte {room.start} of shared memory overlaps another")
        self._taken.append(room)
        self.needs_shared(room.stop)
        self.arrays[op.result] = array = replace(self.declare(op), shape=shape)
        if op.like:
            origin = [index.substitute(self.corner(), self.extents) for index in op.indices]
            self.windows[op.result] = array.name, origin, shape
        type = scalars.type_name(format)
        self.out.line(
            f"auto* const {array.name} = reinterpret_cast<{type}*>(shared + {room.start});"
        )

    # Carried tiles are pointers to buffers.

    def _carry(self, loop: lt.ForOp) -> None:
        if loop.kind_name not in ("sequential", "unrolled"):
            raise self.refuse(f"a {loop.kind_name} loop cannot carry here")
        for first, argument, final in zip(
            loop.carried, loop.body.block.args, loop.finals, strict=True
        ):
            array = self.arrays.get(first)
            if array is None or first in self.windows:
                raise self.refuse("a carried tile is a buffer `over` dimensions")
            name = self.out.name(argument.name_hint or "carried")
            self.out.line(f"auto* {name} = {array.name};")
            self.arrays[argument] = self.arrays[final] = replace(array, name=name)
        self.loop(loop)

    def _pass_on(self, end: lt.YieldOp) -> None:
        assert end.parent is not None
        pairs = zip(end.parent.args, end.tiles, strict=True)
        moves = [(self.arrays[old], self.arrays.get(new)) for old, new in pairs if old is not new]
        names = [self.out.name("next") for _ in moves]
        for name, (old, new) in zip(names, moves, strict=True):
            if new is None or _geometry(old) != _geometry(new):
                raise self.refuse("a loop passes on buffers of the ranges that it carries")
            self.out.line(f"auto* const {name} = {new.name};")
        for name, (old, _) in zip(names, moves, strict=True):
            self.out.line(f"{old.name} = {name};")

    # mma.sync, on operands of any layout

    def _mma(self, op: lt.ContractOp, name: str) -> None:
        """Each warp takes 16 by 8 sums at a time. Fragments are gathered element by element."""
        unit, (a, b), format = UNITS[name], op.inputs, format_of(op.inputs[0])
        if width(format) == 1:
            raise self.refuse(f"{name} needs a pipeline of `async` copies")
        if not unit.takes(*map(format_of, op.operands)):
            raise self.refuse(f"{name} adds products of {' or '.join(unit.formats)} to float32")
        left, right, own = (set(self._varying([x])) for x in (a, b, op.target))
        roles = left & own - right, right & own - left, left & right - own
        if any(len(x) > 1 for x in roles) or left | right != set.union(*roles, left & right & own):
            raise self.refuse(f"{name} takes one dimension each of rows, columns and depth")
        if self.threads % WARP:
            raise self.refuse(f"{name} needs whole warps")
        self.header = "tensor_cores.cuh"
        rows, columns, depth = (next(iter(x), None) for x in roles)
        m, n, k = (self.spans[dim].size if dim else 1 for dim in (rows, columns, depth))
        batch = [dim for dim in self._varying([op.target]) if dim not in (rows, columns)]
        across, packed = ceil_div(n, _COLUMNS), 4 // width(format)
        warp, lane = Index.of("thread").divmod(WARP, self.extents)
        group, member = lane.divmod(4, self.extents)
        with ExitStack() as scope:
            corner = scope.enter_context(self.points(batch))
            count = ceil_div(m, _ROWS) * across
            item = scope.enter_context(self.distribute(count, warp, self.threads // WARP))
            scope.enter_context(self.out.block(""))
            down, along = item.divmod(across, self.extents)

            def at(tile: SSAValue, *offsets: tuple[str | None, Index]) -> Element:
                return self._masked(tile, corner, offsets)

            row = [(rows, down * _ROWS + group + half) for half in (0, 8)]
            first = along * _COLUMNS
            sums = [
                at(op.target, x, (columns, first + member * 2 + i)) for x in row for i in (0, 1)
            ]
            self.out.line(f"float sums[4] = {{{', '.join(map(self.load, sums))}}};")
            with self.repeat("step", ceil_div(k * width(format), _DEPTH_BYTES)) as step:

                def word(tile: SSAValue, line: tuple[str | None, Index], half: int) -> str:
                    start = (step * 8 + half * 4 + member) * packed
                    parts = (self.load(at(tile, line, (depth, start + i))) for i in range(packed))
                    return f"fragment_word({', '.join(parts)})"

                words = ",\n    ".join(word(a, x, half) for half in (0, 1) for x in row)
                weights = ",\n    ".join(word(b, (columns, first + group), half) for half in (0, 1))
                self.out.line(
                    f"{unit.formats[format]}::step(sums, {{\n    {words}}},\n    {weights});"
                )
            for i, element in enumerate(sums):
                with self.guard(element.bounds):
                    self.out.line(f"{self.place(element)} = sums[{i}];")

    def _varying(self, tiles: Sequence[SSAValue]) -> list[str]:
        return [dim for dim in self.used(tiles) if self.spans[dim].size > 1]

    def _masked(
        self, tile: SSAValue, corner: Point, offsets: Sequence[tuple[str | None, Index]]
    ) -> Element:
        """An element that reads as 0 beyond the current ranges. A missing dimension has size 1."""
        point, bounds = dict(corner), []
        for dim, offset in offsets:
            bounds.append(offset - (self.spans[dim].size if dim else 1))
            if dim:
                point[dim] += offset
                bounds += self.within(point, [dim])
        element = self.element(tile, point)
        if element.bounds and float(element.fill):
            raise self.refuse("tensor cores need zero-filled views")
        return replace(element, bounds=(*element.bounds, *unproven(bounds, self.extents)), fill="0")


def _geometry(array: Array) -> object:
    return list(array.dims), list(array.shape), [array.origin[dim] for dim in array.dims]
