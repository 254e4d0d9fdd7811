"""Builds whole programs that differ in their layers' kinds of kernel, and checks and times them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from accc.dialects.weights import Weights
from accc.driver.tuning import building, candidates
from accc.driver.tuning.bench import BUILD_SECONDS, run_limit, write_program
from accc.driver.tuning.configure import ConfigurePass
from accc.driver.tuning.in_place import Timing
from accc.driver.tuning.workers import CutShort, Workers, workers_with_scratch

# Of the time left, for each build of a batch but the first. A slow one leaves time for the next.
_BUILD_SHARE = 0.6
# Rounding errors grow from layer to layer.
_TOLERANCES = 10


class ProgramBench:
    """`passes` finish the stage of the program in `source`. The first to run is the reference."""

    def __init__(
        self, configure: ConfigurePass, passes: Sequence[ModulePass], source: Path, workers: Workers
    ) -> None:
        self._job, self._source, self._workers = (configure.target, passes), source, workers
        rounding = candidates.ROUNDING.get(configure.target.settings["precision"], 0)
        self._tolerance = _TOLERANCES * max(configure.tunable.tolerance, rounding)
        self._run_limit: float | None = None  # known once there is a reference

    def measure(
        self, batch: Sequence[Mapping[int, Any]], deadline: float
    ) -> Iterator[tuple[int, Timing | str]]:
        """A program is given by its nests' sparsity notes, and comes back as its position."""
        self._workers.runner.start()
        early = deadline - (1 - _BUILD_SHARE) * (deadline - time.monotonic())
        job = building.build_program, *self._job, self._source
        builds = [
            self._workers.build(inf, early if position else deadline, *job, notes)
            for position, notes in enumerate(batch)
        ]
        for position, build in enumerate(builds):
            try:
                yield position, self._workers.outcome(build, lambda x: self._time(x, deadline))
            except CutShort:
                continue

    def _time(self, folder: Path, deadline: float) -> Timing | str:
        start, limit = time.monotonic(), self._run_limit or 10 * BUILD_SECONDS
        job = self._source, folder, self._tolerance, self._run_limit is None
        outcome = self._workers.run(limit, deadline, candidates.check_and_time_program, *job)
        self._run_limit = self._run_limit or run_limit(time.monotonic() - start)
        return outcome


@contextmanager
def open_programs(
    configure: ConfigurePass, passes: Sequence[ModulePass], module: ModuleOp, weights: Weights
) -> Iterator[ProgramBench]:
    with workers_with_scratch() as workers:
        write_program(module, weights, source := workers.scratch / "program")
        yield ProgramBench(configure, passes, source, workers)
