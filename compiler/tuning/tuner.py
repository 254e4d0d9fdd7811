"""Spends a number of seconds on the kernels of a program, where they are likely to gain most."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from accc.tuning.history import Store
from accc.tuning.space import Config
from accc.tuning.strategies.guided import Guided
from accc.tuning.task import Measurement, Record, Task, canonical
from accc.tuning.transfer import Knowledge

# Takes candidates, as a task's position and a configuration, and a deadline by `time.monotonic`.
# Yields a candidate's position with its seconds, or with why it failed. It may leave out those that
# the deadline cut short.
Measure: TypeAlias = Callable[
    [Sequence[tuple[int, Config]], float], Iterator[tuple[int, float | str]]
]

# A task's claim on the time left halves with this many trials in a row that gain nothing.
_PATIENCE = 12
_GAIN = 0.99


class _Search:
    """One task's search. It goes on from its own measurements, and learns anew from the others'."""

    def __init__(self, task: Task, uses: int, tuner: "Tuner") -> None:
        self.task, self._uses, self._tuner = task, uses, tuner
        self._knowledge = tuner.knowledge(task)
        self._times = self._knowledge.measured()
        self.asked, self._stale, self._waiting = len(self._times), 0, 0
        self._guided: Guided | None = None
        self._renew_at = 0
        self.estimate = min(task.estimates)
        self.done = len(task.configs) < 2

    @property
    def best(self) -> float | None:
        return min((x for x in self._times.values() if not np.isnan(x)), default=None)

    def claim(self, scale: float) -> float:
        seconds = self.best or self.estimate * scale
        return float(self._uses * seconds / (self.asked + 2) * 0.5 ** (self._stale / _PATIENCE))

    def ask(self) -> Config | None:
        first = None
        if self._guided is None or (self.asked >= self._renew_at and not self._waiting):
            self._knowledge = known = self._tuner.knowledge(self.task)
            rng = np.random.default_rng(self.asked)
            self._guided = Guided(known.space, known.prior(), known.estimates, rng)
            self._times = known.measured()
            for measured, seconds in self._times.items():
                self._guided.tell(measured, seconds)
            self._renew_at = 2 * self.asked + 2
            # What an untuned build would take comes first, so that tuning cannot do worse.
            first = known.numbers.get(canonical(known.choice().config))
        if (number := self._guided.ask(first)) is None:
            self.done = True
            return None
        self.asked, self._waiting = self.asked + 1, self._waiting + 1
        return self._knowledge.space.configs[number]

    def tell(self, config: Config, outcome: float | str) -> Measurement:
        assert self._guided is not None
        number, task = self._knowledge.numbers[canonical(config)], self.task
        seconds, failure = (None, outcome) if isinstance(outcome, str) else (outcome, "")
        gained = seconds is not None and seconds < _GAIN * (self.best or np.inf)
        self._stale, self._waiting = 0 if gained else self._stale + 1, self._waiting - 1
        self._times[number] = np.nan if seconds is None else seconds
        self._guided.tell(number, self._times[number])
        result = Measurement(config, seconds, float(self._knowledge.estimates[number]), failure)
        record = Record(self._tuner.device, task.family, task.key, task.features, [result])
        self._tuner.store.add([record])
        return result


@dataclass(frozen=True)
class Tuner:
    """`batch` candidates are proposed at a time, so that they can be built side by side."""

    device: str
    store: Store
    measure: Measure
    batch: int
    shipped: Sequence[Record] = ()

    def knowledge(self, task: Task) -> Knowledge:
        return Knowledge(task, self.device, self.store.records(task.family), self.shipped)

    def tune(
        self, tasks: Sequence[Task], uses: Sequence[int], seconds: float, trials: float = np.inf
    ) -> list[Measurement]:
        """Measure into the store, until the time is up or each task has had its `trials`.

        `uses` says how many layers share each task.
        """
        deadline, results = time.monotonic() + seconds, []
        self.store.add([])  # a history that cannot be written is better found now
        searches = [_Search(x, n, self) for x, n in zip(tasks, uses, strict=True)]
        while time.monotonic() < deadline and (candidates := self._propose(searches, trials)):
            for position, outcome in self.measure(candidates, deadline):
                task, config = candidates[position]
                results.append(searches[task].tell(config, outcome))
        return results

    def _propose(self, searches: Sequence[_Search], trials: float) -> list[tuple[int, Config]]:
        # Tasks without a measurement are weighed by their estimates, on the measured ones' scale.
        scale = float(np.median([x.best / x.estimate for x in searches if x.best] or [1.0]))
        candidates: list[tuple[int, Config]] = []
        while len(candidates) < self.batch:
            going = [i for i, x in enumerate(searches) if not x.done and x.asked < trials]
            if not going:
                break
            task = max(going, key=lambda i: searches[i].claim(scale))
            if (config := searches[task].ask()) is not None:
                candidates.append((task, config))
        return candidates
