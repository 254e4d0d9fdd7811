"""How many episodes history saves, from one ratio to another and from one network to another.

    python benchmarks/prune_history.py --runs FOLDER [--transfers ratio network] [--jobs 2]

Runs are stored in FOLDER as they go: a second call resumes, or only prints the tables. "To match N"
is the median number of episodes to reach the median reward of cold starts of N episodes. For a cold
start it is the episode in which it found its own best. The second table scores each run's best
episode so far on images that no search sees, and counts cold starts by the same rule as the others.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a core for each job

import argparse
import json
import multiprocessing
import time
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
from accc.tools.prune.search import AgentSearch, new_search
from accc.tools.prune.states import View

VISION = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"), "vision")

# From and to: a network and its share of the MACs.
TRANSFERS = {
    "ratio": (("resnet20", 0.65), ("resnet20", 0.5)),
    "network": (("resnet20", 0.5), ("resnet56", 0.5)),
    "resnet18": (("resnet20", 0.5), ("resnet18", 0.5)),
    "mobilenet_v1": (("resnet20", 0.5), ("mobilenet_v1", 0.5)),
}
VARIANTS = {"all three": WAYS, **{f"{way} only": (way,) for way in WAYS}}
SOURCE_EPISODES = {"ratio": 100, "network": 100, "resnet18": 50, "mobilenet_v1": 50}
CIFAR = "resnet20", "resnet56"
EARLY = 10


@dataclass(frozen=True)
class Task:
    runs: Path
    network: str
    share: float
    variant: str
    seed: int
    episodes: int
    source: "Task | None" = None
    validated: bool = False

    @property
    def folder(self) -> Path:
        name = f"{self.network}-{self.share}-{self.variant.replace(' ', '-')}-{self.seed}"
        return self.runs / name

    def rewards(self) -> list[float]:
        if not (self.folder / store.HEADER).exists():
            return []
        return list(store.read_run(self.folder)[1].rewards[: self.episodes])

    def curve(self) -> list[float]:
        """The best reward after each stored episode."""
        return list(np.maximum.accumulate(self.rewards()))

    def leaders(self) -> list[str]:
        """The number of the best episode so far, after each."""
        rewards = self.rewards()
        return [str(np.argmax(rewards[: done + 1])) for done in range(len(rewards))]

    def unseen(self) -> dict[str, float]:
        """The rewards of leaders on unseen images."""
        path = self.folder / "unseen.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    def unscored(self) -> set[str]:
        return set(self.leaders()) - self.unseen().keys() if self.validated else set()

    def is_done(self) -> bool:
        return len(self.rewards()) >= self.episodes and not self.unscored()


@cache
def problem_of(network: str, runs: Path) -> Problem:
    model, data, rewarded = runs / f"{network}.onnx", runs / "imagenet_search.npz", 64
    if network in CIFAR:
        model, data = VISION / f"{network}_cifar10.onnx", VISION / "cifar10_train_1000.npz"
        rewarded = None
    original = read_network(model)
    problem = Problem(original, read_samples(data, original), rewarded=rewarded, classifier=True)
    problem.calibrate()
    return problem


@cache
def validator(network: str, runs: Path) -> Scorer:
    """On the first 1,000 test images. The last 1,000 are kept for final scores."""
    dense = problem_of(network, runs).network
    return Scorer(dense, read_samples(VISION / "cifar10_test_2000.npz", dense)[:1000], "the test")


def work(task: Task, deadline: float) -> None:
    if time.time() > deadline:
        return
    problem = problem_of(task.network, task.runs)
    view = View(problem.budget(task.share))
    earlier = [store.read_run(task.source.folder)[1]] if task.source else []
    lessons = adapt(view, earlier, VARIANTS.get(task.variant, ()))
    search = new_search("random" if task.variant == "random" else "ddpg", view, task.seed, lessons)
    run = store.Run(task.folder, view, {"pattern": "channels"})
    for _ in problem.explore(search, run, task.episodes):
        if time.time() > deadline:
            return
    scores = task.unseen()
    for number in task.unscored():
        network = problem.space.sketch(np.array(run.episodes[int(number)].counts))
        scores[number] = validator(task.network, task.runs)(network).reward
    store.write_atomically(task.folder / "unseen.json", json.dumps(scores).encode())


def complete(tasks: Sequence[Task], jobs: int, deadline: float) -> None:
    # Of two tasks in one folder the longer counts. The slowest networks start first.
    longest = {task.folder: task for task in sorted(tasks, key=lambda task: task.episodes)}
    tasks = [task for task in longest.values() if not task.is_done()]
    if not (tasks := sorted(tasks, key=lambda task: task.network == "resnet20")):
        return
    for task in tasks:
        problem_of(task.network, task.runs)  # before the fork, so that the jobs share it
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        pool.starmap(work, [(task, deadline) for task in tasks], chunksize=1)
    if not all(task.is_done() for task in tasks):
        raise SystemExit("out of time; run it again to resume")


def needed(curve: Sequence[float], goal: float) -> float:
    return next((i for i, best in enumerate(curve, 1) if best >= goal), np.inf)


def print_rows(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    for cells in rows:
        print(f"| {' | '.join(cells)} |")


def saving(variant: str, each: Sequence[float], cold: Sequence[float], episodes: int) -> str:
    if (middle := median(each)) > episodes:
        return f"over {episodes}"
    return f"{middle:g}" + ("" if variant == "cold" else f" ({median(cold) / middle:.1f}x)")


def by_seed(each: Sequence[float]) -> str:
    return ", ".join("-" if n == np.inf else str(n) for n in each)


def rewards_after(curves: Sequence[Sequence[float]], episodes: Sequence[int]) -> list[str]:
    return [f"{median(curve[n - 1] for curve in curves):.4f}" for n in episodes]


def print_table(runs: dict[str, list[Task]], episodes: int) -> None:
    curves = {variant: [task.curve() for task in tasks] for variant, tasks in runs.items()}
    lengths, points = [episodes // 4, episodes // 2, episodes], [1, min(EARLY, episodes), episodes]
    rows = []
    for variant, own in curves.items():
        cells = [variant]
        for length in lengths:
            finals = [curve[length - 1] for curve in curves["cold"]]
            cold = list(map(needed, curves["cold"], finals))
            each = cold if variant == "cold" else [needed(x, median(finals)) for x in own]
            cells.append(saving(variant, each, cold, episodes))
        rows.append([*cells, by_seed(each), *rewards_after(own, points)])
    headings = ["Search", *(f"To match {n}" for n in lengths), f"Each seed, to match {episodes}"]
    print_rows([*headings, *(f"Reward after {n}" for n in points)], rows)


def print_unseen(runs: dict[str, list[Task]], episodes: int) -> None:
    curves = {
        variant: [list(map(task.unseen().__getitem__, task.leaders())) for task in tasks]
        for variant, tasks in runs.items()
    }
    goal = median(curve[-1] for curve in curves["cold"])
    counts = {variant: [needed(curve, goal) for curve in own] for variant, own in curves.items()}
    points = [1, min(EARLY, episodes), episodes // 2, episodes]
    rows = [
        [v, saving(v, x, counts["cold"], episodes), by_seed(x), *rewards_after(curves[v], points)]
        for v, x in counts.items()
    ]
    headings = ["Search", f"To match {episodes} on unseen images", "Each seed"]
    print_rows([*headings, *(f"Unseen reward after {n}" for n in points)], rows)


def measure(arguments: argparse.Namespace) -> None:
    def tasks(problem: tuple[str, float], variant: str, episodes: int) -> list[Task]:
        seeds = range(arguments.seeds)
        return [Task(arguments.runs, *problem, variant, seed, episodes) for seed in seeds]

    def judged(transfer: str, variant: str) -> list[Task]:
        target = TRANSFERS[transfer][1]
        return [
            replace(x, source=source if variant in VARIANTS else None, validated=target[0] in CIFAR)
            for x, source in zip(tasks(target, variant, episodes), sources[transfer], strict=True)
        ]

    deadline, episodes = time.time() + arguments.seconds, arguments.episodes
    variants = ["cold", "all three"] if arguments.brief else ["cold", *VARIANTS, "random"]
    sources = {x: tasks(TRANSFERS[x][0], "cold", SOURCE_EPISODES[x]) for x in arguments.transfers}
    complete([task for each in sources.values() for task in each], arguments.jobs, deadline)
    for transfer in sources:
        runs = {variant: judged(transfer, variant) for variant in variants}
        complete([task for each in runs.values() for task in each], arguments.jobs, deadline)
        source, target = TRANSFERS[transfer]
        print("\nFrom {} at {} of its MACs to {} at {}".format(*source, *target))
        print_table(runs, episodes)
        if target[0] in CIFAR:
            print_unseen(runs, episodes)


def common_options(description: str, seeds: int, episodes: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--episodes", type=int, default=episodes)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this long")
    return parser


def main() -> None:
    transfers = ["ratio", "network"]
    parser = common_options(__doc__, seeds=5, episodes=100)
    parser.add_argument("--transfers", nargs="+", choices=transfers, default=transfers)
    parser.add_argument("--brief", action="store_true", help="only cold, and all three ways")
    parser.add_argument("--noisy-episodes", type=int, help="of a cold start; use another FOLDER")
    arguments = parser.parse_args()
    if arguments.noisy_episodes is not None:
        AgentSearch.noisy_episodes = arguments.noisy_episodes
    measure(arguments)


if __name__ == "__main__":
    main()
