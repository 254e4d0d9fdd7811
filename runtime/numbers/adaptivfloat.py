"""AdaptivFloat as FlexASR has it: a small float whose exponent bias is chosen for each tensor."""

import math
from dataclasses import dataclass

import numpy as np

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.numbers.base import NumberFormat
from accc.runtime.numbers.rounding import holder, round_to_integer

# FlexASR's registers hold b = bias + 10, from 0 to 7. Its fixed values have 14 fraction bits.
REGISTER_OFFSET = 10
FIXED_FRACTION = 14


@dataclass(frozen=True)
class AdaptivFloat(NumberFormat):
    """Sign, exponent e and mantissa m mean ±(1 + m / 2**mantissa_bits) * 2**(e + bias).

    e = m = 0 is zero. There are no subnormals, infinities or NaN. `encode` is the host's quantiser,
    and `encode_hardware` the chip's, which differs in its ties and at the bottom of the range.
    """

    bias: int
    bits: int = 8
    exponent_bits: int = 3

    def __post_init__(self) -> None:
        if not (1 <= self.exponent_bits <= min(8, self.bits - 2) and self.bits <= 16):
            raise Error(
                f"AdaptivFloat has up to 16 bits: a sign, 1 to 8 of exponent and some of mantissa; "
                f"{self.bits} bits with {self.exponent_bits} of exponent are not that"
            )

    @staticmethod
    def covering(largest: float, bits: int = 8, exponent_bits: int = 3) -> "AdaptivFloat":
        """The format whose top exponent is that of `largest`."""
        top = math.frexp(largest)[1] - 1 if 0 < largest < math.inf else 0
        return AdaptivFloat(top - (2**exponent_bits - 1), bits, exponent_bits)

    @staticmethod
    def from_register(b: int) -> "AdaptivFloat":
        return AdaptivFloat(b - REGISTER_OFFSET)

    @property
    def register(self) -> int:
        """The nearest bias that FlexASR's three bits can state."""
        return min(max(self.bias + REGISTER_OFFSET, 0), 7)

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def smallest(self) -> float:
        return float(self.decode(np.asarray(1)))

    @property
    def largest(self) -> float:
        return float(self.decode(np.asarray(self._sign - 1)))

    @property
    def _sign(self) -> int:
        return 1 << self.bits - 1

    def integers(self, codes: Array) -> Array:
        """The values in units of 2**(bias - mantissa_bits), as the multipliers see them."""
        if self.exponent_bits > 5:
            raise Error(f"{self.exponent_bits} exponent bits span more than 64-bit integers")
        return np.asarray(np.ldexp(self.decode(codes), self.mantissa_bits - self.bias), np.int64)

    def decode(self, codes: Array) -> Array:
        codes = np.asarray(codes, np.int64)
        size, one = codes & self._sign - 1, 1 << self.mantissa_bits
        exponent = (size >> self.mantissa_bits) + self.bias - self.mantissa_bits
        value = np.ldexp((one + size % one).astype(np.float64), exponent)
        return np.where(size == 0, 0.0, np.where(codes & self._sign, -value, value))

    def _sizes(self, x: Array, rounding: str) -> Array:
        """The codes without their signs, as if exponents had no bounds. Zero is far below all."""
        fraction, exponent = np.frexp(np.nan_to_num(np.asarray(x, np.float64)))
        one = 1 << self.mantissa_bits
        # A mantissa that rounds up to two carries into the exponent by itself.
        mantissa = np.abs(round_to_integer(fraction * 2 * one, rounding)).astype(np.int64) - one
        return np.where(fraction == 0, -1, (exponent - 1 - self.bias) * one + mantissa)

    def _with_sign(self, sizes: Array, negative: Array) -> Array:
        codes = np.minimum(sizes, self._sign - 1) + self._sign * negative
        return np.asarray(codes).astype(holder(self.bits, signed=False))

    def encode(self, x: Array) -> Array:
        """Ties go to even. Values from half the smallest magnitude up rise to it."""
        x = np.asarray(x, np.float64)
        kept = np.abs(x) >= self.smallest / 2
        return self._with_sign(np.maximum(self._sizes(x, "half_even"), 1) * kept, (x < 0) & kept)

    def encode_hardware(self, x: Array) -> Array:
        """Ties go up. What is left below the lowest exponent becomes +0."""
        sizes = self._sizes(x, "half_up")
        return self._with_sign(np.maximum(sizes, 0), (np.asarray(x) < 0) & (sizes >= 0))

    def overflows(self, x: Array) -> Array:
        return np.asarray(self._sizes(x, "half_even") >= self._sign)

    def to_fixed(self, codes: Array, fraction: int = FIXED_FRACTION) -> Array:
        """The values as integers with `fraction` fraction bits, rounded down."""
        return np.asarray(np.floor(np.ldexp(self.decode(codes), fraction)), np.int64)

    def from_fixed(self, x: Array, fraction: int = FIXED_FRACTION) -> Array:
        """The chip's codes of integers that have `fraction` fraction bits."""
        return self.encode_hardware(np.ldexp(np.asarray(x, np.float64), -fraction))
