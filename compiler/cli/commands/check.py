"""`accc check`."""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

SUMMARY = "compare a compiled folder with onnxruntime"
EXAMPLE = "accc check out --model resnet18.onnx"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR")
    add("--input", metavar="NAME=FILE", action="append", default=[], help="default: seeded")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("--model", required=True, help="the ONNX model that was compiled")
    add("--layers", action="store_true", help="name the first node that departs")
    add("--rtl", action="store_true", help="run on the chip's Verilog, beside the ILA")
    add("--tolerance", type=float, help="of the relative error; default: by number format")
    add("--target", metavar="FILE", help="that of your own accelerator, for the exact comparison")


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _errors(errors: Mapping[str, float]) -> dict[str, float | None]:
    return {name: _finite(error) for name, error in errors.items()}


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import progress, show
    from accc.runtime import Error
    from accc.tools.folders import programs_taking

    tolerance, whole = arguments.tolerance, Path(arguments.folder)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"--tolerance takes a number that is not negative, not {tolerance}")
    if arguments.seed < 0:
        raise Error("--seed must not be negative")
    with progress() as step:
        checked = {x: _check(x, arguments, step) for x in programs_taking(whole, arguments.input)}
    result, lines = max(checked.values(), key=lambda x: not x[0]["passed"])
    if whole not in checked:
        result = result | {"programs": {x.name: each for x, (each, _) in checked.items()}}
        lines = [f"{x.name}: {line}" for x, (_, own) in checked.items() for line in own]
    show(arguments.json, result, "\n".join(lines))
    return 0 if result["passed"] else 1


def _check(
    folder: Path, arguments: argparse.Namespace, step: Callable[[str], None]
) -> tuple[dict[str, Any], list[str]]:
    """Of one program: the result, and its text."""
    from accc.cli.execution import open_session
    from accc.runtime import Error, StatefulSession
    from accc.tools.check import Check
    from accc.tools.check_state import check_state
    from accc.tools.inputs import read_inputs

    step("load")
    session = open_session(folder, arguments.rtl)
    step("run")
    if not isinstance(session, StatefulSession):
        check = Check(folder, session, arguments.model)
        given = read_inputs(arguments.input, session.get_inputs(), check.defaults)
        verdict = check.run(given, arguments.seed, arguments.tolerance, arguments.target)
    elif arguments.input or arguments.layers:
        raise Error("--input and --layers need a program without state")
    else:
        verdict = check_state(folder, session, arguments.model, arguments.seed, arguments.tolerance)
    model, formats = verdict.model, verdict.formats
    result: dict[str, Any] = {
        "passed": verdict.passed,
        "reference": verdict.reference,
        "runs": len(verdict.feeds),
        "tolerance": model.tolerance,
        "relative_errors": _errors(model.errors),
        "not_compared": verdict.vacuous,
        "counters": session.counters,
    }
    lines = [f"{name!r}: relative error {error:.2e}" for name, error in model.errors.items()]
    if formats:
        result |= {"format_tolerance": formats.tolerance, "format_errors": _errors(formats.errors)}
        lines.append(
            f"{'computes' if formats.passed else 'DIFFERS from'} the model in its formats: "
            f"relative error {max(formats.errors.values()):.2e} (tolerance {formats.tolerance:.2g})"
        )
    if arguments.rtl:
        lines.append("each command's result on the Verilog equals the ILA's")
    if arguments.layers:
        from accc.tools.layers import compare_layers

        layers = compare_layers(folder, session, arguments.model, verdict.feeds[0])
        result["layers"] = [vars(x) | {"relative_error": _finite(x.relative_error)} for x in layers]
        first = next((x for x in layers if x.relative_error > model.tolerance), None)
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
    if verdict.agrees and verdict.vacuous:
        last = (
            f"NOTHING WAS COMPARED in {', '.join(map(repr, verdict.vacuous))}, which the model "
            "makes all zero or NaN; give --input data that exercise it"
        )
    elif verdict.agrees:
        last = f"matches {verdict.reference} (tolerance {model.tolerance:.3g})"
    elif model.passed:
        last = "DIFFERS from the model: its formats do not explain the error"
    else:
        last = f"DIFFERS from onnxruntime (tolerance {model.tolerance:.3g})"
    return result | {"notes": verdict.notes}, [*lines, *verdict.notes, last]
