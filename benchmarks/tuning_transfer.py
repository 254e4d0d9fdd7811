"""Does history from ResNet-18's layers shorten the tuning of GoogLeNet's?

    python benchmarks/tuning_transfer.py --keep DIR [--target cuda] [--set precision=float16]

1. ResNet-18's convolutions are tuned, from no history at all.
2. Every configuration of an even sample of GoogLeNet's convolutions is measured.
3. Searches are replayed on those times, and count measurements to within 5% of each layer's best.

Measurements are kept in DIR, so a run that `--seconds` ends goes on where it stopped, and a
finished one replays without a device. `guided` has both history and the analytical model, so it
is shown with each alone too.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from tuning_layers import Lowered, networks

from accc.passes.looptree.configure import Layer
from accc.tuning import search
from accc.tuning.history import Store
from accc.tuning.strategies.guided import Guided
from accc.tuning.task import Measurement, Record, Task, canonical
from accc.tuning.transfer import Knowledge
from accc.tuning.tuner import Tuner

GOAL = 1.05
SEARCHES = ("genetic", "guided", "guided by history alone", "guided by the model alone")


class Reached(Exception):
    pass


def convolutions(lowered: Lowered) -> list[Layer]:
    return [x for x in lowered.layers if x.task.key.startswith("conv") and len(x.task.configs) > 1]


def measure_all(lowered: Lowered, layers: Sequence[Layer], store: Store, deadline: float) -> None:
    device = lowered.tunable.device
    with lowered.bench(layers) as bench:
        for number, task in enumerate(layer.task for layer in layers):
            known = Knowledge(task, device, store.records(task.family))
            missing = sorted(set(range(len(known.space))) - known.measured().keys())
            if not missing or time.monotonic() > deadline:
                continue
            batch = [(number, known.space.configs[i]) for i in missing]
            for position, outcome in bench.measure(batch, deadline):
                seconds, failure = (None, outcome) if isinstance(outcome, str) else (outcome, "")
                estimate = float(known.estimates[missing[position]])
                result = Measurement(batch[position][1], seconds, estimate, failure)
                store.add([Record(device, task.family, task.key, task.features, [result])])


def guided_count(known: Knowledge, times: dict[int, float], goal: float, seed: int) -> int:
    guided = Guided(known.space, known.prior(), known.estimates, np.random.default_rng(seed))
    while not times[number := guided.ask()] <= goal:
        guided.tell(number, times[number])
    return len(guided.times) + 1


def modelless_count(
    known: Knowledge, times: dict[int, float], goal: float, seed: int, **options: Any
) -> int:
    tried = []

    def measure(config: dict[str, int]) -> float:
        tried.append(times[known.numbers[canonical(config)]])
        if tried[-1] <= goal:
            raise Reached
        return tried[-1]

    with suppress(Reached):
        search(known.space.configs, measure, budget=len(times), seed=seed, **options)
    return len(tried)


def replay(task: Task, device: str, history: Store, table: Store, seeds: int) -> list[float]:
    """The median count of each of `SEARCHES`; none if the layer is not wholly measured."""
    cold, warm = Knowledge(task, device, []), Knowledge(task, device, history.records())
    times = Knowledge(task, device, table.records()).measured()
    if len(times) < len(cold.space) or np.isnan(list(times.values())).all():
        return []
    goal = GOAL * np.nanmin(list(times.values()))
    pairs = {x.key: [(y.config, y.seconds) for y in x.measurements] for x in history.records()}
    searches = (
        partial(modelless_count, cold, strategy="genetic"),
        partial(guided_count, warm),
        partial(modelless_count, cold, history=pairs),
        partial(guided_count, cold),
    )
    counts = [median(count(times, goal, seed) for seed in range(seeds)) for count in searches]
    good = sum(seconds <= goal for seconds in times.values())
    print(f"{task.key}: {good} of {len(times)} are good; {counts}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, required=True, metavar="DIR")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--trials", type=int, default=32, help="for each layer of ResNet-18")
    parser.add_argument("--layers", type=int, default=10, help="of GoogLeNet")
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=3600, help="to measure; 0 only replays")
    arguments = parser.parse_args()
    settings = dict(each.split("=", 1) for each in arguments.set)
    history, table = (Store(arguments.keep / f"{x}.sqlite") for x in ("resnet18", "googlenet"))
    with tempfile.TemporaryDirectory() as scratch:
        resnet, googlenet = (
            Lowered(model, arguments.target, settings, Path(scratch, str(i)))
            for i, model in enumerate((networks.resnet(18), networks.light("inception_v1")))
        )
    deadline, device = time.monotonic() + arguments.seconds, resnet.tunable.device
    taught, every = convolutions(resnet), convolutions(googlenet)
    every = [x for x in every if x.task.key not in {layer.task.key for layer in taught}]
    chosen = np.unique(np.linspace(0, len(every) - 1, arguments.layers).round().astype(int))
    layers = [every[i] for i in chosen]
    if arguments.seconds:
        with resnet.bench(taught) as bench:
            tuner, tasks = (
                Tuner(device, history, bench.measure, bench.batch),
                [x.task for x in taught],
            )
            tuner.tune(tasks, [1] * len(tasks), arguments.seconds, arguments.trials)
        measure_all(googlenet, layers, table, deadline)
    rows = [row for x in layers if (row := replay(x.task, device, history, table, arguments.seeds))]
    trials = sum(len(record.measurements) for record in history.records())
    print(f"{device}: {len(rows)} of {len(layers)} layers measured; {trials} trials of history")
    for name, total in (("geometric mean", geometric_mean), ("sum", sum)) if rows else ():
        counts = list(map(total, zip(*rows, strict=True)))
        for kind, count in zip(SEARCHES, counts, strict=True):
            print(f"{name}, {kind}: {count:.1f} measurements, {counts[0] / count:.1f}x fewer")


if __name__ == "__main__":
    main()
