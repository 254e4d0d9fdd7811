"""`accc eval`."""

import json

import numpy as np
import onnx
import pytest
import tutorial_files
from cluster import dask_cluster
from networks import Graph

import accc
from accc.cli.main import main
from accc.driver.workers import open_workers
from accc.tools import evaluate as evaluation
from accc.tools.evaluate import evaluate


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    tutorial_files.write(folder)
    model, data = folder / "model.onnx", folder / "data.npz"
    accc.compile(model, folder / "out", settings={"format": "int4"}, calibrate=data)
    return folder / "out", model, data


def run(capsys, folder, model, data, *options):
    words = ["eval", folder, "--model", model, "--data", data, "--json", *options]
    code = main(list(map(str, words)))
    return code, json.loads(capsys.readouterr().out)


def test_accuracy_is_that_of_the_session(files, capsys):
    data = np.load(files[2])
    (logits,) = accc.runtime.load(files[0]).run(None, {"image": data["image"][:50]})
    code, result = run(capsys, *files, "--limit", 50)
    assert (code, result["samples"], result["reference_accuracy"]) == (0, 50, 1)
    assert result["accuracy"] == np.mean(logits.argmax(1) == data["labels"][:50]) < 1
    assert result["accuracy_low"] < result["accuracy"] < result["accuracy_high"]
    assert main(["eval", str(files[0]), "--model", str(files[1]), "--data", str(files[2])]) == 0
    assert "top-5" in capsys.readouterr().out


@pytest.mark.slow
def test_workers_change_nothing(files, monkeypatch):
    monkeypatch.setattr(evaluation, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(evaluation, "_TASK_SAMPLES", 9)
    with open_workers() as workers:
        assert evaluate(*files, workers=workers) == evaluate(*files)


@pytest.mark.slow
def test_a_cluster_changes_nothing(files, tmp_path, capsys):
    with dask_cluster(tmp_path, 1) as (address, _):
        code, result = run(capsys, *files, "--cluster", address)
    local = evaluate(*files)
    assert code == 0 and {key: result[key] for key in local} == local


def test_a_last_batch_may_be_short(files, tmp_path):
    accc.compile(files[1], tmp_path / "out", shapes={"image": (5, 3, 16, 16)})
    result = evaluate(tmp_path / "out", *files[1:], limit=13)
    assert (result["samples"], result["accuracy"]) == (13, 1)
    assert result["relative_error"] < 1e-4


def test_perplexity_of_a_model_without_a_batch_axis(tmp_path):
    g = Graph()
    rows = g.op("Gather", g.parameter([7, 8]), g.input("ids", [5], "int64"))
    onnx.save(
        g.model(g.op("MatMul", rows, g.constant(np.zeros((8, 7), "f4")))), tmp_path / "m.onnx"
    )
    tokens = np.random.default_rng(0).integers(7, size=(4, 6))
    np.savez(tmp_path / "data.npz", ids=tokens[:, :-1], labels=tokens[:, 1:])
    accc.compile(tmp_path / "m.onnx", tmp_path / "out")
    result = evaluate(tmp_path / "out", tmp_path / "m.onnx", tmp_path / "data.npz")
    assert (result["perplexity"], result["reference_perplexity"]) == pytest.approx((7, 7))


def test_a_metric_of_ones_own(files, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "def hits(outputs, labels):\n"
        "    print('noise')\n"
        "    return np.mean(outputs[0].argmax(1) == np.floor(labels))\n"
    )
    _, result = run(capsys, *files, "--metric", tmp_path / "mine.py:hits")
    assert (result["metric"], result["reference_metric"]) == (result["accuracy"], 1)
    assert result["metric_low"] < result["metric"] < result["metric_high"]
    data = np.load(files[2])
    np.savez(tmp_path / "data.npz", image=data["image"], labels=data["labels"] + 0.5)
    _, other = run(capsys, *files[:2], tmp_path / "data.npz", "--metric", tmp_path / "mine.py:hits")
    assert other["metric"] == result["metric"] and "accuracy" not in other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--limit", "0"], "positive number of samples"),
        (["--metric", "mine.py"], "takes FILE.py:FUNCTION"),
        (["--metric", "none.py:f"], "does not exist"),
        (["--metric", "mine.py:scor"], "did you mean 'score'"),
        (["--metric", "mine.py:score"], "ZeroDivisionError"),
        (["--model", "none.onnx"], "cannot read the model"),
    ],
)
def test_bad_usage(options, message, files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def score(outputs, labels): return 1 / 0")
    code, result = run(capsys, *files, *options)
    assert code == 2 and message in result["error"]
