"""The `fpga` target: its channel design on Intel's emulator, and its portable form on PoCL."""

import json
import logging
import platform
import re
import subprocess
import sys
import tomllib

import networks
import numpy as np
import onnx
import pytest
from models import SMALL, conv
from networks import Graph
from support import ROOT, assert_close, assert_runs_right, command, data_file, inputs_for

import accc
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights
from accc.runtime.artifact import Artifact
from accc.runtime.errors import SimulationError
from accc.runtime.fpga import emulator, executor
from accc.runtime.fpga.image import stamp_of
from accc.runtime.opencl.device import all_devices
from accc.tools.reference import reference

CASES = ROOT / "tests" / "onnx_cases"
# Buffers so small that every layer has several ragged tiles in each direction.
TINY = "3x5x4-a12-b8-s6-v4"


def compiled(model, folder, design=TINY, **settings):
    return accc.compile(model, folder, "fpga", {"design": design, **settings})


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("ACCC_FPGA_DEVICE", "portable")


@pytest.fixture
def emulated(monkeypatch):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("wrong processor for Intel's emulator")
    if emulator.library() is None:
        pytest.skip("Intel's emulator is not installed")
    monkeypatch.setenv("ACCC_FPGA_DEVICE", "emulator")
    monkeypatch.setenv("ACCC_FPGA_TIMEOUT", "60")
    monkeypatch.setenv("CL_CONFIG_CHANNEL_DEPTH_EMULATION_MODE", "strict")


def little_network():
    """Padding, a stride, a depthwise layer, a residual, groups, a pool and a matrix product."""
    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", [1, 3, 9, 7]), 3, 12, [3, 3], pads=[1] * 4))
    y = conv(g, x, 12, 12, [3, 3], group=12, pads=[1] * 4)
    y = g.op("Relu", g.op("Add", conv(g, y, 12, 12, [1, 1]), x))
    y = conv(g, y, 12, 22, [3, 2], group=2, strides=[2, 1], pads=[0, 1, 1, 0])
    pooled = g.op("Flatten", g.op("GlobalAveragePool", y))
    return g.model(y, g.op("MatMul", pooled, g.parameter([22, 7])))


@pytest.fixture(scope="module")
def little(tmp_path_factory):
    model = little_network()
    return model, compiled(model, tmp_path_factory.mktemp("little") / "out")


def test_channel_design_on_the_emulator(little, emulated):
    model, program = little
    session = assert_runs_right(program, model)
    seen = []
    session.watch = lambda layer, result: seen.append((layer, result.size))
    session.run(None, inputs_for(program.path))
    assert seen == [(i, np.prod(x["shape"])) for i, x in enumerate(program.report["layers"])]


def test_falls_back_to_the_portable_form_and_says_so(little, monkeypatch, caplog):
    model, program = little
    monkeypatch.delenv("ACCC_FPGA_DEVICE", raising=False)
    monkeypatch.setattr(emulator, "library", lambda: None)
    with caplog.at_level(logging.WARNING, "accc"):
        assert_runs_right(program, model)
    assert "emulator is not installed, so the design's portable form runs" in caplog.text
    text = (program.path / "portable.cl").read_text()
    assert not re.search("intel|channel |__fpga|ivdep|max_global_work_dim|numbanks", text)


def test_portable_form_with_teams_and_little_local_memory(little, portable, monkeypatch):
    """What a GPU would do: several work-items to a group, and buffers in global memory."""
    model, program = little
    read = Artifact.json
    large = {"on_chip_bytes": 1 + max(device.local_mem_size for device in all_devices())}
    monkeypatch.setattr(Artifact, "json", lambda self, name: read(self, name) | large)
    monkeypatch.setattr(executor, "kind_of", lambda device: "gpu")
    assert_runs_right(program, model)


def test_oclgrind_counts_the_bytes_that_the_model_does(little):
    program = little[1]
    tool = ["oclgrind", "--inst-counts"]
    script = f"import accc.runtime as r, numpy as n; r.load({str(program.path)!r}).run(None, "
    script += "{'x': n.ones((1, 3, 9, 7))})"
    variables = ["env", "ACCC_FPGA_DEVICE=portable", "PYOPENCL_NO_CACHE=1"]
    done = subprocess.run(
        [*variables, *tool, sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and "Invalid" not in done.stderr, done.stderr
    counted = [
        sum(
            int(x.replace(",", ""))
            for x in re.findall(r"(?:load|store) global \(([\d,]+) bytes", part)
        )
        for part in done.stdout.split("Instructions executed for kernel")[1:]
    ]
    assert counted == [layer["traffic_bytes"] for layer in program.report["layers"]]


@pytest.mark.slow
def test_int8_is_exactly_what_the_interpreter_computes(tmp_path, emulated):
    model = little_network()
    accc.compile(
        model, tmp_path / "ir", "fpga", {"format": "int8", "design": "4x3x8"}, emit="fused"
    )
    program = accc.compile(tmp_path / "ir" / "fused.mlir", tmp_path / "out")
    assert "typedef char Operand" in (program.path / "design.cl").read_text()
    inputs = inputs_for(program.path)
    actual = accc.runtime.load(program.path).run(None, inputs)
    assert_close(actual, interpreted(tmp_path / "ir" / "fused.mlir", inputs), 0)
    assert_close(actual, expected(model, inputs), 0.1)


def expected(model, inputs):
    return reference(model, inputs, [x.name for x in model.graph.output])


def interpreted(path, inputs):
    module = from_text(new_context(), path.read_text())
    return interpret(module, Weights.open(module, path.parent), list(inputs.values()))


def one_product():
    g = Graph()
    return g.model(g.op("Gemm", g.input("x", [14, 12]), g.parameter([12, 9]), g.parameter([9])))


def test_the_looptree_is_the_program(tmp_path, portable):
    model, text = one_product(), tmp_path / "ir" / "looptree.mlir"
    accc.compile(model, tmp_path / "ir", "fpga", {"design": "2x3x4-a2-b2-s4"}, emit="looptree")
    before = accc.compile(text, tmp_path / "before")
    inputs = inputs_for(before.path)
    assert_close(interpreted(text, inputs), expected(model, inputs))

    original = text.read_text()
    step = re.search(r"m:(\d+)", before.report["layers"][0]["schedule"])[1]
    tiles = rf"for m step {step} as pipelined(?! {{\s+.* step 3 .*\s+.* as unit)"
    text.write_text(re.sub(tiles, "for m step 7 as pipelined", original, count=1))
    with pytest.raises(accc.Error, match="four tasks must agree"):
        accc.compile(text, tmp_path / "refused")
    text.write_text(re.sub(tiles, "for m step 7 as pipelined", original))
    after = accc.compile(text, tmp_path / "after")
    assert "m:7" in after.report["layers"][0]["schedule"]
    assert after.report["traffic_bytes"] < before.report["traffic_bytes"]
    assert_runs_right(after, model)


def test_every_point_of_the_front_can_be_picked(tmp_path):
    model = one_product()
    report = compiled(model, tmp_path / "best", "best").report
    designs = report["designs"]
    assert len(designs) > 2 and designs[0]["design"] == report["design"]
    assert [x["seconds"] for x in designs] == sorted(x["seconds"] for x in designs)
    assert "estimate" in report["basis"] and report["layers"][0]["limit"]
    for point in (designs[0], designs[-1]):
        picked = compiled(model, tmp_path / "other", point["design"]).report
        assert picked["seconds"] == pytest.approx(point["seconds"], abs=1e-9)
        assert picked["resources"]["DSPs"]["used"] == point["dsps"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dsps": 8}, "smallest design.* DSPs, and arria10 has 8 "),
        ({"ram_blocks": 300}, "smallest design.* RAM blocks"),
        ({"alms": 100000}, "smallest design.* ALMs"),
        ({"ddr_bank_size": 512, "design": "1x1x1"}, "bytes of DDR"),
        ({"design": "40x40x4"}, "the design 40x40x4.* DSPs"),
        ({"design": "4x4x3"}, "powers of two"),
        ({"design": "fastest"}, "an ID such as"),
        ({"board": "mine.toml"}, "as --target"),
        ({"reserved_dsps": 9999}, "only 1,518 dsps"),
        ({"constants": {"load_sn": 1}}, "did you mean 'load_ns'"),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises(accc.Error, match=message):
        accc.compile(one_product(), tmp_path / "out", "fpga", settings)


_BUILD = """
import sys, pathlib, pyopencl as cl
folder, context = pathlib.Path(sys.argv[1]), cl.Context(cl.get_platforms()[0].get_devices())
program = cl.Program(context, (folder / "design.cl").read_text()).build(["-w", sys.argv[2]])
(folder / "design.aocx").write_bytes(program.binaries[0])
"""


def test_a_built_image_is_loaded_by_both_hosts(tmp_path, emulated, caplog):
    """The emulator stands in for aoc, and builds an image with the options of `build.sh`."""
    model, driver = one_product(), emulator.library()
    program = compiled(model, folder := tmp_path / "out")
    (aoc := tmp_path / "aoc").write_text('#!/bin/sh\necho aoc "$@"\n')
    aoc.chmod(0o755)
    path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    line = subprocess.check_output(["sh", folder / "build.sh"], env=path, text=True).strip()
    assert line == program.report["aoc"] and "-board=pac_a10" in line
    stamp, variables = re.search(r"-DSTAMP=\w+", line)[0], emulator.environment(driver)
    subprocess.run(
        [sys.executable, "-c", _BUILD, folder, stamp], env=variables, check=True, timeout=60
    )
    with caplog.at_level(logging.WARNING, "accc"):
        assert_runs_right(program, model)
    assert "design.aocx runs on Intel's emulator" in caplog.text

    loader = [driver.with_name("libOpenCL.so.1"), f"-Wl,-rpath-link,{driver.parent}"]
    subprocess.run(
        ["cc", "-Wall", "-Werror", "host.c", *loader, "-o", "host"], cwd=folder, check=True
    )
    inputs = inputs_for(folder)
    inputs["x"].tofile(folder / "x.bin")
    variables |= {"OCL_ICD_FILENAMES": str(driver), "OCL_ICD_VENDORS": str(tmp_path)}
    variables["LD_LIBRARY_PATH"] = str(driver.parent)
    subprocess.run(["./host", "x.bin", "y.bin"], cwd=folder, env=variables, check=True, timeout=60)
    result = np.fromfile(folder / "y.bin", np.float32).reshape(14, 9)
    assert_close([result], expected(model, inputs))

    compiled(model, folder, "2x2x2")  # the image is the user's, so it stays
    assert stamp_of((folder / "design.cl").read_bytes()) not in stamp
    with pytest.raises(accc.Error, match="was not built from this folder's design"):
        accc.runtime.load(folder)


def test_a_deadlock_ends_in_an_error(tmp_path, emulated, monkeypatch):
    source = compiled(one_product(), tmp_path / "out").path / "design.cl"
    source.write_text(source.read_text().replace("i < words;", "i < words - 1;"))
    session = accc.runtime.load(source.parent)
    monkeypatch.setattr(session._runner, "_seconds", 0.3)
    with pytest.raises(SimulationError, match="on layer 0, and was stopped"):
        session.run(None, inputs_for(source.parent))


@pytest.mark.slow
def test_recalibration_learns_a_slower_board(tmp_path):
    onnx.save(model := one_product(), tmp_path / "model.onnx")

    def measure(design, target):
        report = accc.compile(model, tmp_path / "out", target, {"design": design}).report
        return [report["seconds"] * 1e3, report["clock_mhz"], report["resources"]["ALMs"]["used"]]

    constants = "constants = {clock_scale = 0.9, alms_scale = 1.3, launch_us = 25}"
    (real := tmp_path / "real.toml").write_text(f'backend = "fpga"\n{constants}\n')
    rows = [f"{x},{','.join(map(str, measure(x, real)))}" for x in ("1x1x1", "4x3x4", "7x9x16")]
    (tmp_path / "m.csv").write_text("\n".join(["design,time_ms,fmax_mhz,alms", *rows]))
    words = "recalibrate", "model.onnx", "m.csv", "--json", "-o"
    done = command(*words, "new.toml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all(x["after"] < 0.03 < x["before"] for x in json.loads(done.stdout)["errors"].values())
    assert "dsps_scale" not in tomllib.loads((tmp_path / "new.toml").read_text())["constants"]
    assert measure("5x5x8", tmp_path / "new.toml") == pytest.approx(measure("5x5x8", real), 0.05)
    assert command(*words, "new.toml", cwd=tmp_path).returncode == 0
    (new := tmp_path / "new.toml").write_text(new.read_text() + "# Measured in May.\n")
    for name in ("real.toml", "new.toml"):
        assert "not as accc wrote it" in command(*words, name, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("board", "flag"),
    [("stratix5", "-fp-relaxed"), ("arria10", "-fp-relaxed"), ("agilex7", "-ffp-reassociate")],
)
def test_the_build_script_has_the_flags_of_the_boards_sdk(board, flag, tmp_path):
    program = accc.compile(one_product(), tmp_path / "out", board, {"design": "2x2x2"})
    assert flag in (program.path / "build.sh").read_text().split()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention", "awkward_windows", "other_ranks"])
def test_small_models_on_the_emulator(name, tmp_path, emulated):
    model = SMALL[name]()
    assert_runs_right(compiled(model, tmp_path / "out"), model)


@pytest.mark.slow
def test_resnet20_on_the_emulator(tmp_path, emulated):
    model = data_file("vision/resnet20_cifar10.onnx")
    assert_runs_right(compiled(model, tmp_path / "out", "4x4x4"), model)


@pytest.mark.slow
def test_resnet18_in_the_portable_form(tmp_path, portable):
    model = networks.resnet(18)
    assert_runs_right(compiled(model, tmp_path / "out", "10x8x16"), model)


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted(x.name for x in CASES.iterdir() if x.is_dir()))
def test_onnx_cases_in_the_portable_form(case, tmp_path, portable):
    def recorded(stem):
        paths = sorted((CASES / case / "test_data_set_0").glob(f"{stem}_*.pb"))
        return {x.name: onnx.numpy_helper.to_array(x) for x in map(onnx.load_tensor, paths)}

    program, wanted = (
        compiled(CASES / case / "model.onnx", tmp_path / "out", TINY),
        recorded("output"),
    )
    actual = accc.runtime.load(program.path).run(list(wanted), recorded("input"))
    # A quantised result may be one step off.
    tolerance = {"fp16": 5e-3, "qdq": 2e-2, "qoperator": 2e-2}.get(case, 1e-4)
    assert_close(actual, list(wanted.values()), tolerance)
