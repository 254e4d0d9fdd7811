"""`accc recalibrate`."""

import argparse
from pathlib import Path

SUMMARY = "fit an FPGA target's models to measurements of a model's designs"
EXAMPLE = "accc recalibrate model.onnx measured.csv --target board.toml -o fitted.toml"

# The first line of the files that it writes, by which it knows that it may replace one.
_SIGNATURE = "# Written by accc recalibrate.\n"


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
    import tempfile

    from accc.analysis.recalibrate import as_toml, recalibrate
    from accc.cli.console import show
    from accc.cli.options import parse_settings, parse_shapes
    from accc.runtime.errors import Error

    path = Path(arguments.output)
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_SIGNATURE.encode())):
        raise Error(f"{path} exists, and `accc recalibrate` did not write it; change -o")
    options = parse_settings(arguments.set), parse_shapes(arguments.shape)
    target, errors = recalibrate(
        arguments.model, Path(arguments.measurements), arguments.target, *options
    )
    try:
        with tempfile.TemporaryDirectory(prefix=".accc-", dir=path.parent) as scratch:
            (draft := Path(scratch, "new")).write_text(_SIGNATURE + as_toml(target), "utf-8")
            draft.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    lines = [
        f"{name}: mean error {each['before']:.1%} before, {each['after']:.1%} after, on these rows"
        for name, each in errors.items()
    ]
    show(arguments.json, {"errors": errors, "target": target.describe()}, "\n".join(lines))
    return 0
