"""Ranks a compiled program's tensors, searches for formats, and confirms them by compiling."""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from accc.backends.backend import PORTABLE_STAGE, Options, pipeline_for
from accc.dialects.attributes import shape_of
from accc.dialects.program import CALIBRATION, to_attribute
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.driver.compile import compile
from accc.driver.source import DEFAULT_TARGET
from accc.driver.workers import Workers
from accc.frontend.onnx.file import read_model
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.calibration import calibration_samples, observe
from accc.passes.nn.quantize.outliers import move_outliers
from accc.passes.nn.widen_float8 import WidenFloat8Pass
from accc.passes.npu.formats import float_passes
from accc.runtime.artifact import REPORT, Artifact
from accc.runtime.data import Data, first
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.targets import Target, load_target
from accc.targets.loader import SETTINGS
from accc.targets.npu.settings import NpuSettings
from accc.targets.numerics import NodeFormats, node_formats
from accc.targets.offload.settings import OffloadSettings
from accc.tools.diagnosis.design import Choice, Design, Proposal
from accc.tools.diagnosis.emulation import Formats, Graph, Trial
from accc.tools.diagnosis.npu import NpuDesign
from accc.tools.diagnosis.offload import OffloadDesign
from accc.tools.diagnosis.ranking import rank
from accc.tools.diagnosis.search import candidates, cheaper_roundings, first_that_passes
from accc.tools.evaluate import (
    by_sample,
    evaluate,
    figures_of,
    read_samples,
    run_size,
    score,
    specs_of,
)
from accc.tools.folders import as_compiled, fixed_inputs
from accc.tools.metrics import Figures, Metric

_LOG = logging.getLogger(__name__)

# Accuracy counts as restored within a point, a perplexity or a user's metric within a percent,
# and outputs without labels within this relative error.
_TOLERANCE, _UNLABELLED_ERROR = 0.01, 0.05
# The search sees few samples, on which a lucky accuracy says little; so it asks for these too.
_SEARCH_AGREEMENT, _SEARCH_ERROR = 0.98, 0.15
_NEAR = 1.1
_CONFIRMATIONS = 4
_HELD_OUT = 128
_IDENTITY = ("name", "backend", "accelerators")
# The least and most samples of a phase, and the work (about multiply-accumulates) that it may take.
_RANKING, _SEARCH = (2, 16, 1e9), (16, 200, 1.2e10)


@dataclass(frozen=True)
class Diagnosis:
    """`result` is plain data. `file` holds the proposed formats, where a compile reads a file."""

    result: dict[str, Any]
    file: NodeFormats | None


def takes_formats_file(folder: Path) -> bool:
    """Refuses a folder that cannot be diagnosed."""
    manifest = Artifact(folder).manifest
    settings = SETTINGS.get(manifest["backend"])
    if settings not in (NpuSettings, OffloadSettings):
        raise Error(
            f"--diagnose is for simulated accelerators, such as npu, vta, flexasr and hlscnn; "
            f"{folder} was compiled for {manifest['target']['name']!r}"
        )
    return settings is NpuSettings


def restored(figures: Figures) -> bool:
    if "metric" in figures:
        wanted = figures["reference_metric"]
        return abs(figures["metric"] - wanted) <= _TOLERANCE * abs(wanted)
    if "perplexity" in figures:
        return figures["perplexity"] <= figures["reference_perplexity"] * (1 + _TOLERANCE)
    if "accuracy" in figures:
        return figures["accuracy_change"] >= -_TOLERANCE
    return figures["relative_error"] <= _UNLABELLED_ERROR


def diagnose(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    *,
    calibrate: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    metric: Metric | None = None,
    workers: Workers | None = None,
    step: Callable[[str], None] = lambda _: None,
) -> Diagnosis:
    by_node, artifact = takes_formats_file(Path(folder)), Artifact(Path(folder))
    step("import")
    program = _Program(artifact.manifest, Path(model))
    graph, layers = program.graph(by_node), artifact.json(REPORT)["layers"]
    decided = artifact.manifest.get("calibration", {})
    # A proposal names every node, and the outliers of a node with a format are not moved.
    compiled = program.graph(by_node, decided) if "outliers" in decided else graph
    if any(not _describes(layer, compiled) for layer in layers if by_node and "formats" in layer):
        raise Error(f"{folder} was not compiled from {model} by this accc; compile it again")
    scored, calibration = _split(artifact.manifest, data, calibrate, limit)
    step("calibrate")

    def design_of(each: Graph) -> Design:
        seen = observe(each.module, each.weights, calibration.feeds(list(each.inputs.values())))
        return (NpuDesign if by_node else OffloadDesign)(
            each, seen, layers if each is compiled else [], program.target.describe()
        )

    design = design_of(graph)
    if not design.knobs():
        raise Error("the accelerator rounds no float tensor of this model: nothing to diagnose")

    step("rank the tensors")
    few = _Samples(graph, artifact.manifest, scored, _RANKING)
    current, own = design.current, few
    if compiled is not graph:
        current = design_of(compiled).current
        own = _Samples(compiled, artifact.manifest, scored, _RANKING)
    result = {"ranked_on": len(own.data), **rank(compiled, current, own.feeds)}
    result["together_error"] = own.figures(current, None, labelled=False)["relative_error"]
    step("measure how sensitive each tensor is")
    chain = candidates(design, few.feeds)
    many = _Samples(graph, artifact.manifest, scored, _SEARCH)

    search = _Search(design, few, many, metric, step, chain[-1].choice)
    index = first_that_passes(len(chain), lambda i: search.passes(chain[i].choice))
    choice = chain[index].choice
    for knob, spec in cheaper_roundings(choice):
        if search.passes(cheaper := {**choice, knob: spec}):
            choice = cheaper
    for attempt in range(1, _CONFIRMATIONS + 1):
        proposal = design.propose(choice, many.feeds[: 4 * len(few.feeds)])
        if not proposal.settings:
            figures = many.figures(design.formats(choice), metric)
            break
        step("compile and run the proposal")
        figures = program.evaluate(proposal, scored, calibration, metric, workers)
        hopeless = search.least_error is not None or choice is chain[-1].choice
        if restored(figures) or hopeless or attempt == _CONFIRMATIONS:
            break
        wanted = chain[index].loss / 2**attempt
        index = next((i for i, x in enumerate(chain) if x.loss < wanted), len(chain) - 1)
        choice = chain[index].choice
    result["proposal"] = {
        "formats": dict(proposal.formats),
        "settings": {} if proposal.file else dict(proposal.settings),
        "bits": _mean_bits(design, choice),
        "simulated": bool(proposal.settings),
        "restored": restored(figures),
        **figures,
    }
    return Diagnosis(result, proposal.file)


def _describes(layer: Mapping[str, Any], graph: Graph) -> bool:
    """Whether the tensor that a layer of the report names is one of the graph's."""
    tensors = [*graph.inputs, *(op.result for op in graph.ops)]
    number = layer["formats"]["tensor"]
    return bool(number < len(tensors) and prod(layer["shape"]) <= prod(shape_of(tensors[number])))


def _mean_bits(design: Design, choice: Choice) -> dict[str, float]:
    """The width of the average weight, and of the average activation."""
    sizes = {knob: sum(prod(shape_of(site.tensor)) for site in knob.sites) for knob in choice}
    return {
        name: sum(sizes[k] * choice[k].bits for k in choice if k.name == name)
        / sum(sizes[k] for k in choice if k.name == name)
        for name in dict.fromkeys(knob.name for knob in choice)
    }


def _split(
    manifest: Mapping[str, Any],
    path: str | os.PathLike[str],
    calibrate: str | os.PathLike[str] | None,
    limit: int | None,
) -> tuple[Data, Data]:
    """The samples to score, and those that give scales. None is ever both."""
    if calibrate is not None:
        scored = read_samples(manifest, path, first(limit))
        return scored, read_samples(manifest, calibrate, calibration_samples)

    def held_out(count: int) -> int:
        if count < 2:
            raise Error("--diagnose needs a second sample to take scales from, or --calibrate")
        return min(max(count // 4, 1), _HELD_OUT)

    last = read_samples(manifest, path, lambda count: np.arange(count - held_out(count), count))
    _LOG.info(
        f"the proposal takes its scales from the last {len(last)} samples, and is not "
        "scored on them; --calibrate gives others"
    )
    return read_samples(manifest, path, lambda count: first(limit)(count - len(last))), last


class _Samples:
    """As many samples as a phase can afford, drawn with a seed, and the float model's outputs."""

    def __init__(
        self, graph: Graph, manifest: Mapping[str, Any], data: Data, budget: tuple[int, int, float]
    ) -> None:
        self._graph, self._size = graph, run_size(manifest, data)
        least, most, work = budget
        count = min(max(int(work * self._size / max(graph.work, 1)), least), most)
        self.data = data.drawn(count)
        self.feeds = list(self.data.feeds(list(graph.inputs.values())))
        self._expected = self._outputs({})

    def _outputs(self, formats: Formats) -> list[Array]:
        trial, outputs = Trial(self._graph, formats), self._graph.outputs
        runs = [[values[x] for x in outputs] for values in map(trial.run, self.feeds)]
        return [by_sample(np.stack(x), self._size, len(self.data)) for x in zip(*runs, strict=True)]

    def figures(self, formats: Formats, metric: Metric | None, labelled: bool = True) -> Figures:
        labels = self.data.labels if labelled else None
        scored = score(self._outputs(formats), self._expected, labels, metric is not None)
        return figures_of(scored, labels, metric, intervals=False)


class _Search:
    """Judges choices on the float model.

    If not even the `widest` keeps the result, a choice passes by coming near its `least_error`.
    """

    def __init__(
        self,
        design: Design,
        few: _Samples,
        many: _Samples,
        metric: Metric | None,
        step: Callable[[str], None],
        widest: Choice,
    ) -> None:
        self._design, self._few, self._many = design, few, many
        self._metric, self._step = metric, step
        figures = many.figures(design.formats(widest), metric)
        self.least_error = None if self._is_good(figures) else figures["relative_error"]

    @staticmethod
    def _is_good(figures: Figures) -> bool:
        agrees = "perplexity" in figures or figures.get("agreement", 1) >= _SEARCH_AGREEMENT
        return restored(figures) and agrees and figures["relative_error"] <= _SEARCH_ERROR

    def passes(self, choice: Choice) -> bool:
        bits = _mean_bits(self._design, choice)
        self._step("try " + " and ".join(f"{n:.1f}-bit {name}" for name, n in bits.items()))
        formats = self._design.formats(choice)
        glimpse = self._few.figures(formats, None, labelled=False)["relative_error"]
        if glimpse > 2 * max(_SEARCH_ERROR, self.least_error or 0):
            return False
        figures = self._many.figures(formats, self._metric)
        if self.least_error is None:
            return self._is_good(figures)
        return figures["relative_error"] <= _NEAR * self.least_error


class _Program:
    """How a folder was compiled, so that it can be done again."""

    def __init__(self, manifest: Mapping[str, Any], model: Path) -> None:
        self._path, self._model = model, as_compiled(model, manifest)
        self._fixed = fixed_inputs(manifest)
        self.target = Target.from_description(manifest["target"], "the manifest")
        self._shapes = {s.name: s.shape for s in specs_of(manifest, "inputs") if s.shape}
        names = [spec.name for spec in specs_of(manifest, "outputs")]
        whole = names == [output.name for output in read_model(model)[0].graph.output]
        self._outputs = None if whole else names

    def graph(self, fused: bool, calibration: Mapping[str, Any] | None = None) -> Graph:
        """With the outliers moved as a `calibration` records."""
        module, weights = import_onnx(self._model, self._shapes, self._outputs)
        attach_weights(ctx := new_context(), weights)
        # Every target shares this stage, and a user's own may not be at hand.
        passes = pipeline_for(load_target(DEFAULT_TARGET), Options()).stages[PORTABLE_STAGE]
        for each in [
            *passes,
            WidenFloat8Pass(),
            *(float_passes(self.target.settings) if fused else ()),
        ]:
            each.apply(ctx, module)
        if calibration:
            module.attributes[CALIBRATION] = to_attribute(calibration)
            move_outliers(module, weights, node_formats(self.target.describe()), None)
        return Graph(module, weights)

    def evaluate(
        self,
        proposal: Proposal,
        data: Data,
        calibration: Data,
        metric: Metric | None,
        workers: Workers | None,
    ) -> Figures:
        # Neither a better schedule nor a sample trace changes any result.
        quick: dict[str, Any] = {
            key: 0 for key in ("effort", "trace_limit") if key in self.target.describe()
        }
        target = self.target.changed({**quick, **proposal.settings}, "the proposal")
        with tempfile.TemporaryDirectory(prefix="accc-") as scratch:
            described, scales, folder = (Path(scratch, x) for x in ("target.toml", "x.npz", "out"))
            # These keys decide which others a target has.
            head = {k: v for k, v in target.describe().items() if k in _IDENTITY}
            described.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in head.items()))
            calibration.save(scales)
            calibrated = pipeline_for(target, Options()).rounding is not None
            compile(
                self._path,
                folder,
                described,
                target.settings.as_dict(),
                self._shapes,
                outputs=self._outputs,
                calibrate=scales if calibrated else None,
                fixed=self._fixed,
            )
            return evaluate(folder, self._path, data, metric=metric, workers=workers)
