"""Packs narrow weights in strips of 16 columns, as the tensor cores' registers hold them."""

from dataclasses import dataclass
from math import frexp

import numpy as np

from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.dialects.nn.narrow import DequantizeOp
from accc.runtime.formats import Array, numpy_type, width
from accc.runtime.integers import ceil_div
from accc.runtime.narrow import NarrowWeights, pack
from accc.targets.cuda.weights import padded

STRIP, CHUNK = 16, 64
# An instruction's register has no channels further apart than this.
LEAST_BLOCK = 8
_LINE_BYTES = 128


def shared_channels(block: int, channels: int) -> int:
    """How many channels share a scale in a strip: a power of two."""
    return max(1 << (channels - 1).bit_length(), CHUNK) if block >= channels else block & -block


@dataclass(frozen=True)
class Packing:
    """A column has `bits` for each channel, and so many bytes for each `block` of them."""

    bits: int
    block: int
    block_bytes: int

    @staticmethod
    def of(op: DequantizeOp) -> "Packing":
        """As far as types tell it, so perhaps larger than that of the `Strips`."""
        zeros = 4 if width(format_of(op.zeros)) > 1 else int(bytes_of(op.zeros) > 1)
        block = shared_channels(op.blocks.data[2], shape_of(op.result)[2])
        return Packing(op.bits.data, block, width(format_of(op.result)) + zeros)

    def column_bytes(self, depth: int) -> int:
        """What a step of `depth` channels reads for one column."""
        return depth * self.bits // 8 + ceil_div(depth, self.block) * self.block_bytes


@dataclass(frozen=True)
class Strips:
    """Weights over g, n and k, for a product in `format`. `narrow.cuh` describes the layout.

    It does not depend on the tile, so that all kernels of one weight share it.
    """

    weights: NarrowWeights
    format: str

    @property
    def block(self) -> int:
        return shared_channels(self.weights.blocks[2], self.weights.shape[2])

    @property
    def has_zeros(self) -> bool:
        zeros = self.weights.zeros
        return zeros.size > 1 or zeros.dtype != np.uint8 or zeros.item() >> self.weights.bits > 0

    @property
    def zero_format(self) -> str:
        zeros = self.weights.zeros
        if zeros.dtype == np.uint8 and not int(zeros.max()) >> self.weights.bits:
            return "uint8"
        return "float16" if zeros.dtype == np.float16 else "float32"

    @property
    def table_bytes(self) -> int:
        return 0 if self.weights.table is None else self.weights.table.nbytes

    @property
    def packing(self) -> Packing:
        each = width(self.format) + self.has_zeros * width(self.zero_format)
        return Packing(self.weights.bits, self.block, each)

    def exponent(self) -> int:
        """Scales are stored times two to this, which keeps small ones precise in float16."""
        if self.format != "float16":
            return 0
        w = self.weights
        scale, zero, entry = (
            float(np.nan_to_num(np.abs(x.astype(np.float32)), posinf=0).max())
            for x in (w.scales, w.zeros, np.asarray(1 << w.bits) if w.table is None else w.table)
        )
        return min(15 - frexp(scale * max(entry + zero, 1))[1], 100)

    def packed(self) -> Array:
        w = self.weights
        codes = padded(w.codes(), 1, STRIP, CHUNK)
        groups, strips, channels = len(codes), codes.shape[1] // STRIP, codes.shape[2]
        # A lane has two columns. A channel's digits are a step of 16, and then by the format these.
        digits = {"r": 2, "l": 4, "h": 2} if width(self.format) == 2 else {"h": 2, "r": 2, "l": 4}
        fields = codes.reshape(groups * strips, 2, 8, channels // CHUNK, 4, *digits.values())
        # strip, upper column, quad, chunk, step, register, lane of the quad, half of the word
        fields = np.einsum(f"nuqcs{''.join(digits)}->sruncqlh", fields)
        fields = fields.reshape(16, groups * strips, -1, 32, 2)
        # Bytes as [vector, word, byte of the half, strip, chunk, lane, half].
        data = pack(fields, w.bits, 0).reshape(-1, min(w.bits, 4), 2, *fields.shape[1:])
        data = data.transpose(3, 4, 0, 5, 1, 6, 2).reshape(groups * strips, -1)

        scales = np.ldexp(w.scales.astype(np.float32), self.exponent())
        parameters = [(scales, self.format), *[(w.zeros, self.zero_format)] * self.has_zeros]
        blocks = np.concatenate([self._by_block(*each, channels) for each in parameters], 2)
        rows = padded(np.concatenate([data, blocks.reshape(len(data), -1)], 1), 1, _LINE_BYTES)
        table = np.zeros(0, np.float32) if w.table is None else np.ascontiguousarray(w.table)
        return np.concatenate([padded(table.view(np.uint8), _LINE_BYTES), rows.ravel()])

    def _by_block(self, values: Array, format: str, channels: int) -> Array:
        """Bytes over strips and blocks, with the two columns of a row of lanes side by side."""
        w = self.weights
        starts = range(w.shape[0]), range(w.shape[1]), range(0, channels, self.block)
        for axis, (at, block) in enumerate(zip(starts, w.blocks, strict=True)):
            values = values.take(np.asarray(at) // block, axis, mode="clip")
        values = padded(values.astype(numpy_type(format)), 1, STRIP, 1)
        pairs = values.reshape(-1, 2, 8, values.shape[2]).transpose(0, 3, 2, 1)
        return np.ascontiguousarray(pairs).view(np.uint8).reshape(*pairs.shape[:2], -1)
