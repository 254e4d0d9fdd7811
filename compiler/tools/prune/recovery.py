"""Recovery by distillation: trains a pruned network to give the dense network's answers."""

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
from accc.tools.prune.cuda_graphs import Replayed
from accc.tools.prune.differentiable import Differentiable, to_tensor
from accc.tools.prune.execution import fixed_batch, largest_tensor
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network
from accc.tools.prune.optimiser import Optimiser
from accc.tools.prune.problem import Problem

# A step takes as many samples as give its largest tensor this many elements, within two bounds.
_STEP = {"cpu": (1 << 21, 16, 32), "cuda": (1 << 25, 64, 128)}
# They run in several batches if that tensor would have more elements than this.
_BATCH_ELEMENTS = 1 << 26
# A step moves a weight by this share of its filter's typical one, at the schedule's peak.
_RATE, _WARM_UP = 0.0015, 0.05
# Inner results say far more about a sample than class scores do, so those count little, and a
# classifier gets more hints.
_HINTS, _CLASSIFIER_HINTS, _TEMPERATURE, _DIVERGENCE_WEIGHT = 4, 8, 4.0, 0.1


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = found.float(), wanted.float()
    spread = (wanted - wanted.mean()).square().mean()
    return torch.nn.functional.mse_loss(found, wanted) / torch.where(spread > 0, spread, 1)


def _hinted(layers: Sequence[Layer], most: int) -> list[Layer]:
    """A few layers whose results are compared too: residual sums, or else any, up to the last."""
    convolutions = [layer for layer in layers if layer.is_conv]
    found = [layer for layer in layers if layer.shortcut] or convolutions or list(layers)
    return found[:: -ceil_div(len(found), most)]


class Recovery:
    """It is made before the search, so that a model that it cannot train is refused early."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._seed = problem, seed
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._device = torch.device(self.device)
        dense = problem.network
        (elements, fewest, most), largest = _STEP[self.device], largest_tensor(dense)
        wanted = int(np.clip(elements // largest, fewest, most))
        self._batch = fixed_batch(dense) or int(np.clip(_BATCH_ELEMENTS // largest, 1, wanted))
        self._runs = ceil_div(wanted, self._batch)
        self._hints = _hinted(
            problem.layers, _CLASSIFIER_HINTS if problem.scorer.classifier else _HINTS
        )
        self._names = list(dict.fromkeys([*problem.scorer.names, *(x.result for x in self._hints)]))
        self._teacher = self._differentiable(dense, [])

    def _differentiable(self, network: Network, trained: Sequence[str]) -> Differentiable:
        inputs = self._problem.samples.others.inputs
        shapes = {name: (self._batch, *x.shape[1:]) for name, x in inputs.items()}
        try:
            return Differentiable(network, shapes, trained, self._names, self._device)
        except Error as error:
            raise Error(f"--recover trains only models that accc compiles: {error}") from error

    def __call__(
        self, pruned: Network, counts: Array, steps: int, report: Callable[[int], None]
    ) -> Network:
        """`counts` are those that gave `pruned`. `report` hears how many steps are done."""
        try:
            return self._trained(pruned, counts, steps, report)
        except torch.OutOfMemoryError as error:
            raise UnavailableError(
                "the GPU has too little free memory for --recover; free some, or set "
                "CUDA_VISIBLE_DEVICES to nothing to train on the processor"
            ) from error

    def _trained(
        self, pruned: Network, counts: Array, steps: int, report: Callable[[int], None]
    ) -> Network:
        problem, device = self._problem, self._device
        kept = {layer: problem.space.kept_outputs(layer, counts) for layer in problem.layers}
        variances = {x: y.variances[kept[x]] for x, y in problem.calibration.statistics.items()}
        weights = (optimiser := Optimiser(pruned, variances, device)).parameters
        student = self._differentiable(pruned, list(weights))
        channels = {x: to_tensor(np.flatnonzero(kept[x]), device) for x in self._hints}
        augmenter = Augmenter(problem.samples.others, self._seed, device)
        narrow = torch.autocast(device.type, torch.bfloat16, _has_bfloat16(device), False)

        def step(rate: Tensor, *batches: Mapping[str, Tensor]) -> None:
            for batch in batches:
                with narrow:
                    wanted = dict(zip(self._names, self._teacher(batch), strict=True))
                    found = dict(zip(self._names, student({**batch, **weights}), strict=True))
                self._loss(found, wanted, channels).backward()
            with narrow, torch.no_grad():
                optimiser.step(rate)

        replayed = Replayed(step, device)
        for done in range(1, steps + 1):
            share = (done - 0.5) / steps
            rate = _RATE * min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))
            replayed(rate, [augmenter.batch(self._batch) for _ in range(self._runs)])
            report(done)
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
