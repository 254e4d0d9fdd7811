"""Compiles for `npu` and simulates, for the benchmarks of traffic and time."""

import logging
import math
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import accc
from accc.driver.compile import Observer, compile_observed
from accc.runtime.data import random_inputs

# Scales come from random inputs here, since they do not change the traffic.
logging.getLogger("accc").setLevel(logging.ERROR)


def simulate(folder: Path, report: dict[str, Any], model: onnx.ModelProto | None = None) -> float:
    """Confirms the report's counts. With a `model`, gives the error against onnxruntime."""
    session = accc.runtime.load(folder / "out")
    feed = random_inputs(session.get_inputs(), 0)
    found = session.run(None, feed)[0]
    assert all(session.counters[key] == report[key] for key in ("dram_bytes", "cycles"))
    if model is None:
        return math.nan
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def compile_and_run(
    model: onnx.ModelProto,
    folder: Path,
    settings: dict[str, Any],
    run: bool = True,
    target: str | Path = "npu",
) -> tuple[dict[str, Any], int, Counter[str]]:
    """The report; the bytes moved, which the simulator must confirm; each step's CPU seconds."""
    marks: list[tuple[str, float]] = []
    observer = Observer(step=lambda name: marks.append((name, time.process_time())))
    program = compile_observed(observer, model, folder / "out", target, settings)
    seconds: Counter[str] = Counter()
    for (name, start), (_, end) in pairwise([*marks, ("", time.process_time())]):
        seconds[name] += end - start
    if run:
        simulate(folder, program.report)
    return program.report, program.report["dram_bytes"], seconds
