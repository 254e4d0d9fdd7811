"""On `cuda`, data movement costs no kernel, and neighbouring layers share one."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from moving_graphs import channels_last, conv, image, moving_graph
from networks import Graph
from support import assert_close, assert_runs_right, expected_of, inputs_for

import accc
from accc.backends.cuda.approximations import approximations
from accc.dialects.interpreter import interpret
from accc.dialects.nn.expression import call, sigmoid, trace
from accc.driver.compile import Observer, compile_observed

TOLERANCES = {"float32": 1e-5, "float16": 4e-3}
# Each case gives a model, and the kinds of its kernels in float32.
CASES = {}


def case(*kinds):
    def add(function):
        def build():
            g = Graph()
            outputs = function(g)
            return g.model(*([outputs] if isinstance(outputs, str) else outputs), opset=20)

        CASES[function.__name__] = build, list(kinds)

    return add


def reshape(g, x, *shape):
    return g.op("Reshape", x, g.constant(shape))


@case("matmul")
def epilogue_across_reshapes(g):
    x = g.input("x", [2, 5, 16])
    y = reshape(g, g.linear(reshape(g, x, 10, 16), "fc", 16, 16), 2, 5, 16)
    return g.op("Add", g.op("Gelu", y, approximate="tanh"), x)


@case("conv", "elementwise", "matmul", "matmul")
def convnext_block(g):
    x = image(g)
    y = g.layer_norm(channels_last(g, conv(g, x, 16, 16, 7, group=16)), "norm", 16)
    y = g.linear(g.op("Gelu", g.linear(y, "up", 16, 32)), "down", 32, 16)
    y = g.op("Mul", g.op("Transpose", y, perm=[0, 3, 1, 2]), g.parameter([16, 1, 1]))
    return channels_last(g, g.op("Add", y, x))


@case("matmul", "roll")
def rotary_embedding(g):
    y = reshape(g, g.linear(g.input("x", [2, 5, 16]), "q", 16, 48), 2, 5, 3, 16)
    q = g.op("Transpose", y, perm=[0, 2, 1, 3])
    turned = g.op("Concat", g.op("Neg", g.part(q, 3, 8, 16)), g.part(q, 3, 0, 8), axis=3)
    terms = (g.op("Mul", x, g.parameter([5, 16])) for x in (q, turned))
    return g.op("Add", *terms)


@case("matmul", "roll", "matmul")
def rotary_queries_and_keys(g):
    x, angles = g.input("x", [2, 5, 16]), [g.parameter([5, 16]) for _ in range(2)]

    def heads(name, count):
        y = reshape(g, g.linear(x, name, 16, 16 * count), 2, 5, count, 16)
        y = g.op("Transpose", y, perm=[0, 2, 1, 3])
        turned = g.op("Concat", g.op("Neg", g.part(y, 3, 8, 16)), g.part(y, 3, 0, 8), axis=3)
        return g.op("Add", *(g.op("Mul", *pair) for pair in zip((y, turned), angles, strict=True)))

    return g.op("MatMul", heads("q", 3), g.op("Transpose", heads("k", 1), perm=[0, 1, 3, 2]))


@case("conv", "conv")
def odd_channels(g):
    """Unmasked, the padding would be infinite."""
    y = g.op("Conv", image(g), g.parameter([6, 16, 1, 1]), g.parameter([6], mean=9))
    return conv(g, g.op("Reciprocal", y), 6, 8)


@case("elementwise", "matmul")
def shifted_windows(g):
    x = g.layer_norm(g.input("x", [2, 4, 6, 16]), "norm", 16)
    for axis, size in ((1, 4), (2, 6)):
        x = g.op("Concat", g.part(x, axis, 1, size), g.part(x, axis, 0, 1), axis=axis)
    x = g.op("Transpose", reshape(g, x, 2, 2, 2, 2, 3, 16), perm=[0, 1, 3, 2, 4, 5])
    return g.linear(reshape(g, x, 8, 6, 16), "fc", 16, 8)


@case("matmul", "matmul")
def slices_of_one_product(g):
    y = reshape(g, g.linear(g.input("x", [2, 5, 16]), "qk", 16, 64), 2, 5, 2, 2, 16)
    q, k = (reshape(g, g.part(y, 2, i, i + 1), 2, 5, 2, 16) for i in range(2))
    return g.op(
        "MatMul", g.op("Transpose", q, perm=[0, 2, 1, 3]), g.op("Transpose", k, perm=[0, 2, 3, 1])
    )


@case(*["matmul"] * 3)
def sibling_products(g):
    x = g.input("x", [2, 8, 16])
    k = g.op("Transpose", g.op("MatMul", x, g.parameter([16, 8])), perm=[0, 2, 1])
    q, v = g.linear(x, "q", 16, 8), g.linear(x, "v", 16, 24)
    return g.op("MatMul", q, k), g.op("MatMul", v, g.parameter([24, 8]))


@case("conv", *["elementwise", "conv"] * 10)
def dense_block(g):
    features = [conv(g, image(g, size=3), 16, 8)]
    for i in range(1, 11):
        x = g.op("Relu", g.batch_norm(g.op("Concat", *features, axis=1), 8 * i, f"norm{i}"))
        features.append(conv(g, x, 8 * i, 8, 3))
    return channels_last(g, g.op("Concat", *features, axis=1))


@case("pool", "conv")
def transition(g):
    x = g.op("Relu", g.batch_norm(image(g, size=7), 16, "norm"))
    y = g.op("Conv", x, g.parameter([8, 16, 1, 1]))
    return g.op("AveragePool", y, kernel_shape=[2, 2], strides=[2, 2])


@case("conv", "conv", "conv", "conv", "pool", "conv")
def inception_block(g):
    x = image(g)
    narrow = [g.op("Relu", conv(g, x, 16, k)) for k in (16, 8, 24)]
    branches = [narrow[0], conv(g, narrow[1], 8, 16, 3), conv(g, narrow[2], 24, 8, 5)]
    branches.append(g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4))
    return conv(g, g.op("Concat", *branches, axis=1), 56, 8)


@case("conv", "conv", "conv")
def projection_shortcut(g):
    x = g.op("Relu", conv(g, image(g), 16, 8))
    y = conv(g, g.op("Relu", conv(g, x, 8, 8, 3)), 8, 24)
    return g.op("Relu", g.op("Add", y, conv(g, x, 8, 24)))


@case("matmul", "concat")
def class_token(g):
    y = g.linear(g.input("x", [2, 5, 16]), "fc", 16, 16)
    return g.op("Concat", g.parameter([2, 1, 16]), y, axis=1)


@case("conv", "conv", "conv")
def channel_split(g):
    y = conv(g, image(g), 16, 32)
    kept, changed = g.part(y, 1, 0, 16), g.part(y, 1, 16, 32)
    return conv(g, changed, 16, 8, 3), conv(g, kept, 16, 8, 3, strides=[2, 2])


@case("pack", "conv", "pack", "conv")
def patches(g):
    x, unpadded = g.input("x", [2, 3, 13, 12]), {"pads": [0] * 4}
    return [conv(g, x, 3, 8, size, strides=[size] * 2, **unpadded) for size in (3, 4)]


@case("pack", "conv", "pack", "conv")
def stems(g):
    x = g.input("x", [2, 3, 9, 12])
    return [conv(g, x, 3, 8, size, strides=[2, 2]) for size in (5, 7)]


@case("elementwise", "gather")
def embedding(g):
    rows = g.op("Gather", g.parameter([11, 16]), g.input("ids", [2, 5], "int64"))
    return g.op("Add", rows, g.parameter([5, 16]))


@case("conv", *["reduce"] * 4, "elementwise", "conv")
def group_norm(g):
    y = reshape(g, conv(g, image(g, size=7), 16, 24), 2, 4, -1)
    y = g.op("InstanceNormalization", y, g.parameter([4], mean=1), g.parameter([4]))
    y = g.op("Mul", reshape(g, y, 2, 24, 7, 7), g.parameter([24, 1, 1], mean=1))
    return conv(g, g.op("Relu", y), 24, 8, 3)


@case("elementwise", "reduce")
def sum_of_a_broadcast(g):
    repeated = g.op("Expand", g.input("x", [4, 1]), g.constant([4, 3]))
    return g.op("ReduceSum", repeated, g.constant([1]))


@case("reduce", "reduce")
def long_row(g):
    return g.op("ReduceMax", g.input("x", [1, 3, 2800]), g.constant([1, 2]))


@case("slice", "elementwise", "gather")
def gather_from_a_slice(g):
    rows = reshape(g, g.part(g.input("x", [12, 4]), 0, 1, 11), 20, 2)
    return g.op("Gather", rows, g.input("ids", [2, 5], "int64"))


@case("reduce")
def ragged_global_pool(g):
    return g.op("GlobalAveragePool", image(g, 24, 13, 3))


@case("reduce")
def global_maximum(g):
    return g.op("Tanh", g.op("GlobalMaxPool", image(g, 40, 7)))


@case("reduce")
def mean_of_tokens(g):
    return g.op("ReduceMean", g.input("x", [2, 197, 20]), g.constant([1]))


def lowered(model, folder, emit=None, **settings):
    """The report of a program whose last IR has been checked."""
    last = []
    observer = Observer(after=lambda _, module, weights: last.append((module, weights)))
    program = compile_observed(observer, model, folder, "cuda", settings, emit=emit)
    inputs = inputs_for(folder)
    actual = interpret(*last[-1], list(inputs.values()))
    assert_close(
        actual, expected_of(model, inputs), TOLERANCES[settings.get("precision", "float32")]
    )
    return program.report


@pytest.mark.parametrize("name", CASES)
def test_kernels(name, tmp_path, monkeypatch):
    monkeypatch.setattr("accc.backends.cuda.pipeline.compile_plan", lambda *_: None)
    build, kinds = CASES[name]
    assert [x["op"] for x in lowered(build(), tmp_path / "out")["layers"]] == kinds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch"),
    [(name, "sm_80" if name.endswith(("block", "products")) else "sm_90a") for name in CASES],
)
def test_kernels_in_float16_compile_and_stay_on_tensor_cores(name, arch, tmp_path):
    layers = lowered(CASES[name][0](), tmp_path / "out", precision="float16", arch=arch)["layers"]
    assert not [x for x in layers if x["macs"] and x["reason"] == "a generic kernel"]


def test_the_steps_of_a_recurrence_share_their_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr("accc.backends.cuda.pipeline.compile_plan", lambda *_: None)
    g = Graph()
    operands = g.input("x", [24, 1, 8]), g.parameter([1, 8, 8]), g.parameter([1, 8, 8])
    layers = lowered(g.model(g.op("RNN", *operands, hidden_size=8)), tmp_path / "out")["layers"]
    assert len({x["kernel"] for x in layers}) < 10 < len(layers)


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 2**32))
def test_random_movement(tmp_path, seed):
    lowered(moving_graph(seed), tmp_path / "out", "untiled")


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, precision, arch, tmp_path):
    model, chosen = CASES[name][0](), {"precision": precision, "arch": arch}
    program = accc.compile(model, tmp_path / "out", "cuda", chosen)
    assert_runs_right(program, model, TOLERANCES[precision])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_movement_on_a_gpu(seed, tmp_path):
    model = moving_graph(seed)
    assert_runs_right(accc.compile(model, tmp_path / "out", "cuda"), model)


def test_short_forms_serve_only_where_their_error_vanishes():
    def chosen(expression, format="float16"):
        return sorted(approximations(trace(expression, [format])).values())

    assert chosen(lambda x: x * sigmoid(x)) == ["quick_exp", "quick_inverse"]
    assert chosen(lambda x: x * (call("erf", x / 1.4) + 1)) == ["quick_divide", "quick_erf"]
    assert "quick_gelu({1})" in chosen(lambda x: x * (call("erf", x / 2**0.5) + 1) * 0.5)
    assert chosen(lambda x: x * 0.5 * (call("erf", x * 0.7) + 1)) == ["quick_erf"]
    assert chosen(lambda x: x * sigmoid(x), "float32") == []
    assert chosen(lambda x: call("tanh", x) * call("exp", x)) == []
    assert chosen(lambda x: call("floor", x / 3 + 1)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_activations_of_every_float16_are_within_a_rounding(name, tmp_path):
    from math import erf

    g = Graph()
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    given, exact = g.input("x", x.shape), x.astype(np.float64)
    with np.errstate(over="ignore"):
        if name == "silu":
            y, share = g.op("Mul", given, g.op("Sigmoid", given)), 1 / (1 + np.exp(-exact))
        elif name == "gelu":
            y, share = g.op("Gelu", given), (1 + np.vectorize(erf)(exact / 2**0.5)) / 2
        else:
            y = g.op("Gelu", given, approximate="tanh")
            share = (1 + np.tanh((2 / np.pi) ** 0.5 * (exact + 0.044715 * exact**3))) / 2
    program = accc.compile(g.model(y, opset=20), tmp_path / "out", "cuda", {"precision": "float16"})
    (actual,) = accc.runtime.load(program.path).run(None, {"x": x.astype(np.float32)})
    np.testing.assert_allclose(actual, exact * share, rtol=2**-10, atol=3e-6)
