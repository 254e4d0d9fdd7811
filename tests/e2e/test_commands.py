"""The commands, and what they do to folders."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import SMALL, conv
from networks import Graph
from support import assert_runs_right, command, has_gpu

import accc
from accc.cli.main import main


@pytest.fixture
def model(tmp_path):
    g = Graph()
    y = conv(g, g.input("x", ["batch", 2, 6, 6]), 2, 4, [3, 3])
    onnx.save(g.model(g.op("Relu", y, name="y")), path := tmp_path / "my model.onnx")
    return path


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        return json.loads(out) if "--json" in arguments else out + err

    return call


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_compile_run_and_check(cli, model, tmp_path):
    out, saved = tmp_path / "out", tmp_path / "y.npz"
    report = cli(model, "-o", out, "--shape", "x=2x2x6x6", "--json")
    assert report == json.loads((out / "report.json").read_text())
    np.save(tmp_path / "x.npy", np.asfortranarray(np.ones((4, 2, 6, 6))))
    for _ in range(2):
        result = cli("run", out, "--input", f"x={tmp_path / 'x.npy'}", "-o", saved, "--json")
    assert result["counters"]["dram_bytes"] == 2 * report["dram_bytes"]
    assert np.load(saved)["y"].shape == (4, 4, 4, 4)
    assert cli("check", out, "--model", model, "--json")["passed"]
    assert "not as accc wrote it" in cli("run", out, "-o", tmp_path / "x.npy", status=2)


def test_the_summary_and_the_notes(cli, model, tmp_path):
    text = cli(model, "-o", tmp_path / "out", "--print-ir-after-all")
    for expected in (
        "conv0",
        "one tile",
        "1.000 times the floor",
        "is symbolic",
        "IR after nn-fuse",
    ):
        assert expected in text


def test_check_fails_on_another_model(cli, model, tmp_path):
    cli(model, "-o", tmp_path / "out")
    other = onnx.load(model)
    other.graph.node[-1].op_type = "Neg"
    onnx.save(other, model)
    assert "DIFFERS" in cli("check", tmp_path / "out", "--model", model, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "bufer=1k"], "did you mean 'buffer'?"),
        (["--set", "buffer=lots"], "such as 524288 or 512KiB"),
        (["--set", "buffer=16"], "the smallest that works is --set buffer=80"),
        (["--target", "cdua"], "did you mean 'cuda'?"),
        (["--shape", "image=1x2x6x6"], "no input 'image'"),
        (["--shape", "x=1x3x6x6"], "node 'conv0' (Conv): a filter [4, 2, 3, 3]"),
        (["--emit", "loops"], "no stage 'loops'"),
        (["--frobnicate"], "unrecognized arguments"),
    ],
)
def test_bad_input_leaves_the_folder_alone(cli, model, tmp_path, arguments, message):
    cli(model, "-o", tmp_path / "out")
    before = contents(tmp_path)
    assert message in cli(model, "-o", tmp_path / "out", *arguments, status=2)
    assert contents(tmp_path) == before


def test_the_smallest_buffer_that_is_named_works(model, tmp_path):
    assert_runs_right(accc.compile(model, tmp_path / "out", settings={"buffer": 80}), model)


def test_other_peoples_files_survive(cli, model, tmp_path):
    out = tmp_path / "out"
    cli(model, "-o", out, "--emit", "nn")
    (out / "notes").mkdir()
    (out / "notes" / "todo.txt").write_text("mine")
    (out / "nn.mlir").write_text("// edited")
    assert "would be lost" in cli(model, "-o", out, "--emit", "nn", status=2)
    cli(model, "-o", out)
    assert (out / "notes" / "todo.txt").read_text() == "mine"
    assert (out / "nn.mlir").read_text() == "// edited"
    assert "new or empty folder" in cli(model, "-o", out / "notes", status=2)


@pytest.mark.slow
def test_compiling_twice_gives_the_same_bytes(tmp_path):
    onnx.save(SMALL["inception"](), tmp_path / "model.onnx")
    for name in "ab":
        done = command(tmp_path / "model.onnx", "-o", tmp_path / name, "--set", "buffer=12k")
        assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_damaged_and_newer_folders_are_refused(cli, model, tmp_path):
    out = tmp_path / "out"
    cli(model, "-o", out)
    with (out / "weights.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x7f")
    assert "weights.safetensors has changed" in cli("run", out, status=2)
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    assert "upgrade accc" in cli("run", out, status=2)


def test_a_printed_target_is_a_target_file(cli, model, tmp_path):
    (tmp_path / "mine.toml").write_text(cli("targets", "npu").replace("512KiB", "1KiB"))
    report = cli(model, "-o", tmp_path / "out", "--target", tmp_path / "mine.toml", "--json")
    assert report["target"]["buffer"] == 1024
    assert "Conv" in cli("ops", "--json")["ops"]


def test_cuda_without_a_gpu_is_exit_code_3(cli, model, tmp_path):
    cli(model, "-o", tmp_path / "out", "--target", "cuda")
    assert ("time:" if has_gpu() else "GPU") in cli(
        "run", tmp_path / "out", status=0 if has_gpu() else 3
    )


def test_names_stay_text(tmp_path):
    name = 'é "<script>*/ \\\n#error \x1b[31m ??/'
    g = Graph()
    model = g.model(g.op("Relu", g.input(name + "in", [3]), name=name))
    accc.compile(model, tmp_path / "ir", emit="looptree")
    program = accc.compile(tmp_path / "ir" / "looptree.mlir", tmp_path / "npu")
    assert_runs_right(program, model)
    assert program.report["layers"][0]["name"] == name
    assert "<script>" not in (program.path / "report.html").read_text()
    kernel = accc.compile(model, tmp_path / "cuda", "cuda").path / "kernels" / "kernel_0.cu"
    assert kernel.read_text().splitlines()[1] == '#include "prelude.cuh"'


def test_a_moved_folder_runs_without_the_compilers_packages(model, tmp_path):
    accc.compile(model, tmp_path / "out", settings={"ops": "conv"})
    shutil.move(tmp_path / "out", tmp_path / "moved")
    script = """
import sys
sys.modules.update(dict.fromkeys("xdsl onnx onnxruntime ortools rich jinja2 ml_dtypes".split()))
import numpy, accc.runtime
print(accc.runtime.load(sys.argv[1]).run(["y"], {"x": numpy.ones((1, 2, 6, 6))})[0].shape)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "moved"], capture_output=True, text=True
    )
    assert done.stdout == "(1, 4, 4, 4)\n", done.stderr
