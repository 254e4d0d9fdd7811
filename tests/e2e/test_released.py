"""What a release wrote opens whole."""

import csv
import json
import shutil

import numpy as np
import pytest
from support import ROOT, assert_close, command

import accc
from accc.targets import load_target
from accc.tuning import history

RELEASE = ROOT / "tests/released/33cfb68"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "stored")


def outputs(folder):
    session = accc.runtime.load(folder)
    return session.run(None, {session.get_inputs()[0].name: np.load(RELEASE / "input.npy")})


def recorded(name):
    return list(np.load(RELEASE / f"{name}.npz").values())


@pytest.mark.parametrize("name", ["npu", "npu_int8", "vta", "flexasr", "hlscnn"])
def test_a_simulated_folder_gives_what_it_gave(name):
    assert_close(outputs(RELEASE / name), recorded(name), 1e-6)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("opencl", marks=pytest.mark.slow),
        pytest.param("fpga", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_folder_of_kernels_runs(name):
    assert_close(outputs(RELEASE / name), recorded("npu"), 2e-3 if name == "cuda" else 1e-5)


def test_a_folder_has_no_proof_for_larger_batches():
    session, x = accc.runtime.load(RELEASE / "npu"), np.load(RELEASE / "input.npy")
    with pytest.raises(accc.Error, match="again"):
        session.run(None, {session.get_inputs()[0].name: np.concatenate([x, x])})


@pytest.mark.parametrize(
    ("source", "target", "like", "tolerance"),
    [
        ("ir_nn/nn.mlir", "npu", "npu", 1e-5),
        ("ir_npu/looptree.mlir", None, "npu", 1e-5),
        ("ir_accel/accel.mlir", None, "npu", 1e-5),
        ("ir_vta/accel.mlir", None, "vta", 1e-6),
    ],
)
def test_a_compile_resumes_from_emitted_ir(source, target, like, tolerance, tmp_path):
    program = accc.compile(RELEASE / source, tmp_path / "out", target)
    assert_close(outputs(program.path), recorded(like), tolerance)


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_cuda_ir_resumes(runs, tmp_path):
    program = accc.compile(RELEASE / "ir_cuda/looptree.mlir", tmp_path / "out")
    assert program.report["offloaded_macs"] == program.report["macs"]
    if runs:
        assert_close(outputs(program.path), recorded("npu"), 5e-3)


@pytest.mark.parametrize("name", ["npu", "vta", "cuda", "fpga", "mlir", "ir_nn"])
def test_a_folder_is_replaced_by_a_new_compile(name, stored):
    program = accc.compile(stored / "model.onnx", stored / name, settings={"effort": 0})
    listed = json.loads((program.path / "manifest.json").read_text())["files"]
    present = {x.relative_to(program.path).as_posix() for x in program.path.rglob("*")}
    assert present == {"manifest.json", *listed}


@pytest.mark.parametrize("name", ["npu", "cuda", "fpga"])
def test_a_target_file(name):
    assert load_target(RELEASE / f"{name}.toml").backend == load_target(name).backend


def test_a_formats_file(stored):
    done = command("model.onnx", "--set", "formats=formats.toml", "-o", "out", cwd=stored)
    assert done.returncode == 0, done.stderr


def test_a_history_and_its_export(stored):
    records = history.read(stored / "history.sqlite")
    assert records == history.read(stored / "history.json") != []
    exported = json.loads((stored / "history.json").read_text())
    assert sum(len(x.measurements) for x in records) == sum(
        len(x["measurements"]) for x in exported["tasks"]
    )


@pytest.mark.slow
def test_a_sweep_is_taken_up(stored):
    def traffic():
        rows = csv.DictReader((stored / "sweep/sweep.csv").read_text().splitlines())
        return {row["buffer"]: row["floor_bytes"] for row in rows}

    def points():
        return json.loads((stored / "sweep/sweep.json").read_text())["points"]

    before, recorded_points = traffic(), points()
    done = command("sweep", "model.onnx", "--set", "buffer=4KiB,64KiB", "-o", "sweep", cwd=stored)
    assert done.returncode == 0, done.stderr
    assert traffic() == before
    # The release's points were for another objective, so they stay beside the new ones.
    assert points() == points() | recorded_points and len(points()) == 4


@pytest.mark.slow
def test_a_pruning_run_resumes_and_serves_as_history(stored):
    def prune(*options):
        done = command("prune", "model.onnx", "--data", "data.npz", *options, "--json", cwd=stored)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert prune("--macs", "0.7", "--episodes", "6", "-o", "light.onnx")["resumed_episodes"] == 6
    later = prune("--macs", "0.5", "--episodes", "2", "--history", "light.runs", "-o", "b.onnx")
    assert later["history"] == ["light.runs/ddd3e3dfff70"]
