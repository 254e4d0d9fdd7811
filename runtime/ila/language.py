"""The language in which an ILA is written.

An ILA is bounded state, and instructions that each have a decode condition and updates. A command
is a set of named fields. Control expressions read those fields; vector expressions read the state
and give a typed tile. All updates of an instruction see the state as it was before any of them.
An instruction that starts a longer operation has a program instead, whose statements run in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from accc.runtime.errors import SimulationError
from accc.runtime.ila.control import Compute, Expression, Peek
from accc.runtime.ila.control import Control as Control
from accc.runtime.ila.control import Equal as Equal
from accc.runtime.ila.control import Field as Field
from accc.runtime.ila.control import control as control

Operand: TypeAlias = "Arithmetic | Expression | int"


def apply(function: str, *operands: Operand) -> Vector:
    """A scalar function. Numbers take the format of the last tile among the operands."""
    like = format_of(next(x for x in reversed(operands) if isinstance(x, Arithmetic)))
    tiles: Any = tuple(x if isinstance(x, Arithmetic) else Splat(x, like) for x in operands)
    return Apply(function, "bool" if function in ("eq", "lt", "le") else like, tiles)


def format_of(node: Any) -> Control:
    return format_of(node.tile) if isinstance(node, Pad | Slide) else node.format


def _binary(function: str, swapped: bool = False) -> Callable[[Arithmetic, Operand], Vector]:
    return lambda a, b: apply(function, b, a) if swapped else apply(function, a, b)


class Arithmetic:
    """Python's operators on tiles. Results keep the operands' format, and wrap in it."""

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __lshift__, __rshift__ = _binary("mul"), _binary("shl"), _binary("shr")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    eq, min, max = _binary("eq"), _binary("min"), _binary("max")

    def __bool__(self) -> bool:
        raise TypeError("a tile has no truth value; use apply('select', ...)")

    def cast(self: Any, format: str) -> Vector:
        return self if format_of(self) == format else Apply("cast", format, (self,))


@dataclass(frozen=True)
class Tile(Arithmetic):
    """Elements of a memory. As an expression it reads them. `address` and `strides` are bytes.

    In a program, an array of addresses gives one such tile for each, under the array's axes.
    """

    memory: str
    format: Control
    address: Control
    shape: Control
    strides: Control


@dataclass(frozen=True)
class Splat(Arithmetic):
    """One number, perhaps given as text, that broadcasts to any shape."""

    value: Control
    format: Control


@dataclass(frozen=True)
class Bytes(Arithmetic):
    """The `size` lowest bytes of a control value, such as the data of a bus write."""

    value: Control
    size: int
    format: str = "uint8"


@dataclass(frozen=True)
class Pad(Arithmetic):
    tile: Vector
    before: Control
    after: Control
    value: Control


@dataclass(frozen=True)
class Slide(Arithmetic):
    """Re-index a tile: result[i] = tile[origin + sum(i[d] * steps[d])], for i within `shape`."""

    tile: Vector
    shape: Control
    origin: Control
    steps: Control


@dataclass(frozen=True)
class Widen(Arithmetic):
    """The values of `records` of narrow weights.

    `axes` has that of their bytes, and a list of the axis and the size of each of their values.
    """

    tile: Vector
    records: Control
    axes: Control


@dataclass(frozen=True)
class Apply(Arithmetic):
    """A scalar function on every element; operands broadcast."""

    function: Control
    format: Control
    operands: tuple[Vector, ...]


@dataclass(frozen=True)
class Dot(Arithmetic):
    """The sum over `axes` of a broadcast product, computed in `format`."""

    left: Vector
    right: Vector
    axes: Control
    format: Control


@dataclass(frozen=True)
class Fold(Arithmetic):
    """A reduction over `axes`, computed in `format`."""

    function: Control
    tile: Vector
    axes: Control
    format: Control


@dataclass(frozen=True)
class Run(Arithmetic):
    """A scalar micro-program on every element. It reads as many ports as it has arguments."""

    program: Control
    ports: tuple[Vector, ...]


@dataclass(frozen=True)
class Opaque(Arithmetic):
    """A declared elementwise function: a table in simulation, and uninterpreted in proofs."""

    name: str
    operand: Vector


@dataclass(frozen=True)
class Lookup(Arithmetic):
    """The entry of a short `table` at each index. An index beyond it takes the nearest end."""

    table: Control
    format: str
    index: Vector


@dataclass(frozen=True)
class Argument(Arithmetic):
    """The operand, in the body of a `Function`."""

    format: str


@dataclass(frozen=True)
class Call(Arithmetic):
    """A declared `Function` on every element."""

    name: str
    format: Control
    operand: Vector
    parameters: tuple[Control, ...]


Vector: TypeAlias = (
    Tile
    | Splat
    | Bytes
    | Pad
    | Slide
    | Widen
    | Apply
    | Dot
    | Fold
    | Run
    | Opaque
    | Lookup
    | Argument
    | Call
)


@dataclass(frozen=True)
class OpaqueFunction:
    """A function of an integer operand; `table[i]` is its value on the bit pattern i."""

    name: str
    format: str
    table: tuple[int, ...]


@dataclass(frozen=True)
class Function:
    """An elementwise function of the `bits` lowest bits of its `Argument`, 20 at most.

    The simulator makes a table of it. A proof may leave it uninterpreted, or look inside.
    """

    name: str
    bits: int
    body: Vector
    parameters: tuple[str, ...] = ()

    def __call__(self, operand: Vector, *parameters: Control) -> Vector:
        return Call(self.name, format_of(self.body), operand, parameters)


@dataclass(frozen=True)
class Write:
    """With `traffic` off, it fetches instructions or the like, and its bytes are not counted."""

    target: Tile
    value: Vector
    traffic: bool = True


@dataclass(frozen=True)
class Let:
    """Gives a variable a value, for the rest of the instruction."""

    name: str
    value: Control


@dataclass(frozen=True)
class Set:
    """Puts the `size` lowest bytes of a value in a control memory."""

    memory: str
    address: Control
    size: int
    value: Control


@dataclass(frozen=True)
class If:
    condition: Control
    then: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class For:
    """Runs `body` with the variable `name` at 0, 1, ... up to `count`."""

    name: str
    count: Control
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Require:
    """A rule of the accelerator. A command that breaks it is an error."""

    condition: Control
    message: str


Statement: TypeAlias = Write | Let | Set | If | For | Require


@dataclass(frozen=True)
class Memory:
    """`size` bytes. Every access to an `off_chip` memory counts as traffic.

    A `control` memory holds registers or micro-code, which `Peek` reads. It is the same for every
    sample.
    """

    name: str
    size: int
    off_chip: bool = False
    control: bool = False


@dataclass(frozen=True)
class Port:
    """Where `size` bytes of a memory, from `offset` on, appear on a bus of 16-byte words.

    `modes` are those of the commands that write and read it; one that is empty does not exist.
    """

    memory: str
    base: int
    size: int
    offset: int = 0
    modes: tuple[str, str] = ("W", "R")


@dataclass(frozen=True)
class Instruction:
    name: str
    decode: Control
    updates: tuple[Write, ...] = ()
    program: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Ila:
    """`reset` runs before the first command. `trace` names the format of its traces."""

    name: str
    memories: tuple[Memory, ...]
    instructions: tuple[Instruction, ...]
    opaque: tuple[OpaqueFunction, ...] = ()
    functions: tuple[Function, ...] = ()
    ports: tuple[Port, ...] = ()
    reset: tuple[Statement, ...] = ()
    trace: str = "axi"

    def decode(self, command: Mapping[str, Any]) -> Instruction:
        matches = [i for i in self.instructions if control(i.decode, command)]
        if len(matches) != 1:
            shown = {k: hex(v) if isinstance(v, int) else v for k, v in command.items()}
            raise SimulationError(
                f"{len(matches)} instructions of {self.name} decode the command {shown}"
            )
        return matches[0]

    def function(self, name: str) -> OpaqueFunction:
        for function in self.opaque:
            if function.name == name:
                return function
        raise SimulationError(f"{self.name} does not declare the opaque function {name!r}")

    def definition(self, name: str) -> Function:
        for function in self.functions:
            if function.name == name:
                return function
        raise SimulationError(f"{self.name} does not declare the function {name!r}")


@dataclass(frozen=True)
class Command:
    """What the host sends to the accelerator."""

    fields: tuple[tuple[str, Any], ...]


def children(node: Any) -> Iterator[Vector]:
    """The vector expressions that one reads."""
    for value in vars(node).values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Arithmetic):
                yield item  # type: ignore[misc]


def uses(root: Vector) -> dict[int, tuple[Vector, int]]:
    """Each node of an expression by its `id`, with how often it is read. Nodes may be shared."""
    found: dict[int, tuple[Vector, int]] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        _, seen = found.get(id(node), (node, 0))
        found[id(node)] = node, seen + 1
        if not seen:
            pending += children(node)
    return found


_NODES: dict[str, Any] = {
    node.__name__: node
    for node in (
        *(Field, Equal, Peek, Compute),
        *(
            Tile,
            Splat,
            Bytes,
            Pad,
            Slide,
            Widen,
            Apply,
            Dot,
            Fold,
            Run,
            Opaque,
            Lookup,
            Argument,
            Call,
        ),
        *(Write, Let, Set, If, For, Require, Command),
        *(OpaqueFunction, Function, Memory, Port, Instruction, Ila),
    )
}
_SAME = "Same"


def to_json(root: Any) -> Any:
    """A node that was written before is given by its number, in the order of completion."""
    numbers: dict[int, int] = {}

    def write(node: Any) -> Any:
        if isinstance(node, tuple | list):
            return [write(item) for item in node]
        if type(node).__name__ not in _NODES:
            return node
        if id(node) in numbers:
            return {_SAME: numbers[id(node)]}
        data = {type(node).__name__: [write(getattr(node, f.name)) for f in fields(node)]}
        numbers[id(node)] = len(numbers)
        return data

    return write(root)


def from_json(root: Any) -> Any:
    nodes: list[Any] = []

    def read(data: Any) -> Any:
        if isinstance(data, list):
            return tuple([read(item) for item in data])
        if not isinstance(data, dict):
            return data
        ((name, values),) = data.items()
        if name == _SAME:
            return nodes[values]
        nodes.append(_NODES[name](*read(values)))
        return nodes[-1]

    return read(root)
