"""Checks a program with state over several runs, in which the model gets its own outputs back."""

from pathlib import Path

import numpy as np

from accc.frontend.binding import Binding
from accc.frontend.onnx.file import Model
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.drawing import Drawer
from accc.runtime import Error, StatefulSession
from accc.runtime.artifact import read_manifest
from accc.runtime.deviation import relative_error
from accc.tools import tolerances
from accc.tools.check import Comparison, Verdict
from accc.tools.folders import Steps, fixed_inputs
from accc.tools.reference import reference_runner

_RUNS = 3


def check_state(
    folder: Path, session: StatefulSession, model: Model, seed: int, tolerance: float | None
) -> Verdict:
    """From an empty state; for a cache, also from one that the last run fills."""
    manifest = read_manifest(folder)
    steps, fixed = Steps(manifest, session), fixed_inputs(manifest)
    shapes = {x.name: x.shape for x in session.get_inputs() if x.name not in steps.axes}
    shapes |= {name: x.shape for name, x in steps.state().items() if name not in steps.axes}
    held = {name: x.flat[0] if name in steps.axes else x for name, x in fixed.items()}
    names = [spec["name"] for spec in manifest["outputs"]]
    try:
        binding = Binding(manifest["dims"], held, steps.pairs, session.capacity)
        module, weights = import_onnx(model, shapes, names, binding)
    except Error as error:
        raise Error(f"the model is not the one that was compiled: {error}") from error
    drawer, returned = Drawer(module, weights), [spec.name for spec in session.get_outputs()]
    inputs = [*(spec.name for spec in session.get_inputs()), *steps.pairs, *fixed]
    reference = reference_runner(model, inputs, names)
    runs = min(_RUNS, session.capacity // steps.tokens) if steps.tokens else _RUNS
    feeds, errors, alive, state = [], dict.fromkeys(names, 0.0), set[str](), steps.state()
    for turn in range(runs + bool(steps.tokens)):
        if turn == runs:
            length = session.capacity - steps.tokens
            for name in state.keys() & steps.axes.keys():
                axis = steps.axes[name]
                state[name] = state[name].take(np.arange(length), axis, mode="wrap")
            session.reset(state)
        feeds.append(feed := steps.feed(drawer.draw(seed, turn)))
        expected = dict(zip(names, reference(feed | steps.fixed() | state), strict=True))
        actual = dict(zip(returned, session.run(None, feed), strict=True))
        actual |= {steps.pairs[name]: x for name, x in session.get_state().items()}
        state = {name: expected[output] for name, output in steps.pairs.items()}
        for name, x in expected.items():
            errors[name] = max(errors[name], relative_error(actual[name], x))
            alive.update([name] if np.nan_to_num(x.astype(np.float64)).any() else [])
    if tolerance is None:
        tolerance = max(
            tolerances.of_floats(manifest, module), tolerances.of_formats(manifest) or 0
        )
    return Verdict(feeds, Comparison(errors, tolerance), [x for x in names if x not in alive])
