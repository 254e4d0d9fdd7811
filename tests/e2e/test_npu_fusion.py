"""Softmax, norms and attention in one pass on `npu`, and concatenation in place."""

import random
from itertools import combinations, pairwise

import numpy as np
import pytest
from models import conv
from networks import Graph
from support import assert_runs_right, inputs_for

import accc
from accc.tools.layers import compare_layers


def attention(heads=2, groups=2, rows=48, columns=48, width=8, window=None, bias=False):
    """With a `window`, a query sees so many keys up to its own."""
    g = Graph()
    q = g.input("q", [1, groups, heads // groups, rows, width])
    k, v = (g.input(name, [1, groups, 1, columns, width]) for name in "kv")
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 2, 4, 3]))
    scores = g.op("Mul", scores, g.number(width**-0.5))
    if bias:
        scores = g.op("Add", scores, g.input("bias", [rows, columns]))
    if window:
        behind = np.arange(rows)[:, None] + columns - rows - np.arange(columns)
        scores = g.op(
            "Where", g.constant((behind >= 0) & (behind < window)), scores, g.number(-np.inf)
        )
    return g.model(g.op("MatMul", g.op("Softmax", scores, axis=-1), v))


def compiled(tmp_path, model, tolerance=1e-4, **settings):
    program = accc.compile(model, tmp_path / "out", settings=settings)
    session = assert_runs_right(program, model, tolerance)
    assert "by hand" not in program.report["stop_reason"]  # the solvers counted the same bytes
    return program.report, session


@pytest.mark.parametrize("format", ["float32", "int8"])
def test_attention_keeps_its_scores_on_chip(format, tmp_path):
    model = attention(4, 2, 160, 160)
    report, _ = compiled(
        tmp_path, model, 0.2 if format == "int8" else 1e-4, format=format, buffer="24KiB"
    )
    assert report["dram_bytes"] == report["floor_bytes"]
    assert ("attention" in [x["op"] for x in report["layers"]]) == (format == "float32")


@pytest.mark.parametrize("formats", ["", '[nodes.softmax3]\nactivations = "int8"'])
def test_long_rows_of_attention_survive_eight_bits(formats, tmp_path):
    """Nearly all shares of 2,048 keys are under half a step of 1/255."""
    (tmp_path / "formats.toml").write_text(f"format_version = 1\n{formats}")
    model = attention(heads=1, groups=1, rows=16, columns=2048)
    compiled(tmp_path, model, 0.05, format="int8", formats=str(tmp_path / "formats.toml"), effort=0)


def test_causal_attention_skips_what_it_cannot_see(tmp_path):
    whole, causal = (
        compiled(tmp_path, attention(1, 1, 256, 256, 16, window), buffer="20KiB")[0]
        for window in (None, 256)
    )
    assert causal["cycles"] < 0.75 * whole["cycles"]
    assert causal["dram_bytes"] < whole["dram_bytes"]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_random_attention(seed, tmp_path):
    draw = random.Random(seed)
    groups, rows = draw.randint(1, 2), draw.choice([8, 37, 90])
    shape = (
        groups * draw.randint(1, 3),
        groups,
        rows,
        rows + draw.choice([0, 3, 150]),
        draw.choice([5, 40]),
    )
    model = attention(*shape, draw.choice([None, 20, 999]), draw.random() < 0.4)
    settings = {"buffer": draw.randint(17_000, 60_000), "bank": draw.choice([1, 1, 32])}
    settings["objective"] = draw.choice(["edp", "traffic"])
    settings["double_buffer"] = draw.choice(["auto", "on", "off"])
    format = draw.choice(["float32", "float32", "float16"])
    report, _ = compiled(
        tmp_path, model, 1e-4 if format == "float32" else 5e-3, format=format, **settings
    )
    assert "attention" in [x["op"] for x in report["layers"]]


@pytest.mark.parametrize("kind", ["softmax", "norm"])
def test_a_softmax_or_a_norm_takes_one_pass(kind, tmp_path):
    g = Graph()
    x = g.input("x", [3, 45, 40])
    model = g.model(
        g.op("Softmax", x, axis=-1) if kind == "softmax" else g.layer_norm(x, "norm", 40)
    )
    report, session = compiled(tmp_path, model, buffer="4KiB")
    assert (
        report["dram_bytes"] <= report["floor_bytes"] + 2 * 320
    )  # a scale and a shift for each sample
    assert report["layers"][0]["op"] == "load"
    (layer,) = compare_layers(tmp_path / "out", session, model, inputs_for(tmp_path / "out"))
    assert layer.relative_error < 1e-5


def test_a_result_in_lockstep_takes_the_place_of_an_operand(tmp_path):
    """Others need all rows of its input and of its result, and only one of those fits."""
    g = Graph()
    x = g.op("Exp", g.input("x", [128, 32]))
    x = g.op("MatMul", g.op("Sub", x, g.op("ReduceMax", x, axes=[0])), g.parameter([32, 32]))
    shares = g.op("Softmax", x, axis=-1)
    model = g.model(g.op("MatMul", g.op("Transpose", shares), shares))
    report, _ = compiled(tmp_path, model, buffer="26KiB", objective="traffic")
    assert report["dram_bytes"] == report["floor_bytes"]
    pairs = pairwise(report["layers"])
    assert any(layer.get("fused") and "in place" in last["schedule"] for layer, last in pairs)


def test_a_tile_in_lockstep_takes_the_place_of_one_that_has_been_read(tmp_path):
    """A row each of the scores, the powers and the shares would not fit side by side."""
    g = Graph()
    scores = g.op("MatMul", g.input("x", [8, 1]), g.parameter([1, 1024]))
    model = g.model(g.op("MatMul", g.op("Softmax", scores, axis=-1), g.parameter([1024, 1])))
    settings = {"format": "int8", "objective": "traffic"}
    report = accc.compile(model, tmp_path / "fused", settings=settings | {"buffer": 7800}).report
    accc.compile(model, tmp_path / "apart", settings=settings | {"residency": "off"})
    sessions = [accc.runtime.load(tmp_path / name) for name in ("fused", "apart")]
    assert np.array_equal(*(x.run(None, inputs_for(tmp_path / "fused")) for x in sessions))
    assert report["dram_bytes"] == report["floor_bytes"]
    bands = [x for x in report["scratchpad"]["blocks"] if x["kind"] == "band"]
    shared = [(a, b) for a, b in combinations(bands, 2) if a["address"] == b["address"]]
    assert shared and all(a["last"] < b["first"] for a, b in shared)


def test_an_input_without_a_halo_gives_its_room_to_the_next_layer_of_a_chain(tmp_path):
    """The bands of the input and of the hidden layer leave 10 KiB."""
    g = Graph()
    hidden = g.op("Relu", g.linear(g.input("x", [128, 96]), "up", 96, 192))
    model = g.model(g.linear(hidden, "down", 192, 96))
    report, _ = compiled(tmp_path, model, buffer="82KiB", objective="energy")
    first, last = report["layers"]
    steps = {word[0]: int(word[2:]) for word in last["schedule"].split()}
    assert first["fused"] and steps["m"] == 64
    assert 4 * (steps["m"] + steps.get("k", 192)) * steps.get("n", 96) > 10 << 10


def test_a_layer_in_lockstep_can_be_watched(tmp_path):
    g = Graph()
    x = g.op("Tanh", g.input("x", [3, 45, 40]))
    model = g.model(g.op("Sub", x, g.op("ReduceMax", x, axes=[2])))
    report, session = compiled(tmp_path, model, buffer="4KiB")
    assert [x.get("fused") for x in report["layers"]] == [True, True, None]
    layers = compare_layers(tmp_path / "out", session, model, inputs_for(tmp_path / "out"))
    assert len(layers) == 3 and max(x.relative_error for x in layers) < 1e-5


def test_nests_in_lockstep_must_keep_the_same_step(tmp_path):
    g = Graph()
    model = g.model(g.op("Softmax", g.input("x", [64, 40]), axis=-1))
    folder = accc.compile(model, tmp_path / "ir", settings={"buffer": "4KiB"}, emit="looptree").path
    text = (folder / "looptree.mlir").read_text()
    step = text.partition("looptree.for d0 step ")[2].split()[0]
    (folder / "all.mlir").write_text(text.replace(f"d0 step {step} ", "d0 step 3 "))
    assert_runs_right(accc.compile(folder / "all.mlir", tmp_path / "out"), model)
    (folder / "one.mlir").write_text(text.replace(f"d0 step {step} ", "d0 step 3 ", 1))
    with pytest.raises(accc.Error, match="must cut their band into the same tiles"):
        accc.compile(folder / "one.mlir", tmp_path / "out")


def test_a_concatenation_in_dram_moves_nothing(tmp_path):
    g = Graph()
    x = conv(g, g.input("x", [1, 4, 12, 12]), 4, 6, [1, 1])
    for channels in (6, 9):
        x = g.op("Concat", x, conv(g, x, channels, 3, [3, 3], pads=[1] * 4), axis=1)
    report, _ = compiled(tmp_path, g.model(x), buffer="3KiB", objective="traffic")
    assert [x["op"] for x in report["layers"]] == ["conv"] * 3
    assert report["floor_bytes"] > 4 * (4 + 12) * 144
