"""Normalisations and softmax."""

from math import prod

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.frontend.onnx_ops.node import Node, axis_of, imports, per_channel
from accc.runtime.errors import Error
from accc.runtime.formats import working_format


@imports("BatchNormalization")
def _batch_norm(b: NnBuilder, node: Node) -> Value:
    node.choice("training_mode", 0)
    node.choice("spatial", 1)
    node.attribute("momentum", None)  # it concerns training alone
    x, parameters = node[0], [node[position] for position in range(1, 5)]
    folds = all(isinstance(parameter, np.ndarray) for parameter in parameters)
    wide = "float64" if folds else working_format(format(x))
    gamma, beta, mean, variance = (b.cast(parameter, wide) for parameter in parameters)
    deviation = b.apply("sqrt", b.apply("add", variance, node.attribute("epsilon", 1e-5)))
    scale = b.apply("div", gamma, deviation)
    shift = b.apply("sub", beta, b.apply("mul", mean, scale))
    scale, shift = (per_channel(b, b.cast(v, format(x)), x) for v in (scale, shift))
    return b.apply("add", b.apply("mul", x, scale), shift)


@imports("LRN")
def _lrn(b: NnBuilder, node: Node) -> Value:
    x, size = b.cast(node[0], working_format(format(node[0]))), node.attribute("size")
    if len(shape(x)) < 3:
        raise Error("its input needs a batch, a channel and a spatial axis")
    n, channels, *space = shape(x)
    squares = b.reshape(b.apply("mul", x, x), (n, 1, channels, prod(space)))
    sums = b.pool("add", squares, (size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0, size // 2, 0))
    scaled = b.apply("mul", sums, node.attribute("alpha", 1e-4) / size)
    base = b.apply("add", scaled, node.attribute("bias", 1.0))
    factor = b.reshape(b.apply("pow", base, -node.attribute("beta", 0.75)), shape(x))
    return b.cast(b.apply("mul", x, factor), format(node[0]))


@imports("Softmax")
def _softmax(b: NnBuilder, node: Node) -> Value:
    x, sizes = node[0], shape(node[0])
    axis = axis_of(node.attribute("axis", -1 if node.opset >= 13 else 1), len(sizes))
    if node.opset >= 13:
        return b.softmax(x, axis)
    # Before opset 13, all axes from `axis` on count as one.
    return b.reshape(b.softmax(b.reshape(x, (prod(sizes[:axis]), prod(sizes[axis:]))), 1), sizes)
