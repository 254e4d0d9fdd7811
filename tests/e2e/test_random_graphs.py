"""Random graphs against onnxruntime."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_graphs import LAYERS, build, graphs
from targets import every_target

import accc
from accc.dialects.interpreter import interpret
from accc.frontend.onnx.importer import import_onnx


def examples(count):
    return settings(max_examples=count, suppress_health_check=list(HealthCheck))


def assert_matches(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-3, 1e-4 * max(abs(wanted).max(), 1), strict=True)


@pytest.mark.parametrize("name", LAYERS)
@examples(12)
@given(seed=st.integers(0, 2**32))
def test_one_op_with_random_attributes(name, seed):
    model, feed, expected = build(seed, [name])
    assert_matches(interpret(*import_onnx(model), list(feed.values())), expected)


@pytest.mark.slow
@every_target
@examples(4)
@given(graph=graphs())
def test_compiled_graph(target, settings, tmp_path, graph):
    model, feed, expected = build(*graph)
    program = accc.compile(model, tmp_path / "out", target, settings)
    assert_matches(accc.runtime.load(program.path).run(None, feed), expected)
