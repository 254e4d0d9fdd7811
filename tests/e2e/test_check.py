"""`accc check` passes right programs, and no others."""

import json

import numpy as np
import onnx
import pytest
from models import conv
from networks import Graph
from onnx import TensorProto, helper
from support import normal

import accc
from accc.cli.main import main


@pytest.fixture
def check(tmp_path, capsys):
    def verdict(compiled, model=None, target="npu", **settings):
        settings |= {"effort": 0} if target == "npu" else {}
        accc.compile(compiled, tmp_path / "out", target, settings)
        onnx.save(model or compiled, path := tmp_path / "model.onnx")
        status = main(["check", str(tmp_path / "out"), "--model", str(path), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return verdict


def layer(weights, before=None, after=None):
    g = Graph()
    x = g.input("x", [4, 32])
    y = g.op("MatMul", before(g, x) if before else x, g.constant(weights), name="product")
    return g.model(after(g, y) if after else y)


W = normal(32, 40) / 4


def test_inputs_are_shaped_until_the_model_gives_numbers(check):
    def root(g, x):
        return g.op("Sqrt", x)

    assert check(layer(W, root))[0] == 0
    assert check(layer(W, root), layer(-W, root))[0] == 1


@pytest.mark.parametrize("last", ["Relu", "Sqrt"])
def test_nothing_but_zeros_or_nan_is_no_evidence(last, check):
    def dead(g, y):
        return g.op(last, g.op("Sub", g.op("Tanh", y), g.number(2)), name="y")

    status, verdict = check(layer(W, after=dead), layer(-W, after=dead))
    assert (status, verdict["not_compared"]) == (1, ["y"])


def test_every_row_of_a_table_is_tried(check):
    def embedding(table):
        g = Graph()
        return g.model(g.op("Gather", g.constant(table), g.input("ids", [1, 16], "int64")))

    other = (table := normal(200, 8)).copy()
    other[137] = 0
    assert (check(embedding(table))[0], check(embedding(table), embedding(other))[0]) == (0, 1)


def test_masks_are_padded(check):
    def pooled(fill):
        g = Graph()
        kept = g.op("Cast", g.input("attention_mask", [1, 8], "int64"), to=9)
        return g.model(g.op("Softmax", g.op("Where", kept, g.input("x", [1, 8]), g.number(fill))))

    assert (check(pooled(-1e9))[0], check(pooled(-1e9), pooled(0))[0]) == (0, 1)


@pytest.mark.parametrize(
    ("target", "settings"),
    [("npu", {"format": "int8"}), ("vta", {}), ("flexasr", {})],
    ids=["int8", "vta", "flexasr"],
)
def test_formats_do_not_excuse_another_model(target, settings, check):
    status, verdict = check(layer(W), None, target, **settings)
    assert (status, max(verdict["format_errors"].values())) == (0, pytest.approx(0, abs=1e-5))
    for wrong in (W * (np.arange(40) != 7), W * 1.05):
        assert check(layer(wrong.astype("f4")), layer(W), target, **settings)[0] == 1


def quantised(g, x, scale=0.05, back=0.05):
    zero = g.constant(np.int8(0))
    codes = g.op("QuantizeLinear", x, g.number(scale), zero)
    return g.op("DequantizeLinear", codes, g.number(back), zero)


def test_a_quantised_model_is_held_to_its_steps(check):
    right = layer(W, quantised, quantised)
    assert check(right)[0] == 0
    zeroed = layer((W * (np.arange(40) != 7)).astype("f4"), quantised, quantised)
    scaled = layer(W, quantised, lambda g, y: quantised(g, y, back=0.056))
    assert (check(zeroed, right)[0], check(scaled, right)[0]) == (1, 1)


def test_an_unused_quantiser_widens_nothing(check):
    def unused(g, x):
        quantised(g, x)
        return x

    assert check(layer(W * 1.1, unused), layer(W, unused))[0] == 1


def test_a_program_may_be_more_exact_than_onnxruntime(check):
    g = Graph()
    y = g.op("Mul", conv(g, g.input("x", [1, 3, 8, 8]), 3, 1, [3, 3]), g.number(0.3))
    status, verdict = check(g.model(g.op("Sigmoid", g.op("Sub", y, g.number(12)))))
    assert (status, verdict["reference"]) == (0, "the model in float64")


def test_a_model_in_bfloat16(check):
    def model(w):
        weights = helper.make_tensor("w", TensorProto.BFLOAT16, w.shape, w.ravel())
        ends = [
            helper.make_tensor_value_info(x, TensorProto.BFLOAT16, [4, n])
            for x, n in (("x", 32), ("y", 40))
        ]
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        graph = helper.make_graph(nodes, "g", ends[:1], ends[1:], [weights])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    assert (check(model(W))[0], check(model(W), model(W * 1.2))[0]) == (0, 1)


def test_side_files_that_are_links_as_in_hugging_faces_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    onnx.save(layer(W), blobs / "model.onnx", save_as_external_data=True, location="model.data")
    for number, name in enumerate(["model.onnx", "model.data"]):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    accc.compile(snapshot / "model.onnx", tmp_path / "out", settings={"effort": 0})
    assert main(["check", str(tmp_path / "out"), "--model", str(snapshot / "model.onnx")]) == 0
