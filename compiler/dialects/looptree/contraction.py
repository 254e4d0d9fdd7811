"""Recognises the contractions that tensor cores can do as a matrix product."""

from dataclasses import dataclass
from math import prod

from accc.dialects.index import Index
from accc.dialects.looptree.operator import MAC, Access, Operator
from accc.runtime.formats import width

# Tensor-core operands are copied in pieces of this size, which must be contiguous and aligned.
CHUNK_BYTES = 16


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


def own_axis(access: Access, dim: str | None) -> int | None:
    """The axis that `dim`, and it alone, indexes."""
    axes = [i for i, index in enumerate(access.indices) if dim in index.variables]
    return axes[0] if len(axes) == 1 and access.indices[axes[0]].variable == dim else None


def chunk_elements(operator: Operator) -> int:
    return CHUNK_BYTES // width(operator.inputs[0].format)


def why_no_matrix(operator: Operator) -> str | None:
    """What keeps a contraction from tensor cores, if anything does."""
    a, b = operator.inputs
    if a.format != b.format or a.format not in ("float16", "bfloat16", "float32"):
        return f"its inputs are {a.format} and {b.format}"
    if operator.ordered or operator.accumulator != "float32":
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
    axis = own_axis(access, depth)
    if axis is None or access.shape[axis] % chunk_elements(operator):
        return False
    return all(index == Index() for index in access.indices[axis + 1 :]) and (
        prod(access.shape[axis + 1 :]) == 1
    )


def has_rows_last(access: Access, roles: Roles) -> bool:
    """Whether an input's positions vary faster than its channels, as in NCHW."""
    axis = own_axis(access, roles.depth)
    rest = access.indices[axis:] if axis is not None else ()
    return not (rest and roles.rows) or any(x.variables & {*roles.rows} for x in rest)
