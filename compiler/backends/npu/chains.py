"""Merges the commands of fused nests, band by band."""

from collections.abc import Sequence

import numpy as np

from accc.backends.npu.stream import Commands, interleave
from accc.runtime.formats import Array


def merge(bands: Sequence[Commands], owners: Sequence[Array], last_count: int) -> Commands:
    """`bands` has each member's commands, by iteration of its loop. `owners` has, for each member
    but the last, the iteration of the next one that each of its own comes just before."""
    turns = turns_in_order(owners, last_count)
    return interleave([own.regrouped(ranks) for own, ranks in zip(bands, turns, strict=True)])


def turns_in_order(owners: Sequence[Array], last_count: int) -> list[Array]:
    """For each member, the place of each of its iterations among those of all."""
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
