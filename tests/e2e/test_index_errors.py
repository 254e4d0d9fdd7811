"""An index out of range is an error that names its node, on every target."""

import subprocess
from importlib import import_module

import numpy as np
import pytest
from networks import Graph
from support import assert_close, assert_runs_right, expected_of, session_of
from targets import every_target

import accc
from accc.runtime.artifact import read_weights

KINDS = {
    "Gather": lambda g, i: g.op("Gather", g.parameter([5, 4]), i, name="pick"),
    "GatherElements": lambda g, i: g.op("GatherElements", g.parameter([5, 1]), i, name="pick"),
    "GatherND": lambda g, i: g.op("GatherND", g.parameter([5, 4]), i, name="pick"),
    "ScatterND": lambda g, i: g.op(
        "ScatterND", g.parameter([5, 4]), i, g.parameter([3, 4]), name="pick"
    ),
}
GOOD, BAD = ({"i": np.int64([[1], [-5], [n]])} for n in (4, 5))


def model_of(kind):
    g = Graph()
    return g.model(g.op("Tanh", KINDS[kind](g, g.input("i", [3, 1], "int64"))))


def assert_refuses(session, model):
    for index in (5, -6, 2**32):
        with pytest.raises(accc.Error, match="pick"):
            session.run(None, {"i": np.int64([[0], [1], [index]])})
        assert_close(session.run(None, GOOD), expected_of(model, GOOD))


@every_target
@pytest.mark.parametrize("kind", KINDS)
def test_an_index_out_of_range(kind, target, settings, tmp_path):
    assert_refuses(session_of(model := model_of(kind), tmp_path, target, settings), model)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["auto", "portable"])
def test_on_an_fpga(device, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCC_FPGA_DEVICE", device)
    assert_refuses(session_of(model := model_of("Gather"), tmp_path, "fpga"), model)


@pytest.mark.gpu
def test_device_tensors_raise_it_at_the_next_wait(tmp_path):
    torch, session = import_module("torch"), session_of(model_of("Gather"), tmp_path, "cuda")
    session.run(None, {"i": torch.tensor(BAD["i"]).cuda()})
    with pytest.raises(accc.Error, match="pick"):
        session.synchronize()
    session.run(None, {"i": torch.tensor(GOOD["i"]).cuda()})
    session.synchronize()


@pytest.mark.gpu
def test_the_c_library_reports_it(tmp_path):
    accc.compile(model_of("Gather"), tmp_path / "out", "cuda")
    subprocess.run(["sh", "out/host/build.sh", "build"], cwd=tmp_path, check=True)
    for inputs, status in ((GOOD, 0), (BAD, 1)):
        inputs["i"].tofile(tmp_path / "i")
        words = ["build/example", "out", "i", "y"]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, "pick" in done.stderr) == (status, bool(status))


def test_indices_that_repeat_over_the_batch_are_stored_once(tmp_path):
    g, picks = Graph(), np.random.default_rng(0).integers(-9, 9, (6, 7))
    indices = g.op("Expand", g.constant(picks), g.constant(np.array([5, 4, 6, 7])))
    model = g.model(g.op("GatherElements", g.input("x", [5, 4, 6, 9]), indices, axis=3))
    assert_runs_right(program := accc.compile(model, tmp_path / "out"), model, 0)
    assert (
        sum(x.size for x in read_weights(program.path / "weights.safetensors").values())
        == picks.size
    )
