"""Real networks."""

import networks
import numpy as np
import pytest
from models import conv
from support import assert_runs_right, data_file

import accc


def assert_all_on_the_accelerator(program, model, gap=0):
    report = program.report
    heavy = ("Conv", "Gemm", "MatMul", "MaxPool", "AveragePool", "GlobalAveragePool")
    offloaded = {n for x in report["layers"] if x["device"] == "accelerator" for n in x["nodes"]}
    assert {node.name for node in model.graph.node if node.op_type in heavy} <= offloaded
    assert report["offloaded_macs"] == report["macs"]
    assert report["status"] == "optimal" or report["gap"] < gap


@pytest.mark.slow
@pytest.mark.parametrize("buffer", ["64KiB", "512KiB"])
@pytest.mark.parametrize(("depth", "macs"), [(18, 1_814_073_344), (50, 4_089_184_256)])
def test_pretrained_resnet(depth, macs, buffer, tmp_path):
    try:
        state = networks.pretrained_weights(f"resnet{depth}")
    except Exception as error:
        pytest.skip(f"no data: the pretrained weights cannot be fetched ({type(error).__name__})")
    model = networks.resnet(depth, state)
    program = accc.compile(model, tmp_path / "out", settings={"buffer": buffer})
    assert_runs_right(program, model)
    assert_all_on_the_accelerator(program, model, gap=0.005)  # a product's bound is not tight
    assert program.report["macs"] == macs
    settings = {"buffer": buffer, "objective": "traffic"}
    least = accc.compile(model, tmp_path / "out", settings=settings)
    assert least.report["status"] == "optimal"


@pytest.mark.parametrize("buffer", ["64KiB", "512KiB"])
@pytest.mark.slow
def test_resnet20_classifies_cifar10(buffer, tmp_path):
    path, data = (
        data_file("vision/resnet20_cifar10.onnx"),
        np.load(data_file("vision/cifar10_test_2000.npz")),
    )
    program = accc.compile(path, tmp_path / "out", settings={"buffer": buffer})
    session = assert_runs_right(program, path)
    assert_all_on_the_accelerator(program, networks.onnx.load(path))
    (logits,) = session.run(None, {"images": data["images"][:100]})
    assert (logits.argmax(1) == data["labels"][:100]).mean() >= 0.88
    assert session.counters["dram_bytes"] == 100 * program.report["dram_bytes"]


@pytest.mark.slow
def test_mobilenet_v2(tmp_path):
    model = networks.mobilenet_v2(64)
    assert_runs_right(accc.compile(model, tmp_path / "out"), model)


def branching():
    """Three branches that widen and narrow again, listed level by level as exporters may."""
    g = networks.Graph()
    x = g.input("x", [1, 4, 16, 16])
    wide = [g.op("Relu", conv(g, x, 4, 24, [1, 1])) for _ in range(3)]
    narrow = [conv(g, y, 24, 2, [3, 3], pads=[1] * 4) for y in wide]
    return g.model(g.op("Concat", *narrow, axis=1))


def test_cosma_beats_the_default_order_with_greedy_eviction(tmp_path):
    model, moved = branching(), {}
    for effort in (0, 5):
        program = accc.compile(
            model,
            tmp_path / "out",
            settings={"buffer": "40KiB", "effort": effort, "objective": "traffic"},
        )
        moved[effort] = assert_runs_right(program, model).counters["dram_bytes"]
    assert program.report["floor_bytes"] == moved[5] < moved[0]


def test_the_floor_counts_each_needed_element_once(tmp_path):
    g = networks.Graph()
    x, w = g.input("x", [1, 2, 6, 6]), g.parameter([3, 2, 1, 1])
    model = g.model(*(g.op("Conv", x, w, strides=[stride] * 2) for stride in (2, 3)))
    pixels = 9 + 4 - 1  # both read the corner
    expected = 4 * (2 * pixels + 6 + 3 * 9 + 3 * 4)
    assert accc.compile(model, tmp_path / "out").report["floor_bytes"] == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
@pytest.mark.parametrize("depth", [18, 50])
def test_resnet_on_cuda(depth, precision, tolerance, tmp_path):
    model = networks.resnet(depth)
    program = accc.compile(model, tmp_path / "out", "cuda", {"precision": precision})
    assert_runs_right(program, model, tolerance)
