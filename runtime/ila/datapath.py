"""Idioms of the ILA language: tiles, buses, and the fixed-point steps of a data path."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

from accc.runtime.formats import width
from accc.runtime.ila.control import Control, Expression, Field
from accc.runtime.ila.language import (
    Bytes,
    Instruction,
    Let,
    Memory,
    Operand,
    Port,
    Slide,
    Statement,
    Tile,
    Vector,
    Write,
    apply,
    format_of,
)
from accc.runtime.numbers import limits

# A command on a bus. Its mode is W to write, R to read, or Q to wait for the interrupt.
MODE, ADDRESS, DATA = Field("mode"), Field("address"), Field("data")
WORD = 16
# Where a read leaves its answer.
RESPONSE = Memory("response", WORD)
ANSWER = Tile(RESPONSE.name, "uint8", 0, (WORD,), (1,))


def dense(memory: str, format: str, address: Control, *shape: Control) -> Tile:
    """Elements in row-major order."""
    strides = (reduce(mul, shape[i + 1 :], width(format)) for i in range(len(shape)))
    return Tile(memory, format, address, shape, tuple(strides))


def lets(**values: Control) -> tuple[Statement, ...]:
    return tuple(Let(name, value) for name, value in values.items())


def variables(names: str) -> list[Field]:
    return [Field(name) for name in names.split()]


def window(
    x: Vector, origin: Sequence[Control], *axes: tuple[Control, int | None, Control]
) -> Vector:
    """A `Slide`. Each new axis is (its size, the axis of `x` that it moves along, its step)."""
    steps = (
        tuple(step if along == axis else 0 for axis in range(len(origin)))
        for _, along, step in axes
    )
    return Slide(x, tuple(size for size, _, _ in axes), tuple(origin), tuple(steps))


def port_instructions(port: Port, address: Expression = ADDRESS) -> tuple[Instruction, ...]:
    """The instructions that write and read one word of a memory on the bus."""
    inside = (address >= port.base) & (address < port.base + port.size)
    word = dense(port.memory, "uint8", (address - port.base) // WORD * WORD + port.offset, WORD)
    writes = Write(word, Bytes(DATA, WORD), traffic=False), Write(ANSWER, word, traffic=False)
    return tuple(
        Instruction(f"{verb} {port.memory}", MODE.eq(mode) & inside, (write,))
        for verb, mode, write in zip(("write", "read"), port.modes, writes, strict=True)
        if mode
    )


def select(condition: Vector, then: Operand, otherwise: Operand) -> Vector:
    return apply("select", condition, then, otherwise)


def wrap(x: Vector, bits: int) -> Vector:
    """The `bits` lowest bits, as a signed number."""
    spare = 8 * width(str(format_of(x))) - bits
    return x << spare >> spare if spare > 0 else x


def shift_right(x: Vector, amount: int, rounding: str = "floor") -> Vector:
    """`x` divided by 2**amount. Its format must have a bit to spare for the rounding."""
    if amount <= 0:
        return x << -amount if amount else x
    if rounding == "floor":
        return x >> amount
    half, sign = 1 << amount - 1, x >> 8 * width(str(format_of(x))) - 1
    nudges: dict[str, Operand] = {
        "zero": sign & 2 * half - 1,
        "half_up": half,
        "half_down": half - 1,
        "half_zero": half - 1 - sign,
        "half_away": sign + half,
        "half_even": (x >> amount & 1) + (half - 1),
    }
    return (x + nudges[rounding]) >> amount


def narrow(x: Vector, bits: int, overflow: str) -> Vector:
    """`x` brought into `bits` signed bits, still in its own format."""
    if overflow == "wrap":
        return wrap(x, bits)
    low, high = limits(bits, True, overflow)
    if overflow == "zero":
        return select((x < low) | (x > high), 0, x)
    return x.max(low).min(high)


def bit_length(x: Vector) -> Vector:
    """Of a number from 0 to 2**31."""
    length: Operand = 0
    for step in (16, 8, 4, 2, 1):
        move = (x >= 1 << step).cast(str(format_of(x))) * step
        x, length = x >> move, move + length
    return x + length
