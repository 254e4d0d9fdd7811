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
    add("--dim", metavar="NAME=1,8,64", action="append", default=[], help="sizes of a dimension")
    add("--fix", metavar="INPUT=VALUE|FILE", action="append", default=[], help="hold it constant")
    add("--state", metavar="INPUT=OUTPUT", action="append", default=[], help="keep it between runs")
    add("--cache", metavar="TOKENS", type=int, help="keep a decoder's past in a cache of this size")
    add("--outputs", metavar="TENSOR,...", help="cut the graph at these tensors")
    add("--seed-weights", action="store_true", help="make up the weights that the file lacks")
    add("--calibrate", metavar="DATA.npz", help="inputs that give quantised formats their scales")
    add("--tune", metavar="SECONDS", type=float, help="measure kernels on the device for this long")
    add("--emit", metavar="STAGE", help="stop at a stage, such as nn or looptree, and write IR")
    add("--print-ir-after-all", action="store_true", help="print the IR after every pass")
    add("--version", action="version", version=f"accc {__version__}")


def execute(arguments: argparse.Namespace) -> int:
    from xdsl.dialects.builtin import ModuleOp

    from accc.cli.console import progress, show
    from accc.cli.options import parse_dims, parse_fixed, parse_pairs, parse_settings, parse_shapes
    from accc.dialects.text import to_text
    from accc.dialects.weights import Weights
    from accc.driver.compile import Observer, compile_sizes
    from accc.report.programs import table_of_programs
    from accc.report.render import to_terminal

    def after(name: str, module: ModuleOp, weights: Weights) -> None:
        print(f"// IR after {name}\n{to_text(module)}", file=sys.stderr)

    with progress() as step:
        program = compile_sizes(
            Observer(step, after if arguments.print_ir_after_all else None),
            arguments.model,
            arguments.output,
            arguments.target,
            parse_settings(arguments.set),
            parse_shapes(arguments.shape),
            outputs=arguments.outputs and arguments.outputs.split(","),
            emit=arguments.emit,
            calibrate=arguments.calibrate,
            tune=arguments.tune,
            dims=parse_dims(arguments.dim),
            fixed=parse_fixed(arguments.fix),
            state=parse_pairs(arguments.state, "--state takes INPUT=OUTPUT"),
            cache=arguments.cache,
            seed_weights=arguments.seed_weights,
        )
    report = program.report
    render = table_of_programs if "programs" in report else to_terminal
    summary = f"wrote {program.path / report['ir']}" if arguments.emit else render(report)
    show(arguments.json, report, summary)
    return 0
