"""Runs a compiled folder for a command, and saves its outputs."""

import argparse
import json
import time
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from accc.cli.console import progress
from accc.runtime import Error, Session, load
from accc.runtime.artifact import read_manifest
from accc.runtime.data import add_arrays, random_inputs
from accc.runtime.files import Output
from accc.runtime.formats import Array
from accc.tools.folders import only_program
from accc.tools.inputs import read_inputs


def open_session(folder: Path, rtl: bool) -> Session:
    if not rtl:
        return load(folder)
    from accc.runtime.chip.runner import RtlSession

    return RtlSession(only_program(folder, "--rtl"))


def run_folder(
    arguments: argparse.Namespace, rtl: bool = False
) -> tuple[Session, dict[str, Array], dict[str, Array], float]:
    """The session, its inputs and outputs, and the seconds that the run took."""
    if arguments.seed < 0:
        raise Error("--seed must not be negative")
    with progress() as step:
        step("load")
        session = open_session(Path(arguments.folder), rtl)
        specs = session.get_inputs()
        defaults = read_manifest(Path(arguments.folder)).get("defaults")
        inputs = read_inputs(arguments.input, specs, defaults) or random_inputs(
            specs, arguments.seed
        )
        step("run")
        start = time.perf_counter()
        results = session.run(None, inputs)
        seconds = time.perf_counter() - start
    names = [spec.name for spec in session.get_outputs()]
    return session, inputs, dict(zip(names, results, strict=True)), seconds


def _signature(archive: zipfile.ZipFile) -> bytes:
    """The comment of the archives that `run` writes. Any change to a member changes it."""
    members = [(x.filename, x.CRC, x.file_size) for x in archive.infolist()]
    return f"From `accc run` ({zlib.crc32(json.dumps(members).encode()):08x}).".encode()


def _is_unedited(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _signature(archive)
    except zipfile.BadZipFile:
        return False


def outputs_file(path: Path) -> Output:
    return Output(path, _is_unedited)


def save_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    with outputs_file(path).draft() as draft, zipfile.ZipFile(draft, "w") as archive:
        add_arrays(archive, arrays)
        archive.comment = _signature(archive)
