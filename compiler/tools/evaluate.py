"""Runs a compiled folder and its float model on a data file, and compares them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from accc.backends.backend import backend_of
from accc.driver.workers import Paths, Workers
from accc.driver.workers.local import LocalWorkers
from accc.frontend.onnx.file import read_model
from accc.runtime import Session, load
from accc.runtime.artifact import REPORT, Artifact, TensorSpec, read_manifest
from accc.runtime.data import Choice, Data, first, read_data, samples_per_run
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.tools.folders import as_compiled, only_program
from accc.tools.metrics import (
    Figures,
    Metric,
    Tallies,
    apply_metric,
    joined,
    load_metric,
    summarise,
    tally,
)
from accc.tools.reference import reference_runner

_TASK_SAMPLES = 500
_BATCH_BYTES = 64 << 20
# Below this many multiply-accumulates in all, starting workers takes longer than the work.
_WORTH_WORKERS = 1_000_000_000


@dataclass(frozen=True)
class Scored:
    """`outputs` and `expected` are kept only for a user's metric."""

    tallies: Tallies
    outputs: Sequence[Array] = ()
    expected: Sequence[Array] = ()

    @staticmethod
    def joined(parts: Sequence["Scored"]) -> "Scored":
        return Scored(
            joined([part.tallies for part in parts]),
            [np.concatenate(x) for x in zip(*(part.outputs for part in parts), strict=True)],
            [np.concatenate(x) for x in zip(*(part.expected for part in parts), strict=True)],
        )


def specs_of(manifest: Mapping[str, Any], key: str) -> list[TensorSpec]:
    return [TensorSpec.from_json(spec) for spec in manifest[key]]


def read_samples(manifest: Mapping[str, Any], path: str | os.PathLike[str], choice: Choice) -> Data:
    return read_data(path, specs_of(manifest, "inputs"), choice, manifest.get("defaults"))


def evaluate(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | Data,
    *,
    limit: int | None = None,
    metric: str | Metric | None = None,
    workers: Workers | None = None,
    step: Callable[[str], None] = lambda _: None,
) -> Figures:
    """The figures of `accc eval`. Without `workers`, all runs in the calling process."""
    artifact = Artifact(only_program(Path(folder), "accc eval"))
    if not isinstance(data, Data):
        data = read_samples(artifact.manifest, data, first(limit))
    function = load_metric(metric) if isinstance(metric, str) else metric
    read_model(model)  # a bad path is better refused here than by a worker
    files, keep = {"folder": Path(folder), "model": Path(model)}, function is not None
    if workers is None or not _worth_sharing(artifact, len(data), workers):
        step(f"run {len(data):,} samples")
        return figures_of(_run(files, (data, keep)), data.labels, function)
    run = run_size(artifact.manifest, data)
    rounds = ceil_div(len(data), workers.count * _TASK_SAMPLES)
    size = ceil_div(len(data), workers.count * rounds * run) * run
    tasks = [(part, keep) for part in data.batches(size)]
    parts: dict[int, Scored] = {}
    step(f"run {len(data):,} samples")
    for index, part in workers.map(_run, tasks, files):
        parts[index] = part
        step(f"run {len(data):,} samples: {len(parts)} of {len(tasks)} parts are done")
    return figures_of(Scored.joined([parts[i] for i in sorted(parts)]), data.labels, function)


def score(
    outputs: Sequence[Array], expected: Sequence[Array], labels: Array | None, keep: bool
) -> Scored:
    """With `keep`, the labels are for the user's metric alone, and may mean anything."""
    if not keep:
        return Scored(tally(outputs, expected, labels))
    return Scored(tally(outputs, expected, None), outputs, expected)


def figures_of(
    scored: Scored, labels: Array | None, metric: Metric | None, intervals: bool = True
) -> Figures:
    if metric is None:
        return summarise(scored.tallies)
    outputs, expected = scored.outputs, scored.expected
    try:
        figures = summarise(tally(outputs, expected, labels))
    except Error:  # the labels are no class numbers
        figures = summarise(scored.tallies)
    return figures | apply_metric(metric, outputs, expected, labels, intervals)


def by_sample(runs: Array, size: int, count: int) -> Array:
    """One output of several runs of `size` samples, as one entry for each of `count` samples.

    An output that has no axis of samples stands for each sample of its run.
    """
    if runs.ndim > 1 and runs.shape[1] == size:
        return runs.reshape(len(runs) * size, *runs.shape[2:])[:count]
    if size > 1 and runs.ndim > 2 and runs.shape[1] % size == 0:  # samples merged with positions
        return runs.reshape(len(runs) * size, -1, *runs.shape[2:])[:count]
    return np.repeat(runs, size, 0)[:count]


def run_size(manifest: Mapping[str, Any], data: Data) -> int:
    shapes = {name: x.shape[1:] for name, x in data.inputs.items()}
    return samples_per_run(specs_of(manifest, "inputs"), shapes)


def _worth_sharing(artifact: Artifact, samples: int, workers: Workers) -> bool:
    if not isinstance(workers, LocalWorkers):
        return True
    work = artifact.json(REPORT).get("macs", 0) * samples
    return work >= _WORTH_WORKERS and not backend_of(artifact.manifest["backend"]).fills_machine


def _run(files: Paths, task: tuple[Data, bool]) -> Scored:
    data, keep = task
    session, manifest = load(files["folder"]), read_manifest(files["folder"])
    inputs, outputs = session.get_inputs(), session.get_outputs()
    model = as_compiled(files["model"], manifest)
    reference = reference_runner(model, list(data.inputs), [s.name for s in outputs])
    size = run_size(manifest, data)
    runs = max(_BATCH_BYTES // sum(spec.nbytes for spec in inputs + outputs), 1)
    parts = []
    for batch in data.batches(min(runs, _TASK_SAMPLES) * size):
        feeds = list(batch.feeds(inputs))
        expected = [np.stack(x) for x in zip(*map(reference, feeds), strict=True)]
        for spec, x in zip(outputs, expected, strict=True):
            if x.shape[1:] != spec.shape:
                raise Error(
                    f"the model's output {spec.name!r} has shape {list(x.shape[1:])}, and the "
                    f"program's {list(spec.shape)}; is it the model that was compiled?"
                )
        ours, theirs = (
            [by_sample(x, size, len(batch)) for x in side]
            for side in (_results(session, feeds), expected)
        )
        parts.append(score(ours, theirs, batch.labels, keep))
    return Scored.joined(parts)


def _results(session: Session, feeds: Sequence[Mapping[str, Array]]) -> list[Array]:
    """Each output, with a leading axis of runs. Simulators are fastest on many runs at once."""
    stacks = [np.stack([feed[spec.name] for feed in feeds]) for spec in session.get_inputs()]
    pairs = zip(session.get_outputs(), session.run_each(stacks, len(feeds)), strict=True)
    return [x if spec.nbytes else np.empty((len(x), *spec.shape), x.dtype) for spec, x in pairs]
