"""Fused attention on a GPU: ragged lengths, masks and widths, in many configurations."""

import re

import numpy as np
import pytest
from cuda_support import assert_gpu_is_right, assert_lowers_right, choose
from layers import Attention
from support import assert_close, expected_of, normal, session_of

import accc

LAYERS = {
    "ragged": Attention(2, 3, 197, 64),
    "causal": Attention(2, 2, 300, 64, causal=True),
    "window": Attention(1, 2, 700, 32, window=130),
    "cross": Attention(3, 2, 70, 48, keys=333, value_width=80),
    "padding": Attention(3, 2, 130, 64, mask="padding"),
    "bias": Attention(5, 3, 49, 32, mask="bias"),
    "grouped": Attention(2, 6, 260, 128, causal=True, shared=3),
    "narrow": Attention(2, 2, 90, 16, mask="bias"),
    "unaligned": Attention(2, 3, 75, 26, value_width=9),
    "padded_width": Attention(2, 2, 150, 72),
    "wide": Attention(1, 2, 200, 256, causal=True),
    "one_query": Attention(1, 8, 1, 128, keys=4096, shared=4),
    "few_queries": Attention(2, 4, 3, 64, causal=True, keys=2051, shared=2, mask="padding"),
    "many_tiles": Attention(40, 9, 270, 32, causal=True),
}
TINY = {
    "window": Attention(1, 2, 70, 8, window=20),
    "bias": Attention(2, 2, 5, 6, keys=19, value_width=3, mask="bias"),
    "few_queries": Attention(1, 4, 2, 8, causal=True, keys=41, shared=2, mask="padding"),
}
SETTINGS = [
    {"precision": "float16"},
    {"precision": "float32"},
    {"precision": "float16", "arch": "sm_80"},
    {"precision": "bfloat16"},
    {"precision": "float32", "arch": "sm_80"},
    {"precision": "float16"},
]


def fused(layers):
    return [x for x in layers if "fused products" in x["reason"]]


@pytest.mark.parametrize(("name", "seed"), list(zip(TINY, (0, 2, 1), strict=True)))
def test_attention_is_one_kernel_on_tensor_cores(name, seed, tmp_path, monkeypatch):
    choose(monkeypatch, 0, lambda x: x.get("keys") == 16 and (x["parts"] > 1) == (seed == 1))
    model = TINY[name].model(heads_last=True)
    assert len(fused(assert_lowers_right(model, tmp_path / "out", SETTINGS[seed]))) == 1


def test_memory_is_linear_in_the_tokens(tmp_path):
    model = Attention(1, 2, 32768, 64, causal=True).model("float16")
    report = accc.compile(model, tmp_path / "out", "cuda", {"precision": "float16"}).report
    assert (report["kernel_launches"], report["arena_bytes"]) == (1, 4 * 2 * 32768 * 64 * 2)


@pytest.mark.parametrize("shape", [(2, 16, 4096, 128), (8, 8, 2048, 128), (4, 12, 1024, 64)])
def test_a_causal_mask_leaves_every_block_about_the_same_work(shape, tmp_path):
    model = Attention(*shape, causal=True).model("float16")
    (layer,) = accc.compile(model, tmp_path, "cuda", {"precision": "float16"}).report["layers"]
    sizes, trips = dict(zip("bgie", shape, strict=True)), []
    for dim, step in re.findall(r"(\w):(\d+)@grid", layer["schedule"]):
        trips.append((dim, -(-sizes[dim] // int(step))))
        sizes[dim] = int(step)
    work = np.indices([n for _, n in trips])[[dim for dim, _ in trips].index("i")].ravel() + 1
    laps = np.pad(work[::-1], (0, -work.size % layer["blocks"])).reshape(-1, layer["blocks"])
    laps[1::2] = laps[1::2, ::-1]
    assert laps.sum(0).max() <= 1.1 * laps.sum(0).mean()


def test_one_query_splits_a_long_cache_over_the_blocks(tmp_path):
    model = LAYERS["one_query"].model("float16")
    report = accc.compile(model, tmp_path / "out", "cuda", {"precision": "float16"}).report
    assert fused(report["layers"])[0]["blocks"] >= 16


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(len(SETTINGS)))
@pytest.mark.parametrize("name", LAYERS)
def test_attention(name, seed, tmp_path, monkeypatch):
    choose(monkeypatch, seed)
    model = LAYERS[name].model(heads_last=seed % 2 == 1)
    assert fused(assert_gpu_is_right(model, tmp_path, **SETTINGS[seed]))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_masked_rows_are_as_in_the_reference(precision, tmp_path):
    """All of -inf gives NaN, and all of the lowest float gives the mean of the values."""
    model = Attention(1, 1, 40, 16, mask="bias").model()
    inputs = {x: normal(1, 1, 40, 16, seed=i) for i, x in enumerate("qkv")}
    inputs["bias"] = bias = np.zeros((1, 1, 40, 40), np.float32)
    bias[0, 0, 3], bias[0, 0, 5], bias[0, 0, 7, 1:] = -np.inf, np.finfo(np.float32).min, -np.inf
    (y,) = session_of(model, tmp_path, "cuda", {"precision": precision}).run(None, inputs)
    assert np.isnan(y[0, 0]).any(axis=1).nonzero()[0].tolist() == [3]
    values = inputs["v"][0, 0]
    assert_close([y[0, 0, 5], y[0, 0, 7]], [values.mean(axis=0), values[0]], 3e-3)


@pytest.mark.gpu
def test_32768_tokens_run(tmp_path):
    model = Attention(1, 1, 32768, 64, causal=True).model()
    inputs = {x: normal(1, 1, 32768, 64, seed=i) for i, x in enumerate("qkv")}
    (y,) = session_of(model, tmp_path, "cuda", {"precision": "float16"}).run(None, inputs)
    q, k, v = (x[0, 0] for x in inputs.values())
    for row in (0, 129, 20000, 32767):
        weights = np.exp(k[: row + 1] @ q[row] / 8)
        assert_close([y[0, 0, row]], [weights @ v[: row + 1] / weights.sum()], 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 48, 128])
def test_attention_writes_bytes_itself(width, tmp_path):
    model = Attention(2, 3, 150, width).model(heads_last=True, step=0.004)
    inputs = {x: normal(2, 150, 3, width, seed=i) for i, x in enumerate("qkv")}
    (y,) = session_of(model, tmp_path, "cuda", {"precision": "float16"}).run(None, inputs)
    assert np.abs(y.astype(int) - expected_of(model, inputs)[0]).max() <= 1
    assert (y.min(), y.max()) == (-128, 127)
