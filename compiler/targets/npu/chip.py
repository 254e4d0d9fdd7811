"""The options that describe a scratchpad accelerator, for the passes that schedule for one."""

import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.runtime.errors import Error
from accc.runtime.npu.hardware import Hardware
from accc.scheduling.objective import OBJECTIVES, Cost, Measure, measures
from accc.scheduling.shoehorn import Memory
from accc.targets import load_target

# The setting of a target that gives each memory its size.
SETTINGS = dict(zip(accel.LEVELS, ("buffer", "weight_buffer", "accumulator_buffer"), strict=True))
# The size of a scratchpad that is to be made as large as the schedule needs.
UNLIMITED = 1 << 50


@dataclass(frozen=True, kw_only=True)
class Memories:
    """Sizes in bytes. With a size of 0, weights or accumulators share the scratchpad."""

    weight_buffer: int = 0
    accumulator_buffer: int = 0
    bank: int = 1

    def memories(self, capacity: int) -> dict[str, Memory]:
        """By level, from a scratchpad of `capacity` bytes on."""
        sizes = capacity, self.weight_buffer, self.accumulator_buffer
        if min(sizes) < 0 or self.bank < 1:
            raise PassFailedException("a memory cannot be negative, and a bank cannot be empty")
        return {
            level: Memory(size, self.bank)
            for level, size in zip(accel.LEVELS, sizes, strict=True)
            if size or level == accel.SCRATCHPAD
        }

    def number(self, level: str) -> int:
        """The position of a level among the memories."""
        levels = list(self.memories(0))
        return levels.index(level) if level in levels else 0


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The `objective`, and the figures of a target file by which it is measured. Without one, only
    traffic counts."""

    objective: str | None = None
    array: str = "16x16"
    dataflow: str = Hardware.dataflow
    preload: bool = Hardware.preload
    clock: float = Hardware.clock
    bandwidth: float = Hardware.bandwidth
    burst: int = Hardware.burst
    transfer_cycles: int = Hardware.transfer_cycles
    issue_cycles: int = Hardware.issue_cycles
    dram_energy: float = Hardware.dram_energy
    buffer_energy: float = Hardware.buffer_energy
    mac_energy: float = Hardware.mac_energy
    lanes: int = Hardware.lanes
    rtl: bool = Hardware.rtl

    @property
    def hardware(self) -> Hardware:
        given = {x.name: getattr(self, x.name) for x in fields(Costs) if x.name != "objective"}
        try:
            return load_target("npu", given).settings.hardware  # type: ignore[no-any-return]
        except Error as error:
            raise PassFailedException(str(error)) from None

    @property
    def measures(self) -> tuple[Measure, ...]:
        if self.objective is None:
            return (Measure(Cost(traffic=1)),)
        if self.objective not in OBJECTIVES:
            raise PassFailedException(
                f"an objective is {', '.join(OBJECTIVES)}; not {self.objective}"
            )
        return measures(self.objective, self.hardware)


@dataclass(frozen=True, kw_only=True)
class Chip(Memories, Costs):
    """Tiles of a product are multiples of `rows` along its reduction, and of `columns` along its
    output channels. Without `tiling`, an operator is one tile. Buffers in loops are all double with
    `double_buffer`, none with it off, and without it as the objective likes."""

    rows: int = 1
    columns: int = 1
    double_buffer: bool | None = None
    tiling: bool = True


def array_dims(
    dims: Iterable[str], reductions: Iterable[str], second: Collection[str]
) -> tuple[str | None, str | None]:
    """What the rows and the columns of the array span in a product: the first reduced dimension,
    and the last output dimension that the `second` factor uses."""
    return next(iter(reductions), None), next((d for d in reversed([*dims]) if d in second), None)


def scratchpad_size(module: ModuleOp, setting: int | str) -> int:
    """A target's `buffer` in bytes. A budget's name stands for what COSMA made of it."""
    schedule = program.from_attribute(module.attributes.get(program.SCHEDULE)) or {}
    size = setting if isinstance(setting, int) else schedule.get("capacity")
    if not isinstance(size, int):
        raise PassFailedException(f"the budget {setting!r} has no size until accel-cosma has run")
    return size


def loops_digest(block: Block) -> int:
    """A number that tells if a function's loops and buffers are still those of its schedule."""
    words: list[object] = []
    for op in block.walk():
        if isinstance(op, lt.ForOp):
            words.append((op.dim.data, op.step.data, op.kind_name))
        elif isinstance(op, lt.BufferOp | accel.BufferOp):
            words.append((len(op.loops), op.circular is None, op.double is None))
    return zlib.crc32(repr(words).encode())
