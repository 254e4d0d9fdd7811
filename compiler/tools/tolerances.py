"""How far a right program may be from its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from accc.dialects import nn
from accc.dialects.attributes import format_of
from accc.dialects.nn.evaluation import Evaluator, Kernel, Override, tensor_ops
from accc.dialects.weights import Weights
from accc.runtime.deviation import relative_error
from accc.runtime.formats import FLOAT8, Array
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import Body, BodyBuilder, Step
from accc.targets.cuda.settings import QUANTISED
from accc.targets.numerics import NodeFormats, weights_entry

EXACT = 1e-4
# The relative error that is allowed where the narrowest float in use is this one.
_FLOATS = {"tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
# VTA, FlexASR and HLSCNN round every layer's operands and results to about eight bits.
_OFFLOAD_LOSS = 0.25
# Integer formats may lose this many steps of the narrowest one's range: 0.125 for eight bits.
_STEPS = 32
# Ties explain up to this many times their measured effect, and never more than the second.
_TIE_MARGIN, _MOST_FOR_TIES = 3, _STEPS / 256


def of_floats(manifest: Mapping[str, Any], module: ModuleOp) -> float:
    """What the order of sums and the rounding of floats can explain."""
    names = [manifest["target"].get(key) for key in ("format", "accumulator", "precision")]
    if manifest["backend"] == "cuda" and manifest["target"]["precision"] in QUANTISED:
        names.append("float16")
    names += [spec["dtype"] for spec in manifest["inputs"] + manifest["outputs"]]
    names += [spec.family for spec in _stored(manifest)]
    names += [format_of(op.result) for op in tensor_ops(module)]
    names += [x for op in tensor_ops(module) if (body := op.scalar_body) for x in body.formats]
    return max(_FLOATS.get(name, EXACT) for name in names)


def of_formats(manifest: Mapping[str, Any]) -> float | None:
    """What a folder's integer formats may lose, if it has any."""
    if "accelerators" in manifest["target"]:
        return _OFFLOAD_LOSS
    if manifest["target"].get("precision") in QUANTISED:
        return _STEPS / 2**8
    steps = (_STEPS / 2**spec.bits for spec in _stored(manifest) if spec.is_integer)
    return max((min(max(share, 1e-2), 0.5) for share in steps), default=None)


def _stored(manifest: Mapping[str, Any]) -> list[Spec]:
    by_node = NodeFormats.from_entries(manifest["target"].get("formats", ())).stored()
    narrow = NodeFormats.from_entries(weights_entry(manifest["target"])).stored()
    return [Spec.parse(manifest["target"].get("format") or "float32"), *narrow, *by_node]


def with_ties(
    tolerance: float,
    module: ModuleOp,
    weights: Weights,
    feeds: Sequence[Sequence[Array]],
    calls: Override = lambda _: None,
) -> float:
    """`tolerance`, widened by the measured effect of values that lie on a rounding tie.

    Two right programs may round those differently, and later layers spread that. So the function
    runs with everything that it rounds moved a little up, and then a little down.
    """
    bodies = (body for op in tensor_ops(module) if (body := op.scalar_body))
    if not any(x.function == "round" or x.format == FLOAT8 for body in bodies for x in body.steps):
        return tolerance

    def outputs(nudge: float) -> list[Array]:
        def kernel(op: nn.TensorOp) -> Kernel | None:
            body = op.scalar_body
            return replace(op.to_host(), body=_nudged(body, nudge)) if body else calls(op)

        runs = map(Evaluator(module, weights, kernel).outputs, feeds)
        return [np.stack(x) for x in zip(*runs, strict=True)]

    plain, nudge = outputs(0), min(5 * tolerance, 0.4)
    spread = max(max(map(relative_error, outputs(x), plain)) for x in (nudge, -nudge))
    return max(tolerance, min(_TIE_MARGIN * spread, _MOST_FOR_TIES))


def _nudged(body: Body, nudge: float) -> Body:
    builder = BodyBuilder(body.arguments)
    values = list(range(len(body.arguments)))
    for step in body.steps:
        operands = tuple(values[i] for i in step.operands)
        if step.function == "round":
            amount = builder.add(Step.constant(nudge, step.format))
            operands = (builder.apply("add", operands[0], amount),)
        elif step.function == "cast" and step.format == FLOAT8:  # its steps are about an eighth
            amount = builder.add(Step.constant(1 + nudge / 8, builder.formats[operands[0]]))
            operands = (builder.apply("mul", operands[0], amount),)
        values.append(builder.add(replace(step, operands=operands)))
    return builder.finish(values[-1])
