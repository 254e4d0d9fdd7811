"""How a value loses its low bits (rounding) and its high bits (overflow)."""

import numpy as np

from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array

# The `half_` modes take the nearest integer, and name where a tie goes.
ROUNDINGS = ("floor", "zero", "half_up", "half_down", "half_zero", "half_away", "half_even")
# `symmetric` saturates without the most negative code, and `zero` gives 0 for what does not fit.
OVERFLOWS = ("saturate", "symmetric", "wrap", "zero")


def check_modes(rounding: str = "floor", overflow: str = "wrap") -> None:
    for kind, mode, known in (("rounding", rounding, ROUNDINGS), ("overflow", overflow, OVERFLOWS)):
        if mode not in known:
            raise Error(f"{mode!r} is no {kind} mode; {suggestion(str(mode), known)}")


def round_to_integer(x: Array, rounding: str) -> Array:
    """Floats as whole numbers, still in their own type."""
    check_modes(rounding)
    if rounding in ("floor", "zero", "half_even"):
        return np.asarray({"floor": np.floor, "zero": np.trunc, "half_even": np.rint}[rounding](x))
    # floor(x + 0.5) would be wrong just below one half, where the sum itself is rounded.
    whole = np.trunc(x)
    with np.errstate(invalid="ignore"):
        rest = np.abs(x - whole)
    outwards = {"half_up": x > 0, "half_down": x < 0, "half_zero": False, "half_away": True}
    return np.asarray(whole + np.copysign((rest > 0.5) | (rest == 0.5) & outwards[rounding], x))


def shift_right(x: Array, amount: int | Array, rounding: str = "floor") -> Array:
    """Integers divided by 2**amount, as int64. A negative amount shifts left."""
    check_modes(rounding)
    x = np.asarray(x, np.int64) << np.maximum(-np.asarray(amount, np.int64), 0)
    amount = np.maximum(amount, 0).astype(np.int64)
    if rounding == "floor":
        return np.asarray(x >> amount)
    below = (1 << amount) - 1
    if rounding == "zero":
        return np.asarray((x + np.where(x < 0, below, 0)) >> amount)
    up: Array | bool = rounding == "half_up"
    if rounding == "half_even":
        up = (x >> amount) & 1 == 1
    elif rounding in ("half_zero", "half_away"):
        up = (x < 0) == (rounding == "half_zero")
    return np.asarray((x + ((below + up) >> 1)) >> amount)


def limits(bits: int, signed: bool = True, overflow: str = "saturate") -> tuple[int, int]:
    """The least and the greatest code."""
    if not signed:
        return 0, (1 << bits) - 1
    high = (1 << bits - 1) - 1
    return -high - (overflow != "symmetric"), high


def narrow(x: Array, bits: int, overflow: str, signed: bool = True) -> Array:
    """Whole numbers brought into `bits` bits. They keep their type, which must hold the result."""
    check_modes(overflow=overflow)
    x = np.asarray(x)
    low, high = limits(bits, signed, overflow)
    if overflow == "zero":
        return np.where((x < low) | (x > high), np.zeros((), x.dtype), x)
    if overflow != "wrap":
        return np.asarray(np.clip(x, low, high))
    if x.dtype.kind == "f":
        rest = np.mod(x.astype(np.float64), 1 << bits)
        return np.where(rest > high, rest - (1 << bits), rest).astype(x.dtype)
    wrapped = (x.astype(np.int64) - low & (1 << bits) - 1) + low
    return np.asarray(wrapped).astype(x.dtype, copy=False)


def holder(bits: int, signed: bool = True) -> str:
    """The narrowest NumPy integer with room for `bits` bits."""
    return f"{'' if signed else 'u'}int{next(n for n in (8, 16, 32, 64) if n >= bits)}"
