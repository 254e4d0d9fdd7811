"""COSMA against a brute force over all orders, options, addresses and evictions."""

import random
from dataclasses import astuple, replace
from functools import cache
from itertools import combinations, permutations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import accc
from accc.runtime.npu.hardware import Hardware
from accc.scheduling import arena
from accc.scheduling.cosma import Operator, Option, Problem, budgets, relaxation, search, solve
from accc.scheduling.cosma.beam import Scope
from accc.scheduling.cosma.greedy import EVICTIONS, baseline
from accc.scheduling.cosma.pareto_sets import pareto_sets_of
from accc.scheduling.cosma.validate import validate
from accc.scheduling.errors import InvalidSolution
from accc.scheduling.objective import Cost, measures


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


def random_problem(seed, count, tiled):
    """With operators in place; and if tiled, with fused pairs, partial reads and the host's ops."""
    draw = random.Random(seed)
    sizes = [draw.randint(1, 3) for _ in range(count + 1)]
    reads = [set(draw.choices(range(max(i - 4, 0), i + 1), k=2)) for i in range(count)]
    problem, operators = graph(sizes, reads, draw.randint(3, 6) if tiled else 99), []
    for i, op in enumerate(problem.operators):
        options = list(op.options) if tiled else [Option(frozenset(op.reads + op.writes), 0, 0)]
        old, kind = op.reads[-1], draw.random()
        if tiled and kind < 0.1:
            options = [Option(frozenset(), 0, 0)]
        elif tiled and kind < 0.2:
            options = [replace(o, traffic=o.traffic // 2) for o in options]
        elif sizes[old] == sizes[i + 1]:
            held = [o for o in options if {old, i + 1} <= o.resident]
            options += [replace(o, overwrites=(i + 1, old)) for o in held]
        if tiled and old and problem.consumers[old] == [i]:
            outer = {*op.reads, *reads[old - 1], i + 1} - {old}
            for kept in subsets(outer):
                traffic = sum(sizes[t] for t in outer - kept) + draw.randint(0, 1)
                options.append(Option(kept, draw.randint(1, 3), traffic, fuses=(old - 1,)))
        operators.append(replace(op, options=tuple(options)))
    problem = replace(problem, operators=tuple(operators))
    if tiled:
        return replace(problem, alignment=draw.choice([1, 1, 1, 2]))
    return replace(problem, capacity=budgets(problem).minimum + draw.randint(0, 1))


def timed(problem, seed):
    """With cycles and energy that have little to do with traffic."""
    draw = random.Random(seed)

    def drawn(traffic):
        return traffic + draw.randint(1, 30), 8 * traffic + draw.randint(1, 60)

    operators = [
        replace(op, options=tuple(Option(*astuple(o)[:5], *drawn(o.traffic)) for o in op.options))
        for op in problem.operators
    ]
    transfers = tuple(Cost(size, 2 * size + 1, 8 * size) for size in problem.sizes)
    return replace(problem, operators=tuple(operators), transfers=transfers)


def brute_force(problem):
    """The (traffic, cycles, energy) of all plans that no other beats in all three."""
    sizes, ops, unit = problem.sizes, problem.operators, problem.alignment

    def plus(rest, tensors, own=(0, 0, 0)):
        moves = [problem.transfers[t] if problem.transfers else (sizes[t], 0, 0) for t in tensors]
        return [tuple(map(sum, zip(cost, own, *moves, strict=True))) for cost in rest]

    def cells(at, size):
        return ((1 << -(-size // unit)) - 1) << at

    def places(chip, size):
        used = sum(cells(at, sizes[t]) for t, at in chip) | -1 << problem.capacity // unit
        return [at for at in range(problem.capacity) if not used & cells(at, size)]

    @cache
    def best(done, chip, dram):
        if len(done) == len(ops):
            return plus([(0, 0, 0)], problem.results - dram)
        waiting = set(range(len(ops))) - done
        needed = problem.results.union(*(ops[i].reads for i in waiting))
        if dead := {entry for entry in chip if entry[0] not in needed}:
            return best(done, chip - dead, dram & needed)
        costs = []
        for t, address in chip:  # evict one, or only save it
            costs += plus(best(done, chip - {(t, address)}, dram | {t}), {t} - dram)
            if t not in dram:
                costs += plus(best(done, chip, dram | {t}), [t])
        for i, option in [(j, o) for j in waiting for o in ops[j].options]:
            members = {i, *option.fuses}
            reads = {t for m in members for t in ops[m].reads} - {m + 1 for m in members}
            fetched = reads & option.resident - dict(chip).keys()
            new, old = option.overwrites or (None, None)
            later = problem.results.union(*(ops[j].reads for j in waiting - members))
            if members & done or not (reads - option.resident) | fetched <= dram:
                continue
            if old in later - dram:
                continue
            layouts = [chip]
            for t in option.resident - dict(chip).keys() - {new}:
                layouts = [x | {(t, at)} for x in layouts for at in places(x, sizes[t])]
            stored = dram | (set(ops[i].writes) - option.resident)
            own = option.traffic, option.cycles, option.energy
            for layout in (x for x in layouts if not option.space or places(x, option.space)):
                now = frozenset((new if t == old else t, at) for t, at in layout)
                costs += plus(best(done | members, now, stored), fetched, own)
        kept = []
        for cost in sorted(set(costs)):
            kept += [cost] * all(x[1] > cost[1] or x[2] > cost[2] for x in kept)
        return kept

    return best(frozenset(), frozenset(), frozenset({0}))


def narrow(monkeypatch, width):
    monkeypatch.setattr(relaxation, "_FIRST", Scope(width))
    monkeypatch.setattr(relaxation, "_LATER", ())


SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("count", "tiled"), [(4, True), (5, False)])
def test_the_plan_is_that_of_brute_force(seed, count, tiled, monkeypatch):
    problem = random_problem(seed, count, tiled)
    least, solution = min(brute_force(problem))[0], solve(problem)
    assert solution.lower_bound == solution.traffic == least <= solve(problem, 0).traffic
    # The integer program gets there by itself too, from a relaxation that is next to useless.
    narrow(monkeypatch, 1)
    monkeypatch.setattr(search, "packed", lambda *_: None)
    alone = solve(problem)
    assert alone.lower_bound == alone.traffic == least


@pytest.mark.parametrize("seed", SEEDS[1:12])
def test_each_objective_is_that_of_brute_force(seed):
    problem = timed(random_problem(seed, 4, True), seed)
    every, machine = brute_force(problem), Hardware(1, 1, bandwidth=1, dram_energy=8)
    for objective, first, second in (("traffic", 0, 1), ("time", 1, 2), ("energy", 2, 1)):
        solution = solve(problem, 10, measures(objective, machine))
        found = solution.plan.parts(problem)
        assert (found[first], found[second]) == min((x[first], x[second]) for x in every)
        assert solution.lower_bound == solution.value == found[first]
    floor = Cost(*(min(column) // 2 for column in zip(*every, strict=True)))
    solution = solve(problem, 10, measures("edp", machine), floor)
    assert solution.lower_bound <= solution.value == min(x[1] * x[2] for x in every)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("tiled", [False, True])
def test_a_work_limit_leaves_a_plan_and_a_true_bound(seed, tiled, monkeypatch):
    problem = random_problem(seed, 30, tiled)
    thorough = solve(problem, 1)
    narrow(monkeypatch, 2)
    hasty = solve(problem, 0.05)
    assert hasty == solve(problem, 0.05)
    assert hasty.lower_bound <= thorough.traffic and thorough.lower_bound <= hasty.traffic
    for order, eviction in product((range(30), budgets(problem).order), EVICTIONS):
        plan = baseline(problem, pareto_sets_of(problem), order, eviction)
        assert hasty.traffic <= validate(problem, plan)


@pytest.mark.parametrize("seed", range(10))
def test_the_least_peak_is_that_of_all_orders(seed):
    problem = random_problem(seed, 6, False)

    def peak(order):
        most = 0
        for time, i in enumerate(order):
            seen = {0, *(j + 1 for j in order[: time + 1])}
            op, later = problem.operators[i], {t for j in order[time + 1 :] for t in ops[j].reads}
            if not set(op.reads) <= seen:
                return float("inf")
            shared = [o.overwrites[1] for o in op.options if o.overwrites]
            live = (seen & later | {*op.reads, i + 1}) - (set(shared) - later)
            most = max(most, sum(problem.sizes[t] for t in live))
        return most

    ops, found = problem.operators, budgets(problem)
    assert found.exact
    assert found.peak == peak(found.order) == min(map(peak, permutations(range(6))))


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_from_the_least_peak_is_true(seed, monkeypatch):
    problem = random_problem(seed, 14, False)
    exact = relaxation.relax(problem, pareto_sets_of(problem), 10)
    narrow(monkeypatch, 1)
    rough = relaxation.relax(problem, pareto_sets_of(problem), 10)
    assert rough.bound <= exact.bound == exact.plan.traffic(problem) <= rough.plan.traffic(problem)


def test_a_plan_that_cannot_be_packed_costs_more_than_its_relaxation():
    """Blocks that never total more than 4 bytes, and yet fit no 4 bytes."""
    stays = [(0, 2, 2), (0, 0, 2), (1, 3, 1), (1, 1, 1), (2, 4, 1), (3, 3, 1), (3, 4, 1)]
    stays += [(4, 5, 2), (5, 5, 2)]
    operators = []
    for time in range(6):
        reads = [t for t, (first, last, _) in enumerate(stays) if first < time == last]
        writes = [t for t, (first, _, _) in enumerate(stays) if first == time]
        order = len(stays) + time  # an empty tensor, which the next operator reads
        option = Option(frozenset(reads + writes), 0, 0)
        operators.append(Operator((*reads, order), (*writes, order + 1), (option,)))
    problem = Problem((*(size for *_, size in stays), *[0] * 7), tuple(operators), frozenset(), 4)
    assert relaxation.relax(problem, pareto_sets_of(problem), 1).bound == 0
    solution = solve(problem)
    assert solution.traffic == solution.lower_bound == 2


def test_a_malformed_problem_is_refused():
    whole = (Option(frozenset({0, 1}), 0, 0),)
    with pytest.raises(accc.Error, match=r"reads \[1\] before they are written"):
        Problem((1, 1), (Operator((1,), (0,), whole), Operator((0,), (1,), whole)), frozenset(), 2)
    with pytest.raises(accc.Error, match="operator 0 needs 5 bytes, and there are 4"):
        solve(Problem((2, 3), (Operator((0,), (1,), whole),), frozenset({1}), 4))
    assert solve(Problem((), (), frozenset(), 0)).traffic == 0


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
