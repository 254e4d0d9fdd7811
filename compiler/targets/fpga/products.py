"""Sees convolutions and matrix products as the one kind of product that the engine computes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import own_axis, storage_order
from accc.dialects.looptree.operator import MAC, Access, Operator, fused_dims
from accc.runtime.formats import width
from accc.runtime.integers import round_up
from accc.scheduling.fpga.engine import Layer, Operand
from accc.targets.fpga.addresses import inside_share, offset_of, stride_of

# The engine's operands and sums. An int8 engine also takes unsigned bytes.
ENGINES = {"float32": ({"float32"}, "float32"), "int8": ({"int8", "uint8"}, "int32")}


@dataclass(frozen=True)
class Roles:
    """The array's rows take the dimensions `rows`, and its columns take `column`.

    `depth` is the reduced dimension along the lanes; None when there is a single channel.
    """

    batch: list[str]
    rows: list[str]
    column: str
    depth: str | None


def engine_format(operator: Operator) -> str | None:
    if operator.function != MAC or operator.ordered or not operator.reductions:
        return None
    formats = {access.format for access in operator.inputs}
    for name, (operands, sums) in ENGINES.items():
        if formats <= operands and operator.accumulator == sums:
            return name
    return None


def main_format(operators: Iterable[Operator]) -> str | None:
    """The format in which an engine would do the most work."""
    work: Counter[str] = Counter()
    for operator in operators:
        if (format := engine_format(operator)) and roles_of(oriented(operator)):
            work[format] += prod(operator.extents.values())
    return max(work, key=work.__getitem__, default=None)


def oriented(operator: Operator) -> Operator:
    """A matrix times a vector has its inputs swapped, so that the matrix spans the columns."""
    swapped = replace(operator, inputs=operator.inputs[::-1])
    roles = None if roles_of(operator) else roles_of(swapped)
    return swapped if roles and roles.depth else operator


def roles_of(operator: Operator) -> Roles | None:
    """None where columns would have nothing to share, as in a depthwise convolution."""
    (a, b), order, extents = operator.inputs, storage_order(operator), operator.extents
    columns = [
        d for d in order if d in b.dims - a.dims and own_axis(operator.output, d) is not None
    ]
    # Lanes past the last channel hold the fills, whose product must be zero.
    fills = [float(x.fill or 0) for x in (a, b)]
    if not columns or fills[0] * fills[1] != 0:
        return None

    def spans_an_axis(dim: str) -> bool:
        axes = [(x, own_axis(x, dim)) for x in (a, b)]
        return all(axis is not None and x.shape[axis] == extents[dim] for x, axis in axes)

    column = max(reversed(columns), key=extents.__getitem__)
    rows = [dim for dim in order if dim not in b.dims]
    depth = max(filter(spans_an_axis, operator.reductions), key=extents.__getitem__, default=None)
    return Roles([dim for dim in order if dim not in (*rows, column)], rows, column, depth)


def is_plain(access: Access) -> bool:
    return not access.lookups and all(index.is_linear for index in access.indices)


def is_last(access: Access, dim: str | None) -> bool:
    """Whether neighbours along `dim` are neighbours in memory."""
    axis = own_axis(access, dim)
    return axis is not None and prod(access.shape[axis + 1 :]) == 1


def is_laid_out(operator: Operator, roles: Roles) -> bool:
    """Whether the engine can read every input, and write the result, in whole words."""
    results = (*operator.epilogue_operands, operator.output)
    return (
        all(is_plain(x) and (not roles.depth or is_last(x, roles.depth)) for x in operator.inputs)
        and all(is_plain(x) and x.fill is None for x in results)
        and all(is_last(x, roles.column) or roles.column not in x.dims for x in results)
    )


def as_product(operator: Operator, roles: Roles, lanes: int) -> Operator:
    """The operator over `g`, `m`, `n` and `k`, with its channels padded to whole words."""
    depth = roles.depth or next(f"c{i}" for i in range(99) if f"c{i}" not in operator.extents)
    channels = operator.reductions.get(depth, 1)
    padded = round_up(channels, lanes)
    inputs = []
    for access in operator.inputs:
        others = [i for i, index in enumerate(access.indices) if depth not in index.variables]
        rest = access.permuted(others)
        zero = "0.0" if access.format == "float32" else "0"
        fill = access.fill or (zero if padded > channels else None)
        shape, indices = (*rest.shape, channels), (*rest.indices, Index.of(depth))
        inputs.append(replace(access, shape=shape, indices=indices, fill=fill))
    taps = {dim: n for dim, n in operator.reductions.items() if dim != depth}
    operator = replace(operator, inputs=tuple(inputs), reductions={**taps, depth: padded})
    dims = {"g": roles.batch, "m": roles.rows, "n": [roles.column]}
    return fused_dims(operator, dims, {"k": [*taps, depth]})


def as_layer(product: Operator, lanes: int) -> Layer:
    """What the exploration needs to know of a product, whose words have `lanes`."""
    extents, channels = product.extents, product.inputs[0].shape[-1]

    def move(access: Access, dim: str) -> tuple[int, int]:
        return stride_of(offset_of(access.indices, access.shape), dim, extents[dim])

    def operand(access: Access, dim: str) -> Operand:
        share = inside_share(access.indices[:-1], access.shape[:-1], extents)
        stride, reach = move(access, "k")
        return Operand(share, reach if stride == 1 else 1, max(move(access, dim)[0], 1))

    (a, b), taps = product.inputs, extents["k"] // (round_up(channels, lanes))
    return Layer(
        *(extents["g"], extents["m"], extents["n"], taps, channels),
        *(operand(a, "m"), operand(b, "n")),
        width=width(a.format),
        extra_widths=tuple(
            width(x.format) for x in product.epilogue_operands if {"m", "n"} <= x.dims
        ),
        result_width=width(format_of(product.result_type)),
        result_pitch=max(move(product.output, "m")[0], extents["n"]),
    )
