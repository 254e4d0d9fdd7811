"""Small models whose weights have few bits."""

import ml_dtypes
import numpy as np
from networks import Graph
from onnx import helper

from accc.runtime.narrow import pack

CONTRIB = "com.microsoft"


def finished(g, *outputs):
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(g.nodes, "graph", g.inputs, results, g.initializers)
    opsets = [helper.make_opsetid(x, 1 if x else 21) for x in {"", *(n.domain for n in g.nodes)}]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _random(*key):
    return np.random.default_rng(list(key))


def nbits(m, n, k, bits=4, block=32, zeros=None, dtype="float32", bias=False, shuffled=False):
    g, random, count = Graph(), _random(m, n, k), -(-k // block)
    packed = random.integers(0, 256, (n, count, block * bits // 8), np.uint8)
    scales = (random.uniform(0.5, 1.5, n * count) / k**0.5 / 2**bits).astype(dtype)
    points = random.integers(0, 1 << bits, (n, count), np.uint8)
    points = {"codes": pack(points, bits, 1), "floats": (points + 0.25).astype(dtype)}.get(zeros)
    groups = random.permutation(np.arange(k, dtype=np.int32) // block) if shuffled else None
    shift = random.standard_normal(n).astype(dtype) if bias else None
    inputs = ["" if x is None else g.constant(x) for x in (packed, scales, points, groups, shift)]
    x = g.input("x", [1, m, k], dtype)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    return finished(g, g.op("MatMulNBits", x, *inputs, domain=CONTRIB, **sizes))


def bnb4(m, n, k, kind=1, block=64):
    g, random = Graph(), _random(m, n, k)
    packed = g.constant(random.integers(0, 256, -(-n * k // 2), np.uint8))
    scales = g.constant(random.uniform(0.05, 0.1, -(-n * k // block)).astype("f4"))
    sizes = {"K": k, "N": n, "block_size": block, "quant_type": kind}
    return finished(
        g, g.op("MatMulBnb4", g.input("x", [m, k]), packed, scales, domain=CONTRIB, **sizes)
    )


def embedding(type="int4", zeros=True, axis=1, bits=4):
    g, random, shape = Graph(), _random(axis), (48, 96)
    counts = [size // 16 if i == axis else size for i, size in enumerate(shape)]
    codes, points = (random.integers(0, 1 << bits, x, np.uint8) for x in (shape, counts))
    if type == "uint8":
        codes, points = (pack(x, bits, 1) for x in (codes, points))
    else:
        codes, points = (_typed(x, type) for x in (codes, points))
    scales = random.uniform(0.5, 1.5, counts).astype("f4")
    inputs = g.constant(codes), g.input("ids", [2, 5], "int64"), g.constant(scales)
    sizes = {"block_size": 16, "quantize_axis": axis, "bits": bits}
    extra = [g.constant(points)] * zeros
    return finished(g, g.op("GatherBlockQuantized", *inputs, *extra, domain=CONTRIB, **sizes))


def _typed(codes, type):
    if type.startswith("float"):
        return ((codes.astype("f4") - 120) / 8).astype(getattr(ml_dtypes, type))
    least = 0 if type[0] == "u" else -(1 << int(type[3:]) - 1)
    return (codes.astype(int) + least).astype(getattr(ml_dtypes, type, type))


def dequantised(g, shape, type="int4", axis=0, block=0, zeros=True):
    random, levels = _random(*shape), 16 if type.endswith("int4") else 256
    counts = (
        [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
        if block
        else [shape[axis]]
    )
    codes, points = (_typed(random.integers(0, levels, x), type) for x in (shape, counts))
    scales = (random.uniform(0.5, 1.5, counts) / levels).astype("f4")
    inputs = map(g.constant, (codes, scales, points)[: 2 + zeros])
    return g.op("DequantizeLinear", *inputs, axis=axis, block_size=block)


def product(m=5, n=72, k=136, **how):
    g = Graph()
    return finished(g, g.op("MatMul", g.input("x", [m, k]), dequantised(g, (k, n), **how)))


def moved(kind):
    """Weights that reach their product through other ops."""
    g = Graph()
    x = g.input("x", [64, 64])
    w = dequantised(g, (96, 64), axis=1, block=16)
    if kind == "left":
        y = g.op("MatMul", w, x)
    elif kind == "gemm":
        y = g.op("Relu", g.op("Gemm", x, w, g.constant(np.arange(96, dtype="f4")), transB=1))
    elif kind == "split":
        ends = [g.constant(np.array([n])) for n in (16, 80)]
        y = g.op("MatMul", x, g.op("Transpose", g.op("Slice", w, *ends)))
    else:
        heads = g.op("Reshape", w, g.constant(np.array([3, 32, 64])))
        y = g.op("MatMul", x, g.op("Transpose", heads, perm=[0, 2, 1]))
    return finished(g, y)


def convolution(channels=32, filters=48, groups=1, **how):
    g = Graph()
    w = dequantised(g, (filters, channels // groups, 3, 3), **how)
    y = g.op("Conv", g.input("x", [2, channels, 9, 9]), w, pads=[1] * 4, group=groups)
    return finished(g, g.op("Relu", y))


def with_bytes(kind):
    """Both factors are quantised, so that integers are multiplied."""
    g, shape = Graph(), [2, 32, 6, 6] if kind == "Conv" else [20, 96]
    parameters = g.constant(np.float32(1 / 32)), g.constant(np.uint8(120))
    x = g.op(
        "DequantizeLinear", g.op("QuantizeLinear", g.input("x", shape), *parameters), *parameters
    )
    if kind == "Conv":
        return finished(g, g.op(kind, x, dequantised(g, (48, 32, 3, 3)), pads=[1] * 4))
    return finished(g, g.op(kind, x, dequantised(g, (96, 80), axis=1)))


def siblings():
    """Products of one input, as attention's queries, keys and values are."""
    g = Graph()
    x = g.input("x", [4, 128])
    q, k = (g.op("MatMul", x, dequantised(g, (128, n), block=32, zeros=n < 64)) for n in (64, 32))
    return finished(g, g.op("MatMul", g.op("Transpose", q), k))


MODELS = {
    "siblings": siblings,
    "integer_conv": lambda: with_bytes("Conv"),
    "integer_product": lambda: with_bytes("MatMul"),
    "nbits": lambda: nbits(1, 128, 256),
    "nbits_ragged": lambda: nbits(19, 203, 330, block=16, zeros="codes", bias=True),
    "nbits_float_zeros": lambda: nbits(8, 64, 384, block=128, zeros="floats"),
    "nbits_8": lambda: nbits(3, 80, 192, bits=8, block=64, zeros="codes"),
    "nbits_2": lambda: nbits(16, 96, 256, bits=2, zeros="codes"),
    "nbits_shuffled": lambda: nbits(4, 64, 256, zeros="floats", shuffled=True),
    "nbits_prompt": lambda: nbits(150, 200, 256, zeros="codes"),
    "nbits_thin": lambda: nbits(2, 3, 1024),
    "nf4": lambda: bnb4(3, 64, 128),
    "fp4_across_rows": lambda: bnb4(3, 51, 112, kind=0),
    "embedding": embedding,
    "embedding_unsigned": lambda: embedding("uint4", zeros=False),
    "embedding_bytes": lambda: embedding("uint8"),
    "embedding_8": lambda: embedding("uint8", zeros=False, bits=8),
    "embedding_by_rows": lambda: embedding(axis=0),
    "blocked": lambda: product(block=32),
    "blocks_of_4": lambda: product(block=4, zeros=False),
    "blocked_columns": lambda: product(type="uint4", axis=1, block=8),
    "blocked_columns_prompt": lambda: product(40, axis=1, block=8),
    "by_channel_8": lambda: product(type="int8", axis=1, zeros=False),
    "float8": lambda: product(type="float8_e4m3fn", axis=1, zeros=False),
    **{kind: lambda kind=kind: moved(kind) for kind in ("left", "gemm", "split", "batched")},
    "conv": convolution,
    "conv_blocked": lambda: convolution(axis=1, block=16),
    "conv_grouped": lambda: convolution(groups=2, type="uint8"),
    "conv_stem": lambda: convolution(3),
    "depthwise": lambda: convolution(filters=32, groups=32),
}
