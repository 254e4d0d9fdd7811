"""Shoehorn against a brute force that walks every tile and counts sets of elements."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import combinations, permutations, product
from math import prod

import pytest

import accc
from accc.scheduling.errors import InvalidSolution
from accc.scheduling.shoehorn import Axis, Memory, Operand, Problem, Shoehorn, Stage, solve
from accc.scheduling.shoehorn.validate import validate


def whole(width=1, **extents):
    return Operand(tuple(Axis(((dim, 1),), 0, n - 1) for dim, n in extents.items()), width)


def convolution(k, c, p, r, stride, pad, bias, residual, accumulator):
    size = (p - 1) * stride + r - 2 * pad
    rows = Axis((("p", stride), ("r", 1)), pad, pad + size - 1)
    x = Operand((*whole(c=c).axes, rows), 1)
    extras = [whole(k=k)] * bias + [whole(k=k, p=p)] * residual
    inputs = x, whole(k=k, c=c, r=r)
    dims, reductions = (("k", k), ("p", p)), (("c", c), ("r", r))
    return Problem(dims, reductions, inputs, tuple(extras), accumulator, int(accumulator > 1), 1)


def random_case(seed):
    """A small convolution on a machine with some of the features that Shoehorn knows."""
    draw = random.Random(seed)

    def flag():
        return draw.random() < 0.3

    r = draw.choice([2, 3, 5])
    shape = draw.randint(2, 4), draw.randint(2, 3), draw.randint(4, 6), r, draw.randint(1, 3)
    problem = convolution(*shape, draw.randint(0, r // 2), flag(), flag(), draw.choice([1, 4]))
    x, w = problem.inputs
    memories = [Memory(10_000, 4 if flag() else 1)]
    if flag():
        memories += [Memory(draw.randint(2 * r, 8 * r)), Memory(draw.randint(16, 48))]
        problem, w = replace(problem, accumulator_memory=2), replace(w, memory=1)
    problem = replace(
        problem,
        inputs=(replace(x, stores_padding=flag()), w),
        multiples=(("k", 2), ("c", 2)) if flag() else (),
        double_buffered=flag(),
        spills=not flag(),
        slides=not flag(),
    )
    return problem, memories


def brute_force(problem, memories):
    """(space, traffic) of every order of loops and stages, with every tile size."""
    extents, unit = problem.extents, dict.fromkeys("kpc", 1) | dict(problem.multiples)

    @cache
    def staged(operand, loops, sliding):
        """The largest buffer, and all the loads, of an operand inside some loops."""
        room, loads, before = [0] * len(operand.axes), 0, set()
        for starts in product(*(range(0, extents[d], step) for d, step in loops)):
            ranges = {d: range(n) for d, n in extents.items()}
            for (d, step), start in zip(loops, starts, strict=True):
                ranges[d] = ranges[d][start : start + step]
            box = []
            for i, axis in enumerate(operand.axes):
                reached = [
                    sum(x) for x in product(*([c * j for j in ranges[d]] for d, c in axis.terms))
                ]
                span, real = range(min(reached), max(reached) + 1), range(axis.low, axis.high + 1)
                room[i] = max(room[i], len(span if operand.stores_padding else span[: len(real)]))
                box.append(set(span) & set(real))
            elements = set(product(*box))
            loads += len(elements - before if sliding and starts[-1] else elements)
            before = elements
        return prod(room) * operand.width, loads * operand.width

    def cost(nodes, steps, sliding, hoisted):
        def around(stage):
            return tuple((d, steps[d]) for d in nodes[: nodes.index(stage)] if d in steps)

        out, buffers, traffic = around(2), [], 0
        for i, x in enumerate(problem.inputs):
            room, loads = staged(x, around(i), sliding and i == 0)
            phase = "reduce" if nodes.index(i) > nodes.index(2) else "all"
            buffers.append((x.memory, phase, room, around(i)))
            traffic += loads
        tile = {d: dict(out).get(d, extents[d]) for d in "kp"}
        sliver = min(prod(tile.values()) // n * min(unit[d], n) for d, n in tile.items())
        visits = len(range(0, extents["c"], dict(out).get("c", extents["c"])))
        if visits > 1 and not problem.spills:
            return None
        traffic += extents["k"] * extents["p"] * (1 + 2 * (visits - 1) * problem.accumulator_width)
        sums = prod(tile.values()) * problem.accumulator_width
        buffers.append((problem.accumulator_memory, "all", sums, out))
        buffers.append((0, "finish", sliver * problem.result_width, out))
        for x in problem.extras:
            once = hoisted and len(x.axes) == 1
            room, loads = staged(x, () if once else tuple(s for s in out if s[0] != "c"), False)
            room = room if len(x.axes) == 1 else sliver
            buffers.append((0, "all", room, ()) if once else (0, "finish", room, out))
            traffic += loads
        used = Counter()
        for memory, phase, room, loops in buffers:
            room = len(range(0, room, memories[memory].bank)) * memories[memory].bank
            for now in ("reduce", "finish"):
                if problem.double_buffered:
                    used[memory, now] += room * (2 if loops else 1)
                elif phase in (now, "all"):
                    used[memory, now] += room
        if all(n <= memories[memory].size for (memory, _), n in used.items()):
            return max(used[0, "reduce"], used[0, "finish"]), traffic

    for dims in (dims for count in range(4) for dims in combinations("kpc", count)):
        for nodes in permutations([*dims, 0, 1, 2]):
            if nodes[-1] in dims:
                continue
            slides = problem.slides and nodes[: nodes.index(0)][-1:] == ("p",)
            for sizes, sliding, hoisted in product(
                product(*(range(unit[d], extents[d], unit[d]) for d in dims)),
                {False, slides},
                {False, bool(problem.extras)},
            ):
                yield cost(nodes, dict(zip(dims, sizes, strict=True)), sliding, hoisted)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 50))]
)
def test_the_front_is_that_of_brute_force(seed):
    problem, memories = random_case(seed)
    front, least = [], None
    for space, traffic in sorted(set(filter(None, brute_force(problem, memories)))):
        if least is None or traffic < least:
            front.append((space, least := traffic))
    solver = Shoehorn(problem, memories)
    assert list(zip(solver.space.tolist(), solver.traffic.tolist(), strict=True)) == front
    assert [solver.best(space).traffic for space, _ in front] == [traffic for _, traffic in front]
    assert solver.best(front[0][0] - 1 if front else 10_000) is None


def test_ties_go_to_fewer_tiles():
    solution = solve(convolution(4, 3, 6, 3, 1, 1, True, False, 1), 10_000)
    assert (solution.tiling.steps, solution.lower_bound) == ({}, 18 + 36 + 4 + 24)


def test_a_memory_that_is_too_small_is_named():
    problem = replace(convolution(4, 3, 6, 3, 1, 1, False, False, 4), accumulator_memory=1)
    solution = solve(problem, [Memory(100), Memory(3)])
    assert solution.tiling is None
    assert "memory 1 needs 4 bytes or more, and has 3" in solution.reason


def test_a_malformed_problem_is_refused():
    problem = convolution(4, 3, 6, 3, 1, 1, False, False, 4)
    with pytest.raises(accc.Error, match=r"\['z'\] are not dimensions"):
        replace(problem, inputs=(whole(z=2),))
    with pytest.raises(accc.Error, match="names more than 1 memories"):
        solve(replace(problem, result_memory=1), 100)


def test_the_validator_rejects_wrong_claims():
    problem = convolution(4, 3, 6, 3, 1, 1, True, True, 4)
    tiling = solve(problem, 40).tiling
    with pytest.raises(InvalidSolution, match="claims"):
        validate(problem, replace(tiling, traffic=tiling.traffic - 1), [Memory(40)])
    with pytest.raises(InvalidSolution, match="the buffers take"):
        validate(problem, tiling, [Memory(tiling.space - 1)])
    with pytest.raises(InvalidSolution, match="one stage"):
        validate(problem, replace(tiling, nodes=(Stage(0), Stage(1))), [Memory(40)])
