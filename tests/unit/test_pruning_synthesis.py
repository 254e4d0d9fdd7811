"""Images that are painted for the classes that a classifier's samples lack."""

from dataclasses import replace

import numpy as np
import pytest
from networks import Graph
from prunable import conv, run
from support import data_file

from accc.runtime.data import Data
from accc.tools.prune.loading import read_network
from accc.tools.prune.problem import Problem
from accc.tools.prune.rival import rival_counts

SIDE, BATCH = 12, 8


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def brightest_colour(before=lambda g, x: x, after=lambda g, x: x, dtype="float32", batch="n"):
    """Its three classes are the colours, which are last."""
    g = Graph()
    x = g.op("Cast", before(g, g.input("x", [batch, SIDE, SIDE, 3], dtype)), to=1)
    spread = np.eye(3, dtype=np.float32).repeat(2, axis=0)[..., None, None]
    x = g.op("Conv", g.op("Transpose", x, perm=[0, 3, 1, 2]), g.constant(spread / 32))
    x = g.op("Conv", g.op("Relu", x), g.constant(spread.transpose(1, 0, 2, 3) * 2))
    return g.model(after(g, g.op("ReduceMean", x, axes=[2, 3], keepdims=0)))


def problem_of(model, counts=(5, 4, 3), dtype="float32", classifier=True):
    """Recovery's samples have each class so many times."""
    classes = np.repeat(np.arange(3), counts)
    pixels = np.random.default_rng(0).integers(200, size=(len(classes), SIDE, SIDE, 3))
    data = Data({"x": (pixels + 50 * np.eye(3)[classes][:, None, None]).astype(dtype)})
    (problem := Problem(read_network(model), data, classifier=classifier)).calibrate()
    problem.samples = replace(problem.samples, others=data)
    return problem


def paint(torch, problem, batches=4, batch=BATCH):
    from accc.tools.prune import synthesis

    trained = batches * batch * synthesis._STEPS * synthesis._TRAINED_A_STEP
    hints, cpu = problem.layers[::3], torch.device("cpu")
    return synthesis.painted(problem, hints, batch, trained, 0, cpu, lambda *_: None)


@pytest.mark.parametrize(
    ("dtype", "softmax", "batch"),
    [("float32", False, "n"), ("uint8", True, "n"), ("uint8", False, 5)],
)
def test_a_rare_class_is_painted(torch, monkeypatch, dtype, softmax, batch):
    from accc.tools.prune.augmentation import augmented

    monkeypatch.setattr("accc.tools.prune.synthesis._STATISTICS_WEIGHT", 1.0)
    after = (lambda g, x: g.op("Softmax", x)) if softmax else lambda g, x: x
    problem = problem_of(brightest_colour(after=after, dtype=dtype, batch=batch), dtype=dtype)
    painted = paint(torch, problem)
    count = len(painted.images)
    assert count == (BATCH if batch == "n" else 10)  # a quarter, as of the samples
    assert painted.share == pytest.approx(0.7 / 4)
    assert (painted.images.float().mean((2, 3)).argmax(1) == 2).all()

    def third(painted):
        made = augmented(problem.samples.others, 400, 0, painted).inputs["x"]
        assert made.dtype == dtype
        return (made.mean((1, 2)).argmax(1) == 2).mean()

    assert third(painted) - third(None) == pytest.approx(painted.share * 3 / 4, abs=0.06)


def test_nothing_is_painted_without_need_or_means(torch):
    def rounded(g, x):
        return g.op("Cast", x, to=2)

    def shifted(g, x):
        return g.op("BitShift", x, g.constant(np.uint8(1)), direction="RIGHT")

    assert paint(torch, problem_of(brightest_colour(), counts=(4, 4, 4))) is None
    assert paint(torch, problem_of(brightest_colour(), counts=(6, 6, 0))) is None
    assert paint(torch, problem_of(brightest_colour(), classifier=False)) is None
    assert paint(torch, problem_of(brightest_colour()), batches=0) is None
    assert paint(torch, problem_of(brightest_colour(rounded))) is None
    assert paint(torch, problem_of(brightest_colour(shifted, dtype="uint8"), dtype="uint8")) is None


def test_the_statistics_have_the_gradient_of_their_definition(torch):
    from accc.tools.prune.synthesis import _Statistics

    random = torch.Generator().manual_seed(0)
    x = (torch.randn(4, 5, 3, generator=random) + 2).requires_grad_()
    weights = torch.randn(6, generator=random)
    found, wanted = _Statistics.apply(x), torch.cat(torch.std_mean(x, (0, 1), correction=0))
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y @ weights, x) for y in (found, wanted)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recovery_trains_on_the_painted_images(torch, monkeypatch, device):
    from accc.tools.prune.recovery import Recovery

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    problem = problem_of(brightest_colour(dtype="uint8"), dtype="uint8")
    cut = problem.space.cut(counts := problem.space.sizes // 2)
    recovery, lines = Recovery(problem, 0), []
    plain = recovery(cut, counts, 6, lambda *_: None)
    count = recovery.paint(800, lambda line, done: lines.append((line, done)))
    assert count and lines[-1] == (f"image {count} of {count}", True)
    trained, weight = recovery(cut, counts, 6, lambda *_: None), problem.layers[0].weight
    assert (trained.constants[weight] != plain.constants[weight]).any()
    assert problem.scorer(trained).reward > problem.scorer(cut).reward


@pytest.mark.slow
def test_resnet20_knows_the_classes_that_it_paints(torch):
    train = np.load(data_file("vision/cifar10_train_1000.npz"))
    network = read_network(data_file("vision/resnet20_cifar10.onnx"))
    problem = Problem(network, Data({"images": train["images"][train["labels"] < 5][:12]}))
    problem.calibrate()
    images = paint(torch, problem, 2, 20).images.float().movedim(1, 3).round().byte().numpy()
    (logits,) = run(network.to_model(), {"images": images})
    assert np.bincount(logits.argmax(1), minlength=10).min() >= 3  # of four each


def test_the_rival_spares_layers_that_the_samples_cannot_retrain():
    g = Graph()
    x = g.op("Relu", conv(g, g.input("x", ["n", 3, 16, 16]), 3, 32))
    for stride in (1, 4, 1):
        x = g.op("Relu", conv(g, x, 32, 32, strides=[stride] * 2, pads=[1] * 4))
    model = read_network(g.model(conv(g, x, 32, 4)))

    def counts(samples):
        images = np.random.default_rng(0).normal(size=[samples + 8, 3, 16, 16]).astype(np.float32)
        (problem := Problem(model, Data({"x": images}), rewarded=8)).calibrate()
        return rival_counts(problem, problem.budget(0.3))

    few, many = counts(40), counts(300)
    assert (np.diff(many) > 0).all()
    assert (few[2:] > many[2:]).all() and few[:2].sum() < many[:2].sum()
