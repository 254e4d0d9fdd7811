"""Paints images of the classes that a classifier's samples lack, by inverting the dense model.

Without them, recovery forgets those classes. Each image starts as a faded sample. It climbs the
dense model's score for its class under random crops, while the inner layers keep the means and
deviations that they have on the data, as in Yin and others' DeepInversion.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from accc.tools.prune.augmentation import Augmenter, Painted, colour_axis
from accc.tools.prune.differentiable import Differentiable, narrow_products, to_tensor
from accc.tools.prune.execution import fixed_batch
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network, kind
from accc.tools.prune.problem import Problem

# A class is rare if the dense model gives it to fewer samples than this.
_ENOUGH = 4
# Painted images are at most this share of the training's, if every sample's class is rare.
_SHARE = 0.7
# An image takes so many steps. Each of those is paid for by so many samples of training.
_STEPS, _TRAINED_A_STEP = 96, 2
# The elements of all images together, of which each takes two bytes.
_MOST_ELEMENTS = 1 << 31
# What is left of the first sample's contrast, and the first step's size in deviations of a pixel.
_FADED, _RATE = 0.3, 0.045
_MOMENTUM, _SQUARE_MOMENTUM = 0.5, 0.9
_STATISTICS_WEIGHT = 20.0
# The spectrum and the colours come from so many samples. Waves count alike up to this frequency.
_PRIOR_SAMPLES, _LOWEST_FREQUENCY = 64, 4
_MOVING = ("Transpose", "Reshape", "Identity")


def _is_smooth_in(network: Network, name: str) -> bool:
    """Whether an input of integers is only moved about before it becomes floats."""
    return all(
        _is_smooth_in(network, node.output[0]) if kind(node) in _MOVING else kind(node) == "Cast"
        for node in network.readers().get(name, [])
    )


def _root_mean_square(x: Tensor) -> Tensor:
    return x.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-20


class _Statistics(torch.autograd.Function):  # type: ignore[misc]
    """The deviations and then the means of the last axis. Autograd would take many more passes."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        others, count = list(range(x.ndim - 1)), x.shape[:-1].numel()
        means = x.sum(others, dtype=torch.float32) / count
        squares = torch.linalg.vector_norm(x, dim=others, dtype=torch.float32).square() / count
        deviations = (squares - means.square()).clamp(1e-6 * squares + 1e-20).sqrt()
        context.save_for_backward(x, deviations, means)
        return torch.cat([deviations, means])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        x, deviations, means = context.saved_tensors
        of_deviations, of_means = (gradient / x.shape[:-1].numel()).chunk(2)
        slopes = of_deviations / deviations
        return torch.addcmul((of_means - slopes * means).to(x.dtype), x, slopes.to(x.dtype))


class _Prior:
    """Filters a change so that it is more like these images: smooth, and of their colours."""

    def __init__(self, images: Tensor) -> None:
        self.centre = images.mean((0, 2, 3), keepdim=True)
        images = images - self.centre
        self.deviation = images.std()
        amplitudes = torch.fft.rfft2(images).abs().square().mean((0, 1)).sqrt()
        spectrum = amplitudes.clamp(max=amplitudes[_LOWEST_FREQUENCY, 0]).sqrt()
        pixels = images.movedim(1, 0).flatten(1)
        variances, axes = torch.linalg.eigh(pixels @ pixels.T)
        colours = axes * variances.clamp(0) ** 0.25 @ axes.T
        self._spectrum, self._colours = (x / (x.max() + 1e-20) for x in (spectrum, colours))

    def __call__(self, change: Tensor) -> Tensor:
        change = torch.fft.irfft2(torch.fft.rfft2(change) * self._spectrum, change.shape[2:])
        return (self._colours @ change.flatten(2)).view(change.shape)


class _Painter:
    """Its images have their colours on axis 1, whichever `axis` the model has them on."""

    def __init__(
        self, problem: Problem, hints: Sequence[Layer], batch: int, seed: int, device: torch.device
    ) -> None:
        ((self._name, self._samples),) = problem.samples.others.inputs.items()
        self._axis, self._device = colour_axis(self._samples) or 1, device
        self._batch, self._probabilities = batch, problem.scorer.probabilities
        self._outputs = list(dict.fromkeys([problem.scorer.names[0], *(x.result for x in hints)]))
        shapes = {self._name: (batch, *self._samples.shape[1:])}
        self._dense = Differentiable(problem.network, shapes, [], self._outputs, device)
        self._augmenter, self._statistics = Augmenter(problem.samples.others, seed, device), {}
        for layer in hints:
            results = to_tensor(problem.calibration.statistics[layer].results, device)
            self._statistics[layer] = torch.cat(torch.std_mean(results, 1))
        self._prior = _Prior(self._images(0, _PRIOR_SAMPLES))
        self._range = float(self._samples.min()), float(self._samples.max())

    def _images(self, first: int, count: int) -> Tensor:
        samples = self._samples.take(range(first, first + count), 0, mode="wrap")
        return to_tensor(samples, self._device).float().movedim(self._axis, 1)

    def _run(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and all outputs by name."""
        with narrow_products(self._device):
            found = self._dense({self._name: images.movedim(1, self._axis)})
        scores = found[0].flatten(1).float()
        logits = scores.clamp(1e-30).log() if self._probabilities else scores
        return logits, dict(zip(self._outputs, found, strict=True))

    def has_gradient(self) -> bool:
        """A model that rounds its input to integers has none."""
        return bool(self._run(self._images(0, self._batch).requires_grad_())[0].requires_grad)

    def rare_classes(self) -> tuple[Tensor, float]:
        """Those, the rarest first, and the share of the samples that are in them.

        As Good and Turing argued, that share also says how often new data will bring a class that
        the samples lack. It is small where the model serves only a few of its classes.
        """
        classes = self._run(self._images(0, self._batch))[0].shape[1]
        count = min(len(self._samples), 4 * _ENOUGH * classes)
        batches = (self._images(first, self._batch) for first in range(0, count, self._batch))
        found = torch.cat([self._run(x)[0].argmax(1) for x in batches])[:count]
        counts, order = found.bincount(minlength=classes).sort(stable=True)
        return order[rare := counts < _ENOUGH], int(counts[rare].sum()) / count

    def _loss(self, images: Tensor, classes: Tensor) -> Tensor:
        scores, results = self._run(self._augmenter.cropped(images))
        errors = []
        for layer, wanted in self._statistics.items():
            found = _Statistics.apply(results[layer.result].movedim(layer.axis, -1))
            errors.append((found - wanted).norm() / (wanted.norm() + 1e-20))
        misfit = torch.stack(errors).mean()
        return functional.cross_entropy(scores, classes) + _STATISTICS_WEIGHT * misfit

    def __call__(self, first: int, classes: Tensor) -> Tensor:
        """A batch, from the samples from `first` on. It takes Adam's steps, through the prior."""
        prior, start = self._prior, self._augmenter.cropped(self._images(first, self._batch))
        images = prior.centre.lerp(start, _FADED)
        mean, square = torch.zeros_like(images), torch.zeros_like(images)
        for step in range(_STEPS):
            (gradient,) = torch.autograd.grad(self._loss(images.requires_grad_(), classes), images)
            gradient = prior(gradient.nan_to_num_(0, 0, 0))
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.lerp_(gradient.square(), 1 - _SQUARE_MOMENTUM)
            change = prior(mean / (square.sqrt() + 1e-20))
            size = _RATE * (1 - step / _STEPS) * prior.deviation / _root_mean_square(change)
            images = images.detach().addcmul(change, size, value=-1).clamp_(*self._range)
        return images


def painted(
    problem: Problem,
    hints: Sequence[Layer],
    batch: int,
    trained: int,
    seed: int,
    device: torch.device,
    report: Callable[[int, int], None],
) -> Painted | None:
    """Images for a training on so many samples, or None if it needs none or cannot afford a batch.

    `report` hears how many of how many are done.
    """
    (name, samples), *others = problem.samples.others.inputs.items()
    affordable = min(trained // (_STEPS * _TRAINED_A_STEP), _MOST_ELEMENTS // samples[0].size)
    axis, batch = colour_axis(samples), fixed_batch(problem.network) or batch
    if others or not problem.scorer.classifier or not axis or affordable < batch:
        return None
    if samples.dtype == np.uint8 and not _is_smooth_in(problem.network, name):
        return None
    paint = _Painter(problem, hints, batch, seed, device)
    rare, need = paint.rare_classes()
    count = round(affordable // batch * need) * batch
    if not count or not paint.has_gradient():
        return None
    # Shuffled, since neighbouring classes are often alike, and a batch should be like the data.
    wanted = rare[to_tensor(np.random.default_rng(seed).permutation(count), device) % len(rare)]
    shape = np.moveaxis(samples, axis, 1).shape[1:]
    images = torch.empty(count, *shape, dtype=torch.bfloat16, device=device)
    for first in range(0, count, batch):
        images[first : first + batch] = paint(first, wanted[first : first + batch])
        report(first + batch, count)
    return Painted(images, min(_SHARE * need, count / (count + len(samples))))
