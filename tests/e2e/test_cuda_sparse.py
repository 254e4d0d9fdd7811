"""The sparse CUDA kernels: their IR on small layers, and their results on a GPU."""

import json
from dataclasses import replace

import numpy as np
import pytest
from cuda_support import (
    TINY,
    assert_gpu_is_right,
    assert_lowers_right,
    choose,
    fully_connected,
)
from layers import Conv, pruned
from networks import Graph
from support import assert_close, two_layers

import accc
from accc.dialects.index import Index
from accc.passes.cuda import few_rows, tiled
from accc.passes.cuda.family import Candidate
from accc.targets.cuda.packets import packet_lists
from accc.targets.cuda.planes import Plane, PlaneAxis

SPARSE = {
    "same": Conv(21, 37, 13, 3, pad=1, batch=3, zeros=0.9),
    "whole_blocks": Conv(44, 96, 11, 3, pad=1, batch=90, zeros=0.9),
    "skewed": Conv(40, 24, 13, 3, pad=1, batch=7, zeros=0.8),
    "skewed_groups": Conv(24, 16, 7, 5, groups=2, pad=2, zeros=0.8),
    "many_tiles": Conv(40, 128, 27, 3, pad=1, batch=60, zeros=0.95),
    "aligned": Conv(40, 24, 12, 3, pad=1, batch=5, zeros=0.8),
    "pointwise": Conv(70, 50, 6, 1, batch=4, zeros=0.9),
    "strided_pointwise": Conv(16, 20, 15, 1, stride=2, batch=2, zeros=0.7),
    "strided": Conv(9, 16, 20, 5, stride=3, pad=1, batch=2, zeros=0.9),
    "dilated": Conv(12, 12, 10, 3, dilation=3, pad=4, zeros=0.6),
    "grouped": Conv(20, 36, 9, 3, groups=2, pad=1, zeros=0.9),
    "empty": Conv(8, 8, 6, 3, pad=1, zeros=1.0),
    "patches": Conv(3, 24, 21, 4, stride=5, pad=1, batch=9, zeros=0.8),
}
TWO_IN_FOUR = {
    "same": Conv(64, 72, 13, 3, pad=1, batch=2, zeros="2:4"),
    "ragged": Conv(168, 260, 9, 1, batch=3, zeros="2:4"),
    "odd_filters": Conv(64, 131, 9, 1, batch=3, zeros="2:4"),
    "many_tiles": Conv(192, 256, 27, 1, batch=150, zeros="2:4"),
}


FEW_ROWS = {
    "ragged": fully_connected,
    "one_row": lambda: fully_connected(1, 1001, 1003),
    "odd_inputs": lambda: fully_connected(1, 301, 4224),
    "several_steps": lambda: fully_connected(3, 70001, 9, 0.95),
    "many_rows": lambda: fully_connected(61, 5000, 2100),
    "empty": lambda: fully_connected(2, 40, 12, 1.0),
    "padded": lambda: Conv(10, 21, 3, 3, pad=1, batch=2, zeros=0.7).model(epilogue=True),
    "grouped": lambda: Conv(24, 18, 5, 3, 2, groups=3, zeros=0.6).model("float32", True, True),
}
# The channels are whole steps, so TMA can copy them.
BOXED = {
    "same": Conv(48, 40, 13, 3, pad=1, batch=5, zeros=0.9),
    "many_tiles": Conv(32, 32, 27, 3, pad=1, batch=200, zeros=0.9),
    "grouped": Conv(48, 32, 11, 5, groups=2, pad=2, batch=3, zeros=0.8),
    "strided": Conv(32, 20, 21, 3, stride=2, pad=1, batch=3, zeros=0.8),
    "dilated": Conv(16, 12, 19, 3, dilation=4, pad=2, zeros=0.6),
    "pointwise": Conv(128, 50, 6, 1, batch=4, zeros=0.9),
    "tiny": Conv(16, 8, 3, 3, pad=1, zeros=0.5),
}


def use_form(monkeypatch, kernel):
    """TILED takes this one of its two forms, even where the other is faster."""
    monkeypatch.setattr(tiled if kernel == "few_rows" else few_rows, "candidates", lambda *_: [])


def compile_two_in_four(monkeypatch, seed):
    monkeypatch.setattr(
        "accc.passes.cuda.choose_sparse.ChooseSparsePass._choose",
        lambda _, x, best: x.note("2:4", ""),
    )
    choose(monkeypatch, seed, lambda config: config.get("unit") == "wgmma_sparse")


@pytest.mark.parametrize("strategy", ["tiled", "blocked"])
@pytest.mark.parametrize("name", ["same", "grouped"])
def test_a_pruned_layer_takes_the_kernel_asked_for(name, strategy, tmp_path, monkeypatch):
    use_form(monkeypatch, strategy)
    (layer,) = assert_lowers_right(
        replace(TINY[name], zeros=0.8).model(epilogue=True), tmp_path / "out", {"sparse": strategy}
    )
    assert layer["sparse"] == strategy
    assert f"sparse={strategy} is set" in layer["reason"]


@pytest.mark.parametrize(
    "layer",
    [Conv(3, 4, 15, 11, stride=4, pad=2), Conv(3, 4, 8, 5, stride=3), Conv(2, 4, 9, 3, stride=4)],
)
def test_blocked_reads_the_phases_of_a_long_stride_as_channels(layer, tmp_path):
    model = replace(layer, zeros=0.8).model(epilogue=True)
    pack, product = assert_lowers_right(model, tmp_path / "out", {"sparse": "blocked"})
    assert (pack["op"], product["sparse"]) == ("pack", "blocked")


def inception(batch, size, widths):
    """Pruned convolutions side by side, and one that reads their concatenation."""
    g = Graph()

    def conv(x, channels, filters, kernel):
        weights = Conv(channels, filters, size, kernel, zeros=0.8).weights()
        return g.op("Relu", g.op("Conv", x, g.constant(weights), pads=[kernel // 2] * 4))

    x = g.input("x", [batch, 8, size, size])
    joined = g.op("Concat", *(conv(x, 8, n, 1 + i % 2 * 2) for i, n in enumerate(widths)), axis=1)
    return g.model(conv(joined, sum(widths), 8, 1))


@pytest.mark.parametrize("strategy", ["tiled", "blocked"])
def test_sparse_kernels_write_their_parts_of_a_concatenation(strategy, tmp_path):
    layers = assert_lowers_right(inception(1, 2, (4, 8)), tmp_path / "out", {"sparse": strategy})
    assert [x.get("sparse") for x in layers] == [strategy] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["tiled", "few_rows", "blocked"])
@pytest.mark.parametrize("widths", [(16, 32, 48), (4, 16, 12), (5, 16, 7)])
def test_a_concatenation_of_sparse_layers(widths, kernel, tmp_path, monkeypatch):
    use_form(monkeypatch, kernel)
    model = inception(*(2, 5) if kernel == "few_rows" else (9, 13), widths)
    strategy = "blocked" if kernel == "blocked" else "tiled"
    layers = assert_gpu_is_right(model, tmp_path, sparse=strategy)
    assert [x["sparse"] for x in layers if x["macs"]] == [strategy] * 4


def test_the_choice_follows_the_zeros(tmp_path):
    def kernel(zeros, **settings):
        model = Conv(128, 128, 28, 3, pad=1, batch=64, zeros=zeros).model()
        accc.compile(model, tmp_path / "out", "cuda", settings, emit="untiled")
        text = (tmp_path / "out/untiled.mlir").read_text()
        return next((x for x in ("tiled", "blocked", "2:4") if f'kernel = "{x}"' in text), "dense")

    assert [kernel(0.0), kernel(0.3), kernel(0.95)] == ["dense", "dense", "blocked"]
    assert kernel(0.95, sparse="never") == "dense"


def test_blocked_takes_channels_that_are_last_by_tma(tmp_path, monkeypatch):
    choose(monkeypatch, 0, lambda config: config.get("copiers") == 1 and config["depth"] == 8)
    model = replace(TINY["grouped"], zeros=0.8).model(channels_last=True)
    assert_lowers_right(model, tmp_path / "out", {"sparse": "blocked"})
    ((found,),) = (
        x["maps"] for x in json.loads((tmp_path / "out/plan.json").read_text())["launches"]
    )
    # 8 channels of a position, of 9 positions, for 2 steps of 2 groups; padded to 3 vectors.
    assert (found["sizes"], found["strides"], found["box"][0]) == ([8, 9, 4], [128, 32], 12)


@pytest.mark.parametrize("depth", [16, 32])
def test_blocked_has_tma_swizzle_the_steps_that_it_can(depth, tmp_path, monkeypatch):
    choose(monkeypatch, 0, lambda config: config.get("copiers") == 1 and config["depth"] == depth)
    model = Conv(64, 4, 2, 1, zeros=0.8).model(channels_last=True)
    assert_lowers_right(model, tmp_path / "out", {"sparse": "blocked"})
    (launch,) = json.loads((tmp_path / "out/plan.json").read_text())["launches"]
    assert [(x["box"][0], x["swizzle"]) for x in launch["maps"]] == [(depth, 4 * depth)]


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [16, 32])
@pytest.mark.parametrize(("kernel", "stride", "zeros"), [(1, 1, 0.9), (3, 1, 0.99), (3, 2, 0.9)])
def test_blocked_reads_swizzled_steps(kernel, stride, zeros, depth, tmp_path, monkeypatch):
    choose(monkeypatch, 0, lambda config: config.get("copiers") == 1 and config["depth"] == depth)
    layer = Conv(96, 48, 27, kernel, stride, pad=kernel // 2, batch=150, zeros=zeros)
    (found,) = assert_gpu_is_right(layer.model("float32", True, True), tmp_path, sparse="blocked")
    assert "swizzled<" in (tmp_path / "out" / found["kernel"].replace(".", "_part_0.")).read_text()


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("channels", "meets"), [(32, True), (128, False)])
def test_warps_keep_together_in_code_that_is_cached(channels, meets, on_gpu, tmp_path, monkeypatch):
    choose(monkeypatch, 0, lambda x: [x.get(k) for k in ("copiers", "columns")] == [1, 64])
    model = Conv(channels, 64, 27, 3, pad=1, batch=150, zeros=0.89).model("float32", True, True)
    if on_gpu:
        assert_gpu_is_right(model, tmp_path, sparse="blocked")
    else:
        accc.compile(model, tmp_path / "out", "cuda", {"sparse": "blocked"})
    (part,) = (tmp_path / "out/kernels").glob("*_part_0.cu")
    assert ("bar.sync" in part.read_text()) == meets


def multicasts(folder, layer):
    source = (folder / "out" / layer["kernel"]).read_text()
    assert ("multicast::cluster" in source) == ("__cluster_dims__(2)" in source)
    return "multicast::cluster" in source


@pytest.mark.parametrize(
    ("filters", "kernel", "arch", "expected"),
    [
        (16, 1, "sm_90a", True),
        (24, 1, "sm_90a", False),  # the third block of filters would have no partner
        (16, 5, "sm_90a", False),  # its code takes longer than its inputs
        (16, 1, "sm_80", False),
    ],
)
def test_blocked_multicasts_inputs_that_outweigh_its_code(
    filters, kernel, arch, expected, tmp_path, monkeypatch
):
    choose(monkeypatch, 0, lambda x: (x.get("copiers"), x.get("columns")) == (1, 8))
    model = Conv(32, filters, 8, kernel, pad=kernel // 2, zeros=0.97).model(channels_last=True)
    settings = {"sparse": "blocked", "arch": arch}
    (layer,) = accc.compile(model, tmp_path / "out", "cuda", settings).report["layers"]
    assert multicasts(tmp_path, layer) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "layer",
    [
        Conv(160, 64, 27, 1, batch=150, zeros=0.9),
        Conv(96, 26, 9, 1, batch=3, zeros=0.98),
        Conv(96, 64, 21, 3, groups=2, pad=1, batch=90, zeros=0.99),
        Conv(64, 32, 21, 3, stride=2, pad=1, batch=90, zeros=0.98),
    ],
)
def test_two_blocks_of_filters_share_their_copies(layer, seed, tmp_path, monkeypatch):
    def wanted(x):
        return (x.get("copiers"), x.get("columns")) == (1, 16) and x["depth"] in (8, 16, 32)

    choose(monkeypatch, seed, wanted)
    (found,) = assert_gpu_is_right(layer.model("float32", True, True), tmp_path, sparse="blocked")
    assert seed or multicasts(tmp_path, found)


def test_a_fully_connected_layer_of_few_rows_shares_each_filter(tmp_path):
    (layer,) = assert_lowers_right(
        fully_connected(3, 200, 10), tmp_path / "out", {"sparse": "tiled"}
    )
    assert layer["sparse"] == "tiled"
    assert "TeamProduct" in (tmp_path / "out" / layer["kernel"]).read_text()


@pytest.mark.parametrize(("size", "kernel"), [(14, 3), (13, 5), (56, 3), (7, 2)])
def test_the_positions_of_a_warp_of_tiled_meet_each_bank_once(size, kernel):
    line, extents = size + kernel - 1, {"m": size**2, "t": kernel**2}
    digits = Index.of("m").divmod(size, extents), Index.of("t").divmod(kernel, extents)
    axes = (
        PlaneAxis(m, t, line, 1, 0, line, step)
        for m, t, step in zip(*digits, (line, 1), strict=True)
    )
    plane = Plane(tuple(axes), Index.of("k") * line**2, True, *extents.values(), 20, 4)
    places = plane.bands(64, 20).place(plane.corner.evaluate({"m": np.arange(size * size)}))
    assert (np.diff(places) % 32 == 1).all()
    assert plane.passes(plane.bands(64, 20)) == 1 < plane.passes(None) <= 2


@pytest.mark.parametrize(
    ("filters", "precision"), [(24, "float32"), (13, "float32"), (24, "float16")]
)
def test_tiled_writes_channels_that_are_last(filters, precision, tmp_path, monkeypatch):
    use_form(monkeypatch, "tiled")
    model = Conv(8, filters, 3, 1, zeros=0.6).model(channels_last=True, epilogue=True)
    layers = assert_lowers_right(
        model, tmp_path / "out", {"sparse": "tiled", "precision": precision}
    )
    assert "tiled" in [layer.get("sparse") for layer in layers]


def test_eight_lanes_of_a_team_read_different_banks():
    weights = pruned(np.random.default_rng(0).standard_normal((1, 1, 1, 4096), np.float32), 0.8)

    def passes(lanes):
        places = packet_lists(weights, 1, 4096, lanes)["places"][1:161]
        loads = places.reshape(-1, 8, 5).swapaxes(1, 2).reshape(-1, 8)
        return np.mean([np.bincount(load % 8).max() for load in loads])

    assert passes(8) < 1.2 < 2.3 < passes(1)


@pytest.mark.parametrize("lanes", [1, 4, 8])
def test_packet_lists_hold_each_non_zero_once(lanes):
    weights = pruned(np.random.default_rng(0).standard_normal((2, 7, 3, 50), np.float32), 0.7)
    image = packet_lists(weights, columns=4, depth=32, lanes=lanes)
    rebuilt = np.zeros((2, 2, 2, 4, 3 * 32), np.float32)  # g, block, step, filter, place
    starts = image.view("<i4")
    for number, own in enumerate(rebuilt.reshape(-1, 3 * 32)):
        packets = image[starts[number] : starts[number + 1]]
        np.add.at(own, packets["places"], packets["weights"])
        assert own[packets["places"]].all(), "a spare slot reads an input that has no weight"
    whole = rebuilt.reshape(2, 2, 2, 4, 3, 32).transpose(0, 1, 3, 4, 2, 5).reshape(2, 8, 3, 64)
    np.testing.assert_array_equal(whole[:, :7, :, :50], weights)


def test_only_a_layer_among_others_pays_for_its_cold_code(tmp_path):
    conv = Conv(64, 64, 56, 3, pad=1, zeros=0.93)
    for model, chosen in ((conv.model(), 1), (two_layers(conv), 0)):
        accc.compile(model, tmp_path / "out", "cuda", emit="untiled")
        assert (tmp_path / "out/untiled.mlir").read_text().count('kernel = "blocked"') == chosen


def test_few_blocks_after_another_kernel_get_a_multiprocessor_each(tmp_path):
    model = two_layers(Conv(32, 32, 14, 3, pad=1, zeros=0.9))
    first, second = accc.compile(model, tmp_path / "out", "cuda", {"sparse": "tiled"}).report[
        "layers"
    ]
    assert first["shared_bytes"] < (227 << 10) // 4
    assert 2 * (second["shared_bytes"] + 1024) > 228 << 10


@pytest.mark.parametrize(
    ("batch", "blocks", "resident"),
    [(1, 128, 2), (2, 256, 3), (3, 384, 4), (5, 640, None)],
)
def test_a_multiprocessor_holds_only_its_share_of_the_clusters(
    batch, blocks, resident, tmp_path, monkeypatch
):
    """Clusters of 8 leave some multiprocessors empty, so 128 blocks need two on each."""
    config = {"kernel": "tiled", "rows": 64, "columns": 8, "depth": 16, "span": 16, "warps": 8}
    monkeypatch.setattr(tiled, "candidates", lambda *_: [Candidate(config, 1)])
    model = two_layers(Conv(128, 128, 8, 1, batch=batch, zeros=0.9))
    first, second = accc.compile(model, tmp_path / "out", "cuda", {"sparse": "tiled"}).report[
        "layers"
    ]
    alone, spread = ((228 << 10) // (x["shared_bytes"] + 1024) for x in (first, second))
    assert alone > 4 and (second["blocks"], spread) == (blocks, resident or alone)


def test_sparse_tensor_cores_compile(tmp_path, monkeypatch):
    compile_two_in_four(monkeypatch, 0)
    model = Conv(64, 8, 3, 1, zeros="2:4").model()
    assert (
        assert_lowers_right(model, tmp_path / "out", {"precision": "float16"})[-1]["sparse"]
        == "2:4"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["tiled", "blocked"])
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["float32", "float32", "float16"])))
@pytest.mark.parametrize("name", [*SPARSE, "fully_connected"])
def test_sparse(name, seed, precision, strategy, tmp_path, monkeypatch):
    columns = 32 if name == "whole_blocks" else None
    choose(monkeypatch, seed, lambda config: columns in (None, config.get("columns")))
    use_form(monkeypatch, strategy)
    model = SPARSE[name].model("float32", seed == 1, True) if name in SPARSE else fully_connected()
    arch = "sm_80" if seed == 2 else "sm_90a"
    layers = assert_gpu_is_right(model, tmp_path, precision=precision, sparse=strategy, arch=arch)
    assert strategy in [layer.get("sparse") for layer in layers]


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_blocked_takes_a_wide_filter_with_a_stride(last, tmp_path):
    model = Conv(3, 40, 67, 11, stride=4, pad=2, batch=5, zeros=0.9).model("float32", last, True)
    assert assert_gpu_is_right(model, tmp_path, sparse="blocked")[-1]["sparse"] == "blocked"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(("filters", "columns"), [(24, 8), (72, 64), (37, 16), (42, 32)])
def test_a_cluster_of_tiled_writes_channels_that_are_last(
    filters, columns, precision, tmp_path, monkeypatch
):
    choose(monkeypatch, 1, lambda x: x.get("columns") == columns and x.get("span", 99) < 30)
    use_form(monkeypatch, "tiled")
    model = Conv(100, filters, 7, 1, batch=3, zeros=0.8).model(precision, True, True)
    layers = assert_gpu_is_right(model, tmp_path, precision=precision, sparse="tiled")
    assert "k:" in layers[-1]["schedule"].split("@grid")[-2], "the reduction is split"


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BOXED)
def test_blocked_is_fed_by_tma(name, seed, tmp_path, monkeypatch):
    choose(monkeypatch, seed, lambda x: x.get("copiers") == 1 and x["depth"] in (8, 12, 16, 32))
    model = BOXED[name].model(channels_last=True, epilogue=True)
    (layer,) = assert_gpu_is_right(model, tmp_path, sparse="blocked")
    assert seed or "copy_input" in (tmp_path / "out" / layer["kernel"]).read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["float32", "float32", "float16"])))
@pytest.mark.parametrize("name", FEW_ROWS)
def test_few_rows(name, seed, precision, tmp_path, monkeypatch):
    choose(monkeypatch, seed)
    use_form(monkeypatch, "few_rows")
    arch = "sm_80" if seed == 2 else "sm_90a"
    settings = {"precision": precision, "sparse": "tiled", "arch": arch}
    layers = assert_gpu_is_right(FEW_ROWS[name](), tmp_path, **settings)
    assert any("TeamProduct" in (tmp_path / "out" / x["kernel"]).read_text() for x in layers)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["tiled", "few_rows", "blocked"])
def test_an_infinite_input_that_meets_only_zeros_is_skipped(kernel, tmp_path, monkeypatch):
    use_form(monkeypatch, kernel)
    g, random = Graph(), np.random.default_rng(0)
    weights = pruned(random.standard_normal((64, 24), np.float32), 0.8)
    weights[0] = 0
    model = g.model(g.op("MatMul", g.input("x", [3, 64]), g.constant(weights)))
    strategy = "blocked" if kernel == "blocked" else "tiled"
    program = accc.compile(model, tmp_path / "out", "cuda", {"sparse": strategy})
    x = random.standard_normal((3, 64), np.float32)
    expected, x[:, 0] = x @ weights, np.inf
    assert_close(accc.runtime.load(program.path).run(None, {"x": x}), [expected], 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["float16", "bfloat16", "float16"])))
@pytest.mark.parametrize("name", TWO_IN_FOUR)
def test_sparse_tensor_cores(name, seed, precision, tmp_path, monkeypatch):
    compile_two_in_four(monkeypatch, seed)
    layers = assert_gpu_is_right(
        TWO_IN_FOUR[name].model("float32", seed != 1, True), tmp_path, precision=precision
    )
    assert "2:4" in [layer.get("sparse") for layer in layers]
