"""`accc rtl`."""

import argparse
from pathlib import Path

SUMMARY = "write a target's chip as Verilog"
EXAMPLE = "accc rtl --target chip -o rtl"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="NAME|FILE", default="chip", help="default: chip")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a target's setting")
    add("-o", "--output", metavar="DIR", required=True, help="for the Verilog and its script")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import progress, show
    from accc.cli.options import parse_settings
    from accc.targets import load_target
    from accc.tools.rtl import write_rtl

    target = load_target(arguments.target, parse_settings(arguments.set))
    with progress() as step:
        step("generate")
        result = write_rtl(target, Path(arguments.output))
    needs = ", ".join(f"{key.replace('_', ' ')} {n:,}" for key, n in result["fpga"].items())
    lines = [f"wrote {name}" for name in result["files"]]
    show(arguments.json, result, "\n".join([*lines, f"estimated for an ECP5: {needs}"]))
    return 0
