"""What Shoehorn is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass

from accc.scheduling.errors import expect


@dataclass(frozen=True)
class Memory:
    """`size` bytes on chip. Each buffer in it takes a whole number of banks, of `bank` bytes."""

    size: int
    bank: int = 1

    def __post_init__(self) -> None:
        expect(self.size >= 0 and self.bank > 0, f"{self} needs a size, and banks of 1 or more")


@dataclass(frozen=True)
class Axis:
    """Positions `sum(dim * coefficient)`. Those outside `low..high` are padding, made on chip."""

    terms: tuple[tuple[str, int], ...]
    low: int
    high: int


@dataclass(frozen=True)
class Operand:
    """An array in DRAM whose elements take `width` bytes, staged in the memory of that number.

    With `stores_padding`, padding takes room in the buffer. It is never traffic.
    """

    axes: tuple[Axis, ...]
    width: int
    memory: int = 0
    stores_padding: bool = False

    @property
    def dims(self) -> frozenset[str]:
        return frozenset(dim for axis in self.axes for dim, _ in axis.terms)


@dataclass(frozen=True)
class Problem:
    """One operator: `inputs` are reduced into an accumulator, and `extras` join it at the end.

    The output spans `dims`. Operands that already lie on chip are left out. A width of 0 says that
    no buffer is needed: for the accumulator, when there is none or it is the resident output; for
    `result_width`, when results replace the accumulator or go to a resident output.
    `store_width` is 0 when the output stays on chip.

    A tile of a dimension in `multiples` is a multiple of that number, or the whole dimension.
    With `double_buffered`, a buffer inside a loop takes twice its room, and none shares room with
    another. `spills` lets partial sums go to DRAM, and `slides` lets a window keep its halo.
    """

    dims: tuple[tuple[str, int], ...]
    reductions: tuple[tuple[str, int], ...]
    inputs: tuple[Operand, ...]
    extras: tuple[Operand, ...]
    accumulator_width: int
    result_width: int
    store_width: int
    multiples: tuple[tuple[str, int], ...] = ()
    accumulator_memory: int = 0
    result_memory: int = 0
    double_buffered: bool = False
    spills: bool = True
    slides: bool = True

    def __post_init__(self) -> None:
        extents, operands = self.extents, self.inputs + self.extras
        expect(len(extents) == len(self.dims + self.reductions), "a dimension is declared twice")
        for dim, number in (*extents.items(), *self.multiples):
            expect(number > 0, f"the extent and multiple of {dim!r} must be positive, not {number}")
        used = frozenset(dict(self.multiples)).union(*(operand.dims for operand in operands))
        expect(used <= extents.keys(), f"{sorted(used - extents.keys())} are not dimensions")
        for extra in self.extras:
            expect(extra.dims <= dict(self.dims).keys(), "an extra cannot use a reduced dimension")
        widths = [self.accumulator_width, self.result_width, self.store_width]
        expect(min(widths + [x.width for x in operands]) >= 0, "a width cannot be negative")
        expect(min(self.memories) >= 0, "memories are numbered from 0")

    @property
    def extents(self) -> dict[str, int]:
        return dict(self.dims + self.reductions)

    @property
    def output(self) -> int:
        """The number by which a `Stage` names the output."""
        return len(self.inputs)

    @property
    def memories(self) -> set[int]:
        """The numbers of the memories that it names."""
        operands = self.inputs + self.extras
        return {self.accumulator_memory, self.result_memory, *(x.memory for x in operands)}

    def unit(self, dim: str) -> int:
        """The smallest tile of a dimension."""
        return min(dict(self.multiples).get(dim, 1), self.extents[dim])

    def broadcasts(self, extra: Operand) -> bool:
        return not extra.dims >= dict(self.dims).keys()

    def drains(self, extra: Operand) -> bool:
        """Whether an extra is as large as the output, and so passes through in slices."""
        return all(len(axis.terms) <= 1 for axis in extra.axes) and (
            sorted(axis.terms for axis in extra.axes if axis.terms)
            == sorted(((dim, 1),) for dim, _ in self.dims)
            and all(axis.low <= 0 <= axis.high for axis in extra.axes)
            and all(a.high >= self.extents[a.terms[0][0]] - 1 for a in extra.axes if a.terms)
            and bool(self.reductions)
        )


@dataclass(frozen=True)
class Stage:
    """A buffer for an operand. A `sliding` one keeps its halo along the loop just outside it."""

    operand: int
    sliding: bool = False


@dataclass(frozen=True)
class Tiling:
    """Loops, named by their dimension, and stages, from the outside in.

    With `hoisted`, the extras that broadcast are loaded whole before all loops; otherwise each
    comes with every finished output tile. `drain` is the dimension and step of the loop in which
    a finished tile meets its full-size extras and leaves. `spaces` has the bytes of each memory.
    """

    nodes: tuple[str | Stage, ...]
    steps: Mapping[str, int]
    hoisted: bool
    drain: tuple[str, int] | None
    spaces: tuple[int, ...]
    traffic: int

    @property
    def space(self) -> int:
        """The bytes that it takes of the first memory."""
        return self.spaces[0]


@dataclass(frozen=True)
class Solution:
    """`tiling` is None if none fits. No tiling that fits moves less than `lower_bound`."""

    tiling: Tiling | None
    lower_bound: int
    reason: str
