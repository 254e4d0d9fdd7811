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
    add("--layers", action="store_true", help="name the first node that departs")
    add("--tolerance", type=float, help="of the relative error; default: by number format")


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def execute(arguments: argparse.Namespace) -> int:
    import numpy as np

    from accc.analysis.check import default_tolerance, model_tolerance, reference, relative_error
    from accc.cli.console import show
    from accc.cli.execution import run_folder
    from accc.runtime.artifact import read_manifest
    from accc.runtime.errors import Error
    from accc.runtime.formats import numpy_type

    tolerance, folder = arguments.tolerance, Path(arguments.folder)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"--tolerance takes a number that is not negative, not {tolerance}")
    manifest, own = read_manifest(folder), model_tolerance(arguments.model)
    session, inputs, outputs, _ = run_folder(arguments)
    if tolerance is None:
        tolerance = max(default_tolerance(manifest), own)
    feed = {s.name: inputs[s.name].astype(numpy_type(s.dtype)) for s in session.get_inputs()}
    for spec in manifest.get("empty", ()):
        if spec["name"] not in outputs:
            feed[spec["name"]] = np.empty(spec["shape"], numpy_type(spec["dtype"]))
    expected = reference(arguments.model, feed, list(outputs))
    errors = dict(zip(outputs, map(relative_error, outputs.values(), expected), strict=True))
    passed = all(error <= tolerance for error in errors.values())
    result: dict[str, Any] = {
        "passed": passed,
        "tolerance": tolerance,
        "relative_errors": {name: _finite(error) for name, error in errors.items()},
        "counters": session.counters,
    }
    lines = [f"{name!r}: relative error {error:.2e}" for name, error in errors.items()]
    if arguments.layers:
        from accc.analysis.layers import compare_layers

        layers = compare_layers(folder, session, arguments.model, feed)
        result["layers"] = [vars(x) | {"relative_error": _finite(x.relative_error)} for x in layers]
        first = next((x for x in layers if x.relative_error > tolerance), None)
        result["first_departure"] = first and first.node
        if first is None:
            lines.append(f"none of the {len(layers)} layers that can be observed departs")
        else:
            others = ", ".join(repr(name) for name in first.nodes if name != first.node)
            lines.append(
                f"the first node that departs is {first.node!r}"
                + (f", fused with {others}" if others else "")
                + f": {first.tensor!r} has a relative error of {first.relative_error:.2e}"
            )
    verdict = "matches onnxruntime" if passed else "DIFFERS from onnxruntime"
    show(arguments.json, result, "\n".join([*lines, f"{verdict} (tolerance {tolerance:g})"]))
    return 0 if passed else 1
