"""What the tests share."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from networks import Graph

import accc
from accc.runtime.artifact import TensorSpec, read_manifest
from accc.runtime.data import random_inputs
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference

ROOT = Path(__file__).parent.parent


@cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def data_file(name):
    path = Path(os.environ.get("ACCC_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"no data: set ACCC_DATA to a folder with {name}")
    return path


def inputs_for(folder, seed=0):
    return random_inputs([TensorSpec.from_json(s) for s in read_manifest(folder)["inputs"]], seed)


def assert_close(actual, expected, tolerance=1e-4):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    assert max(map(relative_error, actual, expected)) <= tolerance


def assert_runs_right(program, model, tolerance=1e-4):
    """The program agrees with onnxruntime, and moves exactly the bytes that its report says."""
    session, inputs = accc.runtime.load(program.path), inputs_for(program.path)
    names = [spec.name for spec in session.get_outputs()]
    assert_close(session.run(None, inputs), reference(model, inputs, names), tolerance)
    report = program.report
    if "dram_bytes" in report:
        assert session.counters["dram_bytes"] == report["dram_bytes"]
        assert report["floor_bytes"] <= report["lower_bound_bytes"] <= report["dram_bytes"]
    assert_counts_as_predicted(report, session)
    return session


def assert_counts_as_predicted(report, session):
    """At each level of an `npu` machine."""
    for level in report.get("machine", {}).get("levels", ()):
        for key in ("read_bytes", "write_bytes"):
            assert session.counters[f"{level['name']}_{key}"] == level[key], level["name"]


def two_layers(conv):
    g = Graph()
    x = g.input("x", [conv.batch, conv.channels, conv.size, conv.size])
    for _ in range(2):
        x = g.op("Conv", x, g.constant(conv.weights()), pads=[conv.pad] * 4)
    return g.model(x)


def command(*arguments, **options):
    words = [sys.executable, "-m", "accc", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def session_of(model, folder, target="npu", settings=None, **options):
    return accc.runtime.load(accc.compile(model, folder / "out", target, settings, **options).path)


def expected_of(model, inputs):
    return reference(model, inputs, [output.name for output in model.graph.output])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
