"""What Shoehorn is asked, and what it answers."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import compress
from math import prod
from operator import or_

from accc.runtime.npu.mapping import Mapping as ArrayMapping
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

    Only time and energy depend on the rest. In DRAM, positions lie `strides` bytes apart, or else
    in row-major order, from the byte `offset` on. A `packed` operand is stored tile by tile.
    One `in_flash` comes from there.
    """

    axes: tuple[Axis, ...]
    width: int
    memory: int = 0
    stores_padding: bool = False
    strides: tuple[int, ...] = ()
    offset: int = 0
    packed: bool = False
    in_flash: bool = False

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Searches look their results up by operands and problems, many times over."""
        return hash((self.axes, self.width, self.strides))

    @cached_property
    def dims(self) -> frozenset[str]:
        return frozenset(dim for axis in self.axes for dim, _ in axis.terms)

    def without(self, dims: Collection[str]) -> "Operand":
        """At one position of some dimensions, each of which has an axis to itself."""
        fixed = [any(dim in dims for dim, _ in axis.terms) for axis in self.axes]
        axes = tuple(
            Axis((), 0, 0) if x else axis for x, axis in zip(fixed, self.axes, strict=True)
        )
        offset = reduce(or_, map(abs, compress(self.byte_strides, fixed)), self.offset)
        return replace(self, axes=axes, strides=self.byte_strides, offset=offset)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        sizes = [axis.high - axis.low + 1 for axis in self.axes]
        return self.strides or tuple(self.width * prod(sizes[i + 1 :]) for i in range(len(sizes)))


@dataclass(frozen=True)
class Work:
    """What an operator computes, from operands in DRAM or on chip.

    The array multiplies two `factors`, or the vector unit folds one, into sums of `sum_width`
    bytes. If it `has_epilogue`, the vector unit makes the `result` from those and the `operands`.
    A `byte_dim` runs over the bytes of narrow weights, so it adds no terms to a sum. The
    `mapping` says what becomes of a product's tile below the scratchpad.
    """

    factors: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    result: Operand
    sum_width: int
    has_epilogue: bool
    byte_dim: str | None = None
    mapping: ArrayMapping = field(default_factory=ArrayMapping)

    @property
    def is_product(self) -> bool:
        return len(self.factors) == 2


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

    Time and energy need the `work`. If it `may_double`, each buffer is single or double by choice.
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
    work: Work | None = None
    may_double: bool = True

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
    def is_pinned(self) -> bool:
        """Whether its mapping has a say in the scratchpad's tiles."""
        return self.work is not None and self.work.mapping.outer is not None

    @property
    def has_pinned_loops(self) -> bool:
        """Whether its mapping dictates the tiles and the order of the loops."""
        return self.work is not None and self.is_pinned and not self.work.mapping.is_open

    @cached_property
    def untimed(self) -> "Problem":
        """Without what traffic does not depend on."""
        inputs, extras = (
            tuple(Operand(x.axes, x.width, x.memory, x.stores_padding) for x in operands)
            for operands in (self.inputs, self.extras)
        )
        return replace(self, inputs=inputs, extras=extras, work=None)

    def without(self, dims: Collection[str]) -> "Problem":
        """One iteration of loops of step 1 over some dimensions of the output."""
        if not dims:
            return self

        def each(operands: Iterable[Operand]) -> tuple[Operand, ...]:
            return tuple(x.without(dims) for x in operands)

        work = self.work and replace(
            self.work,
            factors=each(self.work.factors),
            operands=each(self.work.operands),
            result=self.work.result.without(dims),
        )
        kept, multiples = (
            tuple(x for x in own if x[0] not in dims) for own in (self.dims, self.multiples)
        )
        inputs, extras = each(self.inputs), each(self.extras)
        return replace(
            self, dims=kept, inputs=inputs, extras=extras, multiples=multiples, work=work
        )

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
    """A buffer for an operand. A `sliding` one keeps its halo along the loop just outside it.

    A `double` one has two copies. For the output, so have the buffers of results and extras.
    """

    operand: int
    sliding: bool = False
    double: bool = False


@dataclass(frozen=True)
class Tiling:
    """Loops, named by their dimension, and stages, from the outside in.

    With `hoisted`, the extras that broadcast are loaded whole before all loops; otherwise each
    comes with every finished output tile. `drain` is the dimension and step of the loop in which
    a finished tile meets its full-size extras and leaves. `spaces` has the bytes of each memory.

    A tiling with `cycles` and `energy` comes from the search for those. Its buffers share no room.
    A stage of a pipeline runs on some `cores` only.
    """

    nodes: tuple[str | Stage, ...]
    steps: Mapping[str, int]
    hoisted: bool
    drain: tuple[str, int] | None
    spaces: tuple[int, ...]
    traffic: int
    cycles: int | None = None
    energy: int | None = None
    cores: tuple[int, ...] = ()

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
