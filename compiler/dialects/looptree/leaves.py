"""The leaves of a nest, which compute on the current ranges of its dimensions."""

from abc import ABC
from math import prod
from typing import ClassVar

from xdsl import irdl

from accc.dialects.attributes import (
    NumberAttr,
    WordAttr,
    format_of,
)
from accc.dialects.looptree.attributes import (
    AccessAttr,
    RecordsAttr,
    TileType,
)
from accc.dialects.looptree.ops import NestedOp, NestOp, TransferOp, tile_op, verify_write
from accc.dialects.nn.scalar import verify_body, verify_number
from accc.dialects.syntax import require
from accc.runtime.formats import FORMATS
from accc.runtime.narrow import WIDTHS
from accc.runtime.records import Records
from accc.runtime.scalar import REDUCTIONS

# The dimension of the bytes within a record of narrow weights.
BYTE = "byte"


class LeafOp(NestedOp, ABC):
    """Computes on the current ranges."""

    inputs = irdl.var_operand_def(TileType)
    target = irdl.operand_def(TileType)


def verify_records(op: LeafOp, records: Records) -> None:
    require(
        records.bits in WIDTHS
        and len(records.table) in (0, 1 << records.bits)
        and {records.format, records.scale or "uint8", records.zero or "uint8"} <= set(FORMATS),
        "records have codes of 1, 2, 4 or 8 bits, an entry of any table for each, and formats",
    )
    sizes, reduced, within = op.tile_sizes, op.nest.reduced, record_dims(op)
    first, second = (tile_op(x).used_dims for x in op.inputs)
    require(
        all(sizes.get(dim) == reduced.get(dim) for dim in (BYTE, *within))
        and (reduced.get(BYTE), prod(within.values())) == (records.size, records.count)
        and BYTE in second - first
        and format_of(op.inputs[1]) == "uint8",
        f"the second input must have {records.size} bytes along {BYTE}, and the first "
        f"{records.count} values along the reduced dimensions that it alone uses, all uncut",
    )


def record_dims(op: LeafOp) -> dict[str, int]:
    """The dimensions along which the values of a record lie."""
    second = tile_op(op.inputs[1]).used_dims
    return {dim: extent for dim, extent in op.nest.reduced.items() if dim not in second}


@irdl.irdl_op_definition
class ContractOp(LeafOp):
    """Adds the product of two tiles to `target`. `unit` names the hardware that does it.

    If it `widens` the second, that has records of narrow weights: their bytes along the reduced
    dimension `byte`, and their values along the reduced dimensions that it lacks. None may be cut.
    """

    name = "looptree.contract"
    unit = irdl.opt_prop_def(WordAttr)
    widens = irdl.opt_prop_def(RecordsAttr)
    SYNTAX: ClassVar[str] = "$inputs | into $target | on $unit | widens $widens"

    def verify_in(self, nest: NestOp) -> None:
        require(len(self.inputs) == 2, "a contraction has two inputs")
        if self.widens:
            verify_records(self, self.widens.data)
        verify_write(self, self.target, self.inputs, True)


@irdl.irdl_op_definition
class ReduceOp(LeafOp):
    """Folds a tile into `target`."""

    name = "looptree.reduce"
    function = irdl.prop_def(WordAttr)
    SYNTAX: ClassVar[str] = "$function | $inputs | into $target"

    def verify_in(self, nest: NestOp) -> None:
        require(len(self.inputs) == 1, "a reduction has one input")
        require(self.function.data in REDUCTIONS, f"cannot reduce by {self.function.data}")
        verify_write(self, self.target, self.inputs, True)


@irdl.irdl_op_definition
class MapOp(LeafOp):
    """Sets each element of `target` by a scalar body."""

    name = "looptree.map"
    body = irdl.region_def("single_block")
    SYNTAX: ClassVar[str] = "$inputs | into $target"

    def verify_in(self, nest: NestOp) -> None:
        verify_body(self.body, [format_of(x) for x in self.inputs], format_of(self.target))
        verify_write(self, self.target, self.inputs, False)


@irdl.irdl_op_definition
class MaskOp(LeafOp):
    """Fills the elements of `target` at which an index after `where` is negative."""

    name = "looptree.mask"
    conditions = irdl.prop_def(AccessAttr)
    fill = irdl.prop_def(NumberAttr)
    SYNTAX: ClassVar[str] = "$target | where $conditions | else $fill"

    def verify_in(self, nest: NestOp) -> None:
        verify_number(self.fill, format_of(self.target))
        verify_write(self, self.target, [self.target], False)
        for index in self.conditions.data:
            require(
                index.variables <= tile_op(self.target).used_dims,
                f"the condition {index} uses a dimension that the tile lacks",
            )


@irdl.irdl_op_definition
class AttendOp(LeafOp):
    """Adds attention to `target`. Tiling expands it to contractions around an online softmax.

    The inputs are queries, keys, values, and further operands of the body. A query times a key,
    summed over `d`, goes through the body to give a score. The softmax of the scores over `j`
    weighs the values. It leaves out the points where an index after `where` is negative, and a row
    with no weight at all is `empty`: nan or zero.
    """

    name = "looptree.attend"
    conditions = irdl.opt_prop_def(AccessAttr)
    empty = irdl.prop_def(WordAttr)
    body = irdl.region_def("single_block")
    SYNTAX: ClassVar[str] = "$inputs | into $target | where $conditions | empty $empty"

    def verify_in(self, nest: NestOp) -> None:
        require(len(self.inputs) >= 3, "attention takes queries, keys and values")
        require(self.empty.data in ("nan", "zero"), "an empty row is nan or zero")
        query, key, value, *others = (tile_op(x).used_dims for x in self.inputs)
        others += [x.variables for x in (self.conditions.data if self.conditions else ())]
        require(
            list(nest.reduced) == ["j", "d"]
            and nest.extents.keys() >= {"i", "e"}
            and not (query & {"j", "e"} or key & {"i", "e"} or value & {"i", "d"})
            and all(x <= nest.extents.keys() - {"d", "e"} for x in others),
            "attention reduces [j, d]: queries use i and d, keys j and d, and values j and e",
        )
        sums = format_of(self.target)
        verify_body(self.body, [sums, *map(format_of, self.inputs[3:])], sums)
        verify_write(self, self.target, self.inputs, True)


def reads_target(op: LeafOp | TransferOp) -> bool:
    return isinstance(op, ContractOp | ReduceOp | MaskOp) or op.target in op.operands[:-1]
