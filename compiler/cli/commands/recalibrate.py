"""`accc recalibrate`."""

import argparse
from functools import partial
from pathlib import Path

SUMMARY = "fit an FPGA target's models to measurements of a model's designs"
EXAMPLE = "accc recalibrate model.onnx measured.csv --target board.toml -o fitted.toml"

_COMMAND = "accc recalibrate"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add(
        "measurements",
        metavar="MEASURED.csv",
        help="design, and any of time_ms, fmax_mhz, alms, dsps, ram_blocks",
    )
    add("--target", metavar="NAME|FILE", default="fpga", help="the one that they were compiled for")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a setting")
    add("--shape", metavar="INPUT=1x3x224x224", action="append", default=[], help="fix an input")
    add("-o", "--output", metavar="OUT.toml", required=True, help="the new target file")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import show
    from accc.cli.options import parse_settings, parse_shapes
    from accc.runtime.files import Output, is_signed, signed
    from accc.tools.recalibrate import as_toml, recalibrate

    output = Output(Path(arguments.output), partial(is_signed, _COMMAND))
    output.check()
    options = parse_settings(arguments.set), parse_shapes(arguments.shape)
    target, errors = recalibrate(
        arguments.model, Path(arguments.measurements), arguments.target, *options
    )
    output.write(signed(_COMMAND, as_toml(target).encode()))
    lines = [
        f"{name}: mean error {each['before']:.1%} before, {each['after']:.1%} after, on these rows"
        for name, each in errors.items()
    ]
    show(arguments.json, {"errors": errors, "target": target.describe()}, "\n".join(lines))
    return 0
