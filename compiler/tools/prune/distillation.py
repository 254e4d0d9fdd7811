"""Trains layers of a pruned network to give the dense network's results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.augmentation import Augmenter, Painted
from accc.tools.prune.cuda_graphs import Replayed
from accc.tools.prune.differentiable import Differentiable, narrow_products, to_tensor
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network
from accc.tools.prune.optimiser import Optimiser
from accc.tools.prune.problem import Problem

# The share of the steps in which the rate rises.
_WARM_UP = 0.05
# Inner results say far more about a sample than class scores do, so those count little.
_TEMPERATURE, _DIVERGENCE_WEIGHT = 4.0, 0.1


@dataclass(frozen=True)
class Stage:
    """Trains `layers` to match the results of the `hints`, and some of the model's `outputs`.

    A step has `samples` samples, in batches of `batch`. At the schedule's peak, it moves a weight
    by `rate` times its filter's typical one.
    """

    layers: Sequence[Layer]
    hints: Sequence[Layer]
    outputs: Sequence[str]
    samples: int
    batch: int
    rate: float


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    error = torch.linalg.vector_norm(found - wanted, dtype=torch.float32).square() / found.numel()
    spread = wanted.var(correction=0).float()
    return error / torch.where(spread > 0, spread, 1)


class Distillation:
    def __init__(self, problem: Problem, stage: Stage, seed: int, device: torch.device) -> None:
        self._problem, self._stage, self._seed, self._device = problem, stage, seed, device
        self._names = list(dict.fromkeys([*stage.outputs, *(x.result for x in stage.hints)]))
        self._teacher = self._differentiable(problem.network, [])

    def _differentiable(self, network: Network, trained: Sequence[str]) -> Differentiable:
        inputs = self._problem.samples.others.inputs
        shapes = {name: (self._stage.batch, *x.shape[1:]) for name, x in inputs.items()}
        try:
            return Differentiable(network, shapes, trained, self._names, self._device)
        except Error as error:
            raise Error(f"--recover trains only models that accc compiles: {error}") from error

    def __call__(
        self,
        pruned: Network,
        counts: Array,
        steps: int,
        report: Callable[[int], None],
        painted: Painted | None = None,
    ) -> dict[str, Array]:
        """The trained weights and biases. `report` hears how many steps are done."""
        problem, stage, device = self._problem, self._stage, self._device
        kept = {layer: problem.space.kept_outputs(layer, counts) for layer in stage.layers}
        variances = {x: problem.calibration.statistics[x].variances[y] for x, y in kept.items()}
        weights = (optimiser := Optimiser(pruned, variances, device)).parameters
        student = self._differentiable(pruned, list(weights))
        channels = {x: to_tensor(np.flatnonzero(kept[x]), device) for x in stage.hints}
        augmenter = Augmenter(problem.samples.others, self._seed, device, painted)
        narrow = narrow_products(device)

        def step(rate: Tensor, *batches: Mapping[str, Tensor]) -> None:
            for batch in batches:
                with narrow:
                    wanted = dict(zip(self._names, self._teacher(batch), strict=True))
                    found = dict(zip(self._names, student({**batch, **weights}), strict=True))
                self._loss(found, wanted, channels).backward()
            with narrow, torch.no_grad():
                optimiser.step(rate)

        replayed, runs = Replayed(step, device), ceil_div(stage.samples, stage.batch)
        for done in range(1, steps + 1):
            share = (done - 0.5) / steps
            rate = stage.rate * min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))
            replayed(rate, [augmenter.batch(stage.batch) for _ in range(runs)])
            report(done)
        return {
            name: x.detach().cpu().numpy().astype(pruned.constants[name].dtype)
            for name, x in weights.items()
        }

    def _loss(
        self,
        found: Mapping[str, Tensor],
        wanted: Mapping[str, Tensor],
        kept: Mapping[Layer, Tensor],
    ) -> Tensor:
        scorer, outputs = self._problem.scorer, self._stage.outputs
        losses = [_relative_error(found[name], wanted[name]) for name in outputs]
        if outputs and scorer.classifier:
            x, y = (each[outputs[0]].flatten(1).float() for each in (found, wanted))
            if scorer.probabilities:
                x, y = (each.clamp(1e-12).log() for each in (x, y))
            x, y = ((each / _TEMPERATURE).log_softmax(1) for each in (x, y))
            losses[0] = (y.exp() * (y - x)).sum(1).mean() * _DIVERGENCE_WEIGHT
        hints = []
        for layer, channels in kept.items():
            x, y = found[layer.result], wanted[layer.result]
            if len(channels) < y.shape[layer.axis]:
                y = y.movedim(layer.axis, -1)[..., channels].movedim(-1, layer.axis)
            hints.append(_relative_error(*((x.relu(), y.relu()) if layer.rectified else (x, y))))
        return torch.stack([torch.stack(each).mean() for each in (losses, hints) if each]).sum()
