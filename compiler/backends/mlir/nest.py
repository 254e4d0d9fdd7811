"""One nest as one function of `scf` loops over memrefs. Loops of every kind run in sequence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import TypeAlias

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.backends.mlir import scalars
from accc.backends.mlir.writer import Writer
from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.index import Division, Index, row_major_strides
from accc.dialects.nn.scalar import to_body
from accc.runtime.formats import working_format
from accc.runtime.mlir.lowering import memref_type, scalar_type

Point: TypeAlias = Mapping[str, Index]


@dataclass(frozen=True)
class _Range:
    """It holds at most `size` positions, and exactly that many unless it is `ragged`."""

    start: Index
    stop: Index
    size: int
    ragged: bool = False


Ranges: TypeAlias = Mapping[str, _Range]


@dataclass(frozen=True)
class _Tile:
    """The element at a point is `memref[position - origin]`, for each axis's position there."""

    op: lt.TileOp
    memref: str
    type: str
    positions: Sequence[Index]
    origins: Sequence[Index]


def _at(index: Index, point: Point) -> Index:
    total = Index.of(index.constant)
    for atom, coefficient in index.terms:
        if isinstance(atom, Division):
            total += Index.of(replace(atom, operand=_at(atom.operand, point))) * coefficient
        else:
            total += point[atom] * coefficient
    return total


def _scale(index: Index) -> int:
    return (index.is_linear and gcd(*(coefficient for _, coefficient in index.terms))) or 1


def _position(index: Index) -> Index:
    """A buffer keeps only the elements that a strided index can reach."""
    return Index.sum((atom, c // _scale(index)) for atom, c in index.terms)


def reinterpreted(w: Writer, memref: str, old: str, shape: Sequence[int], format: str) -> str:
    """The same elements under another shape."""
    if old == (new := memref_type(shape, format)):
        return memref
    layout = f"offset: [0], sizes: {list(shape)}, strides: {row_major_strides(shape)}"
    return w.pure(f"memref.reinterpret_cast {memref} to {layout} : {old} to {new}")


class NestPrinter:
    """`lines` is the body of a function whose arguments are `parameters`: the nest's tensors.

    If an indirect index is out of range, it calls `@report_fault` with the number of its `layer`.
    """

    def __init__(self, nest: lt.NestOp, layer: int) -> None:
        self._nest, self._layer, self._w = nest, layer, Writer()
        self._tensors = {x: self._w.name("in") for x in nest.sources}
        self._tensors |= {x: self._w.name("out") for x in nest.outputs}
        self._tiles: dict[SSAValue, _Tile] = {}
        self._buffers: dict[str, str] = {}
        self._whole = {d: _Range(Index(), Index.of(n), n) for d, n in nest.extents.items()}
        self.parameters = {
            name: memref_type(shape_of(x), format_of(x)) for x, name in self._tensors.items()
        }
        self._block(nest.body.block, self._whole)
        buffers = self._buffers.items()
        self.lines = [
            *(f"  {name} = memref.alloc() : {type}" for name, type in buffers),
            *self._w.lines,
            *(f"  memref.dealloc {name} : {type}" for name, type in buffers),
        ]

    def _block(self, block: Block, ranges: Ranges) -> None:
        for op in block.ops:
            match op:
                case lt.WindowOp():
                    self._tiles[op.result] = self._window(op)
                case lt.BufferOp():
                    self._tiles[op.result] = self._buffer(op, ranges, "buffer")
                case lt.ForOp() if not op.carried:
                    self._for(op, ranges)
                case lt.CopyOp():
                    self._copy(self._tiles[op.source], self._tiles[op.target], ranges)
                case lt.AccumulateOp():
                    self._accumulate(op, ranges)
                case lt.ContractOp() | lt.ReduceOp() | lt.MapOp():
                    self._leaf(op, ranges)
                case lt.BarrierOp():
                    pass
                case _:
                    raise self._refusal(op)

    def _refusal(self, op: Operation) -> PassFailedException:
        what = "a loop that carries tiles" if isinstance(op, lt.ForOp) else op.name
        return PassFailedException(
            f"in {program.describe(op)}: the mlir target cannot print {what}"
        )

    def _window(self, op: lt.WindowOp) -> _Tile:
        tensor, shape, format = self._tensors[op.tensor], op.shape.data, format_of(op.result)
        memref = reinterpreted(self._w, tensor, self.parameters[tensor], shape, format)
        return _Tile(op, memref, memref_type(shape, format), op.indices, [Index()] * len(shape))

    def _box(self, op: lt.TileOp, ranges: Ranges) -> tuple[list[Index], list[int]]:
        """The first position of the ranges on each axis, and how many they span at most."""
        origins, shape = [], []
        for position in map(_position, op.indices):
            if position.is_linear:
                low, high = position.range({d: r.size for d, r in ranges.items()})
                origins.append(_at(position, {d: r.start for d, r in ranges.items()}) + low)
            else:
                low, high = position.range(self._nest.extents)
                origins.append(Index.of(low))
            shape.append(high - low + 1)
        return origins, shape

    def _buffer(self, op: lt.TileOp, ranges: Ranges, hint: str) -> _Tile:
        origins, shape = self._box(op, ranges)
        name, type = self._w.name(hint), memref_type(shape, format_of(op.result))
        self._buffers[name] = type
        return _Tile(op, name, type, list(map(_position, op.indices)), origins)

    @contextmanager
    def _loop(self, hint: str, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        w = self._w
        if not (stop - start).terms and 0 < (stop - start).constant <= step:
            yield start
            return
        bounds = f"{w.index(start)} to {w.index(stop)} step {w.index(step)}"
        with w.region(f"scf.for {(counter := w.name(hint))} = {bounds}"):
            yield Index.of(counter)

    @contextmanager
    def _points(self, dims: Iterable[str], ranges: Ranges) -> Iterator[Point]:
        point = {dim: r.start for dim, r in ranges.items()}
        with ExitStack() as loops:
            for dim in dims:
                point[dim] = loops.enter_context(self._loop(dim, point[dim], ranges[dim].stop))
            yield point

    def _dims(self, target: _Tile, sources: Sequence[_Tile]) -> list[str]:
        """The dimensions that tiles use. The target's last is innermost, so it can be a vector."""
        used = target.op.used_dims.union(*(x.op.used_dims for x in sources))
        inner = [d for index in target.positions[-1:] for d in index.variables]
        return sorted((d for d in self._nest.extents if d in used), key=inner.__contains__)

    def _for(self, op: lt.ForOp, ranges: Ranges) -> None:
        w, dim, step = self._w, op.dim.data, op.step.data
        outer, here = ranges[dim], {d: r.start for d, r in ranges.items()}
        start, stop = outer.start, outer.stop
        if op.lower is not None:
            bound = self._lookup(op.lower, here)
            start = Index.of(
                w.pure(f"arith.maxsi {w.index(start)}, {w.index(bound)} : index", "bound")
            )
        if op.upper is not None:
            stop = Index.of(w.index(stop, self._lookup(op.upper, here), hint="bound"))
        size, narrowed = min(step, outer.size), op.lower is not None or op.upper is not None
        ragged = size > 1 and (outer.ragged or narrowed or outer.size % size != 0)
        with self._loop(f"{dim}_tile", start, stop, step) as first:
            end = (
                Index.of(w.index(first + size, stop, hint=f"{dim}_end")) if ragged else first + size
            )
            self._block(op.body.block, {**ranges, dim: _Range(first, end, size, ragged)})

    def _lookup(self, tile: SSAValue, point: Point) -> Index:
        wide = scalars.cast(self._w, self._load(self._tiles[tile], point), format_of(tile), "int64")
        return Index.of(self._w.pure(f"arith.index_cast {wide} : i64 to index", "entry"))

    def _element(self, tile: _Tile, indices: Sequence[Index]) -> str:
        return f"{tile.memref}[{', '.join(map(self._w.index, indices))}] : {tile.type}"

    def _indices(self, tile: _Tile, point: Point) -> list[Index]:
        if isinstance(tile.op, lt.ViewOp):
            found = {name: self._lookup(x, point) for name, x in tile.op.lookup_tiles.items()}
            point = {**point, **found}
        return [_at(x, point) - at for x, at in zip(tile.positions, tile.origins, strict=True)]

    def _load(self, tile: _Tile, point: Point) -> str:
        return self._load_at(tile, self._indices(tile, point))

    def _load_at(self, tile: _Tile, indices: Sequence[Index]) -> str:
        w, op, extents = self._w, tile.op, self._nest.extents
        tests = []
        if isinstance(op, lt.ViewOp) and (op.fill is not None or op.lookups):
            for index, at, size in zip(op.indices, indices, op.shape.data, strict=True):
                low, high = index.range(extents) if index.variables <= set(extents) else (-1, size)
                if low < 0 or high >= size:  # unsigned, so one test covers both ends
                    tests.append(w.pure(f"arith.cmpi ult, {w.index(at)}, {w.index(size)} : index"))
        load = f"memref.load {self._element(tile, indices)}"
        if not tests:
            return w.define(load)
        assert isinstance(op, lt.ViewOp)
        format = format_of(op.result)
        inside = reduce(lambda a, b: w.pure(f"arith.andi {a}, {b} : i1"), tests)
        type = scalar_type(format)
        with w.region(f"{(value := w.name())} = scf.if {inside} -> {type}", ""):
            w.line(f"scf.yield {w.define(load)} : {type}")
        with w.region("} else"):
            if op.fill is None:
                layer = scalars.literal(w, str(self._layer), "int32")
                w.line(f"func.call @report_fault({layer}) : (i32) -> ()")
            fill = scalars.literal(w, op.fill.data if op.fill else "0", format)
            w.line(f"scf.yield {fill} : {type}")
        return value

    def _store(self, value: str, tile: _Tile, point: Point) -> None:
        self._w.line(f"memref.store {value}, {self._element(tile, self._indices(tile, point))}")

    def _copy(self, source: _Tile, target: _Tile, ranges: Ranges) -> None:
        indices = source.op.indices
        overlaps = any(len(index.terms) > 1 for index in indices)
        staged = isinstance(source.op, lt.ViewOp) and isinstance(target.op, lt.BufferOp)
        if not (
            overlaps
            and staged
            and indices == target.op.indices
            and all(index.is_linear for index in indices)
        ):
            with self._points(self._dims(target, [source]), ranges) as point:
                self._store(self._load(source, point), target, point)
            return
        # Windows overlap, so the loops run over the box that they cover.
        with ExitStack() as loops:
            box = []
            for position in target.positions:
                first = last = Index()
                for dim, c in position.terms:
                    ends = ranges[str(dim)].start * c, (ranges[str(dim)].stop - 1) * c
                    first, last = first + ends[c < 0], last + ends[c > 0]
                box.append(loops.enter_context(self._loop("at", first, last + 1)))
            there = [at * _scale(x) + x.constant for at, x in zip(box, indices, strict=True)]
            value = self._load_at(source, there)
            here = [at - origin for at, origin in zip(box, target.origins, strict=True)]
            self._w.line(f"memref.store {value}, {self._element(target, here)}")

    def _accumulate(self, op: lt.AccumulateOp, ranges: Ranges) -> None:
        w, tile = self._w, self._tiles[op.accumulator]

        def start() -> None:
            with self._points(self._dims(tile, []), ranges) as point:
                initial = scalars.literal(w, op.initial.data, format_of(op.accumulator))
                self._store(initial, tile, point)

        def all_equal(pairs: Iterable[tuple[Index, Index]]) -> str:
            tests = [w.pure(f"arith.cmpi eq, {w.index(a)}, {w.index(b)} : index") for a, b in pairs]
            return reduce(lambda a, b: w.pure(f"arith.andi {a}, {b} : i1"), tests)

        spans = [(ranges[d], self._whole[d]) for d in self._nest.reduced]
        split = [(part, whole) for part, whole in spans if part != whole]
        if not split:
            start()
            self._block(op.body.block, ranges)
            self._block(op.epilogue.block, ranges)
            return
        partials = self._buffer(tile.op, self._whole, "partials")
        with w.region(f"scf.if {all_equal((a.start, b.start) for a, b in split)}", ""):
            start()
        with w.region("} else"):
            self._copy(partials, tile, ranges)
        self._block(op.body.block, ranges)
        with w.region(f"scf.if {all_equal((a.stop, b.stop) for a, b in split)}", ""):
            self._block(op.epilogue.block, ranges)
        with w.region("} else"):
            self._copy(tile, partials, ranges)

    def _leaf(self, op: lt.ContractOp | lt.ReduceOp | lt.MapOp, ranges: Ranges) -> None:
        w, target, format = self._w, self._tiles[op.target], format_of(op.target)
        sources = [self._tiles[x] for x in op.inputs]
        with self._points(self._dims(target, sources), ranges) as point:
            values = [self._load(x, point) for x in sources]
            if isinstance(op, lt.MapOp):
                self._store(scalars.inline(w, to_body(op.body), values), target, point)
                return
            wide, pairs = working_format(format), zip(values, op.inputs, strict=True)
            terms = [scalars.cast(w, value, format_of(x), wide) for value, x in pairs]
            old = scalars.cast(w, self._load(target, point), format, wide)
            if isinstance(op, lt.ContractOp):
                new = scalars.apply(w, "add", [old, scalars.apply(w, "mul", terms, wide)], wide)
            else:
                new = scalars.apply(w, op.function.data, [old, *terms], wide)
            self._store(scalars.cast(w, new, wide, format), target, point)
