"""What the workers of `--tune` do: build a candidate of one layer, check it and time it."""

import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from accc.runtime.artifact import TensorSpec
from accc.runtime.formats import Array, numpy_type
from accc.runtime.loader import load
from accc.runtime.session import Session
from accc.targets import Target
from accc.tuning.space import Config

IR = "layer.mlir"
# Memory that a kernel fails to write may hold the answer to one set of inputs, but not to two.
_SEEDS = (0, 1)
_TIMING_SECONDS = 0.04
_MAX_REPEATS = 20


def build(target: Target, layer: Path, config: Config | None, folder: Path) -> None:
    """Take the layer's IR through the last stage, into a compiled folder without a report."""
    # The process that times kernels needs none of these.
    from accc.dialects import looptree as lt
    from accc.dialects import program
    from accc.dialects.attributes import format_of, shape_of
    from accc.dialects.text import from_text, new_context
    from accc.dialects.weights import Weights, attach_weights
    from accc.driver.output import publish
    from accc.driver.pipelines import Options, pipeline_for
    from accc.driver.tuning.configure import ConfigurePass
    from accc.passes.configured import CONFIG

    ctx, pipeline = new_context(), pipeline_for(target, Options())
    module = from_text(ctx, (layer / IR).read_text("utf-8"))
    weights, block = Weights.open(module, layer), program.main_block(module)
    attach_weights(ctx, weights)
    for op in block.ops:
        if isinstance(op, lt.NestOp) and config is not None:
            op.attributes[CONFIG] = program.to_attribute(config)
    for each in list(pipeline.stages.values())[-1]:
        if not isinstance(each, ConfigurePass):
            each.apply(ctx, module)
    emitted = pipeline.emit(module, target, weights)
    if pipeline.build:
        pipeline.build(emitted)
    manifest: dict[str, Any] = {"backend": target.backend, "target": target.describe()}
    for role, values in (("inputs", block.args), ("outputs", program.returned(block))):
        manifest[role] = [
            {"name": f"{role}{i}", "shape": shape_of(x), "dtype": format_of(x)}
            for i, x in enumerate(values)
        ]
    stored = weights.used_by(module) if emitted.weights is None else emitted.weights
    publish(folder, manifest | {"batched_inputs": []}, emitted.files, stored)
    if pipeline.tuning and pipeline.tuning.compiled_at_run:
        run_seeded(load(folder), 0)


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
    start, session = time.monotonic(), load(folder)
    for seed in _SEEDS:
        for number, output in enumerate(run_seeded(session, seed)):
            np.save(layer / f"expected_{seed}_{number}.npy", _widened(output))
    return time.monotonic() - start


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
    tolerance = max(tolerance, {"float16": 4e-3, "bfloat16": 3e-2}.get(format, 0))
    return bool(np.abs(actual - expected).max() <= tolerance * np.abs(expected).max())


def check_and_time(layer: Path, folder: Path, tolerance: float) -> float | str:
    """The least of several times, or why none counts."""
    session: Any = load(folder)
    specs: Sequence[TensorSpec] = session.get_outputs()
    for seed in _SEEDS:
        for number, output in enumerate(run_seeded(session, seed)):
            expected = np.load(layer / f"expected_{seed}_{number}.npy")
            if not agrees(output, expected, specs[number].dtype, tolerance):
                return "its output is wrong"
    times: list[float] = []
    start = time.monotonic()
    while len(times) < _MAX_REPEATS:
        times.append(sum(session._kernel_seconds()))
        spent = time.monotonic() - start
        if spent > _TIMING_SECONDS * (1 if len(times) >= 3 else 10):
            break
    return max(min(times), 1e-9)
