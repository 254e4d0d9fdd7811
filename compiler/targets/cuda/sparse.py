"""The geometry of the direct sparse kernels: TILED, its form for few rows, and BLOCKED."""

from collections.abc import Mapping

import numpy as np

from accc.dialects import looptree as lt
from accc.dialects.looptree.operator import access_of
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.packets import MAX_PLACE, packets
from accc.targets.cuda.planes import Bands, Boxes, Plane
from accc.targets.cuda.product import Product, refusal
from accc.targets.cuda.shared import Layout, SharedPlan, swizzle
from accc.targets.cuda.units import Family

# The registers that a thread needs beside its sums and its taps' addresses.
SPARE_REGISTERS = 22
# A thread of BLOCKED keeps an address for each tap in a register.
MAX_TAPS = 49
MAX_STAGES, BARRIER_BYTES = 8, 128

# L2 gives a multiprocessor about this many bytes in the time that it takes to fetch a non-zero.
_BYTES_A_NONZERO = 300

FEW_ROWS = (1, 2, 4, 8, 16)


def bands_of(plane: Plane, rows: int, depth: int, room: float) -> Bands | None:
    """The tile's layout without bank conflicts, if it needs one that fits `room` bytes."""
    bands = plane.bands(rows, depth)
    fits = bands and bands.count * bands.pitch <= min(room / 4, MAX_PLACE)
    return bands if fits else None


def sums_start(rows: int, inputs: int) -> int:
    """In floats. The sums follow a step's inputs in shared memory, and start on a vector."""
    return round_up(inputs * rows, 4)


def few_rows_bytes(rows: int, columns: int, inputs: int) -> int:
    return (sums_start(rows, inputs) + columns * rows) * 4


def lanes_in_step(rows: int, team: int) -> int:
    """How many of a team's lanes can be given inputs in different banks, where they load vectors.

    Shared memory serves the vectors of eight lanes at a time.
    """
    return min(team, 8) if rows >= 4 else 1


def blocks_of_each(filter_blocks: int, tiles: int, resident: int, gpu: Gpu) -> int:
    """How many thread blocks share the tiles of one block of filters."""
    most = max(gpu.multiprocessors * resident // filter_blocks, 1)
    return ceil_div(tiles, ceil_div(tiles, most))


def boxes_of(
    plane: Plane, rows: int, depth: int, stages: int, copiers: int, room: int, gpu: Gpu
) -> Boxes | None:
    """BLOCKED's stages, if TMA fills them: with one producer warp, where they fit `room` bytes."""
    boxes = plane.boxes(rows, depth) if gpu.has_tma and copiers == 1 else None
    return boxes if boxes and stages * boxes.stage_bytes <= room - BARRIER_BYTES else None


def is_multicast(boxes: Boxes | None, depth: int, nonzeros: float, filter_blocks: int) -> bool:
    """Whether two blocks of filters share each copy. A step has so many `nonzeros` in each.

    Their multiprocessors are neighbours, which fetch different code more slowly than the same.
    So it pays only where the inputs take longer than the code.
    """
    if not boxes or filter_blocks % 2:
        return False
    return boxes.count * boxes.slots * depth * 4 > _BYTES_A_NONZERO * nonzeros


class SparseProduct:
    """A block's `rows` by `columns`, over `span` channels in `count` steps of constant weights."""

    def __init__(self, product: Product) -> None:
        self.product, cut, (tile, view) = product, product.steps(), product.leaf.inputs
        self.rows, self.columns, self.span = cut["m"], cut["n"], cut["k"]
        product.require(list(product.sources) == [tile] and isinstance(view.owner, lt.ViewOp))
        values, self.tile, self.input = product.constant(view), tile, product.sources[tile]
        product.require(values is not None and self.span % product.depth == 0)
        assert values is not None
        self.values, self.count = values.astype(np.float32), self.span // product.depth

    def layouts(self) -> SharedPlan:
        raise NotImplementedError


class FewRows(SparseProduct):
    """A `team` of lanes shares each filter. A step has so many `inputs` for each row."""

    def __init__(self, product: Product) -> None:
        super().__init__(product)
        self.team, rest = divmod(product.threads, self.columns)
        if self.rows not in FEW_ROWS or rest or WARP % self.team or product.threads % WARP:
            raise refusal(
                product.nest,
                "a block has 1, 2, 4, 8 or 16 rows, and whole warps that give each column a power "
                "of two of their lanes",
            )
        product.require(product.loops[-1].kind_name == "sequential")
        self.inputs = product.nest.extents["t"] * product.depth
        if self.inputs > MAX_PLACE + 1:
            raise refusal(
                product.nest, "a step's tile has over 65,536 elements a row; use smaller steps"
            )

    def layouts(self) -> SharedPlan:
        sums = Layout(4 * sums_start(self.rows, self.inputs))
        buffers = {self.tile: Layout(0), self.product.sum.accumulator: sums}
        return SharedPlan(buffers, few_rows_bytes(self.rows, self.columns, self.inputs))


class Windowed(SparseProduct):
    """A block keeps a window of each channel of the input in shared memory."""

    PADDED: bool

    def __init__(self, product: Product) -> None:
        super().__init__(product)
        access, extents = access_of(self.input), product.nest.extents
        plane = Plane.of(access, extents, self.PADDED)
        plain = not (access.lookups or float(access.fill or 0))
        product.require(plane and plain and product.steps()["t"] >= extents["t"])
        assert plane is not None
        if product.depth % plane.least_depth:
            raise refusal(product.nest, "this input needs steps of a multiple of 4 channels")
        if self.rows % WARP or product.threads % WARP:
            raise refusal(product.nest, "a sparse kernel's rows and threads are whole warps")
        self.plane, self.window, self.pitch = plane, plane.window(self.rows), plane.pitch(self.rows)


class Tiled(Windowed):
    """Shared memory holds the sums, and then stages of `packets` and a tile of inputs each.

    The tile is in `bands` if those fit.
    """

    PADDED = True

    def __init__(self, product: Product) -> None:
        super().__init__(product)
        depth, self.stages = product.depth, min(product.stages, self.count)
        self.sum_bytes = self.columns * (self.rows + 4) * 4
        room = (product.gpu.shared_bytes - self.sum_bytes) // self.stages
        channels, taps = np.arange(depth)[:, None], self.plane.tap_slots
        shape = self.values, self.columns, depth, self.span, product.threads // WARP
        self.bands = bands = bands_of(self.plane, self.rows, depth, room)
        if bands:
            self.packets = packets(*shape, channels * bands.line + bands.place(taps))
            self.stage_bytes = self.packets[0].nbytes + round_up(bands.count * bands.pitch, 4) * 4
        if not bands or self.stage_bytes > room:
            if (places := channels * self.pitch + taps).max() > MAX_PLACE:
                raise refusal(
                    product.nest, "a step's tile has over 65,535 elements; use smaller steps"
                )
            self.bands, self.packets = None, packets(*shape, places)
            self.stage_bytes = self.packets[0].nbytes + depth * self.pitch * 4

    def layouts(self) -> SharedPlan:
        kind, pitch = ("bands", self.bands.pitch) if self.bands else ("planes", self.pitch)
        tile = Layout(self.sum_bytes + self.packets[0].nbytes, kind, pitch, self.stage_bytes)
        buffers = {self.product.sum.accumulator: Layout(0, pitch=self.rows + 4), self.tile: tile}
        return SharedPlan(buffers, self.sum_bytes + self.stages * self.stage_bytes)


class Blocked(Windowed):
    """The threads beyond a tile's rows are producers, which fill the stages.

    In bytes, `slot` leads from a position to the next, `layer` to the next channels that one load
    gets, and `stage` to the next stage. `zeros_at` is the first slot that stands for padding.
    With `multicast`, a cluster has two blocks of filters, and each copy fills the stages of both.
    """

    PADDED = False

    def __init__(self, product: Product) -> None:
        super().__init__(product)
        if product.threads <= self.rows:
            raise refusal(
                product.nest, "BLOCKED needs a thread for each row, and a warp or more that copies"
            )
        self.stages = min(product.stages, MAX_STAGES, self.count)
        copiers, gpu = (product.threads - self.rows) // WARP, product.gpu
        room, loaded = gpu.shared_share(product.blocks_per_sm), 4 * self.plane.interleaved
        self.boxes = boxes = boxes_of(
            self.plane, self.rows, product.depth, self.stages, copiers, room, gpu
        )
        if boxes:
            self.slot, self.layer, self.stage = boxes.pitch, loaded, boxes.stage_bytes
            self.zeros_at = boxes.count * boxes.slots
        else:
            self.slot, self.layer = loaded, loaded * self.pitch
            self.stage = product.depth * self.pitch * 4
            self.zeros_at = round_up(self.window.length, self.plane.banks)
        density, extents = np.count_nonzero(self.values) / self.values.size, product.nest.extents
        self.step_nonzeros = float(density * self.columns * extents["t"] * product.depth)
        filter_blocks = ceil_div(extents["n"], self.columns)
        self.multicast = is_multicast(boxes, product.depth, self.step_nonzeros, filter_blocks)

    def layouts(self) -> SharedPlan:
        kind, pitch = ("boxes", self.slot // 4) if self.boxes else ("planes", self.pitch)
        kind = swizzle(self.slot) if self.boxes and self.boxes.swizzle else kind
        end = self.stages * self.stage
        return SharedPlan({self.tile: Layout(0, kind, pitch, self.stage)}, end + BARRIER_BYTES, end)


SPARSE_PRODUCTS: Mapping[Family, type[SparseProduct]] = {
    Family.TILED: Tiled,
    Family.FEW_ROWS: FewRows,
    Family.BLOCKED: Blocked,
}
