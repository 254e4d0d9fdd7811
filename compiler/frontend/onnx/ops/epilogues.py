"""The products to which onnxruntime's optimiser has joined an activation."""

from collections.abc import Sequence

from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.dialects.nn.expression import call, clamp
from accc.frontend.onnx.ops.activations import ACTIVATIONS, Activation
from accc.frontend.onnx.ops.linear import gemm
from accc.frontend.onnx.ops.node import Node, imports
from accc.frontend.onnx.ops.windows import conv
from accc.runtime.errors import Error

_ACTIVATIONS = ACTIVATIONS | {
    "": Activation(lambda x: x),
    "Clip": Activation(clamp, {"min": float("-inf"), "max": float("inf")}),
    "ScaledTanh": Activation(
        lambda x, alpha, beta: call("tanh", x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}
    ),
}


def _activation(node: Node) -> Activation:
    return _ACTIVATIONS[node.choice("activation", *sorted(_ACTIVATIONS))]


def _activated(b: NnBuilder, x: Value, activation: Activation, values: Sequence[float]) -> Value:
    if len(values) != len(activation.defaults):
        raise Error(f"its activation takes {len(activation.defaults)} numbers, not {len(values)}")
    return b.compute(lambda x: activation.function(x, *values), x, to=format(x))


@imports("com.microsoft.FusedConv")
def _fused_conv(b: NnBuilder, node: Node) -> Value:
    activation, y = _activation(node), conv(b, node)
    y = b.apply("add", y, node[3]) if node.has(3) else y
    values = node.attribute("activation_params", list(activation.defaults.values()))
    return _activated(b, y, activation, values)


@imports("com.microsoft.FusedGemm")
def _fused_gemm(b: NnBuilder, node: Node) -> Value:
    activation = _activation(node)
    values = [node.attribute(f"activation_{name}", x) for name, x in activation.defaults.items()]
    return _activated(b, gemm(b, node), activation, values)
