"""One `accc prune`: from the files that a user names to the pruned model and its report."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.runtime.files import write_atomically
from accc.runtime.formats import Array
from accc.tools.prune import store
from accc.tools.prune.budget import Budget
from accc.tools.prune.compiling import MEASURES, Compiler, Measurement
from accc.tools.prune.history import WAYS, Record, adapt
from accc.tools.prune.loading import read_network
from accc.tools.prune.network import Network
from accc.tools.prune.output import check_output, write_model
from accc.tools.prune.plot import plot
from accc.tools.prune.problem import Problem
from accc.tools.prune.reward import Score, Scorer
from accc.tools.prune.rival import rival_counts
from accc.tools.prune.samples import read_samples
from accc.tools.prune.search import Search, new_search
from accc.tools.prune.states import View
from accc.tools.prune.target_cost import target_cost

if TYPE_CHECKING:
    from accc.tools.prune.recovery import Recovery

PLOT, RESULT = "search.png", "result.json"
_THREADED_FAN_IN = 2048
# The final refit reorders close episodes, so several get one. It is slow, so short runs get few.
_FINALISTS, _EPISODES_A_FINALIST = 4, 10
# A trial takes a recovery's steps over this. One of fewer steps than the least would tell nothing.
_TRIAL_SHARE, _LEAST_TRIAL = 10, 50
# The settings that decide the reward of some counts.
_REWARD = "model", "data", "reward_samples", "classifier"

_log = logging.getLogger("accc")


@dataclass(frozen=True)
class Request:
    """`measure` is `macs`, `dram_bytes`, `latency` or `sparsity`, and `amount` its value.

    `recover` counts the steps of distillation.
    """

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
    recover: int = 0


@dataclass(frozen=True)
class Progress:
    """`step` hears of each step as it starts, and `tick` of how far it is, and if it is done."""

    step: Callable[[str], None] = lambda _: None
    tick: Callable[[str, bool], None] = lambda *_: None


@dataclass(frozen=True)
class _Finalist:
    """`costs` are on the target, if there is one."""

    counts: Array
    network: Network
    score: Score
    costs: Mapping[str, Measurement] = field(default_factory=dict)


class _TooSlowError(Error):
    """The target would not run the pruned model fast enough."""


class _OnTarget:
    """Compiles networks, and counts them aloud."""

    def __init__(self, compiler: Compiler, dense: Network, data: Data, progress: Progress) -> None:
        self.compiler, self._data, self._progress, self._done = compiler, data, progress, 0
        self.dense = self(dense)

    def __call__(self, network: Network) -> dict[str, Measurement]:
        self._done += 1
        self._progress.step(f"compile for {self.compiler.target.name} ({self._done})")
        return self.compiler.measure(network, self._data)


def prune(request: Request, progress: Progress) -> dict[str, Any]:
    check_output(request.output, request.model)
    if request.recover:
        from accc.tools.prune.recovery import Recovery  # which loads PyTorch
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
    recovery = Recovery(problem, request.seed) if request.recover else None
    target = _OnTarget(compiler, problem.network, data, progress) if compiler else None
    if target and request.measure in MEASURES and request.measure not in target.dense:
        raise Error(
            f"the target {target.compiler.target.name!r} does not report its "
            f"{request.measure.replace('_', ' ')}; choose another target or budget"
        )
    # Threads gain nothing on small matrices, and on a busy machine they wait for each other.
    large = max(layer.fan_in for layer in problem.layers) >= _THREADED_FAN_IN
    with threadpool_limits(None if large else 1, "blas"):
        candidates, found = _search(request, progress, problem, data, target, earlier)
    best, recovered = candidates[0], None
    if recovery:
        best, recovered = _recover(request, progress, problem, recovery, candidates)
    progress.step("score and write")
    write_model(best.network, request.output, request.model)
    parts, folder = problem.space.parts, Path(found["run"])
    result = {
        "output": str(request.output),
        "plot": str(folder / PLOT),
        **_costs(request, problem, best, target),
        **found,
        "recovery": recovered,
        "classifier": problem.scorer.classifier,
        "calibration_samples": len(problem.samples.calibration),
        "reward_data": _scores(problem.scorer, best.score),
        "test_data": _scores(tester, tester(best.network)) if tester else None,
        "layers": [
            {"name": part.name, "size": part.size, "kept": count}
            for part, count in zip(parts, best.counts.tolist(), strict=True)
        ],
    }
    write_atomically(folder / RESULT, json.dumps(result, indent=1).encode())
    picture = plot(found["rewards"], found["uniform_reward"], parts, best.counts)
    write_atomically(folder / PLOT, picture)
    return result


def _search(
    request: Request,
    progress: Progress,
    problem: Problem,
    data: Data,
    target: _OnTarget | None,
    earlier: Sequence[tuple[Mapping[str, Any], Record]],
) -> tuple[list[_Finalist], dict[str, Any]]:
    """The refitted choice, with any rival for recovery, and the result's entries on the search."""
    progress.step(f"calibrate on {len(problem.samples.calibration)} samples")
    problem.calibrate()

    space, cost = problem.space, None
    if target and request.measure in MEASURES:

        def compile(counts: Array) -> Measurement:
            whole = (counts == space.sizes).all()
            return (target.dense if whole else target(space.cut(counts)))[request.measure]

        cost = target_cost(
            space, request.measure, compile, target.compiler.backend.aligned_channels
        )
        budget = cost.budget(request.amount)
    else:
        share = 1 - request.amount if request.measure == "sparsity" else request.amount
        budget = problem.budget(share, request.measure, request.amount)

    settings = _settings(request, problem.network, data, target.compiler if target else None)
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
        done, reward = len(search.episodes), max(x.reward for x in search.episodes)
        progress.tick(f"episode {done} of {episodes}, best reward {reward:.4f}", done == episodes)
    uniform = max(map(problem.reward, baselines))

    finalists = _finalists(request, problem, search, budget)
    if cost:
        finalists = [cost.settle(budget, counts) for counts in finalists]
    progress.step("refit layer after layer")
    candidates = [_best(request, problem, finalists, target)]
    has_trials = request.recover // _TRIAL_SHARE >= _LEAST_TRIAL
    if has_trials and request.pattern == "channels" and request.strategy != "uniform":
        rival = rival_counts(problem, budget)
        rival = cost.settle(budget, rival) if cost else rival
        if (rival != candidates[0].counts).any():
            with suppress(_TooSlowError):
                candidates.append(_best(request, problem, [rival], target))
    return candidates, {
        "run": str(folder),
        "strategy": request.strategy,
        "episodes": episodes,
        "resumed_episodes": resumed,
        "seconds_per_episode": median(x.seconds for x in run.episodes[:episodes]),
        "history": list(lessons.sources),
        "rewards": [episode.reward for episode in search.episodes],
        "uniform_reward": uniform,
    }


def _recover(
    request: Request,
    progress: Progress,
    problem: Problem,
    recovery: "Recovery",
    candidates: Sequence[_Finalist],
) -> tuple[_Finalist, dict[str, Any]]:
    """Training keeps shapes and zeros, and so the costs. It is undone if it lowers the reward.

    The reward before training says little of that after it, so a short trial picks the candidate.
    """

    def trained(candidate: _Finalist, steps: int, name: str) -> _Finalist:
        def tick(line: str, done: bool) -> None:
            progress.tick(f"{name}, {line}", done)

        network = recovery(candidate.network, candidate.counts, steps, tick)
        return replace(candidate, network=network, score=problem.scorer(network))

    progress.step(f"recover on {len(problem.samples.others)} samples, on the {recovery.device}")
    painted = recovery.paint(request.recover, lambda x, done: progress.tick(f"paint {x}", done))
    best = chosen = candidates[0]
    if len(candidates) > 1:
        steps = request.recover // _TRIAL_SHARE
        chosen = max(candidates, key=lambda x: trained(x, steps, "trial").score.reward)
    recovered = trained(chosen, request.recover, "recovery")
    before, after = best.score.reward, recovered.score.reward
    if kept := after > before:
        best = recovered
    else:
        _log.warning(
            "recovery took the reward from %.4f to %.4f, so it is undone; give more steps or data",
            *(before, after),
        )
    rewards = {"reward_before": before, "reward_after": after}
    effort = {"steps": request.recover, "device": recovery.device, "painted": painted}
    return best, {**effort, **rewards, "kept": kept}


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


def _best(
    request: Request, problem: Problem, choices: Sequence[Array], target: _OnTarget | None
) -> _Finalist:
    """The highest reward among those that the target runs fast enough, as they will be written."""
    distinct = {tuple(counts.tolist()): counts for counts in choices}.values()
    networks = ((counts, problem.space.finish(counts)) for counts in distinct)
    scored = (_Finalist(counts, network, problem.scorer(network)) for counts, network in networks)
    if not target:
        return max(scored, key=lambda finalist: finalist.score.reward)
    shares, most = [], request.amount if request.measure == "latency" else 1
    for finalist in sorted(scored, key=lambda finalist: -finalist.score.reward):
        costs = target(finalist.network)
        if "latency" in costs:
            shares.append(costs["latency"].total / (target.dense["latency"].total or 1))
        if not shares or shares[-1] <= most * (1 + 1e-9):
            return replace(finalist, costs=costs)
    remedy = "prune with --latency, or give the --shape that it will run with"
    if request.measure == "latency":
        remedy = "the refit fills in zeros that a model has, so remove channels before weights"
    raise _TooSlowError(
        f"{target.compiler.target.name} would take {min(shares):.3f} times the dense model's time "
        f"for the pruned one, so it is not written; {remedy}"
    )


def _costs(
    request: Request, problem: Problem, best: _Finalist, target: _OnTarget | None
) -> dict[str, Any]:
    space, networks = problem.space, {"dense": problem.network, "pruned": best.network}
    macs = (
        round(space.cost(best.counts / space.sizes))
        if request.pattern == "channels"
        else problem.macs
    )
    weights = {k: [n.constants[x.weight] for x in problem.layers] for k, n in networks.items()}
    costs: dict[str, Any] = {
        "macs": {"dense": problem.macs, "pruned": macs},
        "weights": {k: sum(w.size for w in found) for k, found in weights.items()},
        "nonzero_weights": {k: int(sum(map(np.count_nonzero, x))) for k, x in weights.items()},
    }
    for measure in (request.measure, "latency"):
        if target and measure in best.costs:
            pair = target.dense[measure].total, best.costs[measure].total
            costs[measure] = dict(zip(networks, pair, strict=True))
    return costs


def _scores(scorer: Scorer, pruned: Score) -> dict[str, Any]:
    return {"samples": len(scorer.samples), "dense": asdict(scorer.dense), "pruned": asdict(pruned)}
