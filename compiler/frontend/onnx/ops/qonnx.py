"""QONNX's ops, which round a float tensor to a few bits and give floats again."""

from collections.abc import Callable
from math import log

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, call, clamp, select
from accc.dialects.nn.ops import broadcast
from accc.frontend.onnx.ops.entries import Dequantised, Entry
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS

_DOMAINS = "qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"

Rounding = Callable[[Scalar], Scalar]


def _by_magnitude(function: str, shift: float) -> Rounding:
    def rounded(x: Scalar) -> Scalar:
        size = call(function, abs(x) + shift)
        return select(x < 0, -size, size)

    return rounded


_ROUNDINGS: dict[str, Rounding] = {
    **dict.fromkeys(("ROUND", "HALF_EVEN"), lambda x: call("round", x)),
    "CEIL": lambda x: call("ceil", x),
    "FLOOR": lambda x: call("floor", x),
    "UP": _by_magnitude("ceil", 0),
    **dict.fromkeys(("DOWN", "ROUND_TO_ZERO"), _by_magnitude("floor", 0)),
    "HALF_UP": _by_magnitude("floor", 0.5),
    "HALF_DOWN": _by_magnitude("ceil", -0.5),
}


def _in_domains(*names: str) -> list[str]:
    return [f"{domain}.{name}" for domain in _DOMAINS for name in names]


def _rounding(node: Node) -> Rounding:
    mode = node.attribute("rounding_mode", "ROUND")
    if mode.upper() not in _ROUNDINGS:
        raise Error(f"rounding_mode={mode!r} is not supported; these are: {list(_ROUNDINGS)}")
    return _ROUNDINGS[mode.upper()]


def _parameter(b: NnBuilder, node: Node, position: int) -> Value:
    """As a float scalar, or at the rank of the input."""
    value, sizes = b.cast(node[position], "float32"), node.shape(0)
    if format(node[0]) not in FLOATS:
        raise Error(f"it rounds floats, not {format(node[0])}")
    if np.prod(shape(value)) == 1:
        return b.reshape(value, ())
    if broadcast(shape(value), sizes) != sizes:
        raise Error(f"input {position} of shape {list(shape(value))} does not suit {list(sizes)}")
    return b.to_rank(value, len(sizes))


def _scaled(node: Node, levels: Value, scale: Value, zero: Value, bits: int = 8) -> Dequantised:
    return Dequantised(levels, scale, zero, format(node[0]), (node.place.name,), bits)


def _sign(x: Scalar) -> Scalar:
    return select(x >= 0, x.literal(1), -1)


@imports(*_in_domains("Quant", "IntQuant"))
def _quant(b: NnBuilder, node: Node) -> Entry:
    """Levels of up to eight bits are stored as bytes. One signed bit means -1 or 1."""
    scale, zero, bits = (_parameter(b, node, position) for position in (1, 2, 3))
    signed, narrow, rounded = node.flag("signed", True), node.flag("narrow"), _rounding(node)
    widths = node.constant(3)
    if not ((widths >= 1) & (widths <= 64)).all():
        raise Error("a bit width must be from 1 to 64")
    count = np.exp2(np.asarray(bits) - signed)
    low = np.asarray(narrow - count if signed else np.zeros_like(count))
    high = np.asarray(count - 1 - (narrow and not signed))
    bipolar, holder = signed and bool((widths == 1).all()), "int8" if signed else "uint8"
    exact = isinstance(zero, np.ndarray) and bool((zero.astype(holder) == zero).all())
    holder = holder if exact and widths.max() <= 8 else "float32"

    def level(x: Scalar, scale: Scalar, zero: Scalar, low: Scalar, high: Scalar) -> Scalar:
        steps = x.to("float32") / scale + zero
        return _sign(steps) if bipolar else rounded(clamp(steps, low, high))

    levels = b.compute(level, node[0], scale, zero, low, high, to=holder)
    return _scaled(node, levels, scale, b.cast(zero, holder), int(np.ceil(widths.max())))


@imports(*_in_domains("BipolarQuant"))
def _bipolar_quant(b: NnBuilder, node: Node) -> Entry:
    scale = _parameter(b, node, 1)
    return _scaled(node, b.compute(_sign, node[0], to="int8"), scale, np.zeros((), np.int8), 1)


@imports(*_in_domains("FloatQuant"))
def _float_quant(b: NnBuilder, node: Node) -> Entry:
    """As in QONNX's own executor, there are always subnormal numbers."""
    scale, rounded = _parameter(b, node, 1), _rounding(node)
    exponents, digits, bias = (float(node.scalar(position)) for position in (2, 3, 4))
    if not (0 < exponents <= 8 and 0 <= digits <= 23 and digits - 127 < -bias + 1 < 127):
        raise Error(f"a float32 cannot hold {exponents:g} and {digits:g} bits at the bias {bias:g}")
    top, least = min(2**exponents - 1 - bias, 127), 1 - bias
    largest = min((2 - 2**-digits) * 2**top, node.scalar(5) if node.has(5) else np.inf)
    saturates, infinite = node.flag("saturation", True), node.flag("has_inf")
    lowest = -largest if node.flag("signed", True) else 0.0
    if not (node.flag("has_nan") or infinite or saturates):
        raise Error("a format that does not saturate needs has_inf or has_nan")
    node.ignore("has_subnormal")

    def level(x: Scalar, scale: Scalar) -> Scalar:
        x = x.to("float32") / scale
        exponent = clamp(call("floor", call("log", abs(x)) / log(2)), least, top)
        # Beside a power of two, the logarithm may be off by one.
        power = call("exp2", exponent)
        power = select((abs(x) < power) & (exponent > least), power * 0.5, power)
        step = select((abs(x) >= power * 2) & (exponent < top), power * 2, power) * 2**-digits
        y = rounded(x / step) * step
        if saturates:
            return clamp(y, lowest, largest)
        return select((y > largest) | (y < lowest), y * np.inf if infinite else np.nan, y)

    # The narrowest format that holds every level is what an activation is stored in.
    in_half = digits <= 10 and largest <= 65504 and least - digits >= -24
    holder = "float16" if in_half else "bfloat16" if digits <= 7 else "float32"
    levels = b.compute(level, node[0], scale, to=holder)
    return _scaled(node, levels, scale, b.cast(np.zeros((), np.float32), holder))
