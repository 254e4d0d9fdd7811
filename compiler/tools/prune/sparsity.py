"""Weight pruning, unstructured or 2:4.

The zeros are chosen by ADMM, which alternates between the least-squares fit and a mask that thins
out gradually (Boža, "Fast and effective weight update for pruned large language models"). Conjugate
gradients then solve for the weights that are left.
"""

from collections.abc import Callable, Sequence

import numpy as np

from accc.runtime.formats import Array
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network
from accc.tools.prune.refit import Calibration, restoring_gain
from accc.tools.prune.ridge import Solver, dense_solver, diagonal, transposed
from accc.tools.prune.space import Cost, Part, Space

_PENALTY = 0.5
_SKETCH_STEPS, _FINAL_STEPS = 8, 24
_FIRST_ITERATIONS, _LATER_ITERATIONS = 24, 6
_RESOLUTION = 1024


def fits_two_of_four(layer: Layer) -> bool:
    return layer.fan_in // layer.taps % 4 == 0


def _largest(scores: Array, count: int) -> Array:
    mask = np.zeros(scores.size, bool)
    mask[np.argpartition(scores, scores.size - count, axis=None)[scores.size - count :]] = True
    return mask.reshape(scores.shape)


def _favour_two_of_four(scores: Array, taps: int) -> Array:
    """Put first the best two of every four input channels, at each filter position."""
    fours = scores.reshape(-1, 4, taps).copy()
    np.put_along_axis(fours, np.argsort(fours, axis=1)[:, 2:], np.inf, axis=1)
    return fours.reshape(scores.shape)


class _Masker:
    """Finds the zeros for one Gram matrix, in units of each input's deviation."""

    def __init__(self, gram: Array, favour: Callable[[Array], Array]) -> None:
        self.scale, self._favour = np.sqrt(diagonal(gram))[:, None], favour
        identity = np.broadcast_to(np.eye(gram.shape[1], dtype=np.float32), gram.shape)
        correlation = gram / self.scale / transposed(self.scale)
        self._inverse = dense_solver(correlation + _PENALTY * identity)(identity)

    def thin(self, weights: Array, moments: Array, count: int, steps: int) -> tuple[Array, Array]:
        """From the dense solution to one with `count` weights, and its mask."""
        fitted, moments = weights * self.scale, moments / self.scale
        dual, mask = np.zeros_like(fitted), np.ones(fitted.shape, bool)
        thinning = steps * 3 // 4
        for step in range(1, steps + 1):
            both = fitted + dual
            if step <= thinning:
                spare = int((both.size - count) * (1 - step / thinning) ** 3)
                mask = _largest(self._favour(np.abs(both)), count + spare)
            dual = both * ~mask
            fitted = (moments + _PENALTY * (both - 2 * dual)) @ self._inverse
        return (fitted + dual) * mask / self.scale, mask


def masked_solver(gram: Array, start: Array, mask: Array) -> Solver:
    """Least squares for each output over its unmasked weights. A call starts at the last result."""
    weights, iterations = start.copy(), _FIRST_ITERATIONS
    preconditioner = mask / diagonal(gram)[:, None]

    def dot(a: Array, b: Array) -> Array:
        return np.asarray(np.einsum("goi,goi->go", a, b)[..., None])

    def solve(moments: Array) -> Array:
        nonlocal weights, iterations
        residual = moments - weights @ gram
        direction = residual * preconditioner
        size = dot(residual, direction)
        for _ in range(iterations):
            image = direction @ gram
            step = size / np.maximum(dot(direction, image), 1e-30)
            weights, residual = weights + step * direction, residual - step * image
            scaled = residual * preconditioner
            size, before = dot(residual, scaled), size
            direction = scaled + size / np.maximum(before, 1e-30) * direction
        iterations = _LATER_ITERATIONS
        return np.where(mask, weights, 0)

    return solve


class WeightSpace(Space):
    """A part is a layer, and its units are weights. `rows` number the layers' nodes."""

    def __init__(
        self,
        network: Network,
        layers: Sequence[Layer],
        calibration: Calibration,
        two_of_four: bool,
    ) -> None:
        self._network, self._layers, self._calibration = network, layers, calibration
        self.two_of_four = two_of_four
        positions = {node.output[0]: i for i, node in enumerate(network.nodes)}
        self.rows = [positions[layer.node.output[0]] for layer in layers]
        self._maskers: dict[Layer, _Masker] = {}
        self.parts = [self._part(layer) for layer in layers]
        terms = np.outer(self.sizes, [0.0, 0.0, 1.0, 0.0])
        self.cost = Cost(terms, np.zeros((len(layers),) * 2), np.eye(len(layers)))

    def _dense(self, layer: Layer) -> Array:
        return layer.matrices(self._network.constants[layer.weight])

    def _part(self, layer: Layer) -> Part:
        statistics = self._calibration.statistics[layer]
        energies = np.sort(self._dense(layer) ** 2 * diagonal(statistics.gram)[:, None], axis=None)
        sums = np.concatenate([[0], energies.cumsum(dtype=np.float64)]) / statistics.spread
        errors = sums[np.linspace(len(energies), 0, _RESOLUTION + 1).astype(np.int64)]
        size = len(energies)
        step = size // 2 if self.two_of_four else max(1, size // _RESOLUTION)
        return Part(layer.name, size, step, layer.depth, False, errors)

    def _masker(self, layer: Layer, gram: Array) -> _Masker:
        if self.two_of_four:
            return _Masker(gram, lambda scores: _favour_two_of_four(scores, layer.taps))
        return _Masker(gram, lambda scores: scores)

    def _thinned(self, counts: Array) -> dict[Layer, int]:
        rows = zip(self._layers, counts, self.sizes, strict=True)
        return {layer: int(count) for layer, count, size in rows if count < size}

    def cut(self, counts: Array) -> Network:
        network = self._network.copy()
        for layer, count in self._thinned(counts).items():
            scores = np.abs(dense := self._dense(layer))
            scores = _favour_two_of_four(scores, layer.taps) if self.two_of_four else scores
            layer.store(network, dense * _largest(scores, count), network.constants[layer.bias])
        return network

    def sketch(self, counts: Array) -> Network:
        network = self._network.copy()
        for layer, count in self._thinned(counts).items():
            statistics, dense = self._calibration.statistics[layer], self._dense(layer)
            if layer not in self._maskers:
                self._maskers[layer] = self._masker(layer, statistics.gram)
            weights, _ = self._maskers[layer].thin(dense, statistics.moments, count, _SKETCH_STEPS)
            weights *= restoring_gain(dense * statistics.moments, weights * statistics.moments)
            shift = (dense - weights) @ statistics.mean
            layer.store(network, weights, network.constants[layer.bias] + shift.ravel())
        return network

    def finish(self, counts: Array) -> Network:
        network, thinned = self._network.copy(), self._thinned(counts)
        self._maskers.clear()

        def solver_for(layer: Layer, gram: Array, moments: Array) -> Solver:
            solve = dense_solver(gram)
            if layer not in thinned:
                return solve
            masker = self._masker(layer, gram)
            start = masker.thin(solve(moments), moments, thinned[layer], _FINAL_STEPS)
            return masked_solver(gram, *start)

        self._calibration.refit(network, lambda layer: slice(None), solver_for)
        return network
