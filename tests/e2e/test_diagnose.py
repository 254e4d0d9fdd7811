"""`accc eval --diagnose` on `npu`."""

import json

import numpy as np
import onnx
import pytest
import tutorial_files
from models import SMALL
from networks import Graph
from support import inputs_for

import accc
from accc.cli.main import main
from accc.targets.numerics import NodeFormats
from accc.tools.diagnosis import diagnose as diagnosis
from accc.tools.diagnosis.diagnose import diagnose
from accc.tools.diagnosis.saving import destination, save
from accc.tools.evaluate import evaluate


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnose")
    tutorial_files.write(folder)
    return folder / "model.onnx", folder / "data.npz"


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(diagnosis, "_RANKING", (2, 4, 1e9))


@pytest.mark.parametrize(
    ("entry", "tensor", "symptom"),
    [
        ("conv2.weights=fixed8.2", "weights", "underflowed"),
        pytest.param("conv1.activations=fixed8.9", "output", "saturated", marks=pytest.mark.slow),
        pytest.param("conv3.accumulator=int12", "accumulator", "saturated", marks=pytest.mark.slow),
    ],
)
def test_a_planted_format_is_ranked_first(entry, tensor, symptom, files, tmp_path):
    settings = {"format": "int8", "formats": [entry]}
    accc.compile(files[0], tmp_path / "out", settings=settings, calibrate=files[1])
    result = diagnose(tmp_path / "out", *files, limit=8).result
    worst, second = result["tensors"][:2]
    assert result["layers"][0]["name"] == worst["layer"] == entry.partition(".")[0]
    assert (worst["tensor"], worst["format"]) == (tensor, entry.partition("=")[2])
    assert worst[symptom] > worst["count"] / 5
    assert worst["output_error"] > 5 * second["output_error"]


@pytest.mark.slow
def test_a_compile_reads_the_file_and_accuracy_returns(files, tmp_path, capsys, caplog):
    model, data = files
    accc.compile(model, tmp_path / "out", settings={"format": "int3"}, calibrate=data)
    words = ["eval", tmp_path / "out", "--model", model, "--data", data, "--diagnose", "--json"]
    assert main(list(map(str, words))) == 0
    result = json.loads(capsys.readouterr().out)
    proposal = result["diagnosis"]["proposal"]
    assert result["accuracy"] < 0.8 and proposal["restored"] and proposal["simulated"]
    assert proposal["bits"]["weights"] < 10 and proposal["bits"]["activations"] < 8
    assert proposal["settings"] == {"formats": str(tmp_path / "out" / "formats.toml")}
    accc.compile(model, tmp_path / "out", settings=proposal["settings"])
    assert "seeded" not in caplog.text  # the file has the scales
    again = evaluate(tmp_path / "out", model, data, limit=proposal["samples"])
    assert again == {key: proposal[key] for key in again} and again["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "inception",
        "alexnet_like",
        "attention",
        "data_movement",
        "lookup",
        "scalars_and_passthrough",
    ],
)
def test_any_float_model_gets_formats(name, tmp_path):
    onnx.save(SMALL[name](), model := tmp_path / "model.onnx")
    accc.compile(model, tmp_path / "out")
    feeds = [inputs_for(tmp_path / "out", seed) for seed in range(12)]
    np.savez(tmp_path / "data.npz", **{k: np.stack([x[k] for x in feeds]) for k in feeds[0]})
    result = diagnose(tmp_path / "out", model, tmp_path / "data.npz").result
    assert result["tensors"] == []
    assert result["proposal"]["restored"] and result["proposal"]["relative_error"] <= 0.05


def test_only_its_own_unedited_file_is_replaced(tmp_path):
    formats = NodeFormats({"weights": "int4"})
    save(formats, first := destination(None, tmp_path))
    assert destination(None, tmp_path) == destination(first, tmp_path) == first
    assert NodeFormats.read(first) == formats
    first.write_text(first.read_text().replace("int4", "int5"))
    assert destination(None, tmp_path).name == "formats-2.toml"
    with pytest.raises(accc.Error, match="not as accc wrote it"):
        destination(first, tmp_path)


def test_bad_usage(files, tmp_path, capsys):
    accc.compile(files[0], tmp_path / "out")
    words = ["eval", tmp_path / "out", "--model", files[0], "--data", files[1], "-o", files[0]]
    for extra, message in (([], "go with --diagnose"), (["--diagnose"], "is not as accc wrote it")):
        assert main([*map(str, words), *extra]) == 2
        assert message in capsys.readouterr().err


def test_an_image_of_bytes_keeps_enough_bits(tmp_path):
    """Any fine format holds it exactly, which must not pass for indifference to its format."""
    g = Graph()
    x = g.op("Cast", g.input("x", [1, 32], "uint8"), to=1, name="cast")
    onnx.save(g.model(g.op("MatMul", x, g.parameter([32, 8]))), model := tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).integers(256, size=(20, 32)))
    accc.compile(model, tmp_path / "out")
    proposal = diagnose(tmp_path / "out", model, tmp_path / "data.npz").result["proposal"]
    assert proposal["restored"] and max(proposal["bits"].values()) <= 8
