"""The FPGA models, on trees whose answers can be worked out, and on measured designs."""

import csv
import importlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, data_file

from accc.dialects.attributes import shape_of
from accc.dialects.index import Index, unflatten
from accc.dialects.nest_interpreter import run_nest
from accc.scheduling.fpga import engine
from accc.scheduling.fpga.correction import Correction, Recipe
from accc.scheduling.fpga.explore import front
from accc.scheduling.fpga.model import PRIORS, Model
from accc.scheduling.fpga.tree import Forest, Loop, Memory, Step, Tasks, Transfer, Tree, Use
from accc.targets import load_target
from accc.targets.fpga import engine_nest
from accc.targets.fpga.addresses import ONE, as_quotients, inside_share, pattern
from accc.targets.fpga.platform import board_of
from accc.targets.fpga.products import as_layer
from accc.targets.fpga.read_tree import read_tree

BOARD = board_of(load_target("arria10"))
MATMUL = {
    "block": 2,
    "sub_dim_x": 1,
    "sub_dim_y": 2,
    "manual_simd_x": 2,
    "manual_simd_y": 1,
    "simd": 2,
    "compute_units": 2,
    "enable_unroll": 0,
    "unroll_factor": 2,
}
FIR = {
    "coef_shift": 2,
    "num_parallel": 3,
    "unroll_inner": 2,
    "unroll_outer": 2,
    "work_items": 2,
    "work_groups": 2,
    "simd": 2,
    "compute_units": 2,
}


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def cycles(*body, memories=()):
    return Model().fine_timing(Tree(body, memories), BOARD, 200).cycles


def beats(trips, **fields):
    return Loop("pipelined", trips, (Step(),), **fields)


def test_pipelines_fill_once_and_wait_for_their_sums():
    deep = Step(chain={"float_add": 10})
    assert cycles(Loop("pipelined", 1000, (deep,))) == pytest.approx(1080, 0.01)
    assert cycles(Loop("sequential", 1000, (deep,))) > 80_000
    assert cycles(beats(10_000, recurrence="float")) == pytest.approx(80_000, 0.01)
    interleaved = Loop("pipelined", 10_000, (beats(8),), recurrence="float")
    assert cycles(interleaved) == pytest.approx(80_000, 0.01)


def test_double_buffers_and_tasks_hide_the_shorter_part():
    parts = beats(3000), beats(5000)
    assert cycles(Loop("pipelined", 10, parts)) == pytest.approx(80_000, 0.01)
    assert cycles(Loop("pipelined", 10, parts, staged=True)) == pytest.approx(53_000, 0.01)
    assert cycles(Tasks(((parts[0],), (parts[1],)))) == pytest.approx(5000, 0.01)


def test_banks_remove_stalls():
    loop = Loop("pipelined", 10_000, (Step(uses=(Use(0, True, 16),)),))
    shared, banked = (cycles(loop, memories=(Memory(False, 32, 64, n),)) for n in (1, 16))
    assert shared > 4 * banked and banked == pytest.approx(10_000, 0.01)


def test_bursts_near_the_peak_and_ports_contend():
    def stream(run, ports=1):
        load = Transfer(False, 1e9, run, 2 * run, 64, ports)
        return cycles(Loop("pipelined", 10, (Step(transfers=(load,)),))) / 200e6

    assert 0.8 < 1e9 / stream(1 << 20) / BOARD.ddr_bytes_per_second < 0.85
    assert stream(16, 8) > stream(16) > 5 * stream(1 << 20)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_quotients_equal_their_index(shape, data):
    extents = {"m": int(np.prod(shape))}
    digits = unflatten(Index.of("m"), shape, extents)
    index = sum((x * data.draw(st.integers(-9, 9)) for x in digits), Index.of(3))
    m = np.arange(extents["m"])
    total = sum(w * (1 if key == ONE else m // key[1]) for key, w in as_quotients(index).items())
    assert np.all(total == index.evaluate({"m": m}))


@given(
    st.integers(1, 6), st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(1, 9)
)
def test_share_of_a_view_that_is_no_padding(side, taps, stride, pad, size):
    extents = {"m": side * side, "k": taps * taps}
    places, window = (
        unflatten(Index.of(d), [n, n], extents) for d, n in zip("mk", (side, taps), strict=True)
    )
    indices = [p * stride + r - pad for p, r in zip(places, window, strict=True)]
    line = np.add.outer(np.arange(side) * stride, np.arange(taps)) - pad
    expected = np.mean((line >= 0) & (line < size)) ** 2
    assert inside_share(indices, [size, size], extents) == pytest.approx(expected)


def test_overlapping_windows_are_one_run():
    found = pattern([(1, 8), (1, 3), (100, 4), (100, 3), (0, 7)])
    assert (found.length, found.pieces) == (10, 6)


def test_front():
    assert list(front(np.array([5.0, 3, 4, 3, 1]), np.array([1.0, 2, 3, 2.5, 9]))) == [0, 1, 4]


def test_a_correction_stays_with_the_designs_that_it_has_seen():
    x = np.linspace(1, 10, 200)
    learned = Correction.fit(
        np.full(200, "tasks"), {"x": x}, np.where(x > 5, 2, 1), Recipe(40, 3, 2, 0.3, 1)
    )
    assert learned.factor("tasks", {"x": np.array([2, 8, 100])}) == pytest.approx([1, 2, 1], 0.02)


def test_the_shipped_constants_are_the_models():
    assert Model.shipped().constants.keys() == PRIORS.keys()


def run(nest):
    random = np.random.default_rng(0)
    tensors = {x: random.normal(size=shape_of(x)).astype(np.float32) for x in nest.sources}
    nest.verify()
    return run_nest(nest, tensors)[0], *tensors.values()


@pytest.mark.parametrize("family", ["x", "y"])
def test_the_matmul_designs_multiply(benchmark, family):
    result, a, b = run(benchmark("spector").matmul(MATMUL | {"family": family}, 8))
    np.testing.assert_allclose(result, a @ b, atol=1e-5)


def test_the_fir_designs_filter(benchmark):
    result, x, taps = run(benchmark("spector").fir(FIR, 4, 5, 4))
    padded = np.pad(x, [(0, 0), (3, 3), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 4, axis=1)[..., ::-1]
    np.testing.assert_allclose(result, np.einsum("ftek,fkce->ftc", windows, taps), atol=1e-5)


def test_stacked_trees_agree_with_single_ones(benchmark):
    knobs = [
        MATMUL | {"block": t, "unroll_factor": u} for t, u in [(4, 2), (16, 8), (8, 2), (2, 2)]
    ]
    trees, model = [read_tree(benchmark("spector").matmul(x)) for x in knobs], Model.shipped()
    board, forest = board_of(load_target("stratix5")), Forest(trees)
    together = forest.gather([model.predict(tree, board).fine_cycles for _, tree in forest.groups])
    assert together == pytest.approx([model.predict(tree, board).fine_cycles for tree in trees])


@pytest.mark.parametrize("tiling", [(40, 64, 9, False), (70, 16, 36, False), (30, 40, 36, True)])
def test_the_explorations_trees_are_those_of_the_nests(benchmark, tiling):
    row = {"kernel": "conv2d", "problem": "batch=2 Cin=32 Cout=100 out=14x15 kernel=3x3"}
    layer = benchmark("t2sp").engine_layer(row | {"pe_rows": 10, "pe_cols": 8, "vector_lanes": 8})
    layer = replace(layer, tiling=engine.Tiling(*tiling))
    real = read_tree(engine_nest.build(layer))
    design = engine.Design(10, 8, 8, 0, 0, 0)
    short = engine.layer_tree(as_layer(layer.product, 8), design, layer.tiling)
    assert short.global_bytes == pytest.approx(real.global_bytes)
    both = (Model.shipped().coarse_cycles(tree, BOARD, 200) for tree in (short, real))
    assert next(both) == pytest.approx(next(both), 0.15)


def test_published_systolic_engines(benchmark, monkeypatch):
    monkeypatch.setattr(benchmark("fpga_model"), "DATA", data_file("fpga"))
    near_peak = [errors for _, errors in benchmark("fpga_model").systolic()[:5]]
    assert all(abs(x["gflops"]) < 0.1 and abs(x["dsps"]) < 0.03 for x in near_peak)


def test_boards_are_as_published():
    with data_file("fpga/boards.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, row in zip(("stratix5", "arria10", "stratix10", "agilex7"), rows, strict=True):
        board = board_of(load_target("fpga", {"board": name}))
        ours = board.alms, board.dsps, board.ram_blocks, board.ddr_bytes_per_second / 1e9
        assert ours == tuple(
            float(row[x]) for x in ("alms", "dsps", "m20k_blocks", "ddr_peak_gb_s")
        )
        assert board == board_of(load_target(name))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["matmul", "fir", "sobel"])
def test_held_out_designs(kernel, benchmark, tmp_path, capsys):
    """On half of the designs, which costs a little accuracy."""
    tool = benchmark("fpga_model")
    rows = tool.read_rows(data_file(f"fpga/spector_{kernel}.csv"))[::2]
    train, test = ([x for x in rows if (x["fold"] == "2") == held] for held in (False, True))
    columns = list(rows[0])
    knobs = [x for x in columns[: columns.index("time_ms")] if x not in ("family", "mac_order")]
    for name, part, kept in (("train", train, columns), ("designs", test, knobs)):
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, kept, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(part)
    tool.print_predictions(kernel, tmp_path / "train", tmp_path / "designs")
    printed = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    names = "coarse_cycles", "fine_cycles", "fmax_mhz", "dsps"
    errors = tool.errors({name: tool.column(printed, name) for name in names}, test)
    assert all(errors[name] < limit for name, limit in zip(names, (15, 13, 8, 5), strict=True)), (
        errors
    )
