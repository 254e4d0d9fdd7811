"""The non-zeros of TILED, packed for its warps."""

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.targets.cuda.weights import padded, weight_tiles

# The non-zeros travel in packets of this many, with 16-bit places.
PACKET_ENTRIES, PACKET_BYTES, MAX_PLACE = 5, 32, (1 << 16) - 1

_PACKET = np.dtype(
    [
        ("weights", "<f4", PACKET_ENTRIES),
        ("places", "<u2", PACKET_ENTRIES),
        ("ends", "<u2"),
    ]
)


def packets(
    weights: Array, columns: int, depth: int, span: int, warps: int, places: Array
) -> Array:
    """TILED's non-zeros: [block's step, warp, packet]. `places` is over a step's k and t.

    Filters go, longest first, to the warp that has the fewest packets. A warp's first packet only
    counts the others.
    """
    tiles = weight_tiles(padded(weights, 1, 1, 1, span), columns, depth).transpose(0, 1, 3, 4, 5, 2)
    steps = tiles.reshape(-1, columns, places.size)
    step, column, entry = np.nonzero(steps)
    counts = np.bincount(step * columns + column, minlength=len(steps) * columns)
    lengths = ceil_div(counts.reshape(-1, columns), PACKET_ENTRIES)

    each, loads = np.arange(len(steps)), np.zeros((len(steps), warps), np.int64)
    owners, starts = np.zeros_like(lengths), np.zeros_like(lengths)
    for longest in np.argsort(-lengths, axis=1, kind="stable").T:
        warp = loads.argmin(axis=1)
        owners[each, longest], starts[each, longest] = warp, loads[each, warp] + 1
        loads[each, warp] += lengths[each, longest]

    packed = np.zeros((len(steps), warps, loads.max() + 1), _PACKET)
    packed["ends"][:, :, 0] = loads
    packet, slot = _seats(step * columns + column, counts)
    where = step, owners[step, column], starts[step, column] + packet
    _fill(packed, where, slot, steps[step, column, entry], places.ravel()[entry])
    used = np.nonzero(lengths)
    packed["ends"][used[0], owners[used], starts[used] + lengths[used] - 1] = used[1] + 1
    return packed


def packet_lists(weights: Array, columns: int, depth: int, lanes: int = 1) -> Array:
    """The first packet of each [block's step, filter] and an end, and then the packets.

    So many `lanes` take neighbouring packets. Their places differ modulo that number, as far as the
    filter allows, so that they lie in different banks.
    """
    tiles = weight_tiles(weights, columns, depth).transpose(0, 1, 3, 4, 2, 5)
    lists = tiles.reshape(-1, tiles.shape[-2] * depth)
    which, entry = np.nonzero(lists)
    counts = np.bincount(which, minlength=len(lists))
    header = ceil_div((len(lists) + 1) * 4, _PACKET.itemsize)
    starts = np.cumsum([header, *ceil_div(counts, PACKET_ENTRIES)])
    packed = np.zeros(starts[-1], _PACKET)
    packed.view("<i4")[: len(starts)] = starts
    if lanes > 1:
        order = _by_turns(which, entry % lanes, lanes)
        which, entry = which[order], entry[order]
    packet, slot = _seats(which, counts, lanes)
    _fill(packed, (starts[which] + packet,), slot, lists[which, entry], entry)
    return packed


def _ranks(lists: Array, counts: Array) -> Array:
    """Each item's position within its list. `lists` is sorted."""
    ranks: Array = np.arange(len(lists)) - (np.cumsum(counts) - counts)[lists]
    return ranks


def _by_turns(lists: Array, banks: Array, count: int) -> Array:
    """The order in which the `count` banks take turns within each list."""
    order = np.argsort(queues := lists * count + banks, kind="stable")
    turns = _ranks(queues[order], np.bincount(queues))
    keys = lists[order] * (turns.max(initial=0) + 1) + turns
    return order[np.argsort(keys, kind="stable")]


def _seats(lists: Array, counts: Array, lanes: int = 1) -> tuple[Array, Array]:
    """Each non-zero's packet within its list, and its slot there, when dealt to so many packets."""
    lap, rank = np.divmod(_ranks(lists, counts), lanes * PACKET_ENTRIES)
    left = ceil_div(counts, PACKET_ENTRIES)[lists] - lap * lanes
    slot, packet = np.divmod(rank, np.minimum(left, lanes))
    return lap * lanes + packet, slot


def _fill(
    packed: Array, packet: tuple[Array, ...], slot: Array, weights: Array, places: Array
) -> None:
    """Spare slots repeat their packet's first place, with the least float of its weight's sign.

    Zero would turn an infinite input into NaN.
    """
    first = slot == 0
    least = np.copysign(np.finfo(np.float32).smallest_subnormal, weights[first].astype(np.float32))
    packed["weights"][tuple(index[first] for index in packet)] = least[:, None]
    packed["places"][tuple(index[first] for index in packet)] = places[first, None]
    packed["places"][(*packet, slot)] = places
    packed["weights"][(*packet, slot)] = weights
