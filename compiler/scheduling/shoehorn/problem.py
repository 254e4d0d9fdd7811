"""What Shoehorn is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """Positions `sum(dim * coefficient)`. Those outside `low..high` are padding, made on chip."""

    terms: tuple[tuple[str, int], ...]
    low: int
    high: int


@dataclass(frozen=True)
class Operand:
    """An array in DRAM whose elements take `width` bytes."""

    axes: tuple[Axis, ...]
    width: int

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
    """

    dims: tuple[tuple[str, int], ...]
    reductions: tuple[tuple[str, int], ...]
    inputs: tuple[Operand, ...]
    extras: tuple[Operand, ...]
    accumulator_width: int
    result_width: int
    store_width: int

    @property
    def extents(self) -> dict[str, int]:
        return dict(self.dims + self.reductions)

    @property
    def output(self) -> int:
        """The number by which a `Stage` names the output."""
        return len(self.inputs)

    def broadcasts(self, extra: Operand) -> bool:
        return not extra.dims >= dict(self.dims).keys()

    def drains(self, extra: Operand) -> bool:
        """Whether an extra is as large as the output, and so passes through in slices."""
        return all(len(axis.terms) <= 1 for axis in extra.axes) and (
            sorted(axis.terms for axis in extra.axes if axis.terms)
            == sorted(((dim, 1),) for dim, _ in self.dims)
            and all(axis.low <= 0 for axis in extra.axes)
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
    a finished tile meets its full-size extras and leaves.
    """

    nodes: tuple[str | Stage, ...]
    steps: Mapping[str, int]
    hoisted: bool
    drain: tuple[str, int] | None
    space: int
    traffic: int
