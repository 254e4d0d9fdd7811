"""What an instruction of `npu` costs, in cycles and in energy. Arguments may be arrays."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from accc.runtime.integers import ceil_div

# Each unit runs its own instructions in order. `load` and `store` take turns on one DRAM channel.
UNITS = LOAD, STORE, ARRAY, VECTOR = "load", "store", "array", "vector"
# What stays in the array: the weights, the outputs or the inputs.
DATAFLOWS = "ws", "os", "is"
# With `rtl`: the cycles from reading a sum until its new value can be read, and from a vector
# instruction's last read to its end.
SUM_LATENCY, VECTOR_LATENCY = 8, 15

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    """The figures of a target file, in its units: MHz, GB/s, bytes, cycles and pJ."""

    rows: int = 16
    columns: int = 16
    dataflow: str = "ws"
    preload: bool = True
    clock: float = 1000
    bandwidth: float = 16
    burst: int = 64
    transfer_cycles: int = 40
    issue_cycles: int = 4
    dram_energy: float = 100
    buffer_energy: float = 2
    mac_energy: float = 0.5
    lanes: int = 0
    rtl: bool = False

    @property
    def hertz(self) -> float:
        return self.clock * 1e6

    @property
    def burst_cycles(self) -> float:
        cycles = self.burst * self.hertz / (self.bandwidth * 1e9)
        return max(cycles, 1) if self.rtl else cycles  # a burst is a beat of its bus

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

    @property
    def vector_lanes(self) -> int:
        return self.lanes or self.columns

    def lane_cycles(self, elements: Any) -> Any:
        return ceil_div(elements, self.vector_lanes)

    # A product is cut into blocks of the array's shape, and what is left streams through each. It
    # takes `row_blocks * column_blocks * block_cycles + fill_and_drain`.

    def laid_out(self, terms: T, channels: T, positions: T) -> tuple[T, T, T]:
        """Which lies along the rows, which along the columns, and which streams."""
        if self.dataflow == "os":
            return positions, channels, terms
        return (
            (terms, channels, positions) if self.dataflow == "ws" else (terms, positions, channels)
        )

    def row_blocks(self, length: Any) -> Any:
        return ceil_div(length, self.rows)

    def column_blocks(self, groups: Any, width: Any) -> Any:
        """Groups that are narrower than the array lie side by side; with `rtl`, only groups of one
        channel do, along the diagonal."""
        abreast = np.maximum(self.columns // width, 1)
        if self.rtl:
            abreast = np.where(width == 1, min(self.rows, self.columns), 1)
        return ceil_div(groups, abreast) * ceil_div(width, self.columns)

    @property
    def _latency(self) -> int:
        """Shifting in a factor, and the way of the last streamed element through the array."""
        return self.rows * (self.dataflow != "os") + self.rows + self.columns - 2

    def block_cycles(self, streamed: Any) -> Any:
        """With `preload`, blocks are shifted in or out, a row in each cycle, behind the stream."""
        least = max(self.rows, SUM_LATENCY * self.rtl)
        return np.maximum(streamed, least) if self.preload else streamed + self._latency

    @property
    def fill_and_drain(self) -> int:
        return self._latency * self.preload

    def product_cycles(self, groups: Any, terms: Any, channels: Any, positions: Any) -> Any:
        down, across, streamed = self.laid_out(terms, channels, positions)
        blocks = self.row_blocks(down) * self.column_blocks(groups, across)
        return blocks * self.block_cycles(streamed) + self.fill_and_drain

    def energy(self, bursts: Any, chip_bytes: Any, macs: Any) -> Any:
        dram = bursts * (self.burst * self.dram_energy)
        return dram + chip_bytes * self.buffer_energy + macs * self.mac_energy
