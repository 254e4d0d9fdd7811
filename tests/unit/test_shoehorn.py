from dataclasses import replace
from itertools import combinations, permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accc.scheduling.errors import InvalidSolution
from accc.scheduling.shoehorn import Axis, Operand, Problem, Shoehorn, Stage, Tiling
from accc.scheduling.shoehorn.validate import measure, validate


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


def every_tiling(problem):
    """All orders of loops and stages, with no regard for dominance."""
    extents = problem.extents
    sizes = {d: {-(-extents[d] // n) for n in range(2, extents[d] + 1)} for d in "kpc"}
    for count in range(4):
        for dims in combinations("kpc", count):
            for nodes in permutations([*dims, Stage(0), Stage(1), Stage(2)]):
                if not isinstance(nodes[-1], Stage):
                    continue
                at = nodes.index(Stage(0))
                slides = [nodes]
                if at and nodes[at - 1] == "p":
                    slides.append((*nodes[:at], Stage(0, True), *nodes[at + 1 :]))
                outside = nodes[: nodes.index(Stage(2))]
                for steps, order, hoisted in product(
                    product(*map(sizes.get, dims)), slides, (0, 1)
                ):
                    steps = dict(zip(dims, steps, strict=True))
                    longest = max(
                        "kp", key=lambda d, s=steps, o=outside: s[d] if d in o else extents[d]
                    )
                    yield Tiling(order, steps, hoisted, (longest, 1), 0, 0)


@settings(max_examples=12)
@given(
    st.builds(
        convolution,
        *(st.integers(2, 4), st.integers(2, 3), st.integers(3, 6), st.just(3)),
        *(
            st.integers(1, 2),
            st.integers(0, 1),
            st.booleans(),
            st.booleans(),
            st.sampled_from([1, 4]),
        ),
    )
)
def test_the_front_is_that_of_brute_force(problem):
    front, least = [], None
    for space, traffic in sorted({measure(problem, tiling) for tiling in every_tiling(problem)}):
        if least is None or traffic < least:
            front.append((space, least := traffic))
    solver = Shoehorn(problem, 10_000)
    assert list(zip(solver.space.tolist(), solver.traffic.tolist(), strict=True)) == front
    assert [solver.best(space).traffic for space, _ in front] == [traffic for _, traffic in front]
    assert solver.best(solver.least_space - 1) is None


def test_ties_go_to_fewer_tiles():
    problem = convolution(4, 3, 6, 3, 1, 1, True, False, 1)
    assert Shoehorn(problem, 10_000).best(10_000).steps == {}


def test_the_validator_rejects_wrong_claims():
    problem = convolution(4, 3, 6, 3, 1, 1, True, True, 4)
    tiling = Shoehorn(problem, 40).best(40)
    with pytest.raises(InvalidSolution, match="claims"):
        validate(problem, replace(tiling, traffic=tiling.traffic - 1), 40)
    with pytest.raises(InvalidSolution, match="the buffers take"):
        validate(problem, tiling, tiling.space - 1)
    with pytest.raises(InvalidSolution, match="one stage"):
        validate(problem, replace(tiling, nodes=tiling.nodes[:-1]), 40)
