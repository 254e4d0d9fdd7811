"""Tells the ops that take or make the codes of quantised tensors."""

from accc.dialects.attributes import format_of
from accc.dialects.nn.ops import TensorOp
from accc.runtime.formats import BYTES, FLOAT8
from accc.runtime.scalar import Body


def quantises(body: Body) -> bool:
    rounds = any(step.function == "round" or step.format == FLOAT8 for step in body.steps)
    return rounds and any(step.format in BYTES for step in body.steps)


def reads_codes(op: TensorOp) -> bool:
    return any(format_of(x) in BYTES for x in op.operands)


def is_quantised(op: TensorOp) -> bool:
    """Whether `op` computes from quantised tensors, or quantises what it computes."""
    body = op.scalar_body
    return body is not None and (reads_codes(op) or quantises(body))
