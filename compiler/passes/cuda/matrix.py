"""A contraction as a batch `g` of products of `m` by `n`, over filter taps `t` and channels `k`."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import gcd, prod

from xdsl.ir import SSAValue

from accc.dialects.attributes import bytes_of, format_of
from accc.dialects.looptree.contraction import Roles
from accc.dialects.looptree.operator import NestBuilder, Operator, fused_dims, in_registers
from accc.passes.looptree.thread_tiling import add_epilogue, store_lanes
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div

# Most steps of a body share an instruction with a neighbour.
_INSTRUCTIONS = {"literal": 0, "exp": 2, "tanh": 5, "div": 6, "erf": 9}


def as_matrix(operator: Operator, roles: Roles, channels: str | None = None) -> Operator:
    """By default the channels are the last reduced dimension, as packing leaves them."""
    channels = channels or list(operator.reductions)[-1]
    taps = [dim for dim in operator.reductions if dim != channels]
    dims = {"g": roles.shared, "m": roles.rows, "n": roles.columns}
    return fused_dims(operator, dims, {"t": taps, "k": [channels]})


def result_bytes(operator: Operator) -> int:
    return prod(operator.dims.values()) * width(format_of(operator.result_type))


def moved_bytes(operator: Operator) -> int:
    """The bytes that an operator can reach of its tensors, each counted once."""
    reached: Counter[SSAValue] = Counter()
    for x in operator.inputs + operator.epilogue_operands:
        assert x.source is not None
        reached[x.source] += prod(operator.extents[dim] for dim in x.dims) * width(x.format)
    return sum(min(size, bytes_of(x)) for x, size in reached.items()) + result_bytes(operator)


@dataclass(frozen=True)
class Sizes:
    """For the estimates. Widths are the bytes of an input, a result, and its epilogue operands.

    `column_width` is of the operands that a column's results share, and the epilogue takes about
    `instructions` for each result.
    """

    g: int
    m: int
    n: int
    t: int
    k: int
    width: int
    result_width: int
    operand_width: int
    moved: int
    channels_last: bool
    column_width: int = 0
    instructions: float = 0

    @property
    def activation_bytes(self) -> int:
        return self.moved - self.g * self.n * self.t * self.k * self.width

    @staticmethod
    def of(matrix: Operator) -> "Sizes":
        return Sizes(
            **matrix.extents,
            width=width(matrix.inputs[0].format),
            result_width=width(format_of(matrix.result_type)),
            operand_width=sum(
                width(x.format) for x in matrix.epilogue_operands if x.dims >= {"m", "n"}
            ),
            moved=moved_bytes(matrix),
            channels_last=columns_are_contiguous(matrix),
            column_width=sum(
                width(x.format) for x in matrix.epilogue_operands if x.dims & {"m", "n"} == {"n"}
            ),
            instructions=sum(_INSTRUCTIONS.get(x.function, 0.6) for x in matrix.body.steps),
        )


def spans(extent: int, step: int, most: int) -> dict[int, int]:
    """The ways to cut an extent into at most `most` parts of whole steps: each count's span."""
    steps = ceil_div(extent, step)
    cuts = {parts: ceil_div(steps, parts) * step for parts in range(1, min(most, steps) + 1)}
    return {parts: span for parts, span in cuts.items() if ceil_div(extent, span) == parts}


def grid(b: NestBuilder, steps: Mapping[str, int]) -> AbstractContextManager[None]:
    """Grid loops, but none over a reduced dimension that one block covers."""
    dims, extents = b.operator.dims, b.operator.extents
    return b.loops([(x, n) for x, n in steps.items() if x in dims or n < extents[x]], "grid")


def columns_are_contiguous(matrix: Operator) -> bool:
    moving = [index.variables for index in matrix.output.indices if index.terms]
    return not moving or "n" in moving[-1]


def tile_epilogue(b: NestBuilder, accumulator: SSAValue, fastest: str = "n") -> None:
    """The block's threads each finish a vector of a tile of sums."""
    lanes = gcd(store_lanes(b.operator), b.operator.extents[fastest])
    with b.loop("m" if fastest == "n" else "n", 1, "thread"), b.loop(fastest, lanes, "thread"):
        add_epilogue(b, [in_registers(b, accumulator)])
