"""The options that describe a scratchpad accelerator, for the passes that schedule for one."""

import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.runtime.errors import Error
from accc.runtime.npu.hardware import Hardware
from accc.runtime.npu.mapping import Mapping, MappingError
from accc.scheduling.objective import OBJECTIVES, Cost, Measure, measures
from accc.scheduling.shoehorn import Memory
from accc.scheduling.shoehorn.leaves import Leaf
from accc.scheduling.shoehorn.mapper import best_mapping
from accc.scheduling.shoehorn.mappings import check_mapping
from accc.targets import load_target
from accc.targets.npu.levels import SETTINGS
from accc.targets.npu.settings import NpuSettings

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


@lru_cache(16)
def _settings(machine: str, **given: Any) -> NpuSettings:
    try:
        if not isinstance(keys := json.loads(machine), dict):
            raise ValueError("it is not an object")
        settings: NpuSettings = load_target("npu", keys | given).settings
        _ = settings.hardware
    except ValueError as error:
        raise PassFailedException(f"`machine` is a target's keys in JSON: {error}") from None
    except Error as error:
        raise PassFailedException(str(error)) from None
    return settings


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The `objective`, and the `machine` on which it is measured: keys of a target file, as a JSON
    object. Without an objective, only traffic counts."""

    objective: str | None = None
    machine: str = "{}"

    @property
    def settings(self) -> NpuSettings:
        sizes = {x: size for x in SETTINGS.values() if (size := getattr(self, x, 0))}
        return _settings(self.machine, **sizes)

    @property
    def hardware(self) -> Hardware:
        return self.settings.hardware

    def mapping(self, leaf: Leaf, names: Sequence[str]) -> Mapping:
        """That of a product with these nodes: the one that the target pins, or else the best."""
        pins = self.settings.mappings
        try:
            if not (pinned := [Mapping.parse(pins[name]) for name in names if name in pins]):
                needed = self.hardware.needs_mapping
                return best_mapping(leaf, self.hardware, self.objective) if needed else Mapping()
            check_mapping(leaf, pinned[0], self.hardware)
        except MappingError as error:
            raise PassFailedException(f"in {next(iter(names), 'a product')!r}: {error}") from None
        return pinned[0]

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
