"""looptree-narrow-records"""

from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import own_axis
from accc.dialects.looptree.narrow import gathered, is_narrow, seen_by
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.nn.builder import MAX_OPERANDS, NnBuilder
from accc.dialects.nn.narrow import narrow_op
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.narrow import NarrowWeights, spread
from accc.runtime.records import Records
from accc.runtime.scalar import BodyBuilder

_CODE = "code"
_LONGEST = 256
# Records of about this many codes are preferred while they cost only so many times the bytes.
_PREFERRED, _SLACK = 16, 1.005


@dataclass(frozen=True)
class NarrowRecordsPass(ModulePass):
    """Store the narrow weights of each product as records, which the array widens as it reads them.

    They then take their few bits in DRAM and in the scratchpad. A record is never cut, so it is
    short where the scratchpad's `capacity` is small. A scale of whole channels moves to the
    epilogue. The host gathers codes, and widens only those.
    """

    name = "looptree-narrow-records"
    capacity: int = 1 << 20

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        longest = min(max(self.capacity // 32, 2), _LONGEST)
        block, writer = program.main_block(op), _Writer(weights_of(ctx, op), longest)
        for each in list(block.ops):
            operator = read_operator(each)
            if operator and operator.inputs and is_narrow(operator.inputs[-1]):
                Rewriter.replace_op(each, build_untiled(writer.in_records(operator, each)))
            elif isinstance(each, nn.GatherOp) and narrow_op(each.input):
                _gather_codes(each, weights_of(ctx, op))
        program.erase_unused(block)


@dataclass(frozen=True)
class _Cut:
    """A record has `length` positions of the reduced `dim`, at all of those of the `others`."""

    dim: str
    length: int
    others: tuple[str, ...]
    records: Records


def _cut(operator: Operator, stored: NarrowWeights, layout: Records, longest: int) -> _Cut:
    """Records that take the fewest bytes, or nearly so and are shorter."""
    first, sizes, found = operator.inputs[0], operator.reductions, dict[_Cut, float]()
    blocks = dict(zip(sizes, stored.blocks[-len(sizes) :], strict=True))
    for dim, extent in sizes.items():
        # Channels past the end must meet zeros, which they do beyond an axis of their own.
        axis = own_axis(first, dim)
        may_pad = axis is not None and first.shape[axis] == extent and not float(first.fill or 0)
        lengths = range(1, min(extent, longest) + 1) if axis is not None else (1, extent)
        rest = tuple(other for other in sizes if other != dim)
        shares = all(blocks[other] >= sizes[other] for other in rest)
        for length, others in product(lengths, dict.fromkeys([(), rest * shares])):
            records = replace(layout, count=length * prod(sizes[other] for other in others))
            aligned = blocks[dim] >= extent or blocks[dim] % length == 0
            if aligned and (may_pad or extent % length == 0) and records.count <= longest:
                waste = round_up(extent, length) / extent
                found[_Cut(dim, length, others, records)] = waste * records.size / records.count
    least = min(found.values())
    small = [cut for cut, size in found.items() if size <= least * _SLACK]
    return min(small, key=lambda cut: abs(cut.records.count - _PREFERRED))


class _Writer:
    def __init__(self, weights: Weights, longest: int) -> None:
        self._weights, self._longest = weights, longest
        self._written: dict[object, SSAValue] = {}

    def _constant(self, key: object, array: Array, before: Operation) -> SSAValue:
        """Products of the same weights share them."""
        if (key := (key, array.shape)) not in self._written:
            Rewriter.insert_op(weight := self._weights.add(array), InsertPoint.before(before))
            self._written[key] = weight.result
        return self._written[key]

    def in_records(self, operator: Operator, nest: Operation) -> Operator:
        first, second = operator.inputs
        if not operator.reductions:
            values = seen_by(second, self._weights).values(second.format)
            plain = replace(second, source=self._constant(second, values, nest))
            return replace(operator, inputs=(first, plain))
        outer = [dim for dim in operator.dims if dim in second.dims]
        order, extents = [*outer, *operator.reductions], operator.extents
        stored = gathered(second, [[dim] for dim in order], extents, self._weights)
        operator, stored = self._scaled_later(operator, stored, outer, nest)
        cut = _cut(operator, stored, _layout(stored, second.format), self._longest)
        dim, records = cut.dim, cut.records
        kept = [x for x in order if x != dim and x not in cut.others]
        stored = stored.transposed([order.index(x) for x in (*kept, *cut.others, dim)])
        data = _encoded(stored, len(kept), cut)
        tensor = self._constant((second, cut), data, nest)

        reductions = {**operator.reductions, dim: ceil_div(extents[dim], cut.length)}
        reductions |= {_CODE: cut.length, lt.BYTE: records.size}
        channel = {dim: Index.of(dim) * cut.length + _CODE}
        first = first.substitute(channel, {**extents, **reductions})
        first = replace(first, fill=first.fill or "0") if extents[dim] % cut.length else first
        indices = *map(Index.of, kept), Index.of(dim) * records.size + lt.BYTE
        inputs = first, Access(tensor, data.shape, indices)
        return replace(operator, inputs=inputs, reductions=reductions, records=records)

    def _scaled_later(
        self, operator: Operator, stored: NarrowWeights, outer: list[str], nest: Operation
    ) -> tuple[Operator, NarrowWeights]:
        """With the scales in the epilogue, if each sum has one and can wait for it."""
        body, rank, second = operator.body, len(outer), operator.inputs[1]
        uniform = prod(stored.scales.shape[rank:]) == 1 and not (stored.scales == 1).all()
        if not uniform or operator.accumulator != "float32" or len(body.arguments) >= MAX_OPERANDS:
            return operator, stored
        scales = spread(stored.scales, stored.blocks, stored.shape)
        scales = np.ascontiguousarray(scales.reshape(scales.shape[:rank]))
        builder = BodyBuilder([*body.arguments, scales.dtype.name])
        times = builder.apply("mul", 0, builder.cast(len(body.arguments), "float32"))
        scaled = builder.finish(builder.inline(body, [times, *range(1, len(body.arguments))]))
        at = (Index.of(dim if n > 1 else 0) for dim, n in zip(outer, scales.shape, strict=True))
        access = Access(self._constant(second, scales, nest), scales.shape, tuple(at))
        operands = (*operator.epilogue_operands, access)
        unscaled = replace(stored, scales=np.ones_like(stored.scales))
        return replace(operator, body=scaled, epilogue_operands=operands), unscaled


def _layout(stored: NarrowWeights, format: str) -> Records:
    """A zero point that all share is part of what the codes stand for."""
    scale = "" if (stored.scales == 1).all() else stored.scales.dtype.name
    zero = stored.zeros.dtype.name if stored.zeros.size > 1 else ""
    first = 0.0 if zero else 0.0 - float(stored.zeros.item())
    if stored.table is None:
        return Records(1, stored.bits, format, scale, zero, first)
    table = tuple((stored.table + np.float32(first)).tolist())
    return Records(1, stored.bits, format, scale, zero, table=table)


def _encoded(stored: NarrowWeights, rank: int, cut: _Cut) -> Array:
    """The last axis is cut into records, which take in all axes between it and the first `rank`."""
    *outer, size = stored.shape
    starts = [np.arange(n if axis < rank else 1) for axis, n in enumerate(outer)]
    starts.append(np.arange(0, size, cut.length))

    def by_record(values: Array) -> Array:
        for axis, (at, block) in enumerate(zip(starts, stored.blocks, strict=True)):
            values = values.take(at // block, axis) if values.shape[axis] > 1 else values
        return values.reshape(*values.shape[:rank], -1, 1)

    codes = np.pad(stored.codes(), [(0, 0)] * len(outer) + [(0, -size % cut.length)])
    codes = np.moveaxis(codes.reshape(*outer, -1, cut.length), -2, rank)
    codes = codes.reshape(*outer[:rank], -1, cut.records.count)
    data = cut.records.encode(codes, by_record(stored.scales), by_record(stored.zeros))
    return data.reshape(*outer[:rank], -1)


def _gather_codes(op: nn.GatherOp, weights: Weights) -> None:
    """Gather the codes, scales and zero points, and widen what was gathered."""
    table, axis, rank = narrow_op(op.input), op.axis.data, len(shape_of(op.indices))
    assert table is not None
    stored = table.stored(weights)
    others = [i for i in range(len(stored.shape)) if i != axis]
    if stored.axis == axis:
        if not others:
            return
        stored = stored.packed_along(others)
    b = NnBuilder(InsertPoint.before(op), weights)
    b.location = op.location
    block, start = stored.blocks[axis], op.prev_op
    numbers = b.apply("div", b.cast(op.indices, "int64"), block) if block > 1 else op.indices

    def picked(array: Array) -> SSAValue:
        if array is stored.zeros and array.size == 1:
            return b.materialise(array.reshape([1] * len(shape_of(op.result))))
        return b.materialise(
            b.gather(array, op.indices if array is stored.packed else numbers, axis)
        )

    parts = dict(zip(("codes", "scales", "zeros"), map(picked, stored.arrays), strict=False))
    widened = nn.DequantizeOp.make(
        [tensor_type(shape_of(op.result), format_of(op.result))],
        (),
        **parts,
        table=table.table,
        bits=stored.bits,
        axis=stored.axis + (rank - 1) * (stored.axis > axis),
        blocks=(*stored.blocks[:axis], *[1] * rank, *stored.blocks[axis + 1 :]),
    )
    widened.location = op.location
    Rewriter.insert_op(widened, InsertPoint.before(op))
    made: Operation | None = widened
    while made is not None and made is not start:
        if isinstance(made, nn.TensorOp):
            made.attributes.update(op.attributes)
        made = made.prev_op
    Rewriter.replace_op(op, [], [widened.result])
