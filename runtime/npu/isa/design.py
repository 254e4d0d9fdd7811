"""The sizes of one generated chip."""

import zlib
from dataclasses import astuple, dataclass

from accc.runtime.npu.hardware import Hardware

# Changes whenever a program for the older hardware would no longer run on the newer.
_REVISION = 1
# A bank of a memory holds words of so many bytes.
GRAIN = 4


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Design:
    """`bus` is the width of the AXI master, and the memories' sizes are in bytes too. `in_flight`
    beats may be on their way from DRAM at once."""

    rows: int
    columns: int
    lanes: int
    bus: int
    scratchpad: int
    accumulators: int
    in_flight: int

    @staticmethod
    def of(hardware: Hardware, scratchpad: int, accumulators: int) -> "Design":
        sizes = hardware.rows, hardware.columns, hardware.vector_lanes, hardware.burst
        in_flight = power_of_two(max(hardware.transfer_cycles + 8, 32))
        return Design(*sizes, scratchpad, accumulators, in_flight)

    @property
    def scratchpad_width(self) -> int:
        """The bytes of all its banks. An access that starts inside a word reaches up to 3 fewer."""
        widest = max(self.rows, self.columns, self.bus) + GRAIN - 1
        return power_of_two(max(widest, GRAIN * self.lanes))

    @property
    def accumulator_width(self) -> int:
        return max(self.scratchpad_width, power_of_two(GRAIN * self.columns))

    @property
    def offset_bits(self) -> int:
        """Of an offset into either memory. A loop's count has as many, and a guard one more."""
        return (max(self.scratchpad, self.accumulators) - 1).bit_length()

    @property
    def identity(self) -> int:
        """What the chip's register `ID` reads."""
        return zlib.crc32(repr((_REVISION, *astuple(self))).encode())
