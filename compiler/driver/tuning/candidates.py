"""What the workers of `--tune` do with a built candidate: check it and time it."""

import json
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from accc.runtime.artifact import TensorSpec
from accc.runtime.formats import Array, numpy_type
from accc.runtime.loader import load
from accc.runtime.session import Session
from accc.tuning.in_place import Timing

# In a whole program's folder: whether each launch is the product of a pruned layer.
PRODUCTS = "products.json"
# The least tolerance of a result in these formats.
ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2}
# Memory that a kernel fails to write may hold the answer to one set of inputs, but not to two.
_SEEDS = (0, 1)
_TIMING_SECONDS = 0.04
_MAX_REPEATS = 20


@lru_cache(maxsize=16)
def _random(shape: tuple[int, ...], format: str, seed: tuple[int, int]) -> Array:
    rng, dtype = np.random.default_rng(seed), numpy_type(format)
    if dtype.kind in "biu":
        return rng.integers(0, 2 if dtype.kind == "b" else 8, shape, np.uint8).astype(dtype)
    return (rng.random(shape, np.float32) * 2 - 1).astype(dtype)


def run_seeded(session: Session, seed: int) -> list[Array]:
    specs = enumerate(session.get_inputs())
    return session.run(None, {x.name: _random(x.shape, x.dtype, (seed, i)) for i, x in specs})


def _widened(array: Array) -> Array:
    return array if array.dtype.kind in "iu" or array.itemsize > 2 else array.astype(np.float32)


def record(layer: Path, folder: Path) -> float:
    """Keep the reference's results beside the layer, and say how long it took."""
    start = time.monotonic()
    _record(layer, load(folder))
    return time.monotonic() - start


def _record(layer: Path, session: Session) -> None:
    for seed in _SEEDS:
        for number, output in enumerate(run_seeded(session, seed)):
            np.save(layer / f"expected_{seed}_{number}.npy", _widened(output))


def agrees(actual: Array, expected: Array, format: str, tolerance: float) -> bool:
    """Sums in another order round otherwise, which can also tip a few integers by one."""
    actual = _widened(actual)
    if np.array_equal(actual, expected):
        return True
    if numpy_type(format).kind in "biu":
        differences = np.abs(actual.astype(np.float64) - expected)
        return bool(differences.max() <= 1 and differences.mean() <= tolerance)
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return False
        actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    tolerance = max(tolerance, ROUNDING.get(format, 0))
    return bool(np.abs(actual - expected).max() <= tolerance * np.abs(expected).max())


def _mostly_agrees(actual: Array, expected: Array, format: str, tolerance: float) -> bool:
    """A program's integers may be classes, and a near tie can give any other one."""
    few_differ = (
        numpy_type(format).kind in "biu" and (actual != expected).sum() <= tolerance * actual.size
    )
    return bool(few_differ) or agrees(actual, expected, format, tolerance)


def _matches(
    layer: Path, session: Session, tolerance: float, compare: Callable[..., bool] = agrees
) -> bool:
    specs: Sequence[TensorSpec] = session.get_outputs()
    return all(
        compare(output, np.load(layer / f"expected_{seed}_{i}.npy"), specs[i].dtype, tolerance)
        for seed in _SEEDS
        for i, output in enumerate(run_seeded(session, seed))
    )


def _least(measure: Callable[[], float]) -> float:
    times: list[float] = []
    start = time.monotonic()
    while len(times) < _MAX_REPEATS:
        times.append(measure())
        spent = time.monotonic() - start
        if spent > _TIMING_SECONDS * (1 if len(times) >= 3 else 10):
            break
    return max(min(times), 1e-9)


def check_and_time(layer: Path, folder: Path, tolerance: float) -> float | str:
    """The least of several times, or why none counts."""
    session: Any = load(folder)
    if not _matches(layer, session, tolerance):
        return "its output is wrong"
    return _least(lambda: sum(session._kernel_seconds()))


def check_and_time_program(
    source: Path, folder: Path, tolerance: float, is_reference: bool
) -> Timing | str:
    """A launch counts for the next pruned layer, which chooses its layout, or else for the last."""
    session: Any = load(folder)
    if is_reference:
        _record(source, session)
    elif not _matches(source, session, tolerance, _mostly_agrees):
        return "its outputs differ from the first mix's"
    ends = np.flatnonzero(json.loads((folder / PRODUCTS).read_bytes())) + 1
    layers = np.add.reduceat(session._added_seconds(), [0, *ends[:-1]])
    return Timing(_least(session._program_seconds), layers.tolist())
