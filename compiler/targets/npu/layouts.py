"""Where the elements of a tensor lie in DRAM."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import row_major_strides
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div, round_up


def strides_in(shape: Sequence[int], own: Sequence[int], order: Sequence[int]) -> list[int] | None:
    """The strides, in elements, of `shape` over a tensor whose `own` axes are stored in `order`.

    None if an axis of `shape` spans parts of the tensor that lie apart.
    """
    stored = dict(zip(order, row_major_strides([own[axis] for axis in order]), strict=True))
    left = [(size, stored[axis]) for axis, size in enumerate(own) if size > 1]
    strides, size, stride = [], 1, 1
    for wanted in reversed(shape):
        while size % wanted:
            more, step = left.pop()
            if size > 1 and step != size * stride:
                return None
            size, stride = size * more, stride if size > 1 else step
        strides.append(stride)
        size, stride = size // wanted, stride * wanted
    return strides[::-1]


def byte_strides(type: Attribute, shape: Sequence[int]) -> list[int]:
    """The strides of a tensor of this type that is seen as `shape`."""
    assert isinstance(type, TensorType)
    strides: list[int] | None = row_major_strides(shape)
    if isinstance(type.encoding, accel.OrderAttr):
        own, order = type.get_shape(), type.encoding.data
        strides = strides_in(shape, own, order) if len(order) == len(own) else None
    if strides is None:
        raise PassFailedException(f"{type} cannot be seen as {list(shape)}")
    return [stride * width(format_of(type)) for stride in strides]


@dataclass(frozen=True)
class Packing:
    """A weight of shape `whole`, stored as `tiles` in row-major order, each in whole bursts."""

    whole: Sequence[int]
    tiles: Sequence[int]
    width: int
    burst: int

    @staticmethod
    def of(dma: accel.DmaOp, burst: int) -> "Packing":
        view, sizes = dma.source.owner, dma.tile_sizes
        assert isinstance(view, lt.ViewOp)
        tiles = [sizes.get(index.variable or "", 1) for index in view.indices]
        return Packing(view.shape.data, tiles, width(format_of(dma.source)), burst)

    @property
    def counts(self) -> list[int]:
        return list(map(ceil_div, self.whole, self.tiles))

    @property
    def pitch(self) -> int:
        return int(round_up(prod(self.tiles) * self.width, self.burst))

    @property
    def size(self) -> int:
        return prod(self.counts) * self.pitch

    @property
    def tile_strides(self) -> list[int]:
        return [stride * self.pitch for stride in row_major_strides(self.counts)]

    @property
    def element_strides(self) -> list[int]:
        return [stride * self.width for stride in row_major_strides(self.tiles)]
