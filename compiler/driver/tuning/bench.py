"""Builds candidates side by side, and checks and times them one at a time, in other processes."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from accc.dialects import looptree as lt
from accc.dialects import nn, program
from accc.dialects.text import to_text
from accc.dialects.weights import Weights
from accc.driver.tuning import candidates
from accc.driver.tuning.configure import Tunable
from accc.runtime import artifact
from accc.runtime.errors import Error
from accc.targets import Target
from accc.tuning.isolation import Isolated, Lost, TimedOut
from accc.tuning.space import Config

BUILD_SECONDS = 120.0
# A candidate hangs if it takes this long, and ten times what the reference took, to run.
RUN_SECONDS = 15.0
# What is built by the deadline may still be timed for this long.
_GRACE_SECONDS = 2.0
_MAX_BUILDERS = 32


class _CutShort(Exception):
    """The deadline came first, which says nothing about the candidate."""


def isolate(nest: lt.NestOp) -> ModuleOp:
    """A program of one nest. What it reads are its inputs, unless they are weights."""
    block, values = Block(), dict[SSAValue, SSAValue]()
    for source in nest.sources:
        if isinstance(source.owner, nn.WeightOp):
            block.add_op(source.owner.clone(values))
        else:
            values[source] = block.insert_arg(source.type, len(block.args))
    copy = nest.clone(values)
    block.add_ops([copy, ReturnOp(*copy.results)])
    module = ModuleOp([FuncOp("main", (block.arg_types, copy.result_types), Region(block))])
    module.attributes[program.WEIGHTS] = program.to_attribute(artifact.WEIGHTS)
    return module


def write_layer(nest: lt.NestOp, weights: Weights, folder: Path) -> None:
    """Write what `candidates.build` starts from."""
    module = isolate(nest)
    try:
        folder.mkdir()
        (folder / candidates.IR).write_text(to_text(module), "utf-8")
        artifact.write_weights(folder / artifact.WEIGHTS, weights.used_by(module))
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error}; set TMPDIR to another folder") from error


class Bench:
    """Measures configurations of some untiled nests. `batch` of them keep all builders busy."""

    def __init__(
        self,
        target: Target,
        tunable: Tunable,
        nests: Sequence[lt.NestOp],
        weights: Weights,
        scratch: Path,
    ) -> None:
        self._target, self._tunable, self._nests, self._weights = target, tunable, nests, weights
        self._scratch, self._numbers = scratch, itertools.count()
        allowed = getattr(os, "sched_getaffinity", None)
        cores = min(len(allowed(0)) if allowed else os.cpu_count() or 1, _MAX_BUILDERS)
        self.batch, self.cut_short = 2 * cores, False
        self._runner, self._builders = Isolated(), [Isolated() for _ in range(cores)]
        self._idle: SimpleQueue[Isolated] = SimpleQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._threads = ThreadPoolExecutor(cores)
        self._references: dict[int, Future[Path]] = {}
        self._run_limits: dict[int, float] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in (self._runner, *self._builders):
            worker.close()
        self._threads.shutdown()

    def measure(
        self, batch: Sequence[tuple[int, Config]], deadline: float = float("inf")
    ) -> Iterator[tuple[int, float | str]]:
        """Each candidate's position in the batch, with its seconds or with why it failed."""
        self._runner.start()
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
            except _CutShort:
                self.cut_short = True

    def _layer(self, layer: int) -> Path:
        return self._scratch / f"layer_{layer}"

    def _submit(self, layer: int, config: Config | None, deadline: float) -> Future[Path]:
        folder = self._scratch / f"candidate_{next(self._numbers)}"

        def build() -> Path:
            builder = self._idle.get()
            try:
                with _limited(BUILD_SECONDS, deadline) as seconds:
                    job = self._target, self._layer(layer), config and dict(config), folder
                    builder.call(seconds, candidates.build, *job)
            finally:
                self._idle.put(builder)
            return folder

        return self._threads.submit(build)

    def _record_reference(self, layer: int, deadline: float) -> None:
        if layer in self._run_limits:
            return
        try:
            folder = self._references[layer].result()
            with _limited(10 * BUILD_SECONDS, deadline) as seconds:
                took = self._runner.call(seconds, candidates.record, self._layer(layer), folder)
        except Lost as error:
            raise Error(
                f"cannot tune {program.describe(self._nests[layer])}: its reference kernel "
                f"failed: {error}"
            ) from error
        shutil.rmtree(folder, ignore_errors=True)
        self._run_limits[layer] = max(RUN_SECONDS, 10 * took)

    def _time(self, layer: int, build: Future[Path], deadline: float) -> float | str:
        try:
            folder = build.result()
        except (Lost, Error) as error:
            # Without a device the reference cannot be run either, and that has been tried.
            return _reason("building it failed", error)
        try:
            with _limited(self._run_limits[layer], deadline) as seconds:
                job = self._layer(layer), folder, self._tunable.tolerance
                outcome = self._runner.call(seconds, candidates.check_and_time, *job)
        except (Lost, Error) as error:
            outcome = _reason("running it failed", error)
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(outcome, str):
            self._runner.stop()  # a wrong kernel may have damaged the process, or its device
        return outcome


def _reason(what: str, error: Exception) -> str:
    return f"{what}: {' '.join(str(error).split())[:200]}"


@contextmanager
def _limited(seconds: float, deadline: float) -> Iterator[float]:
    """The time that a call may take."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise _CutShort
    try:
        yield min(seconds, left)
    except TimedOut:
        if left < seconds:
            raise _CutShort from None
        raise


@contextmanager
def open_bench(
    target: Target, tunable: Tunable, nests: Sequence[lt.NestOp], weights: Weights
) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="accc-tune-", ignore_cleanup_errors=True) as scratch:
        bench = Bench(target, tunable, nests, weights, Path(scratch))
        try:
            yield bench
        finally:
            bench.close()
