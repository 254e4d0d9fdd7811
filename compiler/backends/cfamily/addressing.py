"""Where an element of a tile is, and when it exists, in terms of a kernel's loop counters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accc.backends.cfamily import scalars
from accc.dialects.index import Division, Extents, Index

# A value for each dimension of a nest.
Point = Mapping[str, Index]

# The position within a vector, while its width is being tried.
LANE = "lane"


@dataclass(frozen=True)
class Span:
    """The current range of a dimension: `size` from `start`, cut short at the first of `ends`."""

    start: Index
    size: int
    ends: tuple[Index, ...]


@dataclass(frozen=True)
class Element:
    """`array[offset]`. It exists where all `bounds` are negative; elsewhere it reads as `fill`."""

    array: str
    offset: Index
    format: str
    bounds: tuple[Index, ...] = ()
    fill: str = "0"

    def is_vector(self, lanes: int, guards: Sequence[Index] = ()) -> bool:
        """Whether consecutive lanes are contiguous and aligned, and all exist or none does."""

        def rest(index: Index) -> Index | None:
            others = index - Index.of(LANE) * index.coefficient(LANE)
            nested = any(
                isinstance(a, Division) and LANE in a.operand.variables for a, _ in others.terms
            )
            return None if nested else others

        base = rest(self.offset)
        if base is None or self.offset.coefficient(LANE) != 1 or base.divisor % lanes:
            return False
        for bound in (*self.bounds, *guards):
            others, slope = rest(bound), bound.coefficient(LANE)
            if (
                others is None
                or abs(slope) > 1
                or (slope and (others + int(slope < 0)).divisor % lanes)
            ):
                return False
        return True


def unproven(bounds: Sequence[Index], extents: Extents) -> tuple[Index, ...]:
    """The bounds that may fail to be negative."""
    return tuple(dict.fromkeys(bound for bound in bounds if bound.range(extents)[1] >= 0))


def condition(bounds: Sequence[Index], extents: Extents) -> str:
    """C for "all of these are negative"."""
    tests = []
    for bound in bounds:
        varying = bound - bound.constant
        if varying.terms and all(coefficient < 0 for _, coefficient in varying.terms):
            tests.append(f"{scalars.index(varying * -1, extents)} >= {bound.constant + 1}")
        else:
            tests.append(f"{scalars.index(varying, extents)} < {-bound.constant}")
    return " && ".join(tests) or "true"
