"""Lays a product of bytes out for instructions that sum four products at once, such as dp4a.

Four neighbouring channels share a word in both inputs. One input is signed and the other is not,
as x86's `vpdpbusd` wants them.
"""

from dataclasses import replace

import numpy as np

from accc.dialects.index import Index, flatten
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import matrix_roles, own_axis
from accc.dialects.looptree.operator import Access, Operator
from accc.dialects.looptree.views import is_contiguous
from accc.dialects.nn.expression import call, trace
from accc.passes.opencl.operands import Operands
from accc.passes.opencl.problem import Problem, leaves_tensor, reduction_order
from accc.runtime.scalar import Body
from accc.targets.opencl.device import QUAD

# The reduced dimension within a word.
WITHIN = "byte"
_OTHER_SIGN = {"int8": "uint8", "uint8": "int8"}


def depth_of(problem: Problem) -> str | None:
    """The channels that can share words, if it is a product of bytes with weights."""
    operator = problem.operator
    if not problem.product or operator.accumulator != "int32":
        return None
    x, w = operator.inputs
    roles = matrix_roles(replace(operator, inputs=(replace(x, fill=None), w)))  # a copy pads it
    if roles is None or not is_weight(w) or leaves_tensor(operator, w):
        return None
    return roles.depth if operator.reductions.keys() <= w.dims else None


def in_quads(problem: Problem, width: int, operands: Operands) -> tuple[Problem, list[str]]:
    """The product with weights in panels of `width` columns, and its reduction by words."""
    operator, depth = problem.operator, depth_of(problem)
    (x, w), extents = operator.inputs, operator.extents
    values = operands.values_of(w)
    assert depth is not None and values is not None
    reduced = [*(dim for dim in reduction_order(operator) if dim != depth), depth]
    order = [*problem.batch, *problem.columns, *reduced]
    grids = dict(zip(order, np.ix_(*(range(extents[dim]) for dim in order)), strict=True))
    values = values.reshape(w.shape)[tuple(index.evaluate(grids) for index in w.indices)]
    values = np.broadcast_to(values, [extents[dim] for dim in order])
    if x.format == w.format:
        sums = values.sum(tuple(range(-len(reduced), 0)), np.int32)
        correction = operands.weight(sums * (128 if x.format == "uint8" else -128))
        indices = tuple(map(Index.of, order[: sums.ndim]))
        operator = operator.with_addend(Access(correction, sums.shape, indices))

    g, _, n, _ = problem.sizes
    matrix = values.reshape(g, n, -1, extents[depth])
    matrix = np.pad(matrix, [(0, 0), (0, -n % width), (0, 0), (0, -extents[depth] % QUAD)])
    panels = matrix.reshape(g, matrix.shape[1] // width, width, -1, QUAD).swapaxes(2, 3)
    words = {**operator.reductions, depth: matrix.shape[-1] // QUAD, WITHIN: QUAD}
    extents = {**operator.dims, **words}

    def position(dims: list[str]) -> Index:
        return flatten(list(map(Index.of, dims)), [extents[dim] for dim in dims], extents)

    panel, lane = position(problem.columns).divmod(width, extents)
    place = position(problem.batch), panel, position(reduced), lane, Index.of(WITHIN)
    x = _channels_last(problem.operator, depth, operands)
    inputs = (
        x.substitute({depth: Index.of(depth) * QUAD + WITHIN}, extents),
        Access(operands.weight(panels), panels.shape, place),
    )
    return replace(problem, operator=replace(operator, reductions=words, inputs=inputs)), reduced


def _channels_last(operator: Operator, depth: str, operands: Operands) -> Access:
    """The first input, in whole words, and with the sign that the weights lack."""
    (x, w), extents = operator.inputs, operator.extents
    if x.format != w.format and is_contiguous(x, depth, QUAD, extents):
        return operands.padded(operator, x)
    body = Body((x.format,))
    if x.format == w.format:
        top = -128 if x.format == "int8" else 128
        body = trace(lambda code: call("xor", code, top), [x.format], _OTHER_SIGN[x.format])
    return operands.copied(operator, x, body, own_axis(x, depth))
