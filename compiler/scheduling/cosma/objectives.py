"""Minimises an objective, through problems whose cost is a weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations
from math import prod

from accc.scheduling.cosma.pareto_sets import pareto_sets_of
from accc.scheduling.cosma.problem import Problem, Solution
from accc.scheduling.cosma.relaxation import Relaxed, quick_bound, relax
from accc.scheduling.cosma.search import MET, minimise
from accc.scheduling.errors import expect
from accc.scheduling.objective import Cost, Measure

# Prices are whole numbers over a power of two, so a bound this close to a product is met.
_TOLERANCE = Fraction(1, 10**5)
_WIDE_GAP = Fraction(1, 100)
_PRICE_STEPS = 1 << 12
# How many prices are tried, each for this share of the effort.
_MOST_PRICES = 10
_SHARE = 0.04
_PROBING = _MOST_PRICES * _SHARE
# A price also costs a pass over all kinds of options.
_KINDS_PER_SECOND = 4_000
_BY_TRAFFIC = (Measure(Cost(traffic=1)),)


def solve(
    problem: Problem,
    effort: float = 10,
    measures: Sequence[Measure] = _BY_TRAFFIC,
    floor: Cost = Cost(),  # noqa: B008 (it is frozen)
) -> Solution:
    """The best plan that `effort` finds: a deterministic limit, roughly in seconds.

    By default it has the least traffic. Several `measures`, as `objective.measures` gives them, ask
    for the least energy times delay, whose bound needs a `floor` that no plan gets below. With no
    effort, the plan is the default order with greedy eviction.
    """
    for i in range(len(problem.operators)):
        need, room = problem.least_need(i), problem.capacity
        expect(need <= room, f"operator {i} needs {need} bytes, and there are {room}")
    if len(measures) > 1:
        low, high = (Fraction(measure.weights.cycles) for measure in (measures[0], measures[-1]))
        return _Product(problem, low, high, floor, effort).solve()
    weights, ties = measures[0].weights, measures[0].ties
    if ties is None:
        return minimise(problem.weighted(weights), effort)
    first = minimise(problem.weighted(weights), effort)
    # No plan with a greater first cost makes up for it by the second.
    scale = first.plan.parts(problem).weighed(ties) + 1
    both = Cost(*(scale * a + b for a, b in zip(weights, ties, strict=True)))
    second = minimise(problem.weighted(both), 0.25 * effort)
    plan = min((first.plan, second.plan), key=lambda plan: plan.parts(problem).weighed(both))
    value = plan.parts(problem).weighed(weights)
    reason = MET if value == first.lower_bound else first.reason
    return Solution(plan, plan.traffic(problem), first.lower_bound, reason, value)


@dataclass(frozen=True)
class _Line:
    """No plan has less `energy + price * cycles` than `bound`. One that is `found` comes close."""

    price: Fraction
    bound: Fraction
    found: Cost
    problem: Problem
    relaxed: Relaxed


class _Product:
    """Least energy times delay, which lies on the convex hull of all plans' energies and cycles.

    Each price gives a line that no plan lies below. The least product above all lines is at one of
    their corners, and the next price aims at that corner.
    """

    def __init__(
        self, problem: Problem, lowest: Fraction, highest: Fraction, floor: Cost, effort: float
    ) -> None:
        self._problem, self._effort = problem, effort
        self._unit = (
            Fraction(2) ** (lowest.numerator.bit_length() - lowest.denominator.bit_length())
            / _PRICE_STEPS
        )
        self._range = lowest + self._unit, highest - self._unit
        self._spent = 0.0
        self._lines: dict[Fraction, _Line] = {}
        self._energy, self._cycles = Fraction(floor.energy), Fraction(floor.cycles)
        self._weaker = [(Fraction(0), self._energy)]  # more lines, as prices and bounds

    def _priced(self, wish: Fraction) -> tuple[Fraction, Problem]:
        low, high = self._range
        price = round(min(max(wish, low), high) / self._unit) * self._unit
        return price, self._problem.weighted(Cost(0, price.numerator, price.denominator))

    def _try(self, wish: Fraction) -> bool:
        price, problem = self._priced(wish)
        if price in self._lines:
            return False
        relaxed = relax(problem, pareto_sets_of(problem), _SHARE * self._effort)
        found = relaxed.plan.parts(problem)
        self._spent += relaxed.effort
        bound = Fraction(relaxed.bound, price.denominator)
        self._lines[price] = _Line(price, bound, found, problem, relaxed)
        return True

    def _cut_corners(self) -> None:
        """Where a search at each price is too dear, weaker lines still beat the floor by far."""
        for price, problem in map(self._priced, self._range):
            bound = quick_bound(problem, pareto_sets_of(problem))
            self._weaker.append((price, Fraction(bound, price.denominator)))

    def _corner(self) -> tuple[Fraction, Fraction]:
        """The energy and the cycles with the least product that the lines allow."""
        lines = [(x.price, x.bound) for x in self._lines.values()] + self._weaker
        crossings = ((b - d) / (a - c) for (a, b), (c, d) in combinations(lines, 2) if a != c)
        times = {self._cycles, *(x for x in crossings if x > self._cycles)}
        corners = ((max(bound - price * x for price, bound in lines), x) for x in sorted(times))
        return min(corners, key=lambda corner: corner[0] * corner[1])

    def _best(self) -> _Line:
        return min(self._lines.values(), key=lambda x: x.found.energy * x.found.cycles)

    def _next_price(self) -> Fraction | None:
        (energy, cycles), best = self._corner(), self._best().found
        if energy * cycles >= best.energy * best.cycles * (1 - _TOLERANCE):
            return None
        touching = [x for x in self._lines.values() if x.bound - x.price * cycles == energy]
        if len(touching) > 1:
            slow, fast = (pick(touching, key=lambda x: x.price).found for pick in (min, max))
            if slow.cycles <= fast.cycles:
                return None
            return Fraction(fast.energy - slow.energy, slow.cycles - fast.cycles)
        return self._range[cycles == self._cycles]

    def solve(self) -> Solution:
        self._try(self._energy / self._cycles if self._cycles else self._range[0])
        first = self._best().found
        kinds = sum(len(op.kinds) for op in self._problem.operators)
        prices = min(max(self._effort * _KINDS_PER_SECOND / (kinds or 1), 3), _MOST_PRICES)
        if (
            self._spent < _PROBING * self._effort
            and first.cycles
            and not 0.7 < min(self._lines) * first.cycles / (first.energy or 1) < 1.4
        ):
            self._try(Fraction(first.energy, first.cycles))
        while len(self._lines) < prices and self._spent < _PROBING * self._effort:
            if (price := self._next_price()) is None or not self._try(price):
                break
        line = self._best()
        exact = line.relaxed.plan.cost(line.problem) == line.relaxed.bound
        done = exact or line.relaxed.effort > 0.3 * self._effort  # or else it is worth more work
        solution = minimise(line.problem, 0.6 * self._effort, line.relaxed if done else None)
        bound = max(line.bound, Fraction(solution.lower_bound, line.price.denominator))
        self._lines[line.price] = replace(line, bound=bound)
        found = solution.plan.parts(line.problem)
        value = found.energy * found.cycles
        if self._effort and prod(self._corner()) < value * (1 - _WIDE_GAP):
            self._cut_corners()
        least = prod(self._corner())
        if least >= value * (1 - _TOLERANCE):
            least, reason = value, MET
        else:
            reason = "the prices tried leave a gap" if solution.reason == MET else solution.reason
        return Solution(solution.plan, found.traffic, int(least), reason, value, float(line.price))
