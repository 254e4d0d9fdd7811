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
from accc.tools.sweep.point import FAILED, WARNINGS, Point, Row, failure, run_point
from accc.tools.sweep.store import PLOT, TABLE, Store
from accc.tools.sweep.table import ALL, MODEL, Result, succeeded, to_csv, to_rows, with_totals

_log = logging.getLogger("accc")
_MAX_POINTS = 10_000


@dataclass(frozen=True)
class Sweep:
    """`axes` gives each setting its values. Without `calibrate`, `data` gives the scales."""

    models: Sequence[Path]
    axes: Mapping[str, Sequence[str]]
    target: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    data: Path | None = None
    calibrate: Path | None = None
    limit: int | None = None
    seed_weights: bool = False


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
    models = {key: path for key, path in files.items() if key.startswith(MODEL)}
    shared = {key: path for key, path in files.items() if key not in models} | code
    inputs = {
        key: [__version__, _digests({MODEL: path, **shared}), sweep.shapes, sweep.limit]
        + ["seeded"] * sweep.seed_weights
        for key, path in models.items()
    }
    names = dict(zip(models, map(str, sweep.models), strict=True))
    figures: dict[str, Row] = {}
    pending: dict[str, Point] = {}
    planned = []
    for given, model in itertools.product(_combinations(sweep, target), models):
        try:
            chosen = load_target(target, given)
            # As the target read them, so a setting that names a file need not find it on a worker.
            values = {
                name: _read_back(chosen.settings.as_dict(), name, x) for name, x in given.items()
            }
            stored = RELEASED_NAMES.get(chosen.backend, chosen.backend)
            key = _key([inputs[model], chosen.describe() | {"backend": stored}])
            pending[key] = Point(
                parts, values, sweep.shapes, sweep.limit, model, sweep.seed_weights
            )
        except Error as error:
            values, key = {}, _key(given)
            figures[key] = failure(str(error))
        planned.append((key, {MODEL: names[model], **given} if len(models) > 1 else given, values))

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
            for warning in row.pop(WARNINGS, ()):
                _log.warning(warning)
            figures[keys[i]] = row
            if row["status"] != FAILED:  # a failure may be the machine's, so it is tried again
                store.rows[keys[i]] = row
            store.write(TABLE, to_csv(to_rows(with_totals(results(), len(models)))))
            step(f"{len(keys) - done} points to go")
    every = with_totals(results(), len(models))
    store.write(TABLE, to_csv(rows := to_rows(every)))
    good = succeeded(every)
    if good := [x for x in good if x.given.get(MODEL) == ALL] or good:
        store.write(PLOT, plot(good))
    return Outcome(rows, resumed, folder / TABLE, folder / PLOT if good else None)


def _files(sweep: Sweep, targets: Sequence[str]) -> Paths:
    """Refuses now what every point would."""
    if sweep.limit is not None and (sweep.data is None or sweep.limit < 1):
        raise Error("--limit takes a positive number of samples, and needs --data")
    if len(sweep.models) > 1 and (sweep.data or sweep.calibrate or sweep.shapes):
        raise Error("--data, --calibrate and --shape belong to one model; sweep each by itself")
    if len({*sweep.models}) < len(sweep.models):
        raise Error("a model is given twice")
    given = {"data": sweep.data, "calibrate": sweep.calibrate}
    for i, model in enumerate(sweep.models):
        given[f"{MODEL}{i or ''}"] = model
        if ir_path(model) is None:
            read_model(model)
        elif sweep.data:
            raise Error("--data needs an ONNX model, which onnxruntime runs as the reference")
    for i, target in enumerate(targets):
        if target.lower() not in builtin_names() and os.path.isfile(target):
            given[f"target{i}"] = Path(target)
    return {key: path.absolute() for key, path in given.items() if path is not None}


def _digests(files: Paths) -> dict[str, list[str]]:
    try:
        return {key: list(map(digest, [path, *companions(path)])) for key, path in files.items()}
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from error


def _read_back(settings: Any, name: str, text: str) -> Any:
    """A setting's value as the target read it. A key such as `levels.local.size` is nested."""
    for key in name.lower().split("."):
        settings = settings.get(key, text) if isinstance(settings, Mapping) else text
    return settings


def _combinations(sweep: Sweep, target: str) -> Iterator[dict[str, str]]:
    axes, known = sweep.axes, load_target(target).settings.as_dict()
    for name in axes.keys() - known.keys():
        load_target(target, {name: axes[name][0]})  # its error suggests a name
    if (count := len(sweep.models) * prod(map(len, axes.values()))) > _MAX_POINTS:
        raise Error(f"the sweep has {count:,} points, and the limit is {_MAX_POINTS:,}; split it")
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _key(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
