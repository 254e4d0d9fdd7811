"""How a producer and a consumer of rows take turns, with only a band of those rows between them."""

from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.integers import round_up


@dataclass(frozen=True)
class Link:
    """Position `p` of the consumer needs rows `p * stride + first` to `p * stride + last`.

    The consumer has `positions`. The producer has `rows`; any other row is padding.
    """

    rows: int
    positions: int
    stride: int
    first: int
    last: int

    def _rows(self, producer_step: int, consumer_step: int) -> tuple[Array, Array]:
        starts = np.arange(0, self.positions, consumer_step)
        ends = np.minimum(starts + consumer_step, self.positions) - 1
        needed = np.clip(ends * self.stride + self.last + 1, 0, self.rows)
        made = np.minimum(round_up(needed, producer_step), self.rows)
        made[-1] = self.rows
        return np.clip(starts * self.stride + self.first, 0, np.append(0, made[:-1])), made

    def turns(self, producer_step: int, consumer_step: int) -> "Turns":
        lowest, made = self._rows(producer_step, consumer_step)
        owners = np.searchsorted(made, np.arange(0, self.rows, producer_step), "right")
        return Turns(lowest, made, owners)

    def height(self, producer_step: int, consumer_step: int) -> tuple[int, int, int]:
        """The band's rows; how often they are shifted; and how many are, in all."""
        lowest, made = self._rows(producer_step, consumer_step)
        kept = (made[:-1] - lowest[1:]) * (np.diff(lowest) > 0)
        return int((made - lowest).max()), int(np.count_nonzero(kept)), int(kept.sum())


@dataclass(frozen=True)
class Turns:
    """In the consumer's iteration `j`, the band has the rows from `lowest[j]` up to `made[j]`.

    The producer's iteration `i` comes just before the consumer's iteration `owners[i]`.
    """

    lowest: Array
    made: Array
    owners: Array

    @property
    def height(self) -> int:
        return int((self.made - self.lowest).max())
