"""The boxes of elements that linear tiles cover, for all iterations of a nest at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.program import describe
from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div


@dataclass(frozen=True)
class Ranges:
    """The current range of each dimension, with one entry for each visit of a point in a nest."""

    count: int
    starts: Mapping[str, Array]
    sizes: Mapping[str, Array]

    @staticmethod
    def whole(extents: Mapping[str, int]) -> "Ranges":
        starts = {dim: np.zeros(1, np.int64) for dim in extents}
        return Ranges(1, starts, {dim: np.full(1, n, np.int64) for dim, n in extents.items()})

    def take(self, visits: Array) -> "Ranges":
        starts = {dim: values[visits] for dim, values in self.starts.items()}
        return Ranges(len(visits), starts, {dim: n[visits] for dim, n in self.sizes.items()})

    def split(self, dim: str, step: int) -> tuple["Ranges", Array]:
        """The ranges in the body of a loop, and for each the outer visit that it belongs to."""
        trips = ceil_div(self.sizes[dim], step)
        parents = np.repeat(np.arange(self.count), trips)
        skipped = (np.arange(len(parents)) - (np.cumsum(trips) - trips)[parents]) * step
        inner = self.take(parents)
        starts = {**inner.starts, dim: inner.starts[dim] + skipped}
        sizes = {**inner.sizes, dim: np.minimum(inner.sizes[dim] - skipped, step)}
        return Ranges(inner.count, starts, sizes), parents


@dataclass(frozen=True)
class Axis:
    """One axis of a tile, counted in the elements that it can touch.

    The position `sum(dim * coefficient)` is the tensor's index `offset + scale * position`, and
    lies within the tensor from `low` to `high`, both included.
    """

    terms: tuple[tuple[str, int], ...]
    scale: int
    offset: int
    low: int
    high: int

    @staticmethod
    def of(index: Index, size: int) -> "Axis":
        scale = gcd(*(coefficient for _, coefficient in index.terms)) or 1
        terms = tuple((str(dim), coefficient // scale) for dim, coefficient in index.terms)
        offset = index.constant
        return Axis(terms, scale, offset, -(offset // scale), (size - 1 - offset) // scale)

    def span(self, ranges: Ranges) -> tuple[Array, Array]:
        """The first and last position that the ranges reach, padding included."""
        first = last = np.zeros(ranges.count, np.int64)
        for dim, coefficient in self.terms:
            start, reach = ranges.starts[dim] * coefficient, (ranges.sizes[dim] - 1) * coefficient
            first, last = first + start + np.minimum(reach, 0), last + start + np.maximum(reach, 0)
        return first, last

    def stored(self, ranges: Ranges) -> tuple[Array, Array]:
        """The first position of the span that is in the tensor, and how many are."""
        first, last = self.span(ranges)
        first = np.maximum(first, self.low)
        return first, np.maximum(np.minimum(last, self.high) - first + 1, 0)

    def capacity(self, sizes: Mapping[str, int]) -> int:
        """Room for a tile of these sizes. Padding is never stored."""
        span = 1 + sum(abs(coefficient) * (sizes[dim] - 1) for dim, coefficient in self.terms)
        return max(min(span, self.high - self.low + 1), 0)


def axes_of(tile: SSAValue) -> list[Axis]:
    op = lt.tile_op(tile)
    if isinstance(op, lt.StorageOp) and op.like is not None:
        return axes_of(op.like)
    if not is_linear(op):
        raise PassFailedException(f"in {describe(op)}: DMA needs direct, linear indices")
    if isinstance(op, lt.WindowOp):
        return list(map(Axis.of, op.indices, op.shape.data))
    extents = op.nest.extents
    return [Axis.of(index, extents[str(index.variable)]) for index in op.indices]


def is_linear(op: lt.TileOp) -> bool:
    indirect = isinstance(op, lt.ViewOp) and bool(op.lookups)
    return not indirect and all(index.is_linear for index in op.indices)


def buffer_shape(op: lt.StorageOp) -> list[int]:
    sizes = op.tile_sizes
    return [axis.capacity(sizes) for axis in axes_of(op.result)]


def buffer_bytes(op: lt.StorageOp) -> int:
    return prod(buffer_shape(op)) * width(format_of(op.result))
