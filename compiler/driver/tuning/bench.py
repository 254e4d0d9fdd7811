"""Builds candidates side by side, and checks and times them one at a time, in other processes."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.text import to_text
from accc.dialects.weights import Weights
from accc.driver.tuning import building, candidates
from accc.driver.tuning.workers import CutShort, Workers, workers_with_scratch
from accc.passes.looptree.configure import Tunable
from accc.runtime import artifact
from accc.runtime.errors import Error
from accc.runtime.processes import Lost
from accc.targets import Target
from accc.tuning.space import Config

BUILD_SECONDS = 120.0
# A candidate hangs if it takes this long, and ten times what the reference took, to run.
RUN_SECONDS = 15.0
# What is built by the deadline may still be timed for this long.
_GRACE_SECONDS = 2.0


def run_limit(reference_seconds: float) -> float:
    return max(RUN_SECONDS, 10 * reference_seconds)


def isolate(nest: lt.NestOp) -> ModuleOp:
    """A program of one nest. What it reads are its inputs, unless they are weights."""
    block, values = Block(), dict[SSAValue, SSAValue]()
    for source in nest.sources:
        if isinstance(source.owner, nn.WeightOp | nn.DequantizeOp):
            parts = [x.owner for x in source.owner.operands if isinstance(x.owner, nn.WeightOp)]
            block.add_ops([op.clone(values) for op in (*parts, source.owner)])
        else:
            values[source] = block.insert_arg(source.type, len(block.args))
    copy = nest.clone(values)
    block.add_ops([copy, ReturnOp(*copy.results)])
    module = ModuleOp([FuncOp("main", (block.arg_types, copy.result_types), Region(block))])
    module.attributes[program.WEIGHTS] = program.to_attribute(artifact.WEIGHTS)
    return module


def write_layer(nest: lt.NestOp, weights: Weights, folder: Path) -> None:
    write_program(isolate(nest), weights, folder)


def write_program(module: ModuleOp, weights: Weights, folder: Path) -> None:
    """Write what `building` starts from."""
    try:
        folder.mkdir()
        (folder / building.IR).write_text(to_text(module), "utf-8")
        artifact.write_weights(folder / artifact.WEIGHTS, weights.used_by(module))
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error}; set TMPDIR to another folder") from error


class Bench:
    """Measures configurations of some untiled nests. `batch` of them keep all builders busy."""

    def __init__(
        self,
        target: Target[Any],
        tunable: Tunable,
        nests: Sequence[lt.NestOp],
        weights: Weights,
        workers: Workers,
    ) -> None:
        self._target, self._tunable, self._nests, self._weights = target, tunable, nests, weights
        self._workers = workers
        self.batch, self.cut_short = 2 * workers.cores, False
        self._references: dict[int, Future[Path]] = {}
        self._run_limits: dict[int, float] = {}

    def measure(
        self, batch: Sequence[tuple[int, Config]], deadline: float = float("inf")
    ) -> Iterator[tuple[int, float | str]]:
        """Each candidate's position in the batch, with its seconds or with why it failed."""
        self._workers.runner.start()
        builds = {}
        for position, (layer, config) in enumerate(batch):
            if layer not in self._references:
                write_layer(self._nests[layer], self._weights, self._layer(layer))
                self._references[layer] = self._submit(layer, self._tunable.reference, deadline)
            builds[self._submit(layer, config, deadline)] = position
        if self._tunable.compiled_at_run:
            wait([*builds, *self._references.values()])
        for build in as_completed(builds):
            try:
                layer = batch[builds[build]][0]
                self._record_reference(layer, deadline + _GRACE_SECONDS)
                yield builds[build], self._time(layer, build, deadline + _GRACE_SECONDS)
            except CutShort:
                self.cut_short = True

    def _layer(self, layer: int) -> Path:
        return self._workers.scratch / f"layer_{layer}"

    def _submit(self, layer: int, config: Config | None, deadline: float) -> Future[Path]:
        job = self._target, self._layer(layer), config and dict(config)
        return self._workers.build(BUILD_SECONDS, deadline, building.build_layer, *job)

    def _record_reference(self, layer: int, deadline: float) -> None:
        if layer in self._run_limits:
            return
        try:
            folder = self._references[layer].result()
            job = candidates.record, self._layer(layer), folder
            took = self._workers.run(10 * BUILD_SECONDS, deadline, *job)
        except Lost as error:
            raise Error(
                f"cannot tune {program.describe(self._nests[layer])}: its reference kernel "
                f"failed: {error}"
            ) from error
        shutil.rmtree(folder, ignore_errors=True)
        self._run_limits[layer] = run_limit(took)

    def _time(self, layer: int, build: Future[Path], deadline: float) -> float | str:
        def run(folder: Path) -> float | str:
            job = candidates.check_and_time, self._layer(layer), folder, self._tunable.tolerance
            return self._workers.run(self._run_limits[layer], deadline, *job)

        return self._workers.outcome(build, run)


@contextmanager
def open_bench(
    target: Target[Any], tunable: Tunable, nests: Sequence[lt.NestOp], weights: Weights
) -> Iterator[Bench]:
    with workers_with_scratch() as workers:
        yield Bench(target, tunable, nests, weights, workers)
