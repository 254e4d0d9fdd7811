"""The network that recovery trains is the one that onnxruntime runs."""

import numpy as np
import prunable
import pytest
from networks import Graph
from prunable import CASES, DATA, FILES, build, conv, recorded, run

from accc.runtime.data import Data
from accc.runtime.deviation import relative_error
from accc.tools.prune.layers import find_layers
from accc.tools.prune.loading import normalise, read_network


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def in_torch(torch, network, feed):
    """The outputs, and the layers' weights and biases."""
    from accc.tools.prune.differentiable import Differentiable, to_tensor

    cpu = torch.device("cpu")
    names = [name for layer in find_layers(network) for name in (layer.weight, layer.bias)]
    weights = {name: to_tensor(network.constants[name], cpu).requires_grad_() for name in names}
    shapes = {name: x.shape for name, x in feed.items()}
    function = Differentiable(network, shapes, names, network.outputs, cpu)
    return function(weights | {name: to_tensor(x, cpu) for name, x in feed.items()}), weights


@pytest.mark.slow
@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_values_and_gradients_match_onnxruntime(torch, body):
    network, feed = normalise(read_network(build(body)), DATA), DATA[:4].inputs
    for layer in find_layers(network):  # a ReLU has no gradient at exactly 0
        network.constants[layer.bias] = network.constants[layer.bias] + np.float32(0.05)
    (y,), weights = in_torch(torch, network, feed)
    assert relative_error(y.detach().numpy(), run(network.to_model(), feed)[0]) < 1e-4
    y.square().sum().backward()
    gradients = {name: x.grad.numpy() for name, x in weights.items()}
    length = sum((x**2).sum() for x in gradients.values()) ** 0.5

    def loss(step):
        moved = network.copy()
        for name, gradient in gradients.items():
            moved.constants[name] = network.constants[name] + step / length * gradient
        return (run(moved.to_model(), feed)[0].astype(float) ** 2).sum()

    assert (loss(2e-3) - loss(-2e-3)) / 4e-3 == pytest.approx(length, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.parent.name)
def test_ordinary_files_keep_their_function(torch, path):
    original = read_network(path)
    feed = dict(zip(original.inputs, recorded(path, "input"), strict=True))
    found, _ = in_torch(torch, normalise(original, Data(feed)), feed)
    for x, wanted in zip(found, recorded(path, "output"), strict=True):
        assert relative_error(x.detach().numpy().astype(wanted.dtype), wanted) < 5e-3


def batch_of(torch, size=64, **inputs):
    from accc.tools.prune.augmentation import Augmenter

    batch = Augmenter(Data(inputs), 0, torch.device("cpu")).batch(size)
    return {name: x.numpy() for name, x in batch.items()}


def test_images_that_go_together_change_together(torch):
    pixels = np.random.default_rng(0).integers(256, size=(5, 12, 9, 3), dtype=np.uint8)
    batch = batch_of(torch, last=pixels, first=np.float32(pixels.transpose(0, 3, 1, 2)))
    assert np.abs(batch["last"] - batch["first"].transpose(0, 2, 3, 1)).max() <= 0.501
    assert len(np.unique(batch["last"], axis=0)) > 50


def test_samples_made_in_advance_keep_their_format_and_a_limit(torch, monkeypatch):
    from accc.tools.prune import augmentation

    pixels = np.random.default_rng(0).integers(256, size=(5, 12, 9, 3), dtype=np.uint8)
    made = augmentation.augmented(Data({"x": pixels}), 21, 0).inputs["x"]
    assert made.dtype == np.uint8 and np.unique(made, axis=0).shape == (21, 12, 9, 3)
    monkeypatch.setattr(augmentation, "_MADE_BYTES", 2 * pixels.nbytes)
    assert len(augmentation.augmented(Data({"x": pixels}), 21, 0)) == 10


def test_tokens_are_swapped_but_not_padding_masks_or_positions(torch):
    mask = np.arange(40) < np.arange(10, 30)[:, None]
    ids, positions = mask * np.arange(100, 120)[:, None], np.tile(np.arange(40), (20, 1))
    batch = batch_of(torch, ids=ids, mask=mask.astype(np.int64), positions=positions)
    np.testing.assert_array_equal(batch["ids"] > 0, batch["mask"])
    assert (batch["positions"] == np.arange(40)).all()
    own = batch["mask"].sum(axis=1, keepdims=True) + 90
    assert 0.15 < (batch["ids"] != own)[batch["mask"] > 0].mean() < 0.35


@pytest.mark.parametrize("body", [prunable.transposed_grouped, prunable.attention])
def test_a_fixed_batch_and_probabilities_are_trained_too(torch, body):
    from accc.tools.prune.problem import Problem
    from accc.tools.prune.recovery import Recovery

    def classifier(g, x):
        return g.op("Softmax", g.part(g.op("Flatten", body(g, x)), 1, 20, 30))

    problem = Problem(read_network(build(classifier, 8)), DATA)
    problem.calibrate()
    cut = problem.space.cut(counts := problem.space.sizes // 2)
    trained = Recovery(problem, 0)(cut, counts, 15, lambda *_: None)
    assert problem.scorer.probabilities
    assert problem.scorer(trained).reward > problem.scorer(cut).reward


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_classifier_keeps_its_last_layer_unless_training_improves_it(torch, monkeypatch, spoilt):
    """Training is faked: it mends both layers' weights, and may then spoil the last one's."""
    from accc.tools.prune.problem import Problem
    from accc.tools.prune.recovery import Recovery

    model = build(lambda g, x: prunable.linear(g, g.op("Flatten", g.op("Relu", x)), 288, 5))
    problem = Problem(read_network(model), DATA, classifier=True)
    problem.calibrate()
    first, head = (layer.weight for layer in problem.layers)
    dense, start = problem.network.constants, problem.network.copy()
    start.constants |= {name: 0.8 * dense[name] for name in (first, head)}
    trained = {first: dense[first], head: dense[head] * (-1 if spoilt else 1)}
    monkeypatch.setattr("accc.tools.prune.recovery.Distillation.__call__", lambda *_: trained)
    found = Recovery(problem, 0)(start, problem.space.sizes, 1, lambda *_: None).constants
    np.testing.assert_array_equal(found[first], dense[first])
    np.testing.assert_array_equal(found[head], (start.constants if spoilt else dense)[head])


def large_images(batch="n", side=24, stride=3, pattern="channels"):
    """Five early layers, of which two are a gate's, a branch beside them, and three late ones."""
    from accc.tools.prune.problem import Problem

    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", [batch, 3, side, side]), 3, 8))
    y = g.op("Relu", conv(g, g.op("Relu", prunable.squeeze_excite(g, x)), 4, 12))
    both = g.op("Concat", conv(g, x, 8, 4, 1), y, axis=1)
    late = g.op("Relu", conv(g, both, 16, 16, strides=[stride] * 2, pads=[1] * 4))
    model = g.model(conv(g, g.op("Relu", conv(g, late, 16, 16)), 16, 4))
    images = np.random.default_rng(0).normal(size=[32, 3, side, side]).astype(np.float32)
    return Problem(read_network(model), Data({"x": images}), pattern)


def test_early_layers_are_those_before_the_first_with_few_positions(torch):
    from accc.tools.prune.recovery import early_stage

    stage = early_stage(large_images())
    filters = [(8, 3, 3, 3), (8, 4), (4, 8), (4, 8, 3, 3), (12, 4, 3, 3)]
    assert [x.weight_shape for x in stage.layers if x.weight_shape != (4, 8, 1, 1)] == filters
    assert stage.hints[0] is stage.layers[-1] and all(x.is_conv for x in stage.hints)
    assert early_stage(large_images(side=12)) is None
    assert early_stage(large_images(stride=1)) is None


@pytest.mark.parametrize("batch", ["n", 3])
def test_early_steps_gain_more_than_steps_of_the_whole_alone(torch, monkeypatch, batch):
    from accc.tools.prune import recovery

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (problem := large_images(batch)).calibrate()
    refitted = problem.space.finish(counts := problem.space.sizes // 2)

    def gain():
        trained = recovery.Recovery(problem, 0)(refitted, counts, 4, lambda *_: None)
        return problem.scorer(trained).reward - problem.scorer(refitted).reward

    monkeypatch.setattr(recovery, "_EARLY_STEPS", 40)
    staged = gain()
    monkeypatch.setattr(recovery, "_EARLY_RATE", 3.0)
    harmful = gain()
    monkeypatch.setattr(recovery, "early_stage", lambda _: None)
    alone = gain()
    assert staged > 2 * abs(alone) and harmful == pytest.approx(alone, abs=1e-3)


def test_zeros_stay_where_there_are_early_layers(torch):
    from accc.tools.prune.recovery import Recovery

    (problem := large_images(pattern="unstructured")).calibrate()
    sparse = problem.space.finish(counts := problem.space.sizes // 2)
    trained = Recovery(problem, 0)(sparse, counts, 3, lambda *_: None)
    for layer in problem.layers:
        before, after = (x.constants[layer.weight] for x in (sparse, trained))
        assert (before != after).any() and ((before == 0) == (after == 0)).all()


@pytest.mark.parametrize("body", [prunable.residual, prunable.attention])
def test_a_refit_keeps_trained_layers_and_gains_from_extra_samples(body):
    from accc.tools.prune.problem import Problem

    (problem := Problem(read_network(build(body)), DATA[:12], rewarded=9)).calibrate()
    space, first = problem.space, problem.layers[0]
    cut = space.cut(counts := space.sizes // 2)
    trained = {name: 1.1 * cut.constants[name] for name in (first.weight, first.bias)}
    few, many = (space.refitted_to(counts, trained, extra) for extra in (None, DATA[12:]))
    np.testing.assert_array_equal(many.constants[first.weight], trained[first.weight])
    assert problem.scorer(many).reward > problem.scorer(few).reward + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_extra_samples_leave_a_whole_network_as_it_is(body):
    from accc.tools.prune.problem import Problem

    (problem := Problem(read_network(build(body)), DATA[:24])).calibrate()
    refitted = problem.space.refitted_to(problem.space.sizes, {}, DATA[24:])
    assert problem.scorer(refitted).relative_error < 1e-2


@pytest.mark.parametrize("body", [prunable.transposed_grouped, prunable.attention])
def test_padding_the_weights_as_on_a_gpu_changes_no_step(torch, body):
    from accc.tools.prune.optimiser import Optimiser

    network = normalise(read_network(build(body)), DATA)
    layers = find_layers(network)
    first = network.constants[layers[0].weight]
    network.constants[layers[0].weight] = first = first * (first > 0)
    variances = {x: np.ones(network.constants[x.bias].shape) for x in layers}

    def moved(tile):
        optimiser = Optimiser(network, variances, torch.device("cpu"), tile)
        random = torch.Generator().manual_seed(0)
        for _ in range(2):
            for x in optimiser.parameters.values():
                x.grad = torch.randn(x.shape, generator=random)
            with torch.no_grad():
                optimiser.step(torch.tensor(0.1))
        return {
            k: x.detach().numpy() - network.constants[k] for k, x in optimiser.parameters.items()
        }

    exact, padded = moved(1), moved(128)
    for name, change in exact.items():
        assert change.any() and relative_error(padded[name], change) < 1e-3
    np.testing.assert_array_equal(padded[layers[0].weight] != 0, first != 0)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", ["n", 32])
def test_a_cuda_graph_trains_as_single_launches_do(torch, monkeypatch, batch):
    from accc.tools.prune.problem import Problem
    from accc.tools.prune.recovery import Recovery

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    problem = Problem(read_network(build(prunable.attention, batch)), DATA)
    problem.calibrate()
    cut = problem.space.cut(counts := problem.space.sizes // 2)
    recovery, before = Recovery(problem, 0), problem.scorer(cut).reward
    replayed = problem.scorer(recovery(cut, counts, 20, lambda *_: None)).reward
    monkeypatch.setattr("accc.tools.prune.cuda_graphs._EAGER_STEPS", 20)
    launched = problem.scorer(recovery(cut, counts, 20, lambda *_: None)).reward
    assert recovery.device == "cuda" and launched > before
    assert replayed - before == pytest.approx(launched - before, rel=0.05)
