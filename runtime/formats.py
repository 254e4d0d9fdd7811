"""Number formats, known everywhere by their NumPy names."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from accc.runtime.errors import Error, UnavailableError

Array: TypeAlias = npt.NDArray[Any]
Number: TypeAlias = int | float

# Four exponent bits and three of mantissa. It has no infinity, so a conversion to it saturates.
FLOAT8, LARGEST_FLOAT8 = "float8_e4m3fn", 448.0
FLOATS = ("float16", "bfloat16", "float32", "float64", FLOAT8)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
# What quantised tensors are stored in.
BYTES = ("int8", "uint8", FLOAT8)
FORMATS = (*FLOATS, *INTEGERS, "bool")


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name not in FORMATS:
        raise Error(f"the number format {name!r} is not supported; use {', '.join(FORMATS)}")
    if name in ("bfloat16", FLOAT8):
        try:
            import ml_dtypes
        except ImportError as error:
            raise UnavailableError(f"{name} needs ml_dtypes: pip install ml_dtypes") from error
        extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extension
    return np.dtype(name)


def converted(x: npt.ArrayLike, name: str) -> Array:
    """`x` in the format `name`. Floats round to the nearest even, and float8 saturates."""
    array = np.asarray(x)
    if name == FLOAT8 and array.dtype != numpy_type(name):
        array = np.asarray(np.clip(array.astype(np.float32), -LARGEST_FLOAT8, LARGEST_FLOAT8))
    return array.astype(numpy_type(name), copy=False)


def width(name: str) -> int:
    """Bytes in one element."""
    return numpy_type(name).itemsize


def working_format(name: str) -> str:
    """The format in which arithmetic on `name` is done before it is rounded back."""
    return "float32" if name in ("float16", "bfloat16", FLOAT8) else name


def identity(function: str, name: str) -> Number:
    """The value that a reduction by `function` starts from."""
    if function in ("add", "mul"):
        return int(function == "mul")
    if name == FLOAT8:
        return -LARGEST_FLOAT8 if function == "max" else LARGEST_FLOAT8
    if name in FLOATS:
        return -np.inf if function == "max" else np.inf
    if name == "bool":
        return int(function == "min")
    limits = np.iinfo(name)
    return int(limits.min if function == "max" else limits.max)


def parse_number(text: str) -> Number:
    """Read what `str` wrote. Numbers are stored as text because JSON lacks inf and -0.0."""
    return int(text) if text.lstrip("-").isdigit() else float(text)
