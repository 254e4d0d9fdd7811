"""`accc eval --diagnose` on VTA, FlexASR and HLSCNN."""

import numpy as np
import onnx
import pytest
import tutorial_files
from onnx import numpy_helper
from support import data_file

import accc
from accc.tools.diagnosis import diagnose as diagnosis
from accc.tools.diagnosis.diagnose import diagnose
from accc.tools.evaluate import evaluate

QUICK = {"trace_limit": 0, "effort": 0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnose")
    tutorial_files.write(folder)
    return folder / "model.onnx", folder / "data.npz"


def test_a_format_that_is_bad_for_one_layer_of_hlscnn_is_ranked_first(files, tmp_path):
    """The layers share their formats, so one gets weights that those cannot hold.

    In float the model is the same: conv1 is made smaller by the factor by which conv2 grows.
    """
    model = onnx.load(files[0])
    factors = {"conv1.weight": 1 / 32, "conv1.bias": 1 / 32, "conv2.weight": 32}
    for tensor in model.graph.initializer:
        if tensor.name in factors:
            scaled = numpy_helper.to_array(tensor) * np.float32(factors[tensor.name])
            tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
    onnx.save(model, planted := tmp_path / "planted.onnx")
    settings = {**QUICK, "weights": "fixed16.14", "activations": "fixed16.12"}
    accc.compile(planted, tmp_path / "out", "hlscnn", settings)

    result = diagnose(tmp_path / "out", planted, files[1], limit=8).result
    worst, second = result["tensors"][:2]
    assert (result["layers"][0]["name"], worst["layer"]) == ("conv2", "conv2")
    assert worst["tensor"] == "weights" and worst["saturated"] > worst["count"] / 5
    assert worst["output_error"] > 5 * second["output_error"]
    assert result["proposal"]["restored"] and result["proposal"]["simulated"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["vta", "flexasr", "hlscnn", "flexasr,hlscnn"])
def test_the_ranked_tensors_explain_the_simulated_error(target, files, tmp_path):
    accc.compile(files[0], tmp_path / "out", target, QUICK, calibrate=files[1])
    simulated = evaluate(tmp_path / "out", *files, limit=16)["relative_error"]
    result = diagnose(tmp_path / "out", *files, limit=16).result
    assert result["together_error"] == pytest.approx(simulated, rel=0.25)
    assert result["proposal"]["simulated"] == ("hlscnn" in target)
    assert result["proposal"]["relative_error"] < 0.2


@pytest.mark.slow
def test_the_case_study_on_a_few_images(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis, "_RANKING", (2, 2, 0))
    monkeypatch.setattr(diagnosis, "_HELD_OUT", 16)
    model = data_file("vision/resnet20_cifar10.onnx")
    data = data_file("vision/cifar10_test_2000.npz")
    accc.compile(model, tmp_path / "out", "hlscnn", QUICK)
    assert evaluate(tmp_path / "out", model, data, limit=20)["accuracy"] < 0.5
    result = diagnose(tmp_path / "out", model, data, limit=20).result
    assert {tensor["tensor"] for tensor in result["tensors"][:5]} == {"weights"}
    assert result["proposal"]["restored"] and result["proposal"]["accuracy"] >= 0.85
