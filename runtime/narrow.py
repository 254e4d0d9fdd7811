"""Narrow weights: packed codes of 1 to 8 bits, with a scale and a zero point for each block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from accc.runtime.formats import INTEGERS, Array, numpy_type

# The widths in which codes are stored. Others take the next of these.
WIDTHS = (1, 2, 4, 8)


def pack(codes: Array, bits: int, axis: int) -> Array:
    """Neighbours along `axis` share a byte, the first lowest. A last byte is filled with zeros."""
    if (count := 8 // bits) == 1:
        return codes.astype(np.uint8, copy=False)
    along = np.moveaxis(codes.astype(np.uint8, copy=False), axis, 0)
    packed = along[::count].copy("K")
    for place in range(1, count):
        part = along[place::count]
        packed[: len(part)] |= part << np.uint8(place * bits)
    return np.moveaxis(packed, 0, axis)


def unpack(packed: Array, bits: int, axis: int, size: int) -> Array:
    """The first `size` codes along `axis`, a byte each."""
    along, count = np.moveaxis(packed, axis, 0), 8 // bits
    if count == 1:
        return np.moveaxis(along[:size], 0, axis)
    codes = np.empty_like(along, shape=(len(along) * count, *along.shape[1:]))
    for place in range(count):
        codes[place::count] = along >> np.uint8(place * bits) & np.uint8((1 << bits) - 1)
    return np.moveaxis(codes[:size], 0, axis)


def tightest_axis(shape: Sequence[int], bits: int, among: Sequence[int]) -> int:
    """The last of the axes along which packing wastes least."""
    return min(reversed(among), key=lambda axis: -shape[axis] % (8 // bits) / shape[axis])


def spread(values: Array, blocks: Sequence[int], shape: Sequence[int]) -> Array:
    """A value of each block, repeated so that it broadcasts over `shape`."""
    for axis, (block, size) in enumerate(zip(blocks, shape, strict=True)):
        if block > 1 and values.shape[axis] > 1:
            values = np.repeat(values, block, axis)[(slice(None),) * axis + (slice(size),)]
    return values


def rounded(values: Array, format: str) -> Array:
    return (np.rint(values) if format in INTEGERS else values).astype(
        numpy_type(format), copy=False
    )


@dataclass(frozen=True, eq=False)
class NarrowWeights:
    """An element is `(code - zero) * scale`, or with a `table`, `(table[code] - zero) * scale`.

    `packed` has the unsigned codes, packed along `axis`. `blocks` is the shape of the elements that
    share one of the `scales`. `zeros` has the shape of those, or a single element.
    """

    shape: tuple[int, ...]
    bits: int
    axis: int
    blocks: tuple[int, ...]
    packed: Array
    scales: Array
    zeros: Array
    table: Array | None = None

    @staticmethod
    def of(
        codes: Array,
        bits: int,
        blocks: Sequence[int],
        scales: Array,
        zeros: Array,
        table: Array | None = None,
    ) -> "NarrowWeights":
        """From unsigned codes of a byte each. They are packed along the axis that wastes least."""
        bits = next(width for width in WIDTHS if width >= bits)
        sizes = codes.shape
        axis = tightest_axis(sizes, bits, range(codes.ndim))
        if table is not None:
            table = np.pad(table.astype(np.float32), (0, (1 << bits) - len(table)), "edge")
        layout = sizes, bits, axis, tuple(blocks)
        return NarrowWeights(*layout, pack(codes, bits, axis), scales, zeros, table).simplified()

    @staticmethod
    def of_integers(values: Array, bits: int, signed: bool) -> "NarrowWeights":
        """Integers that stand for themselves."""
        zero = np.asarray(signed << bits - 1, np.uint8)
        codes = values.astype(np.uint8) + zero
        return NarrowWeights.of(codes, bits, values.shape, np.ones((), np.float16), zero)

    @staticmethod
    def of_levels(
        levels: Array, blocks: Sequence[int], scales: Array, zeros: Array
    ) -> "NarrowWeights | None":
        """`(levels - zeros) * scales`, if the levels are small integers or have few values."""
        if levels.dtype.kind in "iu":
            exact = zeros.dtype.kind in "iu"
            ends = [int(f(x)) for x in (levels, *[zeros] * exact) for f in (np.min, np.max)]
            low, bits = min(ends), (max(ends) - min(ends)).bit_length()
            if bits <= 8 and not (bits > 1 and np.isin(levels, ends[:2]).all()):
                codes = levels.astype(np.uint8) - np.uint8(low % 256)
                return NarrowWeights.of(codes, bits, blocks, scales, zeros.astype(np.float64) - low)
        patterns = levels.view(f"u{levels.itemsize}")
        if len(np.unique(patterns.flat[:4096])) > 256:
            return None
        distinct = np.unique(patterns)
        table = distinct.view(levels.dtype)
        if len(table) > 256 or not (np.isfinite(table) & (table.astype(np.float32) == table)).all():
            return None
        bits = (len(table) - 1).bit_length()
        return NarrowWeights.of(
            np.searchsorted(distinct, patterns), bits, blocks, scales, zeros, table
        )

    @staticmethod
    def joined(parts: Sequence["NarrowWeights"], axis: int) -> "NarrowWeights":
        """Parts without a table, whose bits, and whose blocks on the other axes, are the same."""

        def by_position(part: NarrowWeights, values: Array) -> Array:
            at = np.arange(part.shape[axis]) // part.blocks[axis]
            return np.broadcast_to(values, part.scales.shape).take(at, axis)

        first = parts[0]
        codes = np.concatenate([x.codes() for x in parts], axis)
        scales = np.concatenate([by_position(x, x.scales) for x in parts], axis)
        zeros = np.concatenate([by_position(x, x.zeros).astype(np.float32) for x in parts], axis)
        blocks = [1 if i == axis else block for i, block in enumerate(first.blocks)]
        return NarrowWeights.of(codes, first.bits, blocks, scales, zeros)

    def simplified(self) -> "NarrowWeights":
        """With one zero point if all are the same, in a byte if they are codes."""
        scales, zeros = self.scales, self.zeros
        if (zeros == zeros.flat[0]).all():
            zeros = zeros.flat[:1].reshape([1] * len(self.shape))
        else:
            scales, zeros = np.broadcast_arrays(scales, zeros)
        if (zeros == np.clip(np.rint(zeros.astype(np.float32)), 0, (1 << self.bits) - 1)).all():
            zeros = zeros.astype(np.uint8)
        elif zeros.dtype.name != "bfloat16":
            with np.errstate(over="ignore"):
                half = zeros.astype(np.float16)
            zeros = half if (half == zeros).all() else zeros.astype(np.float32)
        scales = scales.reshape(scales.shape or [1] * len(self.shape))
        sizes = zip(self.blocks, self.shape, scales.shape, strict=True)
        blocks = tuple(block if count > 1 else size for block, size, count in sizes)
        return replace(self, blocks=blocks, scales=scales, zeros=zeros)

    @property
    def arrays(self) -> list[Array]:
        return [x for x in (self.packed, self.scales, self.zeros, self.table) if x is not None]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    def codes(self) -> Array:
        return unpack(self.packed, self.bits, self.axis, self.shape[self.axis])

    def values(self, format: str = "float32") -> Array:
        """They are computed in float32, and rounded once."""
        codes = self.codes()
        values = codes.astype(np.float32) if self.table is None else self.table[codes]
        with np.errstate(all="ignore"):
            values -= spread(self.zeros.astype(np.float32), self.blocks, self.shape)
            values *= spread(self.scales.astype(np.float32), self.blocks, self.shape)
            return rounded(values, format)

    def transposed(self, order: Sequence[int]) -> "NarrowWeights":
        shape, blocks = (tuple(x[i] for i in order) for x in (self.shape, self.blocks))
        packed, scales, zeros = (x.transpose(order) for x in self.arrays[:3])
        axis = list(order).index(self.axis)
        return NarrowWeights(shape, self.bits, axis, blocks, packed, scales, zeros, self.table)

    def reshaped(self, shape: Sequence[int]) -> "NarrowWeights":
        old, new = ([i for i, size in enumerate(x) if size > 1] for x in (self.shape, shape))
        if [self.shape[i] for i in old] != [shape[i] for i in new] or self.axis not in old:
            return self.moved(lambda x: x.reshape(shape))
        source = dict(zip(new, old, strict=True))

        def sizes(own: Sequence[int]) -> tuple[int, ...]:
            return tuple(own[source[i]] if i in source else 1 for i in range(len(shape)))

        packed, scales, zeros = (x.reshape(sizes(x.shape)) for x in self.arrays[:3])
        layout = tuple(shape), self.bits, new[old.index(self.axis)], sizes(self.blocks)
        return NarrowWeights(*layout, packed, scales, zeros, self.table)

    def moved(self, move: Callable[[Array], Array]) -> "NarrowWeights":
        """After a `move` that only picks elements. Blocks that it cuts up become smaller ones."""
        numbers = np.arange(self.scales.size, dtype=np.min_scalar_type(self.scales.size))
        numbers = spread(numbers.reshape(self.scales.shape), self.blocks, self.shape)
        numbers, blocks = move(np.broadcast_to(numbers, self.shape)), []
        for axis, size in reversed(list(enumerate(numbers.shape))):
            along = np.moveaxis(numbers, axis, 0)
            changes = (along[1:] != along[:-1]).any(tuple(range(1, along.ndim)))
            blocks.append(int(np.gcd.reduce(np.flatnonzero(changes) + 1)) or size)
            numbers = np.moveaxis(along[:: blocks[-1]], 0, axis)
        zeros = self.zeros if self.zeros.size == 1 else self.zeros.ravel()[numbers]
        parameters = self.scales.ravel()[numbers], zeros, self.table
        return NarrowWeights.of(move(self.codes()), self.bits, blocks[::-1], *parameters)

    def packed_along(self, axes: Sequence[int]) -> "NarrowWeights":
        """Along one of these axes."""
        if (axis := tightest_axis(self.shape, self.bits, axes)) == self.axis:
            return self
        return replace(self, axis=axis, packed=pack(self.codes(), self.bits, axis))

    def in_bytes(self) -> "NarrowWeights":
        """With a byte for each code."""
        parameters = self.scales, self.zeros, self.table
        return NarrowWeights.of(self.codes(), 8, self.blocks, *parameters)
