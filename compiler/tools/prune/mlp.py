"""A small perceptron with its own gradients, trained by Adam."""

from itertools import pairwise

import numpy as np

from accc.runtime.formats import Array

_HIDDEN = 32
# How firmly the tanh layers, the linear path and the table are held at their first values. So the
# states explain all that they can, and that is what carries over.
_FIRMNESS = (3.0, 0.3, 1.0)


class Mlp:
    """Maps the states of a fixed list of parts to `outputs` numbers for each.

    Two tanh layers generalise over the states, and so carry over to other networks. `table` adds
    what is peculiar to each part. All are views of the one vector `parameters`.
    """

    def __init__(self, states: Array, outputs: int, random: np.random.Generator) -> None:
        self._states = np.column_stack([states, np.ones(len(states))])
        inputs = self._states.shape[1]
        self._shapes = [
            *((inputs, _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, outputs)),
            *((inputs, outputs), (len(states), outputs)),
        ]
        self._bounds = np.cumsum([0] + [rows * columns for rows, columns in self._shapes])
        self.parameters = np.zeros(self._bounds[-1])
        self._first, self._second, self._last, self._skip, self.table = self._split(self.parameters)
        for weights in (self._first, self._second):
            weights[:] = random.normal(0, len(weights) ** -0.5, weights.shape)
        self.shared = self.parameters[: self._bounds[-2]]
        self._gradient, self._mean, self._square = np.zeros((3, len(self.parameters)))
        self._gradients = self._split(self._gradient)
        self._steps, self._start = 0, self.parameters.copy()
        self._firmness = np.repeat([*[_FIRMNESS[0]] * 3, *_FIRMNESS[1:]], np.diff(self._bounds))

    def inherit(self, shared: Array, table: Array) -> None:
        self.shared[:], self.table[:] = shared, table
        self._start = self.parameters.copy()

    def _split(self, vector: Array) -> list[Array]:
        spans = zip(pairwise(self._bounds), self._shapes, strict=True)
        return [vector[start:end].reshape(shape) for (start, end), shape in spans]

    def __call__(self) -> Array:
        self._lower = np.tanh(self._states @ self._first)
        self._upper = np.tanh(self._lower @ self._second)
        return np.asarray(self._upper @ self._last + self._states @ self._skip + self.table)

    def descend(self, slope: Array, rate: float, prior: float) -> None:
        """One step against a loss's `slope` at the last outputs, plus `prior` times the decay."""
        upper = slope @ self._last.T * (1 - self._upper**2)
        lower = upper @ self._second.T * (1 - self._lower**2)
        first, second, last, skip, table = self._gradients
        first[:], second[:] = self._states.T @ lower, self._lower.T @ upper
        last[:], skip[:], table[:] = self._upper.T @ slope, self._states.T @ slope, slope
        self._gradient += prior * self._firmness * (self.parameters - self._start)
        self._steps += 1
        self._mean += 0.1 * (self._gradient - self._mean)
        self._square += 0.01 * (self._gradient**2 - self._square)
        step = self._mean / (np.sqrt(self._square / (1 - 0.99**self._steps)) + 1e-8)
        # One entry of the table moves one output; the shared weights move it all together.
        step[self._bounds[-2] :] *= 8
        self.parameters -= rate * step
