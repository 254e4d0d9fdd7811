"""Runs COSMA: the relaxation for a bound and a plan, addresses for it, and the integer program."""

from collections.abc import Sequence

from accc.scheduling.cosma.greedy import EVICTIONS, baseline, follow
from accc.scheduling.cosma.options import Option
from accc.scheduling.cosma.orders import budgets
from accc.scheduling.cosma.pareto_sets import ParetoSets, pareto_sets_of
from accc.scheduling.cosma.plans import most_addresses, packed, using_free_space
from accc.scheduling.cosma.problem import Plan, Problem, Solution, Step
from accc.scheduling.cosma.relaxation import Relaxed, loosened, relax
from accc.scheduling.cosma.validate import validate

MET = "the plan meets the bound"

# One program takes this many steps, and options and links between uses. A larger graph is taken in
# windows.
_LONGEST = 60
_MAX_CHOICES = 4_000
# What a byte of a nearly full chip costs, in successive tries at a plan that can be packed.
_PRICES = (0, 0.01, 0.15, 0.6)
_WINDOWS = (10, 20)
_OPERATORS_PER_SECOND, _ALWAYS_AFFORDABLE = 50, 256
# A deterministic second of CP-SAT lasts about this many real ones on these programs.
_CP_SAT_SECOND = 5
# CP-SAT counts in 64 bits.
_LARGEST = 1 << 60


def minimise(problem: Problem, effort: float, relaxed: Relaxed | None = None) -> Solution:
    """The plan of least cost that `effort` finds. The relaxation may have been solved already."""
    pareto_sets = pareto_sets_of(problem)
    relaxed = relaxed or relax(problem, pareto_sets, 0.5 * effort)
    search = _Search(problem, pareto_sets, relaxed.plan, relaxed.bound, 0.2 * effort)
    if effort > 0:
        plan, reason = search.run(effort), "the work limit was reached"
    else:
        plan = baseline(problem, pareto_sets, range(len(problem.operators)), "greedy")
        reason = "only the greedy plan was asked for"
    cost = validate(problem, plan)
    reason = MET if cost == search.bound else reason
    return Solution(plan, plan.traffic(problem), search.bound, reason, cost)


class _Search:
    """`guide` is the relaxation's plan, which has no addresses."""

    def __init__(
        self, problem: Problem, pareto_sets: ParetoSets, guide: Plan, bound: int, left: float
    ) -> None:
        self.problem, self.pareto_sets, self.guide, self.bound = problem, pareto_sets, guide, bound
        self._left = left / _CP_SAT_SECOND

    def _best(self, *plans: Plan) -> Plan:
        full = (using_free_space(self.problem, self.pareto_sets, plan) for plan in plans)
        return min(full, key=lambda plan: plan.cost(self.problem))

    def _is_optimal(self, plan: Plan) -> bool:
        return plan.cost(self.problem) <= self.bound

    def run(self, effort: float) -> Plan:
        problem, pareto_sets = self.problem, self.pareto_sets
        # Each greedy plan takes work that grows with the square of a wide graph.
        affordable = len(pareto_sets) <= max(_OPERATORS_PER_SECOND * effort, _ALWAYS_AFFORDABLE)
        plan = self._addressed(effort, _PRICES if affordable else _PRICES[:1])
        if affordable and not self._is_optimal(plan):
            orders = {tuple(range(len(pareto_sets))), budgets(problem, effort / 10).order}
            starts = (
                baseline(problem, pareto_sets, o, e) for o in sorted(orders) for e in EVICTIONS
            )
            plan = self._best(plan, *starts)
        for length in _WINDOWS:
            plan = self._by_windows(plan, length)
        choices = sum(len(front.spaces) for fronts in pareto_sets for front in fronts.values())
        choices += sum(len(consumers) ** 2 for consumers in problem.consumers.values())
        if not self._is_optimal(plan) and len(plan.steps) <= _LONGEST and choices <= _MAX_CHOICES:
            everything = {
                i: [x.option(n) for x in pareto_sets[i].values() for n in range(len(x.spaces))]
                for i in _operators(plan.steps)
            }
            plan, bound = self._improve(plan, range(len(plan.steps)), everything, True, self._left)
            self.bound = max(self.bound, bound)
        return plan

    def _improve(
        self,
        plan: Plan,
        window: range,
        options: dict[int, list[Option]],
        reorder: bool,
        effort: float,
    ) -> tuple[Plan, int]:
        from accc.scheduling.cosma.program import Program

        worst = sum(option.cost for own in options.values() for option in own)
        if (
            self._left <= 0
            or worst + plan.cost(self.problem) + len(options) * sum(self.problem.prices) > _LARGEST
        ):
            return plan, 0
        at_least = self.bound if len(window) == len(plan.steps) else 0
        program = Program(self.problem, plan, window, options, reorder)
        found, bound, spent = program.solve(min(effort, self._left), at_least)
        self._left -= spent + 0.005
        return self._best(plan, found), bound

    def _addressed(self, effort: float, prices: Sequence[float]) -> Plan:
        """The relaxation's plan if the packer can place it, or else the best of some near it."""
        problem, guide, found = self.problem, self.guide, list[Plan]()
        for price in prices:
            if price:
                guide = loosened(problem, self.pareto_sets, guide, price, effort / 12)
            if found and guide.cost(problem) >= min(plan.cost(problem) for plan in found):
                break
            if plan := packed(problem, guide, effort / (8 if price else 20)):
                return self._best(plan, *found)
            found.append(self._repaired(guide, effort / 50))
        return self._best(*found)

    def _repaired(self, guide: Plan, effort: float) -> Plan:
        """Addresses for a plan's order and residency, at the least extra cost."""
        steps = guide.steps
        agenda = [(step.operator, self._up_to(step)) for step in steps]
        wishes = most_addresses(self.problem, guide, effort)
        plan = self._best(
            *(follow(self.problem, self.pareto_sets, agenda, e, wishes) for e in EVICTIONS)
        )
        options = {
            i: list(dict.fromkeys([*own, step.option]))
            for (i, own), step in zip(agenda, plan.steps, strict=True)
        }
        if not self._is_optimal(plan) and len(steps) <= _LONGEST:
            plan, _ = self._improve(plan, range(len(steps)), options, False, self._left / 3)
        return plan

    def _up_to(self, step: Step) -> list[Option]:
        """A step's option, and smaller ones of its kind: those next to it, then ever further."""
        front = self.pareto_sets[step.operator][step.option.kind]
        level = front.level(self.problem.aligned(step.option.space))
        lower = {max(level - distance, 0) for distance in (0, 1, 2, 4, 8, 16, level)}
        return [front.option(i) for i in sorted(lower, reverse=True)]

    def _by_windows(self, plan: Plan, length: int) -> Plan:
        """Solve anew, order included, each window that costs more than in the relaxation."""
        ideal = dict(
            zip((s.operator for s in self.guide.steps), self.guide.costs(self.problem), strict=True)
        )
        liked = {step.operator: self._up_to(step) for step in self.guide.steps}
        for start in range(0, len(plan.steps), length // 2):
            window = range(start, min(start + length, len(plan.steps)))
            if plan.cost(self.problem) <= sum(ideal.values()) or self._left <= 0:
                break
            steps = plan.steps[window.start : window.stop]
            inside = _operators(steps)
            cost = sum(plan.costs(self.problem)[window.start : window.stop])
            if cost <= sum(ideal.get(i, 0) for i in inside):
                continue
            options, present = {}, {step.operator: [step.option] for step in steps}
            for i in inside:
                some = [
                    option for front in self.pareto_sets[i].values() for option in front.spread(3)
                ]
                some = [*present.get(i, ()), *liked.get(i, ()), *some]
                options[i] = [o for o in dict.fromkeys(some) if set(o.fuses) <= set(inside)]
            plan, _ = self._improve(plan, window, options, True, self._left / 6)
        return plan


def _operators(steps: Sequence[Step]) -> list[int]:
    """The operators of some steps, in a valid order, with those that they fuse."""
    return [i for step in steps for i in (*sorted(step.option.fuses), step.operator)]
