"""Floats from float32 down to four bits, through ml_dtypes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.runtime.errors import Error, UnavailableError, suggestion
from accc.runtime.formats import Array
from accc.runtime.numbers.base import NumberFormat

# Name -> bits.
SMALL_FLOATS = {
    "float32": 32,
    **dict.fromkeys(("float16", "bfloat16"), 16),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e3m4"), 8),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
    "float4_e2m1fn": 4,
}


def _library() -> Any:
    try:
        import ml_dtypes
    except ImportError as error:
        raise UnavailableError("small floats need ml_dtypes: pip install ml_dtypes") from error
    return ml_dtypes


@dataclass(frozen=True)
class SmallFloat(NumberFormat):
    """A code means `scale` times the float that has its bits. Ties go to even; it saturates."""

    name: str
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in SMALL_FLOATS:
            raise Error(f"{self.name!r} is no small float; {suggestion(self.name, SMALL_FLOATS)}")

    @staticmethod
    def covering(largest: float, name: str) -> "SmallFloat":
        """The format whose greatest code means `largest`."""
        return SmallFloat(name, largest / SmallFloat(name).largest if largest > 0 else 1.0)

    @property
    def bits(self) -> int:
        return SMALL_FLOATS[self.name]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(_library(), self.name, self.name))
        return dtype

    @property
    def info(self) -> Any:
        """As `numpy.finfo`, before scaling."""
        return _library().finfo(self.dtype)

    @property
    def largest(self) -> float:
        return float(self.info.max) * self.scale

    def encode(self, x: Array) -> Array:
        top = float(self.info.max)
        scaled = np.clip(np.asarray(x, np.float64) / self.scale, -top, top)
        return np.asarray(scaled).astype(self.dtype).view(f"u{self.dtype.itemsize}")

    def decode(self, codes: Array) -> Array:
        floats = np.asarray(codes, f"u{self.dtype.itemsize}").view(self.dtype)
        return np.asarray(floats.astype(np.float64) * self.scale)

    def overflows(self, x: Array) -> Array:
        half_step = 2.0 ** (np.floor(np.log2(float(self.info.max))) - self.info.nmant - 1)
        return np.asarray(np.abs(x) >= np.float64(self.largest + half_step * self.scale))
