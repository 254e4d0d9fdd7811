"""Packs the windows of a convolution of few channels, so that each is a few long runs."""

from dataclasses import replace
from math import gcd, prod

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects.index import Index, unflatten
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import (
    Roles,
    chunk_elements,
    is_chunked,
    own_axis,
)
from accc.dialects.looptree.operator import Access, Operator, build_untiled
from accc.dialects.looptree.views import offset
from accc.passes.cuda.matrix import as_matrix
from accc.passes.cuda.packer import Packer, copy_in_order
from accc.runtime.integers import round_up
from accc.targets.cuda import tensor_maps

# The rows of a packed column.
_COLUMN = 8


def for_patches(
    packer: Packer, nest: Operation, operator: Operator, roles: Roles
) -> Operator | None:
    """Pack each window of few channels as one row, if that repeats no input."""
    (a, b), chunk, extents = operator.inputs, chunk_elements(operator), operator.extents
    few = extents.get(roles.depth or "", 1) < chunk and len(operator.reductions) > 1
    disjoint = prod(extents[dim] for dim in a.dims) <= prod(a.shape)
    if roles.shared or not (few and disjoint and is_weight(b)) or is_weight(a):
        return None
    position, length = offset(a, extents), prod(operator.reductions.values())
    order = sorted(operator.reductions, key=lambda dim: -position.coefficient(dim))
    padded = round_up(length, chunk)
    if padded > length:  # the rest of a row must lie outside both tensors
        if roles.depth is None:
            return None
        order.sort(key=lambda dim: dim != roles.depth)
    depth = next(dim for dim in ("c", "c0", "c1") if dim not in operator.dims)
    digits = unflatten(Index.of(depth), [extents[dim] for dim in order], {depth: padded})
    flat = operator.reindexed(operator.dims, {depth: padded}, dict(zip(order, digits, strict=True)))
    inputs = (
        packer.gathered(nest, access, {dim: flat.extents[dim] for dim in (*own, depth)})
        for access, own in zip(flat.inputs, (roles.rows, roles.columns), strict=True)
    )
    return replace(flat, inputs=tuple(inputs))


def for_columns(
    packer: Packer, nest: Operation, operator: Operator, roles: Roles
) -> Operator | None:
    """Pack each column of a strided filter's inputs, so that a whole window is one run.

    TMA's time goes with the runs that it copies, and a 7x7 stem has seven for each result.
    """
    (a, b), extents, chunk = operator.inputs, operator.extents, chunk_elements(operator)
    position, channels = offset(a, extents), extents.get(roles.depth or "", 1)
    taps = [dim for dim in operator.reductions if dim != roles.depth]
    if roles.shared or len(taps) != 2 or channels > 4 or chunk < _COLUMN or is_weight(a):
        return None
    down, across = sorted(taps, key=lambda dim: -position.coefficient(dim))
    rows, sliding = ([x for x in a.indices if dim in x.variables] for dim in (down, across))
    if not is_weight(b) or not _COLUMN / 2 < extents[down] <= _COLUMN or len(rows + sliding) != 2:
        return None
    match (rows[0] - down).terms, (sliding[0] - across).terms, own_axis(b, down):
        case ((str(p), high),), ((str(q), stride),), int(axis) if (
            high > 1 and stride > 0 and {p, q} <= {*roles.rows} and b.shape[axis] == extents[down]
        ):
            record = channels * _COLUMN
        case _:
            return None
    length = round_up((extents[q] - 1) * stride + extents[across], chunk // gcd(record, chunk))
    outer = {dim: extents[dim] for dim in roles.rows if dim != q}
    depth = {roles.depth: channels} if roles.depth else {}
    k, count = (
        {across: extents[across] * record},
        {across: extents[across], **depth, down: _COLUMN},
    )
    run = Index.of(q) * (stride * record) + across
    view = Access(a.source, (*outer.values(), length * record), (*map(Index.of, outer), run))
    trial = as_matrix(replace(operator, inputs=(view, view), reductions=k), roles)
    if not tensor_maps.match(trial.inputs[0], trial.extents, "m"):
        return None
    # The rows that fill a column up lie outside a further axis, so they are zeros.
    dims = {**outer, across: length, **depth, down: _COLUMN}
    spare = Index.of(down).divmod(extents[down], dims)[0]
    read = a.substitute({q: Index()}, dims)
    read = replace(read, shape=(1, *read.shape), indices=(spare, *read.indices))
    filters = {dim: extents[dim] for dim in roles.columns}
    weights = packer.gathered(nest, b, filters | count)
    shape, at = (*filters.values(), k[across]), tuple(map(Index.of, [*filters, across]))
    inputs = (
        replace(view, source=packer.gathered(nest, read, dims).source),
        replace(weights, shape=shape, indices=at),
    )
    return replace(operator, inputs=inputs, reductions=k)


def for_runs(packer: Packer, nest: Operation, operator: Operator, roles: Roles) -> Operator | None:
    """Pack the input's rows with their padding, so that taps and channels are one axis."""
    a, b = operator.inputs
    channels, chunk = operator.extents.get(roles.depth or "", 1), chunk_elements(operator)
    if roles.shared or channels > 2 * chunk or not is_weight(b) or is_weight(a):
        return None
    if is_chunked(operator, a, roles.depth):
        return None
    a = a.permuted([i for i, x in enumerate(a.indices) if x != Index() or a.shape[i] > 1])
    if roles.depth is None:
        a, b = (replace(x, shape=(*x.shape, 1), indices=(*x.indices, Index())) for x in (a, b))
    axes = [own_axis(x, roles.depth) if roles.depth else len(x.shape) - 1 for x in (a, b)]
    order = sorted(range(len(a.shape)), key=lambda i: i == axes[0])
    moved = a.permuted(order)
    across = moved.indices[-2] if len(order) > 1 else Index()
    taps = [dim for dim in operator.reductions if across.coefficient(dim) == 1]
    if len(taps) != 1 or (tap_axis := own_axis(b, taps[0])) is None or b.fill is not None:
        return None
    start = across - taps[0] - across.constant
    if not start.variables <= {*roles.rows} or start.range(operator.extents)[0] < 0:
        return None

    padded = round_up(channels, chunk // gcd(start.divisor or 1, chunk))
    padded += padded == 3  # so that the copy moves whole vectors
    length = start.range(operator.extents)[1] + b.shape[tap_axis]
    length = round_up(length, chunk // gcd(padded, chunk))
    filter_order = sorted(range(len(b.shape)), key=lambda i: (i == axes[1], i == tap_axis))

    def joined(x: Access, count: int, first: Index) -> Access:
        shape, indices = (*x.shape[:-2], count * padded), (*x.indices[:-2], first + taps[0])
        return replace(x, shape=shape, indices=indices)

    def with_inputs(a: Access, b: Access) -> Operator:
        others = {d: n for d, n in operator.reductions.items() if d not in (*taps, roles.depth)}
        count = b.shape[-2]
        inputs = joined(a, length, start * padded), joined(b, count, Index())
        return replace(operator, inputs=inputs, reductions=others | {taps[0]: count * padded})

    trial = as_matrix(with_inputs(moved, b.permuted(filter_order)), roles)
    if b.shape[tap_axis] != operator.extents[taps[0]] or not tensor_maps.match(
        trial.inputs[0], trial.extents, "m"
    ):
        return None
    copy = copy_in_order(nest, a, order, (*moved.shape[:-2], length, padded), across.constant)
    Rewriter.insert_op(packed := build_untiled(copy), InsertPoint.before(nest))
    return with_inputs(
        replace(moved, source=packed.outputs[0]), packer.pack(nest, b, filter_order, padded)
    )
