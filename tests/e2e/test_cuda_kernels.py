"""The dense CUDA kernels: their IR on small layers, and their results on a GPU."""

import numpy as np
import pytest
from cuda_support import TINY, assert_gpu_is_right, assert_lowers_right, choose, lowered
from layers import Conv
from networks import Graph
from support import expected_of, inputs_for

import accc

DENSE = {
    "same": Conv(40, 72, 13, 3, pad=1, batch=3),
    "odd_filters": Conv(24, 37, 9, 3, pad=1, batch=2),
    "pointwise": Conv(136, 200, 11, 1, batch=2),
    "strided_pointwise": Conv(64, 48, 15, 1, stride=2, batch=2),
    "strided": Conv(32, 64, 18, 3, stride=2, pad=1),
    "even": Conv(16, 32, 10, 2, batch=2),
    "dilated": Conv(32, 32, 14, 3, dilation=5, pad=5),
    "wide_padding": Conv(16, 16, 5, 3, pad=4),
    "one_position": Conv(32, 40, 3, 3, batch=5),
    "grouped": Conv(96, 80, 9, 5, groups=2, pad=2),
    "thin_groups": Conv(24, 24, 9, 3, groups=3, pad=1),
    "stem": Conv(3, 64, 37, 7, stride=2, pad=3, batch=2),
    "grey": Conv(1, 20, 28, 5),
    "patches": Conv(3, 48, 42, 14, stride=14),
    "odd_channels": Conv(43, 33, 7, 3, pad=1),
}
DEPTHWISE = {
    "same": Conv(24, 24, 14, 3, groups=24, pad=1, batch=2),
    "strided": Conv(20, 20, 15, 5, stride=2, groups=20, pad=2),
    "dilated": Conv(7, 14, 12, 3, dilation=2, groups=7, pad=1),
}


def long_run():
    """So many tiles that each block takes several."""
    return Conv(16, 32, 50, 3, pad=1, batch=30).model(channels_last=True, epilogue=True)


def other_rank(rank):
    g = Graph()
    x, w = g.input("x", [2, 16, *[7] * rank]), g.parameter([24, 16, *[3] * rank])
    return g.model(g.op("Conv", x, w, pads=[1] * rank + [2] * rank, strides=[2, 1, 1][:rank]))


def transformer(tokens=37, heads=3, size=24):
    g, width = Graph(), heads * size
    x = g.input("x", [2, tokens, width])

    def normalised(x):
        return g.op("LayerNormalization", x, g.parameter([width], mean=1), g.parameter([width]))

    def head(order):
        y = g.op("MatMul", first, g.parameter([width, width]))
        split = g.op("Reshape", y, g.constant([2, tokens, heads, size]))
        return g.op("Transpose", split, perm=order)

    first = normalised(x)
    scores = g.op("MatMul", head([0, 2, 1, 3]), head([0, 2, 3, 1]))
    attention = g.op("Softmax", g.op("Mul", scores, g.constant(np.float32(size**-0.5))))
    mixed = g.op("Transpose", g.op("MatMul", attention, head([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = g.op("Reshape", mixed, g.constant([2, tokens, width]))
    return g.model(normalised(g.op("Add", g.op("MatMul", y, g.parameter([width, width])), x)))


def row_op(kind, shape, **attributes):
    g = Graph()
    return g.model(g.op(kind, g.input("x", shape), **attributes))


OTHERS = {
    "long_run": long_run,
    "rank_1": lambda: other_rank(1),
    "rank_3": lambda: other_rank(3),
    "transformer": transformer,
    "aligned_transformer": lambda: transformer(64, 2, 32),
    "long_softmax": lambda: row_op("Softmax", [3, 5003]),
    "short_softmax": lambda: row_op("Softmax", [301, 10]),
    "one_row": lambda: row_op("Softmax", [1, 1000]),
    "column_maximum": lambda: row_op("ReduceMax", [700, 9], axes=[0]),
    "response_norm": lambda: row_op("LRN", [3, 20, 9, 7], size=5, alpha=0.5),
    "transpose": lambda: row_op("Transpose", [3, 20, 26], perm=[0, 2, 1]),
}


@pytest.mark.parametrize("name", TINY)
def test_a_convolution_is_fed_by_tma(name, tmp_path):
    model = TINY[name].model(channels_last=True, epilogue=True)
    layers = assert_lowers_right(model, tmp_path / "out", {"precision": "float16"})
    (product,) = (layer for layer in layers if layer["macs"])
    assert "wgmma_tma" in product["reason"]
    assert 0 < product["bound_seconds"] <= product["seconds"]


def assert_keeps_an_infinity(model, run, inputs):
    inputs["x"].flat[0] = np.inf
    (expected,) = expected_of(model, inputs)
    assert 0 < np.isinf(expected).mean() < 0.5
    np.testing.assert_allclose(run(inputs)[0], expected, 1e-4, 1e-4)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_winograd_is_right_at_ragged_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("accc.passes.cuda.winograd._WORTHWHILE", np.inf)
    layers, run = lowered(
        model := Conv(4, 4, 9, 5).model("float32", True, True), tmp_path / "out", {}
    )
    assert [x["op"] for x in layers].count("winograd") == 2
    assert layers[-1]["bound_by"] == "DRAM"  # the direct sums run only for infinities
    assert_keeps_an_infinity(model, run, inputs_for(tmp_path / "out"))


def test_the_report_says_why_a_product_is_not_on_tensor_cores(tmp_path):
    model = DEPTHWISE["same"].model(channels_last=True)
    (layer,) = accc.compile(model, tmp_path / "out", "cuda").report["layers"]
    assert layer["reason"].endswith("fewer than four columns, or filters in a group")


def test_softmax_and_layer_norm_are_one_kernel_each(tmp_path):
    layers = assert_lowers_right(transformer(8, 2, 4), tmp_path / "out", {})
    for word, count in (("softmax", 1), ("layernormalization", 2)):
        assert sum(any(word in node for node in x["nodes"]) for x in layers) == count


@pytest.mark.parametrize("size", [3, 5])
def test_a_local_response_norm_is_one_kernel(size, tmp_path):
    model = row_op("LRN", [1, 6, 2, 2], size=size, alpha=0.5)
    assert len(assert_lowers_right(model, tmp_path / "out", {})) == 1


@pytest.mark.gpu
def test_the_power_of_a_local_response_norm_keeps_its_accuracy(tmp_path):
    g = Graph()
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -1, *np.logspace(-44, 38, 4000)])
    model = g.model(g.op("Pow", g.input("x", x.shape), g.number(-0.75)))
    program = accc.compile(model, tmp_path / "out", "cuda")
    with np.errstate(all="ignore"):
        expected = np.array([np.float64(each) ** -0.75 for each in x])
    np.testing.assert_allclose(
        accc.runtime.load(program.path).run(None, {"x": x})[0], expected, 4e-7
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "precision"), list(enumerate(["float16", "float32", "float16", "tf32", "bfloat16"]))
)
@pytest.mark.parametrize("name", DENSE)
def test_dense(name, seed, precision, tmp_path, monkeypatch):
    choose(monkeypatch, seed, lambda config: config["kernel"] != "staged")
    model = DENSE[name].model(channels_last=seed in (0, 1), epilogue=seed != 3)
    assert_gpu_is_right(model, tmp_path, precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["float16", "float32", "float16"])))
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name, seed, precision, tmp_path, monkeypatch):
    choose(monkeypatch, seed)
    model = DEPTHWISE[name].model(channels_last=seed < 2, epilogue=True)
    assert_gpu_is_right(model, tmp_path, precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("kernel", [5, 6, 7])
def test_winograd(kernel, arch, tmp_path, monkeypatch):
    monkeypatch.setattr("accc.passes.cuda.winograd._WORTHWHILE", np.inf)
    model = Conv(96, 70, 27, kernel, pad=2, batch=3).model("float32", kernel == 5, True)
    assert "winograd" in [x["op"] for x in assert_gpu_is_right(model, tmp_path, arch=arch)]
    session = accc.runtime.load(tmp_path / "out")
    assert_keeps_an_infinity(model, lambda x: session.run(None, x), inputs_for(tmp_path / "out"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_layers(name, precision, tmp_path):
    assert_gpu_is_right(OTHERS[name](), tmp_path, precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_float32_keeps_its_accuracy_at_any_scale(scale, tmp_path):
    """All terms are positive, so that errors which lean one way add up."""
    g, random = Graph(), np.random.default_rng(0)
    weights, x = random.random((4608, 64), np.float32), random.random((256, 4608), np.float32)
    model = g.model(g.op("MatMul", g.input("x", x.shape), g.constant(weights)))
    program = accc.compile(model, tmp_path / "out", "cuda")
    x *= np.float32(scale)
    (y,) = accc.runtime.load(program.path).run(None, {"x": x})
    np.testing.assert_allclose(y, x.astype(float) @ weights, rtol=2e-6)
