"""Chooses the scales of weights, and encodes them."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from accc.dialects import nn
from accc.runtime.formats import FLOAT8, Array, converted
from accc.runtime.numbers import NumberFormat, Scaled, limits
from accc.runtime.numbers.spec import Spec
from accc.targets.distribution import Distribution

# Channels get scales of their own where the typical one gains this factor of precision.
_WORTHWHILE_GAIN = 2.0
_MULTIPLIER_STEPS = 255
_LEAST_SHARE = np.float32(2.0**-24)


@dataclass(frozen=True, eq=False)
class WeightFormat:
    """A channel's scale is that of `spec` times its number in `multipliers`, if there are any.

    A convolution's filter may be rounded so that its errors are `balanced`.
    """

    spec: Spec
    multipliers: Array | None = None
    balanced: bool = False

    def format(self) -> NumberFormat:
        format = self.spec.format()
        if self.multipliers is None:
            return format
        assert isinstance(format, Scaled)
        return replace(format, scale=self.spec.step * self.multipliers.astype(np.float64))

    def rounded(self, w: Array) -> Array:
        """What the codes of `w` mean."""
        scale = self.spec.step * (1 if self.multipliers is None else self.multipliers)
        return np.asarray(self.encode(w).astype(np.float32) * scale)

    def encode(self, w: Array) -> Array:
        if not self.spec.is_float:
            format = self.format()
            if self.balanced and isinstance(format, Scaled) and prod(w.shape[2:]) > 1:
                w = _balanced(w / format.scale) * format.scale
            return format.encode(w)
        scale = np.float32(self.spec.step) * (1 if self.multipliers is None else self.multipliers)
        with np.errstate(over="ignore"):
            return converted(w if self.spec.parameter is None else w / scale, self.spec.holder)


def _balanced(steps: Array) -> Array:
    """Round a filter so that the errors of each kernel's taps add up to at most half a step.

    Neighbouring pixels are alike, so that sum is most of what a convolution would err by.
    """
    taps = steps.reshape(*steps.shape[:2], -1)
    codes = np.rint(taps)
    with np.errstate(invalid="ignore"):
        missing = np.nan_to_num(np.rint((taps - codes).sum(2, keepdims=True)))
        ranks = np.argsort(np.argsort((codes - taps) * np.sign(missing), 2), 2)
    return np.asarray(codes + np.sign(missing) * (ranks < np.abs(missing))).reshape(steps.shape)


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
    return WeightFormat(spec.covering(largest), multipliers, _is_balanced(spec, axis))


def _is_balanced(spec: Spec, axis: int | None) -> bool:
    return axis == 0 and spec.rounding == "half_even"


def by_channel(spec: Spec, w: Array, axis: int) -> WeightFormat:
    """`spec` with a float multiplier for each channel along `axis`."""
    sizes = np.abs(np.nan_to_num(np.asarray(w, np.float32), posinf=0, neginf=0))
    peaks = sizes.max(tuple(i for i in range(w.ndim) if i != axis % w.ndim), keepdims=True)
    largest = peaks.max() or np.float32(1)
    shares = np.maximum(peaks / largest, _LEAST_SHARE)
    return WeightFormat(spec.covering(float(largest)), shares, _is_balanced(spec, axis))


def added_format(w: Array, own: Spec, result: Spec, step: float) -> Spec:
    """For a constant that joins a `result` wider than the weights' `own` format, as a position
    table does. It stays narrow if it then errs no more than an operand that has this `step`."""
    for spec in (own, *[Spec(FLOAT8, 8)] * result.is_float) if step else ():
        if np.square(weight_format(spec, w).rounded(w) - w).mean() <= step**2 / 12:
            return spec
    return Spec("int", min(result.bits, 16))


def is_vector(w: Array) -> bool:
    """Whether a constant is like a bias: small, and so worth 32 bits."""
    return w.size == max(w.shape, default=1)
