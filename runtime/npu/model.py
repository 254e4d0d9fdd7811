"""The ILA of `npu`: DMA, a multiply-accumulate array and a vector unit around one scratchpad.

A command names its operands `out`, `in0`, `in1` and so on. Each is a strided tile. The compute
units read an input through an address generator that pads it and slides a window over it, so
padding and im2col take no room in the scratchpad.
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
    Write,
)

DRAM = "dram"
SCRATCHPAD = "scratchpad"
VECTOR_PORTS = 8


def _tile(memory: str, port: str) -> Tile:
    return Tile(memory, *(Field(f"{port}.{f}") for f in ("format", "address", "shape", "strides")))


def _window(port: str) -> Vector:
    padded = Pad(
        _tile(SCRATCHPAD, port), *(Field(f"{port}.{f}") for f in ("before", "after", "fill"))
    )
    return Slide(padded, *(Field(f"{port}.{f}") for f in ("extents", "origin", "steps")))


def npu(scratchpad_bytes: int, dram_bytes: int) -> Ila:
    out, format = _tile(SCRATCHPAD, "out"), Field("out.format")
    products = Dot(_window("in0"), _window("in1"), Field("axes"), format)
    folded = Fold(Field("function"), _window("in0"), Field("axes"), format)
    ports = tuple(_window(f"in{i}") for i in range(VECTOR_PORTS))
    updates = {
        "load": Write(out, _tile(DRAM, "in0")),
        "store": Write(_tile(DRAM, "out"), _tile(SCRATCHPAD, "in0")),
        "move": Write(out, _tile(SCRATCHPAD, "in0")),
        "fill": Write(out, Splat(Field("value"), format)),
        "mac": Write(out, Apply("add", format, (out, products))),
        "reduce": Write(out, Apply(Field("function"), format, (out, folded))),
        "vector": Write(out, Run(Field("program"), ports)),
    }
    return Ila(
        "npu",
        (Memory(DRAM, dram_bytes, off_chip=True), Memory(SCRATCHPAD, scratchpad_bytes)),
        tuple(Instruction(op, Equal(Field("op"), op), (write,)) for op, write in updates.items()),
    )
