"""Plans the points of a sweep, runs those that are not yet known, and records each as it ends."""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from accc import __version__
from accc.driver.source import DEFAULT_TARGET, ir_path
from accc.driver.workers import Paths, open_workers
from accc.frontend.companions import companions
from accc.frontend.onnx.file import read_model
from accc.runtime.artifact import RELEASED_NAMES, digest
from accc.runtime.errors import Error
from accc.targets import builtin_names, load_target
from accc.tools.sweep.plot import plot
from accc.tools.sweep.point import FAILED, Point, Row, failure, run_point
from accc.tools.sweep.store import PLOT, TABLE, Store
from accc.tools.sweep.table import Result, succeeded, to_csv, to_rows

_log = logging.getLogger("accc")
_MAX_POINTS = 10_000


@dataclass(frozen=True)
class Sweep:
    """`axes` gives each setting its values. Without `calibrate`, `data` gives the scales."""

    model: Path
    axes: Mapping[str, Sequence[str]]
    target: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    data: Path | None = None
    calibrate: Path | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Outcome:
    """`resumed` counts the rows that an earlier run had finished."""

    rows: list[Row]
    resumed: int
    table: Path
    plot: Path | None


def run_sweep(
    sweep: Sweep,
    folder: Path,
    cluster: str | None = None,
    step: Callable[[str], None] = lambda _: None,
) -> Outcome:
    target = sweep.target or DEFAULT_TARGET
    parts = [target] if os.path.isfile(target) else [x.strip() for x in target.split(",")]
    files = _files(sweep, parts)
    # A package's target has Python too, though no file of the user's names it.
    named = {x.resolve() for path in files.values() for x in companions(path)}
    code = {f"{name}.py": x for name, x in load_target(target).code.items() if x not in named}
    inputs = [__version__, _digests({**files, **code}), sweep.shapes, sweep.limit]
    figures: dict[str, Row] = {}
    pending: dict[str, Point] = {}
    planned = []
    for given in _combinations(sweep.axes, target):
        try:
            chosen = load_target(target, given)
            # As the target read them, so a setting that names a file need not find it on a worker.
            values = {
                name: chosen.settings.as_dict().get(name, text) for name, text in given.items()
            }
            stored = RELEASED_NAMES.get(chosen.backend, chosen.backend)
            key = _key([inputs, chosen.describe() | {"backend": stored}])
            pending[key] = Point(parts, values, sweep.shapes, sweep.limit)
        except Error as error:
            values, key = {}, _key(given)
            figures[key] = failure(str(error))
        planned.append((key, given, values))

    def results() -> list[Result]:
        return [
            Result(given, values, figures[key]) for key, given, values in planned if key in figures
        ]

    with open_workers(cluster) as workers:
        store = Store(folder)
        figures |= {key: store.rows[key] for key in pending if key in store.rows}
        keys = [key for key in pending if key not in figures]
        if resumed := len(succeeded(results())):
            _log.info("%d of %d points are done already", resumed, len(planned))
        store.write(PLOT, None)
        step(f"{len(keys)} points to go")
        tasks = [pending[key] for key in keys]
        for done, (i, row) in enumerate(workers.map(run_point, tasks, files, failure), 1):
            figures[keys[i]] = row
            if row["status"] != FAILED:  # a failure may be the machine's, so it is tried again
                store.rows[keys[i]] = row
            store.write(TABLE, to_csv(to_rows(results())))
            step(f"{len(keys) - done} points to go")
    store.write(TABLE, to_csv(rows := to_rows(results())))
    if good := succeeded(results()):
        store.write(PLOT, plot(good))
    return Outcome(rows, resumed, folder / TABLE, folder / PLOT if good else None)


def _files(sweep: Sweep, targets: Sequence[str]) -> Paths:
    """Refuses now what every point would."""
    if sweep.limit is not None and (sweep.data is None or sweep.limit < 1):
        raise Error("--limit takes a positive number of samples, and needs --data")
    if ir_path(sweep.model) is None:
        read_model(sweep.model)
    elif sweep.data:
        raise Error("--data needs an ONNX model, which onnxruntime runs as the reference")
    given = {"model": sweep.model, "data": sweep.data, "calibrate": sweep.calibrate}
    for i, target in enumerate(targets):
        if target.lower() not in builtin_names() and os.path.isfile(target):
            given[f"target{i}"] = Path(target)
    return {key: path.absolute() for key, path in given.items() if path is not None}


def _digests(files: Paths) -> dict[str, list[str]]:
    try:
        return {key: list(map(digest, [path, *companions(path)])) for key, path in files.items()}
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from error


def _combinations(axes: Mapping[str, Sequence[str]], target: str) -> Iterator[dict[str, str]]:
    known = load_target(target).settings.as_dict()
    for name in axes.keys() - known.keys():
        load_target(target, {name: axes[name][0]})  # its error suggests a name
    if (count := prod(map(len, axes.values()))) > _MAX_POINTS:
        raise Error(f"the sweep has {count:,} points, and the limit is {_MAX_POINTS:,}; split it")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _key(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
