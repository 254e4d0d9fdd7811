"""`accc ops`."""

import argparse
import textwrap

SUMMARY = "list the supported ONNX ops"
EXAMPLE = "accc ops"


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no arguments of its own."""


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import show
    from accc.frontend.onnx_ops import IMPORTERS

    names = sorted(IMPORTERS)
    show(arguments.json, {"ops": names}, textwrap.fill(" ".join(names), 80))
    return 0
