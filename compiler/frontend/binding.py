"""What the user settles of a model's inputs, beside their shapes."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accc.dialects.nn.builder import compact
from accc.runtime.errors import Error
from accc.runtime.formats import Array, numpy_type

# The name of a first dimension that the model leaves without one.
BATCH = "batch"


@dataclass(frozen=True)
class Binding:
    """`dims` gives symbolic dimensions a size, and `fixed` gives inputs a value.

    `state` has, for an input, the output that is its next value. With a `capacity`, the state that
    grows is a cache of so many tokens. With `seed_weights`, those that are missing are made up.
    """

    dims: Mapping[str, int] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    capacity: int | None = None
    seed_weights: bool = False

    def __bool__(self) -> bool:
        return bool(self.dims or self.fixed or self.state or self.capacity or self.seed_weights)


def as_array(name: str, given: Any) -> Array:
    try:
        return np.asarray(given)
    except ValueError as error:
        raise Error(f"--fix: the value of {name!r} is not an array: {error}") from error


def fixed_value(name: str, given: Any, shape: tuple[int, ...], format: str) -> Array:
    """One number fills the input. Floats may be rounded; integers must survive exactly."""
    array = as_array(name, given)
    if array.dtype.kind not in "biuf" and array.dtype.name != format:
        raise Error(f"--fix: {name!r} takes numbers, not {array.dtype}")
    with np.errstate(all="ignore"):
        value = array.astype(numpy_type(format))
    if "float" not in format and not np.array_equal(value, array):
        raise Error(f"--fix: {name!r} takes {format}, which cannot hold the value")
    return np.broadcast_to(value, shape)


def to_text(x: Array) -> dict[str, Any]:
    """As plain data, for the IR and the manifest."""
    least = compact(x)
    data = base64.b64encode(zlib.compress(least.tobytes())).decode()
    return {"dtype": x.dtype.name, "shape": x.shape, "stored": least.shape, "data": data}


def from_text(entry: Mapping[str, Any]) -> Array:
    data = np.frombuffer(
        zlib.decompress(base64.b64decode(entry["data"])), numpy_type(entry["dtype"])
    )
    return np.broadcast_to(data.reshape(entry["stored"]), entry["shape"])
