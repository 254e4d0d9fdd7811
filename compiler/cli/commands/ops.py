"""`accc ops`."""

import argparse
import textwrap

SUMMARY = "list the supported ONNX ops"
EXAMPLE = "accc ops"


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no arguments of its own."""


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import show
    from accc.frontend.onnx.importer import NEWEST_OPSET, OLDEST_OPSET
    from accc.frontend.onnx.ops import IMPORTERS
    from accc.frontend.onnx.ops.node import schema_of

    standard = sorted(name for name in IMPORTERS if schema_of(name, NEWEST_OPSET))
    extensions = sorted(IMPORTERS.keys() - standard)
    sections = {
        f"{len(standard)} ops of ONNX, opsets {OLDEST_OPSET} to {NEWEST_OPSET}:": standard,
        f"{len(extensions)} of onnxruntime's own:": extensions,
    }
    text = "\n\n".join(f"{k}\n{textwrap.fill(' '.join(v), 80)}" for k, v in sections.items())
    result = {"ops": standard, "extensions": extensions, "opsets": [OLDEST_OPSET, NEWEST_OPSET]}
    show(arguments.json, result, text)
    return 0
