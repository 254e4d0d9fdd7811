"""What the GPU benchmarks share: timing under a CUDA graph, and tables."""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

# Benchmarks that run side by side hold this while they time.
LOCK = Path(tempfile.gettempdir(), "accc-gpu-benchmark.lock")


def microseconds(function: Callable[[], Any], calls: int = 20, rounds: int = 9) -> float:
    """The median time on the device of one of several calls in a graph."""
    for _ in range(2):
        function()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()  # so that the libraries have their workspaces on this stream
        graph.capture_begin()
        for _ in range(calls):
            function()
        graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    times = (a.elapsed_time(b) for a, b in pairwise(marks))
    return statistics.median(times) * 1000 / calls


def kernel_microseconds(function: Callable[[], Any], rounds: int = 5) -> list[float]:
    """What each of accc's kernels adds to a run, with the caches as the one before leaves them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(rounds):
            function()
        torch.cuda.synchronize()
    spans = [x.time_range for x in profile.events() if x.name == "accc_kernel"]
    spans.sort(key=lambda span: span.end)
    count = len(spans) // rounds
    added = [x.end - (spans[i - 1].end if i % count else x.start) for i, x in enumerate(spans)]
    return [statistics.median(added[i::count]) for i in range(count)]


def write_profile(path: Path, report: dict[str, Any], function: Callable[[], Any]) -> None:
    """The report's layers as JSON, each with its `measured` seconds."""
    layers = zip(report["layers"], kernel_microseconds(function), strict=True)
    path.write_text(json.dumps([{**layer, "measured": time / 1e6} for layer, time in layers]))


def allow_tf32(allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def relative_error(actual: Any, expected: Any) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


def machine() -> str:
    cudnn = torch.backends.cudnn.version()
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn}"


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    def cell(value: object) -> str:
        return (
            format(value, ".3g" if value < 100 else ".0f")
            if isinstance(value, float)
            else str(value)
        )

    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(map(cell, cells))} |"

    head = list(head)
    print(line(head), "|---" * len(head) + "|", *map(line, rows), "", sep="\n", flush=True)
