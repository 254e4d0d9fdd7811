"""Elementwise layers run inside the pointwise product that follows them."""

import pytest
from cuda_support import assert_gpu_is_right, assert_lowers_right, choose
from moving_graphs import channels_last, conv, image
from networks import Graph

import accc
from accc.backends.cuda.packed_halves import MultiplyAdd, multiply_add
from accc.dialects.nn.expression import call, trace


def pre_activation(channels, filters, size, batch=2, stride=1, activation="Relu"):
    g = Graph()
    x = conv(g, image(g, 16, size, batch), 16, channels)
    y = g.op(activation, g.batch_norm(x, channels, "norm"))
    y = conv(g, y, channels, filters, strides=[stride] * 2)
    return g.model(channels_last(g, y), channels_last(g, x))


def squeeze_and_excite(channels, filters, size, batch=3):
    g = Graph()
    x = g.op("Relu", conv(g, image(g, 16, size, batch), 16, channels))
    squeezed = g.op("Relu", conv(g, g.op("GlobalAveragePool", x), channels, 6))
    y = g.op("Mul", x, g.op("Sigmoid", conv(g, squeezed, 6, channels)))
    return g.model(channels_last(g, conv(g, y, channels, filters)))


MODELS = {
    "narrow": lambda: pre_activation(16, 24, 5),
    "ragged": lambda: pre_activation(168, 136, 11),
    "leaky": lambda: pre_activation(168, 40, 11, activation="LeakyRelu"),
    "strided": lambda: pre_activation(96, 64, 9, stride=2),
    "deep": lambda: pre_activation(1000, 128, 7),
    "many_tiles": lambda: pre_activation(64, 32, 56, 20),
    "excited": lambda: squeeze_and_excite(144, 24, 7),
}


@pytest.mark.parametrize("build", [pre_activation, squeeze_and_excite])
def test_a_prologue_takes_no_kernel(build, tmp_path):
    layers = assert_lowers_right(build(24, 8, 2), tmp_path / "out", {"precision": "float16"})
    (fused,) = (x for x in layers if "wgmma_prologue" in x["reason"])
    assert any(node.startswith(("mul", "norm")) for node in fused["nodes"])


def test_pairs_of_halves_compute_only_multiply_adds():
    def found(expression, count):
        return multiply_add(trace(expression, ["float16"] * count))

    assert found(lambda x, s, t: call("max", t + x * s, 0), 3) == MultiplyAdd((0, 1, 2), True)
    assert found(lambda x, s: s * x, 2) == MultiplyAdd((1, 0), False)
    for other in (lambda x, s: call("max", x * s, 1), lambda x, s: x + s, lambda x, s: x * s + 1):
        assert found(other, 2) is None


def test_a_kernel_without_prologues_refuses_one(tmp_path):
    accc.compile(
        MODELS["narrow"](), tmp_path / "ir", "cuda", {"precision": "float16"}, emit="untiled"
    )
    text = tmp_path / "ir/untiled.mlir"
    text.write_text(text.read_text().replace('"sm_90a"', '"sm_80"'))
    with pytest.raises(accc.Error, match="cannot have a prologue"):
        accc.compile(text, tmp_path / "out")


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["float16"] * 3 + ["bfloat16"])))
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(name, seed, precision, tmp_path, monkeypatch):
    choose(monkeypatch, seed)
    layers = assert_gpu_is_right(MODELS[name](), tmp_path, precision=precision)
    assert any("wgmma_prologue" in x["reason"] for x in layers)
