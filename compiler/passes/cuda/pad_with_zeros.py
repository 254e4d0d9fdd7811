"""looptree-pad-with-zeros"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import matrix_roles
from accc.dialects.looptree.operator import MAC, Access, Operator, build_untiled, read_operator
from accc.dialects.weights import Weights, weights_of
from accc.runtime.formats import Array

# A correction for each filter and each kind of position is stored up to this many numbers.
_MOST_CORRECTIONS = 1 << 22


@dataclass(frozen=True)
class PadWithZerosPass(ModulePass):
    """Pad an integer convolution with zeros, as tensor cores' copies do, and not its zero point.

    The sums stay exact: the epilogue adds what the padding would have. That depends only on the
    filter and on which of its taps are outside, so it is a small table.
    """

    name = "looptree-pad-with-zeros"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        weights = weights_of(ctx, op)
        for nest in list(program.main_block(op).ops):
            operator = read_operator(nest)
            integers = operator and (operator.function, operator.accumulator) == (MAC, "int32")
            if operator and integers and (new := _corrected(nest, operator, weights)):
                Rewriter.replace_op(nest, build_untiled(new))


def _corrected(nest: Operation, operator: Operator, weights: Weights) -> Operator | None:
    (x, w), extents = operator.inputs, operator.extents
    filters = weights.constant(w.source) if w.source and w.fill is None else None
    zeroed = replace(operator, inputs=(replace(x, fill="0"), w))
    if not int(x.fill or 0) or filters is None or not matrix_roles(zeroed):
        return None
    if not operator.reductions.keys() <= w.dims:
        return None
    own = [dim for dim in extents if dim in w.dims]
    grid = dict(zip(own, np.ix_(*(range(extents[dim]) for dim in own)), strict=True))
    filters = filters.reshape(w.shape)[tuple(index.evaluate(grid) for index in w.indices)]
    number = {dim: i for i, dim in enumerate(extents)}
    operands: list[Any] = [filters.astype(np.int64), [number[dim] for dim in own]]
    kinds: dict[str, tuple[int, Index]] = {}
    for index, size in zip(x.indices, x.shape, strict=True):
        if 0 <= index.range(extents)[0] <= index.range(extents)[1] < size:
            continue
        places = [dim for dim in operator.dims if dim in index.variables]
        taps = [dim for dim in operator.reductions if dim in index.variables]
        if len(places) > 1 or {*places} & {*kinds, *own}:
            return None
        dims = places + taps
        at = index.evaluate(
            dict(zip(dims, np.ix_(*(range(extents[d]) for d in dims)), strict=True))
        )
        inside = np.asarray((at >= 0) & (at < size))
        if places:
            inside, kind = _kinds(inside, places[0], extents[places[0]])
            kinds[places[0]] = len(inside), kind
        operands += [inside.astype(np.int64), [number[dim] for dim in dims]]
    columns = [dim for dim in own if dim in operator.dims]
    shape = (*(count for count, _ in kinds.values()), *(extents[dim] for dim in columns))
    if np.prod(shape) > _MOST_CORRECTIONS:
        return None
    whole = np.einsum(*operands[:2], [number[dim] for dim in columns])
    met = np.einsum(*operands, [number[dim] for dim in (*kinds, *columns)], optimize=True)
    table = weights.add(((whole - met) * int(x.fill or 0)).astype(np.int32))
    Rewriter.insert_op(table, InsertPoint.before(nest))
    indices = (*(kind for _, kind in kinds.values()), *map(Index.of, columns))
    return zeroed.with_addend(Access(table.result, shape, indices))


def _kinds(inside: Array, place: str, count: int) -> tuple[Array, Index]:
    """One row of `inside` for each run of equal ones, and the number of a place's run."""
    rows = inside.reshape(count, -1)
    starts = np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1
    passed = ((Index.of(place) + count - int(x)).divmod(count, {place: count})[0] for x in starts)
    return inside[[0, *starts]], sum(passed, Index())
