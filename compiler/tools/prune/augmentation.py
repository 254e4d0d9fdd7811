"""Makes new samples from the user's, since a few hundred are soon learnt by heart.

The dense model answers whatever it is shown, so no change can make a target wrong. It only has to
stay like the data: images are cropped, mirrored, recoloured and mixed, other floats are blended,
and tokens are swapped between samples. All of it runs on the training device.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from accc.runtime.data import Data
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.differentiable import to_tensor

_MOST_COLOURS, _LEAST_SIDE = 4, 8
# The least side of a crop, as a share of the image's side and in pixels.
_CROP, _CROP_PIXELS = 0.35, 22
# How far a crop may reach over the edge, as a share of the side, and the share of whole images.
_OVERHANG, _WHOLE = 0.125, 0.2
# The most that an aspect ratio and the colours change, as logarithms.
_ASPECT, _COLOUR = 0.2, 0.3
# The shares of images that get a patch of another, and that are blended with one.
_PATCHED, _MIXED = 0.5, 0.3
# The shares of other floats that are blended, and of tokens that are swapped.
_BLENDED, _SWAPPED = 0.5, 0.3
# Integers with fewer values than this are masks or segments, not tokens.
_VOCABULARY = 16
# Samples of an input stay on the host if they take more bytes than this.
_RESIDENT_BYTES = 1 << 30
# Samples that are made in advance take about this many bytes at most, and come so many at once.
_MADE_BYTES, _AT_ONCE = 1 << 30, 16


@dataclass(frozen=True)
class Painted:
    """Images that stand in for a `share` of the samples. Their colours are on axis 1.

    They are only cropped: there are many of them, and mixing would hide their classes.
    """

    images: Tensor
    share: float


def colour_axis(x: Array) -> int | None:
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


class _Input:
    """The samples of one input, and what kind of thing they are."""

    def __init__(self, samples: Array, device: torch.device) -> None:
        self._samples, self._device = samples, device
        self.colour_axis, self.padding = colour_axis(samples), _padding_token(samples)
        self._range = (float(samples.min()), float(samples.max())) if self.colour_axis else ()
        wide = to_tensor(samples[:1], device).nbytes * len(samples)
        resident = device.type != "cpu" and wide <= _RESIDENT_BYTES
        self._resident = to_tensor(samples, device) if resident else None

    def __getitem__(self, which: Tensor) -> Tensor:
        if self._resident is None:
            return to_tensor(self._samples[which.cpu().numpy()], self._device)
        return self._resident[which]

    def like_these(self, images: Tensor) -> Tensor:
        """Floats whose colours are on axis 1, in the range, order and type of the samples."""
        images = images.clamp(*self._range).movedim(1, self.colour_axis or 1)
        return images.round().long() if self._samples.dtype == np.uint8 else images


def augmented(samples: Data, most: int, seed: int, painted: Painted | None = None) -> Data:
    """Up to `most` new samples, in the formats of the old ones."""
    count = min(most, ceil_div(_MADE_BYTES, sum(x[0].nbytes for x in samples.inputs.values())))
    augmenter = Augmenter(samples, seed, torch.device("cpu"), painted)
    made = {name: np.empty((count, *x.shape[1:]), x.dtype) for name, x in samples.inputs.items()}
    for start in range(0, count, _AT_ONCE):
        for name, x in augmenter.batch(min(_AT_ONCE, count - start)).items():
            made[name][start : start + _AT_ONCE] = x.numpy()
    return Data(made)


class Augmenter:
    """Draws batches. Every sample comes once before any comes again."""

    def __init__(
        self, samples: Data, seed: int, device: torch.device, painted: Painted | None = None
    ) -> None:
        self._count, self._device, self._seeds = len(samples), device, np.random.default_rng(seed)
        self._inputs = {name: _Input(x, device) for name, x in samples.inputs.items()}
        self._random, self._painted = torch.Generator(device).manual_seed(seed), painted
        self._waiting = torch.zeros(0, dtype=torch.int64, device=device)

    def batch(self, size: int) -> Mapping[str, Tensor]:
        painted = self._painted
        if not painted or not (count := self._seeds.binomial(size, painted.share)):
            return self._changed(size)
        ((name, samples),) = self._inputs.items()
        images = painted.images[self._others(count, len(painted.images))]
        own = [self._changed(size - count)[name]] if count < size else []
        return {name: torch.cat([*own, samples.like_these(self.cropped(images.float()))])}

    def _changed(self, size: int) -> Mapping[str, Tensor]:
        order, seed = self._seeds.integers(1 << 32, size=2).tolist()
        self._random.manual_seed(order)
        while len(self._waiting) < size:
            self._waiting = torch.cat([self._waiting, self._uniform(self._count).argsort()])
        chosen, self._waiting = self._waiting[:size], self._waiting[size:]
        batch = {}
        for name, samples in self._inputs.items():
            self._random.manual_seed(seed)  # inputs that go together change together
            x = samples[chosen]
            if axis := samples.colour_axis:
                x = samples.like_these(self._images(x.movedim(axis, 1).float()))
            elif (padding := samples.padding) is not None:
                other, swapped = (
                    samples[self._others(size, self._count)],
                    self._uniform(*x.shape) < _SWAPPED,
                )
                x = torch.where(swapped & (x != padding) & (other != padding), other, x)
            elif x.is_floating_point():
                blend = self._blended(x, samples[self._others(size, self._count)], _BLENDED)
                x = torch.where(blend.isfinite(), blend, x)
            batch[name] = x
        return batch

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random, device=self._device)

    def _signed(self, *shape: int) -> Tensor:
        return self._uniform(*shape) * 2 - 1

    def _others(self, size: int, count: int) -> Tensor:
        return torch.randint(count, (size,), generator=self._random, device=self._device)

    def _blended(self, x: Tensor, other: Tensor, chance: float) -> Tensor:
        shape = len(x), *[1] * (x.ndim - 1)
        return x.lerp(other, self._uniform(*shape) / 2 * (self._uniform(*shape) < chance))

    def _images(self, x: Tensor) -> Tensor:
        x = self.cropped(x)
        x = torch.where(self._patches(x.shape), x.roll(1, 0), x)
        return self._recoloured(self._blended(x, x.roll(2, 0), _MIXED))

    def cropped(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        least = min(max(_CROP, _CROP_PIXELS / min(height, width)), 1)
        side = (least + self._uniform(count) * (1 - least) / (1 - _WHOLE)).clamp(max=1)
        stretch = (self._signed(count) * _ASPECT * (side < 1)).exp()
        across, down = side * stretch * self._signed(count).sign(), side / stretch
        # Whole pixels, so that a crop of the full size is not blurred.
        right, below = (
            (self._signed(count) * (1 - side + 2 * _OVERHANG) * pixels / 2).round() * 2 / pixels
            for pixels in (width, height)
        )
        zero = torch.zeros_like(side)
        maps = torch.stack([across, zero, right, zero, down, below], 1)
        grid = functional.affine_grid(maps.view(-1, 2, 3), list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    def _patches(self, shape: torch.Size) -> Tensor:
        count, _, *sides = shape
        halves = self._uniform(count, 1).sqrt() / 2 * (self._uniform(count, 1) < _PATCHED)
        rows, columns = (
            (torch.linspace(0, 1, side, device=self._device) - self._uniform(count, 1)).abs()
            < halves
            for side in sides
        )
        return rows[:, None, :, None] & columns[:, None, None, :]

    def _recoloured(self, x: Tensor) -> Tensor:
        """Contrast, saturation, brightness and tint, all relative to the batch's own."""
        count, colours = x.shape[:2]
        centre, deviation = x.mean((0, 2, 3), keepdim=True), x.std((0, 2, 3), keepdim=True)
        grey = (x := x - centre).mean(1, keepdim=True)
        contrast, saturation, brightness = self._signed(3, count, 1, 1, 1) * _COLOUR
        tint = self._signed(count, colours, 1, 1) * _COLOUR / 2
        x = grey.lerp(x, 1 + 2 * saturation)
        return torch.addcmul(centre + deviation * (brightness + tint), x, contrast.exp())
