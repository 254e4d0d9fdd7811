"""A process for each core. The standard pools cannot tell which task killed a process."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from math import inf
from queue import SimpleQueue

from accc.driver.workers.base import Paths, Result, Task, Workers, refuse
from accc.runtime.processes import Isolated, Lost, Raised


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
        if len(tasks) < 2:
            yield from enumerate(function(files, task) for task in tasks)
            return
        count = min(self.count, len(tasks))
        threads = os.environ.get("OMP_NUM_THREADS", str(max(self.count // len(tasks), 1)))
        processes = [Isolated({"OMP_NUM_THREADS": threads}, log=None) for _ in range(count)]
        idle: SimpleQueue[Isolated] = SimpleQueue()
        for process in processes:
            idle.put(process)

        def run(task: Task) -> Result:
            process = idle.get()
            try:
                return process.call(inf, function, files, task)
            except Raised:
                raise
            except Lost as error:
                return lost(f"a worker died: {error}; is memory short?")
            finally:
                idle.put(process)

        with ThreadPoolExecutor(count) as pool:
            try:
                running = {pool.submit(run, task): index for index, task in enumerate(tasks)}
                for done in as_completed(running):
                    yield running.pop(done), done.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                for process in processes:
                    process.close()
