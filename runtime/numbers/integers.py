"""Formats whose codes are integers with a constant step: fixed point, and integers with scales."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.numbers.base import NumberFormat
from accc.runtime.numbers.rounding import (
    check_modes,
    holder,
    limits,
    narrow,
    round_to_integer,
    shift_right,
)

MOST_BITS = 48  # float64 must hold every code, with room to round


class _Uniform(NumberFormat):
    """NaN has the code of zero, and an infinity saturates in every mode."""

    bits: int
    rounding: str
    overflow: str
    signed: bool

    def __post_init__(self) -> None:
        check_modes(self.rounding, self.overflow)
        if not 1 + self.signed <= self.bits <= MOST_BITS:
            raise Error(f"a format has {1 + self.signed} to {MOST_BITS} bits, not {self.bits}")

    @property
    def limits(self) -> tuple[int, int]:
        return limits(self.bits, self.signed, self.overflow)

    @property
    def holder(self) -> str:
        return holder(self.bits, self.signed)

    @abstractmethod
    def _unbounded(self, x: Array) -> Array:
        """The codes that `x` would have with any number of bits."""

    def encode(self, x: Array) -> Array:
        low, high = self.limits
        codes = self._unbounded(np.where(np.isnan(x), 0, np.asarray(x, np.float64)))
        codes = np.nan_to_num(codes, posinf=high, neginf=low)
        return narrow(codes, self.bits, self.overflow, self.signed).astype(self.holder)

    def overflows(self, x: Array) -> Array:
        low, high = self.limits
        codes = self._unbounded(np.asarray(x, np.float64))
        return np.asarray((codes < low) | (codes > high))


@dataclass(frozen=True)
class Fixed(_Uniform):
    """`bits` in all, `fraction` of them after the binary point, which may lie outside them."""

    bits: int
    fraction: int
    rounding: str = "half_even"
    overflow: str = "saturate"
    signed: bool = True

    @staticmethod
    def covering(
        largest: float, bits: int, rounding: str = "half_even", overflow: str = "saturate"
    ) -> "Fixed":
        """The signed format with the most fraction bits that holds magnitudes up to `largest`."""
        steps = limits(bits)[1] / largest if 0 < largest < math.inf else 2.0 ** (bits - 1)
        return Fixed(bits, math.frexp(steps)[1] - 1, rounding, overflow)

    def _unbounded(self, x: Array) -> Array:
        return round_to_integer(np.ldexp(x, self.fraction), self.rounding)

    def decode(self, codes: Array) -> Array:
        return np.asarray(np.ldexp(np.asarray(codes, np.float64), -self.fraction))

    def convert(self, codes: Array, fraction: int) -> Array:
        """The codes, in this format, of integers that have `fraction` fraction bits."""
        shifted = shift_right(codes, fraction - self.fraction, self.rounding)
        return narrow(shifted, self.bits, self.overflow, self.signed).astype(self.holder)


@dataclass(frozen=True, eq=False)
class Scaled(_Uniform):
    """The code q means (q - zero_point) * scale. An array of scales broadcasts."""

    bits: int
    scale: float | Array
    zero_point: int = 0
    rounding: str = "half_even"
    overflow: str = "saturate"
    signed: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.all(np.isfinite(self.scale) & np.greater(self.scale, 0)):
            raise Error(f"a scale must be positive and finite, not {self.scale}")

    @staticmethod
    def covering(
        largest: float | Array, bits: int, rounding: str = "half_even", signed: bool = True
    ) -> "Scaled":
        """The format whose greatest code means `largest`."""
        scale = np.where(np.greater(largest, 0), largest, 1.0) / limits(bits, signed)[1]
        return Scaled(bits, scale if scale.ndim else float(scale), 0, rounding, signed=signed)

    def _unbounded(self, x: Array) -> Array:
        return np.asarray(round_to_integer(x / self.scale, self.rounding) + self.zero_point)

    def decode(self, codes: Array) -> Array:
        return np.asarray((np.asarray(codes, np.float64) - self.zero_point) * self.scale)
