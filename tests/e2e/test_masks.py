"""A mask's huge constants must keep their meaning in narrow formats."""

import numpy as np
import onnx
import pytest
from models import ints
from networks import Graph
from support import ROOT, assert_close, expected_of, normal, session_of

NARROW = pytest.mark.parametrize(
    ("target", "settings", "tolerance"),
    [
        ("npu", {"format": "float16", "effort": 0}, 1e-2),
        ("npu", {"format": "bfloat16", "effort": 0}, 5e-2),
        pytest.param("cuda", {"precision": "float16"}, 1e-2, marks=pytest.mark.gpu),
        pytest.param("cuda", {"precision": "bfloat16"}, 5e-2, marks=pytest.mark.gpu),
    ],
    ids=["npu-float16", "npu-bfloat16", "cuda-float16", "cuda-bfloat16"],
)
LOWEST = float(np.finfo(np.float32).min)


@NARROW
def test_a_row_that_is_wholly_masked(target, settings, tolerance, tmp_path):
    model = onnx.load(ROOT / "tests/onnx_cases/masked_row_half/model.onnx")
    inputs = {"x": normal(1, 4, 4), "mask": np.int64([[0, 0, 1, 1]])}
    actual = session_of(model, tmp_path, target, settings).run(None, inputs)
    assert_close(actual, expected_of(model, inputs), tolerance)


@NARROW
@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST])
def test_two_masks_that_add_up(fill, target, settings, tolerance, tmp_path):
    g = Graph()
    x, kept = g.input("x", [6, 8]), g.op("Cast", g.input("mask", [1, 6], "int64"), to=1)
    scores = g.op("MatMul", x, g.op("Transpose", x))
    causal = g.op("Where", g.constant(np.tri(6, dtype=bool)), scores, g.number(fill))
    padding = g.op("Mul", g.op("Sub", g.number(1), kept), g.number(fill))
    model = g.model(g.op("MatMul", g.op("Softmax", g.op("Add", causal, padding)), x))
    inputs = {"x": normal(6, 8) / 2, "mask": np.int64([[0, 0, 1, 1, 1, 1]])}
    actual = session_of(model, tmp_path, target, settings).run(None, inputs)
    assert_close(actual, expected_of(model, inputs), tolerance)


def masked_maximum(g, x, fill):
    kept = g.constant(np.arange(16) % 3 > 0)
    return g.op("ReduceMax", g.op("Where", kept, x, g.number(fill)), ints(g, 1))


def scattered(g, x, reduction):
    rows = g.constant(np.int64([[0], [1], [0], [1]]))
    return g.op("ScatterND", g.parameter([3, 16]), rows, x, reduction=reduction)


@pytest.mark.parametrize("target", ["npu", "vta"])
@pytest.mark.parametrize(
    ("body", "argument"),
    [(masked_maximum, -np.inf), (masked_maximum, -1e9), (scattered, "min"), (scattered, "max")],
)
def test_a_mask_in_calibrated_int8(body, argument, target, tmp_path):
    g = Graph()
    y = body(g, g.op("MatMul", g.input("x", [4, 16]), g.parameter([16, 16])), argument)
    model, x = g.model(g.op("Reshape", y, ints(g, -1)), opset=18), normal(9, 4, 16)
    np.savez(data := tmp_path / "data.npz", x=x)
    settings = {"format": "int8", "effort": 0} if target == "npu" else {}
    session = session_of(model, tmp_path, target, settings, calibrate=data)
    assert_close(session.run(None, {"x": x[0]}), expected_of(model, {"x": x[0]}), 0.05)
