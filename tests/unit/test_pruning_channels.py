"""Removing channels equals zeroing what reads them, whatever lies between the layers."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from networks import Graph

from accc.runtime.data import Data
from accc.runtime.deviation import relative_error
from accc.tools.prune import samples
from accc.tools.prune.dependences import Dependences
from accc.tools.prune.layers import find_layers
from accc.tools.prune.loading import normalise, read_network
from accc.tools.prune.problem import Problem
from accc.tools.prune.reward import Scorer
from accc.tools.reference import reference

SHAPE = [3, 6, 6]
DATA = Data({"x": np.random.default_rng(0).normal(size=[48, *SHAPE]).astype(np.float32)})


def conv(g, x, c, k, size=3, group=1, **attributes):
    attributes = attributes or {"pads": [size // 2] * 4}
    return g.op("Conv", x, g.parameter([k, c // group, size, size]), group=group, **attributes)


def ints(g, *values):
    return g.constant(np.array(values, np.int64))


def linear(g, x, c, k):
    return g.op("MatMul", x, g.parameter([c, k]))


def residual(g, x):
    y = conv(g, g.op("Relu", g.batch_norm(conv(g, x, 8, 6), 6, "bn")), 6, 8)
    return conv(g, g.op("Relu", g.op("Add", x, y)), 8, 4)


def dense_block(g, x):
    both = g.op("Concat", x, conv(g, x, 8, 6), x, axis=-3)
    return conv(g, g.op("Relu", g.batch_norm(both, 22, "bn")), 22, 4)


def with_input(g, x):
    return conv(g, g.op("Concat", "x", x, axis=1), 11, 4)


def grouped(g, x):
    return conv(g, conv(g, x, 8, 12, group=2), 12, 4)


def depthwise(g, x):
    return conv(g, g.op("Relu", conv(g, x, 8, 16, group=8)), 16, 4, 1)


def padded_shortcut(g, x):
    half = g.op("Slice", x, ints(g, 0, 0), ints(g, 9, 9), ints(g, 2, 3), ints(g, 2, 2))
    wide = g.op("Pad", half, ints(g, 0, 3, 0, 0, 0, 1, 0, 0))
    return conv(g, g.op("Add", wide, conv(g, x, 8, 12, strides=[2, 2], pads=[1] * 4)), 12, 4)


def squeeze_excite(g, x):
    mean = g.op("ReduceMean", x, axes=[2, 3], keepdims=0)
    gate = g.op("Sigmoid", linear(g, g.op("Relu", linear(g, mean, 8, 4)), 4, 8))
    return conv(g, g.op("Mul", x, g.op("Unsqueeze", gate, ints(g, 2, 3))), 8, 4)


def flattened(g, x):
    flat = g.op("Reshape", g.op("MaxPool", x, kernel_shape=[3, 3], strides=[3, 3]), ints(g, -1, 32))
    return g.op("Gemm", flat, g.parameter([32, 5]), g.parameter([1, 5]), alpha=0.5, beta=2.0)


def channels_last(g, x):
    return linear(g, g.op("Flatten", g.op("Transpose", x, perm=[0, 2, 3, 1])), 288, 5)


def computed_shape(g, x):
    batch = g.op("Gather", g.op("Shape", x), ints(g, 0))
    return linear(g, g.op("Reshape", x, g.op("Concat", batch, ints(g, -1), axis=0)), 288, 5)


def split(g, x):
    g.nodes.append(onnx.helper.make_node("Split", [x, ints(g, 5, 3)], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 5, 4), conv(g, "b", 3, 4))


def even_split(g, x):
    g.nodes.append(onnx.helper.make_node("Split", [x], ["a", "b"], axis=1))
    return g.op("Add", conv(g, "a", 4, 4), conv(g, "b", 4, 4))


def scaled(g, x):
    y = g.op("PRelu", g.op("Mul", g.parameter([8, 1, 1]), x), g.parameter([1, 8, 1, 1]))
    return conv(g, g.op("Mul", y, conv(g, x, 8, 1)), 8, 4)


def resized(g, x):
    return conv(g, g.op("Resize", x, "", g.constant(np.float32([1, 1, 2, 2]))), 8, 4)


def shared_weights(g, x):
    w = g.parameter([8, 8, 1, 1])
    return conv(g, g.op("Conv", g.op("Relu", g.op("Conv", x, w)), g.op("Identity", w)), 8, 4)


def odd_windows(g, x):
    y = conv(g, x, 8, 6, 2, auto_pad="SAME_LOWER")
    return conv(g, y, 6, 4, dilations=[2, 1], strides=[1, 2], pads=[2, 0, 1, 1])


def tokens(g, x):
    rows = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 3, 1]), ints(g, 0, 36, 8))
    rows = g.op("LayerNormalization", rows, g.parameter([8], mean=1))
    hidden = g.op("Add", g.parameter([12]), linear(g, rows, 8, 12))
    return g.op("Add", rows, linear(g, g.op("Mul", hidden, g.op("Erf", hidden)), 12, 8))


def softmax(g, x):
    return conv(g, conv(g, g.op("Softmax", x, axis=1), 8, 6), 6, 4)


def shuffle(g, x):
    y = g.op("Transpose", g.op("Reshape", x, ints(g, 0, 2, 4, 6, 6)), perm=[0, 2, 1, 3, 4])
    return conv(g, conv(g, g.op("Reshape", y, ints(g, 0, 8, 6, 6)), 8, 6), 6, 4)


# The sizes of the groups that each must have.
CASES = {
    residual: [6, 8],
    dense_block: [6, 8],
    with_input: [8],
    grouped: [4, 6],
    depthwise: [8],
    padded_shortcut: [4, 8],
    squeeze_excite: [4, 8],
    flattened: [8],
    channels_last: [8],
    computed_shape: [8],
    split: [3, 5],
    even_split: [4],
    scaled: [8],
    resized: [8],
    shared_weights: [8, 8, 8],
    odd_windows: [6, 8],
    tokens: [12],
    softmax: [6],
    shuffle: [6],
}


def build(body, batch="n"):
    g = Graph()
    return g.model(body(g, g.op("Relu", conv(g, g.input("x", [batch, *SHAPE]), 3, 8))))


def run(model, feed=DATA.inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, dict(feed))


def counted_macs(model):
    """From the shapes that ONNX infers for the pruned file."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    dims = {t.name: list(t.dims) for t in graph.initializer}
    total = 0
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            value = next(v for v in [*graph.value_info, *graph.output] if v.name == node.output[0])
            shape = [d.dim_value for d in value.type.tensor_type.shape.dim]
            places = shape[2:] if node.op_type == "Conv" else shape[1:-1]
            total += np.prod(dims[node.input[1]] + places)
    return total


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_removal_equals_zeroing_the_readers(body):
    model = build(body)
    network = normalise(read_network(model), DATA)
    assert relative_error(run(network.to_model())[0], run(model)[0]) < 1e-5
    layers = find_layers(network)
    dependences = Dependences(network, layers)
    assert sorted(len(group.units) for group in dependences.groups) == CASES[body]
    keep = np.ones(dependences.count, bool)
    for group in dependences.groups:
        keep[group.units[::2]] = False
    zeroed = network.copy()
    for layer in layers:
        flags = keep[dependences.units(layer.input, layer)].repeat(layer.taps)
        weights = layer.matrices(network.constants[layer.weight])
        layer.store(
            zeroed, weights * flags.reshape(layer.groups, 1, -1), zeroed.constants[layer.bias]
        )
    pruned = dependences.remove(keep).to_model()
    onnx.checker.check_model(pruned, full_check=True)
    assert counted_macs(pruned) < counted_macs(network.to_model())
    assert relative_error(run(pruned)[0], run(zeroed.to_model())[0]) < 1e-5


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_refit_helps_and_macs_are_exact(body, monkeypatch):
    model = build(body)
    problem = Problem(read_network(model), DATA)
    problem.calibrate()
    space, dense = problem.space, run(model)[0]
    # With nothing removed, least squares finds the old weights only if its columns are right.
    assert relative_error(run(space.finish(space.sizes).to_model())[0], dense) < 1e-3
    counts = space.sizes // 2
    cut, fitted = (make(counts).to_model() for make in (space.cut, space.finish))
    assert relative_error(run(fitted)[0], dense) < relative_error(run(cut)[0], dense)
    padded = space.sketch(counts).to_model()
    monkeypatch.setattr("accc.tools.prune.channels._FAST_MULTIPLE", 1)
    assert relative_error(run(padded)[0], run(space.sketch(counts).to_model())[0]) < 1e-5
    assert space.cost(counts / space.sizes) == pytest.approx(counted_macs(fitted))


@pytest.mark.parametrize("batch", ["n", 1, 5])
def test_copies_of_channels_go_first_and_cost_nothing(batch):
    g = Graph()
    first = g.random.normal(size=[4, 3, 3, 3]).astype(np.float32)
    copies = g.constant(np.concatenate([first, 3 * first])[[0, 4, 1, 5, 2, 6, 3, 7]])
    x = g.op("Relu", g.op("Conv", g.input("x", [batch, *SHAPE]), copies))
    problem = Problem(read_network(g.model(conv(g, x, 8, 5))), DATA)
    problem.calibrate()
    for make in (problem.space.sketch, problem.space.finish):
        assert problem.scorer(make(np.array([4]))).relative_error < 0.02


def calibrated(model, data):
    problem = Problem(read_network(model), data)
    problem.calibrate()
    return problem


def test_scarce_data_does_not_make_the_refit_worse_than_none():
    """36 samples, for a layer that keeps 32 independent inputs."""
    g = Graph()
    hidden = g.op("MatMul", g.input("x", ["n", 64]), g.constant(np.eye(64, dtype=np.float32)))
    model = g.model(linear(g, hidden, 64, 40))
    seen, unseen = ({"x": g.random.normal(size=[n, 64]).astype(np.float32)} for n in (48, 500))
    space, dense = calibrated(model, Data(seen)).space, run(model, unseen)[0]

    def error(make):
        return ((run(make(np.array([32])).to_model(), unseen)[0] - dense) ** 2).mean() / dense.var()

    assert error(space.finish) < 1.05 * error(space.cut)
    assert error(space.sketch) < 1.2 * error(space.cut)  # which also restores the variance
    assert space.parts[0].error(0.5) == pytest.approx(error(space.sketch), rel=0.2)


def test_the_scale_of_channels_does_not_change_the_ranking():
    def outputs(scales):
        g = Graph()
        x = g.op("Relu", conv(g, g.input("x", ["n", *SHAPE]), 3, 16))
        w, filters = g.random.normal(size=[8, 16, 1, 1]), g.random.normal(size=[8, 1, 3, 3])
        x = g.op("Relu", g.op("Conv", x, g.constant(np.float32(w * scales))))
        x = g.op("Conv", x, g.constant(np.float32(filters / scales)), group=8)
        space = calibrated(g.model(conv(g, x, 8, 4, 1)), data).space
        return run(space.cut(np.array([8, 8])).to_model())[0]

    data = Data({"x": np.random.default_rng(0).normal(size=[256, *SHAPE]).astype(np.float32)})
    scales = np.geomspace(0.3, 3, 8).reshape(8, 1, 1, 1)
    assert relative_error(outputs(scales), outputs(scales[::-1])) < 1e-5


def test_the_reward_goes_by_what_decides_the_class():
    def network(weights):
        return affine(weights, np.zeros(50), data)

    # Sample i has class i, and a level that all its logits share.
    data, random = Data({"x": np.eye(50, dtype=np.float32)}), np.random.default_rng(0)
    logits, level = 10 * np.eye(50), random.normal(0, 2, (50, 1))
    scorer = Scorer(network(logits + level), data, "data")
    assert scorer(network(logits)).reward > 0.98
    # The same squared error, in the right class or in a wrong one.
    right, wrong = (scorer(network(logits + level - 8 * np.roll(np.eye(50), k, 1))) for k in (0, 1))
    assert right.reward < wrong.reward - 0.2


def affine(weights, bias, data):
    g = Graph()
    y = g.op("MatMul", g.input("x", ["n", len(weights)]), g.constant(np.float32(weights)))
    return normalise(read_network(g.model(g.op("Add", y, g.constant(np.float32(bias))))), data)


@pytest.mark.parametrize(
    ("scale", "offsets", "classifier"),
    [(0.01, 0, None), (1, 0, None), (1000, 0, None), (20, 1, None), (8, 0, False)],
)
def test_the_reward_of_a_regression_has_no_unit(scale, offsets, classifier):
    random = np.random.default_rng(0)
    data = Data({"x": random.normal(size=(200, 16)).astype(np.float32)})
    weights, shared = random.normal(0, 0.25, (16, 4)), random.normal(0, 0.25, (16, 1))
    bias = offsets * np.array([100, 100, 220, 140])
    scorer = Scorer(affine(scale * (weights + shared), bias, data), data, "data", classifier)
    x = data.inputs["x"]
    lost = ((x @ shared) ** 2).mean() / (x @ (weights + shared)).var(axis=0).mean()
    assert scorer(affine(scale * weights, bias, data)).reward == pytest.approx(1 - lost, abs=1e-4)


@pytest.mark.parametrize(("room", "sizes"), [(1, (12, 4)), (100, (75, 25)), (999, (300, 64))])
def test_held_out_samples_count_towards_the_memory_limit(room, sizes, monkeypatch):
    monkeypatch.setattr(samples, "_CALIBRATION_BYTES", room * (8 * 16 + 1))
    data = Data({"x": np.ones((400, 16), np.float32)})
    network = affine(np.ones((16, 4)), np.ones(4), data)
    fitted, rewarded, held_out = samples.divide(data, network, find_layers(network), None)
    assert (len(fitted), len(held_out), len(rewarded)) == (*sizes, 100)


def test_half_precision_probabilities_and_an_open_image_size():
    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", ["n", 3, "h", "w"], "float16"), 3, 12))
    pooled = g.op("Flatten", g.op("GlobalMaxPool", conv(g, x, 12, 6)))
    for tensor in g.initializers:
        half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    data = Data({"x": DATA.inputs["x"].astype(np.float16)})
    problem = Problem(read_network(g.model(g.op("Softmax", pooled))), data)
    problem.calibrate()
    pruned = problem.space.finish(np.array([10]))
    onnx.checker.check_model(pruned.to_model(), full_check=True)
    assert problem.scorer(pruned).reward > 0.7
    assert run(pruned.to_model(), {"x": np.ones([1, 3, 9, 7], np.float16)})[0].shape == (1, 6)


def recorded(path, kind):
    files = sorted(path.parent.glob(f"test_data_set_0/{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


# Those that a data file can describe: their inputs share a first axis.
FILES = [
    path
    for path in sorted(Path(__file__).parents[1].glob("onnx_cases/*/model.onnx"))
    if len({x.shape[:1] for x in recorded(path, "input")}) == 1
]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)
def test_ordinary_files_keep_their_function(path):
    original = read_network(path)
    feed = dict(zip(original.inputs, recorded(path, "input"), strict=True))
    network = normalise(original, Data(feed))
    dependences = Dependences(network, find_layers(network))
    whole = dependences.remove(np.ones(dependences.count, bool)).to_model()
    onnx.checker.check_model(whole)
    found = reference(whole, feed, network.outputs)
    assert max(map(relative_error, found, recorded(path, "output"))) < 5e-3
