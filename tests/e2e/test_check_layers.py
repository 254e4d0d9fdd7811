"""`accc check --layers`, and inputs as users have them."""

import json
import os

import numpy as np
import onnx
import pytest
from models import SMALL
from networks import Graph
from support import ROOT, command

import accc
from accc.cli.main import main

CASES = ROOT / "tests" / "onnx_cases"


def call(capsys, *arguments, status=0):
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("npu", {}),
        ("npu", {"buffer": "2KiB", "ops": "conv,elementwise", "effort": 0}),
        pytest.param("opencl", {}, marks=pytest.mark.slow),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
    ],
)
def test_the_first_node_that_departs_is_named(target, settings, tmp_path, capsys):
    model, path = SMALL["residual_block"](), tmp_path / "model.onnx"
    onnx.save(model, path)
    program = accc.compile(path, tmp_path / "out", target, settings)
    result = call(capsys, "check", program.path, "--model", path, "--layers")
    assert result["first_departure"] is None
    assert {"stem", "a"} <= {layer["node"] for layer in result["layers"]}
    if accc.runtime.load(program.path).WATCHES:
        (weight,) = (x for x in model.graph.initializer if x.name == "a.weight")
        weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.01)).tobytes()
        onnx.save(model, path)
        result = call(capsys, "check", program.path, "--model", path, "--layers", status=1)
        assert result["first_departure"] == "a"
        assert "a.bn" in next(x["nodes"] for x in result["layers"] if x["node"] == "a")


def test_layers_that_run_band_by_band_are_observed(tmp_path, capsys):
    g = Graph()
    x = g.input("x", [1, 2, 21, 16])
    for i, (c, k, stride) in enumerate([(2, 8, 1), (8, 8, 2), (8, 2, 1)]):
        x = g.op(
            "Conv", x, g.parameter([k, c, 3, 3]), name=f"c{i}", pads=[1] * 4, strides=[stride, 1]
        )
    onnx.save(g.model(x), path := tmp_path / "model.onnx")
    program = accc.compile(path, tmp_path / "out", settings={"buffer": "8KiB"})
    assert program.report["layers"][0]["fused"]
    result = call(capsys, "check", program.path, "--model", path, "--layers")
    assert [layer["node"] for layer in result["layers"]] == ["c0", "c1", "c2"]
    assert result["first_departure"] is None


def test_a_program_that_cannot_be_watched_is_compiled_again(tmp_path, capsys):
    model = CASES / "asymmetric_pads" / "model.onnx"
    program = accc.compile(model, tmp_path / "out", "hlscnn", {"trace_limit": 0})
    arguments = "check", program.path, "--model", model, "--layers", "--tolerance", "1e-4"
    assert (
        call(capsys, *arguments, status=1)["first_departure"]
        in program.report["layers"][0]["nodes"]
    )


@pytest.mark.parametrize("kind", ["recurrent", "qdq", "conv_transpose", "embedding_gather"])
def test_nothing_departs_in_a_right_program(kind, tmp_path, capsys):
    model = CASES / kind / "model.onnx"
    accc.compile(model, tmp_path / "out")
    data = CASES / kind / "test_data_set_0"
    result = call(capsys, "check", tmp_path / "out", "--model", model, "--input", data, "--layers")
    assert result["layers"] and result["first_departure"] is None


def test_inputs_in_every_kind_of_file(tmp_path, capsys):
    folder, g = tmp_path / "données d'entrée", Graph()
    model = g.model(g.op("Sub", g.input("a=1", ["n", 3]), g.input("b", ["n", 3]), name="y"))
    accc.compile(model, folder / "out", shapes={"b": (2, 3)})
    a, b = np.arange(12.0).reshape(4, 3), np.float32(np.arange(12).reshape(3, 4).T)
    for name, named in (("named", ["b", "a=1"]), ("test_data_set_0", ["", ""])):
        (folder / name).mkdir()
        for i, x in enumerate([b, a] if named[0] else [a, b]):
            onnx.save_tensor(
                onnx.numpy_helper.from_array(x, named[i]), folder / name / f"input_{i}.pb"
            )
    np.savez_compressed(folder / "both.npz", **{"a=1": a.astype(">f8"), "b": b, "labels": [1]})
    np.save(folder / "a.npy", np.asfortranarray(a))
    for inputs in (
        [folder / "both.npz"],
        [folder / "named"],
        [folder / "test_data_set_0"],
        [folder],
        [f"a=1={folder / 'a.npy'}", f"b={folder / 'test_data_set_0' / 'input_1.pb'}"],
    ):
        options = [word for each in inputs for word in ("--input", each)]
        call(capsys, "run", folder / "out", *options, "-o", folder / "y.npz")
        np.testing.assert_array_equal(np.load(folder / "y.npz")["y"], a - b)

    (folder / "cat.png").write_bytes(b"\x89PNG\r\n" + bytes(20))
    np.save(folder / "odd.npy", a[:3])
    for inputs, message in (
        ([f"b={folder / 'cat.png'}"], "takes a .npy, .npz or .pb file"),
        ([f"c={folder / 'a.npy'}"], "no input 'c'"),
        ([f"b={folder / 'a.npy'}"], "'a=1' (2x3, float32) is missing"),
        ([folder / "both.npz", f"b={folder / 'odd.npy'}"], "has shape 3x3"),
        ([folder / "out"], "has no input_0.pb"),
    ):
        options = [word for each in inputs for word in ("--input", each)]
        assert message in call(capsys, "run", folder / "out", *options, status=2)["error"]


def test_empty_inputs_and_outputs(tmp_path, capsys):
    """As in the first step of a language model with a cache."""
    g = Graph()
    joined = g.op("Concat", g.input("past", [1, "seen", 2]), g.input("new", [1, 3, 2]), axis=1)
    onnx.save(g.model(g.op("Neg", joined), g.part(joined, 1, 0, 0)), path := tmp_path / "m.onnx")
    call(capsys, path, "-o", tmp_path / "out", "--shape", "past=1,0,2")
    assert call(capsys, "check", tmp_path / "out", "--model", path)["passed"]
    feed = {"past": np.zeros((1, 0, 2)), "new": np.ones((1, 3, 2))}
    y, nothing = accc.runtime.load(tmp_path / "out").run(None, feed)
    assert (y == -1).all() and nothing.shape == (1, 0, 2)


@pytest.mark.slow
def test_names_on_a_terminal_without_their_letters(tmp_path):
    g = Graph()
    accc.compile(g.model(g.op("Relu", g.input("x", [3]), name="é\x1b[2J")), tmp_path / "out")
    done = command("run", tmp_path / "out", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "'\\xe9\\x1b[2J': 3 float32" in done.stdout
