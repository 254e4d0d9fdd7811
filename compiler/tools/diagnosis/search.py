"""Orders choices of formats from the narrowest to the widest.

Small errors reach the outputs in proportion, and add up in squares. So one measured gain for each
site predicts the loss of any format there from its own rounding error. Prediction only orders the
choices: runs decide between them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import numpy as np

from accc.dialects.attributes import shape_of
from accc.runtime.numbers.spec import Spec
from accc.tools.diagnosis.design import Choice, Design, Knob
from accc.tools.diagnosis.emulation import Site, Stored, rounded
from accc.tools.diagnosis.ranking import Feeds, output_errors

_PROBE = Spec("int", 11)
# An odd range, so that whole numbers do not fall on the probe's steps.
_PROBE_MARGIN = 1.0718
# No site counts as deaf or as infinitely sensitive, so the last choice is the widest everywhere.
_GAINS = 1e-30, 1e30


@dataclass(frozen=True)
class Candidate:
    """`loss` is the predicted square of the outputs' relative error."""

    choice: Choice
    loss: float


@dataclass(frozen=True)
class _Option:
    spec: Spec
    loss: float


def candidates(design: Design, feeds: Feeds) -> list[Candidate]:
    """Each widens one knob of the one before: that which removes the most loss for its bits."""
    knobs = design.knobs()
    errors = {site: _error_function(design, site) for knob in knobs for site in knob.sites}
    probes = {
        site: design.bind(site, _PROBE.covering(design.values_of(site).largest * _PROBE_MARGIN))
        for site in errors
    }
    measured = output_errors(design.graph, probes, feeds)
    gains = {
        site: float(np.clip(measured[site] ** 2 / (error(probes[site]) or 1), *_GAINS))
        for site, error in errors.items()
    }

    def option(knob: Knob, spec: Spec) -> _Option:
        return _Option(spec, sum(gains[s] * errors[s](design.bind(s, spec)) for s in knob.sites))

    ladders = {knob: _ladder([option(knob, spec) for spec in knob.options]) for knob in knobs}
    steps = [
        (_slope(low, high) / sum(prod(shape_of(site.tensor)) for site in knob.sites), knob, high)
        for knob, ladder in ladders.items()
        for low, high in pairwise(ladder)
    ]
    state = {knob: ladder[0] for knob, ladder in ladders.items()}

    def snapshot() -> Candidate:
        return Candidate({k: x.spec for k, x in state.items()}, sum(x.loss for x in state.values()))

    chain = [snapshot()]
    for _, knob, wider in sorted(steps, key=lambda step: -step[0]):
        state[knob] = wider
        chain.append(snapshot())
    return chain


def _slope(low: _Option, high: _Option) -> float:
    return (low.loss - high.loss) / (high.spec.bits - low.spec.bits)


def _ladder(options: Sequence[_Option]) -> list[_Option]:
    """The lower convex hull of loss against bits: each step gains less than the one before."""
    ladder: list[_Option] = []
    for each in sorted(options, key=lambda option: (option.spec.bits, option.loss)):
        if ladder and each.loss >= ladder[-1].loss:
            continue
        while len(ladder) > 1 and _slope(*ladder[-2:]) <= _slope(ladder[-1], each):
            ladder.pop()
        ladder.append(each)
    return ladder


def _error_function(design: Design, site: Site) -> Callable[[Stored], float]:
    """The squared error that a format makes on a site's values."""
    constant = design.graph.constants.get(site.tensor)
    x, weights = design.values_of(site).sample() if constant is None else (constant, np.ones(()))

    def error(stored: Stored) -> float:
        return float((np.square(rounded(x, stored.format) - x, dtype=np.float64) * weights).sum())

    return error


def first_that_passes(count: int, passes: Callable[[int], bool]) -> int:
    """By bisection, which takes wider to be no worse. The last, if none passes."""
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle + 1, high)
    return low


def cheaper_roundings(choice: Choice) -> Iterator[tuple[Knob, Spec]]:
    """Truncation needs no adder, so formats that the hardware shares are also tried with it."""
    for knob, spec in choice.items():
        if spec.family == "fixed" and not spec.is_open:
            yield knob, replace(spec, rounding="floor")
