"""An ONNX node as its importer sees it, and the table of importers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.frontend.onnx_file import read_tensor
from accc.runtime.errors import Error
from accc.runtime.formats import Array

Importer: TypeAlias = Callable[[NnBuilder, "Node"], Value | Sequence[Value]]
IMPORTERS: dict[str, Importer] = {}
_REQUIRED = object()


def imports(*op_types: str) -> Callable[[Importer], Importer]:
    def register(importer: Importer) -> Importer:
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return importer

    return register


class Node:
    """Remembers which attributes were read, so that none is silently ignored."""

    def __init__(
        self,
        proto: onnx.NodeProto,
        operands: Sequence[Value | None],
        needed: Sequence[bool],
        opset: int,
        folder: Path | None,
    ) -> None:
        self.op_type: str = proto.op_type
        self.operands = operands
        self.needed = needed
        self.opset = opset
        self._folder = folder
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread = set(self._attributes)

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise Error(f"input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.operands[position] if position < len(self.operands) else None

    def all(self) -> list[Value]:
        return [self[position] for position in range(max(len(self.operands), 1))]

    def constant(self, position: int) -> Array:
        value = self[position]
        if not isinstance(value, np.ndarray):
            raise Error(
                f"input {position} depends on the data, and must be known when compiling; "
                "export the model with static shapes, or cut it with --outputs"
            )
        return value

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        self._unread.discard(name)
        if name not in self._attributes:
            if default is _REQUIRED:
                raise Error(f"the attribute {name!r} is missing")
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of the `supported` values; the first is its default."""
        value = self.attribute(name, supported[0])
        if value not in supported:
            raise Error(f"{name}={value!r} is not supported; these are: {list(supported)}")
        return value

    def integers(self, name: str, position: int) -> list[int] | None:
        """A list that old opsets give as the attribute `name`, and new ones as an input."""
        if self.optional(position) is not None:
            return [int(x) for x in self.constant(position).ravel()]
        value = self.attribute(name, None)
        return None if value is None else list(value)

    def refuse_unread_attributes(self) -> None:
        if self._unread:
            raise Error(f"the attribute {min(self._unread)!r} is not supported")


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def per_channel(b: NnBuilder, vector: Value, like: Value) -> Value:
    """`vector` shaped to broadcast along axis 1 of `like`."""
    return b.reshape(vector, (1, *shape(like)[1:2], *[1] * (len(shape(like)) - 2)))
