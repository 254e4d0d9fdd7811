"""Arithmetic, comparisons and conversions."""

from functools import partial, reduce

import numpy as np

from accc.dialects import nn
from accc.dialects.attributes import format_of
from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.dialects.nn.expression import Scalar, call, select
from accc.frontend.element_types import PLAIN_TYPES, ElementType
from accc.frontend.onnx.ops.entries import Entry, type_of, typed
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.formats import FLOATS, identity, working_format

_UNARY = (
    *("Abs", "Ceil", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p", "Neg", "Round", "Sqrt"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


@imports(*_UNARY)
def _unary(b: NnBuilder, node: Node) -> Value:
    return b.cast(b.apply(node.op_type.lower(), _unrounded(b, node[0])), format(node[0]))


def _unrounded(b: NnBuilder, x: Value) -> Value:
    """A sum of 16-bit floats as it was accumulated: its root or logarithm fits where it may not."""
    if isinstance(x, np.ndarray) or not isinstance(op := x.owner, nn.ReduceOp):
        return x
    if format(x) not in FLOATS or format_of(op.accumulator) == format(x):
        return x
    here, b.location = b.location, op.location
    total = b.reduce(op.function.data, op.input, op.axes.data, format_of(op.accumulator))
    b.location = here
    return total


@imports(*_BINARY)
def _binary(b: NnBuilder, node: Node) -> Value:
    return b.apply(_BINARY[node.op_type], node[0], node[1])


@imports("Greater", "GreaterOrEqual")
def _greater(b: NnBuilder, node: Node) -> Value:
    return b.apply("lt" if node.op_type == "Greater" else "le", node[1], node[0])


@imports("Sum", "Max", "Min")
def _variadic(b: NnBuilder, node: Node) -> Value:
    function = "add" if node.op_type == "Sum" else node.op_type.lower()
    return reduce(partial(b.apply, function), node.all())


@imports("Mean")
def _mean(b: NnBuilder, node: Node) -> Value:
    own = format(node[0])
    total = reduce(partial(b.apply, "add"), [b.cast(x, working_format(own)) for x in node.all()])
    return b.cast(b.apply("div", total, len(node.operands)), own)


@imports("Reciprocal")
def _reciprocal(b: NnBuilder, node: Node) -> Value:
    return b.apply("div", 1, node[0])


@imports("Sign")
def _sign(b: NnBuilder, node: Node) -> Value:
    if format(node[0]).startswith("u"):
        return b.apply("min", node[0], 1)
    return b.compute(lambda x: select(x > 0, 1, select(x < 0, -1, x)), node[0])


@imports("Not", "BitwiseNot")
def _not(b: NnBuilder, node: Node) -> Value:
    own = format(node[0])
    return b.apply("xor", node[0], -1 if own.startswith("int") else identity("min", own))


@imports("BitShift")
def _shift(b: NnBuilder, node: Node) -> Value:
    node.attribute("direction")
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return b.apply("shl" if left else "shr", node[0], node[1])


@imports("IsNaN")
def _is_nan(b: NnBuilder, node: Node) -> Value:
    return b.compute(lambda x: ~x.equals(x), node[0])


@imports("IsInf")
def _is_infinite(b: NnBuilder, node: Node) -> Value:
    # Nothing equals NaN, so it stands for a sign that is not asked about.
    high = np.inf if node.flag("detect_positive", True) else np.nan
    low = -np.inf if node.flag("detect_negative", True) else np.nan
    return b.compute(lambda x: x.equals(high) | x.equals(low), node[0])


@imports("Mod")
def _mod(b: NnBuilder, node: Node) -> Value:
    truncates = node.flag("fmod")

    def remainder(x: Scalar, y: Scalar) -> Scalar:
        rest = call("fmod", x, y) if x.format in FLOATS else x - x / y * y
        if truncates or x.format.startswith("u"):
            return rest
        if x.format in FLOATS:
            rest = select(rest.equals(0), select(y < 0, -0.0, y.literal(0)), rest)
        return select(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)

    return b.compute(remainder, node[0], node[1])


@imports("Pow")
def _pow(b: NnBuilder, node: Node) -> Value:
    x, exponent, own = node[0], node[1], format(node[0])
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in (2, 3):
        cube = exponent.item() == 3
        y = b.compute(lambda x: x * x * x if cube else x * x, x)
        return b.expand(y, exponent.shape)
    wide = working_format(own) if own in FLOATS else "float64"
    whole = own not in FLOATS and format(exponent) not in FLOATS

    def power(x: Scalar, exponent: Scalar) -> Scalar:
        y = call("pow", x.to(wide), exponent.to(wide))
        # A device's pow may fall just short of an integer.
        return select(exponent.to(wide) < 0, y, call("round", y)) if whole else y

    return b.compute(power, x, exponent, to=own)


@imports("Where")
def _where(b: NnBuilder, node: Node) -> Value:
    return b.apply("select", node[0], node[1], node[2])


@imports("Cast", "CastLike")
def _cast(b: NnBuilder, node: Node) -> Entry:
    like = node.op_type == "CastLike"
    to = type_of(node.entry(1)) if like else ElementType.of(node.attribute("to"))
    saturate = node.flag("saturate", True)
    node.ignore("round_mode")  # it concerns FLOAT8E8M0 alone, to which nothing converts
    if to.name in PLAIN_TYPES:
        return b.cast(node[0], to.format)
    return typed(b.compute(lambda x: to.convert(x, saturate), node[0], to=to.format), to)


@imports("Clip")
def _clip(b: NnBuilder, node: Node) -> Value:
    x = node[0]
    for position, name, function in ((1, "min", "max"), (2, "max", "min")):
        limit = node.attribute(name, None) if node.opset < 11 else node.optional(position)
        if limit is not None:
            x = b.apply(function, x, limit if isinstance(limit, float) else b.reshape(limit, ()))
    return x
