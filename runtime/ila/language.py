"""The language in which an ILA is written.

An ILA is bounded state, and instructions that each have a decode condition and updates. A command
is a set of named fields. Control expressions read those fields; vector expressions read the state
and give a typed tile. All updates of an instruction see the state as it was before any of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from accc.runtime.errors import SimulationError


@dataclass(frozen=True)
class Field:
    """The value of one field of the command."""

    name: str


@dataclass(frozen=True)
class Equal:
    left: Control
    right: Control


Control: TypeAlias = "Field | Equal | int | str | tuple[Any, ...]"


@dataclass(frozen=True)
class Tile:
    """Elements of a memory. As an expression it reads them. `address` and `strides` are bytes."""

    memory: str
    format: Control
    address: Control
    shape: Control
    strides: Control


@dataclass(frozen=True)
class Splat:
    """One number, given as text, that broadcasts to any shape."""

    value: Control
    format: Control


@dataclass(frozen=True)
class Pad:
    tile: Vector
    before: Control
    after: Control
    value: Control


@dataclass(frozen=True)
class Slide:
    """Re-index a tile: result[i] = tile[origin + sum(i[d] * steps[d])], for i within `shape`."""

    tile: Vector
    shape: Control
    origin: Control
    steps: Control


@dataclass(frozen=True)
class Apply:
    """A scalar function on every element; operands broadcast."""

    function: Control
    format: Control
    operands: tuple[Vector, ...]


@dataclass(frozen=True)
class Dot:
    """The sum over `axes` of a broadcast product, computed in `format`."""

    left: Vector
    right: Vector
    axes: Control
    format: Control


@dataclass(frozen=True)
class Fold:
    """A reduction over `axes`, computed in `format`."""

    function: Control
    tile: Vector
    axes: Control
    format: Control


@dataclass(frozen=True)
class Run:
    """A scalar micro-program on every element. It reads as many ports as it has arguments."""

    program: Control
    ports: tuple[Vector, ...]


@dataclass(frozen=True)
class Opaque:
    """A declared elementwise function: a table in simulation, and uninterpreted in proofs."""

    name: str
    operand: Vector


Vector: TypeAlias = Tile | Splat | Pad | Slide | Apply | Dot | Fold | Run | Opaque


@dataclass(frozen=True)
class OpaqueFunction:
    """A function of an integer operand; `table[i]` is its value on the bit pattern i."""

    name: str
    format: str
    table: tuple[int, ...]


@dataclass(frozen=True)
class Write:
    target: Tile
    value: Vector


@dataclass(frozen=True)
class Memory:
    """`size` bytes. Every access to an `off_chip` memory counts as traffic."""

    name: str
    size: int
    off_chip: bool = False


@dataclass(frozen=True)
class Instruction:
    name: str
    decode: Control
    updates: tuple[Write, ...]


@dataclass(frozen=True)
class Ila:
    name: str
    memories: tuple[Memory, ...]
    instructions: tuple[Instruction, ...]
    opaque: tuple[OpaqueFunction, ...] = ()

    def decode(self, command: Mapping[str, Any]) -> Instruction:
        matches = [i for i in self.instructions if control(i.decode, command)]
        if len(matches) != 1:
            raise SimulationError(
                f"{len(matches)} instructions of {self.name} decode the command {dict(command)}"
            )
        return matches[0]

    def function(self, name: str) -> OpaqueFunction:
        for function in self.opaque:
            if function.name == name:
                return function
        raise SimulationError(f"{self.name} does not declare the opaque function {name!r}")


def control(expression: Control, command: Mapping[str, Any]) -> Any:
    """The value of a control expression."""
    match expression:
        case Field(name):
            if name not in command:
                raise SimulationError(f"a command lacks the field {name!r}")
            return command[name]
        case Equal(left, right):
            return control(left, command) == control(right, command)
    return expression


_NODES: dict[str, Any] = {
    node.__name__: node
    for node in (
        *(Field, Equal, Tile, Splat, Pad, Slide, Apply, Dot, Fold, Run, Opaque),
        *(OpaqueFunction, Write, Memory, Instruction, Ila),
    )
}


def to_json(node: Any) -> Any:
    if isinstance(node, tuple):
        return [to_json(item) for item in node]
    if type(node).__name__ in _NODES:
        return {type(node).__name__: [to_json(getattr(node, f.name)) for f in fields(node)]}
    return node


def from_json(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(from_json(item) for item in data)
    if isinstance(data, dict):
        ((name, values),) = data.items()
        return _NODES[name](*from_json(values))
    return data
