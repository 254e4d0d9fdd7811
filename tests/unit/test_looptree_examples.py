"""The lit examples do not only parse: they compute what they say."""

import numpy as np
import pytest
from support import ROOT

import accc
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights

EXAMPLES = ROOT / "tests" / "lit" / "examples"


def floats(*shape):
    return np.random.default_rng(len(shape)).integers(-5, 6, shape).astype(np.float32)


def evaluate(name, *inputs, edit=lambda text: text):
    module = from_text(new_context(), edit((EXAMPLES / f"{name}.mlir").read_text()))
    module.verify()
    return interpret(module, Weights(), inputs)[0]


def test_the_halo_loads_each_sample_once(tmp_path):
    samples, taps = floats(10), np.array([1, 2, -3], np.float32)
    expected = np.correlate(samples, taps, "same")
    np.testing.assert_array_equal(evaluate("halo", samples, taps), expected)
    session = accc.runtime.load(accc.compile(EXAMPLES / "halo.mlir", tmp_path / "out").path)
    np.testing.assert_array_equal(
        session.run(None, {"input0": samples, "input1": taps})[0], expected
    )
    assert session.counters["dram_read_bytes"] == samples.nbytes + taps.nbytes


def test_sparse_rows():
    pointers, columns = np.array([0, 2, 2, 5], np.int32), np.array([1, 5, 0, 2, 3], np.int32)
    values, dense, matrix = floats(5), floats(6, 2), np.zeros((3, 6), np.float32)
    matrix[[0, 0, 2, 2, 2], columns] = values
    np.testing.assert_array_equal(
        evaluate("sparse_row", pointers, columns, values, dense), matrix @ dense
    )


def test_the_systolic_pair():
    x, w = floats(3, 4), floats(4, 2)
    np.testing.assert_array_equal(evaluate("systolic_pair", x, w), x @ w)
    with pytest.raises(accc.Error, match="deadlocked"):
        evaluate(
            "systolic_pair", x, w, edit=lambda t: t.replace("looptree.send %first to %link", "")
        )


def test_carried_tiles():
    np.testing.assert_array_equal(evaluate("recurrence", floats(5, 2)), floats(5, 2).cumsum(0))
