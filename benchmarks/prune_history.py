"""How many episodes history saves, from one ratio to another and from one network to another.

    python benchmarks/prune_history.py --runs FOLDER [--transfers ratio network] [--jobs 2]

Every ten episodes, the choice that a search ranks first is scored on images that no search sees.
"To match" is the first of those scores that reaches the median final score of the cold starts.
Each seed has an earlier run of its own, so that one run's luck does not decide a row.
Runs are stored in FOLDER as they go: a second call resumes, or only prints the tables.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a core for each job

import argparse
import json
import multiprocessing
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np

from accc.tools.prune import store
from accc.tools.prune.history import WAYS, adapt
from accc.tools.prune.loading import read_network
from accc.tools.prune.problem import Problem
from accc.tools.prune.reward import Scorer
from accc.tools.prune.samples import read_samples
from accc.tools.prune.search import new_search
from accc.tools.prune.states import View

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import tutorial_files

VISION = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"), "vision")

# From and to: a network and its share of the MACs. `tutorial` is a tiny CNN with seeded weights.
TRANSFERS = {
    "ratio": (("resnet20", 0.65), ("resnet20", 0.5)),
    "network": (("resnet20", 0.5), ("resnet56", 0.5)),
    "unrelated": (("tutorial", 0.2), ("resnet20", 0.5)),
    "resnet18": (("resnet20", 0.5), ("resnet18", 0.5)),
    "mobilenet_v1": (("resnet20", 0.5), ("mobilenet_v1", 0.5)),
}
CIFAR = "resnet20", "resnet56"
SOURCE_EPISODES, EVERY = 100, 10


@dataclass(frozen=True)
class Task:
    runs: Path
    network: str
    share: float
    seed: int
    episodes: int
    source: "Task | None" = None
    ways: Sequence[str] = ()
    scored: bool = True

    @property
    def folder(self) -> Path:
        origin = [self.source.network, self.source.share, *self.ways] if self.source else ["cold"]
        return self.runs / "-".join(map(str, [self.network, self.share, *origin, self.seed]))

    def scores(self) -> list[float]:
        path = self.folder / "unseen.json"
        return json.loads(path.read_bytes())[: self.episodes // EVERY] if path.exists() else []

    def is_done(self) -> bool:
        if self.scored:
            return len(self.scores()) == self.episodes // EVERY
        started = (self.folder / store.HEADER).exists()
        return started and len(store.read_run(self.folder)[1].rewards) >= self.episodes


@cache
def problem_of(network: str, runs: Path) -> Problem:
    model, data, rewarded = runs / f"{network}.onnx", runs / "imagenet_search.npz", 64
    if network in CIFAR:
        model, data = VISION / f"{network}_cifar10.onnx", VISION / "cifar10_train_1000.npz"
        rewarded = None
    elif network == "tutorial":
        tutorial_files.write(runs)
        model, data, rewarded = runs / "model.onnx", runs / "data.npz", None
    original = read_network(model)
    problem = Problem(original, read_samples(data, original), rewarded=rewarded, classifier=True)
    problem.calibrate()
    return problem


@cache
def validator(network: str, runs: Path) -> Scorer:
    """Of CIFAR-10, the first 1,000 test images. The last 1,000 are kept for final scores."""
    dense = problem_of(network, runs).network
    path = VISION / "cifar10_test_2000.npz" if network in CIFAR else runs / "imagenet_test.npz"
    samples = read_samples(path, dense)[:1000]
    return Scorer(dense, samples if network in CIFAR else replace(samples, labels=None), "", True)


@cache
def unseen(network: str, runs: Path, counts: tuple[int, ...]) -> float:
    sketch = problem_of(network, runs).space.sketch(np.array(counts))
    return validator(network, runs)(sketch).reward


def work(task: Task) -> None:
    problem = problem_of(task.network, task.runs)
    view, earlier = View(problem.budget(task.share)), []
    if source := task.source:
        record = store.read_run(source.folder)[1]
        earlier.append(replace(record, repeatable=source.network == task.network))
    search = new_search("ddpg", view, task.seed, adapt(view, earlier, task.ways))
    run, scores = store.Run(task.folder, view, {"pattern": "channels"}), task.scores()
    for done, _ in enumerate(problem.explore(search, run, task.episodes), 1):
        if task.scored and done == EVERY * (len(scores) + 1):
            scores.append(unseen(task.network, task.runs, search.ranked()[0].counts))
            store.write_atomically(task.folder / "unseen.json", json.dumps(scores).encode())


def complete(tasks: Sequence[Task], jobs: int) -> None:
    if tasks := [task for task in tasks if not task.is_done()]:
        for task in tasks:
            problem_of(task.network, task.runs)  # before the fork, so that the jobs share it
        with multiprocessing.get_context("fork").Pool(jobs) as pool:
            pool.map(work, tasks, chunksize=1)


def print_table(runs: dict[str, list[Task]], episodes: int) -> None:
    goal = median(task.scores()[-1] for task in runs["cold"])
    points = sorted({EVERY, max(episodes // 2 // EVERY, 1) * EVERY, episodes})
    headings = ["Search", "To match", "Each seed", *(f"Score after {n}" for n in points)]
    print(f"\n| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    for name, tasks in runs.items():
        curves, length = [task.scores() for task in tasks], tasks[0].episodes
        each = [next((EVERY * i for i, x in enumerate(c, 1) if x >= goal), np.inf) for c in curves]
        cells = [name, f"{median(each):g}" if median(each) <= length else f"over {length}"]
        cells.append(", ".join("-" if n == np.inf else str(n) for n in each))
        for n in points:
            cells.append(f"{median(c[n // EVERY - 1] for c in curves):.4f}" if n <= length else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def measure(arguments: argparse.Namespace, transfers: Sequence[str]) -> None:
    folder, episodes, seeds = arguments.runs, arguments.episodes, arguments.seeds
    folder.mkdir(parents=True, exist_ok=True)
    variants = {"history": WAYS} | {f"`{way}` only": (way,) for way in WAYS if arguments.each_way}
    for transfer in transfers:
        origin, target = TRANSFERS[transfer]
        sources = [Task(folder, *origin, seed, SOURCE_EPISODES, scored=False) for seed in seeds]
        complete(sources, arguments.jobs)
        runs = {"cold": [Task(folder, *target, seed, episodes) for seed in seeds]}
        for name, ways in variants.items():
            length = arguments.history_episodes or episodes
            runs[name] = [Task(folder, *target, x.seed, length, x, ways) for x in sources]
        complete([task for each in runs.values() for task in each], arguments.jobs)
        print("\nFrom {} at {} of its MACs to {} at {}".format(*origin, *target))
        print_table(runs, episodes)


def common_options(description: str, seeds: int, episodes: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(30, 30 + seeds))
    parser.add_argument("--episodes", type=int, default=episodes)
    parser.add_argument("--history-episodes", type=int, help="stop searches with history sooner")
    parser.add_argument("--each-way", action="store_true", help="also each way of history alone")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser


def main() -> None:
    transfers = ["ratio", "unrelated", "network"]
    parser = common_options(__doc__, seeds=5, episodes=100)
    parser.add_argument("--transfers", nargs="+", choices=transfers, default=transfers)
    arguments = parser.parse_args()
    measure(arguments, arguments.transfers)


if __name__ == "__main__":
    main()
