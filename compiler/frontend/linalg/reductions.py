"""Finds convolutions, pooling and matrix products among reductions, by their indexing maps.

Each function gives a view over all the loops, or None if the maps are of another kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from accc.dialects import nn
from accc.dialects.attributes import shape_of
from accc.dialects.index import Index
from accc.dialects.nn import builder as nb
from accc.dialects.nn.builder import NnBuilder, Value
from accc.dialects.nn.ops import Shape
from accc.frontend.linalg.views import View, before_reshapes, labelled
from accc.runtime.scalar import Step


@dataclass(frozen=True)
class Loops:
    """`kept` lists the loops that index the result, in the order of its axes."""

    extents: Shape
    kept: Sequence[int]

    @property
    def reduced(self) -> list[int]:
        return [d for d in range(len(self.extents)) if d not in self.kept]


@dataclass(frozen=True)
class _Window:
    """An axis that is indexed by `place * stride + tap * dilation`."""

    axis: int
    place: int
    stride: int
    tap: int
    dilation: int


def _split(access: Sequence[Index], loops: Loops) -> tuple[dict[int, int], list[_Window]] | None:
    """The axis of each loop that indexes one alone, and the windows."""
    plain, windows, used = {}, [], []
    for axis, index in enumerate(access):
        if not index.is_linear or index.constant:
            return None
        terms = sorted(((int(str(d)), c) for d, c in index.terms), key=lambda t: t[0] in loops.kept)
        used += [d for d, _ in terms]
        match terms:
            case [(d, 1)]:
                plain[d] = axis
            case [(tap, dilation), (place, stride)] if (
                tap not in loops.kept and place in loops.kept and min(stride, dilation) > 0
            ):
                windows.append(_Window(axis, place, stride, tap, dilation))
            case _:
                return None
    return (plain, windows) if len(set(used)) == len(used) else None


def _result(b: NnBuilder, y: Value, lead: list[int], windows: list[_Window], loops: Loops) -> View:
    """linalg allows an input that has more positions than the result takes."""
    places = [w.place for w in windows]
    sizes = [*nb.shape(y)[:2], *(loops.extents[d] for d in places)]
    return _with_unit_reductions(b, b.slice(y, list(map(range, sizes))), lead + places, loops)


def _with_unit_reductions(b: NnBuilder, y: Value, axes: list[int], loops: Loops) -> View:
    shape = tuple(n if d in loops.kept else 1 for d, n in enumerate(loops.extents))
    return labelled(b, y, loops.reduced + axes, shape)


def convolution(
    b: NnBuilder,
    image: tuple[View, Sequence[Index]],
    filter: tuple[View, Sequence[Index]],
    loops: Loops,
    accumulator: str | None,
) -> View | None:
    of_image, of_filter = _split(image[1], loops), _split(filter[1], loops)
    if of_image is None or of_filter is None or of_filter[1] or not of_image[1]:
        return None
    (x_axes, windows), w_axes = of_image, of_filter[0]
    batch = [d for d in x_axes if d in loops.kept and d not in w_axes]
    groups = [d for d in x_axes if d in loops.kept and d in w_axes]
    channels = [d for d in x_axes if d not in loops.kept]
    filters = [d for d in w_axes if d in loops.kept and d not in x_axes]
    summed = {*channels, *(w.tap for w in windows)}
    if not summed == set(loops.reduced) <= set(w_axes) or any(w.place in w_axes for w in windows):
        return None
    x_groups = [[x_axes[d] for d in group] for group in (batch, groups + channels)]
    w_groups = [groups + filters, channels, *([w.tap] for w in windows)]
    x, pads = _without_padding(b, image[0], windows, [0])
    y = b.conv(
        x.grouped(b, [*x_groups, *([w.axis] for w in windows)]),
        filter[0].grouped(b, [[w_axes[d] for d in group] for group in w_groups]),
        [w.stride for w in windows],
        [w.dilation for w in windows],
        pads,
        prod(loops.extents[d] for d in groups),
        accumulator,
    )
    return _result(b, y, batch + groups + filters, windows, loops)


def pooling(
    b: NnBuilder,
    function: str,
    image: tuple[View, Sequence[Index]],
    loops: Loops,
    harmless: Sequence[Any],
) -> View | None:
    """Padding with a `harmless` value, one that cannot change the result, joins the pool."""
    plain, windows = _split(image[1], loops) or ({}, [])
    if not windows or {w.tap for w in windows} != set(loops.reduced):
        return None
    axes = list(plain.values())
    x, pads = _without_padding(b, image[0], windows, harmless)
    y = b.pool(
        function,
        x.grouped(b, [axes[:1], axes[1:], *([w.axis] for w in windows)]),
        [loops.extents[w.tap] for w in windows],
        [w.stride for w in windows],
        [w.dilation for w in windows],
        pads,
    )
    return _result(b, y, list(plain), windows, loops)


def _without_padding(
    b: NnBuilder, x: View, windows: list[_Window], harmless: Sequence[Any]
) -> tuple[View, list[int]]:
    """What a pad of the windows' axes took, and its sizes. IREE pads without the axes of size 1."""
    pad, axes = getattr(before_reshapes(x.value), "owner", None), [w.axis for w in windows]
    fills = [Step.constant(value, x.format).literal for value in harmless if value is not None]
    if isinstance(pad, nn.PadOp) and pad.fill.data in fills:
        padded, pads = shape_of(pad.result), pad.pads.data
        long = [axis for axis in x.order if x.shape[axis] > 1]
        if [n for n in padded if n > 1] == [x.shape[axis] for axis in long]:
            given = (pads[i :: len(padded)] for i, n in enumerate(padded) if n > 1)
            sides = dict.fromkeys(x.order, (0, 0)) | dict(zip(long, given, strict=True))
            if not any(any(pair) for axis, pair in sides.items() if axis not in axes):
                shape = tuple(n - sum(sides[axis]) for axis, n in enumerate(x.shape))
                inner = View(
                    b.reshape(pad.input, [shape[axis] for axis in x.order]), x.order, shape
                )
                return inner, [sides[axis][end] for end in (0, 1) for axis in axes]
    return x, [0] * 2 * len(axes)


def product(b: NnBuilder, x: View, y: View, loops: Loops, accumulator: str | None) -> View | None:
    """`x` and `y` are views over the loops."""
    summed = [d for d in x.varying if d not in loops.kept]
    everything = {d for d in loops.reduced if loops.extents[d] > 1}
    if not set(summed) == everything <= set(y.varying) or set(x.varying) == set(y.varying):
        return None
    outer, columns, rows = list(loops.kept), list[int](), list[int]()
    if outer[-1] in x.varying and outer[-1] not in y.varying and len(outer) > 1:
        x, y = y, x
    while outer and outer[-1] not in x.varying and (not columns or outer[-1] in y.varying):
        columns.insert(0, outer.pop())
    if outer and outer[-1] not in y.varying:
        rows.append(outer.pop())

    def batch(view: View) -> list[list[int]]:
        return [[d] if d in view.varying else [] for d in outer]

    def own(axes: list[int], view: View) -> list[int]:
        return [d for d in axes if d in view.varying or loops.extents[d] == 1]

    rows, columns = own(rows, x), own(columns, y)
    left = x.grouped(b, [*batch(x), rows, summed])
    right = y.grouped(b, [*batch(y), summed, columns])
    present = [d for d in outer if d in own(outer, x) or d in y.varying]
    result = b.matmul(left, right, accumulator)
    return _with_unit_reductions(b, result, present + rows + columns, loops)
