"""Tensors whose length, and sizes whose value, follow one number that is known at run time."""

from dataclasses import dataclass, field, replace

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.dialects.nn.expression import select
from accc.frontend.indexing import positions
from accc.runtime.formats import Array, Number


@dataclass(frozen=True, eq=False)
class Count:
    """A scalar `value` from 0 to `most`: the tokens in a cache, or the true flags of a `mask`."""

    most: int
    value: Value
    mask: Value | None = None

    @property
    def values(self) -> Array:
        return np.arange(self.most + 1)


@dataclass(frozen=True, eq=False)
class Varying:
    """A small tensor, such as a shape, that is `table[count]`."""

    count: Count
    table: Array

    @staticmethod
    def of(count: Count, table: Array) -> "Varying | Array":
        return np.asarray(table[0]) if (table == table[0]).all() else Varying(count, table)

    def at_run_time(self, b: NnBuilder) -> Value:
        first, steps = np.asarray(self.table[0]), np.diff(self.table, axis=0)
        if self.table.dtype.kind == "i" and (steps == steps[0]).all():
            step = np.asarray(steps[0])
            return b.compute(lambda a, b, n: a + b * n.to(a.format), first, step, self.count.value)
        return b.gather(self.table, self.count.value, 0)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A tensor that has `lengths[count]` entries along `axis`, held in `value` at its longest.

    The entries are those that the count's mask flags, or else the first ones. If it is `gapped`,
    they are the first `count` and then those from `count.most` on, as when new tokens are joined to
    a cache that is not full. `zeros` says that the padding is 0. `joins` has the two sides of such
    a join, and what NonZero gives are the `coordinates` of a tensor of this shape.
    """

    value: Value
    axis: int
    count: Count
    lengths: Array
    gapped: bool = False
    zeros: bool = False
    joins: "tuple[Ragged, Value] | None" = None
    coordinates: tuple[int, ...] = ()
    _relaid: list["Ragged"] = field(default_factory=list, init=False)

    def holding(self, value: Value, axis: int | None = None, zeros: bool = False) -> "Ragged":
        """Another tensor with the same entries."""
        axis = self.axis if axis is None else axis
        return Ragged(value, axis, self.count, self.lengths, self.gapped, zeros)

    @property
    def size(self) -> int:
        return shape(self.value)[self.axis]

    @property
    def follows_count(self) -> bool:
        """Whether its length is the count plus a constant."""
        return self.count.mask is None and bool((np.diff(self.lengths) == 1).all())

    def length(self, b: NnBuilder) -> Value:
        return Varying(self.count, self.lengths).at_run_time(b)

    def valid(self, b: NnBuilder) -> Value:
        """Which positions hold entries, shaped to broadcast."""
        at, most = positions(shape(self.value), self.axis), self.count.most
        if self.count.mask is not None:
            flags = b.expand(b.reshape(self.count.mask, (most, 1)), (most, self.size // most))
            return b.reshape(flags, at.shape)
        if self.gapped:
            return b.compute(lambda at, n: (at < n) | (at >= most), at, self.count.value)
        return b.compute(lambda at, length: at < length.to(at.format), at, self.length(b))

    def padded_with(self, b: NnBuilder, fill: Number) -> Value:
        if self.zeros and not fill:
            return self.value
        return b.apply("select", self.valid(b), self.value, fill)

    def places(self, b: NnBuilder) -> Value:
        """The number of the entry at each position of a gapped axis."""
        at, most = positions([self.size], 0), self.count.most
        return b.compute(lambda at, n: select(at < most, at, at - most + n), at, self.count.value)

    def laid_out(self, b: NnBuilder, gapped: bool) -> "Ragged":
        """With a gap, or without. Layers that share a mask share its copy."""
        if gapped == self.gapped or self.size == self.count.most:
            return self if gapped == self.gapped else replace(self, gapped=gapped)
        if not self._relaid:
            gap, last = self.count.most, self.size - 1
            if gapped:
                sources = self.places(b)
            else:
                sources = b.compute(
                    lambda at, n: select(
                        at < n, at, select(at - n + gap > last, last, at - n + gap)
                    ),
                    positions([self.size], 0),
                    self.count.value,
                )
            moved = self.holding(b.gather(self.value, sources, self.axis))
            self._relaid.append(replace(moved, gapped=gapped))
        return self._relaid[0]

    def followed_by(self, b: NnBuilder, new: Value) -> "Ragged":
        joined = b.concat([self.laid_out(b, True).value, new], self.axis)
        lengths = self.lengths + shape(new)[self.axis]
        zeros = self.zeros and (self.gapped or self.size == self.count.most)
        return Ragged(joined, self.axis, self.count, lengths, True, zeros, (self, new))
