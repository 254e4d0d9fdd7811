"""Models from onnxruntime's quantiser run as integers, at their own scales."""

import numpy as np
import onnx
import pytest
from models import conv
from networks import Graph
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support import assert_runs_right, normal
from targets import every_target

import accc
from accc.runtime.deviation import relative_error
from accc.runtime.formats import FLOAT8, converted
from accc.tools.reference import reference

IMAGES = np.random.default_rng(0).normal(0.3, 1, (4, 2, 3, 12, 12)).astype(np.float32)
SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8


def network():
    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", [2, 3, 12, 12]), 3, 8, [3, 3], pads=[1] * 4))
    y = conv(g, x, 8, 8, [3, 3], group=8, pads=[0, 1, 2, 1])
    x = g.op("MaxPool", g.op("Add", x, y), kernel_shape=[2, 2], strides=[2, 2])
    y = g.op("LeakyRelu", conv(g, x, 8, 6, [3, 3], bias=False, auto_pad="SAME_UPPER"))
    x = g.op("Concat", g.op("Mul", x, g.op("Sigmoid", x)), y, axis=1)
    # An even window would give ties, which onnxruntime's order of adding floats decides.
    x = g.op("AveragePool", x, kernel_shape=[3, 3])
    x = g.op("Flatten", g.op("GlobalAveragePool", conv(g, x, 14, 16, [1, 1])))
    x = g.op("Gemm", x, g.parameter([12, 16]), g.parameter([12]), transB=1)
    return g.model(g.op("MatMul", x, g.parameter([12, 10]), name="y"))


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": x} for x in IMAGES)

    def get_next(self):
        return next(self.feeds, None)


def quantised(model, path, form, activations=UNSIGNED, weights=SIGNED, per_channel=False):
    onnx.save(model, source := path.with_name("float.onnx"))
    options = {
        "weight_type": weights,
        "per_channel": per_channel,
        "reduce_range": weights == SIGNED,
    }
    if form is None:
        quantization.quantize_dynamic(source, path, **options)
    else:
        quantization.quantize_static(
            source, path, Samples(), form, activation_type=activations, **options
        )
    return path


def products(path, folder):
    """The lines of the IR's convolutions and matrix products."""
    accc.compile(path, folder, emit="fused")
    lines = (folder / "fused.mlir").read_text().splitlines()
    return [line for line in lines if "nn.conv " in line or "nn.matmul " in line]


def assert_within_a_step(program, path):
    (actual,) = accc.runtime.load(program.path).run(None, {"x": IMAGES[0]})
    (expected,) = reference(path, {"x": IMAGES[0]}, ["y"])
    graph = onnx.load(path).graph
    (last,) = (node for node in graph.node if node.output[0] == "y")
    if last.op_type == "DequantizeLinear":
        (step,) = (
            onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name == last.input[1]
        )
        assert abs(actual - expected).max() <= 1.001 * step
    else:
        assert relative_error(actual, expected) < 1e-2


@pytest.mark.parametrize(
    "options",
    [
        (QuantFormat.QDQ, SIGNED, SIGNED, True),
        (QuantFormat.QDQ, UNSIGNED, UNSIGNED, False),
        (QuantFormat.QOperator, UNSIGNED, SIGNED, True),
        (QuantFormat.QOperator, UNSIGNED, UNSIGNED, False),
        pytest.param((None, UNSIGNED, UNSIGNED, False), marks=pytest.mark.slow),
    ],
    ids=["qdq_by_channel", "qdq_unsigned", "qlinear_by_channel", "qlinear_unsigned", "dynamic"],
)
def test_products_are_integers_on_the_accelerator(options, tmp_path):
    path = quantised(network(), tmp_path / "model.onnx", *options)
    program = accc.compile(path, tmp_path / "out", settings={"effort": 0})
    assert_within_a_step(program, path)
    assert program.report["offloaded_macs"] == program.report["macs"]
    lines = products(path, tmp_path / "ir")
    assert len(lines) >= 6 and all(" in i32" in line for line in lines)


@every_target
def test_on_every_target(target, settings, tmp_path):
    path = quantised(network(), tmp_path / "model.onnx", QuantFormat.QDQ, per_channel=True)
    assert_within_a_step(accc.compile(path, tmp_path / "out", target, settings), path)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_traffic_is_counted_in_bytes(form, tmp_path):
    """Beside floats in and out, only byte weights and int32 biases cross, and no padding."""
    g = Graph()
    x = conv(g, g.input("x", [2, 3, 12, 12]), 3, 32, [3, 3], pads=[1] * 4)
    model = g.model(g.op("Conv", x, g.parameter([4, 32, 3, 3]), g.parameter([4]), name="y"))
    model = quantised(model, tmp_path / "model.onnx", form)
    program = accc.compile(model, tmp_path / "out", settings={"objective": "traffic"})
    floats, weights = 2 * 3 * 12 * 12 + 2 * 4 * 10 * 10, 32 * 3 * 9 + 4 * 32 * 9
    assert program.report["dram_bytes"] == 4 * floats + weights + 4 * (32 + 4)


def test_a_transposed_convolution_is_in_integers(tmp_path):
    g = Graph()
    w, bias = g.parameter([3, 5, 3, 3]), g.parameter([5])
    model = g.model(
        g.op("ConvTranspose", g.input("x", [2, 3, 12, 12]), w, bias, name="y", strides=[2, 2])
    )
    path = quantised(model, tmp_path / "model.onnx", QuantFormat.QDQ, per_channel=True)
    assert_within_a_step(accc.compile(path, tmp_path / "out"), path)
    assert [" in i32" in line for line in products(path, tmp_path / "ir")] == [True]


def float8_layers():
    """Two products, with the result of the first rounded to float8 on the way."""
    g, x = Graph(), "x"
    g.input(x, [5, 32])
    zero = g.constant(converted(0, FLOAT8))
    for seed, scale in enumerate((0.01, 0.07)):
        w = g.constant(converted(normal(32, 32, seed=seed) * 100, FLOAT8))
        x = g.op("QuantizeLinear", x, step := g.number(scale), zero)
        scales = g.constant(np.linspace(0.01, 0.02, 32, dtype=np.float32))
        pair = g.op("DequantizeLinear", x, step), g.op("DequantizeLinear", w, scales, axis=1)
        x = g.op("MatMul", *pair)
    return g.model(x, opset=19)


@every_target
def test_float8_products(target, settings, tmp_path):
    program = accc.compile(float8_layers(), tmp_path / "out", target, settings)
    assert_runs_right(program, float8_layers(), 5e-3)


@pytest.mark.parametrize(("arch", "held"), [("sm_90a", "f8E4M3FN"), ("sm_80", "f16")])
def test_float8_stays_narrow_where_it_can_be_multiplied(arch, held, tmp_path):
    accc.compile(float8_layers(), tmp_path / "ir", "cuda", {"arch": arch}, emit="fused")
    assert (tmp_path / "ir" / "fused.mlir").read_text().count(f"tensor<5x32x{held}>") == 2
