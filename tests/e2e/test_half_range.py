"""Values that float32 holds and float16 does not, inside models whose results float16 holds."""

import numpy as np
import pytest
from networks import Graph
from support import assert_close

import accc
from accc.tools.reference import reference

HALF = pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("npu", {"format": "float16", "effort": 0}),
        pytest.param("cuda", {"precision": "float16"}, marks=pytest.mark.gpu),
    ],
)


def assert_matches(model, x, folder, target, settings):
    session = accc.runtime.load(accc.compile(model, folder / "out", target, settings).path)
    expected = reference(model, {"x": x}, [model.graph.output[0].name])
    assert_close(session.run(None, {"x": x}), expected, 2e-3)


@HALF
@pytest.mark.parametrize("norm", ["layer", "root mean square"])
@pytest.mark.parametrize("row", [[0] * 15 + [3000], [0] * 16, [900, -900] * 8, [1e-4, 0] * 8])
def test_a_norm_takes_any_row(row, norm, target, settings, tmp_path):
    g = Graph()
    x = g.input("x", [2, 16])
    if norm == "layer":
        y = g.op("LayerNormalization", x, g.parameter([16], mean=1), epsilon=1e-12)
    else:
        square = g.op("Add", g.op("ReduceMean", g.op("Mul", x, x), axes=[1]), g.number(1e-12))
        y = g.op("Mul", x, g.op("Reciprocal", g.op("Sqrt", square)))
    values = np.random.default_rng(0).standard_normal((2, 16), np.float32)
    values[0] = row
    assert_matches(g.model(y), values, tmp_path, target, settings)


@HALF
def test_a_masks_large_constant_stays_finite(target, settings, tmp_path):
    g = Graph()
    penalties = g.constant(np.array([[-1e9, -2e9, -1e9, -3e9]], np.float32))
    model = g.model(g.op("Softmax", g.op("Mul", g.input("x", [1, 4]), penalties)))
    assert_matches(model, np.array([[0, 1, 0, 1]], np.float32), tmp_path, target, settings)
