"""Two products of an MLP share a kernel, and what lies between them is never stored."""

import numpy as np
import pytest
from cuda_support import assert_gpu_is_right, assert_lowers_right
from networks import Graph

import accc
from accc.passes.cuda import mlps

# So few that small layers fill them.
SETTINGS = {"precision": "float16", "multiprocessors": 1}


def chain(rows=40, width=16, hidden=64, outputs=16):
    g = Graph()
    x = g.input("x", [rows, width])
    y = g.linear(g.op("Gelu", g.linear(x, "up", width, hidden)), "down", hidden, outputs)
    return g.model(g.op("Add", y, x) if width == outputs else y, opset=20)


def gate(rows=40, width=24, hidden=64):
    g = Graph()
    x = g.input("x", [2, rows // 2, width])
    first, second = (g.linear(x, name, width, hidden) for name in ("gate", "up"))
    return g.model(g.op("Mul", g.op("Mul", first, g.op("Sigmoid", first)), second))


def joint_gate(rows=40, width=24, hidden=64):
    g = Graph()
    both = g.linear(g.input("x", [2, rows // 2, width]), "both", width, 2 * hidden)
    first, second = (
        g.op("Slice", both, *(g.constant(np.array([n])) for n in (start, start + hidden, 2)))
        for start in (hidden, 0)
    )
    return g.model(g.op("Mul", g.op("Gelu", first), second), opset=20)


def products(layers):
    return [layer for layer in layers if layer["macs"]]


@pytest.mark.parametrize(
    ("build", "macs"), [(chain, 40 * 64 * 32), (gate, 40 * 64 * 48), (joint_gate, 40 * 64 * 48)]
)
def test_both_products_are_one_kernel(build, macs, tmp_path):
    layers = assert_lowers_right(build(), tmp_path / "out", SETTINGS)
    assert [layer["macs"] for layer in products(layers)] == [macs]


def test_too_few_rows_keep_their_own_kernels(tmp_path):
    accc.compile(chain(), tmp_path / "out", "cuda", {"precision": "float16"}, emit="looptree")
    assert (tmp_path / "out/looptree.mlir").read_text().count("on wgmma_tma") == 2


MODELS = {
    "chain": lambda: chain(1001, 96, 384, 96),
    "ragged_chain": lambda: chain(333, 40, 192, 72),
    "wide_chain": lambda: chain(400, 192, 768, 192),
    "gate": lambda: gate(1000, 576, 384),
    "joint_gate": lambda: joint_gate(500, 128, 192),
    "ragged_gate": lambda: gate(334, 200, 96),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["float16", "bfloat16", "float16"])))
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(name, seed, precision, tmp_path, monkeypatch):
    if seed:
        random = np.random.default_rng(seed)
        monkeypatch.setattr(mlps, "cycles", lambda *_: 3000 + random.random())
    layers = assert_gpu_is_right(MODELS[name](), tmp_path, precision=precision, multiprocessors=2)
    assert len(products(layers)) == 1
