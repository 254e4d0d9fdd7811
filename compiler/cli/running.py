"""The commands that execute a compiled folder: `run` and `check`."""

import argparse
import math
import tempfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from accc.analysis.inputs import random_inputs, read_inputs
from accc.cli.console import progress, show
from accc.runtime import Error, Session, load
from accc.runtime.artifact import read_manifest
from accc.runtime.formats import Array, numpy_type
from accc.runtime.session import shape_text

# The comment of the archives that `run` writes, by which it knows that it may replace one.
_SIGNATURE = b"written by accc run"


def _execute(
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


def _check_replaceable(path: Path) -> None:
    if path.exists():
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.comment == _SIGNATURE:
                    return
        raise Error(f"{path} exists, and `accc run` did not write it; remove it, or change -o")


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which cannot take every name."""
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


def run_command(arguments: argparse.Namespace) -> int:
    if arguments.output:
        _check_replaceable(Path(arguments.output))
    session, _, outputs, seconds = _execute(arguments)
    if arguments.output:
        _save(Path(arguments.output), outputs)
    described = {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in outputs.items()}
    lines = [f"{name!r}: {shape_text(x.shape)} {x.dtype}" for name, x in outputs.items()]
    lines += [f"time: {seconds:.4g} s", *(f"{key}: {n:,}" for key, n in session.counters.items())]
    result = {"seconds": seconds, "counters": session.counters, "outputs": described}
    show(arguments.json, result, "\n".join(lines))
    return 0


def check_command(arguments: argparse.Namespace) -> int:
    from accc.analysis.check import default_tolerance, reference, relative_error

    session, inputs, outputs, _ = _execute(arguments)
    tolerance = arguments.tolerance
    if tolerance is None:
        tolerance = default_tolerance(read_manifest(Path(arguments.folder)))
    feed = {s.name: inputs[s.name].astype(numpy_type(s.dtype)) for s in session.get_inputs()}
    expected = reference(arguments.model, feed, list(outputs))
    errors = dict(zip(outputs, map(relative_error, outputs.values(), expected), strict=True))
    passed = all(error <= tolerance for error in errors.values())
    result: dict[str, Any] = {
        "passed": passed,
        "tolerance": tolerance,
        "relative_errors": {name: e if math.isfinite(e) else None for name, e in errors.items()},
        "counters": session.counters,
    }
    lines = [f"{name!r}: relative error {error:.2e}" for name, error in errors.items()]
    verdict = "matches onnxruntime" if passed else "DIFFERS from onnxruntime"
    show(arguments.json, result, "\n".join([*lines, f"{verdict} (tolerance {tolerance:g})"]))
    return 0 if passed else 1
