"""Builds the variants of a whole program, and checks and times them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any

from accc.driver.tuning import building, candidates
from accc.driver.tuning.bench import BUILD_SECONDS, run_limit, write_program
from accc.driver.tuning.workers import CutShort, Workers, workers_with_scratch
from accc.passes.looptree.configure import Tunable, Variants
from accc.targets import Target
from accc.tuning.in_place import Timing

# Of the time left, for each build of a batch but the first. A slow one leaves time for the next.
_BUILD_SHARE = 0.6
# Rounding errors grow from layer to layer.
_TOLERANCES = 10


class ProgramBench:
    """The first program to run is the reference."""

    def __init__(
        self, target: Target[Any], tunable: Tunable, variants: Variants, workers: Workers
    ) -> None:
        self._job, self._workers = (target, variants.passes, variants.key), workers
        self._source = workers.scratch / "program"
        write_program(variants.module, variants.weights, self._source)
        rounding = candidates.ROUNDING.get(variants.format, 0)
        self._tolerance = _TOLERANCES * max(tunable.tolerance, rounding)
        self._run_limit: float | None = None  # known once there is a reference

    def measure(
        self, batch: Sequence[Mapping[int, Any]], deadline: float
    ) -> Iterator[tuple[int, Timing | str]]:
        """A program is given by its ops' notes, and comes back as its position."""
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
    target: Target[Any], tunable: Tunable, variants: Variants
) -> Iterator[ProgramBench]:
    with workers_with_scratch() as workers:
        yield ProgramBench(target, tunable, variants, workers)
