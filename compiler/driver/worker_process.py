"""The loop of a local worker. It imports nothing heavy, so it can limit NumPy's threads first."""

import os
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection


def serve(connection: Connection, threads: int) -> None:
    """Answer each `(function, paths, task)` with `(result, error)`, until the parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    with suppress(EOFError, ConnectionError):
        while True:
            function, paths, task = connection.recv()
            answer: tuple[object, Exception | None]
            try:
                answer = function(paths, task), None
            except Exception as error:
                error.add_note("".join(traceback.format_tb(error.__traceback__)))
                answer = None, error
            connection.send(answer)
