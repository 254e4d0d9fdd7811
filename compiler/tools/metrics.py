"""Scores outputs against labels and against the reference, with 95% confidence intervals.

Each sample is first reduced to a few sums, so that workers need not send whole outputs back.
"""

import math
import runpy
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array

# Arrays with one entry for each sample.
Tallies: TypeAlias = dict[str, Array]
Figures: TypeAlias = dict[str, float]
Metric: TypeAlias = Callable[[Sequence[Array], Array | None], float]

_Z = 1.959964
_RESAMPLES = 200
_QUICK_METRIC_SECONDS = 0.1
_SIDES = ("", "reference_")


def tally(outputs: Sequence[Array], expected: Sequence[Array], labels: Array | None) -> Tallies:
    """All arrays have samples along their first axis."""
    tallies = _errors(outputs, expected)
    if labels is None:
        return tallies
    which, axis, classes = _match(expected, labels)
    scored = classes >= 0
    tallies["labelled"] = scored.sum(1)
    ours, theirs = (_scores(x[which], axis, classes.shape) for x in (outputs, expected))
    tallies["agreement"] = ((ours.argmax(-1) == theirs.argmax(-1)) & scored).sum(1)
    chosen = np.maximum(classes, 0)[..., None]
    normalised = (theirs >= 0).all(-1) & (np.abs(theirs.sum(-1) - 1) < 1e-2)
    for side, scores in zip(_SIDES, (ours, theirs), strict=True):
        own = np.take_along_axis(scores, chosen, -1)
        # Of equal scores the first wins, as in argmax.
        ahead = (scores > own) | (scores == own) & (np.arange(scores.shape[-1]) < chosen)
        rank = np.where(np.isnan(scores).any(-1) | ~scored, np.inf, ahead.sum(-1))
        tallies[f"{side}accuracy"] = (rank < 1).sum(1)
        tallies[f"{side}top5_accuracy"] = (rank < 5).sum(1)
        if axis == -1 and classes.shape[1] > 1:
            surprise = _surprise(scores, own, normalised.all(1)[:, None])
            tallies[f"{side}perplexity"] = np.where(scored, surprise, 0).sum(1, dtype=np.float64)
    return tallies


def _errors(outputs: Sequence[Array], expected: Sequence[Array]) -> Tallies:
    """Squared errors and sizes, with a column for each output. Equal infinities are no error."""
    errors, sizes = [], []
    for x, y in zip(outputs, expected, strict=True):
        x, y = (each.reshape(len(each), -1).astype(np.float64) for each in (x, y))
        with np.errstate(all="ignore"):
            same = (x == y) | np.isnan(x) & np.isnan(y)
            difference = np.nan_to_num(np.where(same, 0, x - y), nan=np.inf, posinf=np.inf)
            errors.append(np.square(difference).sum(1))
            sizes.append(np.square(np.where(np.isfinite(y), y, 0)).sum(1))
    return {"error": np.stack(errors, 1), "size": np.stack(sizes, 1)}


def _match(outputs: Sequence[Array], labels: Array) -> tuple[int, int, Array]:
    """The first output that scores the labels, its axis of classes, and [sample, place] classes."""
    if labels.dtype.kind in "biuf" and np.array_equal(labels, np.round(labels.astype(float))):
        flat = labels.reshape(len(labels), -1).astype(np.int64)
        for which, x in enumerate(outputs):
            shape = [n for n in x.shape[1:] if n > 1]
            if len(shape) == 1 and flat.shape[1] == shape[0] and _is_one_hot(flat):
                return which, -1, flat.argmax(1)[:, None]
            for axis in (-1, 0) if shape else ():
                if math.prod(shape) == shape[axis] * flat.shape[1]:
                    if flat.max() >= shape[axis]:
                        raise Error(
                            f"the labels reach {flat.max()}, but the model scores {shape[axis]} "
                            "classes, counted from 0"
                        )
                    return which, axis, flat
    shapes = " and ".join(str(list(x.shape[1:])) for x in outputs)
    raise Error(
        f"a sample's labels, {labels.dtype}{list(labels.shape[1:])}, are not class numbers for "
        f"outputs of shape {shapes}; score them with --metric, or leave them out"
    )


def _is_one_hot(labels: Array) -> bool:
    return bool((labels >= 0).all() and (labels.sum(1) == 1).all())


def _scores(x: Array, axis: int, places: tuple[int, ...]) -> Array:
    x = np.asarray(x, np.float32 if x.itemsize < 4 else np.promote_types(x.dtype, np.float32))
    if axis == -1:
        return np.asarray(x.reshape(*places, -1))
    return np.asarray(x.reshape(len(x), -1, places[1]).swapaxes(1, 2))


def _surprise(scores: Array, own: Array, are_probabilities: Array) -> Array:
    """The negative log-likelihood of each label."""
    with np.errstate(all="ignore"):
        top = scores.max(-1, keepdims=True)
        of_logits = np.log(np.exp(scores - top).sum(-1)) + (top - own)[..., 0]
        of_probabilities = -np.log(own[..., 0] / scores.sum(-1))
        return np.asarray(np.where(are_probabilities, of_probabilities, of_logits))


def joined(parts: Sequence[Tallies]) -> Tallies:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def summarise(tallies: Tallies) -> Figures:
    """A figure NAME comes with the ends of its interval, NAME_low and NAME_high."""
    errors, sizes = tallies["error"], tallies["size"]
    sizes = np.where(sizes.sum(0) > 0, sizes, 1 / len(sizes))  # all zeros: the absolute error
    worst = int(np.argmax(errors.sum(0) / sizes.sum(0)))
    figures: Figures = {"samples": len(errors)}

    def put(name: str, *values: float) -> None:
        figures.update(zip((name, f"{name}_low", f"{name}_high"), map(float, values), strict=True))

    put("relative_error", *np.sqrt(np.maximum(_ratio(errors[:, worst], sizes[:, worst]), 0)))
    if "labelled" not in tallies:
        return figures
    counts = tallies["labelled"]
    if not counts.any():
        raise Error("every label is negative, and negative labels are left out")
    for name in (f"{side}{n}" for n in ("accuracy", "top5_accuracy") for side in _SIDES):
        put(name, *_proportion(tallies[name], counts))
    put("agreement", *_proportion(tallies["agreement"], counts))
    # Half an unseen gain and half a loss keep the interval open when nothing has changed.
    changes = tallies["accuracy"] - tallies["reference_accuracy"]
    put("accuracy_change", *_ratio(changes, counts, prior=1))
    for name in (f"{side}perplexity" for side in _SIDES if "perplexity" in tallies):
        with np.errstate(over="ignore"):
            put(name, *np.exp(_ratio(tallies[name], counts)))
    return figures


def _ratio(parts: Array, wholes: Array, prior: float = 0) -> Array:
    """The ratio of two sums over the samples, and its normal interval. `prior` adds variance."""
    count = len(parts)
    with np.errstate(all="ignore"):
        value = parts.sum() / wholes.sum()
        variance = np.square(parts - value * wholes).sum() * count / np.float64(count - 1)
        margin = _Z * np.sqrt(variance + prior) / wholes.sum()
        return np.array([value, value - margin, value + margin])


def _proportion(hits: Array, counts: Array) -> tuple[float, float, float]:
    """Wilson's interval. The labels of one sample are related, so they count for less."""
    p, low, high = _ratio(hits, counts)
    n = float(np.count_nonzero(counts))
    if counts.max() > 1 and high > low:
        n = min(p * (1 - p) * (2 * _Z / (high - low)) ** 2, counts.sum())
    centre = (p + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    margin = _Z * math.sqrt(p * (1 - p) / n + (_Z / (2 * n)) ** 2) / (1 + _Z**2 / n)
    return p, min(max(centre - margin, 0), p), max(min(centre + margin, 1), p)


def load_metric(reference: str) -> Metric:
    """The function that `FILE.py:FUNCTION` names. What goes wrong in it is the user's error."""
    path, _, name = reference.rpartition(":")
    if not path or not name.isidentifier():
        raise Error(f"--metric takes FILE.py:FUNCTION, not {reference!r}")
    if not Path(path).is_file():
        raise Error(f"the metric's file {path} does not exist")
    try:
        defined: Mapping[str, Any] = runpy.run_path(path, run_name="accc_metric")
    except (Exception, SystemExit) as error:
        raise Error(f"{path} fails as it loads: {error!r}") from error
    if not callable(function := defined.get(name)):
        functions = [key for key, value in defined.items() if callable(value)]
        raise Error(f"{path} has no function {name!r}; {suggestion(name, functions)}")

    def metric(outputs: Sequence[Array], labels: Array | None) -> float:
        try:
            copies = [x.copy() for x in outputs]
            return float(function(copies, None if labels is None else labels.copy()))
        except (Exception, SystemExit) as error:
            raise Error(
                f"{name}(outputs, labels) must return a number, given a list of arrays and the "
                f"labels or None; it failed with {error!r}"
            ) from error

    return metric


def apply_metric(
    metric: Metric,
    outputs: Sequence[Array],
    expected: Sequence[Array],
    labels: Array | None,
    intervals: bool = True,
) -> Figures:
    """Its interval comes from resampling, with a seed, unless the metric is too slow for that."""
    count, figures = len(outputs[0]), {}
    for side, arrays in zip(_SIDES, (outputs, expected), strict=True):
        start = time.process_time()
        figures[f"{side}metric"] = metric(arrays, labels)
        affordable = intervals and time.process_time() - start < _QUICK_METRIC_SECONDS
        draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES * affordable, count))
        try:
            values = [
                metric([x[draw] for x in arrays], None if labels is None else labels[draw])
                for draw in draws
            ]
        except Error:  # a draw may lack a class that the metric needs
            values = []
        with np.errstate(invalid="ignore"):
            low, high = np.percentile(values, [2.5, 97.5]) if values else (math.nan, math.nan)
        figures |= {f"{side}metric_low": float(low), f"{side}metric_high": float(high)}
    return figures
