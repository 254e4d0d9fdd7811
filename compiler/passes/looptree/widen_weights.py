"""looptree-widen-weights"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import element_type, format_of
from accc.dialects.index import Index
from accc.dialects.looptree.narrow import seen_by
from accc.dialects.looptree.operator import access_of
from accc.dialects.nn.builder import MAX_ELEMENTS
from accc.dialects.nn.expression import Scalar, call, select, trace
from accc.dialects.nn.narrow import narrow_op
from accc.dialects.nn.scalar import to_region
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import FLOATS, INTEGERS, Array
from accc.runtime.narrow import NarrowWeights
from accc.runtime.scalar import Body


@dataclass(frozen=True)
class WidenWeightsPass(ModulePass):
    """Read narrow weights as their codes, scales and zero points, and widen each tile by a `map`.

    A contraction on a unit keeps its view, since its leaf widens the weights itself.
    """

    name = "looptree-widen-weights"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, widener = program.main_block(op), _Widener(weights_of(ctx, op))
        views = [x for x in block.walk() if isinstance(x, lt.ViewOp) and narrow_op(x.source)]
        for view in views:
            users = [use.operation for use in view.result.uses]
            if not any(isinstance(x, lt.ContractOp) and x.unit for x in users):
                widener.widen(view)
        if views:
            program.erase_unused(block)


@cache
def _fields(bits: int) -> tuple[Array, Array]:
    """For each code of a byte, its mask, and one over the worth of its lowest bit."""
    lowest = 1 << np.arange(0, 8, bits, dtype=np.int32)
    return lowest * ((1 << bits) - 1), 1 / lowest.astype(np.float32)


def _looked_up(code: Scalar, table: Array, first: int = 0) -> Scalar:
    """A short table's entry, by a tree of selections."""
    if (table == table[0]).all():
        return code.literal(table[0].item(), "float32")
    half = len(table) // 2
    low, high = _looked_up(code, table[:half], first), _looked_up(code, table[half:], first + half)
    return select(code < first + half, low, high)


def _body(stored: NarrowWeights, formats: dict[str, str], result: str) -> Body:
    """Its arguments are those parts of the weights that `formats` names."""

    def widened(*arguments: Scalar) -> Scalar:
        parts = dict(zip(formats, arguments, strict=True))
        value = parts["codes"]
        if "mask" in parts:  # a product where a shift would be, which joins the subtraction
            value = (value.to("int32") & parts["mask"]).to("float32") * parts["unit"]
            value = value if stored.table is None else _looked_up(value, stored.table)
        value = value.to("float32")
        if "zeros" in parts:
            value -= parts["zeros"].to("float32")
        elif zero := float(stored.zeros.item()):
            value -= zero
        value *= parts["scales"].to("float32") if "scales" in parts else stored.scales.item()
        return call("round", value) if result in INTEGERS else value

    return trace(widened, list(formats.values()), result)


def _unrounded(target: SSAValue) -> SSAValue:
    """Registers that are only multiplied into float32 sums take that format, to spare casts."""
    buffer, users = target.owner, [use.operation for use in target.uses]
    sums = [format_of(x.target) for x in users if isinstance(x, lt.ContractOp) and not x.unit]
    held = isinstance(buffer, lt.BufferOp) and buffer.level.data == "registers"
    if held and format_of(target) in FLOATS and sums == ["float32"] * (len(users) - 1):
        return Rewriter.replace_value_with_new_type(target, lt.TileType(element_type("float32")))
    return target


class _Widener:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._arranged: dict[object, NarrowWeights] = {}
        self._tensors: dict[int, SSAValue] = {}

    def widen(self, view: lt.ViewOp) -> None:
        nest = view.nest
        if view.leaves_tensor(nest):
            raise PassFailedException(
                f"in {program.describe(nest)}: a view of narrow weights must stay within them"
            )
        stored = self._stored(view)
        parts = self._parts(view, stored)
        formats = {name: format_of(tile) for name, tile in parts.items()}
        over = [dim for dim in nest.extents if dim in view.used_dims]

        def buffer(level: object) -> lt.BufferOp:
            op = lt.BufferOp.make([view.result.type], over=over, level=level)
            op.result.name_hint = "widened"
            return op

        def into(target: SSAValue) -> lt.MapOp:
            body = _body(stored, formats, format_of(target))
            return lt.MapOp.make((), [to_region(body)], inputs=[*parts.values()], target=target)

        users = dict.fromkeys(use.operation for use in view.result.uses)
        for user in sorted(users, key=lambda x: not isinstance(x, lt.BufferOp)):
            if isinstance(user, lt.BufferOp):
                Rewriter.replace_op(user, buffer(user.level))
            elif isinstance(user, lt.CopyOp):
                Rewriter.replace_op(user, into(_unrounded(user.target)))
            else:
                wide = buffer("registers")
                Rewriter.insert_op([wide, into(wide.result)], InsertPoint.before(user))
                user.operands = [wide.result if x is view.result else x for x in user.operands]
        Rewriter.erase_op(view)

    def _stored(self, view: lt.ViewOp) -> NarrowWeights:
        """Codes that share a byte are not told apart by an index that is read at run time."""
        direct = [i for i, x in enumerate(view.indices) if not x.variables & {*view.lookup_tiles}]
        if (key := (view.source, view.shape.data, *direct)) not in self._arranged:
            stored = seen_by(access_of(view.result), self._weights)
            if stored.axis not in direct and stored.bits < 8:
                stored = stored.packed_along(direct) if direct else stored.in_bytes()
            self._arranged[key] = stored
        return self._arranged[key]

    def _parts(self, view: lt.ViewOp, stored: NarrowWeights) -> dict[str, SSAValue]:
        """The views that an element is computed from."""
        extents = view.nest.extents | dict.fromkeys(view.lookup_tiles, MAX_ELEMENTS)
        count, indices = 8 // stored.bits, list(view.indices)
        indices[stored.axis], place = indices[stored.axis].divmod(count, extents)
        parts = {"codes": self._view(view, "codes", stored.packed, indices, checked=True)}
        if count > 1:
            for name, array in zip(("mask", "unit"), _fields(stored.bits), strict=True):
                parts[name] = self._view(view, name, array, [place])
        elif stored.table is not None:
            lookup = {"code": parts["codes"]}
            parts["codes"] = self._view(view, "table", stored.table, [Index.of("code")], lookup)
        blocks = [
            index.divmod(block, extents)[0] if number > 1 else Index()
            for index, block, number in zip(
                view.indices, stored.blocks, stored.scales.shape, strict=True
            )
        ]
        for name, array in (("zeros", stored.zeros), ("scales", stored.scales)):
            if array.size > 1:
                parts[name] = self._view(view, name, array, blocks)
        return parts

    def _view(
        self,
        model: lt.ViewOp,
        hint: str,
        array: Array,
        indices: list[Index],
        lookups: dict[str, SSAValue] | None = None,
        checked: bool = False,
    ) -> SSAValue:
        """Only a `checked` view reports an index that is out of range."""
        if id(array) not in self._tensors:  # the weights keep the array, and so its id, alive
            Rewriter.insert_op(weight := self._weights.add(array), InsertPoint.before(model.nest))
            self._tensors[id(array)] = weight.result
        used = frozenset().union(*(index.variables for index in indices))
        lookups = {name: x for name, x in (lookups or model.lookup_tiles).items() if name in used}
        op = lt.ViewOp.make(
            [lt.TileType(element_type(array.dtype.name))],
            source=self._tensors[id(array)],
            shape=array.shape,
            access=tuple(indices),
            fill="0" if lookups and (model.fill or not checked) else None,
            indirect=list(lookups) or None,
            lookups=list(lookups.values()),
        )
        op.result.name_hint = hint
        Rewriter.insert_op(op, InsertPoint.before(model))
        return op.result
