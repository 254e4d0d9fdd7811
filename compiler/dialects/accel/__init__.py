"""The `accel` dialect: scratchpad addresses, DMA and invocations of an accelerator.

Inside a nest, `looptree` keeps the loops and views, which stay rolled until emission.
"""

from abc import ABC
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from xdsl import irdl
from xdsl.dialects.builtin import StringAttr, TensorType, UnitAttr
from xdsl.ir import Attribute, Block, Dialect, Operation, SSAValue
from xdsl.parser import AttrParser
from xdsl.traits import NoTerminator

from accc.dialects import looptree as lt
from accc.dialects import nn
from accc.dialects.accel import calls
from accc.dialects.attributes import (
    Compact,
    IntAttr,
    IntsAttr,
    NumberAttr,
    WordAttr,
    WordsAttr,
    bytes_of,
    element_type,
    format_of,
    shape_of,
    tensor_type,
)
from accc.dialects.index import Index
from accc.dialects.looptree.attributes import AccessAttr
from accc.dialects.looptree.leaves import verify_records
from accc.dialects.looptree.ops import verify_write
from accc.dialects.nn.scalar import verify_body, verify_number
from accc.dialects.syntax import ClauseOp, require
from accc.runtime.npu.hardware import FLASH, LOAD, MOVERS, STORE, VECTOR
from accc.runtime.npu.model import unit_of
from accc.runtime.scalar import REDUCTIONS

# The memories of the whole chip. The first stands in for either of the others, if that is missing.
LEVELS = SCRATCHPAD, WEIGHTS, ACCUMULATORS = "scratchpad", "weights", "accumulators"


@irdl.irdl_attr_definition
class ResidentAttr(Compact[int]):
    """The encoding of a tensor that lies whole in the scratchpad, from this byte on."""

    name = "accel.at"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False, allow_negative=False)

    def bare(self) -> str:
        return str(self.data)


class Band(NamedTuple):
    address: int | None
    depth: int = 0


@irdl.irdl_attr_definition
class BandAttr(Compact[Band]):
    """The encoding of a tensor of which only a band of rows exists at a time, from this byte on.

    The nest that makes it and the one that reads it are fused. Each ends in one loop, and the
    producer's runs only as far ahead as the consumer's next iteration needs.

    With `lockstep N`, several nests may read it. They and the producer all end in the same N loops,
    one inside the other, and take turns in each iteration. The band is the tile of those loops.
    """

    name = "accel.band"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Band:
        placed = not parser.parse_optional_keyword("unplaced")
        address = ResidentAttr.parse_bare(parser) if placed else None
        if parser.parse_optional_keyword("lockstep"):
            return Band(address, ResidentAttr.parse_bare(parser))
        return Band(address)

    def bare(self) -> str:
        address, depth = self.data
        return f"{'unplaced' if address is None else address}{f' lockstep {depth}' * bool(depth)}"


@irdl.irdl_attr_definition
class OrderAttr(Compact[tuple[int, ...]]):
    """The encoding of a tensor whose axes lie in DRAM in this order, the slowest first."""

    name = "accel.order"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[int, ...]:
        order = IntsAttr.parse_bare(parser)
        if sorted(order) != list(range(len(order))):
            parser.raise_error("an order names each axis once")
        return order

    def bare(self) -> str:
        return str(list(self.data))


def order_of(tensor: SSAValue) -> tuple[int, ...] | None:
    encoding = tensor.type.encoding if isinstance(tensor.type, TensorType) else None
    return encoding.data if isinstance(encoding, OrderAttr) else None


def band_type(tensor: SSAValue, band: Band) -> TensorType[Attribute]:
    return TensorType(element_type(format_of(tensor)), shape_of(tensor), BandAttr(band))


def band_of(tensor: SSAValue) -> Band | None:
    encoding = tensor.type.encoding if isinstance(tensor.type, TensorType) else None
    return encoding.data if isinstance(encoding, BandAttr) else None


def is_band(tensor: SSAValue) -> bool:
    return band_of(tensor) is not None


def chain_of(nest: lt.NestOp, joins: Callable[[SSAValue], bool] = is_band) -> list[lt.NestOp]:
    """The nests that are fused into this one and then itself, in the order of their turns."""
    found: dict[lt.NestOp, None] = {}

    def visit(member: lt.NestOp) -> None:
        for x in member.sources:
            if joins(x) and isinstance(x.owner, lt.NestOp) and x.owner not in found:
                visit(x.owner)
        found[member] = None

    visit(nest)
    return list(found)


def chain_tensors(chain: Sequence[lt.NestOp]) -> list[SSAValue]:
    """What fused nests read from outside, each once, and then the results of the last."""
    sources = dict.fromkeys(x for nest in chain for x in nest.sources if x.owner not in chain)
    return [*sources, *chain[-1].outputs]


def resident_type(tensor: SSAValue, address: int) -> TensorType[Attribute]:
    return TensorType(element_type(format_of(tensor)), shape_of(tensor), ResidentAttr(address))


def resident_address(tensor: SSAValue) -> int | None:
    encoding = tensor.type.encoding if isinstance(tensor.type, TensorType) else None
    return encoding.data if isinstance(encoding, ResidentAttr) else None


def is_on_chip(tile: SSAValue) -> bool:
    op = lt.tile_op(tile)
    if isinstance(op, lt.WindowOp):
        return resident_address(op.tensor) is not None or is_band(op.tensor)
    return not isinstance(op, PartialsOp)


def is_packable(view: lt.ViewOp) -> bool:
    """Whether a view is a weight's only one, and gives each axis a dimension of its own."""
    if not (isinstance(view.source.owner, nn.WeightOp) and view.source.has_one_use()):
        return False
    pairs = zip(view.indices, view.shape.data, strict=True)
    walked = [(index.variable, size) for index, size in pairs if size > 1 or index != Index()]
    return len(dict(walked)) == len(walked) and dict(walked).items() <= view.nest.extents.items()


def tensors_read(op: Operation) -> list[SSAValue]:
    """A nest is not done with the sources of those that are fused into it until it ends."""
    if isinstance(op, lt.NestOp):
        return list(dict.fromkeys(x for nest in chain_of(op) for x in nest.sources))
    return list(dict.fromkeys(op.operands))


def live_residents(block: Block) -> Iterator[tuple[Operation, list[SSAValue]]]:
    """Each op of a function, with the tensors that occupy the scratchpad while it runs."""
    last_use = {tensor: op for op in block.ops for tensor in tensors_read(op)}
    live: list[SSAValue] = []
    for op in block.ops:
        live = live + [x for x in op.results if resident_address(x) is not None]
        yield op, live
        live = [x for x in live if last_use.get(x, op) is not op]


class CommandOp(ClauseOp, ABC):
    """An op that issues commands to one unit, which runs them in order and beside the others.

    A command waits for the last earlier command of each op that it comes `after`. Of an op after
    `lagging`, it waits only for those that came before the last visit of its double buffer began,
    since later ones use the other copy.
    """

    label = irdl.opt_prop_def(WordAttr)
    after = irdl.opt_prop_def(WordsAttr)
    lagging = irdl.opt_prop_def(WordsAttr)

    @property
    def unit(self) -> str:
        raise NotImplementedError


_ORDERING = "| as $label | after $after | lagging $lagging"


class MoveOp(CommandOp, ABC):
    source = irdl.operand_def(TensorType)
    result = irdl.result_def(TensorType)
    engine = irdl.opt_prop_def(WordAttr)
    SYNTAX: ClassVar[str] = "$source | on $engine" + _ORDERING

    @property
    def unit(self) -> str:
        usual = STORE if resident_address(self.result) is None else LOAD
        return self.engine.data if self.engine else usual

    def verify_move(self, on_chip: SSAValue, off_chip: SSAValue) -> None:
        require(not self.engine or self.unit == FLASH, f"a whole tensor moves only `on` {FLASH}")
        require(
            resident_address(on_chip) is not None and resident_address(off_chip) is None,
            "a fetch goes from DRAM to an #accel.at tensor, and a spill the other way",
        )
        require(not is_band(off_chip), "a band never exists whole, so it cannot be moved")
        require(
            (shape_of(on_chip), format_of(on_chip)) == (shape_of(off_chip), format_of(off_chip)),
            f"{self.name} keeps the shape and format",
        )


@irdl.irdl_op_definition
class FetchOp(MoveOp):
    """Brings a whole tensor from DRAM into the scratchpad; or `on flash`, from there."""

    name = "accel.fetch"

    def verify_(self) -> None:
        self.verify_move(self.result, self.source)


@irdl.irdl_op_definition
class SpillOp(MoveOp):
    """Writes a whole tensor from the scratchpad to DRAM."""

    name = "accel.spill"

    def verify_(self) -> None:
        self.verify_move(self.source, self.result)


@irdl.irdl_op_definition
class JoinOp(ClauseOp):
    """A concatenation that moves nothing: its `parts` lie end to end in DRAM, as the result."""

    name = "accel.join"
    parts = irdl.var_operand_def(TensorType)
    result = irdl.result_def(TensorType)
    SYNTAX: ClassVar[str] = "$parts"

    def verify_(self) -> None:
        for x in (*self.parts, self.result):
            plain = x.type == tensor_type(shape_of(x), format_of(self.result))
            require(plain, "a join's tensors lie in DRAM, row-major, and have one format")
        for x in self.parts:
            joins = sum(isinstance(use.operation, JoinOp) for use in x.uses)
            made = isinstance(x.owner, lt.NestOp | SpillOp | JoinOp)
            require(made and joins == 1, "a part is a result of the accelerator, in one join only")
        require(sum(map(bytes_of, self.parts)) == bytes_of(self.result), "the parts fill the join")


def home_of(tensor: SSAValue) -> tuple[SSAValue, int]:
    """The tensor in whose bytes of DRAM this one lies, and from which byte on."""
    start = 0
    while isinstance(tensor.owner, nn.ReshapeOp):
        tensor = tensor.owner.input
    while use := next((x for x in tensor.uses if isinstance(x.operation, JoinOp)), None):
        start += sum(map(bytes_of, use.operation.operands[: use.index]))
        tensor = use.operation.results[0]
    return tensor, start


@irdl.irdl_op_definition
class BufferOp(lt.StorageOp):
    """A buffer in the scratchpad, or in another `memory` on chip.

    `offset` counts bytes, and is absent until it is placed. A `double` buffer, or one in a
    pipelined loop, gets a `twin` too, at which it lies on every other visit. Each core has its
    own copy of a buffer in one of its levels.
    """

    name = "accel.buffer"
    offset = irdl.opt_prop_def(IntAttr)
    twin = irdl.opt_prop_def(IntAttr)
    memory = irdl.opt_prop_def(WordAttr)
    double = irdl.opt_prop_def(UnitAttr)
    SYNTAX: ClassVar[str] = (
        "like $like | over $over | in $memory | circular $circular | double $double | at $offset"
        "| and $twin"
    )

    @property
    def is_double(self) -> bool:
        stages = (loop.stages.data for loop in self.loops if loop.stages)
        return self.double is not None or (max(stages, default=1) > 1 and self.level in LEVELS)

    @property
    def level(self) -> str:
        return self.memory.data if self.memory else SCRATCHPAD

    def verify_in(self, nest: lt.NestOp) -> None:
        super().verify_in(nest)
        pipelined = self.level in LEVELS and any(
            loop.kind_name == "pipelined" for loop in self.loops
        )
        require(
            self.offset is None or self.twin is not None or not (pipelined or self.double),
            "a double buffer, or a buffer in a pipelined loop has two addresses: `at` one `and` "
            "another",
        )


@irdl.irdl_op_definition
class PartialsOp(lt.StorageOp):
    """Room in DRAM for the partial results of a whole nest."""

    name = "accel.partials"
    SYNTAX: ClassVar[str] = "like $like | over $over"

    def verify_in(self, nest: lt.NestOp) -> None:
        super().verify_in(nest)
        require(self.parent_op() is nest, "partial results are declared outside all loops")


@irdl.irdl_op_definition
class DmaOp(lt.TransferOp, CommandOp):
    """Moves a box of elements into, out of or within the scratchpad. Padding is not moved.

    A `packed` one reads a weight that lies in DRAM tile by tile, each from the start of a burst.
    `on` names its unit, if that is `flash`, or the `fetch` or `drain` of a core's levels.
    """

    name = "accel.dma"
    engine = irdl.opt_prop_def(WordAttr)
    packed = irdl.opt_prop_def(UnitAttr)
    SYNTAX: ClassVar[str] = "$source | to $target | packed $packed | on $engine" + _ORDERING

    @property
    def unit(self) -> str:
        usual = LOAD if is_on_chip(self.target) else STORE
        return self.engine.data if self.engine else usual

    @property
    def can_pack(self) -> bool:
        view, dims = self.source.owner, [loop.dim.data for loop in self.loops]
        if not (isinstance(view, lt.ViewOp) and is_packable(view)):
            return False
        users = [use.operation for use in view.result.uses]
        sole = all(x is self or isinstance(x, lt.StorageOp) for x in users)
        return sole and all(dims.count(dim) < 2 for dim in view.used_dims)

    def verify_in(self, nest: lt.NestOp) -> None:
        super().verify_in(nest)
        require(not self.engine or self.unit in MOVERS, f"DMA is `on` {', '.join(MOVERS)} or none")
        require(
            self.packed is None or self.can_pack,
            "only the one transfer that reads a weight can be packed, if its tiles are disjoint",
        )
        require(
            is_on_chip(self.source) or is_on_chip(self.target), "DMA cannot go from DRAM to DRAM"
        )
        require(
            lt.tile_op(self.source).indices == lt.tile_op(self.target).indices,
            "DMA needs the same indices on both sides; declare the buffer `like` the other tile",
        )


@irdl.irdl_op_definition
class InvokeOp(lt.LeafOp, CommandOp):
    """One compute instruction on the current ranges: fill, mask, mac, reduce or vector.

    With a `value`, a mac or a reduce starts from that and not from its target, on the visits where
    the dimensions that it folds stand at their start. A mac `widens` as `looptree.contract` does.
    A mask fills only where an index after `where` is negative. A mac's `mapping` says how it lies
    on the array, and what each PE keeps.
    """

    name = "accel.invoke"
    mapping = irdl.opt_prop_def(StringAttr)
    instruction = irdl.prop_def(WordAttr)
    function = irdl.opt_prop_def(WordAttr)
    value = irdl.opt_prop_def(NumberAttr)
    conditions = irdl.opt_prop_def(AccessAttr)
    widens = irdl.opt_prop_def(lt.RecordsAttr)
    program = irdl.opt_region_def("single_block")
    SYNTAX: ClassVar[str] = (
        "$instruction | by $function | value $value | $inputs | into $target | widens $widens"
        "| where $conditions | mapping $mapping" + _ORDERING
    )

    @property
    def unit(self) -> str:
        return unit_of(self.instruction.data)

    @property
    def folded(self) -> list[str]:
        return [dim for dim in self.nest.reduced if dim not in lt.tile_op(self.target).used_dims]

    def verify_in(self, nest: lt.NestOp) -> None:
        kind = self.instruction.data
        given = (self.value is not None, self.function is not None, self.program is not None)
        signatures = {
            "fill": (0, (True, False, False)),
            "mask": (0, (True, False, False)),
            "mac": (2, (given[0], False, False)),
            "reduce": (1, (given[0], True, False)),
            "vector": (len(self.inputs), (False, False, True)),
        }
        require(kind in signatures, f"the instruction is {', '.join(signatures)}; not {kind}")
        require(signatures[kind] == (len(self.inputs), given), f"wrong operands for {kind}")
        require(all(map(is_on_chip, self.operands)), f"the operands of {kind} must be on chip")
        require((kind == "mask") == bool(self.conditions), "a mask, and only a mask, has `where`")
        for index in self.conditions.data if self.conditions else ():
            own = index.is_linear and index.variables <= lt.tile_op(self.target).used_dims
            require(own, f"the condition {index} must be linear in the tile's dimensions")
        require(not self.function or self.function.data in REDUCTIONS, "unknown reduction")
        require(self.mapping is None or kind == "mac", "only a mac has a mapping")
        if self.widens is not None:
            require(kind == "mac", "only a mac widens records")
            verify_records(self, self.widens.data)
        if self.value is not None:
            verify_number(self.value, format_of(self.target))
        if self.program is not None:
            verify_body(self.program, [format_of(x) for x in self.inputs], format_of(self.target))
        verify_write(self, self.target, self.inputs, kind != "vector")


@irdl.irdl_op_definition
class ShiftOp(lt.NestedOp, CommandOp):
    """Moves the rows of a band that the next iteration still needs to the band's start."""

    name = "accel.shift"
    rows = irdl.operand_def(lt.TileType)
    SYNTAX: ClassVar[str] = "$rows" + _ORDERING

    @property
    def unit(self) -> str:
        return VECTOR

    def verify_in(self, nest: lt.NestOp) -> None:
        view = self.rows.owner
        require(
            isinstance(view, lt.ViewOp) and (band_of(view.source) or Band(None, 1)).depth == 0,
            "only the view of a band can be shifted, and not in lockstep",
        )
        require(
            self.next_op is None and self.parent_op() is nest.body.block.last_op,
            "a shift ends the last loop of its nest",
        )


@irdl.irdl_op_definition
class WhenOp(lt.NestedOp):
    """Runs its body on some visits only, by where the ranges of the reduced dimensions stand."""

    name = "accel.when"
    visit = irdl.prop_def(WordAttr)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(NoTerminator())
    SYNTAX: ClassVar[str] = "$visit"

    def verify_in(self, nest: lt.NestOp) -> None:
        visits = ("first", "not_first", "last", "not_last")
        require(self.visit.data in visits, f"a visit is {', '.join(visits)}; not {self.visit.data}")

    def holds(self, first: Any, last: Any) -> Any:
        """Whether the body runs, given flags, or arrays of them, for the first and last visit."""
        name = self.visit.data
        return (first if name.endswith("first") else last) ^ name.startswith("not_")


ACCEL = Dialect(
    "accel",
    [FetchOp, SpillOp, JoinOp, BufferOp, PartialsOp, DmaOp, InvokeOp, ShiftOp, WhenOp, *calls.OPS],
    [ResidentAttr, BandAttr, OrderAttr],
)
