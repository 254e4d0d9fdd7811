"""The processes that build candidates side by side, and the one that runs them."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from accc.driver.workers.local import allowed_cores
from accc.runtime.errors import Error
from accc.runtime.processes import Isolated, Lost, TimedOut

T = TypeVar("T")

_MAX_BUILDERS = 32


class CutShort(Exception):
    """The deadline came first, which says nothing about the candidate."""


class Workers:
    """A call has hung after its `seconds`, and is cut short at its `deadline`."""

    def __init__(self, scratch: Path) -> None:
        self.cores = min(allowed_cores(), _MAX_BUILDERS)
        self.scratch, self._numbers = scratch, itertools.count()
        self.runner, self._builders = Isolated(), [Isolated() for _ in range(self.cores)]
        self._idle: SimpleQueue[Isolated] = SimpleQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._threads = ThreadPoolExecutor(self.cores)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in (self.runner, *self._builders):
            worker.close()
        self._threads.shutdown()

    def build(
        self, seconds: float, deadline: float, function: Callable[..., None], *arguments: Any
    ) -> Future[Path]:
        """The new folder that `function` fills, which it gets as a last argument."""
        folder = self.scratch / f"candidate_{next(self._numbers)}"

        def build() -> Path:
            builder = self._idle.get()
            try:
                with _limited(seconds, deadline) as left:
                    builder.call(left, function, *arguments, folder)
            finally:
                self._idle.put(builder)
            return folder

        return self._threads.submit(build)

    def run(
        self, seconds: float, deadline: float, function: Callable[..., T], *arguments: Any
    ) -> T:
        with _limited(seconds, deadline) as left:
            return self.runner.call(left, function, *arguments)

    def outcome(self, build: Future[Path], run: Callable[[Path], T | str]) -> T | str:
        """What `run` makes of a build's folder, which is then removed, or why either failed."""
        try:
            folder = build.result()
        except (Lost, Error) as error:
            # Without a device the reference cannot be run either, and that has been tried.
            return _reason("building it failed", error)
        try:
            outcome = run(folder)
        except (Lost, Error) as error:
            outcome = _reason("running it failed", error)
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(outcome, str):
            self.runner.stop()  # a wrong kernel may have damaged the process, or its device
        return outcome


@contextmanager
def workers_with_scratch() -> Iterator[Workers]:
    with (
        tempfile.TemporaryDirectory(prefix="accc-tune-", ignore_cleanup_errors=True) as scratch,
        closing(Workers(Path(scratch))) as workers,
    ):
        yield workers


def _reason(what: str, error: Exception) -> str:
    return f"{what}: {' '.join(str(error).split())[:200]}"


@contextmanager
def _limited(seconds: float, deadline: float) -> Iterator[float]:
    """The time that a call may take."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise CutShort
    try:
        yield min(seconds, left)
    except TimedOut:
        if left < seconds:
            raise CutShort from None
        raise
