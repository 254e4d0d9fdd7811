"""Untuned choices among the kinds of kernel, where they depend on the copies that they cause."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from layers import Conv, pruned
from networks import Graph
from support import assert_runs_right

import accc
from accc.dialects import program
from accc.passes.cuda import choose_sparse, families, hopper
from accc.passes.cuda.family import Candidate
from accc.passes.cuda.shared_inputs import CHUNKS, PLANES, Reader, SharedInput, fastest_together
from accc.targets.cuda.notes import SPARSITY, kind_of

LAYOUTS = {"dense": CHUNKS, "tiled": PLANES, "blocked": None}


def total(kinds, readers, shared):
    wanted = {*shared.wanted, *map(LAYOUTS.get, kinds)}
    copy = shared.copy_cycles * (PLANES in wanted and CHUNKS in wanted)
    return copy + sum(x.cycles[kind] for x, kind in zip(readers, kinds, strict=True))


def test_the_joint_choice_is_the_best_of_all():
    random = np.random.default_rng(0)
    for _ in range(300):
        fixed = {x for x in (PLANES, CHUNKS) if random.random() < 0.2}
        shared, readers = SharedInput(int(random.integers(12)), fixed), []
        for _ in range(random.integers(1, 5)):
            kinds = random.permutation(list(LAYOUTS))[: random.integers(1, 4)]
            readers.append(Reader({k: int(random.integers(20)) for k in kinds}, LAYOUTS, shared))
        chosen = list(fastest_together(dict(enumerate(readers))).values())
        best = min(total(x, readers, shared) for x in product(*(x.cycles for x in readers)))
        assert total(chosen, readers, shared) == best


def branches(zeros, also=lambda g, x: []):
    """Convolutions of 16 and of 32 filters read one computed tensor."""
    g = Graph()
    x = g.op("MaxPool", g.input("x", [1, 16, 9, 9]), kernel_shape=[1, 2])
    weights = (Conv(16, n, 9, 1, zeros=z).weights() for n, z in zip((16, 32), zeros, strict=True))
    return g.model(*(g.op("Conv", x, g.constant(w)) for w in weights), *also(g, x))


def estimated(monkeypatch, tiled_cycles):
    """While the kinds are chosen, dense takes 20,000 cycles, and TILED these, by the filters."""
    choices = choose_sparse._choices

    def sparse(matrix, kernel, *_):
        return [Candidate({}, tiled_cycles[matrix.extents["n"]])] if kernel == "tiled" else []

    def with_estimates(*arguments, **named):
        with monkeypatch.context() as patch:
            patch.setattr(families, "sparse_candidates", sparse)
            patch.setattr(hopper, "candidates", lambda *_: [Candidate({}, 20_000)])
            return choices(*arguments, **named)

    monkeypatch.setattr(choose_sparse, "_choices", with_estimates)


CASES = [
    ((0.9, 0.9), {16: 10_000, 32: 21_000}, ["tiled", "tiled"]),
    ((0.9, 0.9), {16: 20_000, 32: 30_000}, ["dense", "dense"]),
    ((0.9, 0.9), {16: 10_000, 32: 30_000}, ["tiled", "pack", "dense"]),
    ((0.9, 0.0), {16: 20_000}, ["dense", "dense"]),
    ((0.9, 0.0), {16: 10_000}, ["tiled", "pack", "dense"]),
]


@pytest.mark.parametrize(("zeros", "cycles", "expected"), CASES)
def test_a_shared_input_is_copied_only_where_that_pays(
    zeros, cycles, expected, tmp_path, monkeypatch
):
    estimated(monkeypatch, cycles)
    _, *layers = accc.compile(branches(zeros), tmp_path / "out", "cuda").report["layers"]
    assert [x.get("sparse", x["op"]) for x in layers] == expected
    assert any("saves a copy" in x["reason"] for x in layers) == ("pack" not in expected)


@pytest.mark.parametrize(
    "also",
    [lambda g, x: [x], lambda g, x: [g.op("MatMul", x, g.parameter([8, 8]))]],
    ids=["output", "matmul"],
)
def test_tiled_is_not_given_up_for_a_copy_that_is_made_anyway(also, tmp_path, monkeypatch):
    estimated(monkeypatch, {16: 20_000})
    layers = accc.compile(branches((0.9, 0.0), also), tmp_path / "out", "cuda").report["layers"]
    assert [x.get("sparse", x["op"]) for x in layers[1:4]] == ["tiled", "pack", "dense"]
    assert [x["op"] for x in layers].count("pack") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("zeros", "cycles", "expected"), CASES[:3])
def test_readers_of_a_shared_input_run_right(zeros, cycles, expected, tmp_path, monkeypatch):
    estimated(monkeypatch, cycles)
    model = branches(zeros)
    assert_runs_right(accc.compile(model, tmp_path / "out", "cuda"), model, 1e-5)


@pytest.mark.parametrize(("cycles", "expected"), [(19_000, ["dense"]), (9000, ["pack", "tiled"])])
def test_tiled_pays_for_transposing_a_matrix(cycles, expected, tmp_path, monkeypatch):
    estimated(monkeypatch, {32: cycles})
    g = Graph()
    weights = pruned(np.random.default_rng(0).standard_normal((16, 32), np.float32), 0.9)
    x = g.op("Softmax", g.input("x", [100, 16]))
    model = g.model(g.op("MatMul", x, g.constant(weights)))
    _, *layers = accc.compile(model, tmp_path / "out", "cuda").report["layers"]
    assert [x.get("sparse", x["op"]) for x in layers] == expected


@pytest.mark.parametrize(("kernel", "expected"), [("tiled", "few_rows"), ("dense", "dense")])
def test_few_rows_is_a_form_of_a_sparse_kernel_alone(kernel, expected):
    """As when a user changes the kernel in the IR, and leaves the rest of its note."""
    noted = program.to_attribute({"kernel": kernel, "few_rows": 1})
    assert kind_of(SimpleNamespace(attributes={SPARSITY: noted})) == expected
