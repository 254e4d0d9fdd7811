"""A cache on disk that several processes may share."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from accc.runtime.errors import Error
from accc.runtime.files import try_lock, write_atomically

# For how long an entry that another process is making is awaited. That one may be suspended.
_WAIT_SECONDS = 30.0

_log = logging.getLogger("accc")


def cache_folder() -> Path:
    if folder := os.environ.get("ACCC_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accc")


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, computed once for each `key`. A damaged entry is made again."""
    path = cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()
    if (content := _read(path)) is None:
        with _turn(path):
            if (content := _read(path)) is None:
                _write(path, content := make())
    return content


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    return entry[32:] if entry[:32] == hashlib.sha256(entry[32:]).digest() else None


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Wait for whoever is making the entry. Without locks, it is only made twice."""
    lock, deadline = path.with_suffix(".lock"), time.monotonic() + _WAIT_SECONDS
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock.open("a"))
            while try_lock(file) is False and time.monotonic() < deadline:
                time.sleep(0.02)
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _write(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, hashlib.sha256(content).digest() + content)
    except Error as error:
        _log.warning("%s; set ACCC_CACHE to a writable folder", error)
