"""Prints any nest op by op: with buffers in shared memory, carried tiles, and mma.sync."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import prod

from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import LANE, Element, Point, condition, unproven
from accc.backends.cfamily.kernel import Array
from accc.backends.cuda import races
from accc.backends.cuda.kernel import CudaKernel
from accc.dialects import cuda
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, unflatten
from accc.dialects.weights import Weights
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.shared import shape_of_buffer
from accc.targets.cuda.units import UNITS

# One mma.sync: its rows, its columns, and the bytes of its reduction.
_ROWS, _COLUMNS, _DEPTH_BYTES = 16, 8, 32
# A position along some dimensions, which are taken as one.
_Place = tuple[Sequence[str], Index]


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
        """Each warp takes 16 rows of a few times 8 columns at a time."""
        unit, (a, b), formats = UNITS[name], op.inputs, [format_of(x) for x in op.inputs]
        if not unit.takes(*map(format_of, op.operands)):
            raise self.refuse(f"{name} adds products of {' or '.join(unit.formats)} to {unit.sums}")
        left, right, own = (self._varying([x]) for x in (a, b, op.target))
        rows = [dim for dim in left if dim in own and dim not in right]
        columns = [dim for dim in right if dim in own and dim not in left]
        depth = [dim for dim in left if dim in right and dim not in own]
        batch = [dim for dim in own if dim not in (*rows, *columns)]
        if {*left, *right} - {*own, *depth}:
            raise self.refuse(f"{name} reduces only dimensions that both of its operands have")
        if self.threads % WARP:
            raise self.refuse(f"{name} needs whole warps")
        self.header = "tensor_cores.cuh"
        m, n, k = (prod(self.spans[dim].size for dim in x) for x in (rows, columns, depth))
        bands, runs, warps = ceil_div(m, _ROWS), ceil_div(n, _COLUMNS), self.threads // WARP
        widths = (x for x in (4, 3, 2) if runs % x == 0 and 2 * bands * runs > warps * x)
        wide, packed = next(widths, 1), 4 // width(formats[0])
        warp, lane = Index.of("thread").divmod(WARP, self.extents)
        group, member = lane.divmod(4, self.extents)
        with ExitStack() as scope:
            corner = scope.enter_context(self.points(batch))
            item = scope.enter_context(self.distribute(bands * runs // wide, warp, warps))
            scope.enter_context(self.out.block(""))
            band, along = item.divmod(runs // wide, self.extents)
            halves = [(rows, band * _ROWS + group + half) for half in (0, 8)]

            def sums(run: Index, stored: bool) -> None:
                for half, row in enumerate(halves):
                    pair = columns, (along * wide + run) * _COLUMNS + member * 2
                    held = f"sums[{run}] + {2 * half}"
                    self._move_run(held, op.target, corner, row, pair, 2, stored)

            self.out.line(f"alignas(16) {scalars.type_name(unit.sums)} sums[{wide}][4];")
            with self.repeat("run", wide) as run:
                sums(run, stored=False)
            with self.repeat("step", ceil_div(k * width(formats[0]), _DEPTH_BYTES)) as step:

                def word(name: str, tile: SSAValue, line: _Place, half: int) -> None:
                    terms = depth, (step * 8 + half * 4 + member) * packed
                    held = f"reinterpret_cast<{scalars.type_name(format_of(tile))}*>({name})"
                    self._move_run(held, tile, corner, line, terms, packed, stored=False)

                self.out.line("uint32 left[4], right[2];")
                for i in range(4):
                    word(f"left + {i}", a, halves[i % 2], i // 2)
                with self.repeat("run", wide) as run:
                    for i in range(2):
                        word(
                            f"right + {i}", b, (columns, (along * wide + run) * _COLUMNS + group), i
                        )
                    mma = unit.mma(*formats)
                    self.out.line(f"{mma}::step(sums[{run}], left, right[0], right[1]);")
            with self.repeat("run", wide) as run:
                sums(run, stored=True)

    def _varying(self, tiles: Sequence[SSAValue]) -> list[str]:
        return [dim for dim in self.used(tiles) if self.spans[dim].size > 1]

    def _move_run(
        self,
        held: str,
        tile: SSAValue,
        corner: Point,
        line: _Place,
        start: _Place,
        count: int,
        stored: bool,
    ) -> None:
        """Load or store neighbouring elements of a matrix's line, as one where they lie so."""
        self.extents[LANE] = count
        gathers = isinstance(tile.owner, lt.ViewOp) and tile.owner.lookups

        def at(lane: Index | int | str) -> Element:
            return self._masked(tile, corner, [line, (start[0], start[1] + lane)])

        lanes = count if not gathers and at(LANE).is_vector(count) else 1
        for first in range(0, count, lanes):
            element = at(first)
            own, other = f"{held} + {first}" if first else held, f"&{self.place(element)}"
            if stored:
                with self.guard(element.bounds):
                    self.out.line(f"copy_vector<{lanes}>({other}, {own});")
            elif element.bounds:
                present = condition(element.bounds, self.extents)
                self.out.line(f"load_vector<{lanes}>({own}, {other}, {present}, {{}});")
            else:
                self.out.line(f"copy_vector<{lanes}>({own}, {other});")

    def _masked(self, tile: SSAValue, corner: Point, places: Sequence[_Place]) -> Element:
        """An element that does not exist beyond the current ranges."""
        point, bounds = dict(corner), []
        for dims, offset in places:
            sizes = [self.spans[dim].size for dim in dims]
            bounds.append(offset - prod(sizes))
            for dim, digit in zip(dims, unflatten(offset, sizes, self.extents), strict=True):
                point[dim] += digit
            bounds += self.within(point, dims)
        element = self.element(tile, point)
        if element.bounds and float(element.fill):
            raise self.refuse("tensor cores need zero-filled views")
        return replace(element, bounds=(*element.bounds, *unproven(bounds, self.extents)))


def _geometry(array: Array) -> object:
    return list(array.dims), list(array.shape), [array.origin[dim] for dim in array.dims]
