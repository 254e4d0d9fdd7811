"""What `--calibrate` does by itself: wide interiors, moved outliers, and 8-bit products on CUDA."""

import json
import re

import networks
import numpy as np
import pytest
from models import SMALL
from networks import Graph
from support import command, expected_of, normal, session_of

import accc
from accc.dialects.interpreter import interpret
from accc.driver.compile import Observer, compile_observed
from accc.passes.nn.quantize.constants import by_channel
from accc.runtime.deviation import relative_error
from accc.runtime.numbers.spec import Spec

WIDTH, ROWS = 64, 24
CUDA = [("cuda", {"precision": "int8"}), ("cuda", {"precision": "fp8"})]
NPU = ("npu", {"format": "int8", "effort": 0})


def block():
    """A transformer's feed-forward half, whose norm has one channel 60 times the others."""
    g, gains = Graph(), np.ones(WIDTH, np.float32)
    gains[5] = 60
    x = g.input("x", ["batch", ROWS, WIDTH])
    x = g.op("LayerNormalization", x, g.constant(gains), g.constant(gains - 1))
    first = g.constant(normal(WIDTH, 2 * WIDTH) / gains[:, None] / 8)
    y = g.op("Gelu", g.op("Add", g.op("MatMul", x, first), g.parameter([2 * WIDTH])))
    y = g.op("Add", g.linear(y, "second", 2 * WIDTH, WIDTH), x)
    y = g.op("Mul", y, g.constant(1 / gains))
    return g.model(g.layer_norm(y, "norm", WIDTH), opset=20)


def quantised(model, folder, target, settings, data):
    """The text of the fused IR, and its error on the first sample, which calibration lacks."""
    np.savez(folder / "data.npz", x=data[1:])
    last, feed = [], {"x": data[:1]}
    observer = Observer(after=lambda _, *program: last.append(program))
    options = {"emit": "fused", "calibrate": folder / "data.npz"}
    compile_observed(observer, model, folder / "ir", target, settings, **options)
    (actual,), (expected,) = interpret(*last[-1], [data[:1]]), expected_of(model, feed)
    return (folder / "ir" / "fused.mlir").read_text(), relative_error(actual, expected)


@pytest.mark.parametrize(("target", "settings"), [*CUDA, NPU])
def test_outliers_move_into_the_weights(target, settings, tmp_path):
    text, error = quantised(block(), tmp_path, target, settings, normal(9, ROWS, WIDTH))
    fp8 = "fp8" in settings.values()
    assert error < (0.05 if fp8 else 0.035)
    assert text.count('weights = "float8_e4m3fn' if fp8 else 'weights = "int8') == 2


@pytest.mark.parametrize(("target", "settings"), [CUDA[0], NPU])
def test_an_input_whose_outliers_cannot_move_is_spared(target, settings, tmp_path):
    g, data = Graph(), normal(9, ROWS, WIDTH)
    data[1:, 0] *= 1000
    model = g.model(g.linear(g.input("x", ["batch", ROWS, WIDTH]), "only", WIDTH, WIDTH))
    assert quantised(model, tmp_path, target, settings, data)[1] < 0.05


def test_a_large_batch_is_calibrated_one_sample_at_a_time(tmp_path, monkeypatch):
    np.savez(data := tmp_path / "data.npz", x=normal(4, ROWS, WIDTH))
    scales = []
    for work in (1 << 40, 0):
        monkeypatch.setattr("accc.passes.nn.calibration._SEEDED_WORK", work)
        model, shapes = attention_layer(), {"x": (4, ROWS, WIDTH)}
        accc.compile(model, tmp_path / "ir", *CUDA[1], shapes, emit="fused", calibrate=data)
        text = (tmp_path / "ir" / "fused.mlir").read_text()
        scales.append([float(x) for x in re.findall(r'output = "float8_e4m3fn\*(.*?)"', text)])
    assert scales[0] and scales[0] == pytest.approx(scales[1], rel=0.2)


@pytest.mark.parametrize(("target", "settings"), [CUDA[0], NPU])
def test_outliers_move_through_a_max_pool(target, settings, tmp_path):
    g, gains = Graph(), np.float32([100, *[1] * 7]).reshape(8, 1, 1)
    x = g.op("Conv", g.input("x", [1, 4, 12, 12]), g.constant(normal(8, 4, 3, 3) * gains[:, None]))
    x = g.op("MaxPool", g.op("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    model = g.model(g.op("Conv", x, g.constant(normal(8, 8, 3, 3) / gains), g.parameter([8])))
    text, error = quantised(model, tmp_path, target, settings, normal(17, 4, 12, 12))
    assert error < 0.025
    assert "tensor<1x8x10x10xui8>" in text


def test_a_bias_makes_up_for_the_mean_error_of_its_weights(tmp_path):
    """Each small weight rounds to 0, and its input is about 4."""
    g, w = Graph(), np.full((4, 64, 1, 1), 0.003, np.float32)
    w[:, 0] = 1
    model = g.model(g.op("Conv", g.input("x", [1, 64, 6, 6]), g.constant(w), g.parameter([4])))
    assert quantised(model, tmp_path, *CUDA[0], normal(9, 64, 6, 6) + 4)[1] < 0.02


def test_the_errors_of_a_kernel_cancel():
    w = normal(8, 8, 3, 3)
    format = by_channel(Spec.parse("int8"), w, 0)
    errors = (format.rounded(w) - w) / (format.spec.step * format.multipliers)
    assert abs(errors.sum((2, 3))).max() < 0.501
    assert abs(errors).max() < 1


def test_a_norm_survives_an_outlying_input(tmp_path):
    g, data = Graph(), normal(9, ROWS, WIDTH)
    data[:, 3, 7] = 500
    model = g.model(g.layer_norm(g.input("x", ["batch", ROWS, WIDTH]), "norm", WIDTH))
    assert quantised(model, tmp_path, *NPU, data)[1] < 0.03


def test_logits_with_an_offset_get_16_bits(tmp_path):
    g = Graph()
    y = g.linear(g.input("x", ["batch", ROWS, WIDTH]), "head", WIDTH, WIDTH)
    model = g.model(g.op("Add", y, g.number(-100)))
    text, _ = quantised(model, tmp_path, *NPU, normal(9, ROWS, WIDTH))
    assert f"tensor<1x{ROWS}x{WIDTH}xi16>" in text


@pytest.mark.slow
def test_check_and_diagnose_repeat_the_moves(tmp_path):
    (tmp_path / "model.onnx").write_bytes(block().SerializeToString())
    np.savez(data := tmp_path / "data.npz", x=normal(8, ROWS, WIDTH))
    accc.compile(tmp_path / "model.onnx", tmp_path / "out", *NPU, calibrate=data)
    options = tmp_path / "out", "--model", tmp_path / "model.onnx"
    checked = command("check", *options, "--layers")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert "only the loss" not in checked.stdout + checked.stderr
    diagnosed = command("eval", *options, "--data", data, "--diagnose", "--json")
    assert diagnosed.returncode == 0, diagnosed.stdout + diagnosed.stderr
    assert 0 < json.loads(diagnosed.stdout)["diagnosis"]["together_error"] < 0.04


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_producer_quantises_its_own_result(precision, tmp_path):
    model, settings = SMALL["inverted_residual"](), {"precision": precision, "arch": "sm_90a"}
    text, error = quantised(model, tmp_path, "cuda", settings, normal(17, 8, 9, 9))
    assert error < (0.1 if precision == "fp8" else 0.04)
    assert text.count("nn.elementwise") == 1  # the input's


def attention_layer():
    g = Graph()
    x = g.layer_norm(g.input("x", ["batch", ROWS, WIDTH]), "norm", WIDTH)
    mixed = networks._attention(g, [g.linear(x, name, WIDTH, WIDTH) for name in "qkv"], 1, WIDTH)
    return g.model(g.linear(mixed, "out", WIDTH, WIDTH))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantising_takes_no_kernel_of_its_own(precision, tmp_path):
    np.savez(data := tmp_path / "data.npz", x=normal(8, ROWS, WIDTH))
    settings = {"precision": precision, "arch": "sm_90a"}
    program = accc.compile(attention_layer(), tmp_path / "out", "cuda", settings, calibrate=data)
    assert len(program.report["layers"]) == 4  # the norm, Q K and V, attention, and the output


@pytest.mark.slow
def test_opencl_quantises_its_products(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(attention_layer().SerializeToString())
    np.savez(data := tmp_path / "data.npz", x=normal(8, ROWS, WIDTH))
    program = accc.compile(path, tmp_path / "out", "opencl", {"precision": "int8"}, calibrate=data)
    assert (program.path / "weights.safetensors").stat().st_size < 0.4 * path.stat().st_size
    assert program.report["format_error"]["relative_error"] < 0.05
    checked = command("check", program.path, "--model", path, "--json")
    assert checked.returncode == 0 and json.loads(checked.stdout)["format_errors"], checked.stdout


def test_cuda_refuses_what_it_cannot_quantise(tmp_path):
    with pytest.raises(accc.Error, match="give --calibrate"):
        accc.compile(block(), tmp_path / "out", *CUDA[0])
    with pytest.raises(accc.Error, match="sm_80 has no fp8"):
        accc.compile(block(), tmp_path / "out", "cuda", {"precision": "fp8", "arch": "sm_80"})


@pytest.mark.gpu
@pytest.mark.parametrize("build", [block, attention_layer])
@pytest.mark.parametrize(("target", "settings"), CUDA)
def test_on_a_gpu(build, target, settings, tmp_path):
    np.savez(data := tmp_path / "data.npz", x=normal(8, ROWS, WIDTH))
    session = session_of(build(), tmp_path, target, settings, calibrate=data)
    feed = {"x": normal(1, ROWS, WIDTH, seed=1)}
    error = relative_error(session.run(None, feed)[0], expected_of(build(), feed)[0])
    assert error < (0.12 if "fp8" in settings.values() else 0.05)


@pytest.mark.parametrize(("spread", "peak", "width"), [(0.5, 0.5, 1), (0.2, 20, 1), (30, 30, 2)])
def test_an_added_table_is_as_narrow_as_its_error_allows(spread, peak, width, tmp_path):
    """It joins eight-bit embeddings in a norm's input, which is wide."""
    g, table = Graph(), spread * normal(ROWS, WIDTH, seed=1)
    table[0, 0] = peak
    words = g.op("Gather", g.constant(normal(50, WIDTH)), g.input("ids", [1, ROWS], "int64"))
    model = g.model(g.layer_norm(g.op("Add", words, g.constant(table)), "norm", WIDTH))
    ids = np.random.default_rng(0).integers(50, size=(9, ROWS))
    np.savez(tmp_path / "data.npz", ids=ids[1:])
    program = accc.compile(model, tmp_path / "out", *NPU, calibrate=tmp_path / "data.npz")
    assert program.report["floor_bytes"] // table.size == 1 + width
    (actual,) = accc.runtime.load(program.path).run(None, feed := {"ids": ids[:1]})
    assert relative_error(actual, expected_of(model, feed)[0]) < 0.03
