"""What the packer is asked, and what it answers."""

from dataclasses import dataclass

from accc.scheduling.errors import expect

LARGEST = 1 << 60


@dataclass(frozen=True)
class Buffer:
    """`size` bytes, alive from time `lower` up to, but not including, `upper`."""

    lower: int
    upper: int
    size: int
    alignment: int = 1

    def __post_init__(self) -> None:
        expect(
            self.lower <= self.upper, f"it ends at {self.upper}, before it starts at {self.lower}"
        )
        expect(self.size >= 0, f"its size cannot be {self.size}")
        expect(self.alignment > 0, f"its alignment cannot be {self.alignment}")
        numbers = self.lower, self.upper, self.size, self.alignment
        expect(max(map(abs, numbers)) <= LARGEST, "its numbers must be at most 2^60")


@dataclass(frozen=True)
class Solution:
    """`offsets` is None if no packing was found, and `proven` says whether none exists.

    No packing fits less than `lower_bound` bytes: the most that are alive at one time.
    """

    offsets: tuple[int, ...] | None
    lower_bound: int
    proven: bool
    reason: str
