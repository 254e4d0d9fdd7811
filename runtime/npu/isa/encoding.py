"""The fields of the chip's commands, and its registers, for the encoder and the hardware alike.

A layout is a number of bits, a list of layouts, or a dictionary of them. Parts follow each other
from the lowest bit on, and bytes are little-endian. Negative numbers wrap around.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import ARRAY, LOAD, STORE, UNITS, VECTOR
from accc.runtime.npu.isa.design import power_of_two

Layout: TypeAlias = "int | Sequence[Layout] | Mapping[str, Layout]"

OFFSET, ADDRESS, WAIT = 20, 32, 24
TRANSFER_LOOPS, ARRAY_LOOPS, VECTOR_LOOPS = 6, 8, 6
ARRAY_GUARDS, VECTOR_GUARDS = 2, 4
OPERANDS = 4
# The image starts at a multiple of this, and no burst crosses one.
PAGE = 4096

# The vector unit's formats and functions, in the order of their codes.
FORMATS = "int8", "uint8", "int16", "uint16", "int32"
FUNCTIONS = "add", "max", "min", "or"


class Register(IntEnum):
    """Byte offsets on the AXI4-Lite port. The last three have a word for each unit."""

    CONTROL = 0x00
    ID = 0x04
    BASE = 0x08
    CYCLES = 0x0C
    ARRAY_CYCLES = 0x10
    QUEUE = 0x20
    LENGTH = 0x30
    DONE = 0x40


# The bits of `CONTROL`. Writing the first starts the chip.
BUSY, BUS_ERROR = 1, 2


def _counter(loops: int, bits: int = OFFSET) -> dict[str, Layout]:
    """When loop `i` steps and those inside it start again, a counter grows by `deltas[i]`."""
    return {"start": bits, "deltas": [bits] * loops}


def _guard(loops: int) -> dict[str, Layout]:
    """An element is padding unless the counter, taken as unsigned, is at most `highest`."""
    return _counter(loops) | {"highest": OFFSET}


def _place(loops: int) -> dict[str, Layout]:
    return _counter(loops) | {"memory": 1}


def _width(loops: int) -> dict[str, Layout]:
    """How many rows or lanes work: `tail` if all of the `loops` are in their last iteration."""
    return {"full": 8, "tail": 8, "loops": loops}


def _command(loops: int, **fields: Layout) -> dict[str, Layout]:
    """Loop 0 is the innermost, and runs up to `last[0]`. A set of loops is a mask."""
    return {"waits": [WAIT] * len(UNITS), "last": [OFFSET] * loops, **fields}


_TRANSFER = _command(
    TRANSFER_LOOPS,
    far=_counter(TRANSFER_LOOPS, ADDRESS) | {"memory": 1},
    near=_place(TRANSFER_LOOPS),
    length=OFFSET,
    move=1,
)
_PRODUCT = _command(
    ARRAY_LOOPS,
    inputs=_counter(ARRAY_LOOPS) | {"signed": 1, "fill": 8},
    weights=_counter(ARRAY_LOOPS) | {"signed": 1, "pitch": OFFSET},
    sums=_counter(ARRAY_LOOPS),
    guards=[_guard(ARRAY_LOOPS)] * ARRAY_GUARDS,
    rows=_width(ARRAY_LOOPS),
    columns=_width(ARRAY_LOOPS),
    streamed=ARRAY_LOOPS,
    reduced=ARRAY_LOOPS,
    diagonal=1,
    overwrites=1,
    initial=32,
)
_OPERAND = _place(VECTOR_LOOPS) | {
    "format": 3,
    "broadcast": 1,
    "guards": VECTOR_GUARDS,
    "is_scale": 1,
    "scaled": 1,
    "multiplier": 64,
}
_VECTOR = _command(
    VECTOR_LOOPS,
    operands=[_OPERAND] * OPERANDS,
    out=_place(VECTOR_LOOPS) | {"format": 3},
    guards=[_guard(VECTOR_LOOPS)] * VECTOR_GUARDS,
    lanes=_width(VECTOR_LOOPS),
    inner=VECTOR_LOOPS,
    held=2,
    last_operand=2,
    folds=1,
    function=2,
    fill=32,
    constant=64,
    shift=6,
    to_even=1,
    low=32,
    high=32,
)
COMMANDS = {LOAD: _TRANSFER, STORE: _TRANSFER, ARRAY: _PRODUCT, VECTOR: _VECTOR}


def bits_of(layout: Layout) -> int:
    if isinstance(layout, int):
        return layout
    return sum(map(bits_of, layout.values() if isinstance(layout, Mapping) else layout))


def command_bytes(unit: str) -> int:
    return ceil_div(bits_of(COMMANDS[unit]), 8)


def command_pitch(unit: str) -> int:
    """How far apart a unit's commands lie, so that none crosses a page."""
    return power_of_two(command_bytes(unit))


def packed(layout: Layout, value: Any) -> int:
    """What `value` leaves out is zero."""
    if isinstance(layout, int):
        return int(value) & (1 << layout) - 1
    parts = layout if isinstance(layout, Mapping) else dict(enumerate(layout))
    given = value if isinstance(value, Mapping) else dict(enumerate(value))
    assert given.keys() <= parts.keys()
    word = position = 0
    for key, part in parts.items():
        word |= packed(part, given[key]) << position if key in given else 0
        position += bits_of(part)
    return word


def position_of(layout: Any, path: Sequence[str | int]) -> int:
    """The lowest bit of the part that these keys lead to."""
    position = 0
    for key in path:
        keys = [*(layout if isinstance(layout, Mapping) else range(len(layout)))]
        position += sum(bits_of(layout[x]) for x in keys[: keys.index(key)])
        layout = layout[key]
    return position
