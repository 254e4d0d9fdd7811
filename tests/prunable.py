"""Small networks whose channels meet in every way that pruning follows."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from networks import Graph

from accc.runtime.data import Data

SHAPE = [3, 6, 6]
DATA = Data({"x": np.random.default_rng(0).normal(size=[48, *SHAPE]).astype(np.float32)})


def conv(g, x, c, k, size=3, group=1, **attributes):
    attributes = attributes or {"pads": [size // 2] * 4}
    return g.op("Conv", x, g.parameter([k, c // group, size, size]), group=group, **attributes)


def ints(g, *values):
    return g.constant(np.array(values, np.int64))


def linear(g, x, c, k):
    return g.op("MatMul", x, g.parameter([c, k]))


def residual(g, x):
    y = conv(g, g.op("Relu", g.batch_norm(conv(g, x, 8, 6), 6, "bn")), 6, 8)
    return conv(g, g.op("Relu", g.op("Add", x, y)), 8, 4)


def dense_block(g, x):
    both = g.op("Concat", x, conv(g, x, 8, 6), x, axis=-3)
    return conv(g, g.op("Relu", g.batch_norm(both, 22, "bn")), 22, 4)


def with_input(g, x):
    return conv(g, g.op("Concat", "x", x, axis=1), 11, 4)


def grouped(g, x):
    return conv(g, conv(g, x, 8, 12, group=2), 12, 4)


def depthwise(g, x):
    return conv(g, g.op("Relu", conv(g, x, 8, 16, group=8)), 16, 4, 1)


def padded_shortcut(g, x):
    half = g.op("Slice", x, ints(g, 0, 0), ints(g, 9, 9), ints(g, 2, 3), ints(g, 2, 2))
    wide = g.op("Pad", half, ints(g, 0, 3, 0, 0, 0, 1, 0, 0))
    return conv(g, g.op("Add", wide, conv(g, x, 8, 12, strides=[2, 2], pads=[1] * 4)), 12, 4)


def squeeze_excite(g, x):
    mean = g.op("ReduceMean", x, axes=[2, 3], keepdims=0)
    gate = g.op("Sigmoid", linear(g, g.op("Relu", linear(g, mean, 8, 4)), 4, 8))
    return conv(g, g.op("Mul", x, g.op("Unsqueeze", gate, ints(g, 2, 3))), 8, 4)


def flattened(g, x):
    flat = g.op("Reshape", g.op("MaxPool", x, kernel_shape=[3, 3], strides=[3, 3]), ints(g, -1, 32))
    return g.op("Gemm", flat, g.parameter([32, 5]), g.parameter([1, 5]), alpha=0.5, beta=2.0)


def channels_last(g, x):
    return linear(g, g.op("Flatten", g.op("Transpose", x, perm=[0, 2, 3, 1])), 288, 5)


def computed_shape(g, x):
    batch = g.op("Gather", g.op("Shape", x), ints(g, 0))
    return linear(g, g.op("Reshape", x, g.op("Concat", batch, ints(g, -1), axis=0)), 288, 5)


def split(g, x):
    g.nodes.append(onnx.helper.make_node("Split", [x, ints(g, 5, 3)], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 5, 4), conv(g, "b", 3, 4))


def even_split(g, x):
    g.nodes.append(onnx.helper.make_node("Split", [x], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 4, 4), conv(g, "b", 4, 4))


def scaled(g, x):
    y = g.op("PRelu", g.op("Mul", g.parameter([8, 1, 1]), x), g.parameter([1, 8, 1, 1]))
    return conv(g, g.op("Mul", y, conv(g, x, 8, 1)), 8, 4)


def resized(g, x):
    return conv(g, g.op("Resize", x, "", g.constant(np.float32([1, 1, 2, 2]))), 8, 4)


def shared_weights(g, x):
    w = g.parameter([8, 8, 1, 1])
    return conv(g, g.op("Conv", g.op("Relu", g.op("Conv", x, w)), g.op("Identity", w)), 8, 4)


def odd_windows(g, x):
    y = conv(g, x, 8, 6, 2, auto_pad="SAME_LOWER")
    return conv(g, y, 6, 4, dilations=[2, 1], strides=[1, 2], pads=[2, 0, 1, 1])


def tokens(g, x):
    rows = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), ints(g, 0, 36, 8))
    rows = g.op("LayerNormalization", rows, g.parameter([8], mean=1))
    hidden = g.op("Add", g.parameter([12]), linear(g, rows, 8, 12))
    return g.op("Add", rows, linear(g, g.op("Mul", hidden, g.op("Erf", hidden)), 12, 8))


def softmax(g, x):
    return conv(g, conv(g, g.op("Softmax", x, axis=1), 8, 6), 6, 4)


def shuffle(g, x):
    y = g.op("Transpose", g.op("Reshape", x, ints(g, 0, 2, 4, 6, 6)), perm=[0, 2, 1, 3, 4])
    return conv(g, conv(g, g.op("Reshape", y, ints(g, 0, 8, 6, 6)), 8, 6), 6, 4)


def size_of(g, x, axis):
    return g.op("Gather", g.op("Shape", x), ints(g, axis))


def chunk(g, x):
    half = g.op("Div", g.op("Add", size_of(g, x, 1), ints(g, 1)), ints(g, 2))
    a = g.op("Slice", x, ints(g, 0), half, ints(g, 1))
    b = g.op("Slice", x, half, g.op("Mul", half, ints(g, 2)), ints(g, 1))
    return conv(g, g.op("Mul", a, b), 4, 4)


def uneven_slices(g, x):
    return g.op("Add", conv(g, g.part(x, 1, 0, -3), 5, 4), conv(g, g.part(x, 1, -3, 99), 3, 4))


def computed_split(g, x):
    sizes = g.op("Concat", ints(g, 3), g.op("Sub", size_of(g, x, 1), ints(g, 3)), axis=0)
    g.nodes.append(onnx.helper.make_node("Split", [x, sizes], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 3, 4), conv(g, "b", 5, 4))


def size_as_a_number(g, x):
    return conv(g, g.op("Div", x, g.op("Cast", size_of(g, x, 1), to=1)), 8, 4)


def computed_sizes(g, x):
    small = conv(g, x, 8, 8, strides=[2, 2])
    sizes = g.part(g.op("Shape", small), 0, 0, 2), g.part(g.op("Shape", x), 0, 2, 4)
    return conv(
        g, g.op("Add", x, g.op("Resize", small, "", "", g.op("Concat", *sizes, axis=0))), 8, 4
    )


def expanded_gate(g, x):
    gate = g.op("Expand", conv(g, g.op("GlobalAveragePool", x), 8, 8, 1), g.op("Shape", x))
    return conv(g, g.op("Mul", x, gate), 8, 4)


def transposed(g, x, group=1, **attributes):
    w = g.parameter([8, 16 // group, 3, 2])
    attributes = attributes or {"pads": [1, 0, 0, 1], "output_padding": [1, 0], "dilations": [1, 2]}
    y = g.op("ConvTranspose", x, w, strides=[2, 3], group=group, **attributes)
    return conv(g, g.op("Relu", y), 16, 4)


def transposed_grouped(g, x):
    return transposed(g, x, 2, auto_pad="SAME_UPPER")


def transposed_depthwise(g, x):
    return transposed(g, x, 8, output_shape=[12, 17])


def pixel_shuffle(g, x):
    return conv(g, g.op("DepthToSpace", conv(g, x, 8, 12), blocksize=2, mode="CRD"), 3, 4)


def group_norm(g, x, groups=8):
    y, ones = conv(g, x, 8, 16), np.ones(groups, np.float32)
    rows = g.op("Reshape", y, ints(g, 0, groups, -1))
    rows = g.op("InstanceNormalization", rows, g.constant(ones), g.constant(0 * ones))
    y = g.op("Mul", g.op("Reshape", rows, g.op("Shape", y)), g.parameter([16, 1, 1], mean=1))
    return conv(g, y, 16, 4)


def group_norm_op(g, x, groups=8):
    scale, shift = g.parameter([16], mean=1), g.parameter([16])
    y = g.op("GroupNormalization", conv(g, x, 8, 16), scale, shift, num_groups=groups)
    return conv(g, y, 16, 4)


def as_tokens(g, x):
    rows = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), ints(g, 0, 36, 8))
    return g.op("LayerNormalization", rows, g.parameter([8], mean=1))


def heads(g, rows, count):
    shape = g.op("Concat", size_of(g, rows, 0), ints(g, 36, count, 6), axis=0)
    return g.op(
        "Transpose", g.op("Reshape", linear(g, rows, 8, count * 6), shape), perm=[0, 2, 1, 3]
    )


def attend(g, q, k, v):
    """Of four heads, which it merges with the batch on the way."""
    merged = g.op("Concat", g.op("Mul", size_of(g, k, 0), size_of(g, k, 1)), ints(g, 36, 6), axis=0)
    k = g.op("Transpose", g.op("Reshape", k, merged), perm=[0, 2, 1])
    scores = g.op("MatMul", q, g.op("Reshape", k, ints(g, -1, 4, 6, 36)))
    y = g.op("MatMul", g.op("Softmax", g.op("Add", scores, g.parameter([4, 36, 36]))), v)
    return linear(
        g, g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), ints(g, 0, 0, 24)), 24, 8
    )


def attention(g, x):
    rows = as_tokens(g, x)
    return attend(g, *(heads(g, rows, 4) for _ in "qkv"))


def packed_attention(g, x):
    packed = g.op("Reshape", linear(g, as_tokens(g, x), 8, 72), ints(g, 0, 36, 3, 4, 6))
    packed = g.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    q, k = (g.op("Squeeze", g.part(packed, 0, i, i + 1), ints(g, 0)) for i in (0, 1))
    return attend(g, q, k, g.op("Gather", packed, g.constant(2)))


def rotary_grouped_attention(g, x):
    def rotated(y):
        turned = g.op("Concat", g.op("Neg", g.part(y, 3, 3, 99)), g.part(y, 3, 0, 3), axis=-1)
        return g.op("Add", y, g.op("Mul", turned, g.parameter([36, 6])))

    def repeated(y):
        y = g.op("Expand", g.op("Unsqueeze", y, ints(g, 2)), ints(g, 1, 2, 2, 36, 6))
        return g.op("Reshape", y, ints(g, 0, 4, 36, 6))

    q, k, v = (heads(g, rows, count) for rows in [as_tokens(g, x)] for count in (4, 2, 2))
    return attend(g, rotated(q), repeated(rotated(k)), repeated(v))


def attention_op(g, x):
    q, k, v = (linear(g, rows, 8, width) for rows in [as_tokens(g, x)] for width in (24, 12, 8))
    return linear(g, g.op("Attention", q, k, v, q_num_heads=4, kv_num_heads=2), 16, 8)


OPSETS = {group_norm_op: 21, attention_op: 23}
# The sizes of the groups that each must have.
CASES = {
    residual: [6, 8],
    dense_block: [6, 8],
    with_input: [8],
    grouped: [4, 6],
    depthwise: [8],
    padded_shortcut: [4, 8],
    squeeze_excite: [4, 8],
    flattened: [8],
    channels_last: [8],
    computed_shape: [8],
    split: [3, 5],
    even_split: [4],
    scaled: [8],
    resized: [8],
    shared_weights: [8, 8, 8],
    odd_windows: [6, 8],
    tokens: [12],
    softmax: [6],
    shuffle: [4, 6],
    chunk: [4],
    uneven_slices: [3, 5],
    computed_split: [3, 5],
    size_as_a_number: [8],
    computed_sizes: [8],
    expanded_gate: [8],
    transposed: [8, 16],
    transposed_grouped: [4, 8],
    transposed_depthwise: [8],
    pixel_shuffle: [3, 8],
    group_norm: [8, 8],
    group_norm_op: [8, 8],
    attention: [4],
    packed_attention: [4],
    rotary_grouped_attention: [2],
    attention_op: [2],
}


def build(body, batch="n"):
    g = Graph()
    return g.model(
        body(g, g.op("Relu", conv(g, g.input("x", [batch, *SHAPE]), 3, 8))),
        opset=OPSETS.get(body, 17),
    )


def run(model, feed=DATA.inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(feed))


def recorded(path, kind):
    files = sorted(path.parent.glob(f"test_data_set_0/{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


# Those that a data file can describe: their inputs share a first axis.
FILES = [
    path
    for path in sorted(Path(__file__).parent.glob("onnx_cases/*/model.onnx"))
    if len({x.shape[:1] for x in recorded(path, "input")}) == 1
]
