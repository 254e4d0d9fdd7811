"""Strided views, which follow an index back through reshapes, transposes and broadcasts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from xdsl.ir import SSAValue

from accc.dialects import nn
from accc.dialects.attributes import shape_of
from accc.dialects.nn.builder import NnBuilder, Value


class Digit(NamedTuple):
    """A factor of an axis. `stride` counts row-major elements, and is 0 where values repeat."""

    size: int
    stride: int


Axis = tuple[Digit, ...]


def strides_of(sizes: Sequence[int]) -> list[int]:
    """Row-major strides, with 0 on the axes that broadcast."""
    return [prod(sizes[i + 1 :]) * (size > 1) for i, size in enumerate(sizes)]


def axis(*digits: tuple[int, int]) -> Axis:
    """The axis of these digits, major first, with as few as possible."""
    merged: list[Digit] = []
    for size, stride in digits:
        if merged and merged[-1].stride == size * stride:
            merged[-1] = Digit(merged[-1].size * size, stride)
        elif size > 1:
            merged.append(Digit(size, stride))
    return tuple(merged)


def length(digits: Axis) -> int:
    return prod(digit.size for digit in digits)


def varies(digits: Axis) -> bool:
    return any(digit.stride for digit in digits)


def split(digits: Axis, minor: int) -> tuple[Axis, Axis] | None:
    """Two axes, of which the second has `minor` entries, if the digits divide there."""
    for at in reversed(range(len(digits))):
        size, stride = digits[at]
        if size % minor == 0:
            major = axis(*digits[:at], (size // minor, stride * minor))
            return major, axis((minor, stride), *digits[at + 1 :])
        if minor % size:
            return None
        minor //= size
    return ((), digits) if minor == 1 else None


@dataclass(frozen=True)
class View:
    """Every element of `tensor`, along other axes. It may repeat them."""

    tensor: SSAValue
    axes: tuple[Axis, ...]

    @staticmethod
    def of_matrices(tensor: SSAValue, batch: Sequence[int]) -> "View":
        """An operand of a product, as [batch, rows, columns]."""
        sizes = (*batch, *shape_of(tensor)[-2:])
        *outer, rows, columns = zip(sizes, strides_of(shape_of(tensor)), strict=True)
        return View(tensor, (axis(*outer), axis(rows), axis(columns)))

    @property
    def repeats(self) -> bool:
        return any(not digit.stride for digits in self.axes for digit in digits)

    def picked(self, *order: int) -> "View":
        return View(self.tensor, tuple(self.axes[i] for i in order))

    def moved(self, tensor: SSAValue, strides: Sequence[int]) -> "View | None":
        """The same index into `tensor`, which has these strides along the axes of this one's."""
        sizes = shape_of(self.tensor)
        old = list(zip(sizes, strides_of(sizes), strides, strict=True))
        axes = []
        for digits in self.axes:
            found: list[tuple[int, int]] = []
            for size, stride in reversed(digits):
                while stride and size > 1:
                    count, unit, new = next(x for x in old if x[1] <= stride < x[0] * x[1])
                    part = min(size, count * unit // stride)
                    if stride % unit or count * unit % (part * stride) or size % part:
                        return None
                    found.append((part, stride // unit * new))
                    size, stride = size // part, stride * part
                found.append((size, 0))
            axes.append(axis(*reversed(found)))
        return View(tensor, tuple(axes))

    def broadcast_from(self, operand: SSAValue) -> "View | None":
        if shape_of(operand) == shape_of(self.tensor):
            return View(operand, self.axes)
        return self.moved(operand, strides_of(shape_of(operand)))

    def before_moving(self) -> "View | None":
        """The view of the op's input, if the op that makes the tensor only moves elements."""
        match op := self.tensor.owner:
            case nn.ReshapeOp():
                return View(op.input, self.axes)
            case nn.TransposeOp():
                strides = strides_of(shape_of(op.input))
                return self.moved(op.input, [strides[i] for i in op.permutation.data])
            case nn.ElementwiseOp() if op.full_body.is_identity:
                return self.broadcast_from(op.inputs[0])
        return None

    def with_heads(self, heads: int) -> "View | None":
        """The first axis as batch and heads."""
        parts = split(self.axes[0], heads)
        return parts and View(self.tensor, (*parts, *self.axes[1:]))

    def with_axes(self, changed: Mapping[int, Axis]) -> "View":
        return View(self.tensor, tuple(changed.get(i, x) for i, x in enumerate(self.axes)))

    def compact(self) -> "View":
        """Axes that only repeat have size 1."""
        return View(self.tensor, tuple(x if varies(x) else () for x in self.axes))

    @property
    def copied(self) -> int:
        """The elements that must be copied because an axis has no single stride."""
        plain = all(len(digits) <= 1 for digits in self.axes)
        return 0 if plain else prod(map(length, self.compact().axes))

    def build(self, b: NnBuilder) -> Value:
        digits = [digit for each in self.axes for digit in each]
        stored = sorted((x for x in digits if x.stride), key=lambda x: -x.stride)
        x = b.reshape(b.known(self.tensor), [digit.size for digit in stored])
        x = b.transpose(x, [stored.index(digit) for digit in digits if digit.stride])
        if self.repeats:
            x = b.reshape(x, [size if stride else 1 for size, stride in digits])
            x = b.expand(x, [digit.size for digit in digits])
        return b.reshape(x, [length(each) for each in self.axes])
