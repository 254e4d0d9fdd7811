"""Removing channels equals zeroing what reads them, whatever lies between the layers."""

import numpy as np
import onnx
import pytest
from networks import Graph
from prunable import (
    CASES,
    DATA,
    FILES,
    SHAPE,
    attention,
    build,
    conv,
    group_norm,
    group_norm_op,
    linear,
    recorded,
    run,
)

from accc.runtime.data import Data
from accc.runtime.deviation import relative_error
from accc.runtime.errors import Error
from accc.tools.prune import samples
from accc.tools.prune.dependences import Dependences
from accc.tools.prune.layers import find_layers
from accc.tools.prune.loading import normalise, read_network
from accc.tools.prune.problem import Problem
from accc.tools.prune.reward import Scorer
from accc.tools.prune.rotation import Rotation
from accc.tools.reference import reference


def counted_macs(model):
    """From the shapes of a run on one sample."""
    nodes = [
        n for n in model.graph.node if n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    ]
    names = list({name for node in nodes for name in (*node.input[:2], node.output[0])})
    values = reference(model, DATA[:1].inputs, names)
    found, total = dict(zip(names, values, strict=True)), 0
    for node in nodes:
        x, w, y = (found[name] for name in (*node.input[:2], node.output[0]))
        per_element = w[0].size if node.op_type.startswith("Conv") else x.shape[-1]
        total += (x if node.op_type == "ConvTranspose" else y).size * per_element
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


@pytest.mark.parametrize("spelling", [group_norm, group_norm_op])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_few_normalised_groups_each_lose_the_same_positions(spelling, groups):
    g = Graph()
    model = g.model(spelling(g, conv(g, g.input("x", ["n", *SHAPE]), 3, 8), groups), opset=21)
    problem = calibrated(model, DATA)
    assert problem.space.sizes.tolist() == [8, 16 // groups]
    cut, fitted = (
        f(np.array([8, 12 // groups])) for f in (problem.space.cut, problem.space.finish)
    )
    assert fitted.constants[problem.layers[-1].weight].shape == (4, 12, 3, 3)
    assert problem.scorer(fitted).reward > problem.scorer(cut).reward > 0.5


def test_a_target_counts_its_step_in_channels_and_not_in_heads():
    problem = Problem(read_network(build(attention)), DATA, multiple=4)
    problem.calibrate()
    assert [part.step for part in problem.space.parts] == [2]


def quantised(g, x, c, k):
    w = g.constant(np.ones([k, c, 1, 1], np.int8), f"w{k}")
    return g.op("Conv", x, g.op("DequantizeLinear", w, g.number(0.1)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g, x: conv(g, g.op("LRN", x, size=3, name="it"), 8, 4), "by LRN 'it', the output"),
        (lambda g, x: conv(g, g.op("Softmax", x, axis=1, name="it"), 8, 4), "by Softmax 'it', "),
        (lambda g, x: quantised(g, g.op("Relu", x), 8, 4), "the quantised weight 'w4' of Conv"),
        (
            lambda g, x: conv(g, g.op("Add", x, g.op("Relu", quantised(g, "x", 3, 8))), 8, 4),
            "by the quantised weight 'w8' of Conv .* prune the float model",
        ),
    ],
)
def test_a_refusal_names_what_keeps_the_channels(body, message):
    with pytest.raises(Error, match=message):
        Problem(read_network(build(body)), DATA)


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


@pytest.mark.parametrize(("count", "folds"), [(64, [0, 0, 0, 0]), (1000, [0, 1, 2, 3])])
def test_samples_that_the_refit_knows_by_heart_give_no_rewards(count, folds):
    g = Graph()
    model = g.model(linear(g, g.op("Relu", linear(g, g.input("x", ["n", 16]), 16, 80)), 80, 40))
    problem = calibrated(model, Data({"x": np.float32(g.random.normal(size=[count, 16]))}))
    anchor = problem.space.sketch(np.array([32]))
    rotation = Rotation(problem.scorer, problem.samples, lambda: anchor)
    assert [rotation.fold_of(episode) for episode in range(0, 20, 5)] == folds
    assert rotation.reward(anchor, 3) == pytest.approx(problem.scorer(anchor).reward)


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
    found = samples.divide(data, network, find_layers(network), None)
    assert (len(found.calibration), len(found.held_out), len(found.rewarded)) == (*sizes, 100)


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
