"""The units of FlexASR's global buffer that work without the PEs.

Their counters test for the end after each pass, so a count of zero still gives one.
"""

from collections.abc import Callable
from dataclasses import replace

from accc.runtime.ila.control import Expression, Field, choose, count, most
from accc.runtime.ila.datapath import WORD, lets, select, variables, wrap
from accc.runtime.ila.language import (
    Dot,
    Fold,
    For,
    If,
    Require,
    Splat,
    Statement,
    Tile,
    Vector,
    Write,
    apply,
)
from accc.runtime.ila.sequencer import FAST
from accc.runtime.offload.flexasr import layout, numbers
from accc.runtime.offload.flexasr.layout import Register, large, small
from accc.runtime.offload.flexasr.numbers import ENCODE, FIXED_BITS, INTEGER, SOFTMAX_FRACTION

MAX, MEAN, SUM = range(3)
Program = tuple[Statement, ...]
Bias = Expression | int

_STEP, _VECTOR, _PASS = variables("step vector pass")
_NORM_SUM_BITS = 24
_NO_SCORE = -64 << SOFTMAX_FRACTION
_LEAST_MAXIMUM = -1 << 30
_MOST_ATTENDED = 1024  # the scratch region has 256 vectors of four scores


def _over_steps(unit: Register, steps: Expression, *body: Statement) -> Statement:
    """Runs `body` for each timestep, or once for all of them, on all vectors."""
    steps = most(steps, 1)
    span = choose(Field(FAST), steps, 1)
    indices = lets(
        step=_PASS * span + count(span, 0, 2), vector=count(most(unit["vectors1"], 1), 1, 2)
    )
    return For("pass", steps // span, (*indices, *body))


def combined(mode: int, a: Vector, b: Vector) -> Vector:
    """Two bytes as one. The result is exact until it is encoded; a higher bias halves it."""
    a, b = numbers.fixed(a, 0), numbers.fixed(b, 0)
    return ENCODE(a.max(b) if mode == MAX else a + b, int(mode == MEAN))


def reduce() -> Program:
    unit = layout.REDUCE
    even, odd, target = (
        large(unit["region1"], t, _VECTOR) for t in (_STEP * 2, _STEP * 2 + 1, _STEP)
    )
    largest, mean, total = ((Write(target, combined(m, even, odd)),) for m in (MAX, MEAN, SUM))
    body = If(unit["mode"].eq(MAX), largest, (If(unit["mode"].eq(MEAN), mean, total),))
    return (_over_steps(unit, (unit["steps1"] + 1) // 2, body),)


def normalised(
    x: Vector, gamma: Vector, beta: Vector, size: Expression | int, biases: tuple[Bias, Bias, Bias]
) -> Vector:
    """Layer norm of bytes [step, vector, lane], with the biases of the data, gamma and beta."""

    def average(y: Vector) -> Vector:
        by_vector = wrap(Fold("add", y, (2,), "int32"), FIXED_BITS)
        total = wrap(Fold("add", by_vector, (1,), "int32"), _NORM_SUM_BITS)
        return wrap(apply("div", total, size), FIXED_BITS)

    x, gamma, beta = map(numbers.fixed, (x, gamma, beta), biases)
    mean = average(x)
    variance = average(numbers.multiply(x, x)) - numbers.multiply(mean, mean)
    y = numbers.multiply(wrap(x - mean, FIXED_BITS), numbers.INVERSE_SQRT(variance))
    return ENCODE(numbers.add(numbers.multiply(y, gamma), beta), biases[0])


def norm() -> Program:
    unit = layout.NORM
    x = large(unit["region1"], _STEP, _VECTOR)
    gamma, beta = small(layout.GAMMA_REGION, _VECTOR), small(layout.BETA_REGION, _VECTOR)
    y = normalised(x, gamma, beta, unit["vectors1"] * WORD, (unit["b1"], unit["b4"], unit["b3"]))
    return (
        Require(unit["vectors1"] > 0, "a norm of no vectors divides by zero"),
        _over_steps(unit, unit["steps1"], Write(x, y)),
    )


def zero_pad() -> Program:
    unit = layout.ZERO_PAD
    target = large(unit["region1"], _STEP + unit["steps1"], _VECTOR)
    return (_over_steps(unit, unit["steps2"] - unit["steps1"], Write(target, Splat(0, "uint8"))),)


def _sums(a: Vector, b: Vector, axes: tuple[int, ...]) -> Vector:
    return Dot(INTEGER(a), INTEGER(b), axes, "int32")


def scores(memory: Vector, query: Vector, axes: tuple[int, ...], biases: Bias) -> Vector:
    """A score of exactly zero is taken for a padded timestep, and gets next to no weight."""
    total = _sums(memory, query, axes)
    return select(total.eq(0), _NO_SCORE, numbers.scaled(total, 8 - biases))


def softmax(x: Vector, axes: tuple[int, ...], bias: Bias) -> Vector:
    powers = numbers.exponential(x - Fold("max", x, axes, "int32").max(_LEAST_MAXIMUM))
    shares = numbers.quotient(powers, Fold("add", powers, axes, "int32"))
    return numbers.encoded(shares, SOFTMAX_FRACTION, bias)


def weighted(
    memory: Vector, shares: Vector, axes: tuple[int, ...], biases: Bias, bias: Bias
) -> Vector:
    total = wrap(numbers.scaled(_sums(memory, shares, axes), 8 - biases), 26)
    return numbers.encoded(total, SOFTMAX_FRACTION, bias)


def attention() -> Program:
    """Timesteps go in blocks of 16. Tiles are [block, quarter, step, vector, lane]."""
    unit = layout.ATTENTION
    blocks = most((unit["steps1"] + 15) // 16, 1)
    block, quarter, within = count(blocks, 0, 4), count(4, 1, 4), count(4, 2, 4)
    vector = count(most(unit["vectors1"], 1), 3, 4)
    memory = large(unit["region1"], block * 16 + quarter * 4 + within, vector)
    query = small(unit["region2"], vector)

    def scratch(index: Expression, format: str, at: Callable[[Expression], Expression]) -> Tile:
        vectors = small(layout.SOFTMAX_REGION, index, format)
        assert isinstance(vectors.address, Expression)
        return replace(vectors, address=at(vectors.address), shape=(1,), strides=(0,))

    score = scratch(block * 4 + quarter, "int32", lambda start: start + within * 4)
    share = scratch(block, "uint8", lambda start: start + quarter * 4 + within)
    steps = (0, 1, 2)
    return (
        Require(blocks * 16 <= _MOST_ATTENDED, f"attention spans {_MOST_ATTENDED} steps at most"),
        Write(score, scores(memory, query, (3, 4), unit["b1"] + unit["b2"])),
        Write(share, softmax(score, steps, unit["b3"])),
        Write(query, weighted(memory, share, steps, unit["b1"] + unit["b3"], unit["b4"])),
    )
