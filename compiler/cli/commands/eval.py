"""`accc eval`."""

import argparse
import math
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

SUMMARY = "measure a compiled folder's accuracy beside the float model's"
EXAMPLE = "accc eval out --model resnet20.onnx --data cifar10.npz"

_SHOWN = 10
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
    add("--report", action="store_true", help="add the figures to the folder's report")
    add("--diagnose", action="store_true", help="rank what loses accuracy, and search for formats")
    add("--calibrate", metavar="DATA.npz", help="with --diagnose: inputs that give new scales")
    add("-o", "--output", metavar="FILE", type=Path, help="default: DIR/formats.toml")


def execute(arguments: argparse.Namespace) -> int:
    from accc.cli.console import progress, show
    from accc.driver.workers import open_workers
    from accc.tools.evaluate import evaluate
    from accc.tools.metrics import load_metric

    start, file = time.perf_counter(), _formats_file(arguments)
    files = arguments.folder, arguments.model, arguments.data
    # A user's metric may print, and standard output is for the result alone.
    with progress() as step, redirect_stdout(sys.stderr), open_workers(arguments.cluster) as pool:
        metric = None if arguments.metric is None else load_metric(arguments.metric)
        options = {"limit": arguments.limit, "metric": metric, "workers": pool, "step": step}
        result: dict[str, Any] = dict(evaluate(*files, **options))
        lines = _table(result)
        if arguments.report:
            from accc.tools.accuracy_report import add_accuracy

            add_accuracy(Path(arguments.folder), result)
        if arguments.diagnose:
            from accc.tools.diagnosis.diagnose import diagnose
            from accc.tools.diagnosis.saving import save

            diagnosis = diagnose(*files, calibrate=arguments.calibrate, **options)
            if diagnosis.file and file:
                save(diagnosis.file, file)
                diagnosis.result["proposal"]["settings"] = {"formats": str(file)}
            result["diagnosis"] = diagnosis.result
            lines += [*_ranking(diagnosis.result), *_proposal(diagnosis.result["proposal"])]
    result["seconds"] = round(time.perf_counter() - start, 3)
    show(arguments.json, _finite(result), "\n".join(lines))
    return 0


def _formats_file(arguments: argparse.Namespace) -> Path | None:
    """Where --diagnose is to write. Bad usage is refused here, before the long runs."""
    from accc.runtime.errors import Error

    if not arguments.diagnose:
        if arguments.calibrate or arguments.output:
            raise Error("--calibrate and -o go with --diagnose; a compiled folder has its scales")
        return None
    from accc.tools.diagnosis.diagnose import takes_formats_file
    from accc.tools.diagnosis.saving import destination

    if takes_formats_file(folder := Path(arguments.folder)):
        return destination(arguments.output, folder)
    if arguments.output:
        raise Error("this target has no formats file; --diagnose prints its proposal as settings")
    return None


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


def _ranking(diagnosis: Mapping[str, Any]) -> list[str]:
    from accc.runtime.errors import printable

    tensors = diagnosis["tensors"]
    if not tensors:
        return ["", "No tensor is rounded."]

    def share(tensor: Mapping[str, Any], key: str) -> str:
        return f"{tensor[key]:,} ({tensor[key] / tensor['count']:.1%})"

    rows = [["layer", "tensor", "format", "output error", "own error", "saturated", "underflowed"]]
    rows += [
        [printable(x["layer"]), x["tensor"], x["format"]]
        + [f"{x[key]:.2%}" for key in ("output_error", "own_error")]
        + [share(x, key) for key in ("saturated", "underflowed")]
        for x in tensors[:_SHOWN]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layers = (f"{printable(x['name'])} ({x['output_error']:.2%})" for x in diagnosis["layers"][:5])
    return [
        "",
        f"The worst of {len(tensors)} tensors, each alone, on {diagnosis['ranked_on']} samples:",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        f"All tensors together: {diagnosis['together_error']:.2%}",
        f"The worst layers: {', '.join(layers)}",
    ]


def _proposal(proposal: Mapping[str, Any]) -> list[str]:
    verdict = "The narrowest formats found that keep the float model's result"
    if not proposal["restored"]:
        verdict = (
            "No formats were found that keep the float model's result. These come close to the best"
        )
    bits = ", ".join(f"{name} {width:.1f}" for name, width in proposal["bits"].items())
    if proposal["simulated"]:
        pairs = (f"{key}={value}" for key, value in proposal["settings"].items())
        how = " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
        basis = "Compiled with them, and simulated:"
    else:
        how = ", ".join(f"{name} {format}" for name, format in proposal["formats"].items())
        basis = "The hardware's widths are fixed, so this is an estimate, from the float model:"
    return ["", f"{verdict} (mean bits: {bits}):", f"  {how}", basis, *_table(proposal)]
