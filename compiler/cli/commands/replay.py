"""`accc replay`."""

import argparse
from pathlib import Path

SUMMARY = "step through a recorded trace, and compare what it gives"
EXAMPLE = "accc replay --target flexasr lstm.csv"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", help="an AXI CSV file, or JSON of VTA, FlexASR or HLSCNN")
    add("--target", metavar="NAME|FILE", required=True, help="vta, flexasr, hlscnn or your own")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a target's setting")


def execute(arguments: argparse.Namespace) -> int:
    from dataclasses import asdict

    from accc.cli.console import progress, show
    from accc.cli.options import parse_settings
    from accc.runtime.errors import Error
    from accc.runtime.ila.replay import replay
    from accc.runtime.ila.traces import read_trace
    from accc.targets import load_target
    from accc.targets.offload.accelerators import load

    found = load(load_target(arguments.target, parse_settings(arguments.set)))
    if len(found) > 1:
        raise Error(f"a trace is for one accelerator; give --target {' or '.join(found)}")
    (accelerator,) = found.values()
    with progress() as step:
        step("replay")
        outcome = replay(accelerator.ila, read_trace(Path(arguments.trace)))
    if wrong := outcome.difference:
        text = (
            f"DIFFERS at {wrong.where}: byte {wrong.byte} of the word at {wrong.address:#010x}"
            f"\n  expected {wrong.expected}\n  got      {wrong.actual}"
        )
    elif outcome.checked_bytes:
        text = f"matches: {outcome.checked_bytes:,} bytes after {outcome.commands:,} commands"
    else:
        text = f"ran {outcome.commands:,} commands; the trace has no values to compare"
    show(arguments.json, {"passed": wrong is None, **asdict(outcome)}, text)
    return int(wrong is not None)
