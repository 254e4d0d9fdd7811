"""Recovery by distillation: trains a pruned network to give the dense network's answers."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from accc.runtime.errors import Error, UnavailableError

try:
    import torch
except ImportError as error:
    raise UnavailableError(
        "--recover needs PyTorch; install accc with the extra [recover], or leave the option out"
    ) from error
from torch import Tensor

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.augmentation import Augmenter
from accc.tools.prune.differentiable import Differentiable, to_tensor
from accc.tools.prune.execution import fixed_batch, largest_tensor
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network
from accc.tools.prune.problem import Problem

# A step takes as many samples as give its largest tensor this many elements, within these bounds.
_STEP_ELEMENTS, _FEWEST_SAMPLES, _MOST_SAMPLES = 1 << 21, 16, 32
# A step moves a weight by this share of its filter's typical one, at the schedule's peak.
_RATE, _WARM_UP, _MOMENTUM = 0.003, 0.05, 0.9
# It moves a bias by this much of that share of the deviation of its output.
_BIAS_RATE = 0.1
# Inner results say far more about a sample than class scores do, so those count little.
_HINTS, _TEMPERATURE, _DIVERGENCE_WEIGHT = 4, 4.0, 0.2
# Of the quintic Newton-Schulz iteration in Jordan and others' Muon.
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


def _orthogonalised(x: Tensor) -> Tensor:
    """With singular values near 1, and then scaled so that its mean square is about 1."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.T).T
    (a, b, c), x = _NEWTON_SCHULZ, x / (x.norm() + 1e-30)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x * math.sqrt(x.shape[1])


class _Filters:
    """A layer's weight and bias in training.

    Folded batch normalisation leaves filters of very different sizes, so steps are relative to
    each. Muon's orthogonal steps make up for the normalisation that is gone.
    """

    def __init__(
        self, layer: Layer, network: Network, variances: Array, device: torch.device
    ) -> None:
        self.weight, self.bias = (
            to_tensor(network.constants[name], device).requires_grad_()
            for name in (layer.weight, layer.bias)
        )
        self._axis = int(layer.node.op_type == "MatMul" or layer.transposed)
        rows = self._rows(self.weight.detach())
        kept = rows != 0
        sizes = (rows.square().sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp(1)).sqrt()
        self._scale = sizes if kept.all() else sizes * kept
        self._momentum = torch.zeros_like(rows)
        self._spread = to_tensor(variances, device).sqrt()
        self._mean, self._square = torch.zeros_like(self.bias), torch.zeros_like(self.bias)

    def _rows(self, weight: Tensor) -> Tensor:
        return weight.movedim(self._axis, 0).flatten(1)

    def step(self, rate: float) -> None:
        if self.weight.grad is None or self.bias.grad is None:
            return
        for x in (self.weight, self.bias):  # as from the root of a variance of 0
            x.grad.nan_to_num_(0, 0, 0)
        gradient = self._rows(self.weight.grad) * self._scale
        self._momentum.lerp_(gradient, 1 - _MOMENTUM)
        change = _orthogonalised(gradient.lerp(self._momentum, _MOMENTUM)) * self._scale
        filters = self.weight.movedim(self._axis, 0)
        filters.sub_(change.reshape(filters.shape), alpha=rate)
        self._mean.lerp_(self.bias.grad, 1 - _MOMENTUM)
        self._square.lerp_(self.bias.grad.square(), 1 - _MOMENTUM)
        self.bias -= rate * _BIAS_RATE * self._spread * self._mean / (self._square.sqrt() + 1e-20)
        self.weight.grad = self.bias.grad = None


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = found.float(), wanted.float()
    spread = (wanted - wanted.mean()).square().mean()
    return torch.nn.functional.mse_loss(found, wanted) / torch.where(spread > 0, spread, 1)


def _hinted(layers: Sequence[Layer]) -> list[Layer]:
    """A few layers whose results are compared too: residual sums, or else any, up to the last."""
    convolutions = [layer for layer in layers if layer.is_conv]
    found = [layer for layer in layers if layer.shortcut] or convolutions or list(layers)
    return found[:: -ceil_div(len(found), _HINTS)]


class Recovery:
    """It is made before the search, so that a model that it cannot train is refused early."""

    def __init__(self, problem: Problem, steps: int, seed: int) -> None:
        self._problem, self._steps, self._seed = problem, steps, seed
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._device = torch.device(self.device)
        dense = problem.network
        wanted = np.clip(_STEP_ELEMENTS // largest_tensor(dense), _FEWEST_SAMPLES, _MOST_SAMPLES)
        self._batch = fixed_batch(dense) or int(wanted)
        self._runs = ceil_div(int(wanted), self._batch)
        self._hints = _hinted(problem.layers)
        self._names = list(dict.fromkeys([*problem.scorer.names, *(x.result for x in self._hints)]))
        self._teacher = self._differentiable(dense, [])

    def _differentiable(self, network: Network, trained: Sequence[str]) -> Differentiable:
        inputs = self._problem.samples.others.inputs
        shapes = {name: (self._batch, *x.shape[1:]) for name, x in inputs.items()}
        try:
            return Differentiable(network, shapes, trained, self._names, self._device)
        except Error as error:
            raise Error(f"--recover trains only models that accc compiles: {error}") from error

    def __call__(self, pruned: Network, counts: Array, report: Callable[[int], None]) -> Network:
        """`counts` are those that gave `pruned`. `report` hears how many steps are done."""
        problem, device = self._problem, self._device
        kept = {layer: problem.space.kept_outputs(layer, counts) for layer in problem.layers}
        trained, weights = list[_Filters](), dict[str, Tensor]()
        for layer, statistics in problem.calibration.statistics.items():
            trained.append(
                filters := _Filters(layer, pruned, statistics.variances[kept[layer]], device)
            )
            weights |= {layer.weight: filters.weight, layer.bias: filters.bias}
        student = self._differentiable(pruned, list(weights))
        channels = {x: to_tensor(np.flatnonzero(kept[x]), device) for x in self._hints}
        augmenter = Augmenter(problem.samples.others, self._seed, device)
        narrow = torch.autocast(device.type, torch.bfloat16, _has_bfloat16(device), False)
        for step in range(self._steps):
            for _ in range(self._runs):
                batch = augmenter.batch(self._batch)
                with narrow:
                    wanted = dict(zip(self._names, self._teacher(batch), strict=True))
                    found = dict(zip(self._names, student({**batch, **weights}), strict=True))
                self._loss(found, wanted, channels).backward()
            done = (step + 0.5) / self._steps
            with narrow, torch.no_grad():
                for filters in trained:
                    filters.step(_RATE * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))
            report(step + 1)
        recovered = pruned.copy()
        for name, x in weights.items():
            recovered.constants[name] = (
                x.detach().cpu().numpy().astype(pruned.constants[name].dtype)
            )
        return recovered

    def _loss(
        self,
        found: Mapping[str, Tensor],
        wanted: Mapping[str, Tensor],
        kept: Mapping[Layer, Tensor],
    ) -> Tensor:
        scorer = self._problem.scorer
        losses = [_relative_error(found[name], wanted[name]) for name in scorer.names]
        if scorer.classifier:
            x, y = (each[scorer.names[0]].flatten(1).float() for each in (found, wanted))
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
        return torch.stack(losses).mean() + torch.stack(hints).mean()


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
