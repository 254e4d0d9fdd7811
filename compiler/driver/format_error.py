"""Measures what a program's number formats lose, by running its IR before and after rounding."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import isfinite, prod
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp
from accc.dialects.attributes import shape_of
from accc.dialects.nn.evaluation import Evaluator, Override, input_specs, tensor_ops, work_of
from accc.dialects.nn.masks import MASK
from accc.dialects.nn.samples import MixesSamples, Samples
from accc.dialects.weights import Weights
from accc.frontend.batches import samples_of
from accc.passes.nn.calibration import calibration_feeds, recorded
from accc.passes.nn.drawing import is_mask
from accc.runtime.deviation import Deviation, pieces, relative_error
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, Array
from accc.runtime.numbers import limits
from accc.runtime.numbers.spec import Spec

_log = logging.getLogger("accc")

_LARGE_ERROR = 0.2
# Runs are added while their work stays within the first. One that exceeds the second is not made.
_WORK, _MOST_WORK, _MOST_RUNS = 1_000_000_000, 100_000_000_000, 16
_MOST_ELEMENTS = 1 << 27
# A layer that saturates this often on the seeded inputs does so by design, as under a mask.
_SATURATES_ANYWAY = 0.01
# Guessed scales suit an input that is up to this many times smaller than a seeded one.
_SMALLER, _FEW_ELEMENTS = 8, 8
_NORMAL_REACH = 3.5

# A layer on both sides of the rounding: its ONNX nodes and its shape.
_Key = tuple[tuple[str, ...], tuple[int, ...]]


@dataclass(frozen=True)
class _Run:
    outputs: Sequence[Array]
    layers: Mapping[_Key, Array]


class _Side:
    def __init__(
        self, module: ModuleOp, weights: Weights, override: Override, samples: Samples | None
    ) -> None:
        self.layers = {_key(op): op for op in tensor_ops(module) if program.node_names(op)}
        self._results = {op.result: key for key, op in self.layers.items()}
        self._evaluator = Evaluator(module, weights, override, samples)
        self._returned = program.returned(program.main_block(module))

    def run(self, feed: Mapping[str, Array]) -> _Run:
        kept = {*self._results, *self._returned}
        values = {x: v for x, v in self._evaluator.tensors(list(feed.values())) if x in kept}
        outputs = [values[x] for x in self._returned if x in values]
        return _Run(outputs, {key: values[x] for x, key in self._results.items()})


def _key(op: nn.TensorOp) -> _Key:
    return tuple(program.node_names(op)), shape_of(op.result)


def _stored_format(op: nn.TensorOp) -> Spec | None:
    if isinstance(op, CallOp) and op.numbers is not None:
        return Spec.parse(op.plain_numbers[-1])
    text = (program.note(op, program.FORMATS) or {}).get("output")
    return Spec.parse(text) if text and text not in FLOATS else None


def saturated_codes(spec: Spec) -> list[int]:
    if spec.family == "adaptivfloat":
        return [(1 << spec.bits - 1) - 1, (1 << spec.bits) - 1]
    return [code for code in limits(spec.bits, spec.signed, spec.overflow) if code]


def measure(
    exact: tuple[ModuleOp, Weights],
    rounded: tuple[ModuleOp, Weights],
    override: Override,
    data: str | os.PathLike[str] | None,
) -> None:
    """Note the error on the `rounded` module, and warn if it is large."""
    module = rounded[0]
    if not all(
        isinstance(x, nn.TensorOp | nn.WeightOp | ReturnOp) for x in program.main_block(module).ops
    ):
        return _unmeasured(module, "the program has ops that the host cannot run")
    pair = _first_samples(exact, rounded)
    batch = pair[0].batch if pair[0] else 1
    work = work_of(exact[0]) // batch
    largest = max((prod(shape_of(op.result)) for op in tensor_ops(module)), default=0) // batch
    if (work > _MOST_WORK or largest > _MOST_ELEMENTS) and recorded(module, "inputs") is None:
        return _unmeasured(module, "one run would take the host too long; `accc eval` measures it")
    count = min(max(_WORK // max(work, 1), 1), _MOST_RUNS)
    if data is None and any(map(is_mask, input_specs(module))):
        count = max(count, 2)  # the first seeded mask hides nothing, and so never saturates
    sides = _Side(*exact, lambda _: None, pair[0]), _Side(*rounded, override, pair[1])
    first_size = next((x.shape[0] for x in input_specs(module) if x.shape), 1)
    feeds = islice(calibration_feeds(*exact, data, count * first_size), count)
    try:
        runs = [(sides[0].run(feed), sides[1].run(feed)) for feed in feeds]
    except Error as error:
        if data is not None or type(error) is not Error:
            raise
        return _unmeasured(module, f"seeded inputs do not suit the model ({error})")
    errors, saturating = _layer_errors(runs, sides[1])
    outputs = (
        [np.stack(x) for x in zip(*(run[i].outputs for run in runs), strict=True)] for i in (1, 0)
    )
    total = max(map(relative_error, *outputs), default=0.0)
    found: dict[str, Any] = {
        "runs": len(runs),
        "inputs": "seeded" if data is None else "calibration",
    }
    found |= {"relative_error": total} if isfinite(total) else {}
    if errors:
        found["worst_layer"] = _worst(errors, sides[0].layers)
    module.attributes[program.FORMAT_ERROR] = program.to_attribute(found)
    if recorded(module, "guessed"):
        program.extend_note(module, program.CALIBRATION, saturating=saturating)
    if total > _LARGE_ERROR:
        blame = f", most of it in {found['worst_layer']!r}" if errors else ""
        _log.warning(
            f"the number formats give a relative error of {total:.3g} on the {found['inputs']} "
            f"inputs{blame}; choose wider ones, or let `accc eval --diagnose` search"
        )


def _unmeasured(module: ModuleOp, reason: str) -> None:
    _log.info("what the number formats lose is not measured: %s", reason)
    module.attributes[program.FORMAT_ERROR] = program.to_attribute({"runs": 0, "reason": reason})


def _first_samples(*sides: tuple[ModuleOp, Weights]) -> list[Samples | None]:
    """A large batch says little more than its first sample does."""
    function = program.main_function(sides[0][0])
    inputs = program.note(function, program.INDEPENDENT)
    batch = next((x.shape[0] for x in input_specs(sides[0][0]) if x.name in (inputs or ())), 1)
    if batch > 1 and work_of(sides[0][0]) > _WORK:
        with suppress(MixesSamples):  # calls hide their batch, and then all of it is run
            return [samples_of(*side, inputs) for side in sides]
    return [None] * len(sides)


def _layer_errors(
    runs: Sequence[tuple[_Run, _Run]], rounded: _Side
) -> tuple[dict[_Key, float], list[str]]:
    """The error of each float layer's result, and the nodes whose results saturate."""
    errors, saturating = {}, list[str]()
    for key in (key for key in rounded.layers if key in runs[0][0].layers):
        if "smoothed" in (program.note(rounded.layers[key], program.FORMATS) or {}):
            continue
        spec, deviation, clips = _stored_format(rounded.layers[key]), Deviation(), 0
        pairs = [(exact.layers[key], own.layers[key]) for exact, own in runs]
        in_floats = pairs[0][0].dtype.name in FLOATS and (spec or pairs[0][1].dtype.name in FLOATS)
        for expected, actual in (piece for pair in pairs for piece in pieces(*pair)):
            if spec and spec.is_float:
                actual = actual.astype(np.float32) * spec.step
            elif spec:
                clipped = np.any([actual == code for code in saturated_codes(spec)], 0)
                clips += int(np.count_nonzero(clipped))
                actual = spec.format().decode(actual)
                actual = np.where(clipped & (expected <= -MASK), expected, actual)
            if in_floats:
                deviation.add(actual, expected)
        if clips > _SATURATES_ANYWAY * sum(x.size for x, _ in pairs):
            saturating += key[0]
        if in_floats:
            errors[key] = min(deviation.relative, 1.0)
    return errors, saturating


def _worst(errors: Mapping[_Key, float], layers: Mapping[_Key, nn.TensorOp]) -> str:
    """The layer that adds most to the error of its operands."""
    carried: dict[SSAValue, float] = {}
    added: dict[str, float] = {}
    block = next(iter(layers.values())).parent
    for op in block.ops if block else ():
        if isinstance(op, nn.TensorOp):
            before = max((carried.get(x, 0.0) for x in op.operands), default=0.0)
            own = layers.get(_key(op)) is op and _key(op) in errors
            carried[op.result] = errors[_key(op)] if own else before
            if own:
                name = _key(op)[0][0]
                added[name] = added.get(name, 0.0) + carried[op.result] - before
    return max(added, key=added.__getitem__)


def guessed_scales(module: ModuleOp, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What `accc.runtime.guards.GuessedScales` needs, for the `layers` of the report."""
    sizes = {spec.name: prod(spec.shape) for spec in input_specs(module)}
    inputs = {
        name: [
            seen["peak"] / (_SMALLER if sizes[name] >= _FEW_ELEMENTS else 4 * _SMALLER),
            max(-seen["low"], seen["high"], _NORMAL_REACH * seen["deviation"]),
        ]
        for name, seen in recorded(module, "inputs").items()
    }
    saturating, watched = set(recorded(module, "saturating") or ()), {}
    for number, layer in enumerate(layers):
        text = layer.get("formats", {}).get("output")
        if text and text not in FLOATS and layer["nodes"] and saturating.isdisjoint(layer["nodes"]):
            watched[str(number)] = {
                "name": layer["name"],
                "saturated": saturated_codes(Spec.parse(text)),
            }
    return {"inputs": inputs, "layers": watched}
