"""First-fit placement of blocks in a linear memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from accc.runtime.integers import round_up


def gaps(taken: Iterable[tuple[int, int]], capacity: int) -> list[tuple[int, int]]:
    """The free (address, size) pieces that the `taken` ones leave, from low addresses to high."""
    free, end = [], 0
    for address, size in [*sorted(taken), (capacity, 0)]:
        if address > end:
            free.append((end, address - end))
        end = max(end, address + size)
    return free


def largest_gap(taken: Iterable[tuple[int, int]], capacity: int) -> tuple[int, int]:
    return max(gaps(taken, capacity), key=lambda gap: gap[1], default=(0, 0))


def first_fit(taken: Iterable[tuple[int, int]], size: int, capacity: int) -> int | None:
    return next((at for at, free in gaps(taken, capacity) if free >= size), None if size else 0)


@dataclass(frozen=True)
class Block:
    """`size` bytes that are in use from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def place(blocks: Sequence[Block], alignment: int) -> tuple[list[int], int]:
    """An offset for each block, and the size of the arena that holds them all."""
    sizes = [round_up(block.size, alignment) for block in blocks]
    offsets = [0] * len(blocks)
    # Blocks that are always in use go first, end to end, and need no search.
    steps = min((b.first for b in blocks), default=0), max((b.last for b in blocks), default=0)
    base, limit = 0, sum(sizes)
    live: list[int] = []
    for i in sorted(range(len(blocks)), key=lambda i: (blocks[i].first, -blocks[i].last)):
        if (blocks[i].first, blocks[i].last) == steps:
            offsets[i], base = base, base + sizes[i]
            continue
        live = [j for j in live if blocks[j].last >= blocks[i].first]
        found = first_fit([(0, base), *((offsets[j], sizes[j]) for j in live)], sizes[i], limit)
        assert found is not None
        offsets[i] = found
        live.append(i)
    return offsets, max(map(sum, zip(offsets, sizes, strict=True)), default=0)
