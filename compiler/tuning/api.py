"""One search, from plain configurations and a function that measures them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from math import isfinite, isnan, nan
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from accc.runtime.errors import Error, suggestion
from accc.tuning.prior import History
from accc.tuning.run import Finished, Run
from accc.tuning.space import Config, Space

# Each strategy's module, which is imported only when it is used.
STRATEGIES = {
    "guided": "guided",
    "exhaustive": "blind",
    "random": "blind",
    "genetic": "genetic",
    "boosted": "boosted",
    "minimize": "continuous",
    "differential_evolution": "continuous",
}


class Trial(NamedTuple):
    """One measurement. `time` is None if the configuration failed."""

    config: Config
    time: float | None


@dataclass(frozen=True)
class Result:
    """`best` and its `time` are None if every trial failed. `trials` can serve as history."""

    best: Config | None
    time: float | None
    trials: list[Trial]


def search(
    configs: Sequence[Config],
    measure: Callable[[Any], float | None],
    *,
    history: History | None = None,
    strategy: str = "guided",
    budget: int = 200,
    seed: int = 0,
) -> Result:
    """Look for the fastest of `configs`, the legal configurations, in `budget` measurements.

    `measure(config)` returns a time, or None on failure, and is called at most once for each.
    `history` maps the name of an earlier task to its `(config, time)` pairs, in any unit of time;
    its configurations need not be legal here. The same arguments give the same trials.
    """
    return search_with_model(configs, measure, None, history, strategy, budget, seed)


def search_with_model(
    configs: Sequence[Config],
    measure: Callable[[Any], float | None],
    estimates: Sequence[float] | None,
    history: History | None = None,
    strategy: str = "guided",
    budget: int = 200,
    seed: int = 0,
) -> Result:
    """`search`, guided also by an analytical model's estimate of each configuration's time."""
    if strategy not in STRATEGIES:
        raise Error(f"there is no strategy {strategy!r}; {suggestion(str(strategy), STRATEGIES)}")
    for name, value, least in (("budget", budget, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or int(value) < least:
            raise Error(f"{name} must be a whole number, {least} or more, not {value!r}")
    configs = list(configs)
    if not configs or not all(issubclass(kind, Mapping) for kind in set(map(type, configs))):
        raise Error("configs must be a sequence of dicts, with at least one")
    space = Space(configs)

    def timed(number: int) -> float:
        return _time(measure(space.configs[number]), "measure returned")

    model = None if estimates is None else np.asarray(estimates, np.float64)[space.kept]
    run = Run(space, timed, budget, np.random.default_rng(seed), _checked(history), model)
    with suppress(Finished):
        if len(space) == 1:
            run.evaluate(0)
        getattr(import_module(f"accc.tuning.strategies.{STRATEGIES[strategy]}"), strategy)(run)
    trials = [Trial(space.configs[i], None if isnan(t) else t) for i, t in run.times.items()]
    passed = [trial for trial in trials if trial.time is not None]
    best, time = min(passed, key=lambda trial: trial.time or 0.0, default=(None, None))
    return Result(best, time, trials)


def _time(value: Any, origin: str) -> float:
    """None, NaN and infinity are all failures."""
    try:
        time = nan if value is None else float(value)
    except (TypeError, ValueError):
        time = -1.0
    if time < 0:
        raise Error(f"{origin} {value!r}, which is not a time; give None for a failure")
    return time if isfinite(time) else nan


def _checked(history: History | None) -> History:
    if history is not None and not isinstance(history, Mapping):
        raise Error("history must map the name of each task to its (config, time) pairs")
    checked = {}
    for name, trials in (history or {}).items():
        try:
            checked[name] = pairs = list(trials)
            kinds = {type(config) for config, _ in pairs}
            negative = (np.array([time for _, time in pairs], np.float64) < 0).any()
            valid = not negative and all(issubclass(kind, Mapping) for kind in kinds)
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise Error(f"the history of {name!r} must be pairs of a dict and a time or None")
    return checked
