"""GridSample: a gather for each corner around each point, weighted by its distance."""

from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from accc.dialects.index import row_major_strides
from accc.dialects.nn.builder import NnBuilder, Value, format, shape
from accc.dialects.nn.expression import Scalar, call, clamp, select
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.errors import Error
from accc.runtime.formats import working_format

_CUBIC = -0.75
_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


@dataclass(frozen=True)
class _Sampler:
    """Along one axis of `size` elements."""

    size: int
    mode: str
    padding: str
    corners: bool

    def place(self, x: Scalar) -> Scalar:
        """The coordinate of a point of the grid, which runs from -1 to 1."""
        at = (x + 1) / 2 * (self.size - 1) if self.corners else ((x + 1) * self.size - 1) / 2
        return call("round", at) if self.mode == "nearest" else at

    def index(self, at: Scalar, tap: int) -> Scalar:
        """The element that a tap reads, or -1 for a zero."""
        i = call("floor", at) + tap
        if self.padding == "zeros":
            return select((i >= 0) & (i < self.size), i, -1).to("int64")
        if self.padding == "reflection" and self.size > 1:
            low, span = (0, self.size - 1) if self.corners else (-0.5, self.size)
            i = span - abs(call("fmod", abs(i - low), 2 * span) - span) + low
        return select(i.equals(i), clamp(i, 0, self.size - 1), 0).to("int64")

    def weight(self, at: Scalar, tap: int) -> Scalar:
        d, a = abs(at - call("floor", at) - tap), _CUBIC
        if self.mode != "cubic":
            return 1 - d
        return (
            (d * (a + 2) - (a + 3)) * d * d + 1
            if tap in (0, 1)
            else (((d - 5) * d + 8) * d - 4) * a
        )


def _taps(b: NnBuilder, sampler: _Sampler, x: Value) -> list[tuple[Value, Value]]:
    at = b.compute(sampler.place, x)
    return [
        (
            b.compute(lambda at, tap=tap: sampler.index(at, tap), at),
            b.compute(lambda at, tap=tap: sampler.weight(at, tap), at),
        )
        for tap in _TAPS[sampler.mode]
    ]


@imports("GridSample")
def _grid_sample(b: NnBuilder, node: Node) -> Value:
    (n, c, *sizes), (batch, *points, rank) = node.shape(0), node.shape(1)
    modes = (
        ("linear", "nearest", "cubic") if node.opset >= 20 else ("bilinear", "nearest", "bicubic")
    )
    mode, corners = node.choice("mode", *modes).removeprefix("bi"), node.flag("align_corners")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    if batch != n or not rank == len(sizes) == len(points):
        raise Error(f"a grid {list(node.shape(1))} does not suit an input {list(node.shape(0))}")
    node.place.charge(len(_TAPS[mode]) ** rank)
    grid = b.cast(
        b.reshape(node[1], (n, prod(points), rank)), wide := working_format(format(node[1]))
    )
    taps = [
        _taps(
            b, _Sampler(size, mode, padding, corners), b.along(grid, 2, range(rank)[-1 - i :][:1])
        )
        for i, size in enumerate(sizes)
    ]
    # One row for each pixel, after a row of zeros, which is what lies outside.
    pixels = b.transpose(b.reshape(node[0], (n, c, prod(sizes))), (0, 2, 1))
    table = b.pad(b.reshape(pixels, (n * prod(sizes), c)), (1, 0, 0, 0), 0)
    starts, strides = np.arange(n).reshape(n, 1, 1) * prod(sizes) + 1, row_major_strides(sizes)

    def row(start: Scalar, *indices: Scalar) -> Scalar:
        for i, stride in zip(indices, strides, strict=True):
            start = select((i < 0) | start.equals(0), 0, start + i * stride)
        return start

    total: Value | None = None
    for corner in product(*taps):
        rows = b.reshape(b.compute(row, starts, *(index for index, _ in corner)), shape(grid)[:2])
        term = b.cast(b.gather(table, rows, 0), wide)
        for _, weight in corner if mode != "nearest" else ():
            term = b.apply("mul", term, weight)
        total = term if total is None else b.apply("add", total, term)
    assert total is not None
    return b.reshape(b.transpose(b.cast(total, format(node[0])), (0, 2, 1)), (n, c, *points))
