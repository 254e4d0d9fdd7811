"""A process for each core. The standard pools cannot tell which task killed a process."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from accc.driver.worker_process import serve
from accc.driver.workers.base import Paths, Result, Task, Workers, refuse


def allowed_cores() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


class LocalWorkers(Workers):
    def __init__(self) -> None:
        self.count = allowed_cores()

    def map(
        self,
        function: Callable[[Paths, Task], Result],
        tasks: Sequence[Task],
        files: Paths,
        lost: Callable[[str], Result] = refuse,
    ) -> Iterator[tuple[int, Result]]:
        if len(tasks) == 1:
            yield 0, function(files, tasks[0])
            return
        context = multiprocessing.get_context("spawn")  # forking would copy a GPU's or BLAS's state
        waiting = deque(enumerate(tasks))
        processes: dict[Any, multiprocessing.process.BaseProcess] = {}
        running: dict[Any, int] = {}

        def start() -> Any:
            ours, theirs = context.Pipe()
            threads = max(self.count // len(tasks), 1)
            process = context.Process(target=serve, args=(theirs, threads))
            process.start()
            processes[ours] = process
            theirs.close()
            return ours

        try:
            while waiting or running:
                while waiting and len(processes) < min(self.count, len(running) + len(waiting)):
                    start()
                for idle in [x for x in processes if x not in running][: len(waiting)]:
                    running[idle], task = waiting.popleft()
                    with suppress(ConnectionError):  # reading from it tells that it has died
                        idle.send((function, files, task))
                connection: Any = wait(list(running))[0]
                index = running.pop(connection)
                try:
                    result, error = connection.recv()
                except (EOFError, ConnectionError):
                    connection.close()
                    (dead := processes.pop(connection)).join()
                    reason = f"a worker died with exit code {dead.exitcode}; is memory short?"
                    result, error = lost(reason), None
                if error is not None:
                    raise error
                yield index, result
        finally:
            for connection, process in processes.items():
                process.kill()
                process.join()
                connection.close()
