"""A depthwise convolution or a pool, and the pointwise layer after it, as one kernel.

A block's threads compute every channel of a patch of positions into shared memory, where tensor
cores multiply it by the weights. The tensor between the layers never reaches DRAM.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod

from xdsl.ir import Operation, SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr
from accc.dialects.index import Index
from accc.dialects.looptree import views
from accc.dialects.looptree.config import config_of, is_weight
from accc.dialects.looptree.contraction import CHUNK_BYTES, is_chunked, matrix_roles
from accc.dialects.looptree.narrow import is_narrow
from accc.dialects.looptree.operator import MAC, Operator, in_registers, read_operator
from accc.passes.cuda import families, staged, windows
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, soft_max
from accc.passes.cuda.pairs import Pair, PairBuilder
from accc.passes.looptree.thread_tiling import store_lanes
from accc.runtime.formats import width
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.notes import kind_of
from accc.targets.cuda.shared import SUM_PADDING
from accc.targets.cuda.units import MMA, UNITS, Unit

_FEWEST_ROWS, _MOST_ROWS, _MOST_THREADS, _BOXES = 14, 256, 256, 12
_RESIDENT_THREADS = 1024


@dataclass(frozen=True)
class Tile:
    """A block takes a `patch` of positions, and each of its `threads` a `box` at a time."""

    unit: Unit
    patch: Mapping[str, int]
    box: Mapping[str, int]
    threads: int
    blocks_per_sm: int
    work: windows.ThreadWork

    @property
    def rows(self) -> int:
        return prod(self.patch.values())


def pair_ending_at(last: Operation) -> Pair | None:
    """The first layer has the second one's names for its dimensions."""
    second = read_operator(last)
    roles = second and matrix_roles(second)
    if not second or not roles or roles.shared or len(roles.columns) * len(second.reductions) != 1:
        return None
    (link, weights), (depth,) = second.inputs, second.reductions
    first = views.producer_of(link.source)
    if not (first and link.source and link.source.has_one_use() and windows.slides(first)):
        return None
    owner = link.source.owner
    assert isinstance(owner, Operation)
    dense = is_weight(weights) and not is_narrow(weights) and kind_of(second) == "dense"
    if not dense or first.prologue or second.prologue or matrix_roles(first):
        return None
    if config_of(owner) or config_of(last) or any(x.lookups for x in second.epilogue_operands):
        return None
    taps = {dim: Index.of(views.new_dim(second, dim)) for dim in first.reductions}
    point = views.point_at(
        first.output, first.dims, views.offset(link, second.extents), second.extents
    )
    own = {dim: second.extents[dim] for dim in (*roles.rows, depth)}
    if not point or {x.variable for x in point.values()} != own.keys() or len(point) != len(own):
        return None
    reductions = {str(taps[dim]): n for dim, n in first.reductions.items()}
    first = first.reindexed(own, reductions, point | taps)
    chunked = all(is_chunked(second, x, depth) for x in second.inputs)
    inside = views.is_inside(link, second.extents)
    return Pair((owner, last), first, second) if chunked and inside else None


def _unit(pair: Pair, gpu: Gpu, tf32: bool) -> Unit:
    unit = UNITS[staged.unit_for(pair.second.inputs[0].format, gpu, tf32)]
    return MMA if unit.instructions else unit


def _sides(pair: Pair) -> tuple[str, str]:
    """The dimensions of the second layer's channels and filters."""
    (depth,), (columns,) = pair.second.reductions, pair.second.dims.keys() - pair.first.dims.keys()
    return depth, columns


def _shared_bytes(pair: Pair) -> tuple[int, int]:
    """For the weights, and for each position of a patch."""
    k, n = (pair.extents[dim] for dim in _sides(pair))
    row = k * width(pair.second.inputs[0].format) + CHUNK_BYTES
    return n * row, row + (n + SUM_PADDING) * 4


def tiles(pair: Pair, gpu: Gpu, tf32: bool) -> Iterator[Tile]:
    first, unit, (depth, _) = pair.first, _unit(pair, gpu, tf32), _sides(pair)
    weight_bytes, row_bytes = _shared_bytes(pair)
    if not unit.runs_on(gpu):
        return
    for candidate in sorted(windows.candidates(first, gpu), key=lambda x: x.cycles)[:_BOXES]:
        box = windows.box_of(first, candidate.config)
        work = windows.thread_work(first, {**box, **first.reductions})
        sides = {dim: first.dims[dim] for dim in box if dim != depth}
        cuts = ([x for x in range(box[d], n + 1, box[d]) if n % x == 0] for d, n in sides.items())
        for sizes in product(*cuts):
            rows = prod(sizes)
            if not _FEWEST_ROWS <= rows <= _MOST_ROWS:
                continue
            boxes = rows * first.dims[depth] // prod(box.values())
            patch, shared = dict(zip(sides, sizes, strict=True)), weight_bytes + rows * row_bytes
            for threads in {round_up(ceil_div(boxes, rounds), WARP) for rounds in (1, 2)}:
                counts = range(min(_RESIDENT_THREADS // threads, 16), 1, -1)
                roomy = (x for x in counts if shared <= gpu.shared_share(x))
                count = next((x for x in roomy if work.registers <= gpu.registers(threads, x)), 0)
                if count and 2 * WARP <= threads <= _MOST_THREADS:
                    yield Tile(unit, patch, box, threads, count, work)


@dataclass(frozen=True)
class Costs:
    """Cycles, and factors on them, as fitted to timings on Hopper.

    They are on the scale of the estimates of the layers apart, with which they are compared.
    """

    launch: float = 1460
    window: float = 1.3  # for each instruction of the first layer
    product: float = 23.5  # for each mma.sync, with the loads of its fragments
    weights: float = 1.15  # for each 128 bytes of them
    result: float = 0.32  # for each step of the second layer's epilogue
    loads: float = 1.83
    block: float = 1440  # the latencies of a block's phases
    round: float = 314  # added for each box of a thread
    stall: float = 2.1  # of an instruction that no other warp hides
    dram: float = 1.08


def cycles(pair: Pair, tile: Tile, gpu: Gpu, c: Costs = Costs()) -> float:
    first, second, (k, n) = pair.first, pair.second, (pair.extents[x] for x in _sides(pair))
    size, warps = width(second.inputs[0].format), tile.threads // WARP
    rounds = ceil_div(tile.rows * k // prod(tile.box.values()), tile.threads)
    products = ceil_div(tile.rows, 16) * ceil_div(n, 8) * ceil_div(k * size, 32)
    issued = c.window * warps * rounds * tile.work.instructions + c.weights * n * k * size / 128
    issued += c.product * products * max(MMA.peak / tile.unit.peak / 2, 1)
    issued += c.result * tile.rows * n * (len(second.body.steps) + 4) / WARP
    loads = c.loads * (warps * rounds * tile.work.loads + 4 * products + n * k * size / 64)
    each = ceil_div(prod(first.dims.values()) // k // tile.rows, gpu.multiprocessors)
    alone = c.block + c.round * rounds + c.stall * issued / warps
    busy, serial = each * soft_max(issued / 4, loads), ceil_div(each, tile.blocks_per_sm) * alone
    return c.launch + soft_max(busy, serial, c.dram * pair.moved / DRAM_BYTES_PER_CYCLE, power=2)


def best_tile(pair: Pair, gpu: Gpu, tf32: bool) -> Tile | None:
    """None where two kernels are estimated to be faster."""
    tile = min(tiles(pair, gpu, tf32), key=lambda x: cycles(pair, x, gpu), default=None)
    if tile is None:
        return None
    apart = sum(families.candidates(x, gpu, tf32)[0].cycles for x in (pair.first, pair.second))
    return tile if cycles(pair, tile, gpu) < apart else None


def build(pair: Pair, tile: Tile) -> lt.NestOp:
    first, second, (depth, columns) = pair.first, pair.second, _sides(pair)
    b = PairBuilder(pair, tile.threads)
    b.nest.blocks_per_sm = IntAttr(tile.blocks_per_sm)
    rows = [dim for dim in first.dims if dim != depth]
    with b.loops([(dim, tile.patch.get(dim, 1)) for dim in rows], "grid"):
        # Not by cp.async, which goes past L1: all blocks would queue for the same lines of L2.
        weights = second.inputs[1]
        filters = b.buffer([columns, depth], "shared", weights.format, "filters")
        with b.loops([(columns, 1), (depth, CHUNK_BYTES // width(weights.format))], "thread"):
            b.copy(b.view_of(weights), filters)

        sums = b.buffer([*rows, columns], "shared", second.accumulator, "sums")
        lanes = gcd(store_lanes(second), second.dims[columns])
        results = [*((dim, 1) for dim in rows), (columns, lanes)]
        with b.loops(results, "thread"):
            b.copy(b.cleared([*rows, columns], "registers", second), sums)

        patch = b.buffer([*rows, depth], "shared", first.body.result, "patch")
        with b.loops([(dim, tile.box.get(dim, 1)) for dim in (*rows, depth)], "thread"):
            own = b.cleared([*rows, depth], "registers", first)
            read = map(b.view_of, first.inputs)
            inputs = [b.copy(x, b.buffer_like(x, "registers")) for x in read]
            if first.function == MAC:
                b.add(lt.ContractOp.make(inputs=inputs, target=own))
            else:
                b.add(lt.ReduceOp.make(function=first.function, inputs=inputs, target=own))
            b.copy(_finished(b, first, own, [*rows, depth]), patch)

        b.add(lt.ContractOp.make(inputs=[patch, filters], target=sums, unit=tile.unit.name))
        with b.loops(results, "thread"):
            b.copy(_finished(b, second, in_registers(b, sums), [*rows, columns]), b.output)
    return b.nest


def _finished(b: PairBuilder, layer: Operator, sums: SSAValue, over: Sequence[str]) -> SSAValue:
    operands = [in_registers(b, b.view_of(x)) for x in layer.epilogue_operands]
    return b.mapped(layer.body, [sums, *operands], over, "registers", "result")
