"""Fused attention on `opencl`, with the kernels of a CPU and of a GPU."""

import json

import numpy as np
import pytest
from support import assert_close, expected_of, inputs_for
from transformer_graphs import LOWEST, attention, guarded

import accc
from accc.backends.opencl import pipeline
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights
from accc.targets.opencl.device import TYPICAL


def banded(rows, columns, lo, hi, dtype="float32"):
    seen = np.tri(rows, columns, hi, dtype=bool) & ~np.tri(rows, columns, lo - 1, dtype=bool)
    mask = np.where(seen, 0, -np.inf).astype(dtype)
    return lambda g, scores: g.op("Add", scores, g.constant(mask))


def biased(g, scores):
    scores = g.op("Add", g.op("Tanh", scores), g.input("bias", [1, 4, 19, 45]))
    return g.op("Where", g.input("mask", [2, 1, 1, 45], "bool"), scores, g.number(LOWEST))


def zeroing(dtype):
    return lambda g, shares: guarded(g, shares, dtype)


CASES = {
    "causal, grouped": lambda: attention(banded(70, 70, -70, 0), 70, 70, groups=2, width=10),
    "biased": lambda: attention(biased, 19, 45, groups=1),
    "empty rows in halves": lambda: attention(
        banded(41, 37, -9, -2, "float16"), 41, 37, zeroing("float16"), dtype="float16"
    ),
    "doubles": lambda: attention(banded(9, 50, 3, 40, "float64"), 9, 50, dtype="float64"),
    "wide": lambda: attention(banded(33, 33, -33, 0), 33, 33, width=256, batch=1),
}


@pytest.mark.parametrize(
    ("name", "kind"), [(x, kind) for x in CASES for kind in TYPICAL if (x, kind) != ("wide", "gpu")]
)
@pytest.mark.slow
def test_ragged_lengths_and_masks(name, kind, tmp_path, monkeypatch):
    if kind == "gpu":
        monkeypatch.setattr(pipeline, "_device", lambda *_, **__: (kind, TYPICAL[kind]))
    model = CASES[name]()
    program = accc.compile(model, tmp_path / "out", "opencl")
    assert [x["op"] for x in program.report["layers"]].count("attention") == 1
    inputs = inputs_for(program.path)
    if "mask" in inputs:
        inputs["mask"][0] = False
    actual = accc.runtime.load(program.path).run(None, inputs)
    assert_close(actual, expected_of(model, inputs), 2e-3 if "halves" in name else 1e-5)


@pytest.mark.parametrize("kind", TYPICAL)
def test_tiling_keeps_the_meaning(kind, tmp_path):
    model = attention(banded(9, 11, -3, 1), 9, 11, groups=1, width=2, batch=1)
    tiled = accc.compile(model, tmp_path / "ir", "opencl", {"device": kind}, emit="looptree")
    module = from_text(new_context(), (tiled.path / "looptree.mlir").read_text())
    inputs = inputs_for(tiled.path)
    outputs = interpret(module, Weights.open(module, tiled.path), list(inputs.values()))
    assert_close(outputs, expected_of(model, inputs))


def test_no_buffer_holds_the_scores(tmp_path):
    folder = accc.compile(attention(lambda g, x: x, 4096, 4096), tmp_path / "out", "opencl").path
    assert max(json.loads((folder / "plan.json").read_text())["bytes"]) == 2 * 4096 * 32 * 4
