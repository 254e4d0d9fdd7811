"""Finds that two integer tensors, though computed at run time, lie a constant apart."""

from collections import Counter
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import nn
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import NnBuilder, Value
from accc.runtime.formats import parse_number

# The coefficient of each element of a tensor; under None, the constant.
Linear = Counter[tuple[SSAValue, int] | None]
_MOST_OPS = 12


def difference(b: NnBuilder, end: Value, start: Value, at: int) -> int | None:
    """`end - start` at one position, if that is constant."""
    total = linear(b, end, at)
    total.subtract(linear(b, start, at))
    return None if any(n for key, n in total.items() if key) else total[None]


def linear(b: NnBuilder, x: Value, at: int, depth: int = _MOST_OPS) -> Linear:
    x = b.known(x) if isinstance(x, SSAValue) else x
    if isinstance(x, np.ndarray):
        return Counter({None: int(x.flat[at])})
    op, own = x.owner, Linear({(x, at): 1})
    if not depth or not isinstance(op, nn.TensorOp):
        return own
    if format_of(x) not in ("int32", "int64") or prod(shape_of(x)) > 64:
        return own
    if isinstance(op, nn.ReshapeOp | nn.ConcatOp | nn.SliceOp):
        sizes = [prod(shape_of(each)) for each in op.operands]
        if sum(sizes) > 64:
            return own
        elements = [(each, i) for each, n in zip(op.operands, sizes, strict=True) for i in range(n)]
        numbers = np.split(np.arange(len(elements)), np.cumsum(sizes)[:-1])
        moved = op.to_host()(*map(np.reshape, numbers, map(shape_of, op.operands)))
        source, position = elements[moved.flat[at]]
        return linear(b, source, position, depth - 1)
    if not isinstance(op, nn.ElementwiseOp) or not set(op.full_body.formats) <= {"int32", "int64"}:
        return own
    values = []
    for each in op.inputs:
        numbers_of = np.arange(prod(shape_of(each))).reshape(shape_of(each))
        position = int(np.broadcast_to(numbers_of, shape_of(x)).flat[at])
        values.append(linear(b, each, position, depth - 1))
    for step in op.full_body.steps:
        if (
            value := _step(step.function, step.literal, [values[i] for i in step.operands])
        ) is None:
            return own
        values.append(value)
    return values[-1]


def _step(function: str, literal: str, operands: list[Linear]) -> Linear | None:
    if function == "literal":
        return Counter({None: int(parse_number(literal))})
    total = operands[0].copy()
    if function in ("add", "sub"):
        (total.update if function == "add" else total.subtract)(operands[1])
    elif function == "mul":
        factor, other = sorted(operands, key=lambda x: x.keys() != {None})
        scaled = Counter({key: n * factor[None] for key, n in other.items()})
        return scaled if factor.keys() == {None} else None
    return total if function in ("add", "sub", "cast") else None
