"""The `accc` command: finds the subcommand, and turns errors into messages and exit codes."""

import argparse
import io
import json
import logging
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NoReturn

_INTERNAL_ERROR = 70

_PACKAGE = "accc.cli.commands"


class _UsageError(Exception):
    exit_code = 2


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, example: str, more: str = "") -> None:
        super().__init__(
            prog=f"accc {command}".strip(),
            description=f"{description[0].upper()}{description[1:]}.",
            epilog=f"{more}example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--json", action="store_true", help="print one JSON object")

    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}; see `{self.prog} --help`")


def _commands() -> dict[str, ModuleType]:
    names = [path.stem for path in Path(__file__).with_name("commands").glob("[!_]*.py")]
    return {name: import_module(f"{_PACKAGE}.{name}") for name in sorted(names)}


def _parser(command: str, commands: Mapping[str, ModuleType]) -> _Parser:
    module = commands[command]
    if command == "compile":
        width = max(map(len, commands)) + 2
        lines = [f"  accc {n:{width}}{m.SUMMARY}\n" for n, m in commands.items() if m is not module]
        parser = _Parser("", module.SUMMARY, module.EXAMPLE, f"other commands:\n{''.join(lines)}\n")
    else:
        parser = _Parser(command, module.SUMMARY, module.EXAMPLE)
    module.configure(parser)
    return parser


def _fail(message: str, exit_code: int, as_json: bool) -> int:
    from accc.runtime.errors import printable

    print("accc: error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "exit_code": exit_code}))
    return exit_code


def parse(words: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    """The module of the command that the words name, and its arguments."""
    commands = _commands()
    command, rest = (words[0], words[1:]) if words and words[0] in commands else ("compile", words)
    return commands[command], _parser(command, commands).parse_args(rest)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    as_json = "--json" in words
    try:
        command, arguments = parse(words)
    except _UsageError as error:
        return _fail(str(error), error.exit_code, as_json)

    from accc.cli.console import notes_on_stderr
    from accc.runtime.errors import Error

    try:
        with notes_on_stderr(logging.getLogger("accc")):
            return int(command.execute(arguments))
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
