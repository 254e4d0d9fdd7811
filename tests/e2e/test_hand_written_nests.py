"""`cuda` prints any nest op by op, and its last stage means what the one before it means."""

import re

import numpy as np
import pytest
from layers import Conv
from support import ROOT, assert_close, inputs_for, two_layers

import accc
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context
from accc.dialects.weights import Weights

ATTENTION = (ROOT / "tests/nests/attention.mlir").read_text()
RECURRENCE = (ROOT / "tests/lit/examples/recurrence.mlir").read_text()
NESTS = {
    "attention": ATTENTION,
    "attention on tensor cores": re.sub(r"(contract .*)", r"\1 on mma_3xtf32", ATTENTION),
    "attention in registers": ATTENTION.replace("in shared", "in registers")
    .replace("i step 32", "i step 2")
    .replace("like %k", "over [h, j, d]"),
    "two products": (ROOT / "tests/nests/two_products.mlir").read_text(),
    "recurrence on one thread": RECURRENCE,
    "recurrence in shared memory": RECURRENCE.replace("in registers", "in shared"),
    **{path.stem: path.read_text() for path in sorted(ROOT.glob("tests/nests/awkward/*.mlir"))},
}
every_nest = pytest.mark.parametrize("name", NESTS)


def meaning(path, inputs):
    module = from_text(new_context(), path.read_text())
    weights = Weights.open(module, path.parent)
    return interpret(module, weights, list(inputs.values()))


def compiled(text, folder, **options):
    (folder / "nest.mlir").write_text(text)
    return accc.compile(folder / "nest.mlir", folder / "out", "cuda", **options).path


def test_the_sample_is_attention(tmp_path):
    inputs = inputs_for(compiled(ATTENTION, tmp_path, emit="nn"))
    q, k, v = inputs.values()
    powers = np.exp(q @ k.transpose(0, 2, 1))
    assert_close(
        meaning(tmp_path / "nest.mlir", inputs), [powers / powers.sum(-1, keepdims=True) @ v]
    )


@every_nest
@pytest.mark.slow
def test_lowering_keeps_the_meaning(name, tmp_path):
    out = compiled(NESTS[name], tmp_path, emit="kernel")
    inputs = inputs_for(out)
    assert_close(
        meaning(out / "kernel.mlir", inputs), meaning(tmp_path / "nest.mlir", inputs), 1e-3
    )
    assert accc.compile(out / "kernel.mlir", tmp_path / "done").report["kernel_launches"] == 1


@pytest.mark.gpu
@every_nest
def test_the_gpu_agrees_with_the_interpreter(name, tmp_path):
    inputs = inputs_for(out := compiled(NESTS[name], tmp_path))
    actual, tolerance = (
        accc.runtime.load(out).run(None, inputs),
        1e-3 if "f16" in NESTS[name] else 1e-5,
    )
    assert_close(actual, meaning(tmp_path / "nest.mlir", inputs), tolerance)


@pytest.mark.parametrize("settings", [{}, {"arch": "sm_80"}, {"sparse": "blocked"}], ids=str)
@pytest.mark.slow
def test_roles_and_pipelines_keep_the_meaning(settings, tmp_path):
    model, paths = two_layers(Conv(16, 16, 6, 3, pad=1, zeros=0.8)), []
    for stage in ("looptree", "kernel"):
        options = {"arch": "sm_90a", "sparse": "never"} | settings
        paths.append(accc.compile(model, tmp_path / stage, "cuda", options, emit=stage).path)
    inputs = inputs_for(paths[0])
    before, after = (meaning(x / f"{x.name}.mlir", inputs) for x in paths)
    assert ("cuda.warps" in (paths[1] / "kernel.mlir").read_text()) == ("arch" not in settings)
    assert_close(after, before, 1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "%total = looptree.buffer over [h, i] in shared",
            "%total = looptree.buffer over [h, i] in l2",
            "no memory level 'l2'",
        ),
        ("into %scores\n", "into %scores on wgmma_tma\n", "accumulates once"),
        ("into %scores\n", "into %scores on mma\n", "float16 or bfloat16"),
        ("j step 32", "j step 32 as pipelined stages 2", "cannot carry"),
        ("i step 32", "i step 3200", "bytes of shared memory"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(old, new, message, tmp_path):
    with pytest.raises(accc.Error, match=message):
        compiled(ATTENTION.replace(old, new), tmp_path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/nests/racy/*.mlir")), ids=lambda x: x.stem)
def test_a_race_is_refused(path, tmp_path):
    with pytest.raises(accc.Error, match=r"same element|share an element"):
        compiled(path.read_text(), tmp_path)
