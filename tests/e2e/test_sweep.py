"""`accc sweep`, on the local cores and on a Dask cluster on loopback."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import tutorial_files
from cluster import dask_cluster, wait_until
from support import ROOT, command

import accc
from accc.cli.main import main

GRID = ("--set", "buffer=1,4KiB,8KiB,64KiB", "--set", "format=float32,int8", "--set", "effort=0")
EVALUATED = ("model.onnx", *GRID, "--data", "data.npz", "--limit", "16")


@pytest.fixture
def here(tmp_path, monkeypatch):
    tutorial_files.write(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The folder of an undisturbed sweep."""
    tutorial_files.write(folder := tmp_path_factory.mktemp("sweep"))
    result = command("sweep", *EVALUATED, "-o", "out", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "out"


def table(folder):
    path = folder / "sweep.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def on_one_core():
    """So the points end one by one. A background job's children would ignore interrupts."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def started(folder, *options):
    """A sweep that is under way: one of its points has succeeded."""
    words = [sys.executable, "-m", "accc", "sweep", *EVALUATED, "-o", folder, "--json", *options]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True, preexec_fn=on_one_core)
    wait_until(lambda: process.poll() is not None or any(not x["error"] for x in table(folder)))
    return process


@pytest.mark.slow
def test_the_table_has_every_combination(local, tmp_path):
    rows = {(row["buffer"], row["format"]): row for row in table(local)}
    assert len(rows) == 8
    assert [key[0] for key, row in rows.items() if row["status"] == "failed"] == ["1", "1"]
    assert "too small" in rows["1", "int8"]["error"]
    settings = {"buffer": "4KiB", "effort": 0}
    report = accc.compile(local.parent / "model.onnx", tmp_path / "out", settings=settings).report
    exact, narrow = rows["4KiB", "float32"], rows["4KiB", "int8"]
    assert (int(exact["dram_bytes"]), exact["accuracy"], exact["samples"]) == (
        report["dram_bytes"],
        "1.0",
        "16",
    )
    assert float(exact["relative_error"]) < 1e-4 < float(narrow["relative_error"]) < 0.2
    assert narrow["pareto"] == "true"
    assert (local / "pareto.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_an_interrupted_sweep_resumes(local, here):
    with started(here / "out") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    kept = sum(not row["error"] for row in table(here / "out"))
    resumed = json.loads(command("sweep", *EVALUATED, "-o", "out", "--json").stdout)["resumed"]
    assert 0 < kept <= resumed < 6
    assert table(here / "out") == table(local)


@pytest.mark.slow
def test_a_cluster_gives_the_same_table_even_if_a_worker_is_killed(local, here):
    with dask_cluster(here) as (address, workers):
        assert command("sweep", *EVALUATED, "-o", "whole", "--cluster", address).returncode == 0
        with started(here / "killed", "--cluster", address) as process:
            workers[0].kill()
            assert len(table(here / "killed")) < 8
            assert process.wait() == 0
    for name in ("whole", "killed"):
        assert (here / name / "sweep.csv").read_bytes() == (local / "sweep.csv").read_bytes()


@pytest.mark.slow
def test_a_cluster_gets_target_files_and_compiled_folders(here, capsys):
    def result(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out) | {"seconds": 0}

    shutil.copytree(ROOT / "examples/custom_target", here / "mine")
    accc.compile("model.onnx", "program", settings={"residency": "off"})
    evaluation = ("eval", "program", "--model", "model.onnx", "--data", "data.npz", "--limit", "8")
    sweep = ("sweep", "model.onnx", "--target", "mine/rowdot.toml,hlscnn", "--set", "effort=1")
    with dask_cluster(here, 1) as (address, _):
        assert result(*evaluation, "--cluster", address) == pytest.approx(result(*evaluation))
        remote = result(*sweep, "-o", "remote", "--cluster", address)
    assert remote["points"] == result(*sweep, "-o", "local")["points"]


@pytest.mark.slow
def test_what_resumes_and_what_is_left_alone(here, capsys):
    def sweep(*options, status=0):
        assert main(["sweep", "model.onnx", "-o", "out", "--json", *options]) == status
        return json.loads(capsys.readouterr().out)

    first = sweep("--set", "buffer=64KiB,=banana")
    assert (first["resumed"], first["failed"], table(here / "out")[1]["buffer"]) == (
        0,
        1,
        "'=banana",
    )
    wider = sweep("--set", "BUFFER=65536, 128KiB")
    assert (wider["resumed"], [x["pareto"] for x in wider["points"]]) == (1, [True, False])
    assert sweep("--set", "buffer=64KiB", "--shape", "image=1x3x8x8")["resumed"] == 0
    assert "did you mean 'buffer'" in sweep("--set", "bufer=1k", status=2)["error"]
    assert "cannot read" in sweep("--set", "buffer=1k", "--data", "no.npz", status=2)["error"]
    assert "every point failed" in sweep("--set", "buffer=1", status=2)["error"]
    (here / "out/sweep.csv").write_text("my notes")
    assert "would be lost" in sweep("--set", "buffer=64KiB", status=2)["error"]
    assert (here / "out/sweep.csv").read_text() == "my notes"


@pytest.mark.slow
def test_what_all_points_warn_of_is_said_once(here, capfd):
    (here / "a.csv").write_text("Layer,M,N,K\nlayer,8,8,8\n")
    assert main(["sweep", "a.csv", "--set", "format=int8", "--set", "array=4,8", "-o", "out"]) == 0
    said = capfd.readouterr().err
    assert said.count("the scales come from") == said.count("warning: the scales come from") == 1
    assert "warnings" not in table(here / "out")[0]


def test_several_models_on_nested_keys(here):
    for name, size in (("a.csv", 16), ("b.csv", 32)):
        (here / name).write_text(f"Layer,M,N,K\nlayer,{size},32,32\n")
    grid = "--set", "levels.local.size=8,4KiB,16MiB", "--set", "array=4,8"
    assert main(["sweep", "a.csv", "b.csv", *grid, "-o", "out"]) == 0
    rows = table(here / "out")
    assert [x["model"] for x in rows] == ["a.csv", "b.csv", "all"] * 6
    assert {x["status"] for x in rows[:6]} == {"failed"}
    a, b, both = rows[6:9]
    assert int(both["cycles"]) == int(a["cycles"]) + int(b["cycles"])
    assert both["area_mm2"] == a["area_mm2"]
    # A larger array is faster and takes more area. A level that is too large only costs.
    assert [x["pareto"] for x in rows[8::3]][:2] == ["true", "true"]
    assert float(rows[11]["area_mm2"]) > float(both["area_mm2"])
    assert float(rows[14]["joules"]) > 2 * float(both["joules"])
