"""The `accc` command: its arguments and exit codes. Commands import their work when they run."""

import argparse
import json
import logging
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from accc import __version__

_INTERNAL_ERROR = 70

_COMMANDS = {
    "run": "run a compiled folder",
    "check": "compare a compiled folder with onnxruntime",
    "targets": "list the targets, or print one's file",
    "ops": "list the supported ONNX ops",
}


class _UsageError(Exception):
    exit_code = 2


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, example: str, more: str = "") -> None:
        super().__init__(
            prog=f"accc {command}".strip(),
            description=description,
            epilog=f"{more}example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--json", action="store_true", help="print one JSON object")

    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}; see `{self.prog} --help`")


def _compile_parser() -> _Parser:
    others = "".join(f"  accc {name:9}{summary}\n" for name, summary in _COMMANDS.items())
    parser = _Parser(
        "",
        "Compile an ONNX model, or IR from --emit, into a folder that runs.",
        "accc resnet18.onnx -o out --set buffer=64KiB",
        f"other commands:\n{others}\n",
    )
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    add("--target", metavar="NAME|FILE", help="npu (the default), cuda, or a target file")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a target's setting")
    add("--shape", metavar="INPUT=1x3x224x224", action="append", default=[], help="fix an input")
    add("--outputs", metavar="TENSOR,...", help="cut the graph at these tensors")
    add("--emit", metavar="STAGE", help="stop at nn, fused, untiled, looptree or accel; write IR")
    add("--print-ir-after-all", action="store_true", help="print the IR after every pass")
    add("--version", action="version", version=f"accc {__version__}")
    return parser


def _parser(command: str) -> _Parser:
    if command == "compile":
        return _compile_parser()
    examples = {
        "run": "accc run out --input image=cat.npy -o logits.npz",
        "check": "accc check out --model resnet18.onnx",
        "targets": "accc targets npu > mine.toml",
        "ops": "accc ops",
    }
    summary = _COMMANDS[command]
    parser = _Parser(command, f"{summary[0].upper()}{summary[1:]}.", examples[command])
    add = parser.add_argument
    if command in ("run", "check"):
        add("folder", metavar="DIR")
        add("--input", metavar="NAME=FILE", action="append", default=[], help="default: random")
        add("--seed", type=int, default=0, help="of the random inputs")
    if command == "run":
        add("-o", "--output", metavar="OUT.npz", help="save the outputs")
    if command == "check":
        add("--model", required=True, help="the ONNX model that was compiled")
        add("--tolerance", type=float, help="of the relative error; default: by number format")
    if command == "targets":
        add("name", metavar="NAME", nargs="?")
    return parser


def _fail(message: str, exit_code: int, as_json: bool) -> int:
    from accc.runtime.errors import printable

    print("accc: error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "exit_code": exit_code}))
    return exit_code


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in _COMMANDS else "compile"
    as_json = "--json" in words
    try:
        arguments = _parser(command).parse_args(words)
    except _UsageError as error:
        return _fail(str(error), error.exit_code, as_json)

    from accc.cli.console import notes_on_stderr
    from accc.runtime.errors import Error

    module = "running" if command in ("run", "check") else "compiling"
    try:
        with notes_on_stderr(logging.getLogger("accc")):
            run: Any = getattr(import_module(f"accc.cli.{module}"), f"{command}_command")
            return int(run(arguments))
    except Error as error:
        return _fail(str(error), error.exit_code, as_json)
    except ModuleNotFoundError as error:
        return _fail(f"this command needs the package {error.name}; install it", 3, as_json)
    except MemoryError:
        return _fail("out of memory; use a smaller model, batch or buffer", 2, as_json)
    except KeyboardInterrupt:
        return _fail("interrupted", 130, as_json)
    except BrokenPipeError:
        return 141
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # the error's notes may hold the whole IR
        return _fail(f"internal error, please report it: {error!r}", _INTERNAL_ERROR, as_json)
