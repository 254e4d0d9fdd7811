"""The IR is the program: an edit changes what is emitted or is refused. Notes change nothing."""

import re

import pytest
from layers import Attention, pruned
from networks import Graph
from support import normal

import accc
from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.ops import LOOP_KINDS
from accc.dialects.text import from_text, new_context, to_text

pytestmark = pytest.mark.slow


def network(shape=(2, 32, 12, 12), filters=64, zeros=0, window=3):
    """A convolution with a residual."""
    g, weights = Graph(), normal(filters, shape[1], window, window) / 16
    x, w = g.input("x", shape), g.constant(pruned(weights, zeros) if zeros else weights)
    y = g.op("Conv", x, w, pads=[window // 2] * 4)
    y = g.op("Relu", g.op("Add", y, g.input("skip", [shape[0], filters, *shape[2:]])))
    return g.model(y)


def rows():
    g = Graph()
    return g.model(g.op("Softmax", g.input("x", [24, 256])))


def product():
    g = Graph()
    return g.model(g.layer_norm(g.linear(g.input("x", [48, 64]), "fc", 64, 128), "norm", 128))


HALF = {"precision": "float16", "arch": "sm_90a"}
CUDA = {
    "hopper": (network(), HALF),
    "persistent": (network((64, 64, 28, 28)), {"arch": "sm_90a"}),
    "rows": (rows(), HALF),
    "attention": (Attention(20, 8, 400, 32, causal=True).model("float16"), HALF),
    "staged": (network(), HALF | {"arch": "sm_80"}),
    "tiled": (network(zeros=0.9), {"sparse": "tiled", "arch": "sm_90a"}),
    "few rows": (network((2, 256, 1, 1), 64, 0.9, 1), {"sparse": "tiled", "arch": "sm_90a"}),
    "blocked": (network((4, 32, 12, 12), 32, 0.9), {"sparse": "blocked", "arch": "sm_90a"}),
}
SMALL_FLEXASR = {"global_buffer": "4KiB", "pe_weight_buffer": 1024, "trace_limit": 0}
SAMPLES = {
    **{
        f"cuda {name} {stage}": (model, "cuda", settings, stage)
        for name, (model, settings) in CUDA.items()
        for stage in ("looptree", "kernel")
    },
    "opencl gpu": (network(), "opencl", {"device": "gpu"}, "looptree"),
    "fpga": (network(), "fpga", {"design": "4x4x4"}, "looptree"),
    "mlir": (network(), "mlir", {"buffer": "8KiB"}, "looptree"),
    "npu looptree": (network(), "npu", {"buffer": "16KiB", "effort": 0}, "looptree"),
    "npu accel": (network(), "npu", {"buffer": "16KiB", "effort": 0}, "accel"),
    "vta": (product(), "vta", {"accumulator_buffer": "4KiB", "trace_limit": 0}, "accel"),
    "flexasr": (product(), "flexasr", SMALL_FLEXASR, "accel"),
    "hlscnn": (network(), "hlscnn", {"output_scratchpad": "2KiB", "trace_limit": 0}, "accel"),
}
# Any other attribute of a last stage's IR is a note for the report.
INPUTS_OF_EMITTERS = (
    *(program.TARGET, program.WEIGHTS, program.STAGE, program.INPUTS, program.OUTPUTS),
    *(program.HOST, program.INDEPENDENT),  # the C library cuts batches by that proof
)
LEVELS = ("banana", "registers", "shared", "scratchpad", "weights", "local")
LAYOUTS = ("banana", "row_major", "swizzle32", "swizzle128", "planes", "boxes")
NUMBERS = r"step|stages|banks|depth|at|pitch|stride|barriers|blocks|shared|registers|to|threads"


def edits(line):
    """Each edit of one line of IR."""

    def each(pattern, values):
        for found in re.finditer(pattern, line):
            for value in values(found[1]):
                if str(value) != found[1]:
                    yield line[: found.start(1)] + str(value) + line[found.end(1) :]

    def scaled(text):
        return {int(text) * 2 or 1024, int(text) // 2 or 1024}

    if not re.search(r"\b(looptree|cuda|accel)\.", line):
        return
    line, tail = re.fullmatch(r"(.*?)( attributes \{.*|)", line).groups()
    found = [
        *each(r"\.buffer .* in (\w+)", lambda _: LEVELS),
        *each(r" layout (\w+)", lambda _: LAYOUTS),
        *each(r"\.contract .* on (\w+)", lambda _: ("banana", "mma", "wgmma_tma")),
        *each(rf" (?:{NUMBERS}) (\d+)", scaled),
        *each(r'(?<=[" ])[a-z]:(\d+)', scaled),
    ]
    if "looptree.buffer" in line:
        found += [
            line.replace(" :", f" {x} :", 1) for x in ("circular", "banks 2") if x[:5] not in line
        ]
    if loop := re.search(r"looptree\.for \w+ step \d+( as \w+(?: stages \d+)?|)", line):
        own = (loop[1].split() + ["sequential"] * 2)[1]
        kinds = (f" as {kind}" for kind in LOOP_KINDS if kind != own)
        found += [line[: loop.start(1)] + kind + line[loop.end(1) :] for kind in kinds]
    yield from (x + tail for x in found)


def emitted(folder, text):
    (folder / "ir/edited.mlir").write_text(text)
    out = accc.compile(folder / "ir/edited.mlir", folder / "out").path
    notes = ("report.json", "report.html", "manifest.json")
    return {x: x.read_bytes() for x in out.rglob("*") if x.is_file() and x.name not in notes}


def differing_op(text, edited):
    modules = [from_text(new_context(), x) for x in (text, edited)]
    pairs = zip(modules[0].walk(), modules[1].walk(), strict=True)
    return next((old, new) for old, new in pairs if old.properties != new.properties)


def is_harmless(old, new):
    """The edits that rightly change nothing."""
    if isinstance(old, lt.ForOp):
        # A loop that runs once has no order, and no loop can fill more stages than it has steps.
        stages = [x.stages.data if x.stages else 0 for x in (old, new)]
        spare = old.step == new.step and old.kind == new.kind and min(stages) >= old.trips
        return old.trips == new.trips == 1 or spare
    # A circular buffer keeps the overlap of one tile with the next, and here there is none.
    if not isinstance(old, lt.StorageOp) or old.circular == new.circular:
        return False
    dim = old.loops[-1].dim.data if old.loops else None
    halo = any(dim in index.variables and len(index.terms) > 1 for index in old.indices)
    return not halo


@pytest.fixture(params=SAMPLES)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.setattr("accc.backends.cuda.pipeline.compile_plan", lambda *_: None)
    model, target, settings, stage = SAMPLES[request.param]
    accc.compile(model, tmp_path / "ir", target, settings, emit=stage)
    text = (tmp_path / f"ir/{stage}.mlir").read_text()
    return text, emitted(tmp_path, text)


def test_every_edit_takes_effect_or_is_refused(sample, tmp_path):
    (text, original), ignored, outcomes = sample, [], set()
    lines = text.split("\n")
    for number, line in enumerate(lines):
        for edit in edits(line):
            edited = "\n".join([*lines[:number], edit, *lines[number + 1 :]])
            try:
                same = emitted(tmp_path, edited) == original
            except accc.Error:
                outcomes.add("refused")
                continue
            outcomes.add("same" if same else "changed")
            if same and not is_harmless(*differing_op(text, edited)):
                ignored.append(f"{number}: {line.strip()[:90]} -> {edit.strip()[:90]}")
    assert not ignored, "\n".join(ignored)
    assert outcomes >= {"refused", "changed"}


def test_the_reports_notes_change_nothing(sample, tmp_path):
    text, original = sample
    module, removed = from_text(new_context(), text), 0
    for op in module.walk():
        for key in [
            x for x in op.attributes if x.startswith("accc.") and x not in INPUTS_OF_EMITTERS
        ]:
            del op.attributes[key]
            removed += 1
    assert removed
    assert emitted(tmp_path, to_text(module)) == original
