"""`accc eval`."""

import argparse
import math
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

SUMMARY = "measure a compiled folder's accuracy beside the float model's"
EXAMPLE = "accc eval out --model resnet20.onnx --data cifar10.npz"

_ROWS = {
    "accuracy": "top-1",
    "top5_accuracy": "top-5",
    "perplexity": "perplexity",
    "metric": "metric",
    "accuracy_change": "top-1 change",
    "agreement": "same top-1",
    "relative_error": "relative error",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR")
    add("--model", required=True, help="the ONNX model that was compiled")
    add("--data", metavar="DATA.npz", required=True, help="its inputs, and perhaps `labels`")
    add("--limit", metavar="N", type=int, help="use the first N samples")
    add("--metric", metavar="FILE.py:FUNCTION", help="also score with FUNCTION(outputs, labels)")
    add("--cluster", metavar="ADDRESS", help="run on the workers of this Dask scheduler")


def execute(arguments: argparse.Namespace) -> int:
    from accc.analysis.evaluate import evaluate
    from accc.cli.console import progress, show
    from accc.driver.workers import open_workers

    start = time.perf_counter()
    # A user's metric may print, and standard output is for the result alone.
    with progress() as step, redirect_stdout(sys.stderr), open_workers(arguments.cluster) as pool:
        figures = evaluate(
            arguments.folder,
            arguments.model,
            arguments.data,
            limit=arguments.limit,
            metric=arguments.metric,
            workers=pool,
            step=step,
        )
    result = {**figures, "seconds": round(time.perf_counter() - start, 3)}
    show(arguments.json, _finite(result), "\n".join(_table(figures)))
    return 0


def _finite(data: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_finite(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _table(figures: Mapping[str, float]) -> list[str]:
    def cell(key: str) -> str:
        if key not in figures:
            return ""
        style = "+.2%" if "change" in key else ".2%" if "acc" in key or "agree" in key else ".4g"
        value, low, high = (figures[key + end] for end in ("", "_low", "_high"))
        interval = f" ({low:{style}} to {high:{style}})" if math.isfinite(low + high) else ""
        return f"{value:{style}}{interval}"

    rows = [(f"{figures['samples']:,} samples", "compiled (95% interval)", "float reference")]
    rows += [(n, cell(key), cell(f"reference_{key}")) for key, n in _ROWS.items() if key in figures]
    return [f"{name:16}{ours:34}{theirs}".rstrip() for name, ours, theirs in rows]
