"""How many episodes history saves, from one ratio to another and from one network to another.

    python benchmarks/prune_history.py --runs FOLDER [--transfers ratio network] [--jobs 2]

Runs are stored in FOLDER as they go: a second call resumes, or only prints the tables. "To match N"
is the median number of episodes to reach the median reward of cold starts of N episodes. For a cold
start it is the episode in which it found its own best. A run with history stops at the last goal.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a core for each job

import argparse
import multiprocessing
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np

from accc.pruning import store
from accc.pruning.history import WAYS, adapt
from accc.pruning.loading import read_network
from accc.pruning.problem import Problem
from accc.pruning.samples import read_samples
from accc.pruning.search import AgentSearch, new_search
from accc.pruning.states import View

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
    goal: float = np.inf

    @property
    def folder(self) -> Path:
        name = f"{self.network}-{self.share}-{self.variant.replace(' ', '-')}-{self.seed}"
        return self.runs / name

    def curve(self) -> list[float]:
        """The best reward after each stored episode."""
        if not (self.folder / store.HEADER).exists():
            return []
        rewards = store.read_run(self.folder)[1].rewards[: self.episodes]
        return list(np.maximum.accumulate(rewards))

    def is_over(self, episodes: int, best: float) -> bool:
        return episodes >= self.episodes or (episodes >= EARLY and best >= self.goal)

    def is_done(self) -> bool:
        return bool(curve := self.curve()) and self.is_over(len(curve), curve[-1])


@cache
def problem_of(network: str, runs: Path) -> Problem:
    model, data, rewarded = runs / f"{network}.onnx", runs / "imagenet_search.npz", 64
    if network in ("resnet20", "resnet56"):
        model, data = VISION / f"{network}_cifar10.onnx", VISION / "cifar10_train_1000.npz"
        rewarded = 128
    original = read_network(model)
    problem = Problem(original, read_samples(data, original), rewarded=rewarded)
    problem.calibrate()
    return problem


def work(task: Task, deadline: float) -> None:
    if time.time() > deadline:
        return
    problem = problem_of(task.network, task.runs)
    view = View(problem.budget(task.share))
    earlier = [store.read_run(task.source.folder)[1]] if task.source else []
    lessons = adapt(view, earlier, VARIANTS.get(task.variant, ()))
    search = new_search("random" if task.variant == "random" else "ddpg", view, task.seed, lessons)
    run = store.Run(task.folder, view, {"pattern": "channels"}, problem.reward)
    for _ in problem.explore(search, run, task.episodes):
        if task.is_over(len(search.episodes), search.ranked()[0].reward) or time.time() > deadline:
            break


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


def print_table(transfer: str, runs: dict[str, list[Task]], episodes: int) -> None:
    source, target = TRANSFERS[transfer]
    curves = {variant: [task.curve() for task in tasks] for variant, tasks in runs.items()}
    lengths = [episodes // 4, episodes // 2, episodes]
    print("\nFrom {} at {} of its MACs to {} at {}\n".format(*source, *target))
    headings = ["Search", *(f"To match {n}" for n in lengths), f"Each seed, to match {episodes}"]
    headings += ["Reward after 1", f"After {EARLY}", f"After {episodes}"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    for variant, own in curves.items():
        cells = [variant]
        for length in lengths:
            finals = [curve[length - 1] for curve in curves["cold"]]
            cold = list(map(needed, curves["cold"], finals))
            each = cold if variant == "cold" else [needed(x, median(finals)) for x in own]
            middle = median(each)
            saving = "" if variant == "cold" else f" ({median(cold) / middle:.1f}x)"
            cells.append(f"{middle:g}{saving}" if middle <= episodes else f"over {episodes}")
        cells.append(", ".join(f"{n}" if n <= episodes else "-" for n in each))
        for episode in (1, EARLY, episodes):
            ran = all(len(curve) >= episode for curve in own)
            cells.append(f"{median(curve[episode - 1] for curve in own):.4f}" if ran else "-")
        print(f"| {' | '.join(cells)} |")


def measure(arguments: argparse.Namespace) -> None:
    def tasks(problem: tuple[str, float], variant: str, episodes: int) -> list[Task]:
        seeds = range(arguments.seeds)
        return [Task(arguments.runs, *problem, variant, seed, episodes) for seed in seeds]

    def complete_all(more: Sequence[Task] = ()) -> None:
        every = [task for runs in found.values() for each in runs.values() for task in each]
        complete([*every, *more], arguments.jobs, deadline)

    deadline, episodes = time.time() + arguments.seconds, arguments.episodes
    baselines = ["cold"] if arguments.brief else ["cold", "random"]
    sources = {x: tasks(TRANSFERS[x][0], "cold", SOURCE_EPISODES[x]) for x in arguments.transfers}
    found = {x: {v: tasks(TRANSFERS[x][1], v, episodes) for v in baselines} for x in sources}
    complete_all([task for each in sources.values() for task in each])
    for transfer, runs in found.items():
        goal = median(task.curve()[-1] for task in runs["cold"])
        for variant in list(VARIANTS)[: 1 if arguments.brief else None]:
            runs[variant] = [
                replace(cold, variant=variant, source=source, goal=goal)
                for cold, source in zip(runs["cold"], sources[transfer], strict=True)
            ]
    complete_all()
    for transfer, runs in found.items():
        print_table(transfer, runs, episodes)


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
