"""Weights in the formats that the leaves read. Each takes an array over g, n, t and k."""

import numpy as np
from ml_dtypes import bfloat16

from accc.passes.gpu import hopper, tiled
from accc.passes.gpu.family import ceil_div
from accc.passes.gpu.matrix import padded
from accc.runtime.formats import Array

_LARGEST = (2 - 2**-7) * 2.0**127  # in bfloat16
_PACKET = np.dtype(
    [
        ("weights", "<f4", tiled.PACKET_ENTRIES),
        ("places", "<u2", tiled.PACKET_ENTRIES),
        ("ends", "<u2"),
    ]
)


def _tiles(weights: Array, columns: int, depth: int) -> Array:
    """[g, tile of n, t, tile of k, n, k]"""
    whole = padded(weights, 1, columns, 1, depth)
    g, n, t, k = whole.shape
    return whole.reshape(g, n // columns, columns, t, k // depth, depth).transpose(0, 1, 3, 4, 2, 5)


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


def tensor_core_tiles(weights: Array, tile: hopper.Tile, lanes: int) -> Array:
    """One tile for each step. Columns are ordered so that a thread's sums are runs of `lanes`."""
    runs = np.arange(tile.columns).reshape(-1, 4, lanes // 2, 2)
    tiles = _tiles(weights, tile.columns, tile.depth)[..., runs.swapaxes(1, 2).ravel(), :]
    if tile.unit == hopper.SPARSE:
        return _two_in_four(tiles)
    if tile.unit == hopper.DENSE:
        return _swizzled(tiles)
    terms = [_tf32(tiles)]
    if tile.unit == hopper.COMPENSATED:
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


def packets(
    weights: Array, columns: int, depth: int, span: int, warps: int, places: Array
) -> Array:
    """TILED's non-zeros: [block's step, warp, packet]. `places` is over a step's k and t.

    Filters go, longest first, to the warp that has the fewest packets. A warp's first packet only
    counts the others.
    """
    tiles = _tiles(padded(weights, 1, 1, 1, span), columns, depth).transpose(0, 1, 3, 4, 5, 2)
    steps = tiles.reshape(-1, columns, places.size)
    step, column, entry = np.nonzero(steps)
    counts = np.bincount(step * columns + column, minlength=len(steps) * columns)
    lengths = -(-counts.reshape(-1, columns) // tiled.PACKET_ENTRIES)

    each, loads = np.arange(len(steps)), np.zeros((len(steps), warps), np.int64)
    owners, starts = np.zeros_like(lengths), np.zeros_like(lengths)
    for longest in np.argsort(-lengths, axis=1, kind="stable").T:
        warp = loads.argmin(axis=1)
        owners[each, longest], starts[each, longest] = warp, loads[each, warp] + 1
        loads[each, warp] += lengths[each, longest]

    image = np.zeros((len(steps), warps, loads.max() + 1), _PACKET)
    image["ends"][:, :, 0] = loads
    packet, slot = _seats(step * columns + column, counts)
    where = step, owners[step, column], starts[step, column] + packet
    _fill(image, where, slot, steps[step, column, entry], places.ravel()[entry])
    used = np.nonzero(lengths)
    image["ends"][used[0], owners[used], starts[used] + lengths[used] - 1] = used[1] + 1
    return image


def packet_lists(weights: Array, columns: int, depth: int) -> Array:
    """The first packet of each [block's step, filter] and an end, and then the packets."""
    tiles = _tiles(weights, columns, depth).transpose(0, 1, 3, 4, 2, 5)
    lists = tiles.reshape(-1, tiles.shape[-2] * depth)
    which, entry = np.nonzero(lists)
    counts = np.bincount(which, minlength=len(lists))
    header = ceil_div((len(lists) + 1) * 4, _PACKET.itemsize)
    starts = np.cumsum([header, *-(-counts // tiled.PACKET_ENTRIES)])
    image = np.zeros(starts[-1], _PACKET)
    image.view("<i4")[: len(starts)] = starts
    packet, slot = _seats(which, counts)
    _fill(image, (starts[which] + packet,), slot, lists[which, entry], entry)
    return image


def _seats(lists: Array, counts: Array) -> tuple[Array, Array]:
    """Each non-zero's packet within its list, and its slot there. `lists` is sorted."""
    rank = np.arange(len(lists)) - (np.cumsum(counts) - counts)[lists]
    return np.divmod(rank, tiled.PACKET_ENTRIES)


def _fill(
    image: Array, packet: tuple[Array, ...], slot: Array, weights: Array, places: Array
) -> None:
    """Spare slots repeat their packet's first place, with the least float of its weight's sign.

    Zero would turn an infinite input into NaN.
    """
    first = slot == 0
    least = np.copysign(np.finfo(np.float32).smallest_subnormal, weights[first].astype(np.float32))
    image["weights"][tuple(index[first] for index in packet)] = least[:, None]
    image["places"][tuple(index[first] for index in packet)] = places[first, None]
    image["places"][(*packet, slot)] = places
    image["weights"][(*packet, slot)] = weights
