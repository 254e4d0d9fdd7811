"""Writes the traces of a run, for `accc run --trace`."""

from collections.abc import Mapping
from pathlib import Path

from accc.runtime import Error, Session
from accc.runtime.artifact import read_manifest
from accc.runtime.formats import Array
from accc.runtime.loader import session_class
from accc.runtime.offload.session import OffloadSession
from accc.tools.folders import only_program


def check_trace_folder(program: Path, folder: Path) -> None:
    only_program(program, "--trace")
    if not issubclass(session_class(read_manifest(program)["backend"]), OffloadSession):
        raise Error("--trace needs a program for vta, flexasr, hlscnn or your own accelerator")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Error(f"{folder} exists; give --trace a new or empty folder")
    except OSError as error:
        raise Error(f"cannot use {folder}: {error.strerror}") from error


def save_traces(folder: Path, session: Session, inputs: Mapping[str, Array]) -> None:
    assert isinstance(session, OffloadSession)
    if not (traces := session.traces(inputs)):
        raise Error("the whole program runs on the host, so it has no trace")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in traces.items():
            with (folder / name).open("x", encoding="utf-8", newline="\n") as file:
                file.write(text)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from error
