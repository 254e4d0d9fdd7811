"""What depends on the order along an axis: running totals, and the places of the largest."""

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, check_working_size, format, shape
from accc.dialects.nn.expression import Scalar, select
from accc.frontend.indexing import positions, take_along
from accc.runtime.formats import FLOATS, identity, working_format
from accc.runtime.integers import ceil_div

# A tournament compares all pairs within groups of at least this many elements.
_GROUP = 64


def running(
    b: NnBuilder, function: str, x: Value, axis: int, exclusive: bool, backwards: bool = False
) -> Value:
    """Each round doubles the number of elements that a total covers."""
    own, rank = format(x), len(shape(x))
    x = b.cast(x, working_format(own))
    size = shape(x)[axis]

    def shifted(x: Value, by: int) -> Value:
        pads = [by * (i == axis + rank * backwards) for i in range(2 * rank)]
        kept = b.along(x, axis, range(by, size) if backwards else range(size - by))
        return b.pad(kept, pads, identity(function, format(x)))

    if exclusive and size:
        x = shifted(x, 1)
    for round in range(max(size - 1, 0).bit_length()):
        x = b.apply(function, x, shifted(x, 1 << round))
    return b.cast(x, own)


def best_position(b: NnBuilder, x: Value, axis: int, function: str, last: bool = False) -> Value:
    """Where the `max` or `min` is along `axis`, as int32. A NaN wins."""
    size = shape(x)[axis]

    def found(x: Scalar, best: Scalar, at: Scalar) -> Scalar:
        hit = x.equals(best) | ~x.equals(x) if x.format in FLOATS else x.equals(best)
        return select(hit, at, 0 if last else size - 1)

    hits = b.compute(found, x, b.reduce(function, x, [axis]), positions(shape(x), axis))
    return b.reduce("max" if last else "min", hits, [axis])


def _best_of_all_pairs(b: NnBuilder, x: Value, k: int, largest: bool) -> Value:
    """Where the k best of each row are. An element's rank is the number of those that beat it."""
    rows, n = shape(x)
    check_working_size((rows, n, n))
    mine, theirs = positions((1, n, n), 1), positions((1, n, n), 2)

    def beaten(a: Scalar, other: Scalar, i: Scalar, j: Scalar) -> Scalar:
        return (a < other if largest else a > other) | (a.equals(other) & (j < i))

    pair = b.reshape(x, (rows, n, 1)), b.reshape(x, (rows, 1, n))
    return first_by_rank(b, b.compute(beaten, *pair, mine, theirs, to="uint8"), k)


def first_by_rank(b: NnBuilder, beaten: Value, k: int) -> Value:
    """Where the first k of each row are, if `beaten[row, i, j]` says that j comes before i."""
    rows, n, _ = shape(beaten)
    placed = b.compute(
        lambda rank, wanted, at: select(rank.equals(wanted), at, 0),
        b.reshape(b.reduce("add", beaten, [2], "int32"), (rows, 1, n)),
        positions((1, k, 1), 1),
        positions((1, 1, n), 2),
    )
    return b.reshape(b.reduce("max", placed, [2]), (rows, k))


def best(b: NnBuilder, x: Value, k: int, largest: bool) -> Value:
    """A tournament: the best of each group go on. Among equals the first wins, at every level."""
    (rows, n), group = shape(x), max(4 * k, _GROUP)
    if n <= group:
        return _best_of_all_pairs(b, x, k, largest)
    groups, worst = ceil_div(n, group), identity("max" if largest else "min", format(x))
    padded = b.pad(x, (0, 0, 0, groups * group - n), worst)
    local = _best_of_all_pairs(b, b.reshape(padded, (rows * groups, group)), k, largest)
    starts = positions((1, groups, 1), 1) * np.int32(group)
    winners = b.reshape(
        b.apply("add", b.reshape(local, (rows, groups, k)), starts), (rows, groups * k)
    )
    return take_along(b, winners, best(b, take_along(b, padded, winners, 1), k, largest), 1)
