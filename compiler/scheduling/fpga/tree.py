"""A design as the models see it: a looptree with its counts worked out, and no IR.

Any count may be an array. One tree then stands for many designs of the same shape, and a model
judges them all at once.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")

# A number, or an array with one for each design.
Count: TypeAlias = Any

OPERATIONS = (
    "float_add",
    "float_multiply",
    "float_function",
    "narrow_multiply",
    "wide_multiply",
    "constant_multiply",
    "logic",
)
# The iterations of these loops exist side by side, as copies of their body.
SPATIAL = ("unrolled", "simd", "unit")
# Bytes that DDR moves as one.
LINE_BYTES = 64
# Cycles from reading a partial sum in block RAM until its successor can be read.
RAM_RECURRENCE = 16


@dataclass(frozen=True)
class Transfer:
    """One place that reads or writes DDR, and its `bytes` in the whole run.

    In a compute unit it has `ports` load-store units, each `width` bytes wide. A port meets `run`
    consecutive bytes, which start on a line if `aligned` is 1, and the next run starts `jump`
    bytes after this one did. `reuse` is how often the average element moves.
    """

    store: bool
    bytes: Count
    run: Count
    jump: Count
    width: Count
    ports: Count = 1
    aligned: Count = 1
    reuse: Count = 1


@dataclass(frozen=True)
class Memory:
    """Storage on chip, in one compute unit: `banks` of `depth` words of `bits`."""

    registers: bool
    bits: Count
    depth: Count
    banks: Count = 1


@dataclass(frozen=True)
class Use:
    """One place that needs `words` different words of a memory in the same cycle."""

    memory: int
    store: bool
    words: Count = 1


@dataclass(frozen=True)
class Step:
    """A leaf, a copy or a channel's end. It takes its whole tile in one cycle.

    `operations` counts all of its arithmetic, and `chain` what lies on its longest path.
    """

    operations: Mapping[str, Count] = field(default_factory=dict)
    chain: Mapping[str, Count] = field(default_factory=dict)
    transfers: tuple[Transfer, ...] = ()
    uses: tuple[Use, ...] = ()


@dataclass(frozen=True)
class Loop:
    """`trips` is a mean, where tiles are ragged; of a spatial loop, the number of copies.

    A `staged` loop runs the parts of its body at once, on different iterations. `recurrence` says
    what an iteration waits for from the one before: a "float" or "logic" result in a register, or
    one in "ram". `shifts` says that it moves a shift register.
    """

    kind: str
    trips: Count
    body: tuple["Node", ...]
    staged: bool = False
    recurrence: str | None = None
    shifts: bool = False


@dataclass(frozen=True)
class Tasks:
    """Bodies that run side by side."""

    bodies: tuple[tuple["Node", ...], ...]


@dataclass(frozen=True)
class Barrier:
    """Where the work-items of a group wait for each other."""


Node: TypeAlias = Step | Loop | Tasks | Barrier


@dataclass(frozen=True)
class Tree:
    """With `threaded`, work-items share a pipeline; otherwise each task is a single work-item."""

    body: tuple[Node, ...]
    memories: tuple[Memory, ...] = ()
    channels: tuple[Memory, ...] = ()
    threaded: bool = False

    def walk(self) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
        """Each node, and the loops around it from the outside in."""
        return _walk(self.body, ())

    def steps(self) -> Iterator[tuple[Step, tuple[Loop, ...]]]:
        return ((node, loops) for node, loops in self.walk() if isinstance(node, Step))

    def transfers(self) -> Iterator[tuple[Transfer, tuple[Loop, ...]]]:
        return ((each, loops) for step, loops in self.steps() for each in step.transfers)

    @property
    def global_bytes(self) -> Count:
        return sum(transfer.bytes for transfer, _ in self.transfers())


def _walk(body: Sequence[Node], loops: tuple[Loop, ...]) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
    for node in body:
        yield node, loops
        if isinstance(node, Loop):
            yield from _walk(node.body, (*loops, node))
        elif isinstance(node, Tasks):
            for task in node.bodies:
                yield from _walk(task, loops)


def trips_of(loops: Sequence[Loop], *kinds: str) -> Count:
    """The product of the trips of those loops that are of one of the `kinds`."""
    total: Count = 1
    for loop in loops:
        if loop.kind in kinds:
            total = total * loop.trips
    return total


def has_rolled_loop(body: Sequence[Node]) -> Count:
    found: Count = False
    for node, _ in _walk(body, ()):
        if isinstance(node, Loop) and node.kind not in SPATIAL:
            found = found | (node.trips > 1)
    return found


def largest(values: Sequence[Count], least: Count = 0) -> Count:
    for value in values:
        least = np.maximum(least, value)
    return least


def _shape(thing: Any) -> Any:
    """Everything but the counts. Positions of memories are part of the shape."""
    if is_dataclass(thing):
        parts = ((f.name, getattr(thing, f.name)) for f in fields(thing))
        return type(thing), *(x if name == "memory" else _shape(x) for name, x in parts)
    if isinstance(thing, tuple):
        return tuple(map(_shape, thing))
    if isinstance(thing, Mapping):
        return tuple(sorted(thing))
    return thing if isinstance(thing, str | bool) else None


def _stacked(things: Sequence[Any]) -> Any:
    first = things[0]
    if is_dataclass(first) and not isinstance(first, type):
        names = (f.name for f in fields(first) if f.name != "memory")
        return replace(first, **{n: _stacked([getattr(x, n) for x in things]) for n in names})
    if isinstance(first, tuple):
        return tuple(map(_stacked, zip(*things, strict=True)))
    if isinstance(first, Mapping):
        return {key: _stacked([x[key] for x in things]) for key in first}
    return first if first is None or isinstance(first, str | bool) else np.array(things, float)


class Forest:
    """Many trees, with those of one shape stacked into a single tree of arrays."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        alike: dict[Any, list[int]] = defaultdict(list)
        for position, tree in enumerate(trees):
            alike[_shape(tree)].append(position)
        self.size = len(trees)
        self.groups: list[tuple[Any, Tree]] = [
            (np.array(positions), _stacked([trees[i] for i in positions]))
            for positions in alike.values()
        ]

    def gather(self, values: Sequence[Count]) -> Any:
        """One array in the trees' first order, from a value for each group."""
        leading = np.broadcast_shapes(*(np.shape(value)[:-1] for value in values))
        whole = np.empty((*leading, self.size))
        for (positions, _), value in zip(self.groups, values, strict=True):
            whole[..., positions] = value
        return whole
