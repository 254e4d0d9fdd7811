"""How a maker and a reader of rows take turns, with only a band of those rows between them."""

from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array


@dataclass(frozen=True)
class Link:
    """Position `p` of the reader needs rows `p * stride + first` to `p * stride + last`.

    The reader has `positions`. The maker has `rows`; any other row is padding.
    """

    rows: int
    positions: int
    stride: int
    first: int
    last: int

    def turns(self, maker_step: int, reader_step: int) -> "Turns":
        starts = np.arange(0, self.positions, reader_step)
        ends = np.minimum(starts + reader_step, self.positions) - 1
        needed = np.clip(ends * self.stride + self.last + 1, 0, self.rows)
        made = np.minimum(-(-needed // maker_step) * maker_step, self.rows)
        made[-1] = self.rows
        lowest = np.clip(starts * self.stride + self.first, 0, np.append(0, made[:-1]))
        owners = np.searchsorted(made, np.arange(0, self.rows, maker_step), "right")
        return Turns(lowest, made, owners)


@dataclass(frozen=True)
class Turns:
    """In the reader's iteration `j`, the band has the rows from `lowest[j]` up to `made[j]`.

    The maker's iteration `i` comes just before the reader's iteration `owners[i]`.
    """

    lowest: Array
    made: Array
    owners: Array

    @property
    def height(self) -> int:
        return int((self.made - self.lowest).max())
