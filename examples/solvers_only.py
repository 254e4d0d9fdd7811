"""Schedules two matrix products with accc's solvers alone. No IR and no ONNX are loaded.

python examples/solvers_only.py
"""

from itertools import product

from accc.scheduling import cosma, packing, shoehorn

CAPACITY, WIDTH = 16 << 10, 1
# hidden = x @ w1, and y = hidden @ w2. COSMA knows tensors by their numbers.
X, W1, HIDDEN, W2, Y = range(5)
SHAPES = {X: (64, 512), W1: (512, 128), HIDDEN: (64, 128), W2: (128, 512), Y: (64, 512)}
SIZES = tuple(rows * columns * WIDTH for rows, columns in SHAPES.values())


def matmul(a: int, b: int, out: int, resident: frozenset[int]) -> shoehorn.Problem:
    """Operands that are on chip already are left out of the problem."""
    extents = dict(zip("mkn", (*SHAPES[a], SHAPES[b][1]), strict=True))

    def operand(dims: str) -> shoehorn.Operand:
        axes = (shoehorn.Axis(((dim, 1),), 0, extents[dim] - 1) for dim in dims)
        return shoehorn.Operand(tuple(axes), WIDTH)

    return shoehorn.Problem(
        dims=(("m", extents["m"]), ("n", extents["n"])),
        reductions=(("k", extents["k"]),),
        inputs=tuple(operand(dims) for x, dims in ((a, "mk"), (b, "kn")) if x not in resident),
        extras=(),
        accumulator_width=4,
        result_width=0 if out in resident else WIDTH,
        store_width=0 if out in resident else WIDTH,
    )


def operator(a: int, b: int, out: int) -> cosma.Operator:
    """Shoehorn's best tiling in a few amounts of space, with and without `hidden` on chip."""
    options = []
    for resident, space in product((frozenset[int](), frozenset({HIDDEN})), (4096, 8192, 16384)):
        if tiling := shoehorn.solve(matmul(a, b, out, resident), space).tiling:
            options.append(cosma.Option(resident, tiling.space, tiling.traffic))
    return cosma.Operator((a, b), (out,), tuple(options))


def schedule() -> tuple[cosma.Solution, packing.Solution]:
    operators = operator(X, W1, HIDDEN), operator(HIDDEN, W2, Y)
    solution = cosma.solve(cosma.Problem(SIZES, operators, frozenset({Y}), CAPACITY), effort=1)
    # COSMA's plan has addresses. Packing finds some for any other set of lifetimes.
    buffers = [packing.Buffer(0, 2, 6144), packing.Buffer(0, 1, 10240), packing.Buffer(1, 3, 8192)]
    return solution, packing.solve(buffers, CAPACITY)


if __name__ == "__main__":
    solution, packed = schedule()
    for step in solution.plan.steps:
        print(f"operator {step.operator}: {step.option}, tensors at {dict(step.addresses)}")
    print(f"{solution.traffic:,} bytes, and at least {solution.lower_bound:,}: {solution.reason}")
    print("offsets:", packed.offsets)
