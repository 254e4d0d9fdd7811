"""Programs keep to what the real devices have."""

import json
import os

import numpy as np
import onnx
import pytest
from models import SMALL, conv
from networks import Graph
from support import assert_close, command, expected_of, normal

import accc
from accc.runtime.cuda.device import PresentGpu
from accc.runtime.cuda.session import _compile_arch
from accc.runtime.ila.traces import read_trace
from accc.targets.cuda import settings as cuda

ALU, MULTIPLY, SHIFT = 4, 4, 3


def traces(model, folder, target):
    program = accc.compile(model, folder / "out", target)
    return program, sorted((program.path / "traces").iterdir())


def test_vta_uses_no_multiply_no_long_shift_and_no_null_address(tmp_path):
    cases = [
        x
        for path in traces(SMALL["residual_block"](), tmp_path, "vta")[1]
        for x in read_trace(path)
    ]
    alu = [word for case in cases for word in case.words if word & 7 == ALU]
    assert MULTIPLY not in {word >> 108 & 7 for word in alu}
    shifts = {np.uint16(word >> 112).view(np.int16) for word in alu if word >> 108 & 7 == SHIFT}
    assert min(shifts) >= -15 and max(shifts) <= 15
    assert min(image.address for case in cases for image in case.before) >= 4096


@pytest.mark.parametrize(("channels", "size"), [(8, 6), (160, 30)], ids=["small", "large"])
def test_hlscnn_keeps_to_the_memory_map_of_its_master_branch(channels, size, tmp_path):
    g = Graph()
    model = g.model(conv(g, g.input("x", [1, channels, size, size]), channels, 2, [3, 3]))
    settings = {"weights": "fixed16.14", "activations": "fixed16.11:half_up"}
    program = accc.compile(model, tmp_path / "out", "hlscnn", settings)
    (path,) = (program.path / "traces").iterdir()
    commands = json.loads(path.read_text())["program fragment"]
    registers, scratchpads = range(0x32000000, 0x32000080), range(0x4000, 0x44000)
    for entry in commands:
        address = int(entry["addr"], 16)
        assert "is_vir" not in entry
        assert address in registers or address in scratchpads or 0x50000 <= address < 0x80000
    inputs = {"x": normal(1, channels, size, size)}
    assert_close(
        accc.runtime.load(program.path).run(None, inputs), expected_of(model, inputs), 0.01
    )


@pytest.mark.parametrize(
    ("gpu", "arch", "multiprocessors"),
    [
        (None, "sm_90a", 132),
        (PresentGpu(75, 40), "sm_90a", 132),
        (PresentGpu(86, 82), "sm_86", 82),
        (PresentGpu(90, 114), "sm_90a", 114),
    ],
)
def test_cuda_compiles_for_the_gpu_that_is_there(gpu, arch, multiprocessors, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "present_gpu", lambda: gpu)
    g = Graph()
    program = accc.compile(g.model(g.op("Relu", g.input("x", [8]))), tmp_path / "out", "cuda")
    target = json.loads((program.path / "manifest.json").read_text())["target"]
    assert (target["arch"], target["multiprocessors"]) == (arch, multiprocessors)


@pytest.mark.parametrize("kind", ["Softmax", "LayerNormalization"])
def test_the_bound_of_a_row_grows_with_its_length(kind, tmp_path):
    def bound(length):
        g = Graph()
        x = g.input("x", [8, length])
        y = g.op(kind, x) if kind == "Softmax" else g.layer_norm(x, "norm", length)
        return accc.compile(g.model(y), tmp_path / "out", "cuda").report["bound_seconds"]

    assert bound(4096) == pytest.approx(4 * bound(1024), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["residual_block", "attention"])
def test_opencl_keeps_within_a_small_work_group_limit(name, tmp_path):
    onnx.save(SMALL[name](), tmp_path / "m.onnx")
    options = {"cwd": tmp_path, "env": os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "4"}}
    assert command("m.onnx", "--target", "opencl", "-o", "out", **options).returncode == 0
    done = command("check", "out", "--model", "m.onnx", **options)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("arch", "capability", "advice"),
    [("sm_90a", 75, "--target opencl"), ("sm_100", 90, "arch=sm_90a"), ("sm_90a", 120, "sm_120")],
)
def test_the_advice_for_another_gpu_can_be_followed(arch, capability, advice):
    with pytest.raises(accc.Error, match=advice):
        _compile_arch(arch, capability)
