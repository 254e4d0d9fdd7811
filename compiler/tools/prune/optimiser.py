"""Muon for the layers' weights, and Adam for their biases.

Folded batch normalisation leaves filters of very different sizes, so steps are relative to each.
Muon's orthogonal steps make up for the normalisation that is gone.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.differentiable import to_tensor
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network

_MOMENTUM = 0.9
# A step moves a bias by this much of the rate, in deviations of its output.
_BIAS_RATE = 0.1
# Of the quintic Newton-Schulz iteration in Jordan and others' Muon.
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
# On a GPU launches cost more than zeros, so the matrices are padded to a multiple of this.
_GPU_TILE = 128


def _orthogonalised(x: Tensor) -> Tensor:
    """A stack of wide matrices, with their singular values moved near 1. Zero padding stays."""
    (a, b, c), x = _NEWTON_SCHULZ, x / (x.norm(dim=(1, 2), keepdim=True) + 1e-30)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _gradient(x: Tensor) -> Tensor:
    """It takes the gradient away. One that no loss depends on is zero."""
    gradient, x.grad = x.grad, None
    return torch.zeros_like(x) if gradient is None else gradient


class _Stack:
    """Weights that take their steps together. Each comes with the axis of its filters."""

    def __init__(self, weights: Sequence[tuple[Tensor, int]], tile: int) -> None:
        self._weights = weights
        filters = [x.detach().movedim(axis, 0) for x, axis in weights]
        sides = np.max([sorted(x.flatten(1).shape) for x in filters], axis=0)
        shape = len(weights), *(ceil_div(int(side), tile) * tile for side in sides)
        self._work, self._momentum, self._scale = filters[0].new_zeros(3, *shape)
        # Views of each one's place, in the shape of its filters.
        self._places = [self._place(*pair) for pair in zip(self._work, filters, strict=True)]
        for scale, x in zip(self._scale, filters, strict=True):
            rows = x.flatten(1)
            kept = rows != 0
            squares = rows.square().sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp(1)
            # The last factor gives an orthogonal matrix a mean square of 1.
            self._place(scale, x).copy_(
                (squares.sqrt() * kept * max(rows.shape) ** 0.5).view(x.shape)
            )

    @staticmethod
    def _place(matrix: Tensor, filters: Tensor) -> Tensor:
        count, length = filters.flatten(1).shape
        return (matrix.T if count > length else matrix)[:count, :length].view(filters.shape)

    def step(self, rate: Tensor) -> None:
        for (weight, axis), place in zip(self._weights, self._places, strict=True):
            place.copy_(_gradient(weight).movedim(axis, 0))
        gradients = self._work.nan_to_num_(0, 0, 0).mul_(self._scale)
        self._momentum.lerp_(gradients, 1 - _MOMENTUM)
        changes = _orthogonalised(gradients.lerp_(self._momentum, _MOMENTUM))
        torch.mul(changes, self._scale, out=self._work)
        for (weight, axis), place in zip(self._weights, self._places, strict=True):
            weight.movedim(axis, 0).addcmul_(place, rate, value=-1)


class Optimiser:
    """Trains the layers whose outputs have these `variances`. Weights that are zero stay so."""

    def __init__(
        self,
        network: Network,
        variances: Mapping[Layer, Array],
        device: torch.device,
        tile: int | None = None,
    ) -> None:
        names = [name for layer in variances for name in (layer.weight, layer.bias)]
        self.parameters = {
            x: to_tensor(network.constants[x], device).requires_grad_() for x in names
        }
        tile = tile or (_GPU_TILE if device.type == "cuda" else 1)
        alike = defaultdict(list)
        for layer in variances:
            weight = self.parameters[layer.weight]
            axis = int(layer.node.op_type == "MatMul" or layer.transposed)
            short, long = sorted((weight.shape[axis], weight.numel() // weight.shape[axis]))
            # Padding grows a long side to no more than four times its tiles.
            size = long if tile == 1 else ceil_div(long, tile).bit_length() // 2
            alike[ceil_div(short, tile), size].append((weight, axis))
        self._stacks = [_Stack(weights, tile) for weights in alike.values()]
        self._biases = [self.parameters[layer.bias] for layer in variances]
        self._spread = to_tensor(np.concatenate(list(variances.values())), device).sqrt()
        self._mean, self._square = self._spread.new_zeros(2, len(self._spread))

    def step(self, rate: Tensor) -> None:
        """Moves each weight by about `rate` times its filter's typical one, under `no_grad`."""
        for stack in self._stacks:
            stack.step(rate)
        # NaN comes from the root of a variance of 0, for one.
        gradient = torch.cat([_gradient(x) for x in self._biases]).nan_to_num_(0, 0, 0)
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._square.lerp_(gradient.square(), 1 - _MOMENTUM)
        change = rate * _BIAS_RATE * self._spread * self._mean / (self._square.sqrt() + 1e-20)
        torch._foreach_sub_(self._biases, change.split([len(x) for x in self._biases]))
