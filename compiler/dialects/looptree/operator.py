"""An untiled nest as plain data, and a builder of nests. Tiling passes read one and build anew."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects.attributes import element_type, format_of
from accc.dialects.index import Extents, Index, unflatten
from accc.dialects.nn.scalar import to_body, to_region
from accc.dialects.program import describe
from accc.runtime.formats import identity
from accc.runtime.records import Records
from accc.runtime.scalar import Body, BodyBuilder, Step

Op = TypeVar("Op", bound=Operation)

MAC = "mac"
ATTEND = "attend"
# The memory level of an untiled nest's accumulator.
UNPLACED = "unplaced"


@dataclass(frozen=True)
class Access:
    """How a nest sees a tensor. `source` is None for its output."""

    source: SSAValue | None
    shape: tuple[int, ...]
    indices: tuple[Index, ...]
    fill: str | None = None
    lookups: tuple[tuple[str, "Access"], ...] = ()

    @property
    def format(self) -> str:
        assert self.source is not None
        return format_of(self.source)

    @property
    def dims(self) -> frozenset[str]:
        direct = frozenset().union(*(index.variables for index in self.indices))
        return (direct - dict(self.lookups).keys()).union(*(a.dims for _, a in self.lookups))

    def substitute(self, values: Mapping[str, Index], extents: Extents) -> "Access":
        return replace(
            self,
            indices=tuple(index.substitute(values, extents) for index in self.indices),
            lookups=tuple((name, a.substitute(values, extents)) for name, a in self.lookups),
        )

    def permuted(self, axes: Sequence[int]) -> "Access":
        shape, indices = (self.shape[i] for i in axes), (self.indices[i] for i in axes)
        return replace(self, shape=tuple(shape), indices=tuple(indices))


@dataclass(frozen=True)
class Softmax:
    """What stands between attention's two contractions. See `looptree.attend`."""

    scores: Body
    conditions: tuple[Index, ...]
    empty: str


@dataclass(frozen=True)
class Prologue:
    """A reduction takes `body(first input, *operands)` in place of that input."""

    body: Body
    operands: tuple[Access, ...]


@dataclass(frozen=True)
class Operator:
    """`output = body(reduction of inputs, *epilogue_operands)`. Without `function`, none reduces.

    `function` is `MAC` for the sum of products of two inputs, or `ATTEND` for attention with its
    `softmax`. Any other folds a single input.
    """

    dims: Mapping[str, int]
    reductions: Mapping[str, int]
    function: str | None
    inputs: tuple[Access, ...]
    epilogue_operands: tuple[Access, ...]
    body: Body
    output: Access
    result_type: Attribute
    location: LocationAttr
    attributes: Mapping[str, Attribute]
    ordered: bool = False
    softmax: Softmax | None = None
    prologue: Prologue | None = None
    records: Records | None = None

    @property
    def prologue_operands(self) -> tuple[Access, ...]:
        return self.prologue.operands if self.prologue else ()

    @property
    def extents(self) -> dict[str, int]:
        return {**self.dims, **self.reductions}

    @property
    def accumulator(self) -> str:
        return self.body.arguments[0]

    @property
    def is_copy(self) -> bool:
        return self.function is None and self.body.is_identity

    def map_accesses(self, change: Callable[[Access], Access]) -> "Operator":
        inputs, epilogue_operands = (
            tuple(map(change, self.inputs)),
            tuple(map(change, self.epilogue_operands)),
        )
        operands = tuple(map(change, self.prologue_operands))
        return replace(
            self,
            inputs=inputs,
            epilogue_operands=epilogue_operands,
            output=change(self.output),
            prologue=self.prologue and replace(self.prologue, operands=operands),
        )

    def reindexed(
        self, dims: Mapping[str, int], reductions: Mapping[str, int], old: Mapping[str, Index]
    ) -> "Operator":
        """The same operator over new dimensions, in terms of which `old` gives the present ones."""
        extents, softmax = {**dims, **reductions}, self.softmax
        if softmax:
            conditions = tuple(x.substitute(old, extents) for x in softmax.conditions)
            softmax = replace(softmax, conditions=conditions)
        changed = self.map_accesses(lambda access: access.substitute(old, extents))
        return replace(changed, dims=dims, reductions=reductions, softmax=softmax)

    def with_addend(self, term: Access) -> "Operator":
        """The same reduction, whose epilogue first adds `term` to the sum."""
        body, last = BodyBuilder([*self.body.arguments, term.format]), len(self.body.arguments)
        result = body.inline(self.body, [body.apply("add", 0, last), *range(1, last)])
        operands = (*self.epilogue_operands, term)
        return replace(self, epilogue_operands=operands, body=body.finish(result))

    def without_unit_dims(self) -> "Operator":
        """Attention keeps the dimensions whose names are their roles."""
        kept = set("ijde" if self.softmax else "")
        dropped = {dim: Index() for dim, n in self.extents.items() if n == 1 and dim not in kept}
        dims, reductions = (
            {dim: extent for dim, extent in group.items() if dim not in dropped}
            for group in (self.dims, self.reductions)
        )
        return self.reindexed(dims, reductions, dropped)


def access_of(tile: SSAValue) -> Access:
    op = tile.owner
    assert isinstance(op, lt.WindowOp)
    if not isinstance(op, lt.ViewOp):
        return Access(None, op.shape.data, op.indices)
    lookups = tuple((name, access_of(value)) for name, value in op.lookup_tiles.items())
    return Access(op.source, op.shape.data, op.indices, op.fill.data if op.fill else None, lookups)


def read_operator(nest: Operation) -> Operator | None:
    """The operator of a nest that is as `build_untiled` makes it, or else None."""
    if not isinstance(nest, lt.NestOp) or len(nest.outputs) != 1:
        return None
    function: str | None = None
    inputs: Sequence[SSAValue] = ()
    softmax = prologue = records = None
    match [op for op in nest.body.ops if not isinstance(op, lt.WindowOp)]:
        case [lt.MapOp() as last] if nest.threads is None:
            epilogue_operands = list(last.inputs)
        case [lt.BufferOp() as buffer, lt.AccumulateOp() as outer] if buffer.level.data == UNPLACED:
            work = list(outer.body.ops)
            match work:
                case [lt.BufferOp() as changed, lt.MapOp() as first, lt.LeafOp() as main] if (
                    first.inputs and main.inputs[:1] == (first.target,) == (changed.result,)
                ):
                    prologue, work = first, [main]
            match work, list(outer.epilogue.ops):
                case [lt.ContractOp() | lt.ReduceOp() | lt.AttendOp() as leaf], [
                    lt.MapOp() as last
                ]:
                    function = leaf.function.data if isinstance(leaf, lt.ReduceOp) else MAC
                    if isinstance(leaf, lt.ContractOp) and leaf.widens:
                        records = leaf.widens.data
                    if isinstance(leaf, lt.AttendOp):
                        conditions = leaf.conditions.data if leaf.conditions else ()
                        function = ATTEND
                        softmax = Softmax(to_body(leaf.body), conditions, leaf.empty.data)
                    inputs, epilogue_operands = leaf.inputs, list(last.inputs[1:])
                    if buffer.result not in last.inputs[:1] or outer.initial.data != _initial(
                        function, format_of(buffer.result)
                    ):
                        return None
                case _:
                    return None
        case _:
            return None
    extras = prologue.inputs[1:] if prologue else ()
    inputs = [prologue.inputs[0], *inputs[1:]] if prologue else inputs
    if not all(isinstance(x.owner, lt.ViewOp) for x in (*inputs, *extras, *epilogue_operands)):
        return None
    return Operator(
        dict(nest.dims.data),
        nest.reduced,
        function,
        tuple(map(access_of, inputs)),
        tuple(map(access_of, epilogue_operands)),
        to_body(last.body),
        access_of(last.target),
        nest.outputs[0].type,
        nest.location,
        dict(nest.attributes),
        nest.ordered is not None,
        softmax,
        Prologue(to_body(prologue.body), tuple(map(access_of, extras))) if prologue else None,
        records,
    )


def _initial(function: str, format: str) -> str:
    function = "add" if function in (MAC, ATTEND) else function
    return Step.constant(identity(function, format), format).literal


def initial_value(operator: Operator) -> str:
    """The literal from which its reduction starts."""
    assert operator.function is not None
    return _initial(operator.function, operator.accumulator)


class NestBuilder:
    """Builds the nest of an operator, whose views exist from the start, op by op."""

    def __init__(self, operator: Operator, threads: int | None = None) -> None:
        self.operator = operator
        self._block = Block()
        self.nest = lt.NestOp.make(
            [operator.result_type],
            [Region(self._block)],
            dims=list(operator.dims.items()),
            reductions=list(operator.reductions.items()) or None,
            ordered=operator.ordered,
            threads=threads,
        )
        self.nest.location = operator.location
        self.nest.attributes.update(operator.attributes)
        hints = ("qkv" if operator.softmax else "ab").ljust(len(operator.inputs), "x")
        self.inputs = list(map(self._view, operator.inputs, hints))
        self.prologue_operands = [self._view(access, "x") for access in operator.prologue_operands]
        self._owes_prologue = operator.prologue is not None
        self.epilogue_operands = [self._view(access, "x") for access in operator.epilogue_operands]
        shape, access = operator.output.shape, operator.output.indices
        format = format_of(operator.result_type)
        self.output = self._tile(lt.OutputOp, format, "out", index=0, shape=shape, access=access)

    def add(self, op: Op) -> Op:
        self._block.add_op(op)
        return op

    def _tile(self, kind: type[lt.TileOp], format: str, hint: str, **fields: Any) -> SSAValue:
        tile = self.add(kind.make([lt.TileType(element_type(format))], **fields)).result
        tile.name_hint = hint
        return tile

    def _view(self, access: Access, hint: str) -> SSAValue:
        return self._tile(
            lt.ViewOp,
            access.format,
            hint,
            lookups=[self._view(lookup, name) for name, lookup in access.lookups],
            indirect=[name for name, _ in access.lookups] or None,
            source=access.source,
            shape=access.shape,
            access=access.indices,
            fill=access.fill,
        )

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self._block = self._block, region.block
        yield
        self._block = outer

    def loop(
        self,
        dim: str,
        step: int,
        kind: str | None = None,
        stages: int | None = None,
        conditions: Sequence[Index] = (),
    ) -> Any:
        """A context in which ops go into a new loop."""
        fields = {"dim": dim, "step": step, "kind": kind, "stages": stages}
        op = lt.ForOp.make((), [Region(Block())], **fields, conditions=conditions or None)
        return self.inside(self.add(op).body)

    @contextmanager
    def loops(self, steps: Iterable[tuple[str, int]], kind: str | None = None) -> Iterator[None]:
        """A new loop for each dimension and step, from the outermost in."""
        with ExitStack() as scopes:
            for dim, step in steps:
                scopes.enter_context(self.loop(dim, step, kind))
            yield

    def buffer(self, over: Sequence[str], level: str, format: str, hint: str) -> SSAValue:
        return self._tile(lt.BufferOp, format, hint, over=list(over), level=level)

    def buffer_like(
        self, tile: SSAValue, level: str, circular: bool = False, format: str = "", hint: str = ""
    ) -> SSAValue:
        format, hint = format or format_of(tile), hint or f"{tile.name_hint}_tile"
        return self._tile(lt.BufferOp, format, hint, like=tile, level=level, circular=circular)

    def copy(self, source: SSAValue, target: SSAValue, asynchronous: bool = False) -> SSAValue:
        self.add(lt.CopyOp.make(source=source, target=target, asynchronous=asynchronous))
        return target

    def accumulate(self, accumulator: SSAValue) -> lt.AccumulateOp:
        assert self.operator.function is not None
        initial = _initial(self.operator.function, format_of(accumulator))
        regions = [Region(Block()), Region(Block())]
        return self.add(lt.AccumulateOp.make((), regions, accumulator=accumulator, initial=initial))

    def leaf(self, inputs: Sequence[SSAValue], target: SSAValue, unit: str | None = None) -> None:
        function = self.operator.function
        if self._owes_prologue:
            raise PassFailedException(
                f"in {describe(self.nest)}: this kernel cannot have a prologue"
            )
        if function == MAC:
            self.add(
                lt.ContractOp.make(
                    inputs=inputs, target=target, unit=unit, widens=self.operator.records
                )
            )
        elif softmax := self.operator.softmax:
            fields = {"conditions": softmax.conditions or None, "empty": softmax.empty}
            regions = [to_region(softmax.scores)]
            self.add(lt.AttendOp.make((), regions, inputs=inputs, target=target, **fields))
        else:
            self.add(lt.ReduceOp.make(function=function, inputs=inputs, target=target))

    def prologue(self, inputs: Sequence[SSAValue], target: SSAValue) -> SSAValue:
        assert self.operator.prologue is not None
        regions, self._owes_prologue = [to_region(self.operator.prologue.body)], False
        return self.add(lt.MapOp.make((), regions, inputs=inputs, target=target)).target

    def map(self, inputs: Sequence[SSAValue], target: SSAValue) -> None:
        self.add(lt.MapOp.make((), [to_region(self.operator.body)], inputs=inputs, target=target))


def build_untiled(operator: Operator) -> lt.NestOp:
    """A nest without loops, in which one leaf covers the whole of every dimension."""
    b = NestBuilder(operator)
    if operator.function is None:
        b.map(b.epilogue_operands, b.output)
        return b.nest
    accumulator = b.buffer(list(operator.dims), UNPLACED, operator.accumulator, "acc")
    reduction = b.accumulate(accumulator)
    with b.inside(reduction.body):
        first, *others = b.inputs
        if prologue := operator.prologue:
            tiles = [first, *b.prologue_operands]
            used = [x for x in operator.extents if any(x in lt.tile_op(y).used_dims for y in tiles)]
            first = b.prologue(tiles, b.buffer(used, UNPLACED, prologue.body.result, "changed"))
        b.leaf([first, *others], accumulator)
    with b.inside(reduction.epilogue):
        b.map([accumulator, *b.epilogue_operands], b.output)
    return b.nest


def fused_dims(
    operator: Operator, dims: Mapping[str, Sequence[str]], reductions: Mapping[str, Sequence[str]]
) -> Operator:
    """The operator with each group of dimensions as one, the last of a group varying fastest."""
    groups, old = {**dims, **reductions}, operator.extents
    extents = {name: prod(old[dim] for dim in group) for name, group in groups.items()}
    values: dict[str, Index] = {}
    for name, group in groups.items():
        digits = unflatten(Index.of(name), [old[dim] for dim in group], extents)
        values.update(zip(group, digits, strict=True))
    new_dims, new_reductions = ({name: extents[name] for name in x} for x in (dims, reductions))
    return operator.reindexed(new_dims, new_reductions, values)


def in_registers(b: NestBuilder, tile: SSAValue) -> SSAValue:
    return b.copy(tile, register_buffer(b, tile))


def register_buffer(b: NestBuilder, tile: SSAValue) -> SSAValue:
    over = [dim for dim in b.operator.extents if dim in lt.tile_op(tile).used_dims]
    return b.buffer(over, "registers", format_of(tile), f"{tile.name_hint}_reg")
