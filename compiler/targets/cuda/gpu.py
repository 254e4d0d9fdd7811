"""What each generation of NVIDIA GPU offers a block of threads."""

from dataclasses import dataclass

from accc.runtime.integers import ceil_div

# KiB of shared memory that one block may ask for; generations that are not listed give 99.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block

WARP = 32
WARP_GROUP = 128
# By the consumers' warp groups: the registers that a thread of the producer's group keeps, and
# those that a consumer's thread then has.
REBALANCED = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


@dataclass(frozen=True)
class Gpu:
    arch: str
    multiprocessors: int = 132

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.capability, 99) << 10

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_tma(self) -> bool:
        """From sm_120 on, the driver emulates the form of its copies that Hopper needs."""
        return 90 <= self.capability < 120

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= 90

    @property
    def cluster_blocks(self) -> int:
        """How many blocks can read each other's shared memory."""
        return 8 if self.capability >= 90 else 1

    def shared_share(self, blocks_per_sm: int) -> int:
        """The shared memory of each block, when so many share one multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // blocks_per_sm - _RESERVED_BYTES

    def blocks_at_once(self, blocks_per_sm: int, cluster: int) -> int:
        """A cluster lies within one group of multiprocessors, and the groups differ in size.

        It counts on those of an H200: of 132, two groups of 18, five of 16 and one of 8.
        """
        if cluster <= 2:
            return self.multiprocessors * blocks_per_sm
        whole, rest = divmod(self.multiprocessors * 10 // 11, 16)
        groups = [*(18 if number < whole // 3 else 16 for number in range(whole)), rest]
        return max(sum(size * blocks_per_sm // cluster for size in groups), 1) * cluster

    def registers(self, threads: int, blocks_per_sm: int = 1) -> int:
        """The registers of a thread. Each quarter of a multiprocessor has 512 for each lane."""
        warps = ceil_div(threads, WARP) * blocks_per_sm
        return min(512 // ceil_div(warps, 4) // 8 * 8, 255)


def team_size(vectors: int) -> int:
    """The lanes that share a row of this many vectors: fewer, if that leaves none of them idle."""
    even = min(vectors & -vectors, WARP)
    return even if even >= 4 and vectors == 3 * even else min(1 << (vectors - 1).bit_length(), WARP)
