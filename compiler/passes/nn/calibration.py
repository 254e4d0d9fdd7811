"""Runs an `nn` function on calibration data, and records how large its values get."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import compact
from accc.dialects.nn.evaluation import Evaluator, input_specs, work_of
from accc.dialects.nn.samples import BatchDim, MixesSamples, Samples
from accc.dialects.weights import Weights
from accc.passes.nn.drawing import Drawer
from accc.passes.nn.feeds import Feed, Feeds
from accc.runtime.data import drawn
from accc.runtime.formats import FLOATS, Array
from accc.targets.distribution import Distribution

_LOG = logging.getLogger(__name__)

_LEAST_SAMPLES, MOST_SAMPLES = 4, 256
# In about multiply-accumulates: some 20 seconds of one core.
_MOST_WORK = 300_000_000_000
# Seeded inputs are only a stand-in, so a large model gets few. `accc run` counts its seeds from 0.
_SEEDED_WORK = 2_000_000_000
_SEEDED_RUNS = range(2, 33)
_FIRST_SEED = 1 << 40


class Runs:
    """A function's tensors on the samples of a data file, or else on seeded inputs.

    A large model gets fewer samples, so that the work stays within `share` of a limit, and takes
    them one at a time if they are independent.
    """

    def __init__(
        self,
        module: ModuleOp,
        weights: Weights,
        path: str | os.PathLike[str] | None,
        share: float = 1.0,
    ) -> None:
        specs, work = input_specs(module), max(work_of(module), 1)
        samples = _independent(module, weights) if path and work > _SEEDED_WORK else None
        self._evaluator = Evaluator(module, weights, samples=samples)
        self.feeds: Feeds | list[Feed]
        if path is None:
            self.feeds = list(calibration_feeds(module, weights, None))
            return
        batch = next((spec.shape[0] for spec in specs if spec.shape), 1) if samples else 1
        affordable = min(max(_MOST_WORK * batch // work, _LEAST_SAMPLES), MOST_SAMPLES)
        most = ceil(affordable * share)
        choice = partial(calibration_samples, most=most) if share == 1 else None
        self.feeds = Feeds(module, weights, path, most, choice)
        data = self.feeds.data
        if samples and all(data.inputs[x.name].shape[1:] == x.shape[1:] for x in specs):
            self.feeds = [
                {x.name: np.broadcast_to(data.inputs[x.name][i], x.shape) for x in specs}
                for i in range(len(data))
            ]
        else:
            self._evaluator = Evaluator(module, weights)

    def tensors(
        self, watch: Callable[[Feed], None] = lambda _: None
    ) -> Iterator[tuple[SSAValue, Array]]:
        for feed in self.feeds:
            watch(feed)
            yield from self._evaluator.tensors(list(feed.values()))


def _independent(module: ModuleOp, weights: Weights) -> Samples | None:
    function = program.main_function(module)
    whole = len(program.note(function, program.INDEPENDENT) or ()) == len(function.args) > 0
    if whole and shape_of(function.args[0])[0] > 1:
        with suppress(MixesSamples):  # calls hide their batch
            return Samples(
                function.body.block.ops, weights, dict.fromkeys(function.args, BatchDim(0))
            )
    return None


def calibrate(
    module: ModuleOp,
    weights: Weights,
    path: str | os.PathLike[str] | None,
    only: Collection[SSAValue] | None = None,
) -> dict[SSAValue, Distribution]:
    """The values of the float tensors but the weights, on a data file or else on seeded inputs.

    It notes on the module what the inputs were like.
    """
    if path is None:
        _LOG.warning(
            "the scales come from seeded random inputs, so the program refuses data of another "
            "size; give --calibrate DATA.npz"
        )
    kept = {x for x, _, _ in program.state_of(module)}
    arguments = zip(program.main_block(module).args, input_specs(module), strict=True)
    figures: dict[str, list[tuple[float, ...]]] = {
        spec.name: []
        for x, spec in arguments
        if spec.dtype in (*FLOATS, "int8", "uint8") and (path is None or x not in kept)
    }

    def watch(feed: Feed) -> None:
        for name, runs in figures.items():
            x = np.nan_to_num(np.asarray(compact(feed[name]), np.float32)).astype(np.float64)
            runs.append((x.mean(), x.var(), x.min(), x.max()))

    seen = _distributions(Runs(module, weights, path).tensors(watch), only, rows=path is not None)
    inputs = {name: _statistics(np.array(runs)) for name, runs in figures.items()}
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
    most: int = MOST_SAMPLES,
) -> Iterator[Feed]:
    """Whole sets of inputs: up to `most` samples of a data file, or else seeded ones."""
    if path is None:
        runs = _SEEDED_WORK // max(work_of(module), 1)
        drawer, runs = Drawer(module, weights), min(max(runs, _SEEDED_RUNS[0]), _SEEDED_RUNS[-1])
        return (drawer.draw(_FIRST_SEED, turn) for turn in range(runs))
    return iter(Feeds(module, weights, path, most))


def observe(
    module: ModuleOp, weights: Weights, feeds: Iterable[Mapping[str, Array]]
) -> dict[SSAValue, Distribution]:
    """`calibrate`, on given inputs, which are in the function's order."""
    evaluator = Evaluator(module, weights)
    return _distributions(x for feed in feeds for x in evaluator.tensors(list(feed.values())))


def _distributions(
    tensors: Iterable[tuple[SSAValue, Array]],
    only: Collection[SSAValue] | None = None,
    rows: bool = True,
) -> dict[SSAValue, Distribution]:
    """With `rows`, the function's outputs are also observed row by row."""
    seen: dict[SSAValue, Distribution] = defaultdict(Distribution)
    for x, value in tensors:
        if format_of(x) in FLOATS and (only is None or x in only):
            seen[x].observe(
                value, rows and any(isinstance(use.operation, ReturnOp) for use in x.uses)
            )
    return dict(seen)


def recorded(module: ModuleOp, key: str) -> Any:
    """A decision that calibration has made before, or None."""
    return (program.note(module, program.CALIBRATION) or {}).get(key)


def calibration_samples(count: int, most: int = MOST_SAMPLES) -> Array:
    if count > most:
        _LOG.info(f"calibrating on {most} of the {count:,} samples, drawn with a seed")
    return drawn(most)(count)
