"""Chooses a scale and a shift for each channel of an activation, by trying them on sample rows.

Dividing an outlying channel by a factor, and multiplying its weights by it, shares the outlier
between the two (SmoothQuant). Centring a channel moves its offset into the product's bias.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.numbers import limits
from accc.runtime.numbers.spec import Spec

_ROWS, _COLUMNS = 256, 128
# How much of an outlier goes to the weights, as the power of its range.
_STRENGTHS = (0.0, 0.3, 0.5, 0.7, 1.0)
# Values that reach this much further up than down, as a GELU's do, are shifted to be unsigned.
_SKEW = 2.0


@dataclass
class Channels:
    """The ends and the mean of each channel of an activation, and some positions as `rows`."""

    runs: int
    low: Array = field(default_factory=lambda: np.array(np.inf, np.float32))
    high: Array = field(default_factory=lambda: np.array(-np.inf, np.float32))
    _means: list[Array] = field(default_factory=list)
    _rows: list[Array] = field(default_factory=list)

    def observe(self, x: Array, axis: int) -> None:
        rows = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]).astype(np.float32, copy=False)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self._means.append(rows.mean(0, np.float64))
        order = np.random.default_rng(len(self._rows)).permutation(len(rows))
        self._rows.append(rows[order[: -(-_ROWS // self.runs)]])

    @property
    def means(self) -> Array:
        return np.asarray(np.mean(self._means, 0), np.float32)

    @property
    def rows(self) -> Array:
        return np.concatenate(self._rows)


@dataclass(frozen=True, eq=False)
class Smoothing:
    """An activation `x` is stored as `(x - shifts) / scales`, which may be `unsigned`."""

    scales: Array
    shifts: Array
    unsigned: bool

    @property
    def vectors(self) -> int:
        """How many constants of each channel it takes to compute."""
        return sum(bool(np.ptp(x)) for x in (self.scales, self.shifts / self.scales))

    def __call__(self, x: Array) -> Array:
        return np.asarray((x - self.shifts) / self.scales)


@dataclass(frozen=True, eq=False)
class Trial:
    """The relative errors that rounding then leaves: in the products, and in the activation."""

    smoothing: Smoothing
    in_products: float
    in_itself: float


def trials(
    seen: Channels, weights: Sequence[Array], specs: tuple[Spec, Spec], shifts: bool
) -> list[Trial]:
    """The first changes nothing. `specs` are the activation's and the weights' open formats."""
    rows = seen.rows
    columns = [
        w[:, :, :: max(w[:, 0].size // _COLUMNS, 1)].astype(np.float32, order="C") for w in weights
    ]
    exact = [_products(rows, w) for w in columns]
    found = []
    for smoothing in _candidates(seen, shifts, specs[0]):
        largest = np.abs(smoothing(np.stack([seen.low, seen.high]))).max()
        codes = _rounded(smoothing(rows), specs[0], largest, smoothing.unsigned)
        errors = []
        for w, wanted in zip(columns, exact, strict=True):
            scaled = w * smoothing.scales.reshape(*w.shape[:2], 1, 1)
            scaled = _rounded(scaled, specs[1], np.abs(scaled).max((1, 3), keepdims=True))
            total = _products(codes, scaled) + _products(smoothing.shifts[None], w)
            errors.append(_error(total, wanted))
        own = _error(codes * smoothing.scales + smoothing.shifts, rows)
        found.append(Trial(smoothing, max(errors), own))
    return found


def _candidates(seen: Channels, shifts: bool, spec: Spec) -> Iterator[Smoothing]:
    zeros, lowest = np.zeros_like(seen.low), seen.low.min()
    centres = [(zeros, bool(lowest >= 0))]
    if shifts and lowest < 0:
        centres.append((seen.means, False))
        if -lowest * _SKEW < np.median(seen.high) and spec.is_integer:
            centres.append((zeros + lowest, True))
    for centre, unsigned in centres:
        reach = np.maximum(seen.high - centre, centre - seen.low)
        # Ranges from few samples are rough, so only channels beyond the typical one are scaled.
        excess = np.maximum(reach / (np.median(reach[reach > 0]) if reach.any() else 1), 1)
        for strength in _STRENGTHS if spec.is_integer else _STRENGTHS[:1]:
            yield Smoothing(np.asarray(excess**strength, np.float32), centre, unsigned)


def _rounded(x: Array, spec: Spec, largest: Array, unsigned: bool = False) -> Array:
    top = spec.largest if spec.is_float else limits(spec.bits, not unsigned)[1]
    step = np.where(largest > 0, largest / np.float32(top), np.float32(1))
    codes = spec.format().quantize(x / step) if spec.is_float else np.rint(x / step)
    return np.asarray(codes * step, np.float32)


def _products(rows: Array, w: Array) -> Array:
    """Each tap by itself, since rows have no neighbours."""
    grouped = rows.reshape(len(rows), *w.shape[:2]).swapaxes(0, 1)
    return np.asarray(grouped @ w.reshape(*w.shape[:2], -1)).swapaxes(0, 1).reshape(len(rows), -1)


def _error(actual: Array, expected: Array) -> float:
    """Against what varies in a typical row: a few huge rows, or an offset, would hide the error."""
    signal = np.median(np.linalg.norm(expected - np.median(expected, 0), axis=1))
    signal = signal or np.linalg.norm(expected, axis=1).mean()
    return float(np.linalg.norm(actual - expected, axis=1).mean() / signal) if signal else 0.0
