"""One point of a sweep, as a worker runs it."""

import logging
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeAlias

from accc.backends.backend import Options, pipeline_for
from accc.driver.compile import compile
from accc.driver.workers import Paths
from accc.report.units import is_number
from accc.runtime.errors import Error
from accc.targets import load_target
from accc.tools.evaluate import evaluate

Row: TypeAlias = dict[str, Any]
FAILED, WARNINGS = "failed", "warnings"


@dataclass(frozen=True)
class Point:
    """`targets` are joined. The one at position i is a name, unless there is a file `target{i}`.

    `model` is the key of the model's file.
    """

    targets: Sequence[str]
    settings: Mapping[str, Any]
    shapes: Mapping[str, Sequence[int]]
    limit: int | None
    model: str = "model"
    seed_weights: bool = False


def failure(reason: str) -> Row:
    return {"status": FAILED, "error": " ".join(reason.split())}


def run_point(files: Paths, point: Point) -> Row:
    """Its row, and under `WARNINGS` what it has to say, since a worker has no console."""
    heard, logger = BufferingHandler(sys.maxsize), logging.getLogger("accc")
    heard.setLevel(logging.WARNING)
    logger.addHandler(heard)
    try:
        row = _row(files, point)
    finally:
        logger.removeHandler(heard)
    return row | {WARNINGS: [record.getMessage() for record in heard.buffer]}


def _row(files: Paths, point: Point) -> Row:
    with tempfile.TemporaryDirectory(prefix="accc-") as scratch:
        try:
            return _figures(files, point, Path(scratch, "program"))
        except Error as error:
            reason = str(error)
        except MemoryError:
            reason = "out of memory"
        except Exception as error:  # one point's fault must not cost the others
            reason = f"internal error, please report it: {error!r}"
    # Where the files lie differs from worker to worker, and the table must not.
    folders = {scratch, *(str(path.parent) for path in files.values())} - {os.sep}
    for folder in sorted(folders, key=len, reverse=True):
        reason = reason.replace(folder + os.sep, "")
    return failure(reason)


def _figures(files: Paths, point: Point, folder: Path) -> Row:
    target = ",".join(str(files.get(f"target{i}", x)) for i, x in enumerate(point.targets))
    quantised = pipeline_for(load_target(target, point.settings), Options()).rounding is not None
    calibrate = files.get("calibrate", files.get("data")) if quantised else None
    report = compile(
        files[point.model],
        folder,
        target,
        point.settings,
        point.shapes,
        calibrate=calibrate,
        seed_weights=point.seed_weights,
    ).report
    figures = report | {name: x["used"] for name, x in report.get("resources", {}).items()}
    if "data" in files:
        figures |= evaluate(folder, files[point.model], files["data"], limit=point.limit)
    # Beyond six digits, sums differ with the number of threads.
    return {"status": report.get("status", "ok")} | {
        key: value if isinstance(value, int) else float(f"{value:.6g}")
        for key, value in figures.items()
        if is_number(value)
    }
