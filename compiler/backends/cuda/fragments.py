"""Prints the ops on tiles `in fragments`, each as unrolled loops over a thread's own elements."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from accc.backends.cfamily import scalars
from accc.backends.cfamily.addressing import LANE, Element, Point, Span, condition, unproven
from accc.backends.cfamily.kernel import VECTOR_BYTES
from accc.backends.cuda import tensor_cores
from accc.backends.cuda.approximations import approximations
from accc.backends.cuda.kernel import CudaKernel
from accc.backends.cuda.saturation import before_saturation
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.nn.scalar import to_body
from accc.dialects.weights import Weights
from accc.runtime.formats import identity, width
from accc.runtime.integers import round_up
from accc.runtime.scalar import Body, Step
from accc.targets.cuda.fragments import GRANULE, MAX_SIDE, row_dimension, sides
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.product import FRAGMENTS
from accc.targets.cuda.units import UNITS, Family, Unit

# A row's four threads share a run of this many columns, a pair each.
_RUN = 8
_MAX_ELEMENTS = 256


@dataclass(frozen=True)
class _Tile:
    """A matrix, or without `columns` a value for each row. It holds these `ranges`."""

    name: str
    rows: str
    columns: str | None
    ranges: Sequence[tuple[Index, int]]


@dataclass(frozen=True)
class _Pair:
    """Two neighbouring elements that this thread holds, from the `point` on."""

    point: Point
    columns: str | None
    band: Index
    half: Index
    run: Index

    def at(self, lane: Index | int) -> Point:
        moved = {self.columns: self.point[self.columns] + lane} if self.columns else {}
        return {**self.point, **moved}


def _before_rounding(body: Body) -> Body | None:
    """The float32 that a body rounds to 16 bits."""
    last = Step("cast", body.result, (len(body.formats) - 2,))
    half = body.result in ("float16", "bfloat16") and body.formats[-2:-1] == ("float32",)
    return Body(body.arguments, body.steps[:-1]) if half and body.steps[-1:] == (last,) else None


class FragmentKernel(CudaKernel):
    """Elements beyond the current ranges hold anything, and no reduction counts them."""

    HEADER = "fragments.cuh"

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        super().__init__(nest, gpu, weights)
        self.rows = row_dimension(nest)
        self.idle_masks: Sequence[lt.MaskOp] = ()
        self._fragments: dict[SSAValue, _Tile] = {}
        self._operands: dict[SSAValue, _Tile] = {}
        self._instructions: dict[Operation, str] = {}

    @property
    def warps(self) -> int:
        return self.threads // WARP

    def declare_lanes(self) -> None:
        self.extents |= {"own_row": self.warps * GRANULE - _RUN, "member": 4}
        self.out.line(
            "const int own_row = thread / 32 * 16 + thread % 32 / 4, member = thread % 4;"
        )

    def declare_operand(self, tile: SSAValue, name: str) -> None:
        """`name` is a `SharedTile` that holds the current ranges."""
        self._operands[tile] = _Tile(name, *sides(tile), self._ranges(sides(tile)))

    def op(self, op: Operation) -> None:
        match op:
            case lt.BufferOp() if op.level.data == FRAGMENTS and not self.in_thread:
                self._declare_fragments(op)
            case lt.ContractOp() if op.target in self._fragments:
                self._contract(op)
            case lt.ReduceOp() if op.target in self._fragments:
                self._reduce(op)
            case lt.MaskOp() if op.target in self._fragments:
                self._mask(op)
            case lt.MapOp():
                self._map(op.inputs, op.target, to_body(op.body), self._is_only_cleared(op))
            case lt.CopyOp():
                self._map([op.source], op.target, Body((format_of(op.source),)))
            case _:
                raise self.refuse(
                    f"this {op.name} cannot stand here. A block with fragments copies views to "
                    "shared memory, and maps, masks, reduces and contracts into fragments"
                )

    def _ranges(self, dims: Sequence[str | None]) -> list[tuple[Index, int]]:
        return [(self.spans[dim].start, self.spans[dim].size) for dim in dims if dim]

    def _padded(self, dim: str) -> int:
        return round_up(self.spans[dim].size, GRANULE)

    @property
    def _bands(self) -> int:
        bands, rest = divmod(self.spans[self.rows].size, self.warps * GRANULE)
        if rest or not bands:
            raise self.refuse(
                f"each of {self.warps} warps takes {GRANULE} rows at a time, so a grid loop cuts "
                f"{self.rows} by a multiple of {self.warps * GRANULE}"
            )
        return bands

    def _declare_fragments(self, op: lt.BufferOp) -> None:
        over = op.over.data if op.over else ()
        by_row = over[-1:] == (self.rows,) and all(op.tile_sizes[dim] == 1 for dim in over[:-1])
        rows, columns = (self.rows, None) if by_row else sides(op.result)
        count = self._padded(columns) // 2 if columns else 2
        if rows != self.rows or count * self._bands > _MAX_ELEMENTS:
            raise self.refuse(
                f"fragments have {self.rows} as rows, and at most {_MAX_ELEMENTS} elements a thread"
            )
        name = self.out.name(op.result.name_hint)
        self._fragments[op.result] = _Tile(name, rows, columns, self._ranges([rows, columns]))
        type = scalars.type_name(format_of(op.result))
        self.out.line(f"alignas(16) {type} {name}[{self._bands}][{count}];")

    def _whole(self, tile: SSAValue) -> _Tile:
        found = self._fragments.get(tile) or self._operands.get(tile)
        if found is None or found.ranges != self._ranges([found.rows, found.columns]):
            raise self.refuse(f"%{tile.name_hint} must be filled, and no loop may cut it further")
        return found

    def _columns(self, tiles: Sequence[SSAValue]) -> str | None:
        """The one dimension other than the rows along which these tiles vary."""
        found = {self._whole(x).columns for x in tiles if x in self._fragments}
        found |= {dim for dim in self.used(tiles) if self.spans[dim].size > 1}
        found -= {None, self.rows}
        direct = all(x in self._fragments or isinstance(x.owner, lt.WindowOp) for x in tiles)
        if len(found) > 1 or not direct:
            raise self.refuse("an op on fragments has one kind of columns, and no shared operand")
        return next(iter(found), None)

    # A thread's elements

    @contextmanager
    def _own_rows(self) -> Iterator[_Pair]:
        with self.repeat("band", self._bands) as band, self.repeat("half", 2) as half:
            point = self.corner()
            point[self.rows] += band * (self.warps * GRANULE) + half * _RUN + "own_row"
            yield _Pair(point, None, band, half, Index())

    @contextmanager
    def _own_pairs(self, row: _Pair, columns: str | None) -> Iterator[_Pair]:
        with self.repeat("run", self._padded(columns) // _RUN if columns else 1) as run:
            pair = replace(row, columns=columns, run=run)
            yield replace(pair, point=pair.at(run * _RUN + Index.of("member") * 2))

    @contextmanager
    def _own_elements(self, row: _Pair, columns: str | None) -> Iterator[tuple[_Pair, Index]]:
        with self._own_pairs(row, columns) as pair, self.repeat("at", 2 if columns else 1) as lane:
            yield pair, lane

    def _held(self, tile: SSAValue, pair: _Pair, lane: Index | int = 0) -> str:
        found = self._fragments[tile]
        at = pair.run * 4 + pair.half * 2 + lane if found.columns else pair.half
        return f"{found.name}[{self.spell(pair.band)}][{self.spell(at)}]"

    def beyond(self, point: Point, dims: Sequence[str | None]) -> tuple[Index, ...]:
        """The bounds that keep a point of a padded tile inside the current ranges."""
        spans: dict[str, Span] = {dim: self.spans[dim] for dim in dims if dim}
        own = [point[dim] - span.start - span.size for dim, span in spans.items()]
        return unproven([*own, *self.within(point, list(spans))], self.extents)

    def _window(self, tile: SSAValue, point: Point) -> Element:
        if isinstance(tile.owner, lt.ViewOp) and tile.owner.lookups:
            raise self.refuse("fragments cannot be computed from a view with indirect indices")
        element = self.element(tile, point)
        return replace(element, bounds=(*element.bounds, *self.beyond(point, self.used([tile]))))

    def is_vector(self, tile: SSAValue, point: Point, dim: str | None, lanes: int) -> bool:
        self.extents[LANE] = lanes
        lanewise = {**point, dim: point[dim] + LANE} if dim else point
        return self._window(tile, lanewise).is_vector(lanes)

    # Ops

    def _map(
        self, inputs: Sequence[SSAValue], target: SSAValue, body: Body, unused: bool = False
    ) -> None:
        columns, result = self._columns([*inputs, target]), body.result
        if unused or (body.is_identity and self._store_runs(inputs[0], target, columns)):
            return
        to_bytes = before_saturation(body) if columns else None
        quick = approximations(to_bytes or body, to_bytes is not None)
        unrounded = to_bytes or (_before_rounding(body) if columns else None)
        body, rounds = unrounded or body, unrounded is not None
        lanes = 2 if columns else 1
        # One instruction, which flushes results below 2^-126 to zero.
        quick |= {i: "quick_exp2" for i, step in enumerate(body.steps) if step.function == "exp2"}
        with self._own_rows() as row, self._own_pairs(row, columns) as pair:
            loaded = {x: self._load_pair(x, pair) for x in inputs if x not in self._fragments}
            self.out.line(f"alignas(16) {scalars.type_name(body.result)} values[{lanes}];")
            with self.repeat("at", lanes) as lane:
                arguments = [
                    f"{loaded[x]}[{lane}]" if x in loaded else self._held(x, pair, lane)
                    for x in inputs
                ]
                lines, value = scalars.statements(body, arguments, quick)
                for line in (*lines, f"values[{lane}] = {value};"):
                    self.out.line(line)
            if rounds:
                self.out.line(f"alignas(16) {result} rounded[2];")
                self.out.line("round_pair(rounded, values);")
            self._store_pair("rounded" if rounds else "values", target, pair)

    def _load_pair(self, view: SSAValue, pair: _Pair) -> str:
        name, format = self.out.name("loaded"), format_of(view)
        self.out.line(self.declare_registers(format, name, 2))
        if self.is_vector(view, pair.point, pair.columns, 2):
            source = self._window(view, pair.point)
            present, fill = condition(source.bounds, self.extents), source.fill
            arguments = f"{name}, &{self.place(source)}, {present}, {scalars.literal(fill, format)}"
            self.out.line(f"load_vector<2>({arguments});")
        else:
            for lane in range(2 if pair.columns else 1):
                self.out.line(f"{name}[{lane}] = {self.load(self._window(view, pair.at(lane)))};")
        return name

    def _store_pair(self, values: str, target: SSAValue, pair: _Pair) -> None:
        if target in self._fragments:
            lanes = 2 if self._fragments[target].columns else 1
            if width(format_of(target)) <= 2:  # they share a register
                return self.out.line(
                    f"copy_vector<{lanes}>(&{self._held(target, pair)}, {values});"
                )
            for lane in range(lanes):
                self.out.line(f"{self._held(target, pair, lane)} = {values}[{lane}];")
            return None
        lanes = 2 if self.is_vector(target, pair.point, pair.columns, 2) else 1
        for lane in range(0, 2 if pair.columns else 1, lanes):
            element = self._window(target, pair.at(lane))
            with self.guard(element.bounds):
                self.out.line(f"copy_vector<{lanes}>(&{self.place(element)}, &{values}[{lane}]);")

    def _store_runs(self, source: SSAValue, target: SSAValue, columns: str | None) -> bool:
        """Store 16 bytes at a time, where the layout allows."""
        tile, format = self._fragments.get(source), format_of(source)
        if not (tile and tile.columns and columns) or target in self._fragments:
            return False
        lanes = VECTOR_BYTES // width(format)
        count, rest = divmod(self._padded(columns), lanes)
        self.extents |= {"any_run": count, "any_row": self.spans[self.rows].size}
        point = self.corner()
        point[self.rows] += "any_row"
        point[columns] += Index.of("any_run") * lanes
        if lanes < _RUN or rest or count % 4 or not self.is_vector(target, point, columns, lanes):
            return False
        with self._own_rows() as row, self.repeat("quad", count // 4) as quad:
            first = replace(row, columns=columns, run=quad * (4 * lanes // _RUN))
            self.out.line(self.declare_registers(format, "values", lanes))
            self.out.line(f"gather_run(values, &{self._held(source, first)});")
            element = self._window(target, first.at((quad * 4 + "member") * lanes))
            with self.guard(element.bounds):
                self.out.line(f"copy_vector<{lanes}>(&{self.place(element)}, values);")
        return True

    def _mask(self, op: lt.MaskOp) -> None:
        columns = self._columns([op.target])
        if op not in self.idle_masks:
            with self._own_rows() as row, self._own_elements(row, columns) as (pair, lane):
                held = self._held(op.target, pair, lane)
                self.out.line(f"{held} = {self.masked(op, pair.at(lane), held)};")

    def _reduce(self, op: lt.ReduceOp) -> None:
        function, format, source = op.function.data, format_of(op.target), op.inputs[0]
        columns = self._columns(op.operands)
        if source not in self._fragments or not columns or self._fragments[op.target].columns:
            raise self.refuse("the rows of one tile in fragments are reduced into another")
        neutral = scalars.literal(Step.constant(identity(function, format), format).literal, format)

        def folded(total: str, value: str) -> str:
            return f"{total} = {scalars.call(function, format, [total, value], format)};"

        with self._own_rows() as row:
            self.out.line(f"{scalars.type_name(format)} part = {neutral};")
            with self._own_elements(row, columns) as (pair, lane):
                value = scalars.convert(self._held(source, pair, lane), format_of(source), format)
                with self.guard(self.beyond(pair.at(lane), [columns])):
                    self.out.line(folded("part", value))
            for distance in (1, 2):
                other = self.out.name("other")
                self.out.line(f"const auto {other} = exchange<{WARP}>(part, {distance});")
                self.out.line(folded("part", other))
            self.out.line(folded(self._held(op.target, row), "part"))

    def _is_only_cleared(self, op: Operation | None) -> bool:
        """Whether it is a map to zero, which the wgmma after it does for nothing."""
        if not isinstance(op, lt.MapOp) or not isinstance(after := op.next_op, lt.ContractOp):
            return False
        zero = Body((), (Step.constant(0, "float32"),))
        grouped = after.unit is not None and UNITS[after.unit.data].instructions
        return bool(grouped) and after.target is op.target and to_body(op.body) == zero

    def _contract(self, op: lt.ContractOp) -> None:
        unit, format = self._unit(op), format_of(op.inputs[0])
        a, b, own = map(self._whole, op.operands)
        if (
            op.inputs[1] not in self._operands
            or a.rows != self.rows
            or not (a.columns and own.columns)
            or a.columns == own.columns
            or {b.rows, b.columns} != {a.columns, own.columns}
        ):
            raise self.refuse(
                "a contraction into fragments takes rows by depth, and then a tile in shared "
                "memory over depth and columns in either order"
            )
        held, transposed = op.inputs[0] in self._fragments, b.rows == a.columns
        if held:
            self._clear_padding(op.inputs[0], a.columns)
        shape = f"{self.warps}, {self._padded(a.columns)}, {str(transposed).lower()}"
        arguments = f"{own.name}, {a.name}, {b.name}"
        if not unit.instructions:
            return self.out.line(
                f"WarpContraction<{unit.formats[format]}, {shape}>::run({arguments});"
            )
        if self.warps % 4 or self._padded(own.columns) > MAX_SIDE:
            raise self.refuse(f"{unit.name} takes groups of 128 threads, and {MAX_SIDE} columns")
        if op not in self._instructions:
            name = self._instructions[op] = self.out.name("wgmma").capitalize()
            instruction = unit.instructions[0].variant(name, held, transposed)
            self.declarations.append(
                tensor_cores.wgmma_type(unit, instruction, [format] * 2, self._padded(own.columns))
            )
        adds = str(not self._is_only_cleared(op.prev_op)).lower()
        self.out.line(
            f"GroupContraction<{self._instructions[op]}, {shape}>::run({arguments}, {adds});"
        )

    def _unit(self, op: lt.ContractOp) -> Unit:
        unit, (a, b, own) = UNITS.get(op.unit.data if op.unit else ""), map(format_of, op.operands)
        usable = [
            x
            for x in UNITS.values()
            if x.family == Family.STAGED and x.runs_on(self.gpu) and a in x.formats and width(a) > 1
        ]
        if unit is None or unit not in usable or (b, own) != (a, "float32"):
            names = " or ".join(x.name for x in usable) or "no unit"
            raise self.refuse(f"fragments in float32 add up products of two {a} on {names}")
        return unit

    def _clear_padding(self, tile: SSAValue, columns: str) -> None:
        self.extents["any_column"] = self._padded(columns)
        if not self.beyond({columns: self.spans[columns].start + "any_column"}, [columns]):
            return
        zero = scalars.literal("0", format_of(tile))
        with ExitStack() as scope:
            row = scope.enter_context(self._own_rows())
            pair, lane = scope.enter_context(self._own_elements(row, columns))
            inside = condition(self.beyond(pair.at(lane), [columns]), self.extents)
            self.out.line(f"if (!({inside})) {self._held(tile, pair, lane)} = {zero};")
