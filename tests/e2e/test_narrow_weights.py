"""Weights of few bits: they give onnxruntime's results, and stay narrow."""

import re
from itertools import cycle

import numpy as np
import onnx
import pytest
from cuda_support import assert_gpu_is_right, assert_lowers_right, choose
from narrow_graphs import MODELS, finished, nbits
from networks import Graph
from support import assert_close, assert_runs_right, command, expected_of, normal, session_of
from targets import every_target

import accc
from accc.runtime.artifact import read_weights
from accc.runtime.deviation import relative_error

PRECISIONS = [
    {"precision": "float16"},
    {"precision": "bfloat16", "arch": "sm_80"},
    {"precision": "tf32"},
]
IN_TURN = [*zip(MODELS, cycle(PRECISIONS)), ("nbits_prompt", {}), ("nf4", {})]


@every_target
@pytest.mark.parametrize("name", MODELS)
def test_results_agree_with_onnxruntime(name, target, settings, tmp_path):
    model = MODELS[name]()
    assert_runs_right(accc.compile(model, tmp_path / "out", target, settings), model)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), IN_TURN, ids=str)
def test_cuda_lowers_them(name, settings, tmp_path):
    layers = assert_lowers_right(MODELS[name](), tmp_path / "out", settings)
    generic = ("embedding", "nbits_thin", "blocks_of_4", "blocked_columns", "depthwise", "integer")
    assert any("(narrow_" in x["reason"] for x in layers) != name.startswith(generic)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "settings"), IN_TURN, ids=str)
def test_a_gpu_runs_them_in_other_precisions(name, settings, tmp_path):
    assert_gpu_is_right(MODELS[name](), tmp_path, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(1, 25))
def test_a_gpu_runs_any_tile(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    choose(monkeypatch, seed)
    m, n, k = random.choice([1, 7, 16, 40, 300]), *random.integers(100, 1500, 2)
    bits, block = random.choice([2, 4, 4, 8]), random.choice([16, 32, 128, 256])
    model = nbits(*map(int, (m, n, k, bits, block)), zeros=[None, "codes"][seed % 2], bias=True)
    assert_gpu_is_right(model, tmp_path, precision=["float32", "float16", "float16"][seed % 3])


@pytest.mark.slow
def test_cuda_joins_the_products_of_one_input(tmp_path):
    layers = assert_lowers_right(MODELS["siblings"](), tmp_path / "out", {"precision": "float16"})
    assert [x["shape"] for x in layers if "(narrow_" in x["reason"]] == [[4, 96]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"for n step \d+", "for n step 24", "whole strips"),
        (r"threads \d+", "threads 160", "cannot share"),
    ],
)
def test_cuda_refuses_a_tile_that_its_leaf_lacks(old, new, message, tmp_path):
    accc.compile(MODELS["nbits"](), tmp_path / "ir", "cuda", emit="looptree")
    text = tmp_path / "ir" / "looptree.mlir"
    text.write_text(re.sub(old, new, text.read_text()))
    with pytest.raises(accc.Error, match=message):
        accc.compile(text, tmp_path / "out")


def stored_bytes(program):
    return sum(x.nbytes for x in read_weights(program.path / "weights.safetensors").values())


@pytest.mark.parametrize(
    "target", ["npu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cuda", "opencl"))]
)
@pytest.mark.parametrize(
    "name", ["nbits", "nbits_2", "nf4", "embedding", "gemm", "conv", "integer_conv"]
)
def test_they_stay_narrow(name, target, tmp_path):
    model = MODELS[name]()
    program = accc.compile(model, tmp_path / "out", target)
    assert stored_bytes(program) <= 1.15 * model.ByteSize()


def test_npu_moves_each_code_once_through_a_small_scratchpad(tmp_path):
    model, settings = nbits(1, 256, 512), {"buffer": "4KiB", "objective": "traffic"}
    program = accc.compile(model, tmp_path / "out", "npu", settings)
    assert_runs_right(program, model)
    assert program.report["dram_bytes"] == 256 * 512 * (1 / 2 + 4 / 32) + 4 * (256 + 512)


def test_the_reference_does_not_round_activations(tmp_path):
    model = nbits(2, 16, 64)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    assert_runs_right(accc.compile(model, tmp_path / "out", settings={"effort": 0}), model)


def test_half_models_keep_their_format(tmp_path):
    model = nbits(3, 40, 128, zeros="codes", dtype="float16", bias=True)
    assert_runs_right(accc.compile(model, tmp_path / "out"), model, 2e-3)


@pytest.mark.parametrize(("target", "stage"), [("npu", "nn"), ("npu", "accel")])
def test_emitted_ir_resumes(target, stage, tmp_path):
    model = MODELS["nf4"]()
    accc.compile(model, tmp_path / "ir", target, emit=stage)
    assert_runs_right(accc.compile(tmp_path / "ir" / f"{stage}.mlir", tmp_path / "out"), model)


@pytest.mark.parametrize("target", ["vta", "mlir"])
def test_other_targets_take_their_values(target, tmp_path):
    accc.compile(
        MODELS["nbits"](), tmp_path / "ir", target, emit="encoded" if target == "vta" else "fused"
    )
    (text,) = (tmp_path / "ir").glob("*.mlir")
    assert "nn.dequantize" not in text.read_text() and "xui8" not in text.read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"K": 300}, "its weights must be"), ({"bits": 3}, "bits=3"), ({"block_size": 0}, "positive")],
)
def test_a_damaged_node_is_refused(change, message, tmp_path):
    model = nbits(1, 16, 64)
    for attribute in model.graph.node[0].attribute:
        attribute.i = change.get(attribute.name, attribute.i)
    with pytest.raises(accc.Error, match=message):
        accc.compile(model, tmp_path / "out")


def test_an_index_beyond_a_narrow_table_is_an_error(tmp_path):
    session = session_of(MODELS["embedding"](), tmp_path)
    with pytest.raises(accc.Error, match="out of range for an axis of 48"):
        session.run(None, {"ids": np.full((2, 5), 48)})


def qonnx(g, kind, x, *numbers, **attributes):
    return g.op(kind, x, *map(g.number, numbers), domain="qonnx.custom_op.general", **attributes)


VALUES = np.float32([-100, -3.5, -2.5, -0.75, -0.25, 0, 0.25, 0.5, 1.5, 2.5, 5, 100])


@pytest.mark.parametrize(
    ("kind", "numbers", "attributes", "expected"),
    [
        ("Quant", (1, 0, 3), {}, [-4, -4, -2, -1, 0, 0, 0, 0, 2, 2, 3, 3]),
        (
            "Quant",
            (1, 0, 3),
            {"narrow": 1, "rounding_mode": "HALF_UP"},
            [-3, -3, -3, -1, 0, 0, 0, 1, 2, 3, 3, 3],
        ),
        (
            "IntQuant",
            (0.5, 1, 2),
            {"signed": 0, "rounding_mode": "floor"},
            [-0.5] * 5 + [0, 0, 0.5, 1, 1, 1, 1],
        ),
        ("Quant", (2, 0, 1), {}, [-2] * 5 + [2] * 7),
        ("BipolarQuant", (0.5,), {}, [-0.5] * 5 + [0.5] * 7),
        ("FloatQuant", (1, 2, 1, 1, 6), {}, [-6, -4, -2, -1, 0, 0, 0, 0.5, 1.5, 2, 4, 6]),
    ],
)
def test_qonnx_rounds_activations_and_weights_alike(kind, numbers, attributes, expected, tmp_path):
    g = Graph()
    x, w = g.input("x", [12]), g.constant(np.tile(VALUES, (64, 1)))
    x, w = (qonnx(g, kind, each, *numbers, **attributes) for each in (x, w))
    session = session_of(finished(g, x, g.op("MatMul", g.input("first", [1, 64]), w)), tmp_path)
    rounded, row = session.run(None, {"x": VALUES, "first": np.eye(1, 64, dtype="f4")})
    assert rounded.tolist() == row[0].tolist() == expected


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_qonnx_widths_count_in_the_traffic(bits, tmp_path):
    g, x, w = Graph(), normal(1, 256), normal(256, 64)
    factors = (
        qonnx(g, "Quant", g.input("x", x.shape), 1 / 32, 0, 8),
        qonnx(g, "Quant", g.constant(w), 2.0 ** (2 - bits), 0, bits),
    )
    session = session_of(
        finished(g, g.op("MatMul", *factors)), tmp_path, settings={"objective": "traffic"}
    )
    step, half = 2.0 ** (2 - bits), 2 ** (bits - 1)
    levels = np.sign(w) if bits == 1 else np.rint(w / step).clip(-half, half - 1)
    assert_close(
        session.run(None, {"x": x}), [np.rint(x * 32).clip(-128, 127) / 32 @ levels * step]
    )
    assert session.counters["dram_bytes"] == 256 * 64 * bits / 8 + 4 * (256 + 64)


def correlated(count, shape, seed):
    """Inputs whose channels mostly lie in a small subspace, as real ones do."""
    channels, *rest = shape
    x = normal(count, *rest, 8, seed=seed) @ normal(8, channels) + 0.2 * normal(
        count, *rest, channels, seed=seed + 1
    )
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def float_layer(kind):
    g = Graph()
    if kind == "MatMul":
        return g.model(g.op(kind, g.input("x", [16, 96]), g.parameter([96, 40]))), [96]
    w = g.parameter([24, 32, 3, 3])
    return g.model(g.op(kind, g.input("x", [16, 64, 5, 5]), w, group=2)), [64, 5, 5]


@pytest.mark.parametrize("kind", ["MatMul", pytest.param("Conv", marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", ["float32", "int8"])
def test_calibration_compensates_the_rounding_of_weights(kind, format, tmp_path):
    (model, shape), data = float_layer(kind), tmp_path / "data.npz"
    np.savez(data, x=correlated(128, shape, 1))
    feed = {"x": correlated(16, shape, 3)}
    (expected,) = expected_of(model, feed)
    plain = session_of(model, tmp_path, settings={"weights": "int4"}).run(None, feed)[0]
    settings = {"weights": "int4", "format": format}
    program = accc.compile(model, tmp_path / "calibrated", "npu", settings, calibrate=data)
    error = relative_error(accc.runtime.load(program.path).run(None, feed)[0], expected)
    assert error < 0.7 * relative_error(plain, expected) < 0.07
    assert program.report["format_error"]["relative_error"] == pytest.approx(error, rel=0.5)
    assert stored_bytes(program) < 0.16 * model.ByteSize()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["npu", "opencl"])
def test_check_holds_narrowed_weights_to_their_formats(target, tmp_path):
    onnx.save(float_layer("MatMul")[0], model := tmp_path / "model.onnx")
    accc.compile(model, tmp_path / "out", target, {"weights": "int4", "weight_block": 16})
    done = command("check", tmp_path / "out", "--model", model)
    assert done.returncode == 0 and "only the loss" not in done.stdout + done.stderr
