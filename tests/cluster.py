"""A Dask scheduler and worker processes on loopback, and tasks that they can import."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accc.runtime.errors import Error


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@contextmanager
def _process(folder, program, *arguments):
    """Each has a working folder of its own, so a relative path of the client means nothing."""
    folder.mkdir()
    words = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments]
    words += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "TMPDIR": str(folder)}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def dask_cluster(folder, count=2):
    """The scheduler's address, and the workers' processes."""
    file, names = folder / "scheduler.json", [f"worker{i}" for i in range(count)]
    with ExitStack() as stack:
        options = ("--port", "0", "--scheduler-file", file)
        stack.enter_context(_process(folder / "scheduler", "scheduler", *options))
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        options = (address, "--no-nanny", "--nthreads", "1")
        workers = [stack.enter_context(_process(folder / n, "worker", *options)) for n in names]
        wait_until(lambda: all("Registered to" in (folder / n / "log").read_text() for n in names))
        yield address, workers


def task(paths, order):
    match order:
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise Error("as ordered")
        case "list":
            return {
                key: (str(path), sorted(x.name for x in (path.parent).rglob("*") if x.is_file()))
                for key, path in paths.items()
            }
    return order * 2
