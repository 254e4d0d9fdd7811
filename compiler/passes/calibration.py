"""Runs an `nn` function on calibration data, and records how large its values get."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.attributes import format_of
from accc.dialects.weights import Weights
from accc.passes.drawing import Drawer
from accc.passes.evaluation import Evaluator, input_specs, work_of
from accc.passes.masks import MASK
from accc.runtime.data import Choice, drawn, read_data
from accc.runtime.formats import FLOATS, Array

_LOG = logging.getLogger(__name__)

MOST_SAMPLES = 256
# Seeded inputs are only a stand-in, so a large model gets few. `accc run` counts its seeds from 0.
_SEEDED_WORK = 2_000_000_000
_SEEDED_RUNS = range(2, 33)
_FIRST_SEED = 1 << 40

# A magnitude's bin is the exponent and the first four mantissa bits of its float32.
_SHIFT = 19
_BINS = 255 << 23 - _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_CENTRES = _EDGES * (1 + 1 / 48)
_LARGEST = 3e38
_MASK_GAP = 32


@dataclass
class Distribution:
    """A histogram of magnitudes. NaN is left out, and an infinity counts as the largest float."""

    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    largest: float = 0.0

    @staticmethod
    def of(x: Array) -> "Distribution":
        distribution = Distribution()
        distribution.observe(x)
        return distribution

    def observe(self, x: Array) -> None:
        with np.errstate(over="ignore"):
            sizes = np.abs(np.asarray(x, np.float32)).ravel()
        if not sizes.max() <= _LARGEST:
            sizes = np.minimum(sizes[~np.isnan(sizes)], np.float32(_LARGEST))
        self.counts += np.bincount(sizes.view(np.uint32) >> _SHIFT, minlength=_BINS)
        self.largest = max(self.largest, float(sizes.max(initial=0)))

    def __add__(self, other: "Distribution") -> "Distribution":
        return Distribution(self.counts + other.counts, max(self.largest, other.largest))

    def below(self, limit: float) -> "Distribution":
        counts = np.where(limit > _EDGES, self.counts, 0)
        seen = _CENTRES[counts > 0].max(initial=0)
        return self if self.largest < limit else Distribution(counts, float(seen))

    @property
    def has_mask(self) -> bool:
        """Whether some values, such as -1e9 or -inf, lie far beyond all the others."""
        masks, rest = self.counts * (_EDGES >= MASK / 2), self.below(MASK / 2).largest
        return self.largest >= MASK and 0 < rest * _MASK_GAP < _EDGES[masks > 0].min()

    @property
    def headroom(self) -> float:
        """A margin for the values to come: the fewer were seen, the wider."""
        return 1 + min(4 / max(float(self.counts[1:].sum()), 1) ** 0.5, 0.5)

    def sample(self, per_bin: int = 16) -> tuple[Array, Array]:
        """Magnitudes that stand for all, rare ones included, and how many each stands for."""
        used = np.flatnonzero(self.counts[1:]) + 1
        spread = np.random.default_rng(0).random((len(used), per_bin))
        sizes = ((used[:, None] + spread) * (1 << _SHIFT)).astype(np.uint32).view(np.float32)
        return np.minimum(sizes, np.float32(self.largest)), self.counts[used, None] / per_bin

    def clip(self, levels: int) -> float:
        """The range at which `levels` equal steps have the least squared error."""
        used = np.flatnonzero(self.counts)
        sizes = np.minimum(_CENTRES[used], self.largest)
        ranges = self.largest * 2.0 ** (-np.arange(64)[:, None] / 8)
        inside = np.minimum(np.square(ranges / levels) / 12, np.square(sizes))
        errors = np.where(sizes > ranges, np.square(sizes - ranges) + inside, inside)
        return float(ranges[np.argmin(errors @ self.counts[used]), 0])


def calibrate(
    module: ModuleOp, weights: Weights, path: str | os.PathLike[str] | None
) -> dict[SSAValue, Distribution]:
    """The values of each float tensor but the weights, on a data file or else on seeded inputs.

    It notes on the module what the inputs were like.
    """
    if path is None:
        _LOG.warning(
            "the scales come from seeded random inputs, so the program refuses data of another "
            "size; give --calibrate DATA.npz"
        )
    names = [x.name for x in input_specs(module) if x.dtype in (*FLOATS, "int8", "uint8")]
    runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in names}

    def noted(feed: dict[str, Array]) -> dict[str, Array]:
        for name in names:
            x = np.nan_to_num(np.asarray(feed[name], np.float32)).astype(np.float64)
            runs[name].append((x.mean(), x.var(), x.min(), x.max()))
        return feed

    feeds = calibration_feeds(module, weights, path, calibration_samples)
    seen = observe(module, weights, map(noted, feeds))
    inputs = {name: _statistics(np.array(figures)) for name, figures in runs.items()}
    program.extend_note(module, program.CALIBRATION, guessed=path is None, inputs=inputs)
    return seen


def _statistics(figures: Array) -> dict[str, float]:
    """From each run's mean, variance and ends. `peak` is the largest magnitude in a typical run."""
    return {
        "mean": float(figures[:, 0].mean()),
        "deviation": float(np.sqrt(figures[:, 1].mean() + figures[:, 0].var())),
        "low": float(figures[:, 2].min()),
        "high": float(figures[:, 3].max()),
        "peak": float(np.median(np.abs(figures[:, 2:]).max(1))),
    }


def calibration_feeds(
    module: ModuleOp,
    weights: Weights,
    path: str | os.PathLike[str] | None,
    choice: Choice | None = None,
) -> Iterator[dict[str, Array]]:
    """Whole sets of inputs: the chosen samples of a data file, or else seeded ones."""
    if path is None:
        most = _SEEDED_WORK // max(work_of(module), 1)
        drawer, runs = Drawer(module, weights), min(max(most, _SEEDED_RUNS[0]), _SEEDED_RUNS[-1])
        return (drawer.draw(_FIRST_SEED, turn) for turn in range(runs))
    specs = input_specs(module)
    defaults = program.note(program.main_function(module), program.DEFAULTS)
    return read_data(path, specs, choice or drawn(MOST_SAMPLES), defaults).feeds(specs)


def observe(
    module: ModuleOp, weights: Weights, feeds: Iterable[Mapping[str, Array]]
) -> dict[SSAValue, Distribution]:
    """`calibrate`, on given inputs, which are in the function's order."""
    evaluator = Evaluator(module, weights)
    seen: dict[SSAValue, Distribution] = defaultdict(Distribution)
    for feed in feeds:
        for x, value in evaluator.tensors(list(feed.values())):
            if format_of(x) in FLOATS:
                seen[x].observe(value)
    return dict(seen)


def recorded(module: ModuleOp, key: str) -> Any:
    """A decision that calibration has made before, or None."""
    return (program.note(module, program.CALIBRATION) or {}).get(key)


def calibration_samples(count: int) -> Array:
    if count > MOST_SAMPLES:
        _LOG.info(f"calibrating on {MOST_SAMPLES} of the {count:,} samples, drawn with a seed")
    return drawn(MOST_SAMPLES)(count)
