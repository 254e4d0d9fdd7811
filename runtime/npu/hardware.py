"""What an instruction of `npu` costs, in cycles and in energy. Arguments may be arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from accc.runtime.integers import ceil_div

# Each unit runs its own instructions in order. `load` and `store` take turns on one DRAM channel.
UNITS = LOAD, STORE, ARRAY, VECTOR = "load", "store", "array", "vector"


@dataclass(frozen=True)
class Hardware:
    """The figures of a target file, in its units: MHz, GB/s, bytes, cycles and pJ."""

    rows: int = 16
    columns: int = 16
    clock: float = 1000
    bandwidth: float = 16
    burst: int = 64
    transfer_cycles: int = 40
    issue_cycles: int = 4
    dram_energy: float = 100
    buffer_energy: float = 2
    mac_energy: float = 0.5

    @property
    def hertz(self) -> float:
        return self.clock * 1e6

    @property
    def burst_cycles(self) -> float:
        return self.burst * self.hertz / (self.bandwidth * 1e9)

    @property
    def peak_power(self) -> float:
        """The pJ of a cycle in which the array and DRAM are both busy."""
        dram = self.burst / self.burst_cycles * (self.dram_energy + self.buffer_energy)
        return dram + self.rows * self.columns * self.mac_energy

    def transfers(self, count: Any, bursts: Any) -> Any:
        """The cycles of so many transfers to or from DRAM, which touch `bursts` in all."""
        return count * (self.issue_cycles + self.transfer_cycles) + bursts * self.burst_cycles

    def moves(self, count: Any, size: Any) -> Any:
        """The cycles of so many copies within the chip, of `size` bytes in all."""
        return count * self.issue_cycles + size / self.burst

    def lane_cycles(self, elements: Any) -> Any:
        """The vector unit has a lane for each column of the array."""
        return ceil_div(elements, self.columns)

    # A product is cut into blocks of the array's shape. Its second factor stays in the array, with
    # the reduced dimensions along the rows, while the positions of the first stream through. So it
    # takes `row_blocks * column_blocks * block_cycles + fill_and_drain`.

    def row_blocks(self, terms: Any) -> Any:
        return ceil_div(terms, self.rows)

    def column_blocks(self, groups: Any, channels: Any) -> Any:
        """Groups with fewer channels than there are columns lie side by side."""
        abreast = np.maximum(self.columns // channels, 1)
        return ceil_div(groups, abreast) * ceil_div(channels, self.columns)

    def block_cycles(self, positions: Any) -> Any:
        """The next block is shifted in, a row in each cycle, while the positions stream."""
        return np.maximum(positions, self.rows)

    @property
    def fill_and_drain(self) -> int:
        """Shifting in the first block, and the way of the last position through the array."""
        return 2 * self.rows + self.columns - 2

    def energy(self, bursts: Any, chip_bytes: Any, macs: Any) -> Any:
        dram = bursts * (self.burst * self.dram_energy)
        return dram + chip_bytes * self.buffer_energy + macs * self.mac_energy
