"""FlexASR's arithmetic in the ILA language. Fixed values have 20 bits, 14 of them fraction."""

from accc.runtime.ila.control import Expression, Field, most
from accc.runtime.ila.datapath import bit_length, select, wrap
from accc.runtime.ila.language import Argument, Function, Lookup, Splat, Vector, apply
from accc.runtime.numbers import piecewise
from accc.runtime.numbers.adaptivfloat import FIXED_FRACTION, REGISTER_OFFSET

FIXED_BITS = 20
ONE = 1 << FIXED_FRACTION
LARGEST = (1 << FIXED_BITS - 1) - 1
SOFTMAX_FRACTION = 20

# 2**x on [0, 1), and log2(e) with 14 fraction bits.
_POWER = piecewise.Segments(10, (1022, 1216, 1446, 1719), (194, 230, 273, 325))
_LOG2_E = 23637


def _integer(code: Vector) -> Vector:
    code = code.cast("int16")
    size = select((code & 127).eq(0), 0, ((code & 15) + 16) << (code >> 4 & 7))
    return select(code >= 128, 0 - size, size)


def encoded(x: Vector, fraction: int, bias: Expression | int) -> Vector:
    """The byte of an int32 with up to 26 bits: five significant bits, and ties go up."""
    length = bit_length(apply("abs", x))
    mantissa = apply("abs", ((x << 6 >> length) + 1) >> 1) - 16
    size = (length - (bias + (fraction + 1 - REGISTER_OFFSET))) * 16 + mantissa
    code = size.min(127) | (x >> 31 & 128)
    return select(x.eq(0) | (size < 0), 0, code).cast("uint8")


def _segments(lines: piecewise.Segments, position: Vector) -> Vector:
    index, along = position >> lines.precision, position & (1 << lines.precision) - 1
    starts, rises = (Lookup(table, "int64", index) for table in (lines.starts, lines.rises))
    return (starts << lines.precision) + rises * along


def _sigmoid(x: Vector) -> Vector:
    size, one = apply("abs", x).cast("int64"), 1 << 20
    y = select(size < 5 * ONE, _segments(piecewise.SIGMOID, size * 1638 >> 14), one - 1)
    return (select(x < 0, one - y, y) >> 6).cast("int32")


def _tanh(x: Vector) -> Vector:
    size = apply("abs", x).cast("int64")
    y = select(size < 3 * ONE, _segments(piecewise.TANH, size >> 2), (1 << 20) - 1)
    return (select(x < 0, 0 - y, y) >> 6).cast("int32")


def _inverse_sqrt(x: Vector) -> Vector:
    """The operand is read as unsigned: a fraction in [0.5, 1) times a power of two."""
    x = x.cast("int64") & (1 << FIXED_BITS) - 1
    length = bit_length(x)
    y = _segments(piecewise.INVERSE_SQRT, (x << 16 >> length) - (1 << 15))
    exponent = length - FIXED_FRACTION
    y = select((exponent & 1).eq(1), y * 2896 >> 12, y)  # 2896 / 4096 is the root of a half
    return select(x.eq(0), -1, wrap(y >> (exponent >> 1) + 10, FIXED_BITS)).cast("int32")


def exponential(x: Vector) -> Vector:
    """Of an int32 with 20 fraction bits, in the same format."""
    power = x.cast("int64") * _LOG2_E >> 14
    whole = power >> SOFTMAX_FRACTION
    y = _segments(_POWER, (power & (1 << SOFTMAX_FRACTION) - 1) >> 8)
    return (y << whole.max(0) >> (0 - whole).max(0)).cast("int32")


def quotient(a: Vector, b: Vector) -> Vector:
    """The softmax's divider. It sees 2 whole and 4 fraction bits of each operand, so a sum of
    powers of 4 or more wraps, and it gives 8 fraction bits."""
    a, b = a >> 16 & 63, b >> 16 & 63
    return select(b.eq(0), 1023, apply("div", a << 8, b.max(1)) & 1023) << 12


def scaled(x: Vector, down: Expression | int) -> Vector:
    """Shifts right, or left by a negative distance."""
    return x << most(0 - down, 0) >> most(down, 0)


# The byte's value as the multipliers see it: its fixed value at bias 0.
INTEGER = Function("integer", 8, _integer(Argument("uint8")))
ENCODE = Function(
    "encode", FIXED_BITS, encoded(Argument("int32"), FIXED_FRACTION, Field("bias")), ("bias",)
)
SIGMOID = Function("sigmoid", FIXED_BITS, _sigmoid(Argument("int32")))
TANH = Function("tanh", FIXED_BITS, _tanh(Argument("int32")))
INVERSE_SQRT = Function("inverse_sqrt", FIXED_BITS, _inverse_sqrt(Argument("int32")))
FUNCTIONS = INTEGER, ENCODE, SIGMOID, TANH, INVERSE_SQRT


def fixed(code: Vector, bias: Expression | int) -> Vector:
    return INTEGER(code).cast("int32") << bias


def add(a: Vector, b: Vector) -> Vector:
    return wrap(a + b, FIXED_BITS)


def multiply(a: Vector, b: Vector) -> Vector:
    return wrap((a.cast("int64") * b.cast("int64") >> FIXED_FRACTION).cast("int32"), FIXED_BITS)


def finished(products: Vector | None, down: Expression | int, bias: Vector | None) -> Vector:
    """What a PE queues for its activation unit: a sum of products, shifted, with a fixed bias."""
    total = Splat(0, "int32") if products is None else products >> down
    return (total if bias is None else total + bias).max(-LARGEST).min(LARGEST)
