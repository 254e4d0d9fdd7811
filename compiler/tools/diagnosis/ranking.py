"""Measures what each tensor's format does to the model's outputs, with all others in float."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accc.runtime.formats import Array
from accc.runtime.numbers import Census
from accc.tools.diagnosis.emulation import Formats, Graph, Site, Trial, Values, rounded

Feeds = Sequence[Mapping[str, Array]]


class _Loss:
    """Sums of squares, of differences and of the values that they are differences from."""

    def __init__(self) -> None:
        self._error = self._size = 0.0

    def add(self, actual: Array, expected: Array) -> None:
        finite = np.isfinite(expected)
        with np.errstate(all="ignore"):
            wanted = expected[finite].astype(np.float64)
            error = float(np.square(actual[finite] - wanted).sum())
            self._size += float(np.square(wanted).sum())
        self._error += math.inf if math.isnan(error) else error

    @property
    def relative(self) -> float:
        return math.sqrt(self._error / (self._size or 1))


def output_errors(graph: Graph, formats: Formats, feeds: Feeds) -> dict[Site, float]:
    """The relative error of the worst output when each site alone has its format."""
    trials = {site: Trial(graph, {site: stored}) for site, stored in formats.items()}
    losses = {site: [_Loss() for _ in graph.outputs] for site in formats}
    for feed in feeds:
        base: Values = Trial(graph, {}).run(feed)
        for site, trial in trials.items():
            values = trial.run(feed, base)
            for loss, x in zip(losses[site], graph.outputs, strict=True):
                loss.add(values[x], base[x])
    return {site: max(loss.relative for loss in losses[site]) for site in formats}


def rank(graph: Graph, formats: Formats, feeds: Feeds) -> dict[str, list[dict[str, Any]]]:
    """The `tensors` and the `layers`, worst first. Counts are taken with all formats in place."""
    counts: dict[Site, Census] = defaultdict(Census)
    own: dict[Site, _Loss] = defaultdict(_Loss)

    def watch(site: Site, x: Array) -> None:
        counts[site] += formats[site].format.census(x)
        own[site].add(rounded(x, formats[site].format), x)

    for site in formats:
        if site.tensor in graph.constants:
            watch(site, graph.constants[site.tensor])
    together = Trial(graph, formats)
    for feed in feeds:
        together.run(feed, watch=watch)
    errors = output_errors(graph, formats, feeds)
    worst_first = sorted(formats, key=lambda site: -errors[site])
    tensors = [
        {
            "layer": site.layer,
            "tensor": site.role,
            "format": formats[site].text,
            "output_error": errors[site],
            "own_error": own[site].relative,
            **vars(counts[site]),
        }
        for site in worst_first
    ]
    by_layer: dict[str, list[Site]] = defaultdict(list)
    for site in worst_first:
        by_layer[site.layer].append(site)
    # Rounding errors are mostly independent, and so add up in squares.
    totals = {name: math.hypot(*(errors[s] for s in sites)) for name, sites in by_layer.items()}
    layers = [
        {
            "name": name,
            "output_error": totals[name],
            "saturated": sum(counts[site].saturated for site in by_layer[name]),
            "underflowed": sum(counts[site].underflowed for site in by_layer[name]),
        }
        for name in sorted(totals, key=lambda name: -totals[name])
    ]
    return {"layers": layers, "tensors": tensors}
