"""What every number format can do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from accc.runtime.formats import Array


@dataclass(frozen=True)
class Census:
    """Of `count` values, how many lay beyond a format's range, and how many became zero."""

    count: int = 0
    saturated: int = 0
    underflowed: int = 0

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.count + other.count,
            self.saturated + other.saturated,
            self.underflowed + other.underflowed,
        )


class NumberFormat(ABC):
    """A map between real values and codes. Real values come back as float64."""

    @abstractmethod
    def encode(self, x: Array) -> Array:
        """The codes of real values."""

    @abstractmethod
    def decode(self, codes: Array) -> Array:
        """The real values of codes."""

    @abstractmethod
    def overflows(self, x: Array) -> Array:
        """Which values lie beyond the range, even once they are rounded."""

    def quantize(self, x: Array) -> Array:
        """What is left of real values that were stored in this format."""
        return self.decode(self.encode(x))

    def census(self, x: Array) -> Census:
        x = np.asarray(x)
        beyond = self.overflows(x)
        vanished = (self.quantize(x) == 0) & (x != 0) & ~beyond
        return Census(x.size, int(np.count_nonzero(beyond)), int(np.count_nonzero(vanished)))
