"""What the history says about a task: its best known configuration, and a prior for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import exp, log, sqrt

import numpy as np

from accc.tuning.prior import Prior, Source, as_corrected, as_measured, combine, evidence
from accc.tuning.space import Config, Space
from accc.tuning.task import Record, Task, canonical

# How many of the most similar tasks are consulted.
_NEIGHBOURS = 8
# Another device is as far away as a task whose sizes all differ by a factor of exp(this).
_OTHER_DEVICE = 1.0


@dataclass(frozen=True)
class Choice:
    """`origin` is `measured`, `similar layers` or `model`. `seconds` are measured, or estimated."""

    config: Config
    origin: str
    seconds: float
    trials: int = 0


class Knowledge:
    """`own` records are the user's, and go before `shipped` ones."""

    def __init__(
        self, task: Task, device: str, own: Sequence[Record], shipped: Sequence[Record] = ()
    ) -> None:
        self.task, self._device = task, device
        self._own, self._shipped = (
            [x for x in xs if x.family == task.family] for xs in (own, shipped)
        )

    @cached_property
    def space(self) -> Space:
        return Space(self.task.configs)

    @cached_property
    def estimates(self) -> np.ndarray:
        estimates: np.ndarray = np.asarray(self.task.estimates, np.float64)[self.space.kept]
        return estimates

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {canonical(config): number for number, config in enumerate(self.space.configs)}

    def _is_this(self, record: Record) -> bool:
        return (record.device, record.key) == (self._device, self.task.key)

    def _times(self, records: Sequence[Record]) -> dict[str, float]:
        """Of this very task, by each configuration's text. A failure's is NaN."""
        return {
            canonical(each.config): np.nan if each.seconds is None else each.seconds
            for record in filter(self._is_this, records)
            for each in record.measurements
        }

    def measured(self) -> dict[int, float]:
        """The user's times of the configurations in `space`, by number."""
        times = self._times(self._own)
        return {self.numbers[text]: time for text, time in times.items() if text in self.numbers}

    def _distance(self, record: Record) -> float:
        ours, theirs = self.task.features, record.features
        steps = [log(max(x, 1e-9) / max(theirs.get(name, 1), 1e-9)) for name, x in ours.items()]
        apart = sqrt(sum(step * step for step in steps) / max(len(steps), 1))
        return apart + _OTHER_DEVICE * (record.device != self._device)

    def _others(self, other_devices: bool) -> list[Record]:
        records = [*(x for x in self._own if not self._is_this(x)), *self._shipped]
        return [x for x in records if other_devices or x.device == self._device]

    def prior(self, other_devices: bool = True) -> Prior:
        """Each neighbour is heard twice: on what was fast, and on where the model was wrong."""
        sources = []
        for record in sorted(self._others(other_devices), key=self._distance)[:_NEIGHBOURS]:
            trials, name = record.measurements, f"{record.key} on {record.device}"
            distance = self._distance(record)
            weight = evidence(len(trials)) * exp(-distance)
            times = [(x.config, x.seconds) for x in trials]
            ratios = [(x.config, x.seconds and x.seconds / (x.estimate or 1)) for x in trials]
            sources += [
                Source(name, as_measured(self.space, times), weight * exp(-distance)),
                Source(name, as_corrected(self.space, ratios, self.estimates), weight),
            ]
        return combine(self.space, sources, self.estimates)

    def choice(self) -> Choice:
        """The configuration to compile. It depends on nothing but the history."""
        failed: list[int] = []
        if any(map(self._is_this, [*self._own, *self._shipped])):
            legal = [*self.space.configs, *self.task.unpromising]
            numbers = {canonical(config): number for number, config in enumerate(legal)}
            for records in (self._own, self._shipped):
                times = {numbers[x]: t for x, t in self._times(records).items() if x in numbers}
                failed += [number for number, time in times.items() if np.isnan(time)]
                if passed := [(time, n) for n, time in times.items() if n not in failed]:
                    seconds, best = min(passed)
                    return Choice(legal[best], "measured", seconds, len(times))
            failed = [number for number in failed if number < len(self.space)]
        # Shipped neighbours speed a search up, but choose no better than the model does alone.
        similar = [x for x in self._own if x.device == self._device and not self._is_this(x)]
        if not similar and not failed:
            best = int(np.argmin(self.task.estimates))
            return Choice(self.task.configs[best], "model", self.task.estimates[best])
        scores = self.prior(other_devices=False).mean
        scores[failed] = np.inf
        best, origin = int(np.argmin(scores)), "similar layers" if similar else "model"
        return Choice(self.space.configs[best], origin, float(self.estimates[best]))
