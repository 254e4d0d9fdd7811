"""Random quantised graphs agree with onnxruntime within one step for each node."""

import numpy as np
import pytest
from quantised_graphs import Branches
from support import session_of
from targets import every_target

from accc.dialects.interpreter import interpret
from accc.driver.compile import Observer, compile_observed
from accc.tools.reference import reference


def assert_within_steps(graph, actual):
    expected = reference(graph.model, graph.feed, list(graph.outputs))
    for (name, nodes), got, wanted in zip(graph.outputs.items(), actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        steps = np.abs(got.astype(int) - wanted)
        assert steps.max() <= nodes, name
        assert steps.mean() < 0.1, name  # only values beside a tie differ


@every_target
@pytest.mark.parametrize("seed", range(2))
def test_on_every_target(seed, target, settings, tmp_path):
    graph = Branches(seed)
    session = session_of(graph.model, tmp_path, target, settings)
    assert_within_steps(graph, session.run(None, graph.feed))


@pytest.mark.parametrize("seed", range(2, 12))
def test_folded_epilogues(seed, tmp_path):
    graph, last = Branches(seed), []
    observer = Observer(after=lambda _, *program: last.append(program))
    settings = {"precision": ("float16", "float32")[seed % 2]}
    compile_observed(observer, graph.model, tmp_path / "out", "cuda", settings, emit="fused")
    assert_within_steps(graph, interpret(*last[-1], list(graph.feed.values())))


@pytest.mark.slow
@pytest.mark.parametrize("seed", (13, 15))
def test_opencl_without_an_instruction_for_bytes(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("accc.runtime.opencl.device._dot_products", lambda device: [])
    graph = Branches(seed)
    assert_within_steps(graph, session_of(graph.model, tmp_path, "opencl").run(None, graph.feed))
