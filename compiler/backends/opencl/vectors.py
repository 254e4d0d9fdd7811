"""Prints a work-item's copies and leaves with OpenCL's vector types, and without inner guards."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod

from xdsl.ir import SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import LANE, Element, Point, condition, unproven
from accc.backends.cfamily.kernel import KernelPrinter
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.index import Index, flatten
from accc.dialects.nn.scalar import to_body
from accc.runtime.formats import INTEGERS, width
from accc.runtime.scalar import Body, Step
from accc.targets.opencl.device import QUAD, VECTOR_FORMATS, VECTOR_WIDTHS

# The float32 functions that mean the same, and are spelled the same, on vectors.
_LANEWISE = frozenset(
    ("literal", "add", "sub", "mul", "div", "neg", "min", "max", "abs", "sqrt", "exp", "log")
) | frozenset(("exp2", "tanh", "erf", "floor", "ceil", "round", "cast", "select"))
_INTEGER_LANEWISE = frozenset(("literal", "cast", "add", "sub", "mul", "min", "max", "and", "xor"))
_READ_AS = {"float16": "float32"}
_BUILT_IN = {"float32": "float", "int32": "int", "int16": "short", "int8": "char", "uint8": "uchar"}
# A row of this many scalars is left as a loop, which compilers vectorise. Unrolled, it takes them
# many seconds.
_ROLLED_ELEMENTS = 16


class VectorPrinter(KernelPrinter):
    """Vectors run along the nest's last parallel dimension, and are as wide as its `lanes`.

    Where a tile is ragged, registers are filled and computed on whole, and only stores are guarded.
    """

    def __init__(self, nest: lt.NestOp) -> None:
        super().__init__(nest)
        self.lanes = nest.lanes.data if nest.lanes else 1
        if self.lanes not in VECTOR_WIDTHS:
            raise self.refuse(f"lanes must be one of {VECTOR_WIDTHS}")
        self._along = nest.dims.data[-1][0] if nest.dims.data else ""
        self.local_arrays: set[str] = set()
        self._reduction_counters: list[str] = []
        self._guarded = set(nest.reduced)

    @contextmanager
    def iteration(self, loop: lt.ForOp, counter: Index, guarded: bool = True) -> Iterator[None]:
        """A work-item's own ragged loop would run past the registers that it has declared."""
        outer, dim = self._guarded, loop.dim.data
        size = self.spans[dim].size
        if self.in_thread and size % min(loop.step.data, size):
            self._guarded = outer | {dim}
        with super().iteration(loop, counter, guarded):
            yield
        self._guarded = outer

    def counter(self, hint: str, count: int) -> Index:
        counter = super().counter(hint, count)
        if hint in self.nest.reduced:
            self._reduction_counters.append(str(counter))
        return counter

    def place(self, element: Element) -> str:
        """A reduction's counters move the pointer, one after another.

        Were they added to the 32-bit offset, compilers would widen that anew for every load.
        """
        rest, steps = element.offset, []
        if element.array in self.parameters.values() and not element.bounds:
            for name in self._reduction_counters:
                if (coefficient := rest.coefficient(name)) > 0:
                    steps.append(Index.of(name) * coefficient)
                    rest -= steps[-1]
        if not steps or rest == Index() or rest.range(self.extents)[0] < 0:
            return super().place(element)
        *moves, last = map(self.spell, steps)
        return f"({' + '.join([element.array, f'({self.spell(rest)})', *moves])})[{last}]"

    def pointer(self, element: Element, type: str) -> str:
        space = "__local " if element.array in self.local_arrays else ""
        space = "__global " if element.array in self.parameters.values() else space
        return f"({space}{type}*)&{self.place(element)}"

    def _in_registers(self, tile: SSAValue) -> bool:
        op = lt.tile_op(tile)
        return isinstance(op, lt.BufferOp) and op.level.data == "registers"

    def _width(self, target: SSAValue, tiles: Sequence[SSAValue]) -> int:
        """How many elements of `target` an op on `tiles` can take at a time."""
        fits = self._along in lt.tile_op(target).used_dims and format_of(target) in VECTOR_FORMATS
        plain = not any(isinstance(x.owner, lt.ViewOp) and x.owner.lookups for x in tiles)
        whole = fits and self._along not in self._guarded
        return (
            self.lanes if whole and plain and not self.spans[self._along].size % self.lanes else 1
        )

    @contextmanager
    def _whole_tile(self, dims: Sequence[str], lanes: int) -> Iterator[Point]:
        """As `points`, but past the ragged end of parallel dimensions."""
        point = self.corner()
        with ExitStack() as scope:
            for dim in dims:
                step = lanes if dim == self._along else 1
                count = self.spans[dim].size // step
                rolled = dim == self._along and lanes == 1 and count >= _ROLLED_ELEMENTS
                counter = scope.enter_context(self.repeat(dim, count, unrolled=not rolled))
                point[dim] += counter * step
            guarded = [dim for dim in dims if dim in self._guarded]
            scope.enter_context(self.guard(self.within(point, guarded)))
            yield point

    def _lane(self, point: Point, lane: Index | int) -> Point:
        return {**point, self._along: point[self._along] + lane} if lane else point

    def _across(self, tile: SSAValue, point: Point, lanes: int) -> Element:
        """The element at a lane that is left open."""
        self.extents[LANE] = lanes
        return self.element(tile, self._lane(point, Index.of(LANE) if lanes > 1 else 0))

    def _readable(self, tile: SSAValue, point: Point, lanes: int) -> tuple[Point, list[Index]]:
        """A point at which no read leaves memory, and the bounds that the lanes must still keep.

        Beyond a ragged end any value will do, so the last row or vector is read again.
        """
        op = lt.tile_op(tile)
        if not isinstance(op, lt.WindowOp):
            return point, []
        low, high = self._across(tile, point, lanes).offset.range(self.extents)
        if low >= 0 and high < prod(shape_of(op.tensor)):
            return point, []
        moved, bounds = dict(point), []
        for dim, extent in self.nest.dims.data:
            reach = lanes - 1 if dim == self._along else 0
            ends = self.within({dim: point[dim] + reach}, [dim])
            if dim not in op.used_dims or not unproven(ends, self.extents):
                continue
            step = reach + 1
            if extent % step or point[dim].divisor % step:
                bounds.append(point[dim] + LANE - extent)
                continue
            counter = self.counter(dim, extent // step)
            wanted = self.spell(point[dim].divmod(step, self.extents)[0])
            self.out.line(f"const int {counter} = min({wanted}, {extent // step - 1});")
            moved[dim] = counter * step
        return moved, bounds

    def _at(self, element: Element, lane: int) -> Element:
        def fixed(index: Index) -> Index:
            return index.substitute({LANE: Index.of(lane)}, self.extents)

        bounds = unproven(list(map(fixed, element.bounds)), self.extents)
        return replace(element, offset=fixed(element.offset), bounds=bounds)

    @staticmethod
    def _slope(index: Index) -> int | None:
        """How an index changes from lane to lane, if it does so evenly."""
        slope = index.coefficient(LANE)
        return None if LANE in (index - Index.of(LANE) * slope).variables else slope

    def _whole(self, element: Element, lanes: int) -> tuple[Index, ...] | None:
        """The bounds within which all lanes exist, if they are contiguous."""
        if self._slope(element.offset) != 1 or None in map(self._slope, element.bounds):
            return None
        worst = [
            bound.substitute(
                {LANE: Index.of(lanes - 1 if bound.coefficient(LANE) > 0 else 0)}, self.extents
            )
            for bound in element.bounds
        ]
        return unproven(worst, self.extents)

    def _vector(self, element: Element, lanes: int) -> str:
        """The vector that starts at an element, as something to read or assign to."""
        type = f"{element.format}x{lanes}"
        aligned = element.offset.divisor % lanes == 0
        return (
            f"*{self.pointer(element, type)}"
            if aligned
            else f"({self.pointer(element, f'loose_{type}')})->lanes"
        )

    def _read(self, tile: SSAValue, point: Point, lanes: int, format: str) -> str:
        """The vector of a tile's elements from `point` on, in `format`."""
        point, ragged = self._readable(tile, point, lanes)
        element, type = self._across(tile, point, lanes), f"{format}x{lanes}"
        element = replace(element, bounds=(*element.bounds, *ragged))

        def scalar(lane: int) -> str:
            return scalars.convert(self.load(self._at(element, lane)), element.format, format)

        if lanes == 1:
            return scalar(0)
        if not any(LANE in x.variables for x in (element.offset, *element.bounds)):
            return f"({type})({scalar(0)})"
        first, needed = self._at(element, 0), self._whole(element, lanes)
        if needed is not None and element.format == format:
            whole = self._vector(first, lanes)
        elif needed is not None and (element.format, format) == ("float16", "float32"):
            whole = f"vload_half{lanes}(0, {self.pointer(first, 'half')})"
        elif needed is not None and element.format in INTEGERS and width(element.format) <= 2:
            whole = f"convert_{_BUILT_IN[format]}{lanes}(vload{lanes}(0, &{self.place(first)}))"
        else:
            return f"({type})({', '.join(map(scalar, range(lanes)))})"
        if not needed:
            return whole
        if all(self._slope(bound) == 0 for bound in element.bounds):
            parts = scalars.convert(
                scalars.literal(element.fill, element.format), element.format, format
            )
        else:
            parts = ", ".join(map(scalar, range(lanes)))
        return f"({condition(needed, self.extents)} ? {whole} : ({type})({parts}))"

    def _write(self, tile: SSAValue, point: Point, lanes: int, value: str) -> None:
        element = self._across(tile, point, lanes)
        if not self._in_registers(tile):
            ends = self.within(self._lane(point, Index.of(LANE)), [self._along])
            element = replace(element, bounds=unproven(ends, self.extents))
        if lanes == 1:
            return self.out.line(f"{self.place(element)} = {value};")
        first, needed = self._at(element, 0), self._whole(element, lanes)
        # A vector that starts inside its range is whole, if the range's end shares its alignment.
        if needed == () or (
            needed
            and all(x.divisor % lanes == 0 for x in first.bounds)
            and len(needed) == len(first.bounds)
        ):
            return self.out.line(f"{self._vector(first, lanes)} = {value};")
        name = self.out.name("vector")
        self.out.line(f"const {element.format}x{lanes} {name} = {value};")
        if needed:
            test = condition(needed, self.extents)
            self.out.line(f"if ({test}) {self._vector(first, lanes)} = {name};")
        with self.out.block("else" if needed else ""):
            for lane in range(lanes):
                each = self._at(element, lane)
                test = f"if ({condition(each.bounds, self.extents)}) " if each.bounds else ""
                self.out.line(f"{test}{self.place(each)} = {name}.s{lane:x};")

    def _copy(self, op: lt.CopyOp) -> None:
        dims, lanes = self.used(op.operands), self._width(op.target, op.operands)
        indirect = isinstance(op.source.owner, lt.ViewOp) and op.source.owner.lookups
        ragged = unproven(self.within(self._far_corner(), dims), self.extents)
        if self._in_registers(op.target) and not indirect and (lanes > 1 or ragged):
            points = self._whole_tile(dims, lanes)
        elif lanes > 1:
            points = self.points(dims, {self._along: lanes})
        else:
            return super()._copy(op)
        with points as point:
            value = self._read(op.source, point, lanes, format_of(op.source))
            self._write(op.target, point, lanes, value)

    def _far_corner(self) -> Point:
        return {dim: span.start + (span.size - 1) for dim, span in self.spans.items()}

    def _leaf(self, op: lt.LeafOp) -> None:
        if isinstance(op, lt.ContractOp) and (dim := self._within_words(op)):
            return self._sum_quads(op, dim)
        if not (all(map(self._in_registers, op.operands)) or self._maps_views(op)):
            return super()._leaf(op)
        format, lanes = format_of(op.target), self._width(op.target, op.operands)
        if isinstance(op, lt.MaskOp):
            return self._mask(op, lanes)
        body = to_body(op.body) if isinstance(op, lt.MapOp) else None
        if body and not _is_lanewise(body):
            lanes = 1
        with self._whole_tile(self.used(op.operands), lanes) as point, ExitStack() as scope:
            if body:
                scope.enter_context(self.out.block(""))  # keeps the names of its values apart
                formats = (_READ_AS.get(x, x) if lanes > 1 else x for x in body.arguments)
                pairs = zip(op.inputs, formats, strict=True)
                inputs = [self._read(x, point, lanes, format) for x, format in pairs]
                value = self._compute(body, inputs, lanes)
            else:
                total, *inputs = (
                    self._read(x, point, lanes, format) for x in (op.target, *op.inputs)
                )
                if isinstance(op, lt.ReduceOp):
                    value = scalars.call(op.function.data, format, [total, *inputs], format)
                else:
                    product = scalars.call("mul", format, inputs, format)
                    value = scalars.call("add", format, [total, product], format)
            self._write(op.target, point, lanes, value)

    def _maps_views(self, op: lt.LeafOp) -> bool:
        """Whether a map fills vectors of registers straight from memory, as with narrow weights."""
        wide = self._in_registers(op.target) and self._width(op.target, op.operands) > 1
        return wide and isinstance(op, lt.MapOp) and _is_lanewise(to_body(op.body))

    def _within_words(self, op: lt.ContractOp) -> str | None:
        """The dimension along which both inputs are aligned words, of signed and unsigned bytes."""
        dims = [dim for dim in self.nest.reduced if self.spans[dim].size > 1]
        formats = sorted(map(format_of, op.operands))
        if formats != ["int32", "int8", "uint8"] or not self._in_registers(op.target):
            return None
        if [self.spans[dim].size for dim in dims] != [QUAD] or self.nest.extents[dims[0]] % QUAD:
            return None
        for view in map(lt.tile_op, op.inputs):
            if not isinstance(view, lt.ViewOp) or view.lookups or view.fill is not None:
                return None
            offset = flatten(view.indices, view.shape.data, self.nest.extents)
            if offset.coefficient(dims[0]) != 1 or (offset - dims[0]).divisor % QUAD:
                return None
        return dims[0]

    def _sum_quads(self, op: lt.ContractOp, dim: str) -> None:
        lanes = self._width(op.target, op.operands)
        type = f"int32x{lanes}" if lanes > 1 else "int32"

        def words(view: SSAValue, point: Point) -> str:
            point, ragged = self._readable(view, point, lanes)
            element = self._across(view, point, lanes)
            slope = self._slope(element.offset) if lanes > 1 else 0
            first = replace(self._at(element, 0), bounds=())
            if slope == QUAD and not ragged:
                return f"({self.pointer(first, f'loose_{type}')})->lanes"
            each = (self._at(replace(element, bounds=tuple(ragged)), i) for i in range(lanes))
            parts = [
                f"{condition(x.bounds, self.extents)} ? *{self.pointer(x, 'int32')} : 0"
                if x.bounds
                else f"*{self.pointer(x, 'int32')}"
                for x in ([first] if slope == 0 and not ragged else each)
            ]
            return f"({type})({', '.join(parts)})"

        with self._whole_tile([x for x in self.used(op.operands) if x != dim], lanes) as point:
            unsigned, signed = (words(x, point) for x in sorted(op.inputs, key=format_of)[::-1])
            total = self._read(op.target, point, lanes, "int32")
            self._write(op.target, point, lanes, f"sum_quads({total}, {unsigned}, {signed})")

    def _mask(self, op: lt.MaskOp, lanes: int) -> None:
        """Only a tile that the border of a condition may cross is looked at."""
        conditions, format = op.conditions.data, format_of(op.target)
        linear = all(x.is_linear for x in conditions)
        lanes = lanes if linear and format == "float32" else 1
        inside = [self.largest(x * -1) - 1 for x in conditions] if linear else []
        whole = condition(unproven(inside, self.extents), self.extents) if linear else "false"
        with (
            self.out.block(f"if (!({whole}))"),
            self._whole_tile(self.used([op.target]), lanes) as point,
        ):
            value = self._read(op.target, point, lanes, format)
            if lanes == 1:
                return self._write(op.target, point, 1, self.masked(op, point, value))
            steps = f"(int32x{lanes})({', '.join(map(str, range(lanes)))})"
            tests = (
                f"({steps} * {x.coefficient(self._along)} + "
                f"({self.spell(x.substitute(point, self.extents))}) >= 0)"
                for x in conditions
            )
            fill = f"({format}x{lanes})({scalars.literal(op.fill.data, format)})"
            self._write(op.target, point, lanes, f"{' & '.join(tests)} ? {value} : {fill}")

    def _compute(self, body: Body, inputs: Sequence[str], lanes: int) -> str:
        if lanes == 1:
            lines, value = scalars.statements(body, inputs)
            for line in lines:
                self.out.line(line)
            return value
        names = list(inputs)
        for number, step in enumerate(body.steps):
            type = f"{step.format.replace('bool', 'int32')}x{lanes}"
            if step.function == "literal":
                names.append(f"({type})({scalars.literal(step.literal, step.format)})")
                continue
            operands = [names[i] for i in step.operands]
            if step.function == "cast":
                value = f"convert_{_BUILT_IN[step.format]}{lanes}({operands[0]})"
            else:
                value = scalars.call(step.function, step.format, operands, step.format)
            names.append(f"value_{number}")
            self.out.line(f"const {type} {names[-1]} = {value};")
        return names[-1]

    def initialise(self, op: lt.AccumulateOp, count: int) -> None:
        """Set all `count` registers of an accumulator."""
        format, array = format_of(op.accumulator), self.arrays[op.accumulator]
        lanes = self.lanes if format in VECTOR_FORMATS and count % self.lanes == 0 else 1
        value = scalars.literal(op.initial.data, format)
        with self.repeat("i", count // lanes) as i:
            element = Element(array.name, i * lanes, format)
            target = self._vector(element, lanes) if lanes > 1 else self.place(element)
            self.out.line(f"{target} = {value};")


def _is_lanewise(body: Body) -> bool:
    """Arguments in float16 may only be widened, and comparisons may only select floats."""
    formats = body.formats

    def suits(step: Step) -> bool:
        operands = [formats[i] for i in step.operands[step.function == "select" :]]
        if step.function == "cast" and step.operands[0] < len(body.arguments):
            operands = [_READ_AS.get(operands[0], operands[0])]
        if step.format == "bool":
            return step.function == "lt" and operands[0] == "float32"
        known = _LANEWISE if step.format == "float32" else _INTEGER_LANEWISE
        return step.function in known and {*operands, step.format} <= {*VECTOR_FORMATS}

    arguments = {_READ_AS.get(x, x) for x in body.arguments}
    return {*arguments, body.result} <= {*VECTOR_FORMATS} and all(map(suits, body.steps))
