"""Activations. Each is one scalar expression, which recurrent layers can use as well."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import pi, sqrt

from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.dialects.nn.expression import Scalar, call, clamp, select, sigmoid
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.formats import FLOATS


@dataclass(frozen=True)
class Activation:
    """`function` takes x, and then a value for each of the attributes in `defaults`."""

    function: Callable[..., Scalar]
    defaults: Mapping[str, float] = field(default_factory=dict)


def _softplus(x: Scalar) -> Scalar:
    return call("max", x, 0) + call("log1p", call("exp", -abs(x)))


def _elu(x: Scalar, alpha: float) -> Scalar:
    return select(x < 0, call("expm1", x) * alpha, x)


def _shrink(x: Scalar, bias: float, lambd: float) -> Scalar:
    wide = x if x.format in FLOATS else x.to("float64")
    return select(wide < -lambd, wide + bias, select(wide > lambd, wide - bias, 0)).to(x.format)


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (call("erf", x * sqrt(0.5)) + 1)


def tanh_gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (call("tanh", (x + x * x * x * 0.044715) * sqrt(2 / pi)) + 1)


ACTIVATIONS = {
    "Relu": Activation(lambda x: call("max", x, 0)),
    "Tanh": Activation(lambda x: call("tanh", x)),
    "Sigmoid": Activation(sigmoid),
    "Softplus": Activation(_softplus),
    "Softsign": Activation(lambda x: x / (abs(x) + 1)),
    "Mish": Activation(lambda x: x * call("tanh", _softplus(x))),
    "HardSwish": Activation(lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1)),
    "LeakyRelu": Activation(lambda x, alpha: select(x < 0, x * alpha, x), {"alpha": 0.01}),
    "ThresholdedRelu": Activation(lambda x, alpha: select(x > alpha, x, 0), {"alpha": 1.0}),
    "Swish": Activation(lambda x, alpha: x * sigmoid(x * alpha), {"alpha": 1.0}),
    # ONNX has no such op, but Stream's workloads do.
    **dict.fromkeys(("Silu", "com.example.Silu"), Activation(lambda x: x * sigmoid(x))),
    "Elu": Activation(_elu, {"alpha": 1.0}),
    "Celu": Activation(
        lambda x, alpha: select(x < 0, call("expm1", x / alpha) * alpha, x), {"alpha": 1.0}
    ),
    "Selu": Activation(
        lambda x, alpha, gamma: _elu(x, alpha) * gamma,
        {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
    ),
    "HardSigmoid": Activation(
        lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}
    ),
    "Shrink": Activation(_shrink, {"bias": 0.0, "lambd": 0.5}),
    "com.microsoft.QuickGelu": Activation(
        lambda x, alpha: x * sigmoid(x * alpha), {"alpha": 1.702}
    ),
}


@imports(*ACTIVATIONS)
def _activation(b: NnBuilder, node: Node) -> Value:
    if node.op_type == "Relu":  # exact in any format
        return b.apply("max", node[0], 0)
    activation = ACTIVATIONS[node.op_type]
    values = [node.attribute(name, default) for name, default in activation.defaults.items()]
    return b.compute(lambda x: activation.function(x, *values), node[0], to=format(node[0]))


@imports("PRelu")
def _prelu(b: NnBuilder, node: Node) -> Value:
    return b.compute(lambda x, slope: select(x < 0, x * slope, x), node[0], node[1])


@imports("Gelu", *(f"com.microsoft.{name}Gelu" for name in ("", "Bias", "Fast")))
def _gelu(b: NnBuilder, node: Node) -> Value:
    fast = node.choice("approximate", "none", "tanh") == "tanh" or "Fast" in node.op_type
    x = b.apply("add", node[0], node[1]) if node.has(1) else node[0]
    return b.compute(tanh_gelu if fast else gelu, x)
