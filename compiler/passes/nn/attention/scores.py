"""Turns what a model does to its scores into a scale, a band, and the least that is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from accc.dialects.nn.masks import MASK
from accc.passes.nn.attention.diagonals import Diagonals, Interval
from accc.passes.nn.attention.terms import Term, factor_of
from accc.passes.nn.attention.views import View
from accc.runtime.formats import FLOATS, Array, working_format

# The size that q.k is taken to stay within. The lowest float16 then masks it, and so does -1e9.
_LARGEST_HALF_SCORE, _LARGEST_SCORE = 2.0**14, 2.0**28
# exp() of a score this far below its row's largest is 0 in every format.
_VANISHES = 800.0
_NEUTRAL = {"add": 0, "mul": 1, "or": 0, "xor": 0}


@dataclass(frozen=True)
class Scores:
    """`term` of `product`, which is `scale` times q.k. Keys outside `band` have no weight."""

    product: Term
    term: Term
    scale: float
    band: tuple[int, int] | None
    may_be_empty: bool


def analyse(
    term: Term,
    product: Term,
    format: str,
    diagonals: Diagonals,
    constant: Callable[[View], Interval | None],
) -> Scores | None:
    """The scores of an attention in `format`, or None if the mask leaves nothing of them."""
    largest = _LARGEST_HALF_SCORE if format == "float16" else _LARGEST_SCORE
    bounds = {product: diagonals.between(-largest, largest)}
    for x in term.walk():
        if x.view is None:
            bounds[x] = diagonals.of_term(x, [bounds[operand] for operand in x.operands])
        elif x is not product:
            bounds[x] = constant(x.view) or diagonals.anything(x.format)
    scores = diagonals.flat(bounds[term])
    # A finite mask hides a key only beside a greater score, which every row must be sure to have.
    assured = scores.low[diagonals.rows - 1 : diagonals.columns].max(initial=-np.inf)
    seen = np.flatnonzero((scores.high > -np.inf) & (scores.high >= assured - _VANISHES))
    if not seen.size:
        return None
    within = slice(int(seen[0]), int(seen[-1]) + 1)
    lo, hi = map(int, diagonals.offsets[seen[[0, -1]]])
    band = (lo, hi) if hi - lo + 1 < len(diagonals.offsets) else None

    dependants = term.dependants(product)
    wide = replace(product, format=working_format(format))

    def simplified(old: Term, new: Term) -> Term:
        if old is product:
            return wide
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
        return _widened(new, old, format, absorbs)

    scale, left = _without_scale(term.rewritten(simplified).to(wide.format), wide)
    return Scores(wide, left, scale, band, bool(assured == -np.inf))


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
    while mask.function == "cast" and mask.operands[0].format in FLOATS:
        mask = mask.operands[0]
    if mask.function == "select" and {x.value for x in mask.operands[1:]} <= {0, -np.inf}:
        return False
    return bool(low.min() <= -MASK or high.max() >= MASK)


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
