"""One model of each kind of ordinary file, on every target."""

import networks
import numpy as np
import onnx
import pytest
from support import ROOT, assert_close, assert_runs_right, data_file
from targets import every_target

import accc

CASES = ROOT / "tests" / "onnx_cases"
every_kind = pytest.mark.parametrize("kind", sorted(x.name for x in CASES.iterdir() if x.is_dir()))


def tensors(kind, stem):
    paths = sorted((CASES / kind / "test_data_set_0").glob(f"{stem}_*.pb"))
    return {x.name: onnx.numpy_helper.to_array(x) for x in map(onnx.load_tensor, paths)}


def output_step(kind):
    graph = onnx.load(CASES / kind / "model.onnx").graph
    (scale,) = (x for x in graph.initializer if x.name == graph.node[-1].input[1])
    return onnx.numpy_helper.to_array(scale).item()


@every_kind
@every_target
def test_kind(kind, target, settings, tmp_path):
    program = accc.compile(CASES / kind / "model.onnx", tmp_path / "out", target, settings)
    expected = tensors(kind, "output")
    actual = accc.runtime.load(program.path).run(list(expected), tensors(kind, "input"))
    if kind in ("qdq", "qoperator"):
        for got, wanted in zip(actual, expected.values(), strict=True):
            np.testing.assert_allclose(got, wanted, 0, 1.001 * output_step(kind), strict=True)
    else:
        assert_close(actual, list(expected.values()), 5e-3 if kind == "fp16" else 1e-4)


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


DEPLOYED = (
    *("ms_attention", "ms_multi_head_attention", "ms_group_query_attention", "ms_rotary_embedding"),
    *("ms_embed_layer_norm", "ms_skip_simplified_layer_norm", "stft", "random_normal_like"),
    *("if_on_input", "slice_at_input", "masked_assign", "fixed_input"),
    *("linalg_dynamic_batch", "linalg_ext", "linalg_scf_if", "linalg_ctlz", "linalg_apply_scale"),
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DEPLOYED)
@every_target
def test_deployed_kind(kind, target, settings, tmp_path):
    folder = data_file(f"cases/{kind}")
    if (folder / "x.npy").exists():
        inputs, expected = ([np.load(folder / f"{x}.npy")] for x in ("x", "expected"))
    else:
        inputs, expected = (list(tensors(folder, x).values()) for x in ("input", "output"))
    model = min(folder.glob("model.*"))
    session = accc.runtime.load(accc.compile(model, tmp_path / "out", target, settings).path)
    feed = {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_close(session.run(None, feed), expected)
