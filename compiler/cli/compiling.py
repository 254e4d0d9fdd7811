"""The commands that need the compiler: compile, `targets` and `ops`."""

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from accc.cli.console import progress, show
from accc.dialects.text import to_text
from accc.dialects.weights import Weights
from accc.driver.compile import Observer, compile_observed
from accc.frontend.onnx_ops import IMPORTERS
from accc.report.render import to_terminal
from accc.runtime.errors import Error
from accc.targets import builtin_file, builtin_names, load_target


def parse_settings(arguments: Sequence[str]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise Error(f"--set takes KEY=VALUE, not {argument!r}")
    return dict(argument.split("=", 1) for argument in arguments)


def parse_shapes(arguments: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = re.split(r"\s*[xX,]\s*", text.strip("[]() "))
        if not name or not all(re.fullmatch("[0-9]{1,12}", size) for size in sizes):
            raise Error(f"--shape takes INPUT=1x3x224x224, not {argument!r}")
        shapes[name] = [int(size) for size in sizes]
    return shapes


def compile_command(arguments: argparse.Namespace) -> int:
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
        )
    report = program.report
    summary = f"wrote {program.path / report['ir']}" if arguments.emit else to_terminal(report)
    show(arguments.json, report, summary)
    return 0


def targets_command(arguments: argparse.Namespace) -> int:
    if arguments.name:
        text = builtin_file(arguments.name).read_text("utf-8").rstrip()
        show(arguments.json, load_target(arguments.name).describe(), text)
        return 0
    summaries = {
        name: builtin_file(name).read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for name in builtin_names()
    }
    text = "\n".join(f"{name:8}{summary}" for name, summary in summaries.items())
    show(arguments.json, {"targets": summaries}, text)
    return 0


def ops_command(arguments: argparse.Namespace) -> int:
    names = sorted(IMPORTERS)
    show(arguments.json, {"ops": names}, textwrap.fill(" ".join(names), 80))
    return 0
