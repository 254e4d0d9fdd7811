"""The IR is the program: compilation resumes from its text, and edits to it take effect."""

import re
import shutil

import pytest
from models import SMALL, conv
from networks import Graph
from support import assert_runs_right

import accc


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


CUDA_EDITS = {
    "rows": set_step("m", 128, " as grid"),
    "columns": set_step("n", 16, " as grid"),
    "narrow_step": set_step("k", 16, " as pipelined"),
    "half_step": set_step("k", 32, " as pipelined"),
    "wide_step": set_step("k", 128, " as pipelined"),
    "split": lambda text: set_step("k", 40, " as grid")(text),
    "order": swap_loops("m", "n"),
    "no_pipeline": lambda text: re.sub(r" as pipelined stages \d+", "", text),
    "two_groups": both(
        set_step("n", 64, " as grid"), lambda t: t.replace("288] threads 128", "288] threads 256")
    ),
    "narrow_stores": set_step("n", 3, " as thread"),
    "mma_sync": lambda text: text.replace("on wgmma", "on mma"),
}
HALF = {"precision": "float16"}


@pytest.mark.parametrize("edit", CUDA_EDITS)
def test_an_edit_changes_the_cuda_source(edit, tmp_path):
    model = one_convolution()
    direct = accc.compile(model, tmp_path / "direct", "cuda", HALF)
    assert kernels(resume(tmp_path, model, "looptree", CUDA_EDITS[edit], "cuda", HALF)) != kernels(
        direct
    )


@pytest.mark.gpu
@pytest.mark.parametrize("edit", CUDA_EDITS)
def test_edited_cuda_stays_right(edit, tmp_path):
    model = one_convolution()
    assert_runs_right(
        resume(tmp_path, model, "looptree", CUDA_EDITS[edit], "cuda", HALF), model, 1e-2
    )


def test_a_tile_that_tensor_cores_cannot_do_is_refused(tmp_path):
    with pytest.raises(accc.Error, match="threads cannot share a 50 by"):
        resume(tmp_path, one_convolution(), "looptree", set_step("m", 50, " as grid"), "cuda", HALF)
