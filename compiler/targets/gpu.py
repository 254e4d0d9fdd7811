"""What each generation of NVIDIA GPU offers a block of threads."""

from dataclasses import dataclass

# KiB of shared memory that one block may ask for; generations that are not listed give 99.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


@dataclass(frozen=True)
class Gpu:
    arch: str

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
    def cluster_blocks(self) -> int:
        """How many blocks can read each other's shared memory."""
        return 8 if self.capability >= 90 else 1
