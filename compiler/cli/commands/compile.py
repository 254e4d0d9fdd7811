"""`accc MODEL`, the command that needs no name."""

import argparse
import sys

from accc import __version__

SUMMARY = "compile an ONNX model, upstream linalg, or IR from --emit, into a folder that runs"
EXAMPLE = "accc resnet18.onnx -o out --set buffer=64KiB"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    add("--target", metavar="NAME|FILE", help="see `accc targets`; default: npu")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a target's setting")
    add("--shape", metavar="INPUT=1x3x224x224", action="append", default=[], help="fix an input")
    add("--outputs", metavar="TENSOR,...", help="cut the graph at these tensors")
    add("--calibrate", metavar="DATA.npz", help="inputs that give quantised formats their scales")
    add("--tune", metavar="SECONDS", type=float, help="measure kernels on the device for this long")
    add("--emit", metavar="STAGE", help="stop at a stage, such as nn or looptree, and write IR")
    add("--print-ir-after-all", action="store_true", help="print the IR after every pass")
    add("--version", action="version", version=f"accc {__version__}")


def execute(arguments: argparse.Namespace) -> int:
    from xdsl.dialects.builtin import ModuleOp

    from accc.cli.console import progress, show
    from accc.cli.options import parse_settings, parse_shapes
    from accc.dialects.text import to_text
    from accc.dialects.weights import Weights
    from accc.driver.compile import Observer, compile_observed
    from accc.report.render import to_terminal

    def after(name: str, module: ModuleOp, weights: Weights) -> None:
        if arguments.print_ir_after_all:
            print(f"// IR after {name}\n{to_text(module)}", file=sys.stderr)

    with progress() as step:
        program = compile_observed(
            Observer(step, after),
            arguments.model,
            arguments.output,
            arguments.target,
            parse_settings(arguments.set),
            parse_shapes(arguments.shape),
            arguments.outputs and arguments.outputs.split(","),
            arguments.emit,
            arguments.calibrate,
            arguments.tune,
        )
    report = program.report
    summary = f"wrote {program.path / report['ir']}" if arguments.emit else to_terminal(report)
    show(arguments.json, report, summary)
    return 0
