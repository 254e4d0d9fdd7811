"""A program in a lossy format says what it loses, and refuses data that its scales do not suit."""

import numpy as np
import onnx
import pytest
from models import conv
from networks import Graph
from support import assert_close, command, expected_of, normal, session_of

import accc

INT8 = {"format": "int8", "effort": 0}
SCALED = pytest.mark.parametrize(
    ("target", "settings"), [("npu", INT8), ("vta", {}), ("flexasr", {})], ids=str
)


def two_products():
    g = Graph()
    hidden = g.op("Relu", g.linear(g.input("x", ["n", 32]), "first", 32, 32))
    return g.model(g.linear(hidden, "second", 32, 16))


def saved(folder, x):
    np.savez(folder / "data.npz", x=x)
    return folder / "data.npz"


@SCALED
def test_guessed_scales_refuse_other_data(target, settings, tmp_path):
    session = session_of(model := two_products(), tmp_path, target, settings)
    inputs = {"x": normal(20, 32)}
    assert_close(session.run(None, inputs), expected_of(model, inputs), 0.1)
    for x in (np.abs(normal(1, 32)) * 80, normal(1, 32) / 100):
        with pytest.raises(accc.Error, match="--calibrate"):
            session.run(None, {"x": x})


def test_guessed_scales_take_a_padded_mask_however_large_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("accc.driver.format_error._WORK", 1)
    g = Graph()
    hidden = g.op("Sub", g.number(1), g.op("Cast", g.input("mask", [1, 16], "int64"), to=1))
    scores = g.linear(g.input("x", [1, 32]), "scores", 32, 16)
    model = g.model(g.op("Softmax", g.op("Add", scores, g.op("Mul", hidden, g.number(-1e4)))))
    inputs = {"x": normal(1, 32), "mask": np.int64([[1] * 9 + [0] * 7])}
    actual = session_of(model, tmp_path, "npu", INT8).run(None, inputs)
    assert_close(actual, expected_of(model, inputs), 0.1)


@SCALED
def test_the_report_has_the_error_on_the_calibration_inputs(target, settings, tmp_path):
    model, x = two_products(), normal(16, 32) * 5
    program = accc.compile(model, tmp_path / "out", target, settings, calibrate=saved(tmp_path, x))
    (actual,) = accc.runtime.load(program.path).run(None, {"x": x})
    (expected,) = expected_of(model, {"x": x})
    found = program.report["format_error"]
    assert (found["inputs"], found["runs"]) == ("calibration", 16)
    true = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert found["relative_error"] == pytest.approx(true, 0.01)


def test_small_weights_on_hlscnn_are_blamed(tmp_path):
    g = Graph()
    x = conv(g, g.input("x", [1, 8, 6, 6]), 8, 8, [3, 3])
    y = g.op("Conv", g.op("Relu", x), g.constant(normal(8, 8, 3, 3) / 500), name="small")
    onnx.save(g.model(g.op("Mul", g.op("Relu", g.op("Neg", y)), g.number(3))), tmp_path / "m.onnx")
    done = command("m.onnx", "--target", "hlscnn", "-o", "out", cwd=tmp_path)
    assert done.returncode == 0
    assert "relative error" in done.stderr and "'small'" in done.stderr
    assert "Error of the formats" in done.stdout


@pytest.mark.parametrize(
    "options",
    [
        ["--set", "format=float16"],
        pytest.param(["--target", "cuda", "--set", "precision=float16"], marks=pytest.mark.gpu),
    ],
    ids=["npu", "cuda"],
)
def test_a_run_names_the_layer_that_overflows_float16(options, tmp_path):
    g = Graph()
    x = g.op("MatMul", g.input("x", [4, 16]), g.parameter([16, 16]), name="calm")
    x = g.op("MatMul", g.op("Relu", x), g.constant(normal(16, 16) * 300), name="loud")
    onnx.save(g.model(g.op("MatMul", x, g.parameter([16, 8]))), tmp_path / "m.onnx")
    assert command("m.onnx", "-o", "out", *options, cwd=tmp_path).returncode == 0
    for scale in (1, 1000):
        np.save(tmp_path / "x.npy", normal(4, 16) * scale)
        done = command("run", "out", "--input", "x=x.npy", cwd=tmp_path)
        assert ("loud" in done.stderr) == (scale > 1)


def attention():
    g = Graph()
    x = g.input("x", [16, 16])
    scores = g.op("MatMul", g.part(x, 0, 0, 2), g.op("Transpose", x))
    return g.model(g.op("MatMul", g.op("Softmax", scores, name="unit"), x)), normal(8, 16, 16) / 4


def norm(outlier):
    g, x = Graph(), normal(8, 16, 32)
    x[:, 0, 0] *= outlier
    return g.model(g.layer_norm(g.input("x", [16, 32]), "unit", 32)), x


@pytest.mark.parametrize(
    ("case", "offloaded"), [(attention(), False), (norm(300), False), (norm(1), True)]
)
def test_flexasr_takes_only_what_its_units_get_right(case, offloaded, tmp_path):
    model, x = case
    program = accc.compile(model, tmp_path / "out", "flexasr", calibrate=saved(tmp_path, x))
    actual = accc.runtime.load(program.path).run(None, {"x": x[0]})
    assert_close(actual, expected_of(model, {"x": x[0]}), 0.1)
    assert ("is off by" in (program.path / "report.json").read_text()) != offloaded
