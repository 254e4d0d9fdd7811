"""Chooses kernels together for the layers that read one tensor.

A tensor stays in planes if any of its readers wants that. The dense ones then share a copy of it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

K = TypeVar("K")

PLANES, CHUNKS = "planes", "chunks"


@dataclass(eq=False)
class SharedInput:
    """The cycles of the copy, and the layouts that readers without a choice want."""

    copy_cycles: float
    wanted: set[str | None] = field(default_factory=set)


@dataclass(frozen=True)
class Reader:
    """A layer's cycles with each kind of kernel, and the layout that each wants, if any."""

    cycles: Mapping[str, float]
    layouts: Mapping[str, str | None]
    input: SharedInput | None

    def fastest(self, without: str | None = None) -> str:
        """It takes the layout `without` only if it must."""
        kinds = [x for x in self.cycles if without is None or self.layouts[x] != without]
        return min(kinds or self.cycles, key=self.cycles.__getitem__)


def fastest_together(readers: Mapping[K, Reader]) -> dict[K, str]:
    """The kinds with the least cycles in all, copies included."""
    chosen = {key: reader.fastest() for key, reader in readers.items()}
    groups: dict[SharedInput, dict[K, Reader]] = defaultdict(dict)
    for key, reader in readers.items():
        if reader.input:
            groups[reader.input][key] = reader
    for shared, group in groups.items():
        mixes = [{k: x.fastest(but) for k, x in group.items()} for but in (None, PLANES, CHUNKS)]
        costs = [_cycles(mix, group, shared) for mix in mixes]
        chosen |= mixes[costs.index(min(costs))]
    return chosen


def _cycles(kinds: Mapping[K, str], readers: Mapping[K, Reader], shared: SharedInput) -> float:
    wanted = shared.wanted | {readers[key].layouts[kind] for key, kind in kinds.items()}
    copy = shared.copy_cycles if wanted >= {PLANES, CHUNKS} else 0
    return copy + sum(readers[key].cycles[kind] for key, kind in kinds.items())
