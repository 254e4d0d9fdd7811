"""One `accc prune`: from the files that a user names to the pruned model and its report."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from accc.runtime.data import Data
from accc.runtime.files import write_atomically
from accc.runtime.formats import Array
from accc.tools.prune import store
from accc.tools.prune.budget import Budget
from accc.tools.prune.channels import ChannelSpace
from accc.tools.prune.history import WAYS, Record, adapt
from accc.tools.prune.loading import read_network
from accc.tools.prune.network import Network
from accc.tools.prune.output import check_output, write_model
from accc.tools.prune.plot import plot
from accc.tools.prune.problem import Problem
from accc.tools.prune.reward import Score, Scorer
from accc.tools.prune.samples import read_samples
from accc.tools.prune.search import Search, new_search
from accc.tools.prune.states import View
from accc.tools.prune.target_cost import Compiler, TargetCost

PLOT, RESULT = "search.png", "result.json"
_THREADED_FAN_IN = 2048
# The final refit reorders close episodes, so several get one. It is slow, so short runs get few.
_FINALISTS, _EPISODES_A_FINALIST = 4, 10
# The settings that decide the reward of some counts.
_REWARD = "model", "data", "reward_samples", "classifier"

_log = logging.getLogger("accc")


@dataclass(frozen=True)
class Request:
    """`measure` is `macs`, `dram_bytes`, `latency` or `sparsity`, and `amount` its value."""

    model: Path
    output: Path
    data: Path
    measure: str
    amount: float
    pattern: str = "channels"
    test_data: Path | None = None
    target: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    strategy: str = "ddpg"
    episodes: int = 100
    seed: int = 0
    reward_samples: int | None = None
    history: Sequence[Path] = ()
    ways: Sequence[str] = WAYS
    classifier: bool | None = None


@dataclass(frozen=True)
class Progress:
    """`step` hears of each step as it starts, and `episode` of (done, all, best reward)."""

    step: Callable[[str], None] = lambda _: None
    episode: Callable[[int, int, float], None] = lambda *_: None


def prune(request: Request, progress: Progress) -> dict[str, Any]:
    check_output(request.output, request.model)
    places = [run for place in request.history for run in store.find_runs(place)]
    earlier = [store.read_run(run) for run in {run.resolve(): run for run in places}.values()]
    compiler = (
        Compiler(request.target, request.settings, request.shapes) if request.target else None
    )
    progress.step("read the model and the data")
    original = read_network(request.model)
    data = read_samples(request.data, original)
    multiple = compiler.multiple(request.measure) if compiler else 1
    problem = Problem(
        original, data, request.pattern, request.reward_samples, multiple, request.classifier
    )
    tester = None
    if request.test_data:
        test_data = read_samples(request.test_data, original)
        tester = Scorer(problem.network, test_data, "--test-data", problem.scorer.classifier)
    # Threads gain nothing on small matrices, and on a busy machine they wait for each other.
    large = max(layer.fan_in for layer in problem.layers) >= _THREADED_FAN_IN
    with threadpool_limits(None if large else 1, "blas"):
        return _solve(request, progress, problem, data, tester, compiler, earlier)


def _solve(
    request: Request,
    progress: Progress,
    problem: Problem,
    data: Data,
    tester: Scorer | None,
    compiler: Compiler | None,
    earlier: Sequence[tuple[Mapping[str, Any], Record]],
) -> dict[str, Any]:
    progress.step(f"calibrate on {len(problem.calibration_data)} samples")
    problem.calibrate()

    space, on_target = problem.space, None
    if compiler and isinstance(space, ChannelSpace) and request.measure != "macs":
        on_target = TargetCost(compiler, space, data, request.measure, progress.step)
        budget = on_target.budget(request.amount)
    else:
        share = 1 - request.amount if request.measure == "sparsity" else request.amount
        budget = problem.budget(share, request.measure, request.amount)

    settings = _settings(request, problem.network, data, compiler)
    view = View(budget)
    lessons = adapt(view, _usable(earlier, settings), request.ways)
    settings["lessons"] = lessons.digest()
    folder = store.folder_for(request.output, settings, budget.layout)
    run = store.Run(folder, view, settings)
    search = new_search(request.strategy, view, request.seed, lessons)
    baselines = budget.uniform()
    episodes = len(baselines) if request.strategy == "uniform" else request.episodes
    if resumed := min(len(run.episodes), episodes):
        _log.info("resuming after episode %d of %d, from %s", resumed, episodes, folder)
    progress.step("search")
    for _ in problem.explore(search, run, episodes):
        progress.episode(len(search.episodes), episodes, search.ranked()[0].reward)
    uniform = max(map(problem.reward, baselines))

    finalists = _finalists(request, problem, search, budget)
    if on_target:
        finalists = [on_target.settle(budget, counts) for counts in finalists]
    progress.step("refit layer after layer")
    counts, pruned, score = _best(problem, finalists)
    progress.step("score and write")
    write_model(pruned, request.output, request.model)
    rewards = [episode.reward for episode in search.episodes]
    result = {
        "output": str(request.output),
        "run": str(folder),
        "plot": str(folder / PLOT),
        **_costs(request, problem, pruned, counts, on_target),
        "strategy": request.strategy,
        "episodes": episodes,
        "resumed_episodes": resumed,
        "seconds_per_episode": median(x.seconds for x in run.episodes[:episodes]),
        "history": list(lessons.sources),
        "classifier": problem.scorer.classifier,
        "rewards": rewards,
        "uniform_reward": uniform,
        "calibration_samples": len(problem.calibration_data),
        "reward_data": _scores(problem.scorer, score),
        "test_data": _scores(tester, tester(pruned)) if tester else None,
        "layers": [
            {"name": part.name, "size": part.size, "kept": count}
            for part, count in zip(space.parts, counts.tolist(), strict=True)
        ],
    }
    write_atomically(folder / RESULT, json.dumps(result, indent=1).encode())
    write_atomically(folder / PLOT, plot(rewards, uniform, space.parts, counts))
    return result


def _settings(
    request: Request, network: Network, data: Data, compiler: Compiler | None
) -> dict[str, Any]:
    """All that decides what an episode does. A run with the same settings is the same run."""
    samples = hashlib.sha256()
    for array in (*data.inputs.values(), data.labels):
        samples.update(b"" if array is None else np.ascontiguousarray(array).view(np.uint8).data)
    names = ["measure", "amount", "pattern", "strategy", "seed", "reward_samples"]
    if request.classifier is not None:  # only then, so that stored runs keep their IDs
        names.append("classifier")
    return {name: getattr(request, name) for name in names} | {
        "model": hashlib.sha256(network.to_model().SerializeToString()).hexdigest(),
        "data": samples.hexdigest(),
        "target": store.fingerprint([compiler.target.describe(), request.shapes])
        if compiler
        else "",
        "history": [str(place) for place in request.history],
        "ways": sorted(request.ways) if request.history else [],
    }


def _usable(
    earlier: Sequence[tuple[Mapping[str, Any], Record]], settings: Mapping[str, Any]
) -> list[Record]:
    """Not this very run, which is among them when it resumes in its own history."""
    others = [
        x for x in earlier if any(x[0].get(k) != settings.get(k) for k in (*settings, *_REWARD))
    ]
    records = [
        record
        if all(other.get(key) == settings.get(key) for key in _REWARD)
        else replace(record, repeatable=False)
        for other, record in others
        if other.get("pattern") == settings["pattern"]
    ]
    if len(records) < len(others):
        _log.info("ignoring %d earlier runs with another pattern", len(others) - len(records))
    return records


def _finalists(request: Request, problem: Problem, search: Search, budget: Budget) -> list[Array]:
    if request.strategy == "uniform":
        return budget.uniform()
    count = min(max(len(search.episodes) // _EPISODES_A_FINALIST, 1), _FINALISTS)
    best, baseline = search.ranked()[:count], max(budget.uniform(), key=problem.reward)
    finalists = [np.array(episode.counts) for episode in best]
    if problem.reward(baseline) <= best[0].reward:
        return finalists
    _log.warning("no episode beat uniform pruning, which now competes too; raise --episodes")
    return [*finalists, baseline]


def _best(problem: Problem, finalists: Sequence[Array]) -> tuple[Array, Network, Score]:
    distinct = {tuple(counts.tolist()): counts for counts in finalists}.values()
    networks = ((counts, problem.space.finish(counts)) for counts in distinct)
    scored = ((counts, network, problem.scorer(network)) for counts, network in networks)
    return max(scored, key=lambda finalist: finalist[2].reward)


def _costs(
    request: Request, problem: Problem, pruned: Network, counts: Array, on_target: TargetCost | None
) -> dict[str, Any]:
    space, networks = problem.space, {"dense": problem.network, "pruned": pruned}
    macs = (
        round(space.cost(counts / space.sizes)) if request.pattern == "channels" else problem.macs
    )
    weights = {k: [n.constants[x.weight] for x in problem.layers] for k, n in networks.items()}
    costs: dict[str, Any] = {
        "macs": {"dense": problem.macs, "pruned": macs},
        "weights": {k: sum(w.size for w in found) for k, found in weights.items()},
        "nonzero_weights": {k: int(sum(map(np.count_nonzero, x))) for k, x in weights.items()},
    }
    if on_target:
        costs[request.measure] = {"dense": on_target(space.sizes), "pruned": on_target(counts)}
    return costs


def _scores(scorer: Scorer, pruned: Score) -> dict[str, Any]:
    return {"samples": len(scorer.samples), "dense": asdict(scorer.dense), "pruned": asdict(pruned)}
