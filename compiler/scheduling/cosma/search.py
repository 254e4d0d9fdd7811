"""Runs COSMA: a greedy plan, then the relaxation for a bound, then the integer program."""

from dataclasses import replace
from math import ceil
from typing import Any

from accc.scheduling.arena import largest_gap
from accc.scheduling.cosma.greedy import greedy
from accc.scheduling.cosma.menus import shorten
from accc.scheduling.cosma.problem import Plan, Problem, Solution
from accc.scheduling.cosma.validate import validate

# Beyond this many options and links between uses, building the model alone takes too long.
_MAX_CHOICES = 60_000


def solve(problem: Problem, effort: float) -> Solution:
    """The plan of least traffic that `effort` finds, in CP-SAT's deterministic seconds.

    With no effort, the plan is the greedy one.
    """
    short, optimistic = shorten(problem)
    start = greedy(short)
    plan = _use_free_space(problem, start)
    bound = sum(min(option.traffic for option in op.options) for op in problem.operators)
    choices = sum(len(op.options) for op in short.operators)
    choices += sum(len(readers) ** 2 for readers in problem.readers.values())
    reason = "the work limit was reached"
    if effort <= 0:
        reason = "only the greedy plan was asked for"
    elif choices > _MAX_CHOICES:
        reason = "the graph is too large for the integer program, so the plan is the greedy one"
    elif plan.traffic(problem) > bound:
        plan, found, exhausted = _optimise(problem, short, optimistic, start, effort)
        bound = max(bound, found)
        if exhausted:
            reason = "no better plan exists with the shortened menus"
    traffic = validate(problem, plan)
    return Solution(
        plan, traffic, bound, "the plan meets the bound" if traffic == bound else reason
    )


def _optimise(
    problem: Problem, short: Problem, optimistic: Problem, start: Plan, effort: float
) -> tuple[Plan, int, bool]:
    """The best plan found, the relaxation's bound, and whether the search ran to its end."""
    from ortools.sat.python import cp_model

    from accc.scheduling.cosma.program import Program

    def run(program: Program, share: float) -> tuple[cp_model.CpSolver, Any]:
        solver = cp_model.CpSolver()
        solver.parameters.num_workers = 1  # several workers race, and so differ from run to run
        solver.parameters.max_deterministic_time = effort * share
        solver.parameters.linearization_level = 2
        return solver, solver.solve(program.model)

    def cost(plan: Plan) -> int:
        return _use_free_space(problem, plan).traffic(problem)

    solved = (cp_model.OPTIMAL, cp_model.FEASIBLE)
    relaxed = Program(optimistic, addressed=False)
    relaxed.hint(start, short)
    guide, status = run(relaxed, 0.4)
    bound = ceil(guide.best_objective_bound - 1e-6) if status in solved else 0
    best, exhausted = start, False

    if status in solved and guide.objective_value < cost(best):
        # The relaxation's choices usually need nothing more than addresses.
        guided = Program(short, addressed=True)
        for own, given in zip(guided.decisions, relaxed.decisions, strict=True):
            guided.model.add(own == guide.value(given))
        solver, status = run(guided, 0.2)
        if status in solved:
            best = min(best, guided.plan(solver), key=cost)

    if cost(best) > bound:
        full = Program(short, addressed=True)
        full.model.add(full.traffic >= bound)
        full.hint(best, short)
        solver, status = run(full, 0.4)
        if status in solved:
            best, exhausted = min(best, full.plan(solver), key=cost), status == cp_model.OPTIMAL
    return _use_free_space(problem, best), bound, exhausted


def _use_free_space(problem: Problem, plan: Plan) -> Plan:
    """Give each operator the best option of its full menu that fits the largest gap."""
    steps = []
    for step, taken in zip(plan.steps, plan.occupied(problem), strict=True):
        address, free = largest_gap(taken, problem.capacity)
        options = problem.operators[step.operator].options
        fitting = (o for o in options if o.resident == step.option.resident and o.space <= free)
        steps.append(replace(step, option=min(fitting, key=lambda o: o.traffic), workspace=address))
    return replace(plan, steps=tuple(steps))
