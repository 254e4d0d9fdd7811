"""Makes new samples from the user's, since a few hundred are soon learnt by heart.

The dense model answers whatever it is shown, so no change can make a target wrong. It only has to
stay like the data: images are cropped, mirrored and patched together, other floats are blended,
and tokens are swapped between samples.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from accc.runtime.data import Data
from accc.runtime.formats import Array
from accc.tools.prune.differentiable import to_tensor

_MOST_COLOURS, _LEAST_SIDE = 4, 8
# The least side of a crop, and how far it may reach over the edge, as shares of the image's side.
_CROP, _OVERHANG = 0.7, 0.125
# The shares of images that get a patch of another, of floats that are blended, and of tokens.
_PATCHED, _BLENDED, _SWAPPED = 0.5, 0.5, 0.15
# Integers with fewer values than this are masks or segments, not tokens.
_VOCABULARY = 16


def _colour_axis(x: Array) -> int | None:
    """None unless these are images."""
    if x.ndim != 4 or not (x.dtype.kind == "f" or x.dtype == np.uint8):
        return None
    for axis, sides in ((1, x.shape[2:]), (3, x.shape[1:3])):
        if x.shape[axis] <= _MOST_COLOURS and min(sides) >= _LEAST_SIDE:
            return axis
    return None


def _padding_token(x: Array) -> int | None:
    """The commonest value, or None unless these are tokens, which positions are not."""
    if x.ndim != 2 or x.dtype.kind != "i" or (x == x[0]).all():
        return None
    values, counts = np.unique(x, return_counts=True)
    return int(values[counts.argmax()]) if len(values) >= _VOCABULARY else None


class Augmenter:
    """Draws batches. Every sample comes once before any comes again."""

    def __init__(self, samples: Data, seed: int, device: torch.device) -> None:
        self._samples, self._device = samples, device
        self._random, self._waiting = np.random.default_rng(seed), np.zeros(0, np.int64)
        self._colours = {name: _colour_axis(x) for name, x in samples.inputs.items()}
        self._padding = {name: _padding_token(x) for name, x in samples.inputs.items()}

    def batch(self, size: int) -> Mapping[str, Tensor]:
        random, count = self._random, len(self._samples)
        while len(self._waiting) < size:
            self._waiting = np.concatenate([self._waiting, random.permutation(count)])
        chosen, self._waiting = np.split(self._waiting, [size])
        others, seed, batch = random.integers(count, size=size), random.integers(1 << 32), {}
        for name, samples in self._samples.inputs.items():
            x, other = (to_tensor(samples[which], self._device) for which in (chosen, others))
            alike = np.random.default_rng(seed)  # inputs that go together change together
            if axis := self._colours[name]:
                x, other = (self._cropped(y.movedim(axis, 1).float(), alike) for y in (x, other))
                x = torch.where(self._patches(x.shape, alike), other, x).movedim(1, axis)
                x = x.round().long() if samples.dtype == np.uint8 else x
            elif (padding := self._padding[name]) is not None:
                swapped = self._tensor(alike.random(x.shape) < _SWAPPED)
                x = torch.where(swapped & (x != padding) & (other != padding), other, x)
            elif x.is_floating_point():
                share = alike.uniform(0, 0.5, size) * (alike.random(size) < _BLENDED)
                blend = x.lerp(other, self._tensor(share).reshape(-1, *[1] * (x.ndim - 1)))
                x = torch.where(blend.isfinite(), blend, x)
            batch[name] = x
        return batch

    def _tensor(self, x: Array) -> Tensor:
        return to_tensor(x, self._device)

    def _cropped(self, images: Tensor, random: np.random.Generator) -> Tensor:
        count = len(images)
        sides = np.minimum(random.uniform(_CROP, 2 - _CROP, (count, 1)), 1).repeat(2, axis=1)
        reach = 1 - sides + 2 * _OVERHANG
        # Whole pixels, so that a crop of the full size is not blurred.
        pixels = np.array(images.shape[:1:-1]) / 2
        shifts = np.rint(random.uniform(-reach, reach) * pixels) / pixels
        sides[:, 0] *= random.choice([-1, 1], count)
        maps = np.dstack([sides[:, None] * np.eye(2), shifts])
        grid = functional.affine_grid(self._tensor(maps), list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    def _patches(self, shape: torch.Size, random: np.random.Generator) -> Tensor:
        count, _, *sides = shape
        halves = np.sqrt(random.random((count, 1))) / 2 * (random.random((count, 1)) < _PATCHED)
        rows, columns = (
            np.abs(np.linspace(0, 1, side) - random.random((count, 1))) < halves for side in sides
        )
        return self._tensor(rows[:, None, :, None] & columns[:, None, None, :])
