"""The state of one search, which every strategy works through."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from accc.runtime.formats import Array
from accc.tuning.prior import History
from accc.tuning.space import Space


class Finished(Exception):
    """The budget is spent, or every configuration is measured."""


@dataclass
class Run:
    """Strategies know a configuration by its number in `space`. A failure's time is NaN."""

    space: Space
    measure: Callable[[int], float]
    budget: int
    rng: np.random.Generator
    history: History
    estimates: Array | None = None
    times: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.unmeasured = np.ones(len(self.space), bool)

    def evaluate(self, number: int) -> float:
        """The time of a configuration, which is measured only once. May end the search."""
        if number not in self.times:
            self.times[number] = self.measure(number)
            self.unmeasured[number] = False
            if len(self.times) >= min(self.budget, len(self.space)):
                raise Finished
        return self.times[number]

    def cost(self, number: int) -> float:
        """`evaluate`, with failures as infinity."""
        time = self.evaluate(number)
        return np.inf if np.isnan(time) else time

    def any_unmeasured(self) -> int:
        return int(self.rng.choice(np.flatnonzero(self.unmeasured)))
