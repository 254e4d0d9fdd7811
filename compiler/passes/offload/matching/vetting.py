"""Tries calls on the calibration data, to find those that an accelerator's units get wrong.

Products and pools lose only what their formats lose, which `accc eval --diagnose` studies. Norms,
attention and the like also have limits of range inside, and beyond those their results are useless.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import program
from accc.dialects.accel.calls import CallOp
from accc.dialects.nn.evaluation import Evaluator, work_of
from accc.dialects.weights import Weights
from accc.passes.nn.calibration import calibration_feeds, observe
from accc.passes.offload.simulation import CallSimulator
from accc.runtime.deviation import relative_error
from accc.runtime.formats import Array
from accc.runtime.numbers.spec import Spec
from accc.runtime.offload.operations import holder
from accc.targets.offload import accelerators

_ONLY_ROUNDING = ("linear", "conv2d", "pool_rows")
# The largest relative error of all runs together, of one run, and of one row in it.
_ERROR, _RUN_ERROR, _ROW_ERROR = 0.15, 0.35, 0.5
# Runs are simulated side by side while their work stays within this.
_WORK_AT_ONCE, _MOST_AT_ONCE = 2_000_000_000, 64


def wrong_calls(
    module: ModuleOp, weights: Weights, found: accelerators.Accelerators, data: str | None
) -> dict[str, str]:
    """Why each ONNX node of such a call must stay on the host."""
    calls = [x for x in program.main_block(module).ops if isinstance(x, CallOp)]
    calls = [call for call in calls if call.operation.data not in _ONLY_ROUNDING]
    if not calls:
        return {}
    seen = observe(module, weights, calibration_feeds(module, weights, data))
    numbers = {call: accelerators.numbers_of(call, found, weights, seen) for call in calls}
    simulator, reasons = CallSimulator(found), dict[str, str]()
    for values in _values(module, weights, calls, data):
        for call in [x for x in calls if reasons.keys().isdisjoint(program.node_names(x))]:
            name = accelerators.mapping_of(call, found)[0]
            layer = replace(accelerators.layer_of(call), numbers=numbers[call])
            *formats, result = (Spec.parse(number).format() for number in layer.numbers)
            codes = [
                format.encode(values[x]).astype(holder(number))
                for x, format, number in zip(call.inputs, formats, layer.numbers, strict=False)
            ]
            actual = result.decode(simulator.run(name, layer, codes))
            if error := _excessive_error(actual, values[call.result]):
                why = f"{name}'s {layer.operation} is off by {error:.2g} on the calibration inputs"
                reasons |= dict.fromkeys(program.node_names(call), why)
    return reasons


def _values(
    module: ModuleOp, weights: Weights, calls: Sequence[CallOp], data: str | None
) -> Iterator[dict[SSAValue, Array]]:
    """The operands and results of the calls, for several runs at a time along a first axis."""
    wanted = {x for call in calls for x in (*call.inputs, call.result)}
    constants = {x: c[None] for x in wanted if (c := weights.constant(x)) is not None}
    evaluator, feeds = Evaluator(module, weights), calibration_feeds(module, weights, data)
    count = min(max(_WORK_AT_ONCE // work_of(module), 1), _MOST_AT_ONCE)
    while runs := [
        {x: value for x, value in evaluator.tensors(list(feed.values())) if x in wanted}
        for feed in islice(feeds, count)
    ]:
        yield constants | {x: np.stack([run[x] for run in runs]) for x in runs[0]}


def _excessive_error(actual: Array, expected: Array) -> float:
    """The first error that is over its limit, or else 0."""
    if (total := relative_error(actual, expected)) > _ERROR:
        return total
    if (worst := max(map(relative_error, actual, expected))) > _RUN_ERROR:
        return worst
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
    typical = np.sqrt(np.mean(np.square(sizes))) or 1
    worst = float((errors / np.maximum(sizes, typical)).max())
    return worst if worst > _ROW_ERROR else 0.0
