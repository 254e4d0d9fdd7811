"""Rewrites and kernels keep what float32 arithmetic means: roundings, infinities and long sums."""

import numpy as np
import pytest
from models import conv
from networks import Graph
from support import assert_close, expected_of, normal, session_of
from targets import every_target

MAGIC = 1.5 * 2**23
GENERATED = pytest.mark.parametrize(
    "target",
    [
        "npu",
        pytest.param("opencl", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)


def rounded(g, y):
    return g.op("Sub", g.op("Add", y, g.number(MAGIC)), g.number(MAGIC))


def product(g, x):
    return g.op("MatMul", x, g.constant(np.round(normal(8, 8) * 4) / 4))


def halved(g, x):
    return g.op("Cast", g.op("Cast", x, to=10), to=1)


ROUNDINGS = {
    "magic": lambda g, x: rounded(g, product(g, x)),
    "scaled": lambda g, x: g.op(
        "Div", rounded(g, g.op("Mul", product(g, x), g.number(4))), g.number(4)
    ),
    "in the bias": lambda g, x: g.op(
        "Sub",
        g.op("Gemm", x, g.constant(np.eye(8, dtype="f4")), g.constant(np.full(8, MAGIC, "f4"))),
        g.number(MAGIC),
    ),
    "before a product": lambda g, x: product(g, rounded(g, x)),
    "underflow": lambda g, x: g.op(
        "Mul", g.op("Mul", product(g, x), g.number(2.0**-149)), g.number(2.0**127)
    ),
    "cast": lambda g, x: g.op(
        "Sub", halved(g, g.op("Add", product(g, x), g.number(1536))), g.number(1536)
    ),
}


@every_target
@pytest.mark.parametrize("kind", ROUNDINGS)
def test_a_rounding_that_the_model_wants_stays(kind, target, settings, tmp_path):
    g = Graph()
    model = g.model(ROUNDINGS[kind](g, g.input("x", [4, 8])))
    inputs = {"x": np.round(normal(4, 8, seed=1) * 16) / 16}  # so that every sum is exact
    expected = expected_of(model, inputs)
    if kind == "cast":  # onnxruntime drops a pair of casts
        expected = [np.round(inputs["x"] @ (np.round(normal(8, 8) * 4) / 4))]
    actual = session_of(model, tmp_path, target, settings).run(None, inputs)
    np.testing.assert_array_equal(actual[0], expected[0])


SUMS = {
    "instance norm": lambda g, x: g.op(
        "InstanceNormalization", x, g.constant(np.ones(1, "f4")), g.constant(np.zeros(1, "f4"))
    ),
    "mean": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x)),
    "pool": lambda g, x: g.op("Sub", x, g.op("GlobalAveragePool", x)),
    "layer norm": lambda g, x: g.op(
        "LayerNormalization", x, g.constant(np.ones((1, 1), "f4")), axis=2
    ),
}


@GENERATED
@pytest.mark.parametrize("size", [(1080, 1920), (1009, 1013)], ids=["even", "prime"])
@pytest.mark.parametrize("kind", SUMS)
@pytest.mark.slow
def test_a_long_sum_keeps_its_last_terms(kind, size, target, tmp_path):
    g = Graph()
    model = g.model(SUMS[kind](g, g.input("x", [1, 1, *size])))
    x = np.random.default_rng(0).uniform(180, 220, (1, 1, *size)).astype("f4")
    exact = x - x.mean(dtype="f8")
    exact = exact / exact.std() if "norm" in kind else exact
    settings = {"effort": 0} if target == "npu" else {}
    actual = session_of(model, tmp_path, target, settings).run(None, {"x": x})
    assert_close(actual, [exact.astype("f4")], 2e-4)


PRODUCTS = {
    "matmul": ([64, 96], lambda g, x: g.op("MatMul", x, g.parameter([96, 80]))),
    "vector": ([1, 96], lambda g, x: g.op("MatMul", x, g.parameter([96, 80]))),
    "round weights": (
        [64, 96],
        lambda g, x: g.op("MatMul", x, g.constant(np.ones((96, 80), "f4"))),
    ),
    "two inputs": ([64, 96], lambda g, x: g.op("MatMul", x, g.op("Transpose", x))),
    "convolution": ([2, 32, 14, 14], lambda g, x: conv(g, x, 32, 64, [3, 3], pads=[1] * 4)),
    "large": ([32, 64, 28, 28], lambda g, x: conv(g, x, 64, 128, [3, 3], pads=[1] * 4)),
    "stem": ([2, 3, 32, 32], lambda g, x: conv(g, x, 3, 64, [7, 7], pads=[3] * 4, strides=[2, 2])),
}


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["auto", "sm_80"])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_an_infinite_operand_gives_infinities(kind, arch, tmp_path):
    g, (shape, body) = Graph(), PRODUCTS[kind]
    model, x = g.model(body(g, g.input("x", shape))), normal(*shape)
    x.flat[5], x.flat[-40] = np.inf, -np.inf if kind != "vector" else 1
    (actual,) = session_of(model, tmp_path, "cuda", {"arch": arch}).run(None, {"x": x})
    (expected,) = expected_of(model, {"x": x})
    assert np.isinf(expected).any()
    np.testing.assert_allclose(actual, expected, 1e-3, 1e-3)
