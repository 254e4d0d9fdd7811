"""`accc targets`."""

import argparse

SUMMARY = "list the targets, or print one's file"
EXAMPLE = "accc targets npu > mine.toml"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import show
    from accc.targets import builtin_file, builtin_names, load_target

    if arguments.name:
        text = builtin_file(arguments.name).read_text("utf-8").rstrip()
        show(arguments.json, load_target(arguments.name).describe(), text)
        return 0
    summaries = {
        name: builtin_file(name).read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for name in builtin_names()
    }
    text = "\n".join(f"{name:10}{summary}" for name, summary in summaries.items())
    show(arguments.json, {"targets": summaries}, text)
    return 0
