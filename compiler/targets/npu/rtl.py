"""Which descriptions the chip's generator can build, and what they take of an FPGA."""

from dataclasses import dataclass

from accc.runtime.errors import Error
from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import CHIP, OPERANDS
from accc.runtime.npu.isa.design import GRAIN, Design
from accc.targets.npu.settings import NpuSettings

_SMALLEST, _LARGEST = 1 << 10, 1 << 19
_ISSUE_CYCLES = 3
# LUTs, from the parts of `chip` after Yosys: of queues, DMA and sequencers; of a vector lane; of a
# cell of the array; and of a memory, for each byte and stage of its rotators.
_FIXED_LUTS, _LANE_LUTS, _CELL_LUTS, _ROTATOR_LUTS = 7400, 1800, 23, 26


def _is_memory(size: int | str) -> bool:
    return isinstance(size, int) and size.bit_count() == 1 and _SMALLEST <= size <= _LARGEST


def design_of(settings: NpuSettings) -> Design:
    hardware, sizes = settings.hardware, "a power of two from 1KiB to 512KiB"
    sides = hardware.rows, hardware.columns
    rules = {
        "rtl": (settings.rtl, "on, as in the target `chip`"),
        "array": (2 <= min(sides) <= max(sides) <= 32, "from 2x2 to 32x32"),
        "lanes": (hardware.vector_lanes <= 16, "from 1 to 16"),
        "buffer": (_is_memory(settings.buffer), sizes),
        "accumulator_buffer": (_is_memory(settings.accumulator_buffer), sizes),
        "weight_buffer": (not settings.weight_buffer, "0, since weights share `buffer`"),
        "bank": (settings.bank % GRAIN == 0, f"a multiple of {GRAIN}, to which int32 is aligned"),
        "burst": (settings.burst in (4, 8, 16, 32), "4, 8, 16 or 32, the width of its bus"),
        "transfer_cycles": (1 <= settings.transfer_cycles <= 240, "from 1 to 240"),
        "issue_cycles": (settings.issue_cycles == _ISSUE_CYCLES, str(_ISSUE_CYCLES)),
        "dataflow": (settings.dataflow == "ws", "ws"),
        "cores": (settings.cores == 1, "1"),
        "link": (not settings.link, "0"),
        "flash": (not settings.flash, "0"),
        "inline_epilogue": (not settings.inline_epilogue, "off"),
        "multicast": (hardware.multicast == OPERANDS, ", ".join(OPERANDS)),
        "levels": (
            all(x.per == CHIP and not x.width for x in hardware.levels),
            "only the energies and areas of its two memories",
        ),
        "stalls": (settings.stalls, "auto or on"),
        "preload": (settings.preload, "on"),
        "format": (settings.format == "int8", "int8"),
        "accumulator": (settings.accumulator in ("auto", "int32"), "auto or int32"),
        "weights": (settings.weights == "auto", "auto"),
        "formats": (not settings.formats, "empty"),
    }
    for key, (holds, wanted) in rules.items():
        if not holds:
            given = settings.as_dict()[key]
            raise Error(f"the chip cannot be built with {key} = {given!r}; it must be {wanted}")
    return Design.of(hardware, int(settings.buffer), settings.accumulator_buffer)


@dataclass(frozen=True)
class Resources:
    """On an ECP5, after Yosys: 18x18 multipliers, RAM blocks of 18 kbit, and four-input LUTs."""

    multipliers: int
    ram_blocks: int
    luts: int


def resources(design: Design) -> Resources:
    """A lane takes 2 multipliers for its scale and 9 for its 64-bit product. Each bank has a copy
    for each of two read ports, and a RAM block holds 512 of its words."""
    memories = {"scratchpad": design.scratchpad_width, "accumulators": design.accumulator_width}
    blocks = sum(
        2 * (width // GRAIN) * ceil_div(getattr(design, name) // width, 512)
        for name, width in memories.items()
    )
    cells = design.rows * design.columns
    luts = _FIXED_LUTS + _LANE_LUTS * design.lanes + _CELL_LUTS * cells
    luts += sum(_ROTATOR_LUTS * width * (width.bit_length() - 1) for width in memories.values())
    return Resources(cells + 11 * design.lanes, blocks, luts)
