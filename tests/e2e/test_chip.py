"""The target `chip`: its programs in the ILA, and on its Verilog."""

import ctypes
import json
import random
import re
import shutil
import subprocess
from dataclasses import replace

import networks
import numpy as np
import onnx
import pytest
from chip_layers import SMALL, random_layers
from models import conv
from support import ROOT, command, inputs_for

import accc
from accc.runtime.chip.bench import BASE, Bench, Dram
from accc.runtime.chip.runner import RtlSession
from accc.runtime.chip.verilog import MODULE, generate
from accc.runtime.errors import SimulationError
from accc.runtime.npu.hardware import COMMAND_BYTES
from accc.runtime.npu.isa import encoding
from accc.targets import load_target
from accc.targets.npu.rtl import design_of

DESIGN = design_of(load_target("chip", SMALL).settings)
SETTINGS = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    skip = pytest.mark.skipif(bool(missing), reason=f"no {missing}")
    return lambda test: pytest.mark.slow(skip(test))


def small_network():
    g = networks.Graph()
    x = g.op("Relu", conv(g, g.input("x", [1, 3, 6, 6]), 3, 6, [3, 3], pads=[1] * 4))
    x = g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    return g.model(conv(g, x, 6, 5, [1, 1]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("chip") / "out"
    accc.compile(small_network(), path, "chip", SMALL)
    return path


def test_the_chip_gives_the_bits_of_npu_and_leaves_the_rest_to_the_host(tmp_path):
    g = networks.Graph()
    x = g.op("Tanh", conv(g, g.input("x", [1, 4, 6, 6]), 4, 8, [3, 3]))
    model = g.model(g.op("Relu", conv(g, x, 8, 8, [3, 3], group=8)))
    quick = {"format": "int8", "effort": 0, "fusion": "off"}
    program = accc.compile(model, tmp_path / "chip", "chip", quick)
    accc.compile(model, tmp_path / "npu", "npu", quick)
    feed = inputs_for(tmp_path / "npu")
    found, wanted = (accc.runtime.load(tmp_path / x).run(None, feed) for x in ("chip", "npu"))
    assert np.array_equal(found, wanted)
    layers = program.report["layers"]
    assert [x["array_cycles"] > 0 for x in layers if x["op"] == "conv"] == [True, True]
    assert sum(x["reason"] == "the chip has no float32" for x in layers) == 1


@pytest.mark.parametrize(
    "word",
    [
        *("array=64x64", "lanes=32", "buffer=48KiB", "accumulator_buffer=0", "weight_buffer=8KiB"),
        *("bank=1", "burst=64", "dataflow=os", "preload=off", "format=float16", "weights=int4"),
        *("issue_cycles=4", "transfer_cycles=999", "accumulator=int64", "stalls=off"),
    ],
)
def test_what_cannot_be_built_is_refused_by_its_key(word):
    key, value = word.split("=")
    with pytest.raises(accc.Error, match=f"cannot be built with {key} = "):
        design_of(load_target("chip", {key: value}).settings)


def test_the_timeline_has_the_sizes_of_the_encoding():
    assert {unit: encoding.command_bytes(unit) for unit in encoding.COMMANDS} == COMMAND_BYTES


def test_without_verilator_the_error_says_how_to_get_it(folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(accc.Error, match="apt install verilator") as caught:
        RtlSession(folder)
    assert caught.value.exit_code == 3


@needs("verilator")
def test_the_commands_write_lint_and_run_the_design(folder, tmp_path):
    onnx.save(small_network(), model := tmp_path / "model.onnx")
    for _ in range(2):
        assert command("rtl", *SETTINGS, "-o", tmp_path).returncode == 0
    subprocess.run(["verilator", "--lint-only", verilog := tmp_path / f"{MODULE}.v"], check=True)
    verilog.write_text(verilog.read_text() + "// mine\n")
    assert "would be lost" in command("rtl", *SETTINGS, "-o", tmp_path).stderr
    checked = json.loads(command("check", folder, "--model", model, "--rtl", "--json").stdout)
    assert checked["passed"] and checked["counters"]["rtl_cycles"] > 0


@needs("verilator")
@pytest.mark.parametrize("seed", range(6))
def test_random_layers_under_random_stalls(seed, tmp_path):
    """The session itself compares each command with the ILA."""
    draw = random.Random(seed)
    settings = SMALL | {"effort": 0, "objective": draw.choice(["edp", "time", "traffic"])}
    program = accc.compile(random_layers(draw, 4), tmp_path / "out", "chip", settings)
    products = [x for x in program.report["layers"] if x["op"] in ("conv", "matmul")]
    assert all(x["array_cycles"] for x in products)
    cycles, feed = [], inputs_for(tmp_path / "out")
    for stalls in (0, draw.uniform(0.3, 0.8)):
        session = RtlSession(tmp_path / "out", stalls, seed)
        session.run(None, feed)
        cycles.append(session.counters["rtl_cycles"])
    assert cycles[1] > cycles[0] == pytest.approx(program.report["cycles"], rel=0.1)


@needs("verilator")
def test_a_planted_bug_is_caught_at_its_first_command(folder):
    verilog, count = re.subn(r"(weight_1_2 <= .*);", r"\1 | 9'd4;", generate(DESIGN))
    assert count == 1
    with pytest.raises(SimulationError, match=r"first differs from the ILA in .* the first_mac"):
        RtlSession(folder, verilog=verilog).run(None, inputs_for(folder))


@needs("verilator")
def test_a_hang_ends_in_an_error(folder):
    session = RtlSession(folder)
    ((step, launch),) = session.runner._launches.items()
    session.runner._launches[step] = replace(launch, lengths=[0, *launch.lengths[1:]])
    with pytest.raises(SimulationError, match=r"the chip hangs.*command 0, the load .* never ends"):
        session.run(None, inputs_for(folder))


def launched(folder):
    """The one launch, with the image before and after it."""
    session, plan = RtlSession(folder), json.loads((folder / "plan.json").read_text())
    before = []
    run = Bench.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bench, "run", lambda x, *rest: before.append(bytes(x.dram)) or run(x, *rest))
        session.run(None, inputs_for(folder))
    (launch,) = plan["chip"]["launches"]
    return launch, before[0], bytes(session.runner._bench.dram)


@needs("verilator")
def test_the_driver_runs_the_image(folder, tmp_path):
    _, before, after = launched(folder)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, folder / "driver.c", "-o", tmp_path / "driver.so"], check=True)
    driver, bench = ctypes.CDLL(str(tmp_path / "driver.so")), Bench(DESIGN, before, Dram(9, 1.5))
    ports = (
        ctypes.cast(x, ctypes.c_void_p)
        for x in (bench.library.bench_read, bench.library.bench_write)
    )
    chip = (ctypes.c_void_p * 4)(*ports, bench.handle, BASE)
    ok, bad_argument, _, busy = range(4)
    assert [driver.accc_start(chip, n) for n in (1, 0, 0)] == [bad_argument, ok, busy]
    assert driver.accc_wait(chip, 100_000) == ok and bytes(bench.dram) == after


@needs("verilator", "iverilog")
def test_the_ports_work_with_an_outside_model_of_axi(folder, tmp_path, monkeypatch):
    runner = pytest.importorskip("cocotb_tools.runner").get_runner("icarus")
    launch, before, after = launched(folder)
    (tmp_path / "before").write_bytes(before)
    (tmp_path / "launch").write_text(json.dumps(launch))
    (verilog := tmp_path / "chip.v").write_text(generate(DESIGN))
    monkeypatch.syspath_prepend(ROOT / "tests")
    runner.build(sources=[verilog], hdl_toplevel=MODULE, build_dir=tmp_path / "build")
    runner.test("axi_peer", MODULE, extra_env={"CHIP_CASE": str(tmp_path)})
    assert (tmp_path / "after").read_bytes() == after
