"""Adds what `accc eval` measured to a compiled folder's report."""

import json
from collections.abc import Mapping
from pathlib import Path

from accc.driver.output import amend
from accc.report.page import PAGE, to_html
from accc.report.units import is_number
from accc.runtime.artifact import REPORT, Artifact

_METRICS = ("accuracy", "perplexity", "metric", "relative_error")


def add_accuracy(folder: Path, figures: Mapping[str, float]) -> None:
    finite = {key: value for key, value in figures.items() if is_number(value)}
    metrics = [
        {"name": name, "value": finite[name], "reference": finite.get(f"reference_{name}")}
        for name in _METRICS
        if name in finite
    ]
    accuracy = {"samples": figures["samples"], "metrics": metrics}
    report = Artifact(folder).json(REPORT) | {"accuracy": accuracy}
    amend(folder, {REPORT: json.dumps(report, indent=1) + "\n", PAGE: to_html(report)})
