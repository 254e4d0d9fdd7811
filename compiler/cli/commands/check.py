"""`accc check`."""

import argparse
import math
from pathlib import Path
from typing import Any

SUMMARY = "compare a compiled folder with onnxruntime"
EXAMPLE = "accc check out --model resnet18.onnx"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR")
    add("--input", metavar="NAME=FILE", action="append", default=[], help="default: random")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("--model", required=True, help="the ONNX model that was compiled")
    add("--tolerance", type=float, help="of the relative error; default: by number format")


def execute(arguments: argparse.Namespace) -> int:
    from accc.analysis.check import default_tolerance, reference, relative_error
    from accc.cli.console import show
    from accc.cli.execution import run_folder
    from accc.runtime.artifact import read_manifest
    from accc.runtime.formats import numpy_type

    session, inputs, outputs, _ = run_folder(arguments)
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
