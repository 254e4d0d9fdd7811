"""Models without their weights, and files that are not ONNX."""

import json

import numpy as np
import onnx
import pytest
from networks import Graph
from support import inputs_for

import accc
from accc.cli.main import main


def weightless(folder, side_file):
    """As ZigZag's files, whose side file is not published, or as Stream's, with empty tensors."""
    g = Graph()
    x = g.op("Relu", g.conv_bn(g.input("x", [1, 3, 8, 8]), "conv", "norm", 3, 16, 3))
    model = g.model(g.linear(g.op("Flatten", x), "head", 16 * 64, 10))
    for tensor in model.graph.initializer:
        if side_file:
            onnx.external_data_helper.set_external_data(tensor, "never_published.bin")
        tensor.ClearField("raw_data")
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("side_file", [True, False])
def test_missing_weights_are_made_up_on_request(side_file, tmp_path):
    model, out = weightless(tmp_path, side_file), tmp_path / "out"
    with pytest.raises(accc.Error, match="--seed-weights"):
        accc.compile(model, out)
    assert main([str(model), "-o", str(out), "--seed-weights"]) == 0
    count = len(onnx.load(model, load_external_data=False).graph.initializer)
    for name in ("manifest.json", "report.json"):
        assert json.loads((out / name).read_text())["seeded_weights"] == count
    assert "made up" in (out / "report.html").read_text()
    (output,) = accc.runtime.load(out).run(None, inputs_for(out))
    assert 0.1 < output.std() < 10
    assert main(["check", str(out), "--model", str(model)]) == 0


def test_weights_that_exist_are_kept(tmp_path):
    g = Graph()
    model = g.model(g.linear(g.input("x", [2, 8]), "head", 8, 4))
    programs = (accc.compile(model, tmp_path / f"{x}", seed_weights=x) for x in (False, True))
    plain, asked = (accc.runtime.load(x.path).run(None, inputs_for(x.path)) for x in programs)
    np.testing.assert_array_equal(plain, asked)
    assert "seeded_weights" not in (tmp_path / "True" / "report.json").read_text()


def test_the_notes_and_the_activation_of_stream(tmp_path):
    g = Graph()
    model = g.model(g.op("Relu", g.input("x", [2, 8]), act_size=16, output_size=16))
    model.graph.node[0].op_type = "Silu"
    x = np.linspace(-4, 4, 16, dtype=np.float32).reshape(2, 8)
    (y,) = accc.runtime.load(accc.compile(model, tmp_path / "out").path).run(None, {"x": x})
    np.testing.assert_allclose(y, x / (1 + np.exp(-x)), 1e-5)


def test_a_shape_is_not_made_up(tmp_path):
    g = Graph()
    model = g.model(g.op("Reshape", g.input("x", [2, 8]), g.constant(np.array([4, 4]))))
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(accc.Error, match="cannot be made up"):
        accc.compile(model, tmp_path / "out", seed_weights=True)


@pytest.mark.parametrize(
    ("name", "start", "kind"),
    [
        ("model.onnx", b"\x1c\0\0\0TFL3", "TFLite"),
        ("model.bin", b"GGUF\3\0\0\0", "GGUF"),
        ("model.bin", b'\x10\0\0\0\0\0\0\0{"a":', "safetensors"),
        ("model.pt", b"\x80\x02\x8a", "pickle"),
        ("layers.yaml", b"- id: 0\n", "ZigZag"),
        ("saved_model.pb", b"\x08\x01", "TensorFlow"),
    ],
)
def test_another_format_is_named(name, start, kind, tmp_path):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(accc.Error, match=f"not an ONNX model: it is .*{kind}"):
        accc.compile(tmp_path / name, tmp_path / "out")
