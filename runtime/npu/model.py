"""The ILA of `npu`: DMA, a multiply-accumulate array and a vector unit around one scratchpad.

A command names its operands `out`, `in0`, `in1` and so on. Each is a strided tile. The compute
units read an input through an address generator that pads it and slides a window over it, so
padding and im2col take no room in the scratchpad. Narrow weights stay packed there too, and a
decoder widens them on their way into the array.
"""

from accc.runtime.ila.language import (
    Apply,
    Dot,
    Equal,
    Field,
    Fold,
    Ila,
    Instruction,
    Memory,
    Pad,
    Run,
    Slide,
    Splat,
    Tile,
    Vector,
    Widen,
    Write,
)
from accc.runtime.npu.hardware import ARRAY, DRAM, FLASH, LOAD, SCRATCHPAD, STORE, VECTOR

VECTOR_PORTS = 8

_PRODUCTS = ("mac", "first_mac", "narrow_mac", "narrow_first_mac")
_UNITS = {"load": LOAD, "move": LOAD, "store": STORE} | dict.fromkeys(_PRODUCTS, ARRAY)
_OFF_CHIP = {("load", "in0"): DRAM, ("store", "out"): DRAM, ("load_flash", "in0"): FLASH}


def unit_of(instruction: str) -> str:
    return _UNITS.get(instruction, VECTOR)


def memory_of(instruction: str, port: str) -> str:
    return _OFF_CHIP.get((instruction, port), SCRATCHPAD)


def reads_output(instruction: str) -> bool:
    return instruction in ("mac", "narrow_mac", "reduce", "mask")


def _tile(memory: str, port: str) -> Tile:
    return Tile(memory, *(Field(f"{port}.{f}") for f in ("format", "address", "shape", "strides")))


def _window(port: str) -> Vector:
    padded = Pad(
        _tile(SCRATCHPAD, port), *(Field(f"{port}.{f}") for f in ("before", "after", "fill"))
    )
    return Slide(padded, *(Field(f"{port}.{f}") for f in ("extents", "origin", "steps")))


def npu(scratchpad_bytes: int, dram_bytes: int, flash_bytes: int = 0) -> Ila:
    """All memories on chip lie in the address space `scratchpad`."""
    out, format = _tile(SCRATCHPAD, "out"), Field("out.format")
    products = Dot(_window("in0"), _window("in1"), Field("axes"), format)
    widened = Widen(_window("in1"), Field("records"), Field("record_axes"))
    narrow = Dot(_window("in0"), widened, Field("axes"), format)
    folded = Fold(Field("function"), _window("in0"), Field("axes"), format)
    ports = tuple(_window(f"in{i}") for i in range(VECTOR_PORTS))
    value = Splat(Field("value"), format)
    # The address generator slides over a run of zeros and a run of ones, which take no room.
    ones = Pad(Tile(SCRATCHPAD, "bool", 0, (0,), (1,)), (0,), Field("kept"), "1")
    flags = Pad(ones, Field("masked"), (0,), "0")
    keeps = Slide(flags, Field("out.shape"), Field("origin"), Field("steps"))
    updates = {
        **{
            op: Write(_tile(memory_of(op, "out"), "out"), _tile(memory_of(op, "in0"), "in0"))
            for op in ("load", "store", "move", "shift", *["load_flash"] * bool(flash_bytes))
        },
        "fill": Write(out, value),
        "mask": Write(out, Apply("select", format, (keeps, out, value))),
        "mac": Write(out, Apply("add", format, (out, products))),
        "first_mac": Write(out, Apply("add", format, (value, products))),
        "narrow_mac": Write(out, Apply("add", format, (out, narrow))),
        "narrow_first_mac": Write(out, Apply("add", format, (value, narrow))),
        "reduce": Write(out, Apply(Field("function"), format, (out, folded))),
        "first_reduce": Write(out, Apply(Field("function"), format, (value, folded))),
        "vector": Write(out, Run(Field("program"), ports)),
    }
    flash = [Memory(FLASH, flash_bytes, off_chip=True)] if flash_bytes else []
    return Ila(
        "npu",
        (Memory(DRAM, dram_bytes, off_chip=True), Memory(SCRATCHPAD, scratchpad_bytes), *flash),
        tuple(Instruction(op, Equal(Field("op"), op), (write,)) for op, write in updates.items()),
    )
