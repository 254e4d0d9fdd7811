"""Finds the tensors that may hold an additive mask, such as -1e9, beside ordinary values.

No narrow format holds both. Worse, a row that is masked throughout turns into NaN or noise, where
float32 gives a definite answer that later layers rely on.
"""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Block, SSAValue

from accc.dialects import nn
from accc.dialects.attributes import format_of
from accc.dialects.weights import Weights
from accc.runtime.formats import FLOATS, parse_number
from accc.runtime.scalar import Body

# From this magnitude on, a constant counts as a mask.
MASK = 1000.0


def feeds_softmax(x: SSAValue) -> bool:
    users = [use.operation for use in x.uses if isinstance(use.operation, nn.TensorOp)]
    steps = [step for op in users if (body := op.scalar_body) for step in body.steps]
    return any(op.kind == "softmax" for op in users) or (
        any(step.function == "exp" for step in steps)
        and any(op.plain_attributes.get("function") == "max" for op in users)
    )


def factors(op: nn.TensorOp) -> Sequence[SSAValue]:
    """The operands that an op multiplies and sums. A mask is never one of those."""
    if isinstance(op, nn.AttentionOp):
        return op.operands[:3]
    return op.main_operands if isinstance(op, nn.ConvOp | nn.MatmulOp) else ()


def masked_tensors(block: Block, weights: Weights) -> set[SSAValue]:
    """What large constants reach, and the inputs that go straight into a softmax or a maximum."""
    ops = [op for op in block.ops if isinstance(op, nn.TensorOp)]
    scores: set[SSAValue] = set()
    for op in reversed(ops):
        picks = isinstance(op, nn.ReduceOp) and op.function.data in ("max", "min")
        if op.result in scores or picks or isinstance(op, nn.SoftmaxOp | nn.AttentionOp):
            scores.update(op.operands[len(factors(op)) :])
    found: set[SSAValue] = {x for x in block.args if x in scores and format_of(x) in FLOATS}
    for op in (x for x in ops if not isinstance(x, nn.DequantizeOp)):
        operands = op.operands[len(factors(op)) :]
        for x in operands:
            if format_of(x) in FLOATS and (array := weights.constant(x)) is not None:
                found.update([x] if (np.abs(array) >= MASK).any() else [])
        masked = [False] * bool(factors(op)) + [x in found for x in operands]
        if isinstance(op, nn.PadOp):  # an infinite border is a pool's, and every format has it
            masked.append(MASK <= abs(parse_number(op.fill.data)) < np.inf)
        body = op.scalar_body
        passes = _passes_mask(body, masked) if body else any(masked)
        if passes and not isinstance(op, nn.SoftmaxOp | nn.AttentionOp):
            found.add(op.result)
    return found


def _passes_mask(body: Body, arguments: Sequence[bool]) -> bool:
    masked, literals = list(arguments), dict[int, float]()
    for step in body.steps:
        match step.function:
            case _ if step.format not in FLOATS:
                large = False
            case "literal":
                literals[len(masked)] = parse_number(step.literal)
                large = abs(parse_number(step.literal)) >= MASK
            case "max" | "min":  # a Clip's limits are large only on the side that they spare
                sign = 1 if step.function == "max" else -1
                large = any(masked[i] and literals.get(i, sign) * sign > 0 for i in step.operands)
            case "div":
                large = masked[step.operands[0]]
            case "add" | "sub" | "mul" | "neg" | "abs" | "select" | "cast":
                large = any(masked[i] for i in step.operands)
            case _:
                large = False
        masked.append(large)
    return masked[-1]
