"""`accc.tuning.search`, on spaces whose optimum is known."""

import itertools
import math
import statistics

import numpy as np
import pytest

import accc
from accc.tuning import search
from accc.tuning.api import STRATEGIES, search_with_model
from accc.tuning.prior import build_prior
from accc.tuning.space import Space
from accc.tuning.strategies.guided import Guided

SIZES = (1, 2, 4, 8, 16, 32, 64)
CONFIGS = [
    {"x": x, "y": y, "unroll": unroll, "layout": layout, "fixed": 3}
    for x, y, unroll, layout in itertools.product(SIZES, SIZES, (1, 2, 3, 4), ("rows", "columns"))
    if x * y <= 1024
]


def bowl(x=16, y=4, unroll=3, layout="rows", scale=1.0):
    def time(c):
        far = math.log2(c["x"] / x) ** 2 + math.log2(c["y"] / y) ** 2 + abs(c["unroll"] - unroll)
        return scale * (1 + 0.2 * far + 0.3 * (c["layout"] != layout))

    return time


def table(time, configs=CONFIGS):
    return [(config, time(config)) for config in configs]


def until_best(result):
    assert result.time == 1
    return 1 + [trial.time for trial in result.trials].index(1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_keeps_its_contract(strategy):
    calls = []

    def measure(config):
        calls.append(config)
        return None if config["x"] == 64 else bowl()(config)

    result = search(CONFIGS + CONFIGS[:50], measure, strategy=strategy, budget=45, seed=3)
    assert len(calls) == len(set(map(id, calls))) == 45
    assert [trial.config for trial in result.trials] == calls
    assert result.time == bowl()(result.best) == min(t for _, t in result.trials if t is not None)
    assert search(CONFIGS, measure, strategy=strategy, budget=45, seed=3) == result


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("count", [1, 2, 7])
def test_ends_when_the_space_does_though_all_fails(strategy, count):
    configs = [{"tile": [i, 2 * i]} if i % 2 else {"other": None, "n": i} for i in range(count)]
    history = {"a": [(configs[0], 2.0), (configs[-1], None)], "empty": [], "alien": [({"z": 1}, 1)]}
    for failure in (None, math.nan):
        result = search(configs, lambda _, x=failure: x, history=history, strategy=strategy)
        assert (result.best, result.time, len(result.trials)) == (None, None, count)


def test_learning_beats_chance():
    def median(strategy):
        runs = (search(CONFIGS, bowl(), strategy=strategy, budget=75, seed=s) for s in range(5))
        return statistics.median(map(until_best, runs))

    assert median("guided") < 30
    assert median("genetic") < 60  # chance needs 184


def test_history_in_other_units_and_from_other_ranges_helps():
    wider = [c | {"x": c["x"] * 3 // 2, "extra": 1} for c in CONFIGS[::5]]
    history = {"near": table(bowl(x=8, scale=1e6)), "sparse": table(bowl(scale=1e-6), wider)}
    assert until_best(search(CONFIGS, bowl(), history=history, budget=8)) <= 8


def test_history_that_is_contradicted_loses_weight():
    history = {"true": table(bowl(x=8)), "false": table(bowl(1, 64, 1, "columns"))}
    space = Space(CONFIGS)
    guided = Guided(space, build_prior(space, history), None, np.random.default_rng(0))
    assert guided.surrogate.weights[0] == guided.surrogate.weights[1]
    for _ in range(15):
        number = guided.ask()
        guided.tell(number, bowl()(CONFIGS[number]))
    assert guided.surrogate.weights[0] > 3 * abs(guided.surrogate.weights[1])
    del history["true"]
    assert until_best(search(CONFIGS, bowl(), history=history, budget=45)) <= 45


def test_a_model_starts_the_search():
    result = search_with_model(CONFIGS, bowl(), list(map(bowl(y=8), CONFIGS)), budget=10)
    assert result.trials[0].config["y"] == 8
    assert result.time == 1


def test_names_do_not_matter():
    def renamed(config):
        return {f"p{9 - i}": value for i, value in enumerate(config.values())}

    times = {str(renamed(config)): time for config, time in table(bowl())}
    result = search(list(map(renamed, CONFIGS)), lambda c: times[str(c)], budget=20)
    expected = search(CONFIGS, bowl(), budget=20)
    assert [t for _, t in result.trials] == [t for _, t in expected.trials]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "guidde"}, "did you mean 'guided'"),
        ({"budget": 0}, "budget must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"configs": []}, "at least one"),
        ({"configs": [1, 2]}, "dicts"),
        ({"history": [1]}, "history must map"),
        ({"history": {"a": [({}, "fast")]}}, "history of 'a'"),
        ({"measure": lambda _: -1}, "not a time"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(accc.Error, match=message):
        search(**{"configs": CONFIGS, "measure": bowl()} | arguments)
