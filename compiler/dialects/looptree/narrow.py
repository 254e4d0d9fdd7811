"""Views of narrow weights, and how their weights are rearranged for a kernel."""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects.index import Extents
from accc.dialects.looptree.operator import Access
from accc.dialects.nn.narrow import narrow_op
from accc.dialects.weights import Weights
from accc.runtime.narrow import NarrowWeights


def is_narrow(access: Access) -> bool:
    return narrow_op(access.source) is not None


def seen_by(access: Access, weights: Weights) -> NarrowWeights:
    """The weights behind a view, in the view's shape."""
    op = narrow_op(access.source)
    assert op is not None
    return op.stored(weights).reshaped(access.shape)


def gathered(
    access: Access, groups: Sequence[Sequence[str]], extents: Extents, weights: Weights
) -> NarrowWeights:
    """What a view reads, with an axis for each group of dimensions. Its edges repeat beyond it."""
    stored, order = seen_by(access, weights), [dim for group in groups for dim in group]
    shape = [prod(extents[dim] for dim in group) for group in groups]
    axes = {x.variable: i for i, x in enumerate(access.indices) if access.shape[i] > 1}
    long = [dim for dim in order if extents[dim] > 1]
    if {dim: access.shape[i] for dim, i in axes.items()} == {dim: extents[dim] for dim in long}:
        moving = [axes[dim] for dim in long]
        units = [i for i in range(len(access.shape)) if i not in moving]
        if prod(shape) == prod(access.shape):
            return stored.transposed([*units, *moving]).reshaped(shape)
    sizes = [extents[dim] for dim in order]
    grid = dict(zip(order, np.ix_(*map(range, sizes)), strict=True))
    at = tuple(
        np.clip(index.evaluate(grid), 0, size - 1)
        for index, size in zip(access.indices, access.shape, strict=True)
    )
    return stored.moved(lambda x: np.broadcast_to(x[at], sizes).reshape(shape))
