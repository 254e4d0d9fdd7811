"""Fits the FPGA models to a user's own measurements of a network's designs."""

import difflib
import json
import logging
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from accc.driver.compile import Observer, compile_observed
from accc.frontend.onnx.file import Model as OnnxModel
from accc.passes.fpga.network import Network
from accc.runtime import tables
from accc.runtime.errors import Error, suggestion
from accc.scheduling.fpga.board import RESOURCES, Board
from accc.scheduling.fpga.fit import fit_constants
from accc.scheduling.fpga.model import Model
from accc.scheduling.fpga.tree import Count
from accc.targets import Target, load_target
from accc.targets.fpga.hardware import Hardware
from accc.targets.fpga.platform import board_of, model_of
from accc.targets.fpga.settings import FpgaSettings

# Each measured column and the constants that it moves, in the order in which they depend.
_FITS = {
    **{name: [f"{name}_scale"] for name in RESOURCES},
    "fmax_mhz": ["clock_scale"],
    "time_ms": ["cycles_scale", "load_ns", "store_ns", "launch_us"],
}
# A few measurements of the board itself outweigh constants that come from another.
_TRUST = 0.05

_log = logging.getLogger("accc")


def untiled(
    model: OnnxModel,
    target: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> ModuleOp:
    """The IR from which an FPGA's exploration starts."""
    modules: list[ModuleOp] = []
    observer = Observer(after=lambda _, module, __: modules.append(module))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "ir")
        compile_observed(observer, model, folder, target, settings, shapes, emit="untiled")
    return modules[-1]


def _read(path: Path, target: Target[Any]) -> list[tuple[str, dict[str, float]]]:
    """Each row's design, and what was measured of it. A cell may be empty."""
    expected = f"a header with the column design, and any of {', '.join(_FITS)}"
    lines = tables.read_rows(path, tables.read_text(path), _is_header, expected)
    header = next(lines)
    _check_columns(path, header.names)
    body = list(tables.records(path, header, lines))
    columns = {name: header.names.index(name) for name in _FITS if name in header.names}
    commas = any("," in row.cells[i] for row in body for i in columns.values())
    rows = []
    for row in body:
        where, design = f"{path}, line {row.line}", row.cells[header.names.index("design")]
        if design.lower() in ("", "best"):
            raise Error(f"{where}: expected a design's ID")
        values = {
            name: _measurement(f"{where}: {name}", row, i, name in RESOURCES, commas)
            for name, i in columns.items()
            if row.cells[i]
        }
        rows.append((target.changed({"design": design}, where).settings.design, values))
    if not any(values for _, values in rows):
        raise Error(f"{path} has no measurement; its columns are design, {', '.join(_FITS)}")
    return rows


def _is_header(row: tables.Row) -> bool:
    return "design" in row.names and len(row.cells) > 1


def _check_columns(path: Path, names: Sequence[str]) -> None:
    """Other columns are left out, unless one looks like a measurement under a wrong name."""
    known = ["design", *_FITS]
    missing = [name for name in known if name not in names]
    for name in filter(None, names):
        if name in known and names.count(name) > 1:
            raise Error(f"{path} has the column {name!r} twice; remove one")
        if name not in known and difflib.get_close_matches(name, missing):
            raise Error(f"{path} has the column {name!r}; {suggestion(name, missing)}")
        if name not in known:
            _log.info("the column %r of %s is not used", name, path)


def _measurement(where: str, row: tables.Row, column: int, is_count: bool, commas: bool) -> float:
    """Quartus groups a count's thousands with commas, and may give a fraction of an ALM."""
    cell = row.cells[column]
    if is_count and not re.search(r"[.,][0-9]{1,2}$|[eE]", cell):
        value = float(tables.whole_number(where, cell, row.separator))
    else:
        value = tables.real_number(where, cell, points_may_group=commas)
    if value <= 0:
        raise Error(f"{where} must be a positive number, not {cell!r}")
    return value


def _predicted(
    name: str, rows: Sequence[tuple[Hardware, Mapping[str, float]]], board: Board, model: Model
) -> Count:
    """A column of the rows, along the last axis. A time is for the measured clock, if any."""
    values = []
    for hardware, measured in rows:
        used, clock = model.assembly(hardware.parts, board)
        if name == "time_ms":
            values.append(hardware.estimate(board, model, measured.get("fmax_mhz")).seconds * 1e3)
        else:
            values.append(clock if name == "fmax_mhz" else used[name])
    return np.concatenate(np.broadcast_arrays(*map(np.atleast_1d, values)), axis=-1)


def recalibrate(
    model: OnnxModel,
    measurements: Path,
    target_name: str,
    settings: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
) -> tuple[Target[Any], dict[str, dict[str, float]]]:
    """The target with new constants, and each column's mean error before and after."""
    target = load_target(target_name, settings)
    if not isinstance(target.settings, FpgaSettings):
        raise Error(f"only an FPGA's models are calibrated, and {target.name!r} is none")
    rows, board, old = _read(measurements, target), board_of(target), model_of(target)
    network = Network(untiled(model, target_name, settings, shapes), board, old)
    designs = dict.fromkeys(design for design, _ in rows)
    built = {id: network.short_list(network.survey(id))[0].hardware for id in designs}

    new, errors = old, {}
    for name, constants in _FITS.items():
        having = [(built[design], values) for design, values in rows if name in values]
        if not having:
            continue
        measured = np.array([values[name] for _, values in having])

        def predict(trial: Model, name: str = name, having: Any = having) -> Count:
            return _predicted(name, having, board, trial)

        new = fit_constants(new, constants, predict, measured, _TRUST)
        before, after = (float(np.mean(abs(predict(x) / measured - 1))) for x in (old, new))
        errors[name] = {"before": before, "after": after}
    # The coarse model must rank designs as the fine one now does.
    for name in ("load_ns", "store_ns"):
        ratio = new.constants[name] / old.constants[name]
        new = new.changed({f"coarse_{name}": old.constants[f"coarse_{name}"] * ratio})
    shipped = Model.shipped().constants
    changes = {key: float(f"{x:.4g}") for key, x in new.constants.items() if x != shipped[key]}
    return target.changed({"constants": changes, "design": "best"}, str(measurements)), errors


def as_toml(target: Target[Any]) -> str:
    description = target.describe()
    constants = description.pop("constants")
    lines = [f"{key} = {json.dumps(x, ensure_ascii=False)}" for key, x in description.items()]
    return "\n".join([*lines, "", "[constants]", *(f"{k} = {x}" for k, x in constants.items()), ""])
