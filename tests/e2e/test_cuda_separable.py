"""A depthwise layer or a pool shares a kernel with the pointwise layer after it."""

import numpy as np
import pytest
from cuda_support import assert_gpu_is_right, assert_lowers_right, lowered
from layers import Separable
from support import inputs_for

import accc
from accc.passes.cuda import separable
from accc.tools.reference import reference


def always_fuse(monkeypatch, seed=0):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(separable, "cycles", lambda *_: 1 + random.random())


def assert_within_a_step(actual, model, inputs):
    (expected,) = reference(model, inputs, [model.graph.output[0].name])
    assert np.abs(actual.astype(int) - expected).max() <= 1
    assert len(np.unique(expected)) > 20


@pytest.mark.parametrize(
    ("layer", "precision"),
    [
        (Separable(16, 8, 6, batch=2, residual=True), "float16"),
        (Separable(24, 12, 9, stride=2), "float32"),
        (Separable(16, 8, 6, pool=True), "float16"),
    ],
)
def test_both_layers_are_one_kernel(layer, precision, tmp_path, monkeypatch):
    always_fuse(monkeypatch)
    model, settings = layer.model(precision), {"precision": precision}
    (kernel,) = assert_lowers_right(model, tmp_path / "out", settings)
    assert {"pool" if layer.pool else "depthwise", "pointwise"} <= {*kernel["nodes"]}


def test_bytes_stay_bytes(tmp_path, monkeypatch):
    always_fuse(monkeypatch)
    model = Separable(48, 16, 6, residual=True).model("int8")
    (kernel,), run = lowered(model, tmp_path / "out", {})
    inputs = inputs_for(tmp_path / "out")
    assert "on mma_int8" in kernel["nest"]
    assert_within_a_step(run(inputs)[0], model, inputs)


@pytest.mark.parametrize(
    ("layer", "kernels"), [(Separable(96, 24, 56, batch=32), 1), (Separable(512, 1024, 14), 2)]
)
def test_the_estimate_fuses_where_memory_is_the_limit(layer, kernels, tmp_path):
    settings = {"precision": "float16"}
    accc.compile(layer.model("float16"), tmp_path / "out", "cuda", settings, emit="looptree")
    assert (tmp_path / "out/looptree.mlir").read_text().count("looptree.nest") == kernels


LAYERS = [
    Separable(144, 24, 28, batch=3, residual=True),
    Separable(96, 40, 30, stride=2, batch=2),
    Separable(48, 16, 15, kernel=5),
    Separable(32, 64, 19, stride=2, pool=True),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("seed", "precision"), list(enumerate(["float16", "bfloat16", "float32", "tf32"]))
)
@pytest.mark.parametrize("layer", [*LAYERS, Separable(40, 12, 14)], ids=str)
def test_on_a_gpu(layer, seed, precision, tmp_path, monkeypatch):
    always_fuse(monkeypatch, seed)
    layers = assert_gpu_is_right(layer.model(), tmp_path, precision=precision)
    assert sum(bool(x["macs"]) for x in layers) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_bytes_on_a_gpu(layer, tmp_path, monkeypatch):
    always_fuse(monkeypatch)
    model = layer.model("int8")
    program = accc.compile(model, tmp_path / "out", "cuda")
    inputs = inputs_for(program.path)
    assert_within_a_step(accc.runtime.load(program.path).run(None, inputs)[0], model, inputs)
    assert len(program.report["layers"]) == 1
