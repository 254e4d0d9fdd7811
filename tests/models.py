"""Small models that between them reach every op, with ragged and awkward sizes."""

import numpy as np
from networks import Graph

SMALL = {}


def small(function):
    def build():
        g = Graph()
        outputs = function(g)
        return g.model(*([outputs] if isinstance(outputs, str) else outputs))

    SMALL[function.__name__] = build
    return function


def conv(g, x, c, k, window, bias=True, **attributes):
    w = g.parameter([k, c // attributes.get("group", 1), *window])
    return g.op("Conv", x, w, *([g.parameter([k])] if bias else []), **attributes)


def ints(g, *values):
    return g.constant(np.array(values, np.int64))


@small
def residual_block(g):
    x = g.conv_bn(g.input("x", [2, 3, 13, 11]), "stem", "stem.bn", 3, 16, 3)
    x = g.op("Relu", x)
    y = g.op("Relu", g.conv_bn(x, "a", "a.bn", 16, 24, 3, 2))
    y = g.op("Add", g.conv_bn(y, "b", "b.bn", 24, 24, 3), g.conv_bn(x, "s", "s.bn", 16, 24, 1, 2))
    y = g.op("Flatten", g.op("GlobalAveragePool", g.op("Relu", y)))
    return g.op("Gemm", y, g.parameter([10, 24]), g.parameter([10]), transB=1)


@small
def inverted_residual(g):
    x = conv(g, g.input("x", [1, 8, 9, 9]), 8, 8, [1, 1])
    limits = g.constant(np.float32(0)), g.constant(np.float32(6))
    y = g.op("Clip", conv(g, x, 8, 48, [1, 1]), *limits)
    y = g.op("Clip", conv(g, y, 48, 48, [3, 3], group=48, pads=[1] * 4), *limits)
    return g.op("Add", x, conv(g, y, 48, 8, [1, 1]))


@small
def inception(g):
    x = g.op("Relu", conv(g, g.input("x", [1, 4, 10, 10]), 4, 16, [1, 1]))
    pooled = g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    branches = [
        conv(g, x, 16, 8, [1, 1]),
        conv(g, conv(g, x, 16, 8, [1, 1]), 8, 16, [3, 3], pads=[1] * 4),
        conv(g, conv(g, x, 16, 3, [1, 1]), 3, 5, [5, 5], pads=[2] * 4),
        conv(g, pooled, 16, 3, [1, 1]),
    ]
    y = conv(g, g.op("Concat", *branches, axis=1), 32, 8, [1, 1])
    return g.op("AveragePool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)


@small
def alexnet_like(g):
    x = g.op("Relu", conv(g, g.input("x", [3, 3, 23, 23]), 3, 16, [7, 7], strides=[3, 3]))
    x = g.op("LRN", x, size=5, alpha=0.3)
    x = conv(g, x, 16, 16, [3, 3], group=2, pads=[1] * 4)
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
    x = g.op("Dropout", g.op("Reshape", x, ints(g, 0, -1)))
    return g.op("Softmax", g.op("Gemm", x, g.parameter([7, 64]), transB=1))


@small
def awkward_windows(g):
    x = g.input("x", [1, 5, 14, 17])
    return (
        conv(g, x, 5, 7, [3, 2], dilations=[2, 3], strides=[1, 2], pads=[3, 0, 1, 4]),
        conv(g, x, 5, 6, [2, 2], strides=[3, 3]),
        conv(g, x, 5, 9, [1, 1], pads=[2] * 4, bias=False),
        conv(g, x, 5, 10, [3, 3], group=5, auto_pad="SAME_LOWER", strides=[2, 2]),
    )


@small
def other_ranks(g):
    line = g.op("Relu", conv(g, g.input("line", [2, 1, 37]), 1, 8, [5], strides=[2], pads=[2, 1]))
    cube = conv(g, g.input("cube", [2, 3, 5, 6, 4]), 3, 6, [2, 3, 3], pads=[1] * 6)
    return g.op("MaxPool", line, kernel_shape=[2]), g.op("GlobalMaxPool", cube)


@small
def attention(g):
    x = g.input("x", [2, 9, 16])

    def heads(order):
        y = g.op("Add", g.op("MatMul", x, g.parameter([16, 16])), g.parameter([16]))
        return g.op("Transpose", g.op("Reshape", y, ints(g, 2, 9, 2, 8)), perm=order)

    scores = g.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    weights = g.op("Softmax", g.op("Div", scores, g.constant(np.float32(8**0.5))))
    y = g.op("MatMul", weights, heads([0, 2, 1, 3]))
    return g.op("Mul", y, g.op("Erf", y))


@small
def data_movement(g):
    x = g.op("Tanh", g.input("x", [2, 6, 7, 5]))
    backwards = g.op("Slice", x, ints(g, -1, 1), ints(g, -99, 6), ints(g, 2, 1), ints(g, -2, 2))
    padded = g.op("Pad", backwards, ints(g, 0, 1, 0, 2, 0, 0, 3, 0), g.constant(np.float32(1.5)))
    mirrored = g.op("Pad", x, ints(g, 0, 0, 2, 1, 0, 0, 1, 2), mode="reflect")
    return g.op("Transpose", padded, perm=[3, 0, 2, 1]), g.op("Neg", mirrored), x


@small
def lookup(g):
    rows = g.op("Gather", g.parameter([11, 12]), g.input("ids", [2, 5], "int64"))
    centred = g.op("Sub", rows, g.op("ReduceMean", rows, axes=[-1]))
    return g.op("Mul", centred, g.op("Sigmoid", centred))


@small
def integers(g):
    x = g.op("Cast", g.input("x", [3, 20], "int8"), to=6)
    y = g.op("MatMul", x, g.constant(g.random.integers(-9, 9, (20, 6), np.int32)))
    y = g.op("Div", y, g.constant(np.int32(7)))
    return g.op("Where", g.op("Less", y, g.constant(np.int32(0))), g.op("Neg", y), y)


@small
def deep_reduction(g):
    x = conv(g, g.input("x", [1, 200, 5, 5]), 200, 72, [3, 3], pads=[1] * 4)
    return g.op("LeakyRelu", x)


@small
def scalars_and_passthrough(g):
    x = g.input("x", [4, 3])
    total = g.op("ReduceSum", g.op("Abs", x), keepdims=0)
    return g.op("Sqrt", total), g.op("Identity", x), g.op("Shape", x)
