"""Calls functions in another process, which may crash or hang without harm to this one.

The process is started with `subprocess`, since `multiprocessing` would run the user's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, TypeVar

from accc.runtime.errors import Error

T = TypeVar("T")


class Lost(Exception):
    """The call crashed, raised an unexpected exception, or ran out of time."""


class TimedOut(Lost):
    pass


class Raised(Lost):
    """Its note has the child's traceback."""


class Isolated:
    """A process that is started on demand, and replaced after any failure.

    It has the `environment` beside this one's. Its messages go to `log`, or with None to ours.
    """

    def __init__(
        self,
        environment: Mapping[str, str] | None = None,
        log: IO[bytes] | int | None = subprocess.DEVNULL,
    ) -> None:
        self._environment, self._log = {**os.environ, **(environment or {})}, log
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._lock = False, threading.Lock()

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            return self._started()

    def _started(self) -> subprocess.Popen[bytes]:
        if self._closed:
            raise Lost("the worker is closed")
        if self._process is None:
            # -P: the working folder, which may be a compiled one, must supply no module.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # or an interrupt would look like a candidate's crash
            )
        return self._process

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """The result of a module-level function. Its `accc.Error`s are raised here."""
        process, expired = self.start(), threading.Event()
        assert process.stdin is not None and process.stdout is not None

        def expire() -> None:
            expired.set()
            _kill(process)

        timer = threading.Timer(min(max(seconds, 0), threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):  # for the code that it is ending with
                process.wait(1)
            code = self.stop()
            if expired.is_set():
                raise TimedOut(f"it did not finish in {seconds:.0f} s") from None
            raise Lost(f"it crashed with exit code {code}") from None
        except BaseException:  # or the next call would get this one's answer
            self.stop()
            raise
        finally:
            timer.cancel()
        if expired.is_set() or isinstance(error, Lost):
            self.stop()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self) -> int | None:
        """End the process, and give its exit code. The next call starts another."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        _kill(process)
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
        return process.wait()

    def close(self) -> None:
        self._closed = True
        self.stop()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With whatever it has started, such as a driver's compiler."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def serve() -> None:
    """Answer calls until the parent has gone."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print too
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = pickle.dumps((function(*arguments), None))
            except Error as error:
                answer = pickle.dumps((None, error))
            except Exception as error:
                raised = Raised(f"{type(error).__name__}: {error}")
                raised.add_note("".join(traceback.format_tb(error.__traceback__)))
                answer = pickle.dumps((None, raised))
            answers.write(answer)
            answers.flush()
