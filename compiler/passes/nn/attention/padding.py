"""Restores the rows that a finite padding mask empties, which a band would change."""

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import select
from accc.runtime.formats import working_format


def with_empty_rows(
    b: NnBuilder, result: Value, values: Value, padding: Value, band: tuple[int, int]
) -> Value:
    """`result`, with the mean of all `values` where `padding` is nowhere 0 in a row's band."""
    (_, heads, rows, width), (batch, groups, columns, _) = shape(result), shape(values)
    total = b.reduce("add", values, [2], working_format(format(values)))
    each = b.expand(total, (batch, groups, heads // groups, width))
    return b.compute(
        lambda x, total, seen: select(seen, x, total / columns),
        result,
        b.reshape(each, (batch, heads, 1, width)),
        _sees_a_key(b, b.expand(b.to_rank(padding, 4), (1, 1, 1, columns)), rows, *band),
    )


def _sees_a_key(b: NnBuilder, padding: Value, rows: int, lo: int, hi: int) -> Value:
    """For each row, the first open key from the start of its band must lie before the end."""
    *outer, _, columns = shape(padding)
    ends = np.arange(rows, dtype=np.float32)[:, None] + hi
    j = np.arange(columns, dtype=np.float32)
    places = b.compute(lambda mask, j: select(mask.equals(0), j, np.inf), padding, j, to="float32")
    if lo <= 1 - rows:
        return b.apply("le", b.reduce("min", places, [3]), ends)
    line = b.pad(places, (0, 0, 0, max(-lo, 0), 0, 0, 0, max(rows + hi - columns, 0)), np.inf)
    line = b.along(line, 3, range(max(lo, 0), max(lo, 0) + rows + hi - lo))
    first = b.pool("min", line, (1, hi - lo + 1), (1, 1), (1, 1), (0, 0, 0, 0))
    return b.apply("le", b.reshape(first, (*outer, rows, 1)), ends)
