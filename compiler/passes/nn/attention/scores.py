"""Turns what a model does to its scores into a scale, a band, and the least that is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from accc.dialects.attributes import format_of
from accc.dialects.nn.masks import MASK
from accc.passes.nn.attention.diagonals import Diagonals, Interval
from accc.passes.nn.attention.terms import Term, factor_of, uncast
from accc.passes.nn.attention.views import View, varies
from accc.runtime.formats import FLOATS, Array, Number, working_format

# The size that q.k is taken to stay within. The lowest float16 then masks it, and so does -1e9.
_LARGEST_HALF_SCORE, _LARGEST_SCORE = 2.0**14, 2.0**28
# exp() of a score this far below its row's largest is 0 in every format.
_VANISHES = 800.0
# From these values down, a mask leaves nothing of the score that it is added to.
_LOWEST_HALF, _ABSORBING = -65504.0, -1e30
# With fewer queries, a band saves less than it costs to find the rows that padding empties.
_LEAST_PADDED_ROWS = 256
_NEUTRAL = {"add": 0, "mul": 1, "or": 0, "xor": 0}


@dataclass(frozen=True)
class Scores:
    """`term` of `product`, which is `scale` times q.k. Keys outside `band` have no weight.

    `padding` is a finite mask of the keys. A row in whose band it is nowhere 0 has equal scores
    throughout, also outside the band, and so gives the mean of all values.
    """

    product: Term
    term: Term
    scale: float
    band: tuple[int, int] | None
    may_be_empty: bool
    padding: Term | None


class Analysis:
    """Of the scores of an attention in `format`. `constant` gives the bounds of a weight."""

    def __init__(
        self,
        product: Term,
        format: str,
        diagonals: Diagonals,
        constant: Callable[[View], Interval | None],
    ) -> None:
        self._product, self._format = product, format
        self._diagonals, self._constant = diagonals, constant
        largest = _LARGEST_HALF_SCORE if format == "float16" else _LARGEST_SCORE
        self._bounds = {product: diagonals.between(-largest, largest)}
        self._wide = replace(product, format=working_format(format))

    def scores(self, term: Term) -> Scores | None:
        """None if the mask leaves nothing of them."""
        diagonals, bounds = self._diagonals, self._bound(term)
        # A finite mask hides a key only beside a greater score, which every row must have.
        assured = bounds.low[diagonals.rows - 1 : diagonals.columns].max(initial=-np.inf)
        within = _hull((bounds.high > -np.inf) & (bounds.high >= assured - _VANISHES))
        if within is None:
            return None
        padding = None
        if self._band(within) is None and (found := self._padding(term)):
            within, padding = found
        simplified = self._simplified(term, within).to(self._wide.format)
        scale, left = _without_scale(simplified, self._wide)
        return Scores(self._wide, left, scale, self._band(within), assured == -np.inf, padding)

    def may_overflow(self, term: Term) -> bool:
        """Whether a score can be +inf, though no input is larger than a product."""
        largest = self._bounds[self._product].high

        def bounded(view: View) -> Interval | None:
            capped = self._diagonals.between(-np.inf, largest)
            return self._constant(view) or (capped if format_of(view.tensor) in FLOATS else None)

        capped = Analysis(self._product, self._format, self._diagonals, bounded)
        return bool(capped._bound(term).high.max() == np.inf)

    def _band(self, within: slice) -> tuple[int, int] | None:
        offsets = self._diagonals.offsets[within]
        whole = len(offsets) == len(self._diagonals.offsets)
        return None if whole else (int(offsets[0]), int(offsets[-1]))

    def _bound(self, term: Term) -> Interval:
        bounds, diagonals = self._bounds, self._diagonals
        for x in (x for x in term.walk() if x not in bounds):
            if x.view is None:
                bounds[x] = diagonals.of_term(x, [bounds[operand] for operand in x.operands])
            else:
                bounds[x] = self._constant(x.view) or diagonals.anything(x.format)
        return diagonals.flat(bounds[term])

    def _padding(self, term: Term) -> tuple[slice, Term] | None:
        """The band and the keys' mask, where both are in one mask that holds the lowest float."""
        term, dependants = uncast(term, self._format), term.dependants(self._product)
        others = [x for x in term.operands if x not in dependants]
        if len(others) != len(term.operands) - 1 or self._diagonals.rows < _LEAST_PADDED_ROWS:
            return None
        (score,) = (x for x in term.operands if x in dependants)
        if term.function not in ("add", "select") or score.format == "bool":
            return None
        mask = (
            others[0]
            if term.function == "add"
            else term.replaced(score, Term.constant(0, term.format))
        )
        bounds, unmasked = self._bound(mask), self._bound(score)
        lowest = bounds.low.min()
        absorbing = _LOWEST_HALF if term.format == "float16" else _ABSORBING
        within = _hull(bounds.high > lowest)
        moderate = max(-unmasked.low.min(), unmasked.high.max()) < absorbing / -2
        if not (-np.inf < lowest <= absorbing and moderate and within and self._band(within)):
            return None
        mask = self._simplified(mask, within)
        by_key = not any(x.view and varies(x.view.axes[1]) for x in mask.walk())
        two_valued = _values(mask) == {0, Term.constant(lowest, mask.format).value}
        return (within, mask) if by_key and two_valued else None

    def _simplified(self, term: Term, within: slice) -> Term:
        """For these diagonals alone, and with the scores in the working format."""
        bounds, dependants = self._bounds, term.dependants(self._product)

        def rule(old: Term, new: Term) -> Term:
            if old is self._product:
                return self._wide
            if old not in dependants and (number := bounds[old].number(within)) is not None:
                return Term.constant(number, old.format)
            if (kept := _without_neutral(new)) is not new or old not in dependants:
                return kept
            # Where a large finite mask absorbs the score, its rounding decides a fully masked row.
            absorbs = old.function in ("add", "sub") and any(
                _may_absorb(x, bounds[was].low[within], bounds[was].high[within])
                for was, x in zip(old.operands, new.operands, strict=True)
                if was not in dependants
            )
            return _widened(new, old, self._format, absorbs)

        return term.rewritten(rule)


def _hull(chosen: Array) -> slice | None:
    at = np.flatnonzero(chosen)
    return slice(int(at[0]), int(at[-1]) + 1) if at.size else None


def _values(mask: Term) -> set[Number | None]:
    """The literals among which it selects. None stands for any other value."""
    if mask.function == "cast" and mask.operands[0].format in FLOATS:
        inner = _values(mask.operands[0])
        return {x if x is None else Term.constant(x, mask.format).value for x in inner}
    if mask.function == "select":
        return _values(mask.operands[1]) | _values(mask.operands[2])
    return {mask.value}


def _without_neutral(term: Term) -> Term:
    if term.function == "select" and term.operands[0].value is not None:
        return term.operands[1 if term.operands[0].value else 2]
    neutral = 1 if (term.function, term.format) == ("and", "bool") else _NEUTRAL.get(term.function)
    if term.function == "sub" and term.operands[1].value == 0:
        return term.operands[0]
    if neutral is not None:
        for x, other in (term.operands, reversed(term.operands)):
            if other.value == neutral:
                return x
    return term


def _may_absorb(mask: Term, low: Array, high: Array) -> bool:
    return not _values(mask) <= {0, -np.inf} and bool(low.min() <= -MASK or high.max() >= MASK)


def _widened(term: Term, old: Term, own: str, rounded: bool) -> Term:
    """A step on the scores, in the working format where the model has the attention's `own`."""

    def wide(format: str) -> str:
        return working_format(own) if format == own else format

    if term.function == "cast":
        return term.operands[0].to(wide(term.format))
    operands = (x.to(wide(was.format)) for x, was in zip(term.operands, old.operands, strict=True))
    widened = replace(term, format=wide(term.format), operands=tuple(operands))
    return widened.to(term.format).to(widened.format) if rounded else widened


def _without_scale(term: Term, product: Term) -> tuple[float, Term]:
    scale = 1.0
    while True:
        users = [x for x in term.walk() if product in x.operands]
        found = factor_of(users[0]) if len(users) == 1 else None
        if found is None:
            return scale, term
        scale, term = scale * found[1], term.replaced(users[0], product)
