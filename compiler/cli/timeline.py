"""Writes the timeline of a run, for `accc run --timeline`."""

import hashlib
import json
import os
from pathlib import Path

from accc.runtime import Error, Session
from accc.runtime.artifact import read_manifest
from accc.runtime.files import Output
from accc.runtime.loader import session_class
from accc.runtime.npu.session import NpuSession


def _signed(events: bytes) -> bytes:
    """The first line has a digest of the others, by which an unedited file is known."""
    digest = hashlib.sha256(events).hexdigest()[:16]
    return f'{{"otherData": {{"from": "accc run", "digest": "{digest}"}},\n'.encode() + events


def _output(path: Path) -> Output:
    def is_unedited(path: Path) -> bool:
        return (found := path.read_bytes()) == _signed(found.partition(b"\n")[2])

    return Output(path, is_unedited, "move it, or change --timeline")


def check_timeline(program: Path, path: Path, outputs: str | None) -> None:
    if not issubclass(session_class(read_manifest(program)["backend"]), NpuSession):
        raise Error("--timeline needs a program for a target of the npu family")
    if outputs and os.path.realpath(outputs) == os.path.realpath(path):
        raise Error("--timeline and -o name the same file")
    _output(path).check()


def save_timeline(path: Path, session: Session) -> None:
    assert isinstance(session, NpuSession)
    events = ",\n".join(map(json.dumps, session.trace_events()))
    _output(path).write(
        _signed(f'"displayTimeUnit": "ns", "traceEvents": [\n{events}\n]}}\n'.encode())
    )
