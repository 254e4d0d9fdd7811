"""Finds the products of an activation with constant weights, and what else reads the activation."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.passes.nn.quantize.activations import moved_operands
from accc.runtime.formats import FLOATS, Array


def is_weighted(op: Operation) -> bool:
    """Whether `op` is a float convolution or matrix product of an activation with one weight."""
    if not isinstance(op, nn.ConvOp | nn.MatmulOp) or program.HOST in op.attributes:
        return False
    x, w = op.main_operands
    single = isinstance(op, nn.ConvOp) or prod(shape_of(w)[:-2]) == 1
    constant = isinstance(w.owner, nn.WeightOp) and not isinstance(x.owner, nn.WeightOp)
    return single and constant and format_of(x) in FLOATS


def by_group(op: nn.TensorOp, w: Array) -> Array:
    """A product's weights as [group, input channel, output channel, tap]. It is a view."""
    if isinstance(op, nn.ConvOp):
        return w.reshape(op.groups.data, -1, w.shape[1], prod(w.shape[2:])).swapaxes(1, 2)
    return w.reshape(1, *w.shape[-2:], 1)


def scaled_inputs(op: nn.TensorOp, w: Array, scales: Array) -> Array:
    """A product's weights, each times the scale of its input channel."""
    scaled = by_group(op, w) * scales.reshape(*by_group(op, w).shape[:2], 1, 1)
    return np.asarray(scaled.swapaxes(1, 2) if isinstance(op, nn.ConvOp) else scaled).reshape(
        w.shape
    )


def _passes_scales(op: object, axis: int) -> bool:
    """Whether scaling the channels of an op's input just scales those of its result."""
    if axis == 1:
        return isinstance(op, nn.PoolOp) and op.input.has_one_use() and bool(moved_operands(op))
    return isinstance(op, nn.ReshapeOp) and shape_of(op.input)[-1:] == shape_of(op.result)[-1:]


@dataclass(frozen=True)
class Factor:
    """An activation whose channels lie along `axis`, with its reshaped or max-pooled `views`."""

    source: SSAValue
    axis: int

    @staticmethod
    def of(product: nn.TensorOp) -> "Factor":
        x, axis = product.operands[0], 1 if isinstance(product, nn.ConvOp) else -1
        while isinstance(x.owner, Operation) and _passes_scales(x.owner, axis):
            x = x.owner.operands[0]
        return Factor(x, axis)

    @property
    def views(self) -> list[SSAValue]:
        found = [self.source]
        for x in found:
            users = (use.operation for use in x.uses)
            found += [op.results[0] for op in users if _passes_scales(op, self.axis)]
        return found

    @property
    def multiplied(self) -> SSAValue:
        """The tensor with the values that the products see."""
        return self.views[-1] if self.axis == 1 else self.source

    @property
    def products(self) -> list[nn.ConvOp | nn.MatmulOp]:
        return [
            op
            for op, position in self._uses()
            if isinstance(op, nn.ConvOp | nn.MatmulOp) and self._multiplies(op, position)
        ]

    @property
    def other_uses(self) -> list[tuple[Operation, int]]:
        """Each consumer that is not one of the `products`, and the position of its operand."""
        return [use for use in self._uses() if not self._multiplies(*use)]

    def _uses(self) -> Iterator[tuple[Operation, int]]:
        for use in (use for x in self.views for use in x.uses):
            if not _passes_scales(use.operation, self.axis):
                yield use.operation, use.index

    def _multiplies(self, op: Operation, position: int) -> bool:
        return position == 0 and is_weighted(op) and isinstance(op, nn.ConvOp) == (self.axis == 1)

    def along(self, vector: Array, like: SSAValue) -> Array:
        """A value for each channel, shaped to broadcast over `like`."""
        rank = len(shape_of(like))
        return vector.reshape([-1 if i == self.axis % rank else 1 for i in range(rank)])
