"""`accc sweep`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

SUMMARY = "compile, and with --data evaluate, every combination of settings"
EXAMPLE = "accc sweep resnet20.onnx --set buffer=16KiB,64KiB --set format=float16,int8 -o sweep"

_SHOWN = ("status", "dram_bytes", "seconds", "joules", "area_mm2", "accuracy", "relative_error")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", type=Path, nargs="+")
    add("-o", "--output", metavar="DIR", required=True, type=Path, help="give it again to resume")
    add("--set", metavar="KEY=V1,V2...", action="append", required=True, help="a setting's values")
    add("--target", metavar="NAME|FILE", help="see `accc targets`; default: npu")
    add("--shape", metavar="INPUT=1x3x224x224", action="append", default=[], help="fix an input")
    add("--data", metavar="DATA.npz", type=Path, help="evaluate each point, as `accc eval` does")
    add("--limit", metavar="N", type=int, help="evaluate on the first N samples")
    add("--calibrate", metavar="DATA.npz", type=Path, help="for quantised formats; default: --data")
    add("--seed-weights", action="store_true", help="make up the weights that a file lacks")
    add("--cluster", metavar="ADDRESS", help="run on the workers of this Dask scheduler")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import progress, show
    from accc.cli.options import parse_shapes
    from accc.runtime.errors import Error
    from accc.tools.sweep.run import Sweep, run_sweep

    axes = _axes(arguments.set)
    sweep = Sweep(
        arguments.models,
        axes,
        arguments.target,
        parse_shapes(arguments.shape),
        arguments.data,
        arguments.calibrate,
        arguments.limit,
        arguments.seed_weights,
    )
    with progress() as step:
        outcome = run_sweep(sweep, arguments.output, arguments.cluster, step)
    if outcome.plot is None:
        raise Error(
            f"every point failed (see {outcome.table}); the first: {outcome.rows[0]['error']}"
        )
    result = {
        "points": outcome.rows,
        "failed": sum("error" in row for row in outcome.rows),
        "resumed": outcome.resumed,
        "table": str(outcome.table),
        "plot": str(outcome.plot),
    }
    named = [*["model"] * (len(arguments.models) > 1), *axes]
    lines = [*_table(outcome.rows, named), "", f"wrote {outcome.table} and {outcome.plot}"]
    show(arguments.json, result, "\n".join(lines))
    return 0


def _axes(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Values are separated as in CSV, so one that has a comma goes in double quotes."""
    import csv

    from accc.runtime.errors import Error

    axes: dict[str, list[str]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        try:
            cells = next(csv.reader([text], skipinitialspace=True, strict=True))
        except csv.Error:
            cells = []
        if not (values := [value for cell in cells if (value := cell.strip())]):
            raise Error(f"--set takes KEY=V1,V2..., not {argument!r}")
        head, dot, rest = key.strip().partition(".")  # the rest may be a layer's name
        axes.setdefault(head.lower() + dot + rest, []).extend(values)
    return {key: list(dict.fromkeys(values)) for key, values in axes.items()}


def _table(rows: Sequence[Mapping[str, Any]], settings: Sequence[str]) -> Iterator[str]:
    def cell(value: Any) -> str:
        return (
            value
            if isinstance(value, str)
            else format(value, ",d" if type(value) is int else ".4g")
        )

    columns = [*settings, *(key for key in _SHOWN if any(key in row for row in rows))]
    cells = [columns, *([cell(row.get(key, "")) for key in columns] for row in rows)]
    notes = ["", *("Pareto-optimal" if row["pareto"] else row.get("error", "") for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line, note in zip(cells, notes, strict=True):
        yield "  ".join([*map(str.rjust, line, widths), note]).rstrip()
