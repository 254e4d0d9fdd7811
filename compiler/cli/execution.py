"""Runs a compiled folder for a command, and saves its outputs."""

import argparse
import tempfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from accc.analysis.inputs import random_inputs, read_inputs
from accc.cli.console import progress
from accc.runtime import Error, Session, load
from accc.runtime.formats import Array

# The comment of the archives that `run` writes, by which it knows that it may replace one.
_SIGNATURE = b"written by accc run"


def run_folder(
    arguments: argparse.Namespace,
) -> tuple[Session, dict[str, Array], dict[str, Array], float]:
    """The session, its inputs and outputs, and the seconds that the run took."""
    if arguments.seed < 0:
        raise Error("--seed must not be negative")
    with progress() as step:
        step("load")
        session = load(arguments.folder)
        specs = session.get_inputs()
        inputs = read_inputs(arguments.input, specs) or random_inputs(specs, arguments.seed)
        step("run")
        start = time.perf_counter()
        results = session.run(None, inputs)
        seconds = time.perf_counter() - start
    names = [spec.name for spec in session.get_outputs()]
    return session, inputs, dict(zip(names, results, strict=True)), seconds


def check_replaceable(path: Path) -> None:
    if path.exists():
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.comment == _SIGNATURE:
                    return
        raise Error(f"{path} exists, and `accc run` did not write it; remove it, or change -o")


def save_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which cannot take every name."""
    for name in arrays:
        if "\0" in name:
            raise Error(f"an NPZ file cannot hold the name {name!r}; rename that output")
    try:
        with tempfile.TemporaryDirectory(prefix=".accc-", dir=path.parent) as scratch:
            with zipfile.ZipFile(draft := Path(scratch, "new"), "w") as archive:
                archive.comment = _SIGNATURE
                for name, array in arrays.items():
                    portable = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                        np.save(file, portable, allow_pickle=False)
            draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
