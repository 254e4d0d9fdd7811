"""Tensors whose transposes and broadcasts are put off until an op needs a certain layout.

So a bias stays a vector, and a channels-last network is transposed once, at its input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from accc.dialects import nn
from accc.dialects.index import Index, row_major_strides
from accc.dialects.nn import builder as nb
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.nn.ops import Shape, broadcast
from accc.dialects.syntax import require
from accc.frontend.linalg.literals import loop


@dataclass(frozen=True, eq=False)
class View:
    """Axis i of `value` is axis `order[i]` of a tensor of `shape`. A size of 1 broadcasts."""

    value: Value
    order: tuple[int, ...]
    shape: Shape

    @staticmethod
    def of(value: Value, shape: Sequence[int] | None = None) -> "View":
        stored = nb.shape(value)
        return View(value, tuple(range(len(stored))), stored if shape is None else tuple(shape))

    @property
    def format(self) -> str:
        return nb.format(self.value)

    @property
    def varying(self) -> list[int]:
        """The axes along which the elements may differ, in the order of storage."""
        return [axis for axis, n in zip(self.order, nb.shape(self.value), strict=True) if n > 1]

    @property
    def uniform(self) -> Any:
        """The value of every element, if they are all one constant; else None."""
        if isinstance(self.value, np.ndarray) and (self.value == self.value.flat[0]).all():
            return self.value.flat[0].item()
        return None

    def arranged(self, b: NnBuilder, order: Sequence[int]) -> Value:
        return b.transpose(self.value, [self.order.index(axis) for axis in order])

    def dense(self, b: NnBuilder, order: Sequence[int] | None = None) -> Value:
        order = range(len(self.shape)) if order is None else order
        return b.expand(self.arranged(b, order), [self.shape[axis] for axis in order])

    def grouped(self, b: NnBuilder, groups: Sequence[Sequence[int]]) -> Value:
        """An axis for each group of axes. Any other must not vary."""
        named = [axis for group in groups for axis in group]
        rest = [axis for axis in self.order if axis not in named]
        sizes = [1] * len(rest) + [self.shape[axis] for axis in named]
        full = b.expand(self.arranged(b, rest + named), sizes)
        return b.reshape(full, [prod(self.shape[axis] for axis in group) for group in groups])

    def renamed(self, b: NnBuilder, targets: Sequence[int | None], shape: Sequence[int]) -> "View":
        """Axis i becomes axis `targets[i]` of `shape`. An axis without a target must not vary."""
        stored = zip(self.order, nb.shape(self.value), strict=True)
        sizes = {new: n for axis, n in stored if (new := targets[axis]) is not None}
        order = [axis for axis in range(len(shape)) if axis not in sizes] + list(sizes)
        varying = [axis for axis in order if sizes.get(axis, 1) > 1]
        if len(sizes) < len(shape) and varying == sorted(varying):
            order.sort()
        value = b.reshape(self.value, [sizes.get(axis, 1) for axis in order])
        return View(value, tuple(order), tuple(shape))


def labelled(b: NnBuilder, value: Value, axes: Sequence[int], shape: Shape) -> View:
    """`value`, which holds these `axes` of `shape` in row-major order."""
    return View.of(b.reshape(value, [shape[axis] for axis in axes])).renamed(b, axes, shape)


def regrouped(stored: Shape, old: Shape, new: Shape) -> tuple[list[int], list[int]]:
    """To reshape a broadcast from `old` to `new`: what to expand it to, and its new stored shape.

    Axes fall into groups of equal size on both sides. A group that does not vary stays unstored.
    """
    expanded, result = [1] * len(old), [1] * len(new)
    i = j = 0
    while prod(old[i:]) > 1:
        end_i, end_j = i + 1, j
        while (left := prod(old[i:end_i])) != (right := prod(new[j:end_j])):
            end_i, end_j = (end_i + 1, end_j) if left < right else (end_i, end_j + 1)
        if prod(stored[i:end_i]) > 1:
            expanded[i:end_i], result[j:end_j] = old[i:end_i], new[j:end_j]
        i, j = end_i, end_j
    return expanded, result


def before_reshapes(value: Value) -> Value:
    while isinstance(owner := getattr(value, "owner", None), nn.ReshapeOp):
        value = owner.input
    return value


def combine(b: NnBuilder, function: Callable[..., Value], *views: View) -> View:
    """An elementwise function of scalars and of views of one shape, in the largest's layout."""
    lead = max(
        views,
        key=lambda x: (len(x.shape), not isinstance(x.value, np.ndarray), prod(nb.shape(x.value))),
    )
    require(all(x.shape in ((), lead.shape) for x in views), "the operands' shapes differ")
    values = [
        b.to_rank(x.arranged(b, lead.order if x.shape else ()), len(lead.shape)) for x in views
    ]
    full, made = nb.shape(lead.value), nb.shape(before_reshapes(lead.value))
    if made != full == broadcast(*map(nb.shape, values)):
        # In the shape that the largest was made in, the function can join its maker's epilogue.
        plans = [regrouped(nb.shape(x), full, made) for x in values]
        if all(prod(plan[0]) == prod(nb.shape(x)) for x, plan in zip(values, plans, strict=True)):
            moved = (
                b.reshape(before_reshapes(x), to) for x, (_, to) in zip(values, plans, strict=True)
            )
            return View(b.reshape(b.expand(function(*moved), made), full), lead.order, lead.shape)
    return View(b.to_rank(function(*values), len(lead.shape)), lead.order, lead.shape)


def apply(b: NnBuilder, function: str, *views: View) -> View:
    return combine(b, lambda *values: b.apply(function, *values), *views)


def positions(index: Index, extents: Shape) -> View:
    """The value of an index at every point of the loops."""
    grid = dict(zip(map(loop, range(len(extents))), np.ix_(*map(range, extents)), strict=True))
    return View.of(np.array(index.evaluate(grid), np.int64, ndmin=len(extents)), extents)


def take(b: NnBuilder, view: View, indices: Sequence[View], extents: Shape) -> View:
    """`view[indices]` at every point of the loops. Evenly spaced indices become slices."""
    require(len(indices) == len(view.shape), f"a tensor of rank {len(view.shape)} is misindexed")
    x = view.value
    chosen = [indices[axis] if axis in view.varying else _scalar(0) for axis in view.order]
    used = [axis for index in chosen for axis in index.varying]
    if len(set(used)) < len(used):  # a loop indexes two axes
        strides = map(_scalar, row_major_strides(nb.shape(x)))
        terms = [apply(b, "mul", *pair) for pair in zip(chosen, strides, strict=True)]
        chosen = [reduce(lambda total, term: apply(b, "add", total, term), terms)]
        x, used = b.reshape(x, [prod(nb.shape(x))]), chosen[0].varying
    for axis, index in reversed(list(enumerate(chosen))):
        x = b.gather(x, index.grouped(b, [[each] for each in index.varying]), axis)
    return labelled(b, x, used, extents)


def read(b: NnBuilder, view: View, access: Sequence[Index], extents: Shape) -> View:
    """An operand at every point of the loops, by its indexing map."""
    targets = [None if x.variable is None else int(x.variable) for x in access]
    named = [target for target in targets if target is not None]
    plain = all(targets[axis] is not None for axis in view.varying)
    if plain and len(set(named)) == len(named):
        return view.renamed(b, targets, extents)
    return take(b, view, [positions(index, extents) for index in access], extents)


def _scalar(number: int) -> View:
    return View.of(np.array(number, np.int64))
