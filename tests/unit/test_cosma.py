from dataclasses import replace
from functools import cache
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accc.scheduling import arena
from accc.scheduling.cosma import Operator, Option, Problem, solve
from accc.scheduling.cosma.validate import validate
from accc.scheduling.errors import InvalidSolution


def subsets(items):
    return [frozenset(c) for n in range(len(items) + 1) for c in combinations(sorted(items), n)]


def graph(sizes, reads, capacity):
    """Operator i writes tensor i + 1. With one byte of buffer it streams twice, with two once."""
    operators = []
    for i, inputs in enumerate(reads):
        tensors = {*inputs, i + 1}
        options = [
            Option(kept, space, sum(sizes[t] for t in tensors - kept) * (3 - space))
            for kept, space in product(subsets(tensors), (1, 2))
            if sum(sizes[t] for t in kept) + space <= capacity
        ]
        operators.append(Operator(tuple(sorted(inputs)), (i + 1,), tuple(options)))
    unread = frozenset(range(1, len(sizes))) - frozenset().union(*reads)
    return Problem(tuple(sizes), tuple(operators), unread, capacity)


def brute_force(problem):
    """Dynamic programming over all orders, options, addresses and evictions."""
    sizes, ops = problem.sizes, problem.operators

    @cache
    def best(done, chip, dram):
        if len(done) == len(ops):
            return sum(sizes[t] for t in problem.results - dram)
        costs = [float("inf")]
        for tensor, address in chip:  # evict one
            saving = 0 if tensor in dram else sizes[tensor]
            needed = tensor in problem.results or any(
                tensor in ops[i].reads for i in set(range(len(ops))) - done
            )
            costs.append(saving * needed + best(done, chip - {(tensor, address)}, dram | {tensor}))
        for i, op in enumerate(ops):
            if i in done or not all(t == 0 or t - 1 in done for t in op.reads):
                continue
            for option in op.options:
                arriving = sorted(option.resident - dict(chip).keys())
                saved = set(op.reads) - option.resident - dram
                moved = sum(sizes[t] for t in (*saved, *(set(arriving) & set(op.reads))))
                for *places, work in product(range(problem.capacity), repeat=len(arriving) + 1):
                    now = chip | frozenset(zip(arriving, places, strict=True))
                    used = [b for t, at in now for b in range(at, at + sizes[t])]
                    used += range(work, work + option.space)
                    if len(set(used)) == len(used) and max(used) < problem.capacity:
                        stored = dram | saved | (set(op.writes) - option.resident)
                        costs.append(option.traffic + moved + best(done | {i}, now, stored))
        return min(costs)

    return best(frozenset(), frozenset(), frozenset({0}))


@st.composite
def problems(draw):
    count = draw(st.integers(3, 4))
    sizes = draw(st.lists(st.integers(1, 3), min_size=count + 1, max_size=count + 1))
    reads = [draw(st.frozensets(st.integers(0, i), min_size=1, max_size=2)) for i in range(count)]
    return graph(sizes, reads, draw(st.integers(3, 6)))


@settings(max_examples=25)
@given(problems())
def test_the_plan_is_that_of_brute_force(problem):
    solution, baseline = solve(problem, 5), solve(problem, 0)
    assert solution.lower_bound <= solution.traffic == brute_force(problem) <= baseline.traffic


# Two branches, each wide in the middle. The default order opens both before it closes either.
BRANCHES = graph([1, 4, 4, 1, 1, 1], [{0}, {0}, {1}, {2}, {3, 4}], 7)


def test_a_better_order_beats_greedy_eviction():
    solution = solve(BRANCHES, 5)
    order = [step.operator for step in solution.plan.steps]
    assert solution.traffic == solution.lower_bound == 2 < solve(BRANCHES, 0).traffic
    assert abs(order.index(0) - order.index(2)) == 1
    assert solution == solve(BRANCHES, 5)


def test_the_validator_rejects_overlap_and_lost_data():
    plan = solve(BRANCHES, 5).plan
    first = plan.steps[0]
    clobbering = replace(first, workspace=max(first.addresses.values()))
    with pytest.raises(InvalidSolution, match="does not find tensor"):
        validate(BRANCHES, replace(plan, steps=(clobbering, *plan.steps[1:])))
    with pytest.raises(InvalidSolution):
        validate(BRANCHES, replace(plan, steps=plan.steps[::-1]))


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 6), st.integers(0, 6)), max_size=12))
def test_blocks_of_an_arena_never_meet(entries):
    blocks = [arena.Block(size, min(ends), max(ends)) for size, *ends in entries]
    offsets, total = arena.place(blocks, 8)
    for (a, at), (b, other) in combinations(zip(blocks, offsets, strict=True), 2):
        if a.first <= b.last and b.first <= a.last and a.size and b.size:
            assert at + a.size <= other or other + b.size <= at
    assert all(at % 8 == 0 and at + b.size <= total for b, at in zip(blocks, offsets, strict=True))
