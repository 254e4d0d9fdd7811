"""The IR is the program: compilation resumes from its text, and edits to it take effect."""

import re
import shutil

import pytest
from layers import Conv
from models import SMALL, conv
from networks import Graph
from support import assert_runs_right

import accc
from accc.passes.cuda import families
from accc.passes.cuda.family import Candidate


def one_convolution():
    g = Graph()
    x = conv(g, g.input("x", [1, 32, 18, 18]), 32, 48, [3, 3], pads=[1] * 4)
    return g.model(g.op("Relu", x))


def resume(tmp_path, model, stage, edit=None, target="npu", settings=None):
    """Compile from a copy of the emitted text and weights, with nothing else beside them."""
    emitted = accc.compile(model, tmp_path / "emitted", target, settings, emit=stage).path
    (tmp_path / "copy").mkdir(exist_ok=True)
    shutil.copy(emitted / "weights.safetensors", tmp_path / "copy")
    text = (emitted / f"{stage}.mlir").read_text()
    if edit:
        assert edit(text) != text
    (tmp_path / "copy" / "program.mlir").write_text(edit(text) if edit else text)
    shutil.rmtree(emitted)
    return accc.compile(tmp_path / "copy" / "program.mlir", tmp_path / "resumed")


def set_step(dim, step, suffix=""):
    pattern = rf"(looptree.for {dim} step )\d+({suffix})"
    return lambda text: re.sub(pattern, rf"\g<1>{step}\2", text, count=1)


def swap_loops(first, second):
    def edit(text):
        lines = text.split("\n")
        i, j = (
            next(n for n, x in enumerate(lines) if f"looptree.for {d} " in x)
            for d in (first, second)
        )
        lines[i], lines[j] = lines[j], lines[i]
        return "\n".join(lines)

    return edit


def enlarge_buffer(text):
    return text.replace("buffer = 16384", "buffer = 131072")


def kernels(program):
    return [(program.path / layer["kernel"]).read_text() for layer in program.report["layers"]]


@pytest.mark.parametrize("stage", ["nn", "fused", "untiled", "looptree", "accel"])
@pytest.mark.slow
def test_npu_resumes_to_the_same_program(stage, tmp_path):
    model, settings = SMALL["residual_block"](), {"buffer": "8KiB", "effort": 1}
    direct = accc.compile(model, tmp_path / "direct", settings=settings)
    resumed = resume(tmp_path, model, stage, settings=settings)
    assert resumed.report == direct.report
    assert_runs_right(resumed, model)


@pytest.mark.parametrize("stage", ["nn", "fused", "untiled", "looptree"])
def test_cuda_resumes_to_the_same_kernels(stage, tmp_path):
    model, settings = SMALL["deep_reduction"](), {"precision": "float16"}
    direct = accc.compile(model, tmp_path / "direct", "cuda", settings)
    assert kernels(resume(tmp_path, model, stage, None, "cuda", settings)) == kernels(direct)


def test_only_the_first_stage_can_change_its_target(tmp_path):
    model = one_convolution()
    for stage in ("nn", "looptree"):
        accc.compile(model, tmp_path / stage, emit=stage)
    program = accc.compile(tmp_path / "nn/nn.mlir", tmp_path / "out", settings={"buffer": "4k"})
    assert program.report["target"]["buffer"] == 4096
    with pytest.raises(accc.Error, match="already lowered"):
        accc.compile(tmp_path / "looptree/looptree.mlir", tmp_path / "out", "cuda")


SMALL_BUFFER = {"buffer": "16KiB"}


def test_a_tile_size_changes_the_traffic(tmp_path):
    model = one_convolution()
    direct = accc.compile(model, tmp_path / "direct", settings=SMALL_BUFFER).report
    outermost = direct["layers"][0]["schedule"].partition(":")[0]
    edited = resume(tmp_path, model, "looptree", set_step(outermost, 5), settings=SMALL_BUFFER)
    assert edited.report["dram_bytes"] > direct["dram_bytes"]
    assert (direct["status"], edited.report["status"]) == ("optimal", "feasible")
    assert_runs_right(edited, model)


def test_a_loop_order_changes_the_traffic(tmp_path):
    model = one_convolution()
    direct = accc.compile(model, tmp_path / "direct", settings=SMALL_BUFFER).report
    edit = both(swap_loops("c", "p"), enlarge_buffer)
    edited = resume(tmp_path, model, "looptree", edit, settings=SMALL_BUFFER)
    assert edited.report["dram_bytes"] > direct["dram_bytes"]
    assert_runs_right(edited, model)


def test_partial_sums_spill_when_the_channels_go_outermost(tmp_path):
    edit = both(both(swap_loops("k", "c"), set_step("c", 12)), enlarge_buffer)
    model = one_convolution()
    edited = resume(tmp_path, model, "looptree", edit, settings=SMALL_BUFFER)
    session = assert_runs_right(edited, model)
    assert session.counters["dram_write_bytes"] == 3 * 48 * 18 * 18 * 4  # two spills and the result


def test_an_edit_that_does_not_fit_is_refused(tmp_path):
    def remove_tiling(text):
        return re.sub(r"step \d+", "step 99", text)

    with pytest.raises(accc.Error, match=r"take \d+ bytes, and 16384 are free; use smaller tiles"):
        resume(tmp_path, one_convolution(), "looptree", remove_tiling, settings=SMALL_BUFFER)


def both(first, second):
    return lambda text: second(first(text))


def threads(count):
    return lambda text: re.sub(r"(k = \d+\] threads )\d+", rf"\g<1>{count}", text)


def no_pipeline(text):
    return re.sub(r" as pipelined stages \d+", "", text)


TILE = {"rows": 64, "columns": 32, "depth": 32, "stages": 3}
CONFIGS = {
    "staged": TILE | {"unit": "wgmma", "depth": 64, "span": 128},
    "hopper": TILE | {"unit": "wgmma_tma", "groups": 1, "taps": 9, "span": 32, "resident": 1},
    "blocked": TILE | {"depth": 8, "resident": 1, "copiers": 1},
    "tiled": {"rows": 64, "columns": 16, "depth": 8, "span": 16, "warps": 4},
    "few_rows": {"rows": 4, "columns": 16, "depth": 32, "team": 8},
}
CUDA_EDITS = {
    "staged rows": set_step("m", 128, " as grid"),
    "staged columns": set_step("n", 16, " as grid"),
    "staged narrow step": set_step("k", 16, " as pipelined"),
    "staged wide step": set_step("k", 128, " as pipelined"),
    "staged split": set_step("k", 40, " as grid"),
    "staged order": swap_loops("m", "n"),
    "staged no pipeline": no_pipeline,
    "staged two groups": both(set_step("n", 64, " as grid"), threads(256)),
    "staged narrow stores": set_step("n", 3, " as thread"),
    "staged mma": lambda text: text.replace("on wgmma", "on mma"),
    "hopper rows": set_step("m", 128, " as grid"),
    "hopper step": set_step("k", 16, " as pipelined"),
    "hopper order": swap_loops("m", "n"),
    "hopper two groups": both(set_step("m", 128, " as grid"), threads(256)),
    "hopper narrow stores": set_step("n", 4, " as thread"),
    "blocked columns": set_step("n", 20, " as grid"),
    "blocked rows": set_step("m", 32, " as grid"),
    "blocked no pipeline": no_pipeline,
    "tiled columns": set_step("n", 7, " as grid"),
    "tiled step": set_step("k", 4, " as pipelined"),
    "tiled no pipeline": no_pipeline,
    "few_rows rows": set_step("m", 8, " as grid"),
    "few_rows teams": set_step("n", 4, " as grid"),
    "few_rows steps": set_step("k", 12, ""),
}


def on_cuda(kernel, edit, tmp_path, monkeypatch):
    """The model and its program, from the edited text of one configuration of a kernel."""
    listed, config = families.candidates, {"kernel": kernel} | CONFIGS[kernel]
    monkeypatch.setattr(
        families,
        "candidates",
        lambda operator, *rest: (
            [Candidate(config, 1)] if operator.inputs else listed(operator, *rest)
        ),
    )
    sparse = {"tiled": "tiled", "few_rows": "tiled", "blocked": "blocked"}.get(kernel)
    model = Conv(32, 48, 18, 3, pad=1, zeros=0.9 if sparse else 0).model(epilogue=True)
    settings = {"sparse": sparse} if sparse else {"precision": "float16"}
    return model, resume(tmp_path, model, "looptree", edit, "cuda", settings)


@pytest.mark.parametrize("name", CUDA_EDITS)
@pytest.mark.slow
def test_an_edit_changes_the_cuda_source(name, tmp_path, monkeypatch):
    before, after = (
        kernels(on_cuda(name.split()[0], edit, tmp_path, monkeypatch)[1])
        for edit in (None, CUDA_EDITS[name])
    )
    assert before != after


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUDA_EDITS)
def test_edited_cuda_stays_right(name, tmp_path, monkeypatch):
    model, program = on_cuda(name.split()[0], CUDA_EDITS[name], tmp_path, monkeypatch)
    assert_runs_right(program, model, 3e-3)


@pytest.mark.parametrize(
    ("kernel", "edit", "message"),
    [
        ("staged", set_step("m", 50, " as grid"), "threads cannot share a 50 by"),
        ("hopper", set_step("m", 50, " as grid"), "threads cannot share a 50 by"),
        ("hopper", set_step("k", 24, " as pipelined"), "32, 64 or 128 bytes, not 48"),
        ("hopper", no_pipeline, "at least 2 stages"),
        ("hopper", set_step("n", 3, " as thread"), "by 2, 4, 8 or 16"),
        ("blocked", set_step("m", 96, " as grid"), "a warp or more that copies"),
        ("tiled", set_step("m", 50, " as grid"), "whole warps"),
        ("few_rows", set_step("m", 3, " as grid"), "1, 2, 4, 8 or 16 rows"),
        ("few_rows", set_step("n", 2, " as grid"), "a power of two of their lanes"),
    ],
)
def test_a_tile_that_a_kernel_cannot_do_is_refused(kernel, edit, message, tmp_path, monkeypatch):
    with pytest.raises(accc.Error, match=message):
        on_cuda(kernel, edit, tmp_path, monkeypatch)
