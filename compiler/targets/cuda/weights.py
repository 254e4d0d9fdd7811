"""The weights of a product as an array over `g`, `n`, `t` and `k`."""

import numpy as np

from accc.dialects.index import Extents
from accc.dialects.looptree.operator import Access
from accc.runtime.formats import Array


def weight_matrix(access: Access, extents: Extents, weights: Array) -> Array:
    """What a view of the weights reads, as an array over `g`, `n`, `t` and `k`."""
    grid = dict(zip("gntk", np.ix_(*(range(extents[dim]) for dim in "gntk")), strict=True))
    positions = [index.evaluate(grid) for index in access.indices]
    pairs = list(zip(positions, access.shape, strict=True))
    values = weights.reshape(access.shape)[tuple(np.clip(at, 0, size - 1) for at, size in pairs)]
    if access.fill is not None:
        for at, size in pairs:
            values = np.where(
                (at >= 0) & (at < size), values, weights.dtype.type(float(access.fill))
            )
    return np.broadcast_to(values, [extents[dim] for dim in "gntk"])


def padded(array: Array, *multiples: int) -> Array:
    """With zeros added, so that each axis is a multiple of its number."""
    return np.pad(array, [(0, -size % n) for size, n in zip(array.shape, multiples, strict=True)])


def is_two_in_four(matrix: Array) -> bool:
    """Whether at most two of every four neighbouring channels have a weight."""
    return bool((padded(matrix != 0, 1, 1, 1, 4).reshape(-1, 4).sum(axis=1) <= 2).all())


def weight_tiles(weights: Array, columns: int, depth: int) -> Array:
    """[g, tile of n, t, tile of k, n, k]"""
    whole = padded(weights, 1, columns, 1, depth)
    g, n, t, k = whole.shape
    return whole.reshape(g, n // columns, columns, t, k // depth, depth).transpose(0, 1, 3, 4, 2, 5)
