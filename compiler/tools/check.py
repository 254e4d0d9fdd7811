"""Decides whether a compiled program computes a model.

With integer formats there are two questions. Does the program compute exactly what the model gives
in those formats? And how much do the formats lose, against onnxruntime?
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf, prod
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import PassFailedException

from accc.backends.backend import Options, pipeline_for
from accc.dialects import nn, program
from accc.dialects.nn.evaluation import Evaluator, Override, work_of
from accc.dialects.weights import Weights
from accc.frontend.onnx.file import Model, read_model
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.drawing import Drawer, is_mask
from accc.runtime import Error, Session
from accc.runtime.artifact import REPORT, Artifact, TensorSpec
from accc.runtime.deviation import relative_error
from accc.runtime.formats import FLOATS, Array, numpy_type
from accc.runtime.integers import ceil_div
from accc.targets import Target, load_target
from accc.targets.numerics import weights_entry
from accc.tools import tolerances
from accc.tools.folders import as_compiled
from accc.tools.reference import NoReference, Runner, float64_runner, reference_runner

Feed = dict[str, Array]

# Runs are added while their work stays within this, up to the number that covers every index.
_WORK, _USUAL_RUNS, _MOST_RUNS, _MASKED_RUNS = 400_000_000, 3, 32, 3
# What to make of normal floats, in this order, until the model's outputs are numbers.
_SHAPINGS = (
    lambda x: x,
    lambda x: np.abs(np.tanh(x)),
    lambda x: np.abs(x) + 1,
    lambda x: x * 100,
    lambda x: np.abs(x) * 100,
    lambda x: x / 100,
)
# ONNX's evaluator is asked only while its work stays within this.
_FLOAT64_WORK = 5_000_000_000


@dataclass(frozen=True)
class Comparison:
    """The relative error of each output."""

    errors: Mapping[str, float]
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


@dataclass
class Verdict:
    """`model` is against the `reference`, and `formats` against the model in the folder's formats.

    `vacuous` are the outputs that were never anything but zero or NaN.
    """

    feeds: Sequence[Feed]
    model: Comparison
    vacuous: Sequence[str]
    reference: str = "onnxruntime"
    formats: Comparison | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return self.model.passed and (self.formats is None or self.formats.passed)

    @property
    def passed(self) -> bool:
        return self.agrees and not self.vacuous


class Check:
    def __init__(self, folder: Path, session: Session, model: Model) -> None:
        self._artifact, self._session = Artifact(folder), session
        self._manifest = manifest = self._artifact.manifest
        self._model = model = as_compiled(model, manifest)
        self._names = [spec.name for spec in session.get_outputs()]
        specs = map(TensorSpec.from_json, manifest.get("empty", ()))
        self._empty = {
            x.name: np.empty(x.shape, numpy_type(x.dtype))
            for x in specs
            if x.name not in self._names
        }
        self._inputs = [*(spec.name for spec in session.get_inputs()), *self._empty]
        self._reference = reference_runner(model, self._inputs, self._names)
        shapes = {spec.name: spec.shape for spec in session.get_inputs()}
        whole = self._names == [output.name for output in read_model(model)[0].graph.output]
        shapes |= {name: x.shape for name, x in self._empty.items()}
        try:
            self._module, self._weights = import_onnx(model, shapes, None if whole else self._names)
        except Error as error:
            raise Error(f"the model is not the one that was compiled: {error}") from error
        self.defaults = program.note(program.main_function(self._module), program.DEFAULTS) or {}

    def run(
        self, given: Feed, seed: int, tolerance: float | None, target: str | None = None
    ) -> Verdict:
        """On the `given` inputs, or else on seeded ones. `tolerance` replaces that of `model`."""
        if given:
            actual = [self._session.run(None, given)]  # it checks them, so it goes first
            specs = self._session.get_inputs()
            feeds = [{x.name: given[x.name].astype(numpy_type(x.dtype)) for x in specs}]
            expected = [self._reference(feeds[0] | self._empty)]
        else:
            feeds, expected = self._drawn(seed)
            actual = [self._session.run(None, feed) for feed in feeds]
        floats = tolerances.of_floats(self._manifest, self._module)
        loss = tolerances.of_formats(self._manifest)
        bound = max(floats, loss or 0) if tolerance is None else tolerance
        complete = [feed | self._empty for feed in feeds]
        verdict = Verdict(
            complete, self._compared(actual, expected, bound), self._vacuous(expected)
        )
        if loss is not None:
            self._compare_formats(verdict, actual, floats, target)
        if not verdict.model.passed and tolerance is None:
            pieces = self._pieces(feeds)
            bound = tolerances.with_ties(floats, self._module, self._weights, pieces)
            verdict.model = replace(verdict.model, tolerance=max(bound, loss or 0))
        if not verdict.model.passed and loss is None:
            self._ask_float64(verdict, actual)
        return verdict

    def _compared(
        self, actual: Sequence[Sequence[Array]], expected: Sequence[Sequence[Array]], bound: float
    ) -> Comparison:
        pairs = zip(_by_output(actual), _by_output(expected), strict=True)
        errors = {
            name: relative_error(*pair) for name, pair in zip(self._names, pairs, strict=True)
        }
        return Comparison(errors, bound)

    def _drawn(self, seed: int) -> tuple[list[Feed], list[list[Array]]]:
        drawer = Drawer(self._module, self._weights)
        turns = (ceil_div(drawer.limits.get(x.name, 1), prod(x.shape)) for x in drawer.specs)
        wanted = min(max(_USUAL_RUNS, *turns, 0), _MOST_RUNS)
        least = _MASKED_RUNS if any(map(is_mask, drawer.specs)) else 1
        count = max(min(wanted, _WORK // max(work_of(self._module), 1)), least)
        seen = self._manifest.get("calibration", {})
        # Scales suit only inputs like those from which they came.
        shapings = _SHAPINGS[:1] if "inputs" in seen else _SHAPINGS
        like = {} if seen.get("guessed") else seen.get("inputs", {})
        best: tuple[float, list[Feed], list[list[Array]]] = (-1.0, [], [])
        for shaping in shapings:
            feeds = [self._shaped(drawer.draw(seed, i), shaping, like) for i in range(count)]
            expected = [self._reference(feed | self._empty) for feed in feeds]
            outputs = [x.astype(np.float64) for x in _by_output(expected) if x.size]
            share = min((float(1 - np.isnan(x).mean()) for x in outputs), default=1.0)
            score = share + (not self._vacuous(expected))
            best = max(best, (score, feeds, expected), key=lambda x: x[0])
            if score == 2:
                break
        return best[1:]

    def _shaped(self, feed: Feed, shaping: Any, like: Mapping[str, Any]) -> Feed:
        shaped = {}
        for spec in self._session.get_inputs():
            x = feed.get(spec.name, np.zeros(spec.shape))
            if spec.dtype in FLOATS and not is_mask(spec):
                x = shaping(x.astype(np.float64))
                if seen := like.get(spec.name):
                    x = np.clip(x * seen["deviation"] + seen["mean"], seen["low"], seen["high"])
            shaped[spec.name] = np.asarray(x).astype(numpy_type(spec.dtype))
        return shaped

    def _vacuous(self, expected: Sequence[Sequence[Array]]) -> list[str]:
        """An output that the model holds constant is what it is."""
        returned = program.returned(program.main_block(self._module))
        return [
            name
            for name, x, value in zip(self._names, _by_output(expected), returned, strict=True)
            if not isinstance(value.owner, nn.WeightOp)
            and not np.any(np.isfinite(wide := x.astype(np.float64)) & (wide != 0))
        ]

    def _pieces(self, feeds: Sequence[Feed]) -> list[list[Array]]:
        """The inputs of each run of the compiled batch."""
        shapes = {spec.name: spec.shape for spec in self._session.get_inputs()}
        names = program.note(program.main_function(self._module), program.INPUTS)
        pieces = []
        for feed in feeds:
            stacks = [feed[name].reshape(-1, *shapes[name]) for name in names]
            count = max(map(len, stacks), default=1)
            pieces += [[x[i % len(x), ...] for x in stacks] for i in range(count)]
        return pieces

    def _compare_formats(
        self, verdict: Verdict, actual: Sequence[Sequence[Array]], floats: float, target: str | None
    ) -> None:
        try:
            module, weights, calls = self._in_formats(target)
        except Error as error:
            verdict.notes.append(f"only the loss is compared, not the exact results: {error}")
            return
        except PassFailedException as error:
            verdict.notes.append(f"the program's formats do not fit this model: {error}")
            verdict.formats = Comparison(dict.fromkeys(self._names, inf), floats)
            return
        pieces = self._pieces(verdict.feeds)
        expected = list(map(Evaluator(module, weights, calls).outputs, pieces))
        # Zeros stand in for an output without elements.
        ends = [None if spec.nbytes else 0 for spec in self._session.get_outputs()]
        flat = (
            [[x.ravel()[:end] for x, end in zip(run, ends, strict=True)] for run in side]
            for side in (actual, expected)
        )
        verdict.formats = self._compared(next(flat), next(flat), floats)
        if not verdict.formats.passed:
            bound = tolerances.with_ties(floats, module, weights, pieces, calls)
            verdict.formats = replace(verdict.formats, tolerance=bound)

    def _in_formats(self, named: str | None) -> tuple[ModuleOp, Weights, Override]:
        """The model as the folder's formats say it should be computed, with no schedule."""
        calibration, settings = self._manifest.get("calibration", {}), self._manifest["target"]
        if calibration.get("compensated"):
            raise Error("its weights were rounded to suit the calibration data")
        only_weights = settings.get("format", "float32") in FLOATS and not settings.get("formats")
        if "formats" not in calibration and not (only_weights and weights_entry(settings)):
            raise Error("the folder does not record its formats; compile the model again")
        nodes = {name for layer in self._artifact.json(REPORT)["layers"] for name in layer["nodes"]}
        if nodes and nodes.isdisjoint(program.node_names(*self._module.walk())):
            raise Error("the folder was compiled from another form of the model")
        target = Target.from_description(self._manifest["target"], "the manifest")
        target = replace(target, code=load_target(named).code) if named else target
        pipeline = pipeline_for(target, Options())
        module, weights = program.copy(self._module), self._weights.copy()
        module.attributes[program.CALIBRATION] = program.to_attribute(calibration)
        pipeline.round(module, target, weights)
        return module, weights, pipeline.calls(True)

    def _ask_float64(self, verdict: Verdict, actual: Sequence[Sequence[Array]]) -> None:
        """onnxruntime approximates some functions, so the program may be the nearer of the two."""
        if work_of(self._module) * len(self._pieces(verdict.feeds)) > _FLOAT64_WORK:
            return
        with suppress(NoReference):
            exact: Runner = float64_runner(self._model, self._inputs, self._names)
            second = self._compared(
                actual, list(map(exact, verdict.feeds)), verdict.model.tolerance
            )
            if second.passed:
                worst = max(verdict.model.errors.values())
                verdict.notes.append(f"onnxruntime is itself off here, by {worst:.2e}")
                verdict.model, verdict.reference = second, "the model in float64"


def _by_output(runs: Sequence[Sequence[Array]]) -> list[Array]:
    """Each output of all runs. They have equal shapes, or else are flat."""
    return [np.concatenate([np.atleast_1d(x) for x in each]) for each in zip(*runs, strict=True)]
