"""What the packer is asked, and what it answers."""

from dataclasses import dataclass

from accc.scheduling.errors import expect

LARGEST = 1 << 60


@dataclass(frozen=True)
class Gap:
    """From `lower` up to `upper`, a buffer needs only the bytes of `window`, or else none.

    A window is the first byte and the end, counted from the buffer's offset.
    """

    lower: int
    upper: int
    window: tuple[int, int] | None = None


@dataclass(frozen=True)
class Buffer:
    """`size` bytes, alive from time `lower` up to, but not including, `upper`, apart from `gaps`.

    A given `offset` is kept.
    """

    lower: int
    upper: int
    size: int
    alignment: int = 1
    gaps: tuple[Gap, ...] = ()
    offset: int | None = None

    def __post_init__(self) -> None:
        expect(
            self.lower <= self.upper, f"it ends at {self.upper}, before it starts at {self.lower}"
        )
        expect(self.size >= 0, f"its size cannot be {self.size}")
        expect(self.alignment > 0, f"its alignment cannot be {self.alignment}")
        offset = self.offset or 0
        numbers = self.lower, self.upper, self.size, self.alignment, offset
        expect(max(map(abs, numbers)) <= LARGEST, "its numbers must be at most 2^60")
        expect(
            offset >= 0 and offset % self.alignment == 0,
            f"its offset cannot be {offset}, with an alignment of {self.alignment}",
        )
        time = self.lower
        for gap in sorted(self.gaps, key=lambda gap: (gap.lower, gap.upper)):
            expect(
                time <= gap.lower <= gap.upper <= self.upper,
                "its gaps must lie within its life, and must not overlap",
            )
            first, end = gap.window or (0, 0)
            expect(0 <= first <= end <= self.size, "a gap's window must lie within its bytes")
            time = gap.upper

    @property
    def is_plain(self) -> bool:
        return not self.gaps and self.offset is None

    def rectangles(self) -> list[tuple[int, int, int, int]]:
        """What it occupies: from a time up to a time, and from a byte up to a byte."""
        found, time = [], self.lower
        for gap in sorted(self.gaps, key=lambda gap: (gap.lower, gap.upper)):
            found += [
                (time, gap.lower, 0, self.size),
                (gap.lower, gap.upper, *(gap.window or (0, 0))),
            ]
            time = gap.upper
        found.append((time, self.upper, 0, self.size))
        return [x for x in found if x[0] < x[1] and x[2] < x[3]]


@dataclass(frozen=True)
class Solution:
    """`offsets` is None if no packing was found, and `proven` says whether none exists.

    No packing fits less than `lower_bound` bytes: the most that are alive at one time.
    """

    offsets: tuple[int, ...] | None
    lower_bound: int
    proven: bool
    reason: str
