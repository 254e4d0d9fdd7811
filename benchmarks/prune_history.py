"""How many episodes history saves, from one ratio to another and from one network to another.

    python benchmarks/prune_history.py --runs FOLDER [--transfers ratio network] [--jobs 2]

Runs are stored in FOLDER as they go: a second call resumes, or only prints the tables. The goal is
the median of the cold starts' final rewards. A cold start counts the episodes to its own final
reward; a run with history counts those to the goal, and stops there.

The transfers `resnet18` and `mobilenet_v1` need the files that prune_imagenet.py puts in FOLDER.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a core for each job

import argparse
import multiprocessing
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np

from accc.pruning import store
from accc.pruning.history import WAYS, adapt
from accc.pruning.loading import read_network
from accc.pruning.problem import Problem
from accc.pruning.samples import read_samples
from accc.pruning.search import new_search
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
    model, data, rewarded = runs / f"{network}.onnx", runs / "imagenet_search.npz", 16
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
    run = store.Run(task.folder, view, {"pattern": "channels"})
    for _ in problem.explore(search, run, task.episodes):
        if task.is_over(len(search.episodes), search.ranked()[0].reward) or time.time() > deadline:
            break


def complete(tasks: Sequence[Task], jobs: int, deadline: float) -> None:
    if not (tasks := [task for task in tasks if not task.is_done()]):
        return
    for task in tasks:
        problem_of(task.network, task.runs)  # before the fork, so that the jobs share it
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        pool.starmap(work, [(task, deadline) for task in tasks], chunksize=1)
    if not all(task.is_done() for task in tasks):
        raise SystemExit("out of time; run it again to resume")


def row(name: str, tasks: Sequence[Task], goal: float | None, cold: float | None) -> float:
    """Prints a line of the table, and returns the median number of episodes."""
    curves, most = [task.curve() for task in tasks], tasks[0].episodes
    needed = [
        next((i for i, best in enumerate(curve, 1) if best >= (goal or curve[-1])), np.inf)
        for curve in curves
    ]
    middle = median(needed)
    each = ", ".join(f"{n}" if n <= most else "-" for n in needed)
    cells = [name, f"{middle:g}" if middle <= most else f"over {most}", each]
    cells.append(f"{(cold or middle) / middle:.1f}" if middle <= most else "-")
    for episode in (1, EARLY, most):
        ran = all(len(curve) >= episode for curve in curves)
        cells.append(f"{median(curve[episode - 1] for curve in curves):.4f}" if ran else "-")
    print(f"| {' | '.join(cells)} |", flush=True)
    return middle


def measure(transfer: str, arguments: argparse.Namespace, deadline: float) -> None:
    def tasks(problem: tuple[str, float], variant: str, episodes: int) -> list[Task]:
        return [
            Task(arguments.runs, *problem, variant, s, episodes) for s in range(arguments.seeds)
        ]

    (source, target), episodes = TRANSFERS[transfer], arguments.episodes
    sources, colds = tasks(source, "cold", 100), tasks(target, "cold", episodes)
    randoms = [] if arguments.brief else tasks(target, "random", episodes)
    complete([*sources, *colds, *randoms], arguments.jobs, deadline)
    goal = median(task.curve()[-1] for task in colds)
    warm = {
        variant: [
            Task(arguments.runs, *target, variant, x.seed, episodes, x, goal) for x in sources
        ]
        for variant in list(VARIANTS)[: 1 if arguments.brief else None]
    }
    complete([task for each in warm.values() for task in each], arguments.jobs, deadline)
    print("\nFrom {} at {} of its MACs to {} at {}\n".format(*source, *target))
    headings = ["Search", "Episodes", "Each seed", "Times fewer", "Reward after 1"]
    print(f"| {' | '.join(headings)} | After {EARLY} | After {episodes} |\n" + "|---" * 7 + "|")
    cold = row("Cold start", colds, None, None)
    for variant, each in warm.items():
        row(f"History, {variant}", each, goal, cold)
    if randoms:
        row("Random search", randoms, goal, cold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--transfers", nargs="+", choices=TRANSFERS, default=["ratio", "network"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--brief", action="store_true", help="only cold, and all three ways")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this long")
    arguments = parser.parse_args()
    deadline = time.time() + arguments.seconds
    for transfer in arguments.transfers:
        measure(transfer, arguments, deadline)


if __name__ == "__main__":
    main()
