"""Compiles a model for several sizes into one folder, with one copy of the weights."""

import hashlib
import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from math import ceil, prod
from pathlib import Path
from typing import Any

from xdsl.ir import SSAValue

from accc.backends.backend import backend_of
from accc.dialects import nn, program
from accc.dialects.attributes import bytes_of, format_of
from accc.dialects.weights import content_key
from accc.driver.output import manifest_text, publish, scratch_beside
from accc.driver.workers import Paths
from accc.driver.workers.local import LocalWorkers
from accc.frontend.binding import Binding
from accc.frontend.onnx.file import Model
from accc.frontend.onnx.importer import import_onnx
from accc.runtime import artifact
from accc.runtime.artifact import Artifact
from accc.runtime.errors import Error
from accc.runtime.formats import Array, width
from accc.runtime.integers import round_up
from accc.runtime.numbers.spec import Spec
from accc.targets import Target
from accc.targets.numerics import AUTO

_log = logging.getLogger("accc")

MOST_PROGRAMS = 64
# A step reads its whole cache, filled or not. Smaller caches keep what it reads for nothing within
# this share of the rest, unless that takes over `_MOST_CACHES`. Their capacities are rounded up.
_SPARE, _MOST_CACHES, _ROUNDED = 0.09, 16, 16
_TOTALS = ("macs", "seconds", "dram_bytes", "floor_bytes", "kernel_launches", "arena_bytes")

# Compiles with this binding into this folder.
Compiler = Callable[[Binding, Path], object]


def combinations(dims: Mapping[str, int | Sequence[int]]) -> list[dict[str, int]]:
    """Smaller sizes first."""
    choices = {}
    for name, given in dims.items():
        sizes: list[Any] = list(given) if hasattr(given, "__iter__") else [given]
        if not sizes or not all(hasattr(n, "__index__") and n > 0 for n in sizes):
            raise Error(f"--dim: the sizes of {name!r} must be positive integers, not {given}")
        choices[name] = sorted(set(map(int, sizes)))
    _check_count(prod(map(len, choices.values())))
    return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]


def _check_count(count: int) -> None:
    if count > MOST_PROGRAMS:
        raise Error(
            f"{count:,} programs exceed the limit of {MOST_PROGRAMS}; give --dim fewer sizes"
        )


def with_caches(
    model: Model,
    target: Target[Any],
    shapes: Mapping[str, Sequence[int]] | None,
    outputs: Sequence[str] | None,
    bindings: Sequence[Binding],
) -> list[Binding]:
    """Each binding at each capacity through which a cache grows. The largest sizes decide those."""
    most, least_step = bindings[-1].capacity or 0, backend_of(target.backend).cache_step
    if most <= least_step:
        return list(bindings)
    module, _ = import_onnx(model, shapes, outputs, bindings[-1])
    state = program.note(program.main_function(module), program.STATE)
    cached = [x for x, _, axis in program.state_of(module) if axis is not None]
    constants = (op.result for op in module.walk() if isinstance(op, nn.WeightOp))
    stored = sum(bytes_of(x) for x in constants if not _is_table(x))
    if (narrow := vars(target.settings).get("weights", AUTO)) != AUTO:
        stored = stored * Spec.parse(narrow).bits // (8 * width(format_of(cached[0])))
    found = capacities(
        most,
        stored * most / sum(map(bytes_of, cached)),
        max(least_step, state["tokens"]),
        min(_MOST_CACHES, MOST_PROGRAMS // len(bindings)),
    )
    found = [x for x in found if x >= max(state["tokens"], 2)]
    return [replace(x, capacity=capacity) for capacity in found for x in bindings]


def _is_table(x: SSAValue) -> bool:
    """Whether a step reads only a few rows of it."""
    users = (use.operation for use in x.uses)
    return all(
        isinstance(op, nn.GatherOp) or (isinstance(op, nn.DequantizeOp) and _is_table(op.result))
        for op in users
    )


def capacities(most: int, weights: float, least_step: int, count: int) -> list[int]:
    """Up to `count`, in rising order. `weights` is as many tokens as take the weights' bytes."""
    spare = _SPARE
    while True:
        found = [most]
        while len(found) <= count:
            below = min((found[0] - spare * weights) / (1 + spare), found[0] - least_step)
            if below <= 0:
                return found
            found.insert(0, round_up(ceil(below), _ROUNDED))
        spare, least_step = spare * 1.1, least_step + (spare > 1) * least_step


def _compile(paths: Paths, task: tuple[Compiler, Binding, str]) -> None:
    compiler, binding, name = task
    try:
        compiler(binding, paths["scratch"] / name)
    except Error as error:
        sizes = " ".join(f"{key}={n}" for key, n in binding.dims.items())
        raise type(error)(f"with {sizes}: {error}" if sizes else str(error)) from None


def _compile_apart(paths: Paths, task: tuple[Compiler, Binding, str]) -> list[tuple[int, str]]:
    """In a worker, whose notes and warnings go back to the caller's log."""
    _log.setLevel(logging.INFO)
    _log.addHandler(handler := BufferingHandler(sys.maxsize))
    try:
        _compile(paths, task)
        return [(record.levelno, record.getMessage()) for record in handler.buffer]
    finally:
        _log.removeHandler(handler)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    try:
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(folder.resolve()) as scratch:
            yield scratch
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror or error}") from error


def compile_all(
    compiler: Compiler,
    bindings: Sequence[Binding],
    folder: Path,
    parallel: bool,
    step: Callable[[str], None],
) -> dict[str, Any]:
    """Writes the folder, and gives its report."""
    names = [f"program_{i}" for i in range(len(bindings))]
    tasks = [(compiler, *pair) for pair in zip(bindings, names, strict=True)]
    step(f"compile {len(tasks)} programs")
    with _scratch(folder) as scratch:
        paths = {"scratch": scratch}
        if parallel:
            logs = sorted(LocalWorkers().map(_compile_apart, tasks[::-1], paths))
            for level, message in dict.fromkeys(x for _, log in logs for x in log):
                _log.log(level, "%s", message)
        else:
            for task in tasks:
                _compile(paths, task)
        step("write")
        parts = [Artifact(scratch / name) for name in names]
        programs = [
            {"folder": name, "dims": dict(x.dims)}
            | ({"cache": x.capacity} if x.capacity else {})
            | {key: value for key, value in part.json(artifact.REPORT).items() if key in _TOTALS}
            for name, x, part in zip(names, bindings, parts, strict=True)
        ]
        files, weights = _joined(parts)
    first = parts[0].manifest
    size = sum(x.nbytes for x in weights.values())
    report = {"target": first["target"], "programs": programs, "weight_bytes": size}
    files[artifact.REPORT] = json.dumps(report, indent=1) + "\n"
    keys = ("backend", "target", "inputs", "outputs", "defaults", "empty")
    publish(folder, {key: first[key] for key in keys} | {"programs": names}, files, weights)
    return report


def _joined(parts: Sequence[Artifact]) -> tuple[dict[str, str | bytes], dict[str, Array]]:
    """The files of the whole folder, and its weights."""
    backend, weights = backend_of(parts[0].manifest["backend"]), dict[str, Array]()
    files: dict[str, str | bytes] = {}
    stored: dict[object, str] = {}
    for part in parts:
        own = set(part.manifest["files"])
        if backend.shares_weights:
            own.remove(artifact.WEIGHTS)
            arrays, names = part.weights(), part.manifest.setdefault(artifact.SHARED, {})
            for handle, x in arrays.items():
                names[handle] = stored.setdefault(content_key(x), f"w{len(stored)}")
                weights.setdefault(names[handle], x)
        files |= {
            f"{part.folder.name}/{name}": part.path(name).read_bytes() for name in sorted(own)
        }
    if backend.join:
        backend.join({x.folder.name: x.manifest for x in parts}, files, weights)
    for part in parts:
        prefix = f"{part.folder.name}/"
        digests = {
            name.removeprefix(prefix): hashlib.sha256(
                x.encode() if isinstance(x, str) else x
            ).hexdigest()
            for name, x in files.items()
            if name.startswith(prefix)
        }
        files[prefix + artifact.MANIFEST] = manifest_text(part.manifest, digests)
    return files, weights
