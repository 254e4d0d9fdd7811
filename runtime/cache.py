"""A cache on disk that several processes may share."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_log = logging.getLogger("accc")


def cache_folder() -> Path:
    if folder := os.environ.get("ACCC_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accc")


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, computed once for each `key`. A damaged entry is made again."""
    path = cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    if entry[:32] == hashlib.sha256(entry[32:]).digest():
        return entry[32:]
    content = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "entry")
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    except OSError as error:
        _log.warning("cannot write the cache (%s); set ACCC_CACHE to a writable folder", error)
    return content
