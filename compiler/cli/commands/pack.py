"""`accc pack`."""

import argparse
import sys
from pathlib import Path

SUMMARY = "give buffers offsets in one memory, from a CSV of id,lower,upper,size"
EXAMPLE = "accc pack buffers.csv --capacity 1MiB -o packed.csv"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("buffers", metavar="BUFFERS.csv", help="each is alive from lower up to, but not at, upper")
    add("--capacity", metavar="BYTES", required=True, help="such as 1048576 or 1MiB")
    add("-o", "--output", metavar="OUT.csv", help="default: standard output")
    add("--effort", metavar="N", default="60", help="the work limit, roughly seconds; default: 60")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.buffer_table import read_table, write_packing
    from accc.cli.console import show
    from accc.runtime.errors import Error
    from accc.scheduling import packing
    from accc.targets.settings import count, parse_size

    numbers = []
    for option, parse in (("capacity", parse_size), ("effort", count(0))):
        try:
            numbers.append(parse(text := getattr(arguments, option)))
        except ValueError as error:
            raise Error(f"--{option} cannot be {text!r}: {error}") from None
    capacity, effort = numbers
    table, output = read_table(Path(arguments.buffers)), arguments.output
    solution = packing.solve(table.buffers, capacity, effort)
    result = {
        "buffers": len(table.buffers),
        "capacity": capacity,
        "lower_bound_bytes": solution.lower_bound,
        "stop_reason": solution.reason,
    }
    if solution.offsets is None:
        verdict, remedy = ("exists", "") if solution.proven else ("was found", "; raise --effort")
        message = f"no packing in {capacity} bytes {verdict}: {solution.reason}{remedy}"
        print(f"accc: {message}", file=sys.stderr)
        if arguments.json:
            show(True, result | {"status": "infeasible" if solution.proven else "unknown"}, "")
        return 1
    placed = zip(table.buffers, solution.offsets, strict=True)
    height = max((at + b.size for b, at in placed if b.lower < b.upper), default=0)
    result |= {"status": "packed", "height_bytes": height, "offsets": solution.offsets}
    summary = f"packed {len(table.buffers):,} buffers into {height:,} of {capacity:,} bytes"
    if output:
        write_packing(Path(output), table.with_offsets(solution.offsets))
    if output or arguments.json:
        show(arguments.json, result, summary)
    else:
        sys.stdout.buffer.write(table.with_offsets(solution.offsets))
    return 0
