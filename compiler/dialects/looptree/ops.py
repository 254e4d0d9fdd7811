"""The nests of `looptree`, with their tiles, loops and copies.

A nest declares named dimensions. At any point inside it, each has a current range: all of it at
first, and then the tile of each enclosing loop over it. Buffers, copies and leaves act on the
current ranges, so a loop's step is the only place where a tile size is written.
"""

import re
from abc import ABC
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import ClassVar, NamedTuple

from xdsl import irdl
from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.traits import HasParent, IsTerminator, NoTerminator

from accc.dialects.attributes import (
    IntAttr,
    IntsAttr,
    NumberAttr,
    WordAttr,
    WordsAttr,
    format_of,
    shape_of,
)
from accc.dialects.index import Index
from accc.dialects.looptree.attributes import (
    AccessAttr,
    DimsAttr,
    ParetoSetsAttr,
    TileType,
)
from accc.dialects.nn.scalar import verify_number
from accc.dialects.syntax import ClauseOp, require
from accc.runtime.formats import INTEGERS
from accc.runtime.integers import ceil_div

LOOP_KINDS = ("sequential", "pipelined", "unrolled", "grid", "thread", "simd", "unit")
PARALLEL_KINDS = ("grid", "thread", "simd", "unit")


@irdl.irdl_op_definition
class NestOp(ClauseOp):
    """A loop nest that computes tensors.

    `ordered` forbids reordering the reduction. On a GPU, `threads` is the size of a block,
    `blocks_per_sm` how many blocks must fit one multiprocessor, and `lanes` the width of an OpenCL
    kernel's vectors. A grid of at most `spread` blocks for each multiprocessor is spread evenly
    over them. `menu` holds Shoehorn's Pareto sets, and `space` the bytes that COSMA left for the
    buffers. On a machine with several cores, a nest may be confined to some `cores`.
    """

    name = "looptree.nest"
    dims = irdl.prop_def(DimsAttr)
    reductions = irdl.opt_prop_def(DimsAttr)
    ordered = irdl.opt_prop_def(UnitAttr)
    threads = irdl.opt_prop_def(IntAttr)
    blocks_per_sm = irdl.opt_prop_def(IntAttr)
    spread = irdl.opt_prop_def(IntAttr)
    lanes = irdl.opt_prop_def(IntAttr)
    cores = irdl.opt_prop_def(IntsAttr)
    menu = irdl.opt_prop_def(ParetoSetsAttr)
    space = irdl.opt_prop_def(IntAttr)
    outputs = irdl.var_result_def(TensorType)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator())
    SYNTAX: ClassVar[str] = (
        "$dims | reduce $reductions | ordered $ordered | threads $threads"
        "| blocks_per_sm $blocks_per_sm | spread $spread | lanes $lanes | cores $cores"
        "| menu $menu | space $space"
    )

    @property
    def reduced(self) -> dict[str, int]:
        return dict(self.reductions.data) if self.reductions else {}

    @property
    def extents(self) -> dict[str, int]:
        return dict(self.dims.data) | self.reduced

    @property
    def views(self) -> list["ViewOp"]:
        return [op for op in self.body.ops if isinstance(op, ViewOp)]

    @property
    def checked_size(self) -> int | None:
        """The length of an axis whose indirect indices must be checked at run time, if any."""
        for view in (x for x in self.views if x.fill is None):
            for index, size in zip(view.indices, view.shape.data, strict=True):
                if index.variables & view.lookup_tiles.keys():
                    return size
        return None

    @property
    def sources(self) -> list[SSAValue]:
        """The tensors that the nest reads, each once."""
        return list(dict.fromkeys(view.source for view in self.views))

    @property
    def tensors(self) -> list[SSAValue]:
        return [*self.sources, *self.outputs]

    def verify_(self) -> None:
        declared = [*self.dims.data, *(self.reductions.data if self.reductions else ())]
        require(len(declared) == len(self.extents), "a dimension is declared twice")
        for name, extent in declared:
            require(re.fullmatch("[a-z][a-z0-9]*", name), f"{name} is not a name for a dimension")
            require(extent > 0, f"the extent of {name} must be positive, not {extent}")
        for name in ("blocks_per_sm", "spread"):
            count = getattr(self, name)
            require(count is None or 0 < count.data <= 32, f"{name} is from 1 to 32 blocks")
        if self.cores is not None:
            cores = self.cores.data
            require(
                min(cores, default=-1) >= 0 and len({*cores}) == len(cores),
                "cores are numbered from 0; name at least one, and each once",
            )
        written = {op.index.data for op in self.body.ops if isinstance(op, OutputOp)}
        require(
            written == set(range(len(self.outputs))), "outputs must name each result, and no other"
        )
        for op in self.walk():
            if isinstance(op, NestedOp):
                op.verify_in(self)


class NestedOp(ClauseOp, ABC):
    """An op that has a meaning inside a nest only. The nest checks it, once all are well formed."""

    def ancestors(self) -> Iterator[Operation]:
        op = self.parent_op()
        while op is not None:
            yield op
            op = op.parent_op()

    @property
    def nest(self) -> NestOp:
        return next(op for op in self.ancestors() if isinstance(op, NestOp))

    @property
    def loops(self) -> list["ForOp"]:
        """The enclosing loops, outermost first."""
        return [op for op in self.ancestors() if isinstance(op, ForOp)][::-1]

    @property
    def tile_sizes(self) -> dict[str, int]:
        """The length of each dimension's range here, at its largest."""
        sizes = self.nest.extents
        for loop in self.loops:
            sizes[loop.dim.data] = min(sizes[loop.dim.data], loop.step.data)
        return sizes

    def verify_(self) -> None:
        inside = any(isinstance(op, NestOp) for op in self.ancestors())
        require(inside, f"{self.name} must be inside a looptree.nest")

    def verify_in(self, nest: NestOp) -> None:
        pass


class TileOp(NestedOp, ABC):
    """An op that defines a tile: an element for each point of the nest."""

    result = irdl.result_def(TileType)

    @property
    def indices(self) -> tuple[Index, ...]:
        raise NotImplementedError

    @property
    def used_dims(self) -> frozenset[str]:
        return frozenset().union(*(index.variables for index in self.indices))

    def verify_in(self, nest: NestOp) -> None:
        for dim in sorted(self.used_dims - set(nest.extents)):
            require(False, f"{dim} is not a dimension of this nest")


def tile_op(value: SSAValue) -> TileOp:
    """The op that defines a tile; for a carried tile, the one that it starts as."""
    while not isinstance(value.owner, TileOp):
        loop = value.owner.parent_op() if isinstance(value, BlockArgument) else value.owner
        require(isinstance(loop, ForOp), "expected a view, an output or a buffer")
        assert isinstance(loop, ForOp)
        value = loop.carried[value.index]  # type: ignore[attr-defined]
    return value.owner


class WindowOp(TileOp, ABC):
    """A tile of a tensor, which is read as a row-major array of `shape`."""

    shape = irdl.prop_def(IntsAttr)
    access = irdl.prop_def(AccessAttr)
    traits = irdl.traits_def(HasParent(NestOp))

    @property
    def tensor(self) -> SSAValue:
        raise NotImplementedError

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.access.data

    def leaves_tensor(self, nest: NestOp) -> bool:
        for index, size in zip(self.indices, self.shape.data, strict=True):
            if index.variables <= set(nest.extents):
                low, high = index.range(nest.extents)
                if low < 0 or high >= size:
                    return True
        return False

    def verify_in(self, nest: NestOp) -> None:
        shape, tensor = self.shape.data, self.tensor
        require(len(shape) == len(self.indices), f"{list(shape)} needs {len(shape)} indices")
        require(
            prod(shape) == prod(shape_of(tensor)) and min(shape, default=1) > 0,
            f"{tensor.type} cannot be seen as {list(shape)}",
        )
        require(format_of(tensor) == format_of(self.result), "a tile has its tensor's format")
        super().verify_in(nest)


@irdl.irdl_op_definition
class ViewOp(WindowOp):
    """Reads a tensor. Outside it, elements are `fill`.

    `where [i] is %t` lets the access use the elements of the integer tile `%t` as the index `i`.
    Without a `fill`, it is an error at run time if one of those leaves the tensor.
    """

    name = "looptree.view"
    source = irdl.operand_def(TensorType)
    fill = irdl.opt_prop_def(NumberAttr)
    indirect = irdl.opt_prop_def(WordsAttr)
    lookups = irdl.var_operand_def(TileType)
    SYNTAX: ClassVar[str] = (
        "$source | as $shape | at $access | fill $fill | where $indirect | is $lookups"
    )

    @property
    def tensor(self) -> SSAValue:
        return self.source

    @property
    def lookup_tiles(self) -> dict[str, SSAValue]:
        return dict(zip(self.indirect.data if self.indirect else (), self.lookups, strict=False))

    @property
    def used_dims(self) -> frozenset[str]:
        direct = super().used_dims - set(self.lookup_tiles)
        return direct.union(*(tile_op(tile).used_dims for tile in self.lookups))

    def verify_in(self, nest: NestOp) -> None:
        names = self.indirect.data if self.indirect else ()
        require(
            len(set(names) - set(nest.extents)) == len(self.lookups) == len(names)
            and all(format_of(tile) in INTEGERS for tile in self.lookups),
            "each indirect index needs a name of its own and an integer tile",
        )
        super().verify_in(nest)
        if self.fill is None:
            require(not self.leaves_tensor(nest), "the view leaves its tensor, so it needs a fill")
        else:
            verify_number(self.fill, format_of(self.result))


@irdl.irdl_op_definition
class OutputOp(WindowOp):
    """Writes the nest's result number `index`."""

    name = "looptree.output"
    index = irdl.prop_def(IntAttr)
    SYNTAX: ClassVar[str] = "$index | as $shape | at $access"

    @property
    def tensor(self) -> SSAValue:
        return self.nest.outputs[self.index.data]

    def verify_in(self, nest: NestOp) -> None:
        super().verify_in(nest)
        require(not self.leaves_tensor(nest), "the output leaves its tensor")
        require(not self.used_dims & set(nest.reduced), "an output cannot use a reduced dimension")


class Part(NamedTuple):
    """The elements from `start` up to `stop` in every `period` of a tensor."""

    period: int
    start: int
    stop: int


def part_of(
    shape: Sequence[int], indices: Sequence[Index], extents: Mapping[str, int]
) -> Part | None:
    """What a view covers, if it leaves out part of just one axis."""
    short = [
        Part(
            prod(shape[axis:]), low * prod(shape[axis + 1 :]), (high + 1) * prod(shape[axis + 1 :])
        )
        for axis, (low, high) in enumerate(index.range(extents) for index in indices)
        if high - low + 1 < shape[axis]
    ]
    return short[0] if len(short) == 1 else None


@irdl.irdl_op_definition
class JoinOp(ClauseOp):
    """A concatenation that moves nothing. Its `parts` share its type and its storage.

    Each is the result of another join, or of a nest that writes only a range of one axis. Together
    they cover one such range, without overlap. The first may be an argument of the function, which
    holds what comes before the others, and whose storage the join then is.
    """

    name = "looptree.join"
    parts = irdl.var_operand_def(TensorType)
    result = irdl.result_def(TensorType)
    SYNTAX: ClassVar[str] = "$parts"

    def verify_(self) -> None:
        require(
            {x.type for x in self.parts} == {self.result.type}, "the parts have the join's type"
        )
        for x in self.parts:
            joins = [use for use in x.uses if isinstance(use.operation, JoinOp)]
            require(len(joins) == 1, "a tensor can be a part of only one join")
        found = sorted(filter(None, map(written_part, self.parts)))
        if found and isinstance(self.parts[0], BlockArgument):
            require(self.parts[0].has_one_use(), "an argument that is joined has no other use")
            found.insert(0, found[0]._replace(start=0, stop=found[0].start))
        require(
            len(found) == len(self.parts)
            and all((a.period, a.stop) == (b.period, b.start) for a, b in pairwise(found)),
            "the parts of a join are results that lie end to end along one axis",
        )
        require(
            join_of(self.result) or (found[0].start, found[-1].stop) == (0, found[0].period),
            "the last join covers its whole tensor",
        )


def join_of(tensor: SSAValue) -> JoinOp | None:
    return next((use.operation for use in tensor.uses if isinstance(use.operation, JoinOp)), None)


def written_part(tensor: SSAValue) -> Part | None:
    """What a nest or a join defines of its result. None if a nest writes all of it."""
    found, pending = list[Part | None](), [tensor]
    while pending:
        x = pending.pop()
        if isinstance(x.owner, JoinOp):
            if isinstance(x.owner.parts[0], BlockArgument):
                return None
            pending += x.owner.parts
        elif isinstance(nest := x.owner, NestOp):
            outputs = (op for op in nest.body.ops if isinstance(op, OutputOp) and op.tensor is x)
            found += [part_of(op.shape.data, op.indices, nest.extents) for op in outputs]
    parts = sorted(filter(None, found))
    return parts[0]._replace(stop=parts[-1].stop) if parts and all(found) else None


class StorageOp(TileOp, ABC):
    """Room for the current ranges: dense `over` dimensions, or for the elements of a view.

    A `circular` buffer keeps what the previous iteration of its loop brought, so a copy into it
    moves only what is new.
    """

    like = irdl.opt_operand_def(TileType)
    over = irdl.opt_prop_def(WordsAttr)
    circular = irdl.opt_prop_def(UnitAttr)

    @property
    def indices(self) -> tuple[Index, ...]:
        if self.like is not None:
            return tile_op(self.like).indices
        return tuple(map(Index.of, self.over.data if self.over else ()))

    def verify_in(self, nest: NestOp) -> None:
        require((self.like is None) != (self.over is None), "a buffer is `like` or `over`")
        if self.like is not None:
            model = self.like.owner
            require(
                isinstance(model, WindowOp) and not model.operands[1:],
                "a buffer can only be `like` an output, or a view without indirect indices",
            )
        require(len(set(self.indices)) == len(self.indices) or self.like, "a dimension is repeated")
        super().verify_in(nest)


@irdl.irdl_op_definition
class BufferOp(StorageOp):
    """A buffer at the memory `level`. Its content starts undefined.

    It is split into `banks` that can be read in the same cycle. In a loop with `stages`, there is
    one such buffer for each stage. A `double` one has two copies, which take turns.
    """

    name = "looptree.buffer"
    level = irdl.prop_def(WordAttr)
    banks = irdl.opt_prop_def(IntAttr)
    double = irdl.opt_prop_def(UnitAttr)
    SYNTAX: ClassVar[str] = (
        "like $like | over $over | in $level | banks $banks | circular $circular | double $double"
    )

    def verify_in(self, nest: NestOp) -> None:
        require(self.banks is None or self.banks.data > 0, "a buffer has at least one bank")
        super().verify_in(nest)


@irdl.irdl_op_definition
class ForOp(NestedOp):
    """Cuts the current range of `dim` into tiles of `step`. The last may be shorter.

    `from` and `to` narrow the range to bounds that are read from tiles. `carry` passes tiles from
    one iteration to the next. A `pipelined` loop has `stages` iterations in flight. The loop skips
    a tile in which one of the indices after `where` is negative at every point.
    """

    name = "looptree.for"
    dim = irdl.prop_def(WordAttr)
    step = irdl.prop_def(IntAttr)
    kind = irdl.opt_prop_def(WordAttr)
    stages = irdl.opt_prop_def(IntAttr)
    conditions = irdl.opt_prop_def(AccessAttr)
    lower = irdl.opt_operand_def(TileType)
    upper = irdl.opt_operand_def(TileType)
    carried = irdl.var_operand_def(TileType)
    finals = irdl.var_result_def(TileType)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator())
    irdl_options = (irdl.AttrSizedOperandSegments(as_property=True),)
    SYNTAX: ClassVar[str] = (
        "$dim | from $lower | to $upper | step $step | as $kind | stages $stages | carry $carried"
        "| where $conditions"
    )

    @property
    def kind_name(self) -> str:
        return self.kind.data if self.kind else "sequential"

    @property
    def trips(self) -> int:
        """How often the body runs, at most."""
        return ceil_div(self.tile_sizes[self.dim.data], self.step.data)

    def verify_in(self, nest: NestOp) -> None:
        dim, kind = self.dim.data, self.kind_name
        require(dim in nest.extents, f"{dim} is not a dimension of this nest")
        require(self.step.data > 0, f"the step must be positive, not {self.step.data}")
        require(kind in LOOP_KINDS, f"a loop is {', '.join(LOOP_KINDS)}; not {kind}")
        require(
            self.stages is None or (kind == "pipelined" and self.stages.data > 0),
            "only a pipelined loop has stages, and it has at least one",
        )
        require(
            not (nest.ordered and dim in nest.reduced and kind in PARALLEL_KINDS),
            f"the reduction over {dim} is ordered, so it cannot run in parallel",
        )
        for bound in filter(None, (self.lower, self.upper)):
            require(
                format_of(bound) in INTEGERS
                and all(self.tile_sizes[d] == 1 for d in tile_op(bound).used_dims),
                "a loop bound must be a single integer here",
            )
        for index in self.conditions.data if self.conditions else ():
            require(
                index.is_linear and dim in index.variables <= nest.extents.keys(),
                f"a condition of this loop is linear in the nest's dimensions, and uses {dim}",
            )
            require(kind not in PARALLEL_KINDS, "a parallel loop cannot skip tiles")
        last = self.body.block.last_op
        passed = last.operand_types if isinstance(last, YieldOp) else ()
        types = (self.carried.types, self.body.block.arg_types, passed, self.result_types)
        require(len(set(map(tuple, types))) == 1, "carried tiles must be passed on, and returned")
        require(
            not self.carried or kind not in ("grid", "thread", "simd"),
            "a parallel loop cannot carry",
        )


@irdl.irdl_op_definition
class YieldOp(NestedOp):
    """The tiles that a loop carries into its next iteration."""

    name = "looptree.yield"
    tiles = irdl.var_operand_def(TileType)
    traits = irdl.traits_def(IsTerminator(), HasParent(ForOp))
    SYNTAX: ClassVar[str] = "$tiles"


def dims_used_by(tiles: Sequence[SSAValue]) -> frozenset[str]:
    return frozenset().union(*(tile_op(tile).used_dims for tile in tiles))


def verify_write(
    op: NestedOp, target: SSAValue, sources: Sequence[SSAValue], reduces: bool
) -> None:
    """Check that an op writes a writable tile, and one value to each element unless it reduces."""
    written = tile_op(target)
    require(not isinstance(written, ViewOp), "a view cannot be written")
    dropped = dims_used_by(sources) - written.used_dims
    for dim in sorted(dropped - (set(op.nest.reduced) if reduces else set())):
        require(op.tile_sizes[dim] == 1, f"the target does not use {dim}, which a source uses")
    if (reduces or target in sources) and any(len(x.terms) > 1 for x in written.indices):
        # Neighbouring iterations of a parallel loop count too, unless each has its own buffer.
        sizes = op.nest.extents if isinstance(written, OutputOp) else written.tile_sizes
        require(
            not any(_overlaps(index, sizes) for index in written.indices),
            "several points share an element of this target, so it cannot be updated in place",
        )


def _overlaps(index: Index, sizes: Mapping[str, int]) -> bool:
    """Whether two points of these ranges have the same linear index, as in `p + r`."""
    span = 0
    terms = [(abs(c), sizes[dim]) for dim, c in index.terms if isinstance(dim, str)]
    for coefficient, size in sorted(x for x in terms if x[1] > 1):
        if coefficient <= span:
            return True
        span += coefficient * (size - 1)
    return False


class TransferOp(NestedOp, ABC):
    """Moves the elements of the current ranges."""

    source = irdl.operand_def(TileType)
    target = irdl.operand_def(TileType)

    def verify_in(self, nest: NestOp) -> None:
        require(self.source.type == self.target.type, "a copy keeps the format; map converts")
        verify_write(self, self.target, [self.source], False)


@irdl.irdl_op_definition
class CopyOp(TransferOp):
    """A copy. An `async` one may be started ahead by its pipelined loop."""

    name = "looptree.copy"
    asynchronous = irdl.opt_prop_def(UnitAttr)
    SYNTAX: ClassVar[str] = "$source | to $target | async $asynchronous"


@irdl.irdl_op_definition
class AccumulateOp(NestedOp):
    """A reduction into `accumulator`, which starts as `initial`.

    The second region runs once the reduction is complete. If loops over reduced dimensions enclose
    this op, partial results survive from one visit to the next: spilled off chip, or combined
    between the blocks of a grid.
    """

    name = "looptree.accumulate"
    accumulator = irdl.operand_def(TileType)
    initial = irdl.prop_def(NumberAttr)
    body = irdl.region_def("single_block")
    epilogue = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator())
    SYNTAX: ClassVar[str] = "$accumulator | from $initial"
    REGION_SEPARATOR: ClassVar[str] = "then"

    def verify_in(self, nest: NestOp) -> None:
        verify_number(self.initial, format_of(self.accumulator))
        verify_write(self, self.accumulator, [], False)
        for op in self.epilogue.walk():
            if isinstance(op, ForOp):
                dim = op.dim.data
                require(dim not in nest.reduced, f"the reduction over {dim} is already complete")


@irdl.irdl_op_definition
class BarrierOp(NestedOp):
    """All threads of a block finish what comes before this, copies included."""

    name = "looptree.barrier"

    def verify_in(self, nest: NestOp) -> None:
        divergent = any(loop.kind_name == "thread" for loop in self.loops)
        require(not divergent, "a barrier cannot be inside a thread loop")
