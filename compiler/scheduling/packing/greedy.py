"""First fit, once in the usual orders, and then over and over with the losers moved forward."""

from random import Random

import numpy as np

from accc.runtime.formats import Array
from accc.scheduling.packing.skyline import Part, Work

# The work of one buffer's turn, and of each of its neighbours, in the cells that `Work` counts.
_TURN, _NEIGHBOUR = 600, 60
_MOST_NEIGHBOURS = 2_000_000


def first_fit(part: Part) -> Array | None:
    """Each buffer in the lowest gap that holds it: the largest first, or else the longest."""
    length = part.end - part.first
    for keys in ((-length, -part.size), (-part.size, -length)):
        offsets = np.full(len(length), -1)
        for i in np.lexsort(keys).tolist():
            met = (offsets >= 0) & (part.first < part.end[i]) & (part.end > part.first[i])
            others = np.flatnonzero(met)
            others = others[np.argsort(offsets[others])]
            tops = np.maximum.accumulate(np.append(0, offsets[others] + part.size[others]))
            tops += -tops % part.alignment[i]
            gaps = np.flatnonzero(np.append(offsets[others], part.capacity) - tops >= part.size[i])
            if not len(gaps):
                break
            offsets[i] = tops[gaps[0]]
        else:
            return offsets
    return None


def squeaky_wheel(part: Part, work: Work, share: float) -> Array:
    """The offsets of the round that left out fewest buffers, with -1 for those.

    A buffer that finds no room is placed earlier in the next round. Troubles that are far apart in
    time are mended side by side, which suits the long, thin problems that networks make.
    """
    count, random = len(part.size), Random(0)
    pairs = int((np.searchsorted(part.first, part.end) - np.arange(count)).sum())
    best = [-1] * count
    if pairs > _MOST_NEIGHBOURS:
        return np.array(best)
    neighbours: list[list[int]] = [[] for _ in range(count)]
    for i, end in enumerate(np.searchsorted(part.first, part.end).tolist()):
        for j in range(i + 1, end):
            neighbours[i].append(j)
            neighbours[j].append(i)
    changes = np.zeros(part.end.max() + 1)
    np.add.at(changes, part.first, part.size)
    np.subtract.at(changes, part.end, part.size)
    load = np.cumsum(changes) / part.capacity
    spans = zip(part.first.tolist(), part.end.tolist(), strict=True)
    urgency = [float(load[first:end].max()) + (end - first) / 1000 for first, end in spans]
    sizes, alignments = part.size.tolist(), part.alignment.tolist()
    downwards = [False] * count
    for _ in work.rounds(share, count * _TURN + 2 * pairs * _NEIGHBOUR):
        offsets, losers = [-1] * count, []
        for i in sorted(range(count), key=urgency.__getitem__, reverse=True):
            taken = sorted([(offsets[j], sizes[j]) for j in neighbours[i] if offsets[j] >= 0])
            top, size = 0, sizes[i]
            for start, other in (*taken, (part.capacity, 0)):
                if start - top >= size:
                    offsets[i] = (
                        (start - size) // alignments[i] * alignments[i] if downwards[i] else top
                    )
                    if not downwards[i]:
                        break
                if start + other > top:
                    top = start + other + -(start + other) % alignments[i]
            if offsets[i] < 0:
                losers.append(i)
        if len(losers) < best.count(-1):
            best = offsets
        if not losers:
            break
        for i in losers:
            urgency[i] += 0.1 * random.random()
            other = random.choice([i, *neighbours[i]])
            downwards[other] = random.random() < 0.5
    return np.array(best)
