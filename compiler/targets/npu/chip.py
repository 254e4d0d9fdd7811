"""The options that describe a scratchpad accelerator, for the passes that schedule for one."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.scheduling.shoehorn import Memory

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
class Chip(Memories):
    """Tiles of a product are multiples of `rows` along its reduction, and of `columns` along its
    output channels. Without `tiling`, an operator is one tile."""

    rows: int = 1
    columns: int = 1
    double_buffer: bool = False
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
