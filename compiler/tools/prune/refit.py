"""The statistics of each layer's input, and the refit of a pruned network."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.execution import Feed, Stepper, feeds_of, run
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network
from accc.tools.prune.ridge import (
    Solver,
    best_strength,
    damp,
    least_strength,
    ridge_fit,
    transposed,
)

# Columns of input that a fit gets for each unknown, and their least and greatest number.
_OVERSAMPLING, _FEWEST_COLUMNS, _MOST_COLUMNS = 32, 8192, 24576
_DEPTHWISE_COLUMNS = 2048
# Extra samples give a fit this many times as many columns again.
_EXTRA_COLUMNS = 2
# Held-out columns stay in memory.
_HELD_OUT_COLUMNS = 4608
_COLUMNS_AT_ONCE = 4096
_RECTIFIED_STEPS = 6


def restoring_gain(dense: Array, fitted: Array) -> Array:
    """What gives each output its old variance again. The arguments' rows sum to the variances.

    Least squares shrinks every output. A refit layer after layer makes up for that; in one from
    cached statistics the losses would multiply.
    """
    before, after = (np.maximum(x.sum(axis=2, keepdims=True), 1e-30) for x in (dense, fitted))
    return np.asarray(np.sqrt(np.minimum(before, 4 * after) / after))


@dataclass(frozen=True)
class Statistics:
    """Of one layer of the dense network.

    `gram` is the damped covariance of its input columns, and `mean` their mean. `moments` are the
    weights times `gram`. `results` are the layer's results at those columns, and then at the
    columns `held_out`, which are centred and which no fit sees.
    """

    gram: Array
    mean: Array
    moments: Array
    results: Array
    held_out: Array

    @cached_property
    def variances(self) -> Array:
        return np.asarray(self.results.var(axis=1))

    @property
    def spread(self) -> float:
        """The variance of the results, against which errors are measured."""
        return float(self.variances.sum()) or 1.0


class _Covariance:
    """Sums columns around the mean of the first ones, since float32 would cancel around zero."""

    def __init__(self, groups: int) -> None:
        self._groups, self._count = groups, 0
        self._waiting: list[Array] = []
        self._origin = self._sum = self._gram = np.zeros((), np.float32)

    def add(self, columns: Array) -> None:
        self._waiting.append(columns)
        if sum(x.shape[1] for x in self._waiting) >= _COLUMNS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        x = np.concatenate(self._waiting, axis=1)
        x, self._waiting = x.reshape(self._groups, -1, x.shape[1]), []
        if not self._count:
            self._origin = x.mean(axis=2, keepdims=True)
        x -= self._origin
        self._count += x.shape[2]
        self._sum = self._sum + x.sum(axis=2, keepdims=True)
        self._gram = self._gram + x @ transposed(x)

    def finish(self) -> tuple[Array, Array]:
        if self._waiting:
            self._flush()
        offset = self._sum / self._count
        return self._gram / self._count - offset * transposed(offset), self._origin + offset


class Calibration:
    """What the dense network does on the calibration samples. It is measured once.

    The samples `held_out` only decide how far each fit may trust the others.
    """

    def __init__(
        self, network: Network, layers: Sequence[Layer], samples: Data, held_out: Data
    ) -> None:
        fitted = feeds_of(network, samples)
        self._feeds = fitted + feeds_of(network, held_out)
        self._dense, self.layers = network, layers
        limits = [_MOST_COLUMNS] * len(fitted)
        limits += [max(1, _HELD_OUT_COLUMNS // len(held_out))] * (len(self._feeds) - len(fitted))
        self._positions = {
            layer: [
                self._draw(layer, i, self._feeds[i], min(most, _columns(layer, len(samples))))
                for i, most in enumerate(limits)
            ]
            for layer in layers
        }
        covariances = {layer: _Covariance(layer.groups) for layer in layers}
        results: dict[Layer, list[Array]] = {layer: [] for layer in layers}
        unseen: dict[Layer, list[Array]] = {layer: [] for layer in layers}
        names = list(dict.fromkeys(x for layer in layers for x in (layer.input, layer.result)))
        for i, values in enumerate(run(network.part(names, self._feeds[0]), self._feeds)):
            for layer in layers:
                at = self._positions[layer][i]
                results[layer].append(layer.outputs(values[layer.result], at))
                if not np.isfinite(results[layer][-1]).all():
                    raise Error(
                        f"{layer.name!r} gives NaN or infinity on the data; check its scale"
                    )
                keep = covariances[layer].add if i < len(fitted) else unseen[layer].append
                keep(layer.columns(values[layer.input], at))
        self.statistics: dict[Layer, Statistics] = {}
        for layer in layers:
            gram, mean = covariances.pop(layer).finish()
            found, x = (np.concatenate(each.pop(layer), axis=1) for each in (results, unseen))
            x = x.reshape(*mean.shape[:2], -1) - mean
            weights = layer.matrices(network.constants[layer.weight])
            _shrink(layer, gram, weights, x, found.shape[1] - x.shape[2])
            self.statistics[layer] = Statistics(gram, mean, weights @ gram, found, x)

    def _draw(self, layer: Layer, number: int, feed: Feed, wanted: int) -> Array:
        """The positions at which a batch contributes columns, `wanted` of them a sample."""
        available = layer.positions
        if layer.is_conv:
            available //= layer.output_shape[0]
        else:
            size = len(next(iter(feed.values())))
            wanted, available = wanted * size, max(1, available * size // self._dense.batch)
        random = np.random.default_rng([layer.depth, number])
        return np.sort(random.choice(available, min(wanted, available), replace=False))

    def refit(
        self,
        network: Network,
        kept_outputs: Callable[[Layer], Array | slice],
        solver_for: Callable[[Layer, Array, Array], Solver],
        settled: Container[str] = (),
        extra: Data | None = None,
    ) -> None:
        """Fit each layer in turn, on what the pruned layers before it give, to the dense results.

        So a layer also makes up for the errors of earlier ones, and for those in its shortcut.
        `solver_for` gets the layer, its damped Gram matrix and the first right-hand side. Layers
        whose weights are `settled` stay as they are. `extra` samples add to the calibration's.
        """
        feeds = feeds_of(self._dense, extra) if extra else []
        stepper, dense = Stepper(network, feeds + self._feeds), Stepper(self._dense, feeds)
        for layer in self.layers:
            if layer.weight in settled:
                continue
            batches = stepper.compute([layer.input, *filter(None, [layer.shortcut])])
            weights = layer.matrices(network.constants[layer.weight])
            positions, wanted = self._positions[layer], self.statistics[layer].results
            if extra:
                each = _EXTRA_COLUMNS * _columns(layer, len(extra))
                drawn = [self._draw(layer, i, feed, each) for i, feed in enumerate(feeds)]
                # Apart, since ONNX infers a wrong width after an Attention of unknown shapes.
                dense.compute([layer.input])
                results = _gather(layer.outputs, layer.result, dense.compute([layer.result]), drawn)
                positions, wanted = drawn + positions, np.hstack([results, wanted])
            x = _gather(layer.columns, layer.input, batches, positions)
            wanted = wanted[kept_outputs(layer)]
            floor = np.zeros_like(wanted)
            if layer.shortcut:
                floor -= _gather(layer.outputs, layer.shortcut, batches, positions)
            x, y, floor = (
                a.reshape(len(weights), -1, a.shape[1]) for a in (x, wanted + floor, floor)
            )
            count = x.shape[2] - self.statistics[layer].held_out.shape[2]
            layer.store(network, *_fit(layer, x, y, floor, count, weights, solver_for))


def _columns(layer: Layer, samples: int) -> int:
    """How many each of these samples gives the layer's fit."""
    columns = np.clip(_OVERSAMPLING * layer.fan_in, _FEWEST_COLUMNS, _MOST_COLUMNS)
    return ceil_div(_DEPTHWISE_COLUMNS if layer.depthwise else int(columns), samples)


def _gather(
    pick: Callable[[Array, Array], Array],
    tensor: str,
    batches: Sequence[Feed],
    positions: Sequence[Array],
) -> Array:
    pairs = zip(batches, positions, strict=True)
    return np.concatenate([pick(batch[tensor], at) for batch, at in pairs], axis=1)


def _shrink(layer: Layer, gram: Array, weights: Array, held_out: Array, columns: int) -> None:
    """Damp `gram` by the ridge under which half of the input channels best stand in for all."""
    least = strength = least_strength(layer.fan_in, columns)
    half = np.arange(layer.fan_in) // layer.taps % 2 == 0
    if not half.all():
        rows, old = gram.compress(half, 2), weights.compress(half, 2)
        kept, moments = rows.compress(half, 1), weights @ rows
        x, y = held_out.compress(half, 1), weights @ held_out
        strength = best_strength(
            least, lambda each: float(((ridge_fit(kept, moments, old, each) @ x - y) ** 2).sum())
        )
    damp(gram, strength)
    gram *= (1 + least) / (1 + strength)  # a stronger ridge adds no variance


def _fit(
    layer: Layer,
    x: Array,
    y: Array,
    floor: Array,
    count: int,
    old: Array,
    solver_for: Callable[[Layer, Array, Array], Solver],
) -> tuple[Array, Array]:
    """Weights and biases that give `y` from `x`. A ReLU cuts off outputs that are below `floor`.

    The columns after the first `count` are held out.
    """
    mean = x[..., :count].mean(axis=2, keepdims=True)
    x -= mean
    (x, x_out), (y, y_out), (floor, floor_out) = (np.split(a, [count], 2) for a in (x, y, floor))
    lowest = floor_out if layer.rectified else -np.inf
    gram, moments = x @ transposed(x) / count, y @ transposed(x) / count
    level = y.mean(axis=2, keepdims=True)

    def error(strength: float) -> float:
        found = np.maximum(ridge_fit(gram, moments, old, strength) @ x_out + level, lowest)
        return float(((found - np.maximum(y_out, lowest)) ** 2).sum())

    prior = damp(gram, best_strength(least_strength(x.shape[1], count), error)) * old
    solve = solver_for(layer, gram, moments + prior)
    weights = solve(moments + prior)
    # Where the dense result is cut off, any result below the floor is as good. So move those
    # targets to the nearest such value and solve again; momentum halves the steps that this takes.
    cut, previous = y <= floor, None
    for step in range(_RECTIFIED_STEPS if layer.rectified else 0):
        fitted = weights @ x + level
        ahead = fitted if previous is None else fitted + step / (step + 3) * (fitted - previous)
        targets, previous = np.where(cut, np.minimum(ahead, floor), y), fitted
        weights = solve(targets @ transposed(x) / count + prior)
        level = targets.mean(axis=2, keepdims=True)
    return weights, level - weights @ mean
