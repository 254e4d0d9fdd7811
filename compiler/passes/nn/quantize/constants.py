"""Chooses the scales of weights, and encodes them."""

from dataclasses import dataclass, replace

import numpy as np

from accc.dialects import nn
from accc.runtime.formats import Array, converted
from accc.runtime.numbers import NumberFormat, Scaled, limits
from accc.runtime.numbers.spec import Spec
from accc.targets.distribution import Distribution

# Channels get scales of their own where the typical one gains this factor of precision.
_WORTHWHILE_GAIN = 2.0
_MULTIPLIER_STEPS = 255
_LEAST_SHARE = np.float32(2.0**-24)


@dataclass(frozen=True, eq=False)
class WeightFormat:
    """A channel's scale is that of `spec` times its number in `multipliers`, if there are any."""

    spec: Spec
    multipliers: Array | None = None

    def format(self) -> NumberFormat:
        format = self.spec.format()
        if self.multipliers is None:
            return format
        assert isinstance(format, Scaled)
        return replace(format, scale=self.spec.step * self.multipliers.astype(np.float64))

    def encode(self, w: Array) -> Array:
        if not self.spec.is_float:
            return self.format().encode(w)
        scale = np.float32(self.spec.step) * (1 if self.multipliers is None else self.multipliers)
        with np.errstate(over="ignore"):
            return converted(w if self.spec.parameter is None else w / scale, self.spec.holder)


def channel_axis(op: nn.TensorOp, operand: int) -> int | None:
    """The axis of an operand along which the channels of the result lie."""
    if operand != 1 or not isinstance(op, nn.ConvOp | nn.MatmulOp):
        return None
    return 0 if isinstance(op, nn.ConvOp) else -1


def weight_format(spec: Spec, w: Array, axis: int | None = None) -> WeightFormat:
    """`spec` with its scale, or with one for each channel along `axis` if they differ much."""
    if not spec.is_open:
        return WeightFormat(spec)
    sizes = np.abs(np.nan_to_num(np.asarray(w, np.float32), posinf=0, neginf=0))
    multipliers = None
    if axis is not None and spec.family == "int":
        others = tuple(i for i in range(w.ndim) if i != axis % w.ndim)
        peaks = sizes.max(others, keepdims=True).astype(np.float64)
        shares = np.ceil(peaks / (peaks.max() or 1) * _MULTIPLIER_STEPS)
        if shares.any() and np.median(shares[shares > 0]) * _WORTHWHILE_GAIN <= _MULTIPLIER_STEPS:
            multipliers = np.maximum(shares, 1).astype(np.uint8)
            sizes = sizes / multipliers
    largest = float(sizes.max())
    if spec.is_integer and spec.bits < 8:  # with few codes, the rare large weights must give way
        largest = Distribution.of(sizes).clip(limits(spec.bits, spec.signed)[1])
    return WeightFormat(spec.covering(largest), multipliers)


def by_channel(spec: Spec, w: Array, axis: int) -> WeightFormat:
    """`spec` with a float multiplier for each channel along `axis`."""
    sizes = np.abs(np.nan_to_num(np.asarray(w, np.float32), posinf=0, neginf=0))
    peaks = sizes.max(tuple(i for i in range(w.ndim) if i != axis % w.ndim), keepdims=True)
    largest = peaks.max() or np.float32(1)
    return WeightFormat(spec.covering(float(largest)), np.maximum(peaks / largest, _LEAST_SHARE))


def is_vector(w: Array) -> bool:
    """Whether a constant is like a bias: small, and so worth 32 bits."""
    return w.size == max(w.shape, default=1)
