"""The loop orders and staging levels that no other dominates.

Stages cut the loops into segments. Within a segment order does not matter, except that an operand
slides along the last loop. So a structure is an order of the stages, and a segment for each loop.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import permutations, product

import numpy as np

from accc.scheduling.shoehorn.cost import CostModel, Structure
from accc.scheduling.shoehorn.problem import Operand, Stage


class _Effect(Enum):
    """What a loop outside an operand's stage does to that operand."""

    FREE = auto()  # smaller tiles never cost traffic
    USELESS = auto()  # no space is saved
    TRADE = auto()  # space is saved for traffic


def _on_operand(model: CostModel, operand: Operand, dim: str, sliding: bool) -> _Effect:
    for axis in operand.axes:
        if dim in dict(axis.terms):
            loaded = model.table(axis, dim)[2 if sliding else 1]
            return _Effect.FREE if (np.diff(loaded) >= 0).all() else _Effect.TRADE
    return _Effect.USELESS


def _effect(model: CostModel, stage: int, dim: str, hoisted: bool, sliding: bool) -> _Effect:
    problem = model.problem
    if stage != problem.output:
        return _on_operand(model, problem.inputs[stage], dim, sliding)
    if dim in dict(problem.reductions):
        return _Effect.USELESS if problem.accumulator_width else _Effect.FREE
    local = [x for x in problem.extras if not (hoisted and problem.broadcasts(x))]
    free = all(_on_operand(model, x, dim, False) is _Effect.FREE for x in local)
    return _Effect.FREE if free else _Effect.TRADE


def _segments(effects: Sequence[_Effect], first: int) -> list[int | None]:
    """Where a loop may go: before a stage from number `first` on, or None to leave it out."""
    places: list[int | None] = [
        place
        for place, effect in enumerate(effects[first:], first)
        # It would be better inside a stage that it is useless to, and outside one it is free to.
        if effect is not _Effect.USELESS
        and (place == first or effects[place - 1] is not _Effect.FREE)
    ]
    return places or [None]


def _slides(model: CostModel, stage: int) -> list[str | None]:
    """The dimensions along which keeping an input's halo saves something, and None."""
    return [None] + [
        dim
        for axis in model.problem.inputs[stage].axes
        for dim, coefficient in axis.terms
        if model.problem.slides
        and dim in model.steps
        and coefficient > 0
        and not np.array_equal(*model.table(axis, dim)[1:])
    ]


def structures(model: CostModel) -> Iterator[tuple[Structure, frozenset[str]]]:
    """Each structure, with its neutral loops: those whose smallest tile costs no traffic."""
    problem = model.problem
    stages = range(problem.output + 1)
    hoistings = [False, True] if any(map(problem.broadcasts, problem.extras)) else [False]
    slidings = product(*(_slides(model, stage) for stage in stages[:-1]), [None])
    # Any loop doubles a double-buffered stage, so each number of stages may stay outside them all.
    unlooped = range(len(stages) + 1 if problem.double_buffered else 1)
    unspillable = dict(problem.reductions if problem.accumulator_width > 0 else ())
    unspillable = {} if problem.spills else unspillable
    for slides, hoisted, order, top in product(slidings, hoistings, permutations(stages), unlooped):
        sliding = [dim for dim in slides if dim]
        if len(set(sliding)) < len(sliding):
            continue
        effects = {
            dim: [_effect(model, stage, dim, hoisted, slides[stage] == dim) for stage in order]
            for dim in model.steps
        }
        choices: list[list[int | None]] = []
        for dim in model.steps:
            first = max(top, order.index(problem.output) + 1) if dim in unspillable else top
            if dim in sliding:
                own = order.index(slides.index(dim))
                choices.append([own] if own >= first else [])
            else:
                choices.append(_segments(effects[dim], first))
        for choice in product(*choices):
            places = dict(zip(model.steps, choice, strict=True))
            nodes: list[str | Stage] = []
            for place, stage in enumerate(order):
                here = [dim for dim in model.steps if places[dim] == place]
                nodes += sorted(here, key=sliding.__contains__)
                nodes.append(Stage(stage, slides[stage] is not None))
            neutral = frozenset(
                dim
                for dim, place in places.items()
                if place is not None and all(e is _Effect.FREE for e in effects[dim][place:])
            )
            yield Structure(tuple(nodes), hoisted), neutral
