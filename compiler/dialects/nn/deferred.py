"""Constants that stay ops for now: large matrices that are computed from vectors of positions.

The causal mask of 32,768 tokens would fold to 4 GiB, where `nn.attention` needs only its band.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint

from accc.dialects import nn, program
from accc.dialects.attributes import bytes_of, shape_of
from accc.dialects.nn.builder import MAX_FOLDED_BYTES, NnBuilder, Value, compact, shape
from accc.dialects.nn.ops import Shape, broadcast
from accc.dialects.weights import Weights
from accc.runtime.formats import Array, width
from accc.runtime.host import HostOp
from accc.runtime.scalar import Body

# A matrix is deferred from this many elements, if it has `_GROWTH` times those of each operand.
_LEAST_ELEMENTS, _GROWTH = 1 << 22, 64
# The ops that masks are made of. Any other gets its constant operands folded.
_DEFERRING = (nn.ElementwiseOp, nn.ReshapeOp, nn.TransposeOp, nn.ReduceOp)


def spreads(result: Shape, operands: Iterable[Shape]) -> bool:
    """Whether an elementwise op makes a large matrix of small operands."""
    size = prod(result[-2:])
    return size >= _LEAST_ELEMENTS and all(prod(x[-2:]) * _GROWTH <= size for x in operands)


def without_repeats(x: Array) -> Array:
    """With size 1 on the axes along which nothing changes."""
    x = compact(x)
    for axis in (i for i, size in enumerate(x.shape) if size > 1):
        first, last = (x[(slice(None),) * axis + (part,)] for part in (slice(1), slice(-1, None)))
        if (first == last).all() and (x == first).all():
            x = first
    return x


class DeferringBuilder(NnBuilder):
    """Emits what `spreads`, and what is computed from that alone, until it must be `folded`."""

    def __init__(self, point: InsertPoint, weights: Weights, limited: bool = False) -> None:
        super().__init__(point, weights, limited)
        self.deferred: set[SSAValue] = set()
        self._folded: dict[SSAValue, Array] = {}

    def folded(self, x: Value) -> Value:
        if not isinstance(x, SSAValue) or x not in self.deferred:
            return x
        pending, values = [x], dict(self._folded)
        while x not in values:
            op = pending[-1].owner
            assert isinstance(op, nn.TensorOp)
            if missing := [y for y in op.operands if y in self.deferred and y not in values]:
                pending.append(missing[0])
                continue
            arrays = [values[y] if y in values else np.asarray(self.known(y)) for y in op.operands]
            values[pending.pop()] = self._fold(type(op), arrays, op.to_host())
        return self._folded.setdefault(x, values[x])

    def _is_constant(self, x: Value) -> bool:
        return not isinstance(x, SSAValue) or x in self.deferred

    def _folds(self, kind: type[nn.TensorOp], operands: Sequence[Value], op: HostOp) -> bool:
        arrays = [compact(x) for x in operands if isinstance(x, np.ndarray)]
        if len(arrays) < len(operands) or kind is not nn.ElementwiseOp:
            return len(arrays) == len(operands)
        shapes = [x.shape for x in arrays]
        too_large = prod(op.shape) * width(op.format) > MAX_FOLDED_BYTES
        return not spreads(op.shape if too_large else broadcast(*shapes), shapes)

    def _emit(self, kind: type[nn.TensorOp], operands: Sequence[Value], **fields: Any) -> Value:
        constant = all(map(self._is_constant, operands))
        if kind not in _DEFERRING:
            operands = list(map(self.folded, operands))
        elif constant and kind is nn.ElementwiseOp:
            operands = [compact(x) if isinstance(x, np.ndarray) else x for x in operands]
        result = super()._emit(kind, operands, **fields)
        if constant and isinstance(result, SSAValue):
            self.deferred.add(result)
        return result

    def elementwise(
        self, body: Body, operands: Sequence[Value], result_shape: Sequence[int] = ()
    ) -> Value:
        """A deferred result is computed once for all the positions at which it repeats."""
        full = broadcast(result_shape, *map(shape, operands))
        operands = list(map(self._unexpanded, operands))
        if body.is_identity or not all(map(self._is_constant, operands)):
            return super().elementwise(body, operands, full)
        arrays = [compact(x).shape for x in operands if isinstance(x, np.ndarray)]
        if len(arrays) == len(operands) and not spreads(broadcast(*arrays), arrays):
            return super().elementwise(body, operands, full)
        least = [without_repeats(x) if isinstance(x, np.ndarray) else x for x in operands]
        return self.expand(super().elementwise(body, least), full)

    def _unexpanded(self, x: Value) -> Value:
        op = x.owner if isinstance(x, SSAValue) and x in self.deferred else None
        if isinstance(op, nn.ElementwiseOp) and op.full_body.is_identity:
            return self._unexpanded(self.known(op.inputs[0]))
        return x

    def slice(self, x: Value, ranges: Sequence[range]) -> Value:
        """A part of a deferred matrix is computed from parts of its operands."""
        op = x.owner if isinstance(x, SSAValue) and x in self.deferred else None
        counts = tuple(map(len, ranges))
        if 0 in counts or list(ranges) == list(map(range, shape(x))):
            return super().slice(x, ranges)

        def part(y: SSAValue, kept: Iterable[range]) -> Value:
            own = zip(kept, shape_of(y), strict=True)
            return self.slice(self.known(y), [r if size > 1 else range(1) for r, size in own])

        if isinstance(op, nn.ElementwiseOp):
            return self.elementwise(op.full_body, [part(y, ranges) for y in op.inputs], counts)
        if isinstance(op, nn.ReshapeOp) and _long(shape_of(op.input)) == _long(shape(x)):
            long = (r for r, size in zip(ranges, shape(x), strict=True) if size > 1)
            kept = [next(long) if size > 1 else range(1) for size in shape_of(op.input)]
            return self.reshape(part(op.input, kept), counts)
        return super().slice(x, ranges)


def _long(sizes: Shape) -> list[int]:
    return [size for size in sizes if size > 1]


def fold_all(block: Block, weights: Weights) -> None:
    """Fold the deferred constants that are left, as far as the limit on folded constants allows."""
    assert block.first_op is not None
    b, room = DeferringBuilder(InsertPoint.before(block.first_op), weights), 2 * MAX_FOLDED_BYTES
    for op in (x for x in block.ops if isinstance(x, nn.TensorOp)):
        own = [x for x in op.operands if not isinstance(x.owner, nn.WeightOp)]
        starts = isinstance(op, nn.ElementwiseOp) and spreads(
            shape_of(op.result), map(shape_of, op.operands)
        )
        size = bytes_of(op.result)
        if (b.deferred.issuperset(own) if own else starts) and size <= min(room, MAX_FOLDED_BYTES):
            room -= size
            b.deferred.add(op.result)
    if b.deferred:
        for user in [x for x in block.ops if b.deferred.isdisjoint(x.results)]:
            user.operands = [b.materialise(b.folded(x)) for x in user.operands]
        program.erase_unused(block)
