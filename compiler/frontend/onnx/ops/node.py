"""An ONNX node as its importer sees it, and the table of importers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto
from xdsl.ir import SSAValue

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.dialects.nn.ops import Shape
from accc.frontend.onnx.graph import text
from accc.frontend.onnx.ops.entries import Dequantised, Entry, Narrow, carrier, stored, tensor_of
from accc.frontend.onnx.ops.lengths import Count
from accc.runtime.errors import Error
from accc.runtime.formats import Array

# An output that is not needed may be None, or be left off the end.
Results: TypeAlias = Sequence[Entry | None]
Importer: TypeAlias = Callable[[NnBuilder, "Node"], Entry | Results]
F = TypeVar("F", bound=Importer)

# By the op's name, which follows its domain unless that is the standard one.
IMPORTERS: dict[str, Importer] = {}
_REQUIRED = object()


class NotConstantError(Error):
    """A tensor that decides a shape, or what runs, depends on the data."""

    value: SSAValue


class Place(Protocol):
    """Where in the model a node stands. It imports what the node holds."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path | None: ...

    def warn(self, message: str) -> None:
        """Tell the user something of this node."""

    def draw(self, own_name: str) -> None:
        """Note that this node is random, or refuse it if it has drawn before."""

    def count_of(self, mask: Value) -> Count | None:
        """The one count of all that this mask selects, or None if selections are refused."""

    def reserve(self, nodes: int) -> None:
        """Refuse now if this many more nodes would pass the limit."""

    def charge(self, nodes: int) -> None:
        """Count nodes towards the limit."""

    def subgraph(self, graph: onnx.GraphProto, operands: Sequence[Entry]) -> list[Entry]: ...

    def call(
        self,
        function: onnx.FunctionProto,
        operands: Sequence[Entry | None],
        attributes: Mapping[str, AttributeProto],
        needed: Sequence[bool],
        anonymous: bool = False,
    ) -> list[Entry | None]: ...


# ZigZag and Stream note on any node how many bits to assume. They do not change what it computes.
_NOTES = ("act_size", "weight_size", "output_size")


def imports(*op_types: str) -> Callable[[F], F]:
    def register(importer: F) -> F:
        IMPORTERS.update(dict.fromkeys(op_types, importer))
        return importer

    return register


def moves(importer: Callable[[NnBuilder, "Node"], Value | Sequence[Value]]) -> Importer:
    """For an op that only picks elements of its first input, which may then stay quantised."""

    def lifted(b: NnBuilder, node: Node) -> Entry | Results:
        first = node.entry(0)
        if isinstance(first, Dequantised) and first.is_per_tensor:
            first = replace(first, names=(*first.names, node.place.name))
        elif not isinstance(first, Narrow):
            return importer(b, node)
        node.operands[0] = first.value
        moved = importer(b, node)
        return [
            replace(first, value=x) for x in (moved if isinstance(moved, Sequence) else [moved])
        ]

    return lifted


@cache
def schema_of(kind: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(kind, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None


class Node:
    """Remembers which attributes were read, so that none is silently ignored."""

    def __init__(
        self,
        builder: NnBuilder,
        place: Place,
        op_type: str,
        opset: int,
        operands: Sequence[Entry | None],
        attributes: Mapping[str, AttributeProto],
        needed: Sequence[bool],
        name: str = "",
    ) -> None:
        self.place, self.name, self.op_type, self.opset = place, name, op_type, opset
        self.operands = list(operands)
        self.attributes = {name: x for name, x in attributes.items() if name not in _NOTES}
        self.needed = needed
        self.schema = schema_of(op_type, opset)
        self._builder = builder
        self._tensors: dict[Dequantised, Value] = {}
        self._unread = set(self.attributes)

    def imported(self, importer: Importer) -> Results:
        if self.schema is not None:
            self._check(self.schema)
        given = importer(self._builder, self)
        if self._unread:
            name = min(map(text, self._unread))
            raise Error(f"the attribute {name!r} is not supported; export the model without it")
        results = given if isinstance(given, Sequence) else [given]
        for position, wanted in enumerate(self.needed):
            if wanted and (position >= len(results) or results[position] is None):
                raise Error(f"its output {position} is not supported; export the model without it")
        return results

    def _check(self, schema: onnx.defs.OpSchema) -> None:
        if len(self.operands) > schema.max_input:
            raise Error(f"it takes {schema.max_input} inputs, not {len(self.operands)}")
        declared = schema.attributes
        for name, attribute in self.attributes.items():
            if name not in declared:
                raise Error(
                    f"opset {self.opset} gives it no attribute {name!r}; export the model again"
                )
            kind: Any = declared[name].type
            if attribute.type != int(kind):
                expected = AttributeProto.AttributeType.Name(int(kind))
                raise Error(f"the attribute {name!r} must be {expected}; export the model again")

    def wants(self, output: int) -> bool:
        return output < len(self.needed) and self.needed[output]

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def entry(self, position: int) -> Entry:
        entry = self.operands[position] if self.has(position) else None
        if entry is None:
            raise Error(f"input {position} is missing; export the model again")
        return entry

    def shape(self, position: int) -> Shape:
        return shape(carrier(self.entry(position)))

    def __getitem__(self, position: int) -> Value:
        entry = self.entry(position)
        if not isinstance(entry, Dequantised):
            return tensor_of(self._builder, entry)
        if entry not in self._tensors:
            self._tensors[entry] = tensor_of(self._builder, entry)
        return self._tensors[entry]

    def optional(self, position: int) -> Value | None:
        return self[position] if self.has(position) else None

    def all(self) -> list[Value]:
        return [self[position] for position in range(max(len(self.operands), 1))]

    def constant(self, position: int) -> Array:
        problem = f"input {position} makes a data-dependent shape or setting"
        return known(self._builder, self[position], problem)

    def scalar(self, position: int) -> Any:
        """A constant input of one element, as a Python number."""
        if (value := self.constant(position)).size != 1:
            raise Error(f"input {position} must hold one value, not {value.size}")
        return value.item()

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        self._unread.discard(name)
        if name not in self.attributes:
            if default is _REQUIRED:
                raise Error(f"the attribute {name!r} is missing; export the model again")
            return default
        value = onnx.helper.get_attribute_value(self.attributes[name])
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            value = stored(value, self.place.folder)
            self._builder.allow(carrier(value))
        elif isinstance(value, list):
            value = [text(x) if isinstance(x, bytes) else x for x in value]
        value = text(value) if isinstance(value, bytes) else value
        if self.schema is None and not _suits(value, default):
            raise Error(f"the attribute {name!r} has the wrong type; export the model again")
        return value

    def ignore(self, *names: str) -> None:
        """For attributes that cannot change the result."""
        self._unread.difference_update(names)

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of the `supported` values; the first is its default."""
        value = self.attribute(name, supported[0])
        if value not in supported:
            raise Error(f"{name}={value!r} is not supported; these are: {list(supported)}")
        return value

    def positive(self, name: str, default: Any = _REQUIRED) -> int:
        value = self.attribute(name, default)
        if not isinstance(value, int) or value < 1:
            raise Error(f"{name} must be a positive integer, not {value!r}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.choice(name, int(default), int(not default)))

    def integers(self, name: str, position: int) -> list[int] | None:
        """A list that old opsets give as the attribute `name`, and new ones as an input."""
        if self.has(position):
            return [int(x) for x in self.constant(position).ravel()]
        value = self.attribute(name, None)
        return None if value is None else list(value)


def _suits(value: Any, default: Any) -> bool:
    """For ops that onnx has no schema of: whether an attribute is of its default's kind."""
    if isinstance(default, list):
        return isinstance(value, list) and all(isinstance(x, int | float) for x in value)
    if isinstance(default, int | float | str):
        return isinstance(value, type(default)) or (
            isinstance(default, float) and type(value) is int
        )
    return True


def known(b: NnBuilder, value: Value, problem: str) -> Array:
    """The constant that `value` must be."""
    if isinstance(value := b.folded(b.widened(value)), np.ndarray):
        return value
    error = NotConstantError(
        f"{problem}, which does not fold and must be known when compiling; "
        "export the model with it constant, or cut the model with --outputs"
    )
    error.value = value
    raise error


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def on_axis(b: NnBuilder, vector: Value, axis: int, rank: int) -> Value:
    """`vector` shaped to broadcast along one axis."""
    (size,) = shape(vector) or (1,)
    return b.reshape(vector, [size if i == axis else 1 for i in range(rank)])


def per_channel(b: NnBuilder, vector: Value, like: Value) -> Value:
    """`vector` shaped to broadcast along axis 1 of `like`."""
    return b.reshape(vector, (1, *shape(like)[1:2], *[1] * (len(shape(like)) - 2)))
