"""One model of each kind of ordinary file, on every target."""

import deployed_cases
import networks
import numpy as np
import onnx
import pytest
from deployed_cases import tensors
from support import ROOT, assert_close, assert_counts_as_predicted, assert_runs_right
from targets import every_target

import accc
from accc.dialects.interpreter import interpret
from accc.driver.compile import Observer, compile_observed

CASES = ROOT / "tests" / "onnx_cases"
every_kind = pytest.mark.parametrize("kind", sorted(x.name for x in CASES.iterdir() if x.is_dir()))


def output_step(kind):
    graph = onnx.load(CASES / kind / "model.onnx").graph
    (scale,) = (x for x in graph.initializer if x.name == graph.node[-1].input[1])
    return onnx.numpy_helper.to_array(scale).item()


@every_kind
@every_target
def test_kind(kind, target, settings, tmp_path):
    program = accc.compile(CASES / kind / "model.onnx", tmp_path / "out", target, settings)
    expected = tensors(CASES / kind, "output")
    session = accc.runtime.load(program.path)
    actual = session.run(list(expected), tensors(CASES / kind, "input"))
    assert_counts_as_predicted(program.report, session)
    if kind in ("qdq", "qoperator"):
        for got, wanted in zip(actual, expected.values(), strict=True):
            np.testing.assert_allclose(got, wanted, 0, 1.001 * output_step(kind), strict=True)
    else:
        assert_close(actual, list(expected.values()), 5e-3 if kind == "fp16" else 1e-4)


@pytest.mark.slow
@every_kind
def test_kind_on_a_systolic_array(kind, tmp_path):
    test_kind(kind, "systolic", {"effort": 1}, tmp_path)


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize(
    ("machine", "tolerance"), [("eyeriss", 0.01), ("gemmini", 0.03), ("ethos-u55", 0.03)]
)
def test_kind_in_a_real_machine_s_own_format(kind, machine, tolerance, tmp_path):
    """It gives the bits of the whole tensors' integer computation, which are near the floats."""
    inputs, expected = (tensors(CASES / kind, stem) for stem in ("input", "output"))
    np.savez(data := tmp_path / "data.npz", **{name: x[None] for name, x in inputs.items()})
    untiled = []

    def after(name, module, weights):
        if name == "nn-quantize":
            untiled.extend(interpret(module, weights, list(inputs.values())))

    model, observer = CASES / kind / "model.onnx", Observer(after=after)
    program = compile_observed(observer, model, tmp_path / "out", machine, calibrate=data)
    session = accc.runtime.load(program.path)
    actual = session.run(list(expected), inputs)
    assert_counts_as_predicted(program.report, session)
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in untiled]
    assert_close(actual, list(expected.values()), tolerance)


@pytest.mark.slow
@every_kind
def test_kind_compiles_for_cuda(kind, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
    program = accc.compile(CASES / kind / "model.onnx", tmp_path / "out", "cuda")
    assert program.report["offloaded_macs"] == program.report["macs"]
    assert all((program.path / layer["kernel"]).is_file() for layer in program.report["layers"])


@pytest.mark.slow
def test_the_steps_of_a_recurrence_share_their_kernels(tmp_path):
    model = networks.lstm(steps=40, size=8, layers=1, words=10)
    program = accc.compile(model, tmp_path / "out", "opencl")
    assert_runs_right(program, model)
    assert len({layer["kernel"] for layer in program.report["layers"]}) < 16


@pytest.mark.slow
@pytest.mark.parametrize("kind", deployed_cases.KINDS)
@every_target
def test_deployed_kind(kind, target, settings, tmp_path):
    model, inputs, expected = deployed_cases.case(kind)
    assert_close(
        deployed_cases.results(model, inputs, tmp_path / "out", target, settings), expected
    )
