"""Completes plans: their addresses, their fetches and spills, and the use of what is left free."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from accc.scheduling import packing
from accc.scheduling.arena import largest_gap
from accc.scheduling.cosma.pareto_sets import ParetoSets
from accc.scheduling.cosma.problem import Plan, Problem, Step
from accc.scheduling.packing.search import place_most

# Stands for an operator's buffers, among the numbers of tensors.
WORKSPACE = -1


def needed_in_dram(problem: Problem, steps: Iterable[Step]) -> set[int]:
    needed = set(problem.results)
    for step in steps:
        needed |= step.fetched | (problem.reads(step.operator, step.option) - step.option.resident)
    return needed


def with_spills(problem: Problem, steps: Sequence[Step]) -> Plan:
    made = {
        t for s in steps for t in problem.operators[s.operator].writes if t in s.option.resident
    }
    return Plan(tuple(steps), frozenset(made & needed_in_dram(problem, steps)))


def settled(problem: Problem, steps: Iterable[Step]) -> Plan:
    """The plan with these options and addresses that fetches and spills only what it must."""
    intact: dict[int, int] = {}
    done = []
    for step in steps:
        read = step.option.resident - set(problem.operators[step.operator].writes)
        fetched = frozenset(t for t in read if intact.get(t) != step.addresses[t])
        done.append(replace(step, fetched=fetched))
        used = [(at, at + problem.rooms[t]) for t, at in step.addresses.items()]
        used.append((step.workspace, step.workspace + problem.aligned(step.option.space)))
        intact = {
            t: at
            for t, at in intact.items()
            if all(max(at, start) >= min(at + problem.rooms[t], end) for start, end in used)
        }
        intact.update(step.addresses)
        if step.option.overwrites:
            del intact[step.option.overwrites[1]]
    return with_spills(problem, done)


def _blocks(problem: Problem, plan: Plan) -> tuple[list[packing.Buffer], list[dict[int, int]]]:
    """The stays and workspaces of a plan, and for each step which of them its tensors use."""
    blocks: list[list[int]] = []  # first step, end and size
    current: dict[int, int] = {}
    uses = []
    for time, step in enumerate(plan.steps):
        option, writes = step.option, problem.operators[step.operator].writes
        new, old = option.overwrites or (None, None)
        for t in sorted(option.resident):
            if t in step.fetched or (t in writes and t != new):
                current[t] = len(blocks)
                blocks.append([time, time, problem.rooms[t]])
        if new is not None and old is not None:
            current[new] = current[old]
        for t in option.resident:
            blocks[current[t]][1] = time + 1
        uses.append({WORKSPACE: len(blocks), **{t: current[t] for t in option.resident}})
        blocks.append([time, time + 1, problem.aligned(option.space)])
    return [packing.Buffer(lower, upper, size) for lower, upper, size in blocks], uses


def packed(problem: Problem, plan: Plan, effort: float) -> Plan | None:
    """A plan that lacks only addresses, with addresses; or None if the packer finds none."""
    blocks, uses = _blocks(problem, plan)
    if (offsets := packing.solve(blocks, problem.capacity, effort).offsets) is None:
        return None
    steps = []
    for step, own in zip(plan.steps, uses, strict=True):
        addresses = {t: offsets[own[t]] for t in step.option.resident}
        steps.append(replace(step, addresses=addresses, workspace=offsets[own[WORKSPACE]]))
    return settled(problem, steps)


def most_addresses(problem: Problem, plan: Plan, effort: float) -> list[dict[int, int]]:
    """For each step of such a plan, addresses for its tensors and workspace, but for a few."""
    blocks, uses = _blocks(problem, plan)
    offsets = place_most(blocks, problem.capacity, effort)
    return [{t: at for t, i in own.items() if (at := offsets[i]) is not None} for own in uses]


def using_free_space(problem: Problem, pareto_sets: ParetoSets, plan: Plan) -> Plan:
    """Give each operator the best option of its kind that fits the largest gap."""
    steps = []
    for step, taken in zip(plan.steps, plan.occupied(problem), strict=True):
        address, free = largest_gap(taken, problem.capacity)
        front = pareto_sets[step.operator][step.option.kind]
        steps.append(replace(step, option=front.option(front.level(free)), workspace=address))
    return replace(plan, steps=tuple(steps))
