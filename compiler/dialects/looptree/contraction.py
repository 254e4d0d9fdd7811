"""Recognises the contractions that tensor cores can do as a matrix product."""

from dataclasses import dataclass
from math import gcd, prod

from accc.dialects.looptree.operator import MAC, Access, Operator
from accc.dialects.looptree.views import is_contiguous, offset
from accc.runtime.formats import width

# Tensor-core operands are copied in pieces of this size, which must be contiguous and aligned.
CHUNK_BYTES = 16
_FLOAT_OPERANDS = ("float8_e4m3fn", "float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Roles:
    """The parallel dimensions of a contraction, by which of its two inputs use them.

    `depth` is the reduced dimension that should be contiguous in both: a convolution's channels.
    It is None when there is a single channel.
    """

    shared: list[str]
    rows: list[str]
    columns: list[str]
    depth: str | None


def storage_order(operator: Operator) -> list[str]:
    """The parallel dimensions, from the slowest to the fastest in the output."""
    ordered = [dim for index in operator.output.indices for dim in sorted(index.variables)]
    return list(dict.fromkeys([*(d for d in operator.dims if d not in ordered), *ordered]))


def fastest_dim(operator: Operator) -> str | None:
    """The parallel dimension along which a nest would best write."""
    if operator.function == MAC:  # along the columns, or the channels of a depthwise convolution
        return next(
            (d for d in reversed(list(operator.dims)) if d in operator.inputs[1].dims), None
        )
    largest = max(
        operator.inputs + operator.epilogue_operands, key=lambda a: prod(a.shape), default=None
    )
    moving = [index.variables for index in largest.indices if index.terms] if largest else []
    return min(moving[-1] & operator.dims.keys(), default=None) if moving else None


def own_axis(access: Access, dim: str | None) -> int | None:
    """The axis that `dim`, and it alone, indexes."""
    axes = [i for i, index in enumerate(access.indices) if dim in index.variables]
    return axes[0] if len(axes) == 1 and access.indices[axes[0]].variable == dim else None


def chunk_elements(operator: Operator) -> int:
    return CHUNK_BYTES // width(operator.inputs[0].format)


def why_no_matrix(operator: Operator) -> str | None:
    """What keeps a contraction from tensor cores, if anything does."""
    a, b = operator.inputs
    integers = {a.format, b.format} <= {"int8", "uint8"}
    if not integers and (a.format != b.format or a.format not in _FLOAT_OPERANDS):
        return f"its inputs are {a.format} and {b.format}"
    if operator.ordered or operator.accumulator != ("int32" if integers else "float32"):
        return f"it sums {'in a fixed order, ' * bool(operator.ordered)}in {operator.accumulator}"
    if a.lookups or b.lookups:
        return "it gathers an input"
    if any(x.fill and float(x.fill) for x in (a, b)):
        return "its padding is not zero"
    if prod(operator.extents[dim] for dim in b.dims - a.dims if dim in operator.dims) < 4:
        return "it has fewer than four columns, or filters in a group"
    return None if operator.reductions else "each result is one product"


def matrix_roles(operator: Operator) -> Roles | None:
    """None for what is no matrix product, or too thin a one, such as a depthwise convolution."""
    if operator.function != MAC or why_no_matrix(operator):
        return None
    a, b = operator.inputs
    dims, extents = storage_order(operator), operator.extents

    def spans_an_axis(dim: str) -> bool:
        axes = [(x, own_axis(x, dim)) for x in (a, b)]
        return all(axis is not None and x.shape[axis] == extents[dim] for x, axis in axes)

    return Roles(
        shared=[dim for dim in dims if dim in a.dims & b.dims],
        rows=[dim for dim in dims if dim not in b.dims],
        columns=[dim for dim in dims if dim in b.dims - a.dims],
        depth=max(
            filter(spans_an_axis, operator.reductions), key=extents.__getitem__, default=None
        ),
    )


def is_chunked(operator: Operator, access: Access, depth: str | None) -> bool:
    """Whether an input can be read in aligned chunks along `depth`."""
    extents = operator.extents
    return depth in extents and is_contiguous(access, str(depth), chunk_elements(operator), extents)


def has_rows_last(access: Access, roles: Roles) -> bool:
    """Whether an input's positions vary faster than its channels, as in NCHW."""
    axis = own_axis(access, roles.depth)
    rest = access.indices[axis:] if axis is not None else ()
    return not (rest and roles.rows) or any(x.variables & {*roles.rows} for x in rest)


def suits_attention(access: Access, dim: str, attention: Operator) -> bool:
    """Whether fused attention can read or write a view whose rows run along `dim`."""
    extents = attention.extents
    run = gcd(chunk_elements(attention), extents[dim])
    plain = access.fill is None and offset(access, extents).is_linear
    return (
        plain
        and offset(access, extents).coefficient(dim) == 1
        and is_contiguous(access, dim, run, extents)
    )
