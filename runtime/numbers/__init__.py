"""Number formats that NumPy lacks: fixed point, scaled integers, AdaptivFloat and small floats."""

from accc.runtime.numbers.adaptivfloat import AdaptivFloat
from accc.runtime.numbers.base import Census, NumberFormat
from accc.runtime.numbers.integers import Fixed, Scaled
from accc.runtime.numbers.rounding import (
    OVERFLOWS,
    ROUNDINGS,
    limits,
    narrow,
    round_to_integer,
    shift_right,
)
from accc.runtime.numbers.small_floats import SMALL_FLOATS, SmallFloat

__all__ = [
    "OVERFLOWS",
    "ROUNDINGS",
    "SMALL_FLOATS",
    "AdaptivFloat",
    "Census",
    "Fixed",
    "NumberFormat",
    "Scaled",
    "SmallFloat",
    "limits",
    "narrow",
    "round_to_integer",
    "shift_right",
]
