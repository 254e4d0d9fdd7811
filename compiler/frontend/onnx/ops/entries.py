"""What a name in an ONNX graph can stand for while the graph is imported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.frontend.element_types import ElementType
from accc.frontend.onnx.file import read_sparse_tensor, read_tensor
from accc.frontend.onnx.ops.lengths import Ragged, Varying
from accc.runtime.errors import Error
from accc.runtime.formats import FLOAT8, width
from accc.runtime.narrow import NarrowWeights


def _same(a: Value, b: Value) -> bool:
    return a is b or (
        isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b)
    )


@dataclass(frozen=True, eq=False)
class Narrow:
    """A tensor of 4-bit integers, 8-bit floats or the like, held in a wider format."""

    value: Value
    type: ElementType


@dataclass(frozen=True, eq=False)
class Dequantised:
    """`(value - zero) * scale`, left undone so that a reader can work on the integers.

    `scale` and `zero` are scalars, or broadcast at equal rank. `names` are the nodes behind it.
    Integers in bytes may need fewer `bits`.
    """

    value: Value
    scale: Value
    zero: Value
    format: str
    names: tuple[str, ...]
    bits: int = 8
    _folded: list[Value] = field(default_factory=list, init=False)

    @property
    def is_per_tensor(self) -> bool:
        return shape(self.scale) == shape(self.zero) == ()

    @property
    def is_in_bytes(self) -> bool:
        return format(self.value) in ("int8", "uint8")

    @property
    def is_in_float8(self) -> bool:
        centred = isinstance(self.zero, np.ndarray) and not self.zero.any()
        return format(self.value) == FLOAT8 and centred

    @property
    def keeps_order(self) -> bool:
        """Whether a larger integer always stands for a larger value."""
        return self.is_per_tensor and isinstance(self.scale, np.ndarray) and bool(self.scale > 0)

    def has_scale(self, scale: Value, zero: Value) -> bool:
        return _same(self.scale, scale) and _same(self.zero, zero)

    def is_scaled_as(self, other: object) -> bool:
        return (
            isinstance(other, Dequantised)
            and self.is_per_tensor
            and (format(self.value), self.format) == (format(other.value), other.format)
            and self.has_scale(other.scale, other.zero)
        )

    def varies_along(self, *axes: int) -> bool:
        return any(shape(x) and shape(x)[a] > 1 for x in (self.scale, self.zero) for a in axes)

    def kept_narrow(self, b: NnBuilder, blocks: Sequence[int] = ()) -> Value | None:
        """Constant weights in their few bits. With `blocks`, there is a scale for each of those."""
        parts = [x for x in (self.value, self.scale, self.zero) if isinstance(x, np.ndarray)]
        if len(parts) < 3 or parts[0].ndim < 2 or self.format == "float64" or not parts[0].size:
            return None
        levels, scales, zeros = parts
        stored = NarrowWeights.of_levels(levels, blocks or [1] * levels.ndim, scales, zeros)
        if stored is None or stored.nbytes >= levels.size * width(self.format):
            return None
        return b.narrow(stored, self.format)

    def in_floats(self, b: NnBuilder) -> Value:
        """Each reader converts for itself, so that only the integers are ever stored."""
        if self._folded:
            return self._folded[0]
        if (narrow := self.kept_narrow(b)) is not None:
            self._folded.append(narrow)
            return narrow
        exact = "int32" if "int" in format(self.value) else "float32"
        here, b.location = b.location, program.location(self.names)
        result = b.compute(
            lambda q, zero, scale: (q.to(exact) - zero.to(exact)).to(scale.format) * scale,
            self.value,
            self.zero,
            self.scale,
            to=self.format,
        )
        b.location = here
        if isinstance(result, np.ndarray):
            self._folded.append(result)
        return result


@dataclass(frozen=True, eq=False)
class TensorList:
    """An ONNX sequence. Its length is known when compiling."""

    items: tuple[Value, ...]


Entry: TypeAlias = Value | Narrow | Dequantised | TensorList | Ragged | Varying


def typed(value: Value, element: ElementType) -> Entry:
    return Narrow(value, element) if element.is_narrow else value


def stored(tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path | None) -> Entry:
    if isinstance(tensor, onnx.SparseTensorProto):
        return typed(read_sparse_tensor(tensor, folder), ElementType.of(tensor.values.data_type))
    return typed(read_tensor(tensor, folder), ElementType.of(tensor.data_type))


def carrier(entry: Entry) -> Value:
    """The tensor that gives an entry its shape."""
    if isinstance(entry, TensorList):
        raise Error("it is a sequence where a tensor is needed; join it with ConcatFromSequence")
    if isinstance(entry, Varying):
        return np.asarray(entry.table[-1])
    return entry.value if isinstance(entry, Narrow | Dequantised | Ragged) else entry


def tensor_of(b: NnBuilder, entry: Entry) -> Value:
    if isinstance(entry, Ragged):
        raise Error("its shape depends on the data, or on the length of the cache")
    if isinstance(entry, Varying):
        return entry.at_run_time(b)
    return entry.in_floats(b) if isinstance(entry, Dequantised) else carrier(entry)


def type_of(entry: Entry) -> ElementType:
    if isinstance(entry, Narrow):
        return entry.type
    return ElementType(entry.format if isinstance(entry, Dequantised) else format(carrier(entry)))


def depends_on_data(entry: object) -> bool:
    return isinstance(entry.value if isinstance(entry, Narrow | Dequantised) else entry, SSAValue)
