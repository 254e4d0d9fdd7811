"""Experimental ops of early opsets, which old models hold and onnxruntime still runs."""

import numpy as np

from accc.dialects.nn.builder import NnBuilder, Value, format
from accc.frontend.onnx.ops.node import Node, imports, per_channel
from accc.runtime.errors import Error
from accc.runtime.formats import numpy_type


@imports("ImageScaler")
def _image_scaler(b: NnBuilder, node: Node) -> Value:
    y, bias = b.apply("mul", node[0], node.attribute("scale", 1.0)), node.attribute("bias", [])
    if not bias:
        return y
    return b.apply("add", y, per_channel(b, np.array(bias, numpy_type(format(y))), y))


@imports("Affine")
def _affine(b: NnBuilder, node: Node) -> Value:
    y = b.apply("mul", node[0], node.attribute("alpha", 1.0))
    return b.apply("add", y, node.attribute("beta", 0.0))


@imports("Crop")
def _crop(b: NnBuilder, node: Node) -> Value:
    (n, c, height, width), (left, top, right, bottom) = node.shape(0), node.attribute("border", [])
    rows, columns = node.attribute("scale", []) or (height - top - bottom, width - left - right)
    if min(rows, columns) < 1:
        raise Error("its border leaves no output")
    return b.slice(
        node[0], [range(n), range(c), range(top, top + rows), range(left, left + columns)]
    )
