"""Arithmetic, comparisons and activations."""

from functools import partial, reduce

from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.frontend.onnx_file import format_name
from accc.frontend.onnx_ops.node import Node, imports
from accc.runtime.formats import FLOATS, working_format

_UNARY = ("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Neg", "Round", "Sqrt", "Tanh")
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


@imports(*_UNARY)
def _unary(b: NnBuilder, node: Node) -> Value:
    return b.apply(node.op_type.lower(), node[0])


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


@imports("Pow")
def _pow(b: NnBuilder, node: Node) -> Value:
    own = format(node[0])
    wide = working_format(own) if own in FLOATS else "float64"
    return b.cast(b.apply("pow", b.cast(node[0], wide), b.cast(node[1], wide)), own)


@imports("Where")
def _where(b: NnBuilder, node: Node) -> Value:
    return b.apply("select", node[0], node[1], node[2])


@imports("Cast")
def _cast(b: NnBuilder, node: Node) -> Value:
    for name in ("saturate", "round_mode"):  # they concern 8-bit floats, which format_name refuses
        node.attribute(name, None)
    return b.cast(node[0], format_name(node.attribute("to")))


@imports("Relu")
def _relu(b: NnBuilder, node: Node) -> Value:
    return b.apply("max", node[0], 0)


@imports("LeakyRelu")
def _leaky_relu(b: NnBuilder, node: Node) -> Value:
    x = node[0]
    return b.apply(
        "select", b.apply("lt", x, 0), b.apply("mul", x, node.attribute("alpha", 0.01)), x
    )


@imports("Clip")
def _clip(b: NnBuilder, node: Node) -> Value:
    x = node[0]
    for position, name, function in ((1, "min", "max"), (2, "max", "min")):
        limit = node.attribute(name, None) if node.opset < 11 else node.optional(position)
        if limit is not None:
            x = b.apply(function, x, limit if isinstance(limit, float) else b.reshape(limit, ()))
    return x


@imports("Sigmoid")
def _sigmoid(b: NnBuilder, node: Node) -> Value:
    x = b.cast(node[0], working_format(format(node[0])))
    y = b.apply("div", 1, b.apply("add", b.apply("exp", b.apply("neg", x)), 1))
    return b.cast(y, format(node[0]))


@imports("HardSigmoid", "HardSwish")
def _hard_sigmoid(b: NnBuilder, node: Node) -> Value:
    swish = node.op_type == "HardSwish"
    alpha, beta = (
        (1 / 6, 0.5) if swish else (node.attribute("alpha", 0.2), node.attribute("beta", 0.5))
    )
    line = b.apply("add", b.apply("mul", node[0], alpha), beta)
    gate = b.apply("min", b.apply("max", line, 0), 1)
    return b.apply("mul", node[0], gate) if swish else gate
