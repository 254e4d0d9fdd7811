"""Which addresses a nest touches: strides, bursts, and how much of a view is padding."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from accc.dialects.index import Division, Index, row_major_strides

# `(dim, divisor)` stands for `dim floordiv divisor`, and `ONE` for the number 1.
Quotient = tuple[str, int]
ONE: Quotient = ("", 1)
Form = dict[Quotient, int]


def as_quotients(index: Index) -> Form | None:
    """An index as a weighted sum of quotients of single dimensions, if it is one.

    Whatever splits a dimension into digits is, since `x mod c` is `x - c * (x floordiv c)`.
    """
    total: Counter[Quotient] = Counter({ONE: index.constant})
    for atom, coefficient in index.terms:
        part = {(atom, 1): 1} if isinstance(atom, str) else _division(atom)
        if part is None:
            return None
        total.update({key: weight * coefficient for key, weight in part.items()})
    return {key: weight for key, weight in total.items() if weight}


def _division(atom: Division) -> Form | None:
    inner, divisor = as_quotients(atom.operand), atom.divisor
    if inner is None:
        return None
    match sorted(inner.items()):
        case [((dim, low), 1)] if dim:
            floor = {(dim, low * divisor): 1}
        case [((dim, low), 1), ((same, high), weight)] if (
            dim == same and high == -weight * low and weight % divisor == 0
        ):
            floor = {(dim, low * divisor): 1, (dim, high): weight // divisor}
        case _:
            return None
    if atom.kind == "floordiv":
        return floor
    rest = Counter(inner)
    rest.subtract({key: weight * divisor for key, weight in floor.items()})
    return dict(rest)


def offset_of(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position, unsimplified, so that it may hold indirect indices."""
    return sum((i * s for i, s in zip(indices, row_major_strides(shape), strict=True)), Index())


def stride_of(offset: Index, dim: str, extent: int) -> tuple[int, int]:
    """How far the address moves with `dim`, and for how many steps it keeps that up."""
    if dim not in offset.variables:
        return 0, extent
    if offset.is_linear:
        return abs(offset.coefficient(dim)), extent
    at = dict.fromkeys(offset.variables, 0) | {dim: np.arange(min(extent, 1 << 16))}
    moves = np.diff(offset.evaluate(at))
    if not moves.size:
        return 0, extent
    changes = np.flatnonzero(moves != moves[0])
    return abs(int(moves[0])), int(changes[0]) + 1 if changes.size else extent


@dataclass(frozen=True)
class Pattern:
    """`pieces` of `length` consecutive elements each."""

    length: int
    pieces: int


def pattern(moves: Iterable[tuple[int, int]]) -> Pattern:
    """The elements at all sums of `count` multiples of each `stride`. Overlaps count once."""
    groups = [[1, 1]]  # a stride, and how many positions it has
    for stride, count in sorted(move for move in moves if move[0] and move[1] > 1):
        base, positions = groups[-1]
        if stride % base == 0 and stride <= base * positions:
            groups[-1][1] += stride // base * (count - 1)
        else:
            groups.append([stride, count])
    return Pattern(groups[0][1], prod(count for _, count in groups[1:]))


def bounded_axes(
    indices: Sequence[Index], shape: Sequence[int], extents: Mapping[str, int]
) -> list[tuple[Index, int]]:
    """The direct indices that can leave their axis, with its size."""
    direct = [(i, n) for i, n in zip(indices, shape, strict=True) if i.variables <= extents.keys()]
    return [(i, n) for i, n in direct if i.range(extents)[0] < 0 or i.range(extents)[1] >= n]


def inside_share(
    indices: Sequence[Index], shape: Sequence[int], extents: Mapping[str, int]
) -> float:
    """The share of a nest's points at which a view lies inside its tensor."""
    groups: list[tuple[frozenset[str], list[tuple[Index, int]]]] = []
    for axis in bounded_axes(indices, shape, extents):
        linked = [group for group in groups if group[0] & axis[0].variables]
        dims = axis[0].variables.union(*(group[0] for group in linked))
        axes = [axis, *(each for group in linked for each in group[1])]
        groups = [*(group for group in groups if group not in linked), (dims, axes)]
    return prod(
        _share(tuple(axes), tuple((dim, extents[dim]) for dim in sorted(dims)))
        for dims, axes in groups
    )


@lru_cache(maxsize=1024)
def _share(axes: tuple[tuple[Index, int], ...], extents: tuple[tuple[str, int], ...]) -> float:
    """Values of a dimension that move all indices alike are tried once, and weighted."""
    values, weights = [], []
    separable = all(len(Index.of(a).variables) == 1 for index, _ in axes for a, _ in index.terms)
    for dim, extent in extents:
        own, counts = np.arange(extent), np.ones(extent, np.int64)
        if separable:
            at = {name: own if name == dim else 0 for name, _ in extents}
            moved = [
                (x >= 0) & (x < size) if index.variables == {dim} else x
                for index, size in axes
                for x in [np.broadcast_to(index.evaluate(at), extent)]
            ]
            _, own, counts = np.unique(moved, return_index=True, return_counts=True, axis=1)
        values.append(own)
        weights.append(counts / extent)
    grid = dict(zip((dim for dim, _ in extents), np.ix_(*values), strict=True))
    inside = np.ones([len(x) for x in values], bool)
    for index, size in axes:
        position = index.evaluate(grid)
        inside &= (position >= 0) & (position < size)
    share = inside.astype(float)
    for weight in reversed(weights):
        share = share @ weight
    return float(share)
