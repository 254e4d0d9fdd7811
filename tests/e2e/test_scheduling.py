"""Schedules for `npu`, each run in the simulator: random networks on random chips, and features."""

import random
import tomllib
from itertools import combinations
from math import prod

import networks
import numpy as np
import pytest
from models import conv
from support import assert_runs_right, inputs_for

import accc
from accc.dialects.interpreter import interpret
from accc.dialects.text import from_text, new_context, to_text
from accc.dialects.weights import Weights
from accc.driver.compile import Observer, compile_observed
from accc.passes.npu import fusion_candidates
from accc.targets import builtin_file, load_target


def random_network(draw):
    """Convolutions, pools, residuals and concatenations, with awkward windows."""
    g, c, size = networks.Graph(), draw.randint(1, 4), draw.randint(11, 19)
    x = g.input("x", [draw.choice([1, 1, 2]), c, size, size])
    for _ in range(draw.randint(3, 5)):
        kind, k = draw.choice(["conv", "conv", "depthwise", "pool", "residual", "concat"]), c
        window, stride = draw.choice([1, 2, 3, 3, 5]), draw.choice([1, 1, 1, 2, 3])
        pads = [draw.randint(0, window - 1) for _ in range(2)]
        if kind in ("residual", "concat") or size + sum(pads) < window + 2 * stride:
            k = c if kind == "residual" else draw.randint(2, 6)
            y = g.op("Relu", conv(g, x, c, 5, [3, 3], pads=[1] * 4))
            y = conv(g, y, 5, k, [3, 3], pads=[1] * 4)
            x = g.op("Add", y, x) if kind == "residual" else g.op("Concat", y, x, axis=1)
            c += 0 if kind == "residual" else k
            continue
        shape = {"strides": [stride] * 2, "pads": [pads[0], pads[0], pads[1], pads[1]]}
        if kind == "pool":
            x = g.op("MaxPool", x, kernel_shape=[window] * 2, **shape)
        else:
            k, groups = (c, c) if kind == "depthwise" else (draw.randint(4, 12), 1)
            x = g.op("Relu", conv(g, x, c, k, [window] * 2, group=groups, **shape))
        c, size = k, (size + sum(pads) - window) // stride + 1
    return g.model(x)


def random_chip(draw):
    format, width = draw.choice([("int8", 1), ("int8", 1), ("float32", 4)])
    settings = {"format": format, "buffer": draw.randint(900, 3000) * width, "effort": 1}
    settings["objective"] = draw.choice(["edp", "edp", "time", "energy", "traffic"])
    features = [
        {"weight_buffer": draw.randint(250, 600) * width},
        {"accumulator_buffer": draw.randint(64, 600)},
        {"bank": draw.choice([16, 48])},
        {"array": "2x4", "align_tiles": "on"},
        {"double_buffer": draw.choice(["on", "on", "off"])},
        {"burst": draw.choice([1, 16, 256]), "array": "4x8"},
        {"dataflow": draw.choice(["os", "is"]), "preload": draw.choice(["on", "off"])},
        {"tiling": "off", "buffer": draw.choice(["minimum", "mean", "peak"])},
    ]
    for feature in features:
        settings |= feature if draw.random() < 0.2 else {}
    if "tiling" in settings:
        settings |= dict.fromkeys(
            settings.keys() & {"weight_buffer", "accumulator_buffer"}, "64KiB"
        )
    return settings


def assert_blocks_are_apart(report):
    """But for a result that takes an operand's place, in the layer where both are in use."""
    blocks = report["scratchpad"]["blocks"]
    assert all(0 <= x["address"] <= report["scratchpad"]["capacity"] - x["size"] for x in blocks)
    for a, b in combinations(blocks, 2):
        low, high = max(a["address"], b["address"]), min(x["address"] + x["size"] for x in (a, b))
        if low < high and (start := max(a["first"], b["first"])) <= min(a["last"], b["last"]):
            assert "in place" in report["layers"][start]["schedule"]


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 30))]
)
def test_random_networks_on_random_chips(seed, tmp_path):
    draw, untiled = random.Random(seed), []
    model, settings = random_network(draw), random_chip(draw)

    def after(step, module, weights):
        if step == "convert-nn-to-looptree":
            untiled.extend([to_text(module), Weights(weights.used_by(module))])

    program = compile_observed(Observer(after=after), model, tmp_path / "out", "npu", settings)
    report = program.report
    assert "by hand" not in report["stop_reason"]  # the solvers' count is that of the loops
    assert_blocks_are_apart(report)
    if settings["format"] == "float32":
        assert_runs_right(program, model)
        return
    session, inputs = accc.runtime.load(program.path), inputs_for(program.path)
    (expected,) = interpret(from_text(new_context(), untiled[0]), untiled[1], [inputs["x"]])
    assert session.run(None, inputs)[0].tobytes() == expected.tobytes()
    assert report["floor_bytes"] <= report["lower_bound_bytes"] <= report["dram_bytes"]
    assert all(session.counters[key] == report[key] for key in ("dram_bytes", "cycles"))


def stem_and_block():
    """The start of a ResNet. In float32 the tensors take 3, 64, 16, 16 and 16 KiB."""
    g = networks.Graph()
    x = g.op("Relu", conv(g, g.input("x", [1, 3, 32, 8]), 3, 64, [3, 1], pads=[1, 0] * 2))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = g.op("Relu", conv(g, x, 64, 64, [3, 3], pads=[1] * 4))
    y = g.op("Add", conv(g, y, 64, 64, [3, 3], pads=[1] * 4), x)
    return g.model(g.op("GlobalAveragePool", y))


def compiled(tmp_path, model, **settings):
    program = accc.compile(model, tmp_path / "out", settings=settings)
    assert_runs_right(program, model)
    return program.report


def test_fusion_and_working_in_place_reach_the_floor(tmp_path):
    model = stem_and_block()
    chip = {"buffer": "40KiB", "objective": "traffic"}
    report = compiled(tmp_path, model, **chip)
    assert (report["dram_bytes"], report["gap"]) == (report["floor_bytes"], 0)
    assert report["layers"][0]["fused"] and "in place" in report["layers"][3]["schedule"]
    unfused = compiled(tmp_path, model, **chip, fusion="off")["dram_bytes"]
    assert unfused == report["dram_bytes"] + 2 * 65536
    apart = compiled(tmp_path, model, **chip, residency="off")["dram_bytes"]
    assert report["layer_by_layer_bytes"] == apart >= unfused + 7 * 16384


def test_a_fused_chain_resumes_from_text_and_can_be_edited(tmp_path):
    model = stem_and_block()
    folder = accc.compile(
        model, tmp_path / "ir", settings={"buffer": "40KiB"}, emit="looptree"
    ).path
    text = (folder / "looptree.mlir").read_text().replace("buffer = 40960", "buffer = 409600")
    head, _, rest = text.partition("looptree.for ")
    dim, _, _, rest = rest.split(" ", 3)
    (folder / "edited.mlir").write_text(f"{head}looptree.for {dim} step 5 {rest}")
    program = accc.compile(folder / "edited.mlir", tmp_path / "out")
    assert program.report["layers"][0]["schedule"].startswith(f"{dim}:5")
    assert_runs_right(program, model)


def parallel_sum(count):
    g = networks.Graph()
    x = g.input("x", [1, 4, 12, 12])
    branches = (g.op("Relu", conv(g, x, 4, 4, [3, 3], pads=[1] * 4)) for _ in range(count))
    return g.model(g.op("Sum", *branches))


def test_a_wide_sum_keeps_all_its_operands_on_chip(tmp_path):
    settings = {"objective": "traffic", "fusion": "off", "effort": 1}
    program = accc.compile(model := parallel_sum(7), tmp_path, settings=settings)
    assert program.report["dram_bytes"] == program.report["floor_bytes"]
    assert_runs_right(program, model)


def test_effort_limits_the_chains_and_the_bound_admits_it(tmp_path, monkeypatch):
    monkeypatch.setattr(fusion_candidates, "_EFFORT_PER_SET", 0.4)

    def compiled(count, effort):
        counts = []

        def after(name, module, _):
            if name == "looptree-offer-fusion":
                menus = (op.menu.data for op in module.walk() if getattr(op, "menu", None))
                counts.append(sum(bool(x.fuses) for menu in menus for x in menu))

        settings = {"objective": "traffic", "buffer": 2000, "effort": effort}
        model = parallel_sum(count)
        program = compile_observed(Observer(after=after), model, tmp_path, settings=settings)
        assert_runs_right(program, model)
        return counts[0], program.report

    (none, _), (few, report) = compiled(2, 0), compiled(4, 1)
    assert none == 0 < few <= 2
    assert report["status"] == "feasible" and "chains" in report["stop_reason"]
    assert report["lower_bound_bytes"] == report["floor_bytes"]


def test_the_three_budgets(tmp_path):
    g = networks.Graph()
    x = g.op("Exp", g.input("x", [1, 4, 8, 8]))  # 1 KiB, which waits while 2 and 4 KiB are in use
    y = g.op("MaxPool", g.op("Concat", x, x, axis=2), kernel_shape=[1, 1], strides=[1, 1])
    y = g.op("AveragePool", g.op("Concat", y, y, axis=2), kernel_shape=[4, 1], strides=[4, 1])
    model = g.model(g.op("MatMul", y, x))
    for budget, size, moved in (
        ("minimum", 6144, 4096),
        ("mean", 6656, 4096),
        ("peak", 7168, 2048),
    ):
        report = compiled(tmp_path, model, tiling="off", buffer=budget)
        assert (report["scratchpad"]["capacity"], report["dram_bytes"]) == (size, moved)
        assert report["status"] == "optimal"
        spills = [block for block in report["scratchpad"]["blocks"] if block["spilled"]]
        assert len(spills) == (1 if budget == "peak" else 2)


def one_product():
    g = networks.Graph()
    return g.model(g.op("MatMul", g.input("x", [24, 40]), g.parameter([40, 72])))


def test_the_costs_follow_the_targets_figures(tmp_path):
    """One tile, so that nothing overlaps: two loads, a product and a store."""
    figures = {"clock": 100, "bandwidth": "0.4 GB/s", "dram_energy": 10, "mac_energy": 2}
    figures |= {"buffer_energy": 0, "array": "16x8", "burst": 512, "objective": "energy"}
    figures |= {"leakage": 0, "transfer_cycles": 7, "issue_cycles": 3, "tiling": "off"}
    figures |= {"stalls": "off"}
    bursts = sum(-(-4 * n // 512) for n in (24 * 40, 40 * 72, 24 * 72))
    cycles = 3 * 7 + 4 * 3 + bursts * 128 + 3 * 9 * 24 + (16 + 16 + 8 - 2)
    for double in ("off", "on"):
        report = compiled(tmp_path, one_product(), **figures, double_buffer=double)
        assert report["cycles"] == report["modelled_cycles"] == cycles
        assert report["seconds"] == pytest.approx(cycles / 100e6)
        assert report["joules"] == pytest.approx((10 * 512 * bursts + 2 * 24 * 40 * 72) * 1e-12)


@pytest.mark.parametrize(
    ("dataflow", "blocks", "each"),
    [
        ("ws", 3 * 5, 3 * 16 - 2 + 24),
        ("os", 2 * 5, 2 * 16 - 2 + 40),
        ("is", 3 * 2, 3 * 16 - 2 + 72),
    ],
)
def test_a_systolic_array_fills_and_drains_for_each_block(dataflow, blocks, each, tmp_path):
    settings = {"array": 16, "dataflow": dataflow}
    program = accc.compile(one_product(), tmp_path / "out", "systolic", settings)
    assert_runs_right(program, one_product())
    assert [x["array_cycles"] for x in program.report["layers"]] == [blocks * each]
    assert program.report["modelled_cycles"] == program.report["cycles"]


def test_each_objective_is_the_best_by_its_own_measure(tmp_path):
    model, names = stem_and_block(), ("edp", "time", "energy", "traffic")
    found = {x: compiled(tmp_path, model, buffer="12KiB", objective=x) for x in names}
    assert [(x["objective"], x["status"]) for x in found.values()] == [
        (x, "optimal") for x in names
    ]
    assert found["traffic"]["dram_bytes"] == min(x["dram_bytes"] for x in found.values())
    timed = {x: (found[x]["modelled_cycles"], found[x]["modelled_joules"]) for x in names[:3]}
    assert timed["time"][0] <= timed["edp"][0] <= timed["energy"][0] != timed["time"][0]
    assert timed["energy"][1] <= timed["edp"][1] <= timed["time"][1]
    assert prod(timed["edp"]) == min(map(prod, timed.values()))
    for name, (cycles, joules) in timed.items():
        assert (cycles, joules) == pytest.approx(
            (found[name]["cycles"], found[name]["joules"]), 0.05
        )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_more_memory_never_gives_a_worse_proven_result(seed, tmp_path):
    draw, g = random.Random(seed), networks.Graph()
    model, objective = random_network(draw), ("traffic", "edp", "time", "traffic")[seed]
    sizes = sorted(draw.sample(range(2000, 20000), 5))
    if seed == 0:  # tensors of a quarter of the larger buffer, which only fusion keeps on chip
        x = g.input("x", [1, 4, 16, 16])
        for _ in range(3):
            x = conv(g, x, 4, 4, [3, 3], pads=[1] * 4)
        model, sizes = g.model(x), [4000, 8200, 16000, 16384]
    values = []
    for size in sizes:
        # A larger memory would otherwise cost more energy for the same schedule.
        settings = {"buffer": size, "objective": objective, "buffer_energy": 2, "leakage": 0}
        report = accc.compile(model, tmp_path / "out", settings=settings).report
        value = report["dram_bytes" if objective == "traffic" else "modelled_cycles"]
        value *= report["modelled_joules"] if objective == "edp" else 1
        assert value * (1 - report["gap"]) <= min(values, default=value) * (1 + 2e-5)
        values.append(value)


def test_aligned_tiles_and_double_buffers_in_separate_memories(tmp_path):
    chip = {"weight_buffer": 2048, "accumulator_buffer": 1024, "double_buffer": "on"}
    report = compiled(tmp_path, one_product(), buffer=2048, array="8x8", align_tiles="on", **chip)
    steps = dict(
        loop.partition("@")[0].split(":") for loop in report["layers"][0]["schedule"].split()
    )
    assert int(steps["n"]) % 8 == int(steps.get("k", 0)) % 8 == 0
    assert [x["address"] for x in report["scratchpad"]["blocks"]] == [0, 2048, 4096]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_buffer": 3}, "the smallest that works is --set weight_buffer=4"),
        ({"tiling": "off", "buffer": "4k"}, "the smallest that works is --set buffer=22272"),
        ({"buffer": "peak"}, "add --set tiling=off"),
        ({"array": "0x4"}, "expected rows and columns"),
        ({"bandwidth": 0}, "expected a number of GB/s"),
    ],
)
def test_a_chip_that_cannot_work_is_refused(settings, message, tmp_path):
    with pytest.raises(accc.Error, match=message):
        accc.compile(one_product(), tmp_path / "out", settings=settings)


def test_every_key_of_the_target_file_works_as_a_setting():
    keys = tomllib.loads(builtin_file("npu").read_text())
    del keys["name"], keys["backend"]
    assert keys.keys() == load_target("npu").settings.as_dict().keys()
    as_text = {key: ",".join(x) if isinstance(x, list) else str(x) for key, x in keys.items()}
    assert load_target("npu", as_text) == load_target("npu")


@pytest.mark.slow
def test_resnet18_in_int8_comes_within_two_percent_of_the_floor(tmp_path):
    program = accc.compile(networks.resnet(18), tmp_path / "out", settings={"format": "int8"})
    session = accc.runtime.load(program.path)
    assert np.isfinite(session.run(None, inputs_for(program.path))[0]).all()
    assert session.counters["dram_bytes"] == program.report["dram_bytes"]
    assert program.report["dram_bytes"] <= 1.02 * program.report["floor_bytes"]
    assert session.counters["cycles"] <= 1.1 * program.report["macs"] / 256
