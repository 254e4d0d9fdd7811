"""Narrow weights as records: the codes of a run of channels, and then its scale and zero point."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array, numpy_type, width
from accc.runtime.integers import ceil_div
from accc.runtime.narrow import pack, rounded, unpack


@dataclass(frozen=True)
class Records:
    """A record has `count` codes of `bits`, which are widened to `format`.

    A code stands for `first` more than itself, or for its entry of a `table`. From that the zero
    point is taken, and the rest is scaled, as far as `zero` and `scale` name formats for them.
    """

    count: int
    bits: int
    format: str
    scale: str = ""
    zero: str = ""
    first: float = 0.0
    table: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        parameters = sum(width(format) for format in (self.scale, self.zero) if format)
        return ceil_div(self.count * self.bits, 8) + parameters

    def encode(self, codes: Array, scales: Array, zeros: Array) -> Array:
        """The last axis of `codes` is a record's, and the others have a scale and a zero point."""
        parts = [pack(codes, self.bits, -1)]
        for values, format in ((scales, self.scale), (zeros, self.zero)):
            if format:
                whole = np.broadcast_to(values, (*codes.shape[:-1], 1))
                parts.append(np.ascontiguousarray(whole, numpy_type(format)).view(np.uint8))
        return np.concatenate(parts, -1)

    def decode(self, data: Array, along: int, onto: Mapping[int, int]) -> Array:
        """The values of records whose bytes lie `along` an axis. `onto` sizes their axes."""
        data = np.moveaxis(data, along, -1)
        codes, end = unpack(data, self.bits, -1, self.count), self.size
        table = self.table or np.arange(1 << self.bits) + self.first
        values = np.asarray(table, np.float32)[codes]
        for function, format in ((np.subtract, self.zero), (np.multiply, self.scale)):
            if format:
                part = np.ascontiguousarray(data[..., end - width(format) : end])
                values = function(values, part.view(numpy_type(format)).astype(np.float32))
                end -= width(format)
        values = np.expand_dims(rounded(values, self.format), along).squeeze(tuple(onto))
        values = values.reshape(*values.shape[:-1], *onto.values())
        return np.moveaxis(values, range(-len(onto), 0), list(onto))
