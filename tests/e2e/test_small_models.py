"""Small models on every target, and in the interpreter after every pass."""

import pytest
from models import SMALL
from support import assert_close, assert_runs_right, inputs_for

import accc
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context, to_text
from accc.dialects.weights import Weights
from accc.driver.compile import Observer, compile_observed
from accc.tools.reference import reference

every_model = pytest.mark.parametrize("name", SMALL)

CUDA_VARIANTS = [
    ("sm_90a", "float32", 1e-5),
    ("sm_90a", "tf32", 5e-3),
    ("sm_90a", "float16", 1e-2),
    ("sm_90a", "bfloat16", 5e-2),
    ("sm_80", "float16", 1e-2),
]


@every_model
@pytest.mark.parametrize("buffer", ["1KiB", "6KiB", "512KiB"])
def test_npu(name, buffer, tmp_path):
    model = SMALL[name]()
    program = accc.compile(model, tmp_path / "out", settings={"buffer": buffer, "effort": 1})
    assert_runs_right(program, model)
    assert program.report["offloaded_macs"] == program.report["macs"]
    # That reason is given whenever the solvers' own count differs from that of the loops.
    assert "by hand" not in program.report["stop_reason"]


@every_model
@pytest.mark.parametrize(("format", "tolerance"), [("float16", 1e-2), ("bfloat16", 5e-2)])
@pytest.mark.slow
def test_npu_in_16_bits(name, format, tolerance, tmp_path):
    model = SMALL[name]()
    settings = {"buffer": "2KiB", "format": format, "effort": 1}
    program = accc.compile(model, tmp_path / "out", settings=settings)
    assert_runs_right(program, model, tolerance)
    assert "by hand" not in program.report["stop_reason"]


@every_model
def test_host_runs_what_the_accelerator_lacks(name, tmp_path):
    model = SMALL[name]()
    program = accc.compile(model, tmp_path / "out", settings={"ops": "pool,transpose"})
    assert_runs_right(program, model)
    assert program.report["offloaded_macs"] == 0
    for layer in program.report["layers"]:
        on_host = layer["op"] not in ("pool", "transpose")
        assert (layer["reason"] == f"the accelerator has no {layer['op']}") == on_host


@every_model
@pytest.mark.parametrize(
    ("target", "settings", "tolerance"),
    [
        ("npu", {"buffer": "4KiB", "effort": 1}, 1e-4),
        ("cuda", {}, 1e-4),
        ("cuda", {"precision": "float16"}, 1e-2),
    ],
)
@pytest.mark.slow
def test_every_pass_keeps_the_meaning(name, target, settings, tolerance, tmp_path):
    """For `cuda` this also compiles every kernel for sm_90a."""
    if target == "cuda":
        pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
    model, snapshots = SMALL[name](), []

    def after(step, module, weights):
        snapshots.append((step, to_text(module), Weights(weights.used_by(module))))

    program = compile_observed(Observer(after=after), model, tmp_path / "out", target, settings)
    inputs = inputs_for(program.path)
    expected = reference(model, inputs, [output.name for output in model.graph.output])
    assert len(snapshots) > 10
    for step, text, weights in {text: (step, text, w) for step, text, w in snapshots}.values():
        module = from_text(new_context(), text)
        module.verify()
        assert to_text(module) == text, step
        assert_close(interpret(module, weights, list(inputs.values())), expected, tolerance)


@every_model
@pytest.mark.parametrize(
    ("arch", "precision"), [("sm_90a", "tf32"), ("sm_90a", "bfloat16"), ("sm_80", "float16")]
)
@pytest.mark.slow
def test_cuda_compiles_without_a_gpu(name, arch, precision, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC is not installed")
    settings = {"arch": arch, "precision": precision}
    program = accc.compile(SMALL[name](), tmp_path / "out", "cuda", settings)
    assert all((program.path / layer["kernel"]).is_file() for layer in program.report["layers"])


@pytest.mark.gpu
@every_model
@pytest.mark.parametrize(("arch", "precision", "tolerance"), CUDA_VARIANTS)
def test_cuda(name, arch, precision, tolerance, tmp_path):
    model = SMALL[name]()
    program = accc.compile(model, tmp_path / "out", "cuda", {"arch": arch, "precision": precision})
    assert_runs_right(program, model, tolerance)
