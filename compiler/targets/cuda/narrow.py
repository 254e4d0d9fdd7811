"""The geometry of a product with narrow weights: its warps' shares, and its shared memory."""

from dataclasses import dataclass

import numpy as np

from accc.dialects import looptree as lt
from accc.dialects.attributes import shape_of
from accc.dialects.index import Extents, Index
from accc.dialects.looptree.operator import Access, access_of
from accc.dialects.nn.narrow import narrow_op
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.gpu import WARP
from accc.targets.cuda.product import Product, refusal
from accc.targets.cuda.shared import (
    SPARSE_SUM_PADDING,
    TILE_ALIGNMENT,
    Layout,
    SharedPlan,
    block_sizes,
)
from accc.targets.cuda.strips import CHUNK, LEAST_BLOCK, STRIP, Strips, shared_channels
from accc.targets.cuda.units import Unit

_MOST_SUMS, _MOST_STRIPS = 128, 6


def _counts(index: Index, dim: str, size: int) -> bool:
    """Whether an index is `dim` itself, even if it is put together from its digits."""
    values = np.arange(size)
    return index.variables <= {dim} and bool((index.evaluate({dim: values}) == values).all())


def is_in_rows(access: Access, extents: Extents) -> bool:
    """Whether a view reads narrow weights at [g, n, k], in blocks that the leaf can take."""
    op = narrow_op(access.source)
    if op is None or access.lookups or len(access.shape) != 3:
        return False
    return (
        access.shape == shape_of(op.result) == tuple(extents.get(dim) for dim in "gnk")
        and shared_channels(op.blocks.data[2], extents["k"]) >= LEAST_BLOCK
        and all(
            _counts(index, dim, size)
            for index, dim, size in zip(access.indices, "gnk", access.shape, strict=True)
        )
    )


@dataclass(frozen=True)
class Shares:
    """Warps lie `across` a tile with `strips` each, and so many `slices` of them share a step."""

    across: int
    strips: int
    slices: int

    @staticmethod
    def of(unit: Unit, rows: int, columns: int, depth: int, threads: int) -> "Shares | None":
        """The most slices that there can be, since their warps read different inputs."""
        warps, team = threads // WARP, unit.team // WARP
        if threads % WARP or rows % 8 or rows > 256 or depth % CHUNK or depth & depth - 1:
            return None
        for slices in (n for n in range(warps, 0, -1) if warps % (n * team) == 0):
            strips, rest = divmod(columns, STRIP * (across := warps // slices))
            fits = strips <= _MOST_STRIPS and strips * rows // 2 <= _MOST_SUMS
            if fits and not rest and depth // CHUNK % slices == 0 and (slices <= 8 or across == 1):
                return Shares(across, strips, slices)
        return None

    def sum_bytes(self, rows: int) -> int:
        return self.slices * rows * (STRIP * self.across * self.strips + SPARSE_SUM_PADDING) * 4


class NarrowProduct:
    """A stage has the inputs and then the packed weights. The sums reuse the stages' room."""

    def __init__(self, product: Product) -> None:
        self.product, nest, (self.tile, view) = product, product.nest, product.leaf.inputs
        over = product.accumulator.over
        product.require(
            list(nest.reduced) == ["k"]
            and over is not None
            and over.data == ("g", "m", "n")
            and [x.target for x in product.copies] == [self.tile]
            and lt.tile_op(self.tile).used_dims - {"g"} == {"m", "k"}
            and isinstance(view.owner, lt.ViewOp)
            and is_in_rows(access_of(view), nest.extents)
        )
        sizes, op = block_sizes(product.sum), narrow_op(access_of(view).source)
        assert op is not None
        self.rows, self.columns, depth = sizes["m"], sizes["n"], product.depth
        product.require(
            sizes["g"] == 1 and (sizes["k"] % depth == 0 or sizes["k"] >= nest.extents["k"])
        )
        product.require(
            all(x.step.data % STRIP == 0 for x in product.sum.loops if x.dim.data == "n")
        )
        shares = Shares.of(product.unit, self.rows, self.columns, depth, product.threads)
        if shares is None:
            raise refusal(
                nest,
                f"{product.threads} threads cannot share a {self.rows} by {self.columns} tile in "
                f"steps of {depth}: rows are a multiple of 8 and a step is a power of two, of "
                f"which each warp takes multiples of {CHUNK} for 16 to 96 columns",
            )
        self.shares, self.strips = shares, Strips(op.stored(product.weights), product.format)
        self.steps, self.input_bytes = (
            ceil_div(sizes["k"], depth),
            self.rows * depth * product.width,
        )
        weights = (
            self.columns * shares.slices * self.strips.packing.column_bytes(depth // shares.slices)
        )
        self.stage_bytes = round_up(self.input_bytes + weights, TILE_ALIGNMENT)
        stages = min(product.stages, self.steps) * self.stage_bytes
        self.used_rows = min(self.rows, nest.extents["m"])
        self.table_at = max(stages, shares.sum_bytes(self.rows))

    def layouts(self) -> SharedPlan:
        buffers = {
            self.tile: Layout(0, "swizzle128", None, self.stage_bytes),
            self.product.sum.accumulator: Layout(0, pitch=self.columns + SPARSE_SUM_PADDING),
        }
        return SharedPlan(buffers, self.table_at + self.strips.table_bytes)
