"""Prints a tiled nest as the body of a kernel. A subclass supplies its language's words."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod

from xdsl.ir import Block, Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import LANE, Element, Point, Span, condition, unproven
from accc.backends.cfamily.writer import Writer
from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.index import Index, flatten, unflatten
from accc.dialects.nn.scalar import to_body
from accc.runtime.errors import Error
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div
from accc.runtime.scalar import Body

VECTOR_BYTES = 16
# The last parameter of a kernel that checks indices: a word that it sets if one is out of range.
FAULT = "fault"
# Offsets are 32-bit, and ragged tiles reach a little past a tensor's end before they are masked.
_MAX_ELEMENTS = (1 << 31) - (1 << 24)
_MAX_UNROLLED = 256


@dataclass(frozen=True)
class Array:
    """A buffer: row-major over `dims`, from `origin` on."""

    name: str
    dims: Sequence[str]
    shape: Sequence[int]
    origin: Point


class KernelPrinter(ABC):
    """Handles grid, thread and sequential loops, and buffers in registers.

    Loop counters start at 0, so every index is an `Index` over variables of known extent. That
    is what proves guards away and vectors aligned.
    """

    BLOCK_ID: str
    THREAD_ID: str
    MAX_REGISTER_ELEMENTS = 1024

    def __init__(self, nest: lt.NestOp) -> None:
        self.nest, self.out = nest, Writer()
        if nest.threads is None or not 0 < nest.threads.data <= 1024:
            raise self.refuse("a kernel needs `threads`, from 1 to 1024")
        if max(prod(shape_of(x)) for x in nest.tensors) > _MAX_ELEMENTS:
            raise self.refuse(f"a tensor has over {_MAX_ELEMENTS:,} elements; use a smaller batch")
        self.threads = nest.threads.data
        self.parameters = {x: self.out.name("in") for x in nest.sources}
        self.parameters |= {x: self.out.name("out") for x in nest.outputs}
        self.extents = {"thread": self.threads}
        self.spans = {dim: Span(Index(), n, (Index.of(n),)) for dim, n in nest.extents.items()}
        self.arrays: dict[SSAValue, Array] = {}
        self.in_thread = False

        self.grid: dict[lt.ForOp, Index] = {}
        loops = [op for op in nest.walk() if isinstance(op, lt.ForOp) and op.kind_name == "grid"]
        # Each role of a warp-specialised kernel repeats the grid's loops.
        for task in self.tasks():
            grid = [loop for loop in loops if task.is_ancestor(loop)]
            for op in task.walk():
                if isinstance(op, lt.LeafOp | lt.CopyOp) and op.loops[: len(grid)] != grid:
                    raise self.refuse("the grid loops must be outermost, and enclose all work")
            # Blocks that share a reduction are neighbours, wherever their loop stands.
            grid.sort(key=lambda loop: loop.dim.data in nest.reduced)
            self.parts = prod(loop.trips for loop in grid if loop.dim.data in nest.reduced)
            self.blocks = self.extents["block"] = prod(loop.trips for loop in grid)
            digits = unflatten(Index.of("block"), [loop.trips for loop in grid], self.extents)
            self.grid.update(zip(grid, digits, strict=True))

    def tasks(self) -> Sequence[Operation]:
        return [self.nest]

    def print(self) -> list[str]:
        self.out.line(f"const int block = {self.BLOCK_ID}, thread = {self.THREAD_ID};")
        self.block(self.nest.body.block)
        return self.out.lines

    @abstractmethod
    def declare_registers(self, format: str, name: str, count: int) -> str: ...

    def copy_vector(self, target: str, source: str, format: str, lanes: int) -> str:
        """A statement that moves `lanes` elements between two aligned addresses."""
        return f"copy_vector<{lanes}>({target}, {source});"

    def move_vector(self, target: Element, source: Element, lanes: int) -> str:
        """`copy_vector`, for languages that need to know more than the addresses."""
        places = f"&{self.place(target)}", f"&{self.place(source)}"
        return self.copy_vector(*places, source.format, lanes)

    def fill_vector(self, target: Element, value: str, lanes: int) -> str:
        return f"fill_vector<{lanes}>(&{self.place(target)}, {value});"

    def refuse(self, problem: str) -> Error:
        return Error(f"in {program.describe(self.nest)}: {problem}")

    def spell(self, index: Index) -> str:
        return scalars.index(index, self.extents)

    def block(self, block: Block) -> None:
        for op in block.ops:
            if not isinstance(op, lt.WindowOp):
                self.op(op)

    def op(self, op: Operation) -> None:
        match op:
            case lt.ForOp() if not op.operands and op.kind_name != "unit":
                self.loop(op)
            case lt.BufferOp() if op.level.data == "registers" and op.over and self.in_thread:
                array = self.declare(op)
                if (count := prod(array.shape)) > self.MAX_REGISTER_ELEMENTS:
                    raise self.refuse(f"{count} elements do not fit a thread; use smaller steps")
                self.out.line(self.declare_registers(format_of(op.result), array.name, count))
            case lt.AccumulateOp() if self.in_thread:
                self._accumulate(op)
            case lt.CopyOp() if self.in_thread:
                self._copy(op)
            case lt.LeafOp() if self.in_thread and op.dialect_name() == "looptree":
                self._leaf(op)
            case _:
                place = "inside" if self.in_thread else "outside"
                raise self.refuse(f"this {op.name} is not supported {place} a thread loop")

    # Loops

    def counter(self, hint: str, count: int) -> Index:
        name = self.out.name(hint)
        self.extents[name] = count
        return Index.of(name)

    @contextmanager
    def repeat(self, hint: str, count: int, unrolled: bool = True) -> Iterator[Index]:
        if count == 1:
            yield Index()
            return
        counter = self.counter(hint, count)
        if unrolled and count <= _MAX_UNROLLED:
            self.out.line("#pragma unroll")
        with self.out.block(f"for (int {counter} = 0; {counter} < {count}; ++{counter})"):
            yield counter

    @contextmanager
    def guard(self, bounds: Sequence[Index]) -> Iterator[None]:
        with ExitStack() as scope:
            if needed := unproven(bounds, self.extents):
                scope.enter_context(self.out.block(f"if ({condition(needed, self.extents)})"))
            yield

    @contextmanager
    def iteration(self, loop: lt.ForOp, counter: Index, guarded: bool = True) -> Iterator[None]:
        """Inside, the loop's dimension has the range of the iteration numbered `counter`."""
        dim = loop.dim.data
        outer = self.spans[dim]
        # A block's tile keeps its size even if the range is shorter: tensor cores need that.
        step = loop.step.data if loop.kind_name == "grid" else min(loop.step.data, outer.size)
        start = outer.start + counter * step
        ends = (*outer.ends, outer.start + outer.size) if outer.size % step else outer.ends
        with self.guard([start - end for end in ends if guarded]):
            # Past its guard, a tile is whole wherever its start and the end share its alignment.
            open_ends = tuple(e for e in ends if not guarded or (start - e).divisor % step)
            self.spans[dim] = Span(start, step, tuple(dict.fromkeys(open_ends)))
            yield
        self.spans[dim] = outer

    def loop(self, loop: lt.ForOp) -> None:
        dim = loop.dim.data
        if loop.kind_name == "thread":
            return self._thread_loops(loop)
        with ExitStack() as scope:
            if loop.kind_name != "grid":
                counter = scope.enter_context(
                    self.repeat(dim, loop.trips, loop.kind_name == "unrolled")
                )
            elif loop.trips > 1:
                counter = self.counter(dim, loop.trips)
                self.out.line(f"const int {counter} = {self.spell(self.grid[loop])};")
            else:
                counter = Index()
            # Blocks that share a reduction must all reach the end of it, even with nothing to add.
            shared = loop.kind_name == "grid" and dim in self.nest.reduced
            scope.enter_context(self.iteration(loop, counter, guarded=not shared))
            conditions = loop.conditions.data if loop.conditions else ()
            scope.enter_context(self.guard([self.largest(x) * -1 - 1 for x in conditions]))
            self.block(loop.body.block)

    @contextmanager
    def distribute(self, count: int, worker: Index, workers: int) -> Iterator[Index]:
        """Each of `count` items, on one of the workers."""
        with self.repeat("round", ceil_div(count, workers)) as round:
            item = round * workers + worker
            with self.guard([item - count]):
                yield item

    def workers(self) -> tuple[Index, int]:
        """This thread's number among those that share a thread loop, and how many they are."""
        return Index.of("thread"), self.threads

    def may_distribute(self, loop: lt.ForOp) -> bool:
        """Whether these thread loops may run over a reduced dimension."""
        return False

    def _thread_loops(self, loop: lt.ForOp) -> None:
        """Directly nested thread loops share the threads, the innermost varying fastest."""
        chain = [loop]
        while isinstance(inner := chain[-1].body.block.first_op, lt.ForOp):
            if inner.next_op or inner.kind_name != "thread" or inner.operands:
                break
            chain.append(inner)
        reduces = any(each.dim.data in self.nest.reduced for each in chain)
        if self.in_thread or (reduces and not self.may_distribute(loop)):
            raise self.refuse("thread loops must be directly nested, over parallel dimensions")
        trips = [each.trips for each in chain]
        with ExitStack() as scope:
            item = scope.enter_context(self.distribute(prod(trips), *self.workers()))
            for each, digit in zip(chain, unflatten(item, trips, self.extents), strict=True):
                if each.trips > 1:
                    counter = self.counter(each.dim.data, each.trips)
                    self.out.line(f"const int {counter} = {self.spell(digit)};")
                scope.enter_context(self.iteration(each, counter if each.trips > 1 else Index()))
            self.in_thread = True
            self.block(chain[-1].body.block)
            self.in_thread = False

    # Elements

    def declare(self, op: lt.StorageOp) -> Array:
        dims = op.over.data if op.over else ()
        shape, origin = [self.spans[dim].size for dim in dims], self.corner()
        self.arrays[op.result] = Array(self.out.name(op.result.name_hint), dims, shape, origin)
        return self.arrays[op.result]

    def corner(self) -> dict[str, Index]:
        return {dim: span.start for dim, span in self.spans.items()}

    def largest(self, linear: Index) -> Index:
        """The largest value of an index over the current ranges, taken as whole tiles."""
        reach = sum(max(c, 0) * (self.spans[str(dim)].size - 1) for dim, c in linear.terms)
        return linear.substitute(self.corner(), self.extents) + reach

    def within(self, point: Point, dims: Sequence[str]) -> list[Index]:
        """The bounds that keep a point inside ragged ranges."""
        return [point[dim] - end for dim in dims for end in self.spans[dim].ends]

    def element(self, tile: SSAValue, point: Point) -> Element:
        op, format = lt.tile_op(tile), format_of(tile)
        if not isinstance(op, lt.WindowOp):
            array = self.arrays[tile]
            local = [point[dim] - array.origin[dim] for dim in array.dims]
            return Element(array.name, flatten(local, array.shape, self.extents), format)
        values, domain = dict(point), self.nest.extents
        bounds = []
        lookups = op.lookup_tiles if isinstance(op, lt.ViewOp) else {}
        for name, lookup in lookups.items():
            # Shifted by one, so that its counter's range also holds an index that is too low.
            values[name] = self.counter(name, _MAX_ELEMENTS) - 1
            domain[name] = _MAX_ELEMENTS
            value = f"clamp_index({self.load(self.element(lookup, point))}, {_MAX_ELEMENTS - 2})"
            self.out.line(f"const int {values[name] + 1} = {value} + 1;")
        for index, size in zip(op.indices, op.shape.data, strict=True):
            low, high = index.range(domain)
            value_at = index.substitute(values, self.extents)
            bounds += [value_at * -1 - 1] if low < 0 or index.variables & lookups.keys() else []
            bounds += [value_at - size] if high >= size else []
        offset = flatten(op.indices, op.shape.data, domain).substitute(values, self.extents)
        fill = op.fill if isinstance(op, lt.ViewOp) else None
        guards = unproven(bounds, self.extents)
        if lookups and fill is None:
            self.out.line(f"if (!({condition(guards, self.extents)})) *{FAULT} = 1;")
        return Element(
            self.parameters[op.tensor], offset, format, guards, fill.data if fill else "0"
        )

    def place(self, element: Element) -> str:
        return f"{element.array}[{self.spell(element.offset)}]"

    def load(self, element: Element) -> str:
        if not element.bounds:
            return self.place(element)
        test, fill = (
            condition(element.bounds, self.extents),
            scalars.literal(element.fill, element.format),
        )
        return f"({test} ? {self.place(element)} : {fill})"

    def used(self, tiles: Sequence[SSAValue]) -> list[str]:
        dims = lt.dims_used_by(tiles)
        return [dim for dim in self.spans if dim in dims]

    @contextmanager
    def points(
        self, dims: Sequence[str], lanes: Mapping[str, int] | None = None
    ) -> Iterator[Point]:
        """Each point of the current ranges; with `lanes`, the first of each vector."""
        point = self.corner()
        with ExitStack() as scope:
            for dim in dims:
                step = (lanes or {}).get(dim, 1)
                point[dim] += (
                    scope.enter_context(self.repeat(dim, self.spans[dim].size // step)) * step
                )
            scope.enter_context(self.guard(self.within(point, dims)))
            yield point

    # Leaves

    def _vector_lanes(self, op: lt.CopyOp, dim: str) -> int:
        """The most elements along `dim` that a copy can move as one."""
        span, lanes = self.spans[dim], VECTOR_BYTES // width(format_of(op.source))
        while lanes > 1:
            if span.size % lanes == 0:
                point = self.corner()
                for other in self.used(op.operands):
                    step = lanes if other == dim else 1
                    self.extents[f"any_{other}"] = self.spans[other].size // step
                    if self.spans[other].size > step:
                        point[other] += Index.of(f"any_{other}") * step
                self.extents[LANE] = lanes
                point[dim] += LANE
                guards = unproven(self.within(point, [dim]), self.extents)
                if all(self._is_vector(x, point, lanes, guards) for x in op.operands):
                    break
            lanes //= 2
        return lanes

    def _is_vector(self, tile: SSAValue, point: Point, lanes: int, guards: Sequence[Index]) -> bool:
        """A gather is one where all lanes have the same indirect indices."""
        lookups = tile.owner.lookups if isinstance(tile.owner, lt.ViewOp) else ()
        out, self.out = self.out, Writer()  # finding a gathered element prints its indices
        indices, element = [self.element(x, point) for x in lookups], self.element(tile, point)
        self.out = out
        varying = any(LANE in y.variables for x in indices for y in (x.offset, *x.bounds))
        nested = any(isinstance(x.owner, lt.ViewOp) and x.owner.lookups for x in lookups)
        return not (varying or nested) and element.is_vector(lanes, guards)

    def _copy(self, op: lt.CopyOp) -> None:
        dims = self.used(op.operands)
        widths = {dim: self._vector_lanes(op, dim) for dim in dims}
        dim = max(widths, key=widths.__getitem__, default="")
        lanes = widths.get(dim, 1)
        with self.points(dims, {dim: lanes}) as point:
            source, target = self.element(op.source, point), self.element(op.target, point)
            if lanes == 1 and not self.is_combined(op.source):
                return self.out.line(f"{self.place(target)} = {self.load(source)};")
            if self.is_combined(op.source):
                places = f"&{self.place(target)}", f"&{self.place(source)}"
                move = self.combine_vector(*places, lanes)
            else:
                move = self.move_vector(target, source, lanes)
            if not source.bounds:
                return self.out.line(move)
            self.out.line(f"if ({condition(source.bounds, self.extents)}) {move}")
            fill = scalars.literal(source.fill, source.format)
            self.out.line(f"else {self.fill_vector(target, fill, lanes)}")

    def is_combined(self, tile: SSAValue) -> bool:
        """Whether reading the tile means adding up the parts of several blocks."""
        return False

    def combine_vector(self, target: str, source: str, lanes: int) -> str:
        raise self.refuse("blocks cannot share a reduction here")

    def _leaf(self, op: lt.LeafOp) -> None:
        if any(map(self.is_combined, op.operands)):
            raise self.refuse("a reduction that blocks share must be copied to registers first")
        result = format_of(op.target)
        with self.points(self.used(op.operands)) as point, ExitStack() as scope:
            if isinstance(op, lt.MapOp):
                scope.enter_context(self.out.block(""))  # keeps the names of its values apart
            target = self.place(self.element(op.target, point))
            inputs = [self.load(self.element(tile, point)) for tile in op.inputs]
            if isinstance(op, lt.MapOp):
                lines, value = self.statements(to_body(op.body), inputs)
                for line in lines:
                    self.out.line(line)
            elif isinstance(op, lt.MaskOp):
                value = self.masked(op, point, target)
            else:
                formats = map(format_of, op.inputs)
                inputs = [
                    scalars.convert(x, f, result) for x, f in zip(inputs, formats, strict=True)
                ]
                if isinstance(op, lt.ReduceOp):
                    value = scalars.call(op.function.data, result, [target, *inputs], result)
                else:
                    product = scalars.call("mul", result, inputs, result)
                    value = scalars.call("add", result, [target, product], result)
            self.out.line(f"{target} = {value};")

    def statements(self, body: Body, arguments: Sequence[str]) -> tuple[list[str], str]:
        return scalars.statements(body, arguments)

    def masked(self, op: lt.MaskOp, point: Point, value: str) -> str:
        bounds = [x.substitute(point, self.extents) * -1 - 1 for x in op.conditions.data]
        fill = scalars.literal(op.fill.data, format_of(op.target))
        return f"{condition(unproven(bounds, self.extents), self.extents)} ? {value} : {fill}"

    def _accumulate(self, op: lt.AccumulateOp) -> None:
        reduced = self.nest.reduced
        if any(loop.dim.data in reduced and loop.trips > 1 for loop in op.loops):
            raise self.refuse("a thread's loops over reduced dimensions belong inside accumulate")
        initial = scalars.literal(op.initial.data, format_of(op.accumulator))
        with self.points(self.used([op.accumulator])) as point:
            self.out.line(f"{self.place(self.element(op.accumulator, point))} = {initial};")
        self.block(op.body.block)
        self.block(op.epilogue.block)
