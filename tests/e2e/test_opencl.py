"""The `opencl` target, on whichever device is present: PoCL in CI."""

import json
import logging
import os
import re

import numpy as np
import pytest
from models import SMALL
from networks import Graph
from support import assert_close, assert_runs_right, command, inputs_for

import accc
from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.interpreter import interpret
from accc.dialects.looptree.config import CONFIG
from accc.dialects.text import from_text, new_context, to_text
from accc.dialects.weights import Weights
from accc.driver.tuning import bench, candidates
from accc.tools.reference import reference
from accc.tuning.history import Store

NAMES = ("method", "group_m", "group_n", "item_m", "item_n", "vector", "local", "unroll")
# None of them divides any size below.
CONFIGS = {
    "cpu": ("direct", 1, 1, 6, 16, 8, 0, 2),
    "cpu im2col": ("im2col", 2, 1, 3, 8, 4, 0, 4),
    "gpu": ("direct", 4, 8, 2, 4, 4, 8, 4),
    "gpu im2col": ("im2col", 8, 2, 4, 1, 1, 16, 1),
    "gpu without local memory": ("direct", 4, 8, 1, 2, 2, 0, 9),
}


@pytest.fixture(autouse=True)
def own_history(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCC_HISTORY", str(tmp_path / "history.sqlite"))


def ragged():
    g = Graph()
    x = g.input("x", [2, 6, 11, 9])
    w, b = g.parameter([22, 3, 3, 2]), g.parameter([22])
    x = g.op("Relu", g.op("Conv", x, w, b, group=2, pads=[1, 0, 1, 2], strides=[1, 2]))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    x = g.op("Reshape", x, g.constant([2, 22, 55]))
    return g.model(g.op("MatMul", x, g.op("Transpose", x, perm=[0, 2, 1])))


def convolution(channels=8):
    g = Graph()
    x = g.input("x", [1, channels, 12, 12])
    return g.model(g.op("Conv", x, g.parameter([16, channels, 3, 3]), name="conv"))


def configured(model, config, folder):
    """IR of the model in which every nest has this configuration."""
    accc.compile(model, folder, "opencl", emit="untiled")
    module = from_text(new_context(), (folder / "untiled.mlir").read_text())
    for op in module.walk():
        if isinstance(op, lt.NestOp):
            op.attributes[CONFIG] = program.to_attribute(config)
    (folder / "untiled.mlir").write_text(to_text(module))
    return folder / "untiled.mlir"


@pytest.mark.parametrize(
    "name", [x if x in ("cpu", "gpu") else pytest.param(x, marks=pytest.mark.slow) for x in CONFIGS]
)
def test_configurations_on_ragged_shapes(name, tmp_path):
    model, config = ragged(), dict(zip(NAMES, CONFIGS[name], strict=True))
    result = accc.compile(configured(model, config, tmp_path / "ir"), tmp_path / "out")
    assert_runs_right(result, model)
    assert any(x["op"] == "im2col" for x in result.report["layers"]) == ("im2col" in name)
    assert any(x["shared_bytes"] for x in result.report["layers"]) == bool(config["local"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "gpu without local memory"])
@pytest.mark.parametrize(
    ("signs", "channels"), [(("int8", "int8"), 6), (("uint8", "int8"), 8), (("uint8", "uint8"), 3)]
)
@pytest.mark.parametrize("instruction", [True, False])
def test_bytes_are_summed_exactly(name, signs, channels, instruction, tmp_path, monkeypatch):
    if not instruction:
        monkeypatch.setattr("accc.runtime.opencl.device._dot_products", lambda device: [])
    g, limits = Graph(), np.iinfo(signs[1])
    w = np.random.default_rng(0).integers(limits.min, limits.max + 1, (22, channels, 3, 2))
    operands = g.input("x", [2, channels, 11, 9], signs[0]), g.constant(w.astype(signs[1]))
    zero = g.constant(np.array(7, signs[0]))
    model = g.model(g.op("ConvInteger", *operands, zero, pads=[1, 0, 1, 2], strides=[1, 2]))
    text = configured(model, dict(zip(NAMES, CONFIGS[name], strict=True)), tmp_path / "ir")
    program = accc.compile(text, tmp_path / "out")
    assert any("sum_quads" in x.read_text() for x in program.path.glob("kernels/kernel_*.cl"))
    assert_runs_right(program, model, 0)


@pytest.mark.parametrize("name", ["cpu", "gpu im2col"])
def test_tiling_keeps_the_meaning(name, tmp_path):
    g = Graph()
    model = g.model(g.op("Conv", g.input("x", [1, 2, 4]), g.parameter([5, 2, 2]), pads=[1, 0]))
    config = dict(zip(NAMES, CONFIGS[name], strict=True))
    tiled = accc.compile(configured(model, config, tmp_path / "a"), tmp_path / "b", emit="looptree")
    module = from_text(new_context(), (tiled.path / "looptree.mlir").read_text())
    inputs = inputs_for(tiled.path)
    outputs = interpret(module, Weights.open(module, tiled.path), list(inputs.values()))
    assert_close(outputs, reference(model, inputs, [model.graph.output[0].name]))


@pytest.mark.parametrize(
    ("shape", "pads", "name"),
    [
        ([1, 16, 7, 5], [1, 1, 1, 1], "cpu"),
        pytest.param([2, 19, 4, 9], [0, 0, 0, 2], "gpu", marks=pytest.mark.slow),
    ],
)
def test_winograd_on_ragged_shapes(shape, pads, name, tmp_path):
    g = Graph()
    w, b = g.parameter([21, shape[1], 3, 3]), g.parameter([21])
    model = g.model(g.op("Relu", g.op("Conv", g.input("x", shape), w, b, pads=pads)))
    config = dict(zip(NAMES, CONFIGS[name], strict=True)) | {"method": "winograd"}
    result = accc.compile(configured(model, config, tmp_path / "ir"), tmp_path / "out")
    assert_runs_right(result, model, 1e-5)
    assert [x["op"] for x in result.report["layers"]][-3:] == ["winograd", "conv", "winograd"]
    assert result.report["macs"] == 9 * shape[1] * np.prod(result.report["layers"][-1]["shape"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "device"), list(zip(SMALL, ["cpu", "gpu"] * 99, strict=False)))
def test_small_models(name, device, tmp_path):
    """Kernels that are shaped for a GPU run on a CPU too."""
    model = SMALL[name]()
    tiled = accc.compile(model, tmp_path / "ir", "opencl", {"device": device}, emit="looptree")
    text = tiled.path / "looptree.mlir"
    text.write_text(text.read_text().replace(f'device = "{device}"', 'device = "auto"'))
    assert_runs_right(accc.compile(text, tmp_path / "out"), model)


def test_report_explains_the_method_by_filter_size(tmp_path):
    report = accc.compile(convolution(), tmp_path / "out", "opencl", {"device": "gpu"}).report
    assert report["layers"][-1]["config_origin"] == "model"
    assert re.search("3x3 filter.*input 6.2 times.*occupancy", report["layers"][-1]["reason"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"vector": 3}, "vector must be"),
        ({"tile": 3}, "no parameter"),
        ({"item_m": 0}, "from 1"),
        ({"method": "winograd"}, "16 channels"),
    ],
)
def test_bad_configuration(config, message, tmp_path):
    with pytest.raises(accc.Error, match=f"'conv'.*{message}"):
        accc.compile(configured(convolution(), config, tmp_path / "ir"), tmp_path / "out")


def test_missing_device(tmp_path):
    with pytest.raises(accc.Error, match="no OpenCL device matches 'abacus'") as caught:
        accc.compile(convolution(), tmp_path / "out", "opencl", {"device": "Abacus"})
    assert caught.value.exit_code == 3


def test_tune_needs_the_stage_that_it_acts_on(tmp_path):
    with pytest.raises(accc.Error, match="--tune acts on the stage 'looptree'"):
        accc.compile(convolution(), tmp_path / "out", "opencl", emit="fused", tune=1)


def test_damaged_history_stops_tuning_but_not_compiling(tmp_path, caplog):
    Store().path.write_text("notes" * 100)
    with caplog.at_level(logging.WARNING, "accc"):
        accc.compile(convolution(), tmp_path / "out", "opencl")
    assert "without your measurements" in caplog.text
    with pytest.raises(accc.Error, match="ACCC_HISTORY"):
        accc.compile(convolution(), tmp_path / "out", "opencl", tune=1)
    assert Store().path.read_text() == "notes" * 100


@pytest.mark.slow
def test_a_later_build_repeats_the_tuned_one(tmp_path):
    model, path = convolution(), tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    for _ in range(10):  # once, unless the machine is too busy to finish a candidate
        done = command(path, "-o", tmp_path / "a", "--target", "opencl", "--tune", 6, "--json")
        assert done.returncode == 0, done.stderr
        if (layer := json.loads(done.stdout)["layers"][-1])["config_origin"] == "measured":
            break
    trials = Store().records()[0].measurements
    assert [x.failure for x in trials] == [""] * layer["trials"]
    assert layer["config"] == min(trials, key=lambda x: x.seconds).config
    again = accc.compile(model, tmp_path / "b", "opencl")
    assert (again.path / "manifest.json").read_text() == (tmp_path / "a/manifest.json").read_text()
    assert_runs_right(again, model)


@pytest.mark.slow
def test_bad_candidates_are_survived(tmp_path, monkeypatch):
    from accc.backends.backend import Options, pipeline_for
    from accc.driver.source import open_source

    accc.compile(convolution(), tmp_path / "ir", "opencl", {"device": "cpu"}, emit="untiled")
    source = open_source(new_context(), tmp_path / "ir/untiled.mlir", None, {}, None, None)
    nests = [op for op in source.module.walk() if isinstance(op, lt.NestOp)]
    faults = {
        1: ("out_1[7] = 5;", "output is wrong"),
        2: ("for (long i = 0;; i += 1 << 20) ((volatile __global float*)out_1)[i] = 0;", "crashed"),
        3: ("for (;;) *(volatile __global float*)out_1 = 0;", "did not finish"),
        4: ("syntax error", "do not compile"),
    }

    class Sabotaged(bench.Bench):
        def _time(self, layer, build, deadline):
            if build.exception() is None:
                kernel = build.result() / "kernels" / "kernel_0.cl"
                number = int(build.result().name.rpartition("_")[2])
                fault = faults.get(number, ("",))[0]
                kernel.write_text(kernel.read_text().rstrip()[:-1] + fault + "}")
                self._run_limits[layer] = 3 if number == 3 else 120
            return super()._time(layer, build, deadline)

    monkeypatch.setattr(bench, "Bench", Sabotaged)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    tunable = pipeline_for(source.target, Options()).tuning
    with bench.open_bench(source.target, tunable, nests, source.weights) as measurer:
        outcomes = dict(measurer.measure([(0, {"vector": 1})] * 5 + [(0, {"vector": 3})]))
    for number, (_, message) in faults.items():
        assert message in outcomes[number - 1]
    assert outcomes[4] > 0
    assert "building it failed" in outcomes[5]


def test_what_agrees():
    x = np.array([1, -100, np.nan, np.inf], np.float32)
    assert candidates.agrees(x * 1.0001, x, "float32", 1e-3)
    assert not candidates.agrees(x + 1, x, "float32", 1e-3)
    assert not candidates.agrees(x[[2, 1, 2, 3]], x, "float32", 1e-3)
    assert not candidates.agrees(x[[0, 1, 0, 3]], x, "float32", 1e-3)
    assert not candidates.agrees(np.ones(9, np.uint8), np.zeros(9, np.uint8), "uint8", 1e-3)
