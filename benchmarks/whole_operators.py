"""COSMA with tiling off, at the three budgets, beside four baselines.

    python benchmarks/whole_operators.py light  [--names vgg19 ...] [--simulate minimum mean peak]
    python benchmarks/whole_operators.py random [--names 0 1 ...] [--effort N]

The baselines are the default or the least-peak order, with Belady's or greedy eviction, over a
first-fit allocator. Non-compulsory bytes are those beyond each weight, input and output once.
Seconds are COSMA's, of CPU, finding the budgets included. The budgets named by --simulate are
compiled from the start and counted by the simulator. The others are counted by the validator.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from npu_runs import compile_and_run
from random_graphs import FAMILIES, random_graph

from accc.backends.backend import Options, pipeline_for
from accc.dialects import program
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.scheduling import cosma
from accc.scheduling.cosma.greedy import EVICTIONS, baseline
from accc.scheduling.cosma.pareto_sets import pareto_sets_of
from accc.scheduling.cosma.validate import validate
from accc.targets import load_target

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

BUDGETS = ("minimum", "mean", "peak")
WHOLE = {"tiling": "off", "objective": "traffic"}
WEIGHTS = {"counted": {}, "apart": {"weight_buffer": "512MiB"}}


def problems(model: onnx.ModelProto) -> dict[str, cosma.Problem]:
    """What the compiler asks of COSMA, with the weights in the scratchpad and apart from it."""
    (module, weights), ctx, found = import_onnx(model), new_context(), {}
    attach_weights(ctx, weights)
    for name, settings in WEIGHTS.items():
        target = load_target("npu", {**WHOLE, "buffer": "peak", **settings})
        stages = pipeline_for(target, Options()).stages
        *before, scheduler, _ = stages["looptree"]
        for each in [] if found else [*stages["nn"], *stages["fused"], *stages["untiled"]]:
            each.apply(ctx, module)
        for each in before:
            each.apply(ctx, module)
        found[name] = scheduler.pose(program.main_block(module))[2]
    return found


def compulsory(problem: cosma.Problem) -> int:
    held = frozenset().union(*(next(iter(op.options)).resident for op in problem.operators))
    crossing = (held - problem.writer.keys()) | (held & problem.results)
    return sum(problem.sizes[t] for t in crossing) + sum(
        next(iter(op.options)).traffic for op in problem.operators
    )


def simulated(model: onnx.ModelProto, settings: dict[str, Any]) -> tuple[int, int, float]:
    """The simulator's count, the bound, and COSMA's seconds in a compilation from the start."""
    with tempfile.TemporaryDirectory() as folder:
        report, moved, seconds = compile_and_run(model, Path(folder), WHOLE | settings)
    return moved, report["lower_bound_bytes"], seconds["accel-cosma"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["light", "random"])
    parser.add_argument("--names", nargs="+")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS)
    parser.add_argument("--simulate", nargs="+", choices=BUDGETS, default=[])
    parser.add_argument("--effort", type=int, default=load_target("npu").settings.effort)
    arguments = parser.parse_args()
    light, effort = arguments.suite == "light", arguments.effort
    headings = ["Graph", "Operators", "Weights", "Budget", "Bytes", "Non-compulsory", "Bound"]
    headings += ["Best baseline", "Worst baseline", "Seconds"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|")
    cases, savings = [], []
    for name in arguments.names or (networks.LIGHT if light else range(10)):
        model = networks.light(name) if light else random_graph(int(name))
        label = name if light else f"{FAMILIES[int(name) % 3]} {name}"
        posed = problems(model)
        for weights in arguments.weights or (WEIGHTS if light else ["counted"]):
            start = time.process_time()
            sizes = cosma.budgets(posed[weights], effort)
            shared = time.process_time() - start
            for budget in BUDGETS:
                problem = replace(posed[weights], capacity=getattr(sizes, budget))
                if budget in arguments.simulate:
                    settings = {"buffer": budget, "effort": effort, **WEIGHTS[weights]}
                    moved, least, seconds = simulated(model, settings)
                else:
                    start = time.process_time()
                    solution = cosma.solve(problem, effort)
                    moved, least = solution.traffic, solution.lower_bound
                    seconds = time.process_time() - start + shared
                pareto_sets = pareto_sets_of(problem)
                others = [
                    validate(problem, baseline(problem, pareto_sets, order, eviction))
                    for order in (range(len(pareto_sets)), sizes.order)
                    for eviction in EVICTIONS
                ]
                assert moved <= min(others)
                figures = moved, least, min(others), max(others)
                own, bound, best, worst = (n - compulsory(problem) for n in figures)
                cells = [label, len(pareto_sets), weights, budget]
                cells[-1] += "" if sizes.exact or budget == "minimum" else " (not proven least)"
                cells += [f"{n:,}" for n in (problem.capacity, own, bound, best, worst)]
                print(f"| {' | '.join(map(str, cells))} | {seconds:.1f} |", flush=True)
                cases.append((own == bound, seconds))
                if worst:
                    spilling = [n - compulsory(problem) for n in others if n > compulsory(problem)]
                    average = sum(1 - own / n for n in spilling) / len(spilling)
                    savings.append((budget, average, 1 - own / best if best else None))
    proven, slowest = sum(ok for ok, _ in cases), max(seconds for _, seconds in cases)
    print(f"\n{proven} of {len(cases)} are proven optimal. The slowest took {slowest:.1f} s.")
    for chosen in [*([budget] for budget in BUDGETS), BUDGETS]:
        if each := [x for budget, x, _ in savings if budget in chosen]:
            best = [x for budget, _, x in savings if budget in chosen and x is not None]
            line = f"At {', '.join(chosen)}: {sum(each) / len(each):.0%} fewer such bytes "
            line += f"than the baselines that spill ({len(each)} cases)"
            if best:
                line += f", and {sum(best) / len(best):.0%} fewer than the best ({len(best)})"
            print(line + ".")


if __name__ == "__main__":
    main()
