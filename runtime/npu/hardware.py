"""The machine of `npu`, and what its instructions cost in cycles and energy.

Arguments may be arrays.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, TypeVar

import numpy as np

from accc.runtime.integers import ceil_div

# Each unit runs its own instructions in order. `load` and `store` take turns on one DRAM channel.
UNITS = LOAD, STORE, ARRAY, VECTOR = "load", "store", "array", "vector"
# `flash` loads weights over a channel of its own. `fetch` and `drain` serve the levels of a core.
MOVERS = FLASH, FETCH, DRAIN = "flash", "fetch", "drain"
CORE_UNITS = ARRAY, VECTOR, FETCH, DRAIN
# What stays in the array: the weights, the outputs or the inputs.
DATAFLOWS = "ws", "os", "is"
# With `stalls`: the cycles from reading a sum until its new value can be read, and from a vector
# instruction's last read to its end.
SUM_LATENCY, VECTOR_LATENCY = 8, 18
# Of each unit's commands, in the chip's encoding.
COMMAND_BYTES = {LOAD: 76, STORE: 76, ARRAY: 166, VECTOR: 258}
AXES = "rows", "columns", "depth"
# A product's first factor, its second, and its sums.
OPERANDS = INPUTS, WEIGHTS, OUTPUTS = "inputs", "weights", "outputs"
# What has a copy of a level.
CHIP, CORE, PE = "chip", "core", "pe"
DRAM, SCRATCHPAD = "dram", "scratchpad"

T = TypeVar("T")


@dataclass(frozen=True)
class Level:
    """A memory on chip. Energies are pJ a byte; `width` is a port's bytes a cycle, or 0 for any.

    With one port, reads and writes take turns. `area` is that of one copy, in square millimetres.
    The array reads and writes whole words of `word` bytes.
    """

    name: str
    size: int
    read_energy: float
    write_energy: float
    per: str = CHIP
    holds: tuple[str, ...] = OPERANDS
    width: float = 0
    ports: int = 2
    area: float = 0
    word: int = 1

    def in_words(self, size: Any, count: Any) -> Any:
        """The bytes that `count` equal accesses, of `size` bytes in all, take in whole words."""
        return count * self.word * np.ceil(size / (count * self.word) - 1e-9)

    def energy(self, reads: Any, writes: Any) -> Any:
        return reads * self.read_energy + writes * self.write_energy


class Accesses(dict[tuple[str, str], tuple[Any, Any]]):
    """The bytes that are read and written, by level and operand."""

    def add(self, level: str, operand: str, reads: Any, writes: Any) -> None:
        before = self.get((level, operand), (0, 0))
        self[level, operand] = before[0] + reads, before[1] + writes

    def include(self, other: "Accesses", times: Any = 1) -> None:
        for (level, operand), (reads, writes) in other.items():
            self.add(level, operand, reads * times, writes * times)

    def by_level(self) -> dict[str, tuple[Any, Any]]:
        summed = Accesses()
        for (level, _), counts in self.items():
            summed.add(level, "", *counts)
        return {level: counts for (level, _), counts in summed.items()}


@dataclass(frozen=True)
class Hardware:
    """The figures of a target file, in its units: MHz, GB/s, bytes, cycles, pJ and mW.

    `levels` go from the outside in, and start with the scratchpad. `link` is the bytes that a core
    can take from those of the chip in a cycle, or 0 for any number.
    """

    rows: int = 16
    columns: int = 16
    depth: int = 1
    dataflow: str = "ws"
    multicast: tuple[str, ...] = OPERANDS
    preload: bool = True
    inline_epilogue: bool = False
    cores: int = 1
    link: float = 0
    levels: tuple[Level, ...] = (Level(SCRATCHPAD, 512 << 10, 2, 2),)
    clock: float = 1000
    bandwidth: float = 16
    burst: int = 64
    transfer_cycles: int = 40
    issue_cycles: int = 4
    flash: int = 0
    flash_bandwidth: float = 1
    dram_energy: float = 100
    dram_write_energy: float | None = None
    flash_energy: float = 100
    mac_energy: float = 0.5
    lanes: int = 0
    rtl: bool = False
    stalls: bool = False
    gated: float = 0  # it is in `mac_energy` already
    leakage: float = 0
    array_area: float = 0

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Hardware":
        levels = tuple(Level(**x | {"holds": tuple(x["holds"])}) for x in data["levels"])
        return Hardware(**{**data, "levels": levels, "multicast": tuple(data["multicast"])})

    @cached_property
    def _by_name(self) -> dict[str, Level]:
        return {level.name: level for level in self.levels}

    def level(self, name: str) -> Level:
        return self._by_name[name]

    def levels_per(self, place: str) -> list[Level]:
        return [level for level in self.levels if level.per == place]

    def memory(self, number: int) -> Level:
        """A level of the chip by its position. The scratchpad stands in for one that is missing."""
        own = self.levels_per(CHIP)
        return own[number if number < len(own) else 0]

    def some_cores(self, count: int) -> "Hardware":
        """So many of the cores, with their share of the shared memories' widths."""
        part = count / self.cores
        levels = (replace(x, width=x.width * part) if x.per == CHIP else x for x in self.levels)
        return replace(self, cores=count, levels=tuple(levels))

    def copies(self, level: Level) -> int:
        return {CHIP: 1, CORE: self.cores, PE: self.multipliers}[level.per]

    @cached_property
    def addresses(self) -> dict[str, list[range]]:
        """The copies of the levels outside the PEs, which follow one another in one space."""
        ranges, start = {}, 0
        for level in (x for x in self.levels if x.per != PE):
            end = start + self.copies(level) * level.size
            ranges[level.name] = [range(x, x + level.size) for x in range(start, end, level.size)]
            start = end
        return ranges

    @cached_property
    def units(self) -> list[tuple[str, int]]:
        """Each with its core. The first are `UNITS`."""
        own = CORE_UNITS if self.levels_per(CORE) else (ARRAY, VECTOR)
        cores = [(unit, core) for core in range(self.cores) for unit in own]
        return [(LOAD, 0), (STORE, 0), *cores, *[(FLASH, 0)] * bool(self.flash)]

    @property
    def unit_names(self) -> list[str]:
        numbered = CORE_UNITS if self.cores > 1 else ()
        return [f"{unit} {core}" if unit in numbered else unit for unit, core in self.units]

    def unit_number(self, unit: str, core: int) -> int:
        return self.units.index((unit, core if unit in CORE_UNITS else 0))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth

    @property
    def multipliers(self) -> int:
        return self.rows * self.columns * self.depth * self.cores

    @cached_property
    def is_mapped(self) -> bool:
        """Whether each product says how it lies on the array. Otherwise the dataflow does."""
        plain = self.dataflow in DATAFLOWS and self.depth == 1 and self.multicast == OPERANDS
        return not plain or any(x.per == PE or x.word > 1 for x in self.levels)

    @property
    def latched(self) -> tuple[str, ...]:
        """The operands of which a multiplier of a mapped array keeps one element, at no cost."""
        return OPERANDS if self.dataflow == "os" else OPERANDS[:2]

    @property
    def needs_mapping(self) -> bool:
        return self.is_mapped or bool(self.levels_per(CORE))

    @property
    def is_plain(self) -> bool:
        """One core around memories on one level, with everything else in DRAM."""
        return not (self.needs_mapping or self.cores > 1 or self.flash)

    @property
    def area(self) -> float:
        return self.array_area + sum(x.area * self.copies(x) for x in self.levels)

    @property
    def hertz(self) -> float:
        return self.clock * 1e6

    @property
    def burst_cycles(self) -> float:
        cycles = self.burst * self.hertz / (self.bandwidth * 1e9)
        return max(cycles, 1) if self.rtl else cycles  # a burst is a beat of its bus

    @property
    def buffer_energy(self) -> float:
        """Of a byte in the scratchpad, where about as many are read as written."""
        return float(self.levels[0].energy(0.5, 0.5))

    @property
    def leak(self) -> float:
        """The pJ that leak in a cycle."""
        return self.leakage * 1e3 / self.clock

    @property
    def peak_power(self) -> float:
        """The pJ of a cycle in which the array and DRAM are both busy."""
        dram = self.burst / self.burst_cycles * (self.dram_energy + self.buffer_energy)
        return dram + self.multipliers * self.mac_energy + self.leak

    @property
    def peak_bandwidth(self) -> float:
        return self.bandwidth + self.flash_bandwidth * bool(self.flash)

    def transfers_alone(self, count: Any, bursts: Any, flash: bool = False) -> Any:
        """The cycles of so many transfers to or from DRAM, which touch `bursts` in all."""
        each = self.burst_cycles * (self.bandwidth / self.flash_bandwidth if flash else 1)
        return count * (self.issue_cycles + self.transfer_cycles) + bursts * each

    def transfers(self, count: Any, bursts: Any, flash: bool = False) -> Any:
        """With `stalls`, each also waits while the next one's command comes from DRAM."""
        return self.transfers_alone(count, bursts, flash) + count * self.fetch_cycles(LOAD)

    def fetch_cycles(self, unit: str) -> int:
        """How long a command of a unit has DRAM's channel."""
        return round(ceil_div(COMMAND_BYTES[unit], self.burst) * self.burst_cycles) * self.stalls

    def far_energy(self, flash: bool = False, writes: bool = False) -> float:
        """Of a byte of a burst."""
        if writes and self.dram_write_energy is not None:
            return self.dram_write_energy
        return self.flash_energy if flash else self.dram_energy

    def burst_energy(self, bursts: Any, flash: bool = False, writes: bool = False) -> Any:
        return bursts * (self.burst * self.far_energy(flash, writes))

    def byte_cycles(self, level: Level) -> float:
        """The cycles of a byte through a core's port to a level. Cores share a width evenly."""
        widths = (level.width / self.cores, self.link) if level.per == CHIP else (level.width,)
        return max((1 / width for width in widths if width), default=0)

    def port_cycles(self, accesses: Accesses, pes: int = 0) -> Any:
        """How long the busiest port takes: outside the PEs, or in each of so many `pes`."""
        cycles: list[Any] = [0]
        for name, (reads, writes) in accesses.by_level().items():
            level = self.level(name)
            if (level.per == PE) == bool(pes) and (each := self.byte_cycles(level)):
                moved = reads + writes if level.ports == 1 else np.maximum(reads, writes)
                cycles.append(moved * each / (pes or 1))
        return reduce(np.maximum, cycles)

    def fed(self, cycles: Any, accesses: Accesses, pes: int) -> Any:
        """The array's cycles, with its waits for data. Without `preload`, PEs rest to fill."""
        cycles, ports = (
            np.maximum(cycles, self.port_cycles(accesses, pes)),
            self.port_cycles(accesses),
        )
        return (
            cycles + ports
            if self.levels_per(PE) and not self.preload
            else np.maximum(cycles, ports)
        )

    def moves(self, count: Any, size: Any) -> Any:
        """The cycles of so many copies within the chip, of `size` bytes in all."""
        return count * self.issue_cycles + size / self.burst

    @property
    def vector_lanes(self) -> int:
        return self.lanes or self.columns

    @property
    def vector_latency(self) -> int:
        return VECTOR_LATENCY * self.stalls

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
        least = max(self.rows, SUM_LATENCY * self.stalls)
        return np.maximum(streamed, least) if self.preload else streamed + self._latency

    @property
    def fill_and_drain(self) -> int:
        """Of an instruction. A mapped array is systolic if its dataflow is one of `DATAFLOWS`."""
        if self.is_mapped:
            return (self.rows + self.columns - 2) * (self.dataflow in DATAFLOWS)
        return self._latency * self.preload

    def product_cycles(self, groups: Any, terms: Any, channels: Any, positions: Any) -> Any:
        down, across, streamed = self.laid_out(terms, channels, positions)
        blocks = self.row_blocks(down) * self.column_blocks(groups, across)
        return blocks * self.block_cycles(streamed) + self.fill_and_drain

    def energy(self, bursts: Any, chip_bytes: Any, macs: Any) -> Any:
        """With bursts of DRAM, and bytes of the scratchpad."""
        return self.burst_energy(bursts) + chip_bytes * self.buffer_energy + macs * self.mac_energy

    def least_energy(self, moved: Any, macs: Any = 0) -> Any:
        """A bound for so many bytes across the chip's boundary, whichever memories they are in."""
        far = min(self.dram_energy, self.far_energy(writes=True), self.far_energy(bool(self.flash)))
        return moved * (far + self.cheapest_byte) + macs * self.mac_energy

    @property
    def cheapest_byte(self) -> float:
        return min(min(x.read_energy, x.write_energy) for x in self.levels_per(CHIP))

    def access_energy(self, accesses: Accesses) -> Any:
        return sum(self.level(name).energy(*counts) for (name, _), counts in accesses.items())
