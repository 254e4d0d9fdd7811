"""Times a compiled program, its layers, and onnxruntime on the same inputs."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from accc.driver.output import amend
from accc.frontend.onnx.file import Model
from accc.report.page import PAGE, to_html
from accc.runtime import Error, Session, StatefulSession
from accc.runtime.artifact import REPORT, Artifact
from accc.runtime.data import random_inputs
from accc.runtime.formats import Array
from accc.tools.folders import Steps, fixed_inputs
from accc.tools.reference import reference_runner

Figures = dict[str, Any]

# Without counts, warming up and timing each go on for about this long, within these limits.
_WARM_SECONDS, _WARM_RUNS = 0.3, (2, 100)
_SECONDS, _RUNS = 2.0, (5, 2000)
# What stands beside a layer's time, and its key in the report.
_ESTIMATES = {"bound_seconds": "bound_seconds", "modelled_seconds": "seconds"}


@dataclass(frozen=True)
class Timer:
    warmup: int | None = None
    repeats: int | None = None

    def __post_init__(self) -> None:
        if (self.warmup or 0) < 0 or (self.repeats is not None and self.repeats < 1):
            raise Error("--warmup must not be negative, and --repeats must be positive")

    def __call__(self, run: Callable[[], object], samples: int) -> Figures:
        warm = _times(run, self.warmup, _WARM_SECONDS, _WARM_RUNS)
        times = _times(run, self.repeats, _SECONDS, _RUNS)
        median = float(np.median(times))
        return {
            "median_seconds": median,
            "p99_seconds": float(np.percentile(times, 99, method="higher")),
            "least_seconds": min(times),
            "samples_per_second": samples / median,
            "warmup": len(warm),
            "repeats": len(times),
        }


def _times(
    run: Callable[[], object], count: int | None, seconds: float, limits: tuple[int, int]
) -> list[float]:
    (least, most), times = limits if count is None else (count, count), list[float]()
    end = time.perf_counter() + seconds
    while len(times) < least or (len(times) < most and time.perf_counter() < end):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def bench(
    folder: Path,
    session: Session,
    given: Mapping[str, Array],
    seed: int,
    timer: Timer,
    model: Model | None,
) -> Figures:
    """Whole runs, from and to host arrays. A cache is timed at the run that fills it."""
    artifact, feed, result = Artifact(folder), dict(given), Figures()
    manifest, report = artifact.manifest, artifact.json(REPORT)
    others, samples, length = fixed_inputs(manifest), 1, 0
    if isinstance(session, StatefulSession):
        steps = Steps(manifest, session)
        length = session.capacity - steps.tokens
        session.reset(state := steps.state(length))
        feed = feed or steps.feed(random_inputs(session.programs[0].get_inputs(), seed))
        others, samples = state | steps.fixed(), steps.tokens or 1
        result |= {"cached_tokens": length} if steps.tokens else {}
    feed = feed or random_inputs(session.get_inputs(), seed)

    def run() -> None:
        if isinstance(session, StatefulSession):
            session.length = length
        session.run(None, feed)

    first = [np.shape(feed.get(spec.name, ())) for spec in session.get_inputs()][:1]
    samples *= first[0][0] if first and len(first[0]) > 1 else 1
    result |= timer(run, samples) | {"simulated": session.programs[0].SIMULATED}
    if "seconds" in report:
        result["modelled_seconds"] = report["seconds"]
    if "layers" in report and (measured := session.programs[0].device_seconds()):
        result["device_seconds"], each = measured
        result["layers"] = [
            {"name": layer["name"], "op": layer["op"], "seconds": max(seconds, 0.0)}
            | {key: layer[own] for key, own in _ESTIMATES.items() if own in layer}
            for layer, seconds in zip(report["layers"], each, strict=True)
        ]
        bounds = session.programs[0].bound_seconds() or ()
        for layer, seconds in zip(result["layers"], bounds, strict=False):
            layer["bound_seconds"] = seconds
    if model is not None:
        names = [spec["name"] for spec in manifest["outputs"]]
        whole = feed | {name: np.array(x) for name, x in others.items()}
        peer = reference_runner(model, whole, names, optimised=True)
        result["onnxruntime"] = timer(lambda: peer(whole), samples)
        result["speedup"] = result["onnxruntime"]["median_seconds"] / result["median_seconds"]
    return result


def add_to_report(folder: Path, figures: Figures) -> None:
    report = Artifact(folder).json(REPORT)
    report["bench"] = {key: x for key, x in figures.items() if key != "layers"}
    for layer, timed in zip(report["layers"], figures.get("layers", ()), strict=False):
        layer["bench_seconds"] = timed["seconds"]
    amend(folder, {REPORT: json.dumps(report, indent=1) + "\n", PAGE: to_html(report)})
