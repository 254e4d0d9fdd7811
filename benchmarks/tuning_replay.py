"""Replays every strategy of `accc.tuning.search` on exhaustively measured GPU tuning spaces.

    python benchmarks/tuning_replay.py [--seeds 21] [--limit 1000] [--only guided+history genetic]

The tables are in `$ACCC_DATA/tuning`. A search counts evaluations until one is within 5% of the
optimum. `+history` gives it the other GPUs of the same table. Parameters get meaningless names. The
peer is Kernel Tuner's genetic algorithm, as recorded in `baselines.csv`.
"""

import argparse
import csv
import gzip
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from accc.tuning import search

DATA = Path(os.environ.get("ACCC_DATA", Path(__file__).parent.parent.parent / "shared/data"))
RUNS = (
    "guided+history",
    "guided",
    "genetic",
    "boosted+history",
    "boosted",
    "differential_evolution",
    "minimize",
    "random",
    "exhaustive",
)
GOAL = 1.05
# A space is flat if this share of it meets the goal.
FLAT = 0.1


class Reached(Exception):
    pass


@cache
def table(space: str) -> dict[str, list[tuple[dict[str, int], float | None]]]:
    with gzip.open(DATA / "tuning" / f"{space}.csv.gz", "rt") as file:
        header, *rows = csv.reader(file)
    end, gpus = header.index("time_ms"), {}
    for row in rows:
        config = {f"p{i}": int(value) for i, value in enumerate(row[1:end])}
        gpus.setdefault(row[0], []).append((config, float(row[end]) if row[end] else None))
    return gpus


def pairs() -> list[dict[str, str]]:
    with (DATA / "tuning" / "baselines.csv").open() as file:
        return [x for x in csv.DictReader(file) if int(x["within_5pct"]) < FLAT * int(x["configs"])]


def replay(space: str, gpu: str, run: str, seeds: int, limit: int) -> tuple[list[int], float]:
    """Each seed's evaluations, `limit` + 1 if it failed; and the processor's seconds in all."""
    strategy, _, transfer = run.partition("+")
    history = {name: trials for name, trials in table(space).items() if name != gpu and transfer}
    configs = [config for config, _ in table(space)[gpu]]
    times = {id(config): milliseconds for config, milliseconds in table(space)[gpu]}
    goal, counts = GOAL * min(filter(None, times.values())), []

    def measure(config: dict[str, int]) -> float | None:
        counts[-1] += 1
        if (times[id(config)] or 2 * goal) <= goal:
            raise Reached
        return times[id(config)]

    budget = len(configs) if strategy in ("random", "exhaustive") else limit
    start = time.process_time()
    for seed in range(1 if strategy == "exhaustive" else seeds):
        counts.append(0)
        try:
            search(configs, measure, history=history, strategy=strategy, budget=budget, seed=seed)
            counts[-1] += 1
        except Reached:
            pass
    return counts, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--limit", type=int, default=1000, help="where a search gives up")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    targets = pairs()
    peer = [float(x["kt_ga"]) for x in targets]
    print("pairs:", ", ".join(f"{x['space']} on {x['gpu']}" for x in targets))
    print(f"Kernel Tuner: geometric mean {geometric_mean(peer):.1f}; {[int(x) for x in peer]}")
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            run: [
                pool.submit(replay, x["space"], x["gpu"], run, arguments.seeds, arguments.limit)
                for x in targets
            ]
            for run in arguments.only
        }
        for run, futures in jobs.items():
            counts, seconds = zip(*(future.result() for future in futures), strict=True)
            medians = list(map(median, counts))
            mean = geometric_mean(medians)
            print(
                f"{run}: geometric mean {mean:.1f}, {geometric_mean(peer) / mean:.2f}x fewer than "
                f"Kernel Tuner, at worst {max(map(float.__rtruediv__, peer, medians)):.2f} of its "
                f"count; {sum(seconds) / sum(map(sum, counts)) * 1e3:.2f} ms an evaluation, set-up "
                f"included; {medians.count(arguments.limit + 1)} medians at the limit; {medians}",
                flush=True,
            )


if __name__ == "__main__":
    main()
