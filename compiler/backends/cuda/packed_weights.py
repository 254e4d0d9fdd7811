"""Packs weights, given over g, n, t and k, as Hopper's tensor-core leaves read them."""

import numpy as np
from ml_dtypes import bfloat16

from accc.runtime.formats import Array
from accc.targets.cuda.units import WGMMA_3XTF32, WGMMA_PROLOGUE, Unit
from accc.targets.cuda.weights import weight_tiles

_LARGEST = (2 - 2**-7) * 2.0**127  # in bfloat16


def _swizzled(tiles: Array) -> Array:
    """The bytes of each tile as shared memory holds them, with a row's 16-byte chunks permuted."""
    rows = tiles.shape[-2]
    chunks = (
        np.ascontiguousarray(tiles)
        .view("V16")
        .reshape(-1, rows, tiles.shape[-1] * tiles.itemsize // 16)
    )
    count, row = chunks.shape[-1], np.arange(rows)[:, None]
    order = row * count + (np.arange(count) ^ (row * count >> 3 & count - 1))
    return np.take(chunks.reshape(len(chunks), -1), order.ravel(), axis=1).view(np.uint8)


def _tf32(values: Array) -> Array:
    rounded: Array = (values.view(np.uint32) + np.uint32(0x1000) & np.uint32(0xFFFFE000)).view("f4")
    return np.where(np.isfinite(rounded) & np.isfinite(values), rounded, values)


def tensor_core_tiles(weights: Array, unit: Unit, columns: int, depth: int, lanes: int) -> Array:
    """One tile for each step. Columns are ordered so that a thread's sums are runs of `lanes`."""
    if unit.is_sparse:  # [group, warp, quad, band, half], which the instruction has as rows
        order = np.arange(columns).reshape(-1, 4, 8, lanes // 2, 2).transpose(0, 3, 1, 4, 2)
    else:
        order = np.arange(columns).reshape(-1, 4, lanes // 2, 2).swapaxes(1, 2)
    tiles = weight_tiles(weights, columns, depth)[..., order.ravel(), :]
    if unit is WGMMA_PROLOGUE:  # a thread's pairs of channels are a quarter of the step
        tiles = tiles[..., np.arange(depth).reshape(4, -1, 2).swapaxes(0, 1).ravel()]
    if unit.is_sparse:
        return _two_in_four(tiles)
    if tiles.dtype != np.float32:
        return _swizzled(tiles)
    terms = [_tf32(tiles)]
    if unit is WGMMA_3XTF32:
        with np.errstate(invalid="ignore"):
            pairs = np.stack([terms[0], tiles - terms[0]], axis=-1).clip(-_LARGEST, _LARGEST)
        pairs[~np.isfinite(tiles)] = 0  # the first product alone gives their result
        terms.append(pairs.astype(bfloat16).view(np.uint32)[..., 0])
    return np.concatenate([_swizzled(term) for term in terms], axis=1)


def _two_in_four(tiles: Array) -> Array:
    """Two of every four values, then their places: 16 bits for 16 channels of rows i and i + 8."""
    columns = tiles.shape[-2]
    fours = tiles.reshape(-1, columns, 16, 4)
    kept = np.sort(np.argsort(fours == 0, axis=-1, kind="stable")[..., :2], axis=-1)
    values = np.take_along_axis(fours, kept, -1).reshape(-1, columns, 32)
    words = (kept.reshape(-1, columns, 4, 8) << 2 * np.arange(8)).sum(axis=-1).astype("<u2")
    places = np.ascontiguousarray(words.reshape(len(words), -1, 2, 8, 4).transpose(0, 1, 3, 4, 2))
    return np.concatenate([_swizzled(values), places.reshape(len(words), -1).view(np.uint8)], 1)
