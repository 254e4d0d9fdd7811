"""Orders a group's units by greedy backward elimination, with the refit taken into account.

Removing columns B of a layer with weights W and Gram matrix H, and refitting the others, adds
trace(W_B inverse(inverse(H)_BB) W_B') to its squared error. The cheapest units go first, and W and
inverse(H) are then updated, so that of two channels that say the same only one is removed.
"""

from collections.abc import Sequence

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.prune.ridge import dense_solver, diagonal, transposed

# Units are removed in at most this many rounds.
_ROUNDS = 32


class Reader:
    """A layer that reads the group. `columns` has a row of its matrices' columns for each unit."""

    def __init__(self, gram: Array, weights: Array, columns: Array, spread: float) -> None:
        # In units of each column's deviation, the updates stay accurate enough in float32.
        scale = np.sqrt(diagonal(gram))[:, None]
        flat, self._width = columns.ravel(), columns.shape[1]
        picks = np.eye(gram.shape[1], dtype=np.float32)[flat]
        solve = dense_solver(gram / scale / transposed(scale))
        inverse = solve(np.broadcast_to(picks, (len(gram), *picks.shape)))[:, :, flat]
        self._inverse: Array = inverse.astype(np.float64 if len(flat) <= 1024 else np.float32)
        self._weights = (weights * scale)[:, :, flat] / spread**0.5

    def costs(self) -> Array:
        """The error that removing each remaining unit would add."""
        groups, width = len(self._inverse), self._width
        units = self._inverse.shape[1] // width
        blocks = np.einsum("guiuj->guij", self._inverse.reshape(groups, units, width, units, width))
        w = transposed(self._weights).reshape(groups, units, width, -1)
        products = np.linalg.solve(blocks, w @ w.swapaxes(2, 3))
        return np.asarray(np.abs(np.einsum("guii->u", products)))

    def remove(self, flags: Array) -> float:
        """Remove some of the remaining units, and return the error that this adds."""
        gone = np.repeat(flags, self._width)
        rows, w = self._inverse[:, gone], self._weights[:, :, gone]
        pivot = np.linalg.inv(rows[:, :, gone])
        rows = rows.compress(~gone, 2)
        update = pivot @ rows
        self._weights = self._weights.compress(~gone, 2) - w @ update
        self._inverse = self._inverse.compress(~gone, 1).compress(~gone, 2)
        self._inverse -= transposed(rows) @ update
        return abs(float(((w @ pivot) * w).sum()))


def rank(readers: Sequence[Reader], count: int) -> tuple[Array, Array]:
    """The units, most needed first, and the relative error of keeping 0, 1, ... `count` of them."""
    left, removed = np.arange(count), []
    counts, errors = [count], [0.0]
    while len(left):
        costs = sum((reader.costs() for reader in readers), np.zeros(len(left)))
        cheapest = np.argsort(costs, kind="stable")[: ceil_div(count, _ROUNDS)]
        flags = np.isin(np.arange(len(left)), cheapest)
        errors.append(errors[-1] + sum(reader.remove(flags) for reader in readers))
        removed += left[cheapest].tolist()
        left = left[~flags]
        counts.append(len(left))
    return np.array(removed[::-1]), np.interp(np.arange(count + 1), counts[::-1], errors[::-1])
