"""Weights of few bits: they give onnxruntime's results, and stay narrow."""

import numpy as np
import pytest
from cuda_support import assert_gpu_is_right, assert_lowers_right, choose
from narrow_graphs import MODELS, nbits
from support import assert_runs_right
from targets import every_target

import accc

each_model = pytest.mark.parametrize("name", MODELS)


@every_target
@each_model
def test_results_agree_with_onnxruntime(name, target, settings, tmp_path):
    model = MODELS[name]()
    assert_runs_right(accc.compile(model, tmp_path / "out", target, settings), model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"precision": "float16"}, {"precision": "bfloat16", "arch": "sm_80"}], ids=str
)
@each_model
def test_cuda_lowers_them(name, settings, tmp_path):
    layers = assert_lowers_right(MODELS[name](), tmp_path / "out", settings)
    generic = ("embedding", "nbits_thin", "blocks_of_4", "blocked_columns", "depthwise")
    assert any("(narrow_" in x["reason"] for x in layers) != name.startswith(generic)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
@each_model
def test_a_gpu_runs_them_in_each_precision(name, precision, tmp_path):
    assert_gpu_is_right(MODELS[name](), tmp_path, precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(1, 25))
def test_a_gpu_runs_any_tile(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    choose(monkeypatch, seed)
    m, n, k = random.choice([1, 7, 16, 40, 300]), *random.integers(100, 1500, 2)
    bits, block = random.choice([2, 4, 4, 8]), random.choice([16, 32, 128, 256])
    model = nbits(*map(int, (m, n, k, bits, block)), zeros=[None, "codes"][seed % 2], bias=True)
    assert_gpu_is_right(model, tmp_path, precision=["float32", "float16", "float16"][seed % 3])
