"""What needs upstream MLIR's Python bindings. `.ci/mlir-bindings` installs them, and runs this."""

import json

import numpy as np
import pytest
from linalg.produce import cnn
from mlir import ir
from models import SMALL
from support import ROOT, assert_close, assert_runs_right, command, data_file

import accc
from accc.tools.reference import reference


def test_resnet20(tmp_path):
    model = data_file("vision/resnet20_cifar10.onnx")
    accc.compile(model, tmp_path / "out", "mlir")
    result = command("check", tmp_path / "out", "--model", model, "--tolerance", "1e-4", "--json")
    assert json.loads(result.stdout)["passed"], result.stderr


@pytest.mark.parametrize("name", ["attention", "integers", "lookup", "scalars_and_passthrough"])
def test_small_models(name, tmp_path):
    model = SMALL[name]()
    assert_runs_right(accc.compile(model, tmp_path / "out", "mlir", {"buffer": "1KiB"}), model)


@pytest.mark.parametrize("target", ["npu", "mlir"])
def test_a_module_is_a_model(target, tmp_path):
    with ir.Context():
        module = ir.Module.parse((ROOT / "tests/linalg/cnn_torch_mlir.mlir").read_text())
    session = accc.runtime.load(accc.compile(module, tmp_path / "out", target).path)
    images, model = np.random.default_rng(0).normal(size=(3, 3, 12, 12)).astype("f4"), cnn("batch")
    expected = reference(model, {"image": images}, [model.graph.output[0].name])
    assert_close(session.run(None, {"input0": images}), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3x20xi8", "3x10x2xi8", "must take|cannot compile"),
        ("scf.for", "scf.four", "cannot compile"),
    ],
)
def test_a_broken_edit_is_refused(old, new, message, tmp_path):
    path = accc.compile(SMALL["integers"](), tmp_path / "out", "mlir").path / "model.mlir"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(accc.Error, match=message):
        accc.runtime.load(path.parent)
