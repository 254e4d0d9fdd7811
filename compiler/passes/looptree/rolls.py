"""Finds the concatenations that roll a tensor along an axis, as rotary embedding and Swin do."""

from dataclasses import replace
from math import prod

import numpy as np
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.concatenation import concatenation
from accc.dialects.looptree.operator import Access, Operator
from accc.dialects.nn.expression import trace
from accc.dialects.weights import Weights
from accc.runtime.formats import FLOATS, numpy_type, working_format
from accc.runtime.scalar import Body


def as_roll(nest: Operation, operator: Operator, weights: Weights) -> Operator | None:
    """`concat(x[n:], x[:n])` as one view of `x`. If a part is negated, times a vector of signs."""
    joined = concatenation(operator)
    if joined is None or len(joined.parts) != 2:
        return None
    dim, extents, (_, cut) = joined.dim, operator.extents, joined.starts
    size, found = extents[dim], []
    for part, start, length in zip(joined.parts, joined.starts, joined.lengths, strict=True):
        producer = views.producer_of(part.source)
        if producer is None or not (sign := _sign(producer)):
            return None
        own = {**extents, dim: length}
        shifted = part.substitute({dim: Index.of(dim if length > 1 else 0) + start}, own)
        read = views.through(
            replace(shifted, fill=None), own, producer, *producer.epilogue_operands
        )
        if read is None or read.fill is not None:
            return None
        found.append((read, views.offset(read, own), sign))
    (tail, late, first_sign), (head, early, second_sign) = found
    stride = late.coefficient(dim) or early.coefficient(dim)
    late, early = (x + Index.of(dim) * (stride - x.coefficient(dim)) for x in (late, early))
    if tail.source is not head.source or late != early + stride * (size - cut) or not stride:
        return None
    if dim in (early - Index.of(dim) * stride).variables:
        return None
    turned = {dim: (Index.of(dim) + (size - cut)).divmod(size, extents)[1]}
    whole = Access(head.source, (prod(head.shape),), (early,))
    if early.is_linear:
        whole = views.strided(head.source, early, prod(head.shape), extents)
    if not views.is_inside(whole, extents):
        return None
    operands, body = [whole.substitute(turned, extents)], Body((head.format,))
    if min(first_sign, second_sign) < 0:
        signs = np.repeat([first_sign, second_sign], joined.lengths)
        weight = weights.add(signs.astype(numpy_type(head.format)))
        Rewriter.insert_op(weight, InsertPoint.before(nest))
        operands.append(Access(weight.result, (size,), (Index.of(dim),)))
        body = trace(lambda x, sign: x * sign, [head.format] * 2)
    notes = {**operator.attributes, program.KIND: program.to_attribute("roll")}
    return replace(operator, epilogue_operands=tuple(operands), body=body, attributes=notes)


def _sign(operator: Operator) -> int:
    """1 for a copy, -1 for the negation of floats, and else 0."""
    if operator.function or len(operator.epilogue_operands) != 1 or operator.is_copy:
        return int(operator.is_copy)
    body, format = operator.body, operator.body.arguments[0]
    chain = all(step.operands == (i,) for i, step in enumerate(body.steps))
    exact = {*body.formats} <= {format, working_format(format)} and body.result == format
    work = [step.function for step in body.steps if step.function != "cast"]
    return -int(chain and exact and format in FLOATS and work == ["neg"])
