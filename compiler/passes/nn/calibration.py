"""Runs an `nn` function on calibration data, and records how large its values get."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.attributes import format_of
from accc.dialects.nn.evaluation import Evaluator, input_specs, work_of
from accc.dialects.weights import Weights
from accc.passes.nn.drawing import Drawer
from accc.runtime.data import Choice, drawn, read_data
from accc.runtime.formats import FLOATS, Array
from accc.targets.distribution import (
    Distribution,
)

_LOG = logging.getLogger(__name__)

MOST_SAMPLES = 256
# Seeded inputs are only a stand-in, so a large model gets few. `accc run` counts its seeds from 0.
_SEEDED_WORK = 2_000_000_000
_SEEDED_RUNS = range(2, 33)
_FIRST_SEED = 1 << 40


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
