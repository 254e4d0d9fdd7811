"""The order in which fused nests take turns, band by band."""

from collections.abc import Sequence
from math import prod

import numpy as np

from accc.dialects import looptree as lt
from accc.runtime.formats import Array
from accc.targets.npu.bands import band, band_loops, lockstep_depth


def turns_of(members: Sequence[lt.NestOp]) -> list[Array]:
    """For each member, the place of each of its iterations among those of all."""
    count = prod(loop.trips for loop in band_loops(members[-1]))
    if lockstep_depth(members[-1]):
        return list(np.arange(count * len(members)).reshape(count, -1).T)
    return _turns_in_order([band(x.outputs[0]).turns.owners for x in members[:-1]], count)


def _turns_in_order(owners: Sequence[Array], last_count: int) -> list[Array]:
    """`owners` has, for each member but the last, the iteration of the next one that each of its
    own comes just before."""
    counts = [*map(len, owners), last_count]
    # An iteration sorts by the last member's that it serves, and so on down to its own number.
    # Those of earlier members that serve it have a number where it has none, and so come first.
    keys = np.full((len(counts), sum(counts)), np.iinfo(np.int64).max)
    starts = np.cumsum([0, *counts])
    for member, count in enumerate(counts):
        iteration = np.arange(count)
        for later in range(member, len(counts)):
            keys[later, starts[member] : starts[member + 1]] = iteration
            if later < len(owners):
                iteration = owners[later][iteration]
    return np.split(np.argsort(np.lexsort(keys)), starts[1:-1])
