"""Tiles attention: a block holds rows of queries in fragments, and the keys stream past them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import IntAttr, element_type, format_of, tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.attention import OnlineSoftmax, plain_scale, skipping
from accc.dialects.looptree.operator import Access, NestBuilder, Operator, fused_dims
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import moved_bytes
from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda.costs import AttentionCosts, costs_of
from accc.targets.cuda.fragments import GRANULE, MAX_SIDE, SharedTile
from accc.targets.cuda.gpu import REBALANCED, WARP, Gpu
from accc.targets.cuda.product import FRAGMENTS
from accc.targets.cuda.shared import PIPELINE_BARRIER_BYTES
from accc.targets.cuda.units import UNITS

_MOST_STAGES, _MOST_PARTS = 4, 32
# Below so many queries, the heads that share their keys also share a tile.
_FEW_QUERIES = 64
# The keys and values of the heads that run side by side should stay in L2.
_CACHED_BYTES = 24 << 20
_MERGING_THREADS = 128
# Writing and merging the parts' sums takes as long as so many passes over them.
_PARTIAL_PASSES = 6


@dataclass(frozen=True)
class Tile:
    """`warps` share `rows` of queries and `width` of a value, and take `keys` at a time.

    Blocks split the keys into `parts`, and a second kernel merges those.
    """

    unit: str
    warps: int
    rows: int
    keys: int
    width: int
    parts: int
    stages: int
    resident: int

    @staticmethod
    def of(config: Config) -> "Tile":
        return Tile(**{key: x for key, x in config.items() if key != "kernel"})

    @property
    def bands(self) -> int:
        return self.rows // (self.warps * GRANULE)

    def fits_registers(self, gpu: Gpu, operands: bool = False) -> bool:
        """With `operands`, the scores meet values that are loaded from memory."""
        groups, rest = divmod(self.warps, 4)
        rebalances = gpu.has_wgmma and self.resident == 1 and not rest and groups in REBALANCED
        start = gpu.registers((self.warps + (4 if rebalances else 1)) * WARP, self.resident)
        unit, held = UNITS[self.unit], self.bands * (self.keys + self.width) // 2
        if unit.instructions and unit.least_registers(0, max(self.keys, self.width)) > start:
            return False
        # Beyond these, the assembler spills, or waits for each wgmma in turn.
        spare = 28 if unit.instructions else 64 if "float32" in unit.formats else 36
        spare += self.bands * self.keys // 8 * (1 + operands)
        return held + spare <= (REBALANCED[groups][1] if rebalances else start)


def with_shared_keys(operator: Operator) -> Operator:
    """With few queries, the heads that share their keys become further rows."""
    shared = operator.inputs[1].dims | operator.inputs[2].dims
    heads = [dim for dim in operator.dims if dim not in (*shared, "i", "e")]
    if not heads or operator.extents["i"] >= _FEW_QUERIES:
        return operator
    dims = {dim: [dim] for dim in operator.dims if dim not in heads} | {"i": [*heads, "i"]}
    return fused_dims(operator, dims, {dim: [dim] for dim in operator.reductions})


def _heads(operator: Operator) -> dict[str, int]:
    return {dim: n for dim, n in operator.dims.items() if dim not in ("i", "e")}


def candidates(operator: Operator, unit: str, gpu: Gpu) -> Iterator[Candidate]:
    operator = with_shared_keys(operator)
    for tile in _tiles(operator, unit, gpu):
        yield Candidate({"kernel": "attention", **asdict(tile)}, cycles(tile, operator, gpu))


def _even_steps(extent: int, longest: tuple[int, ...]) -> list[int]:
    """For each longest step, the shortest that takes no more of them."""
    return sorted({round_up(ceil_div(extent, ceil_div(extent, x)), GRANULE) for x in longest})


def _tiles(operator: Operator, unit: str, gpu: Gpu) -> Iterator[Tile]:
    i, j, d, e = (operator.extents[dim] for dim in "ijde")
    size, heads = width(operator.inputs[0].format), prod(_heads(operator).values())
    teams = [(4, 1), (8, 1), (12, 1), (16, 1), (4, 2), (8, 2)]
    if not UNITS[unit].instructions:
        teams = [(1, 1), (2, 1), (4, 1), (7, 1), (8, 1), (11, 1), (3, 2), (4, 2), (7, 2), (8, 2)]
    least = teams[0][0] * GRANULE
    steps = _even_steps(j, (16, 32, 64, 96, 128, 176, MAX_SIDE))
    for (warps, bands), keys, part in product(teams, steps, _even_steps(e, (128, MAX_SIDE))):
        if (rows := warps * bands * GRANULE) > max(least, 2 * i - 1):
            continue
        blocks = heads * ceil_div(i, rows) * ceil_div(e, part)
        query, key, value = (
            SharedTile.padded(*x, size).stride for x in ((rows, d), (keys, d), (keys, part))
        )
        most = min(_MOST_PARTS, 2 * gpu.multiprocessors // blocks, ceil_div(j, keys))
        spans = {round_up(ceil_div(j, 1 << n), keys) for n in range(max(most, 1).bit_length())}
        for parts, resident in product(sorted({ceil_div(j, x) for x in spans}), range(1, 5)):
            each = ceil_div(blocks * parts, gpu.multiprocessors)
            count = ceil_div(j, keys * parts) * ceil_div(each, resident)
            room = gpu.shared_share(resident) - 3 * PIPELINE_BARRIER_BYTES - query
            room -= query * (each > resident and room - query >= 2 * (key + value))
            stages = min(room // (key + value), _MOST_STAGES, count)
            tile = Tile(unit, warps, rows, keys, part, parts, stages, resident)
            roomy = stages >= min(count, 1 if keys == GRANULE else 2)
            if (
                roomy
                and resident <= max(each, 2)
                and tile.fits_registers(gpu, bool(operator.inputs[3:]))
            ):
                yield tile


def _span(tile: Tile, keys: int) -> int:
    """The keys of one part."""
    return round_up(ceil_div(keys, tile.parts), tile.keys)


def _steps(tile: Tile, operator: Operator) -> Array:
    """How many tiles of keys each tile of queries visits, in each part."""
    starts, sizes = np.arange(0, operator.extents["i"], tile.rows), {"i": tile.rows, "j": tile.keys}
    first, end = 0 * starts, 0 * starts + ceil_div(operator.extents["j"], tile.keys)
    for index in (x for x in skipping(operator) if x.variables <= sizes.keys()):
        reach = sum(max(c, 0) * (sizes[str(dim)] - 1) for dim, c in index.terms)
        slope = index.coefficient("j") * tile.keys
        room = (index.evaluate({"i": starts, "j": 0}) + reach) // abs(slope)
        if slope > 0:
            first = np.maximum(first, -room)
        else:
            end = np.minimum(end, room + 1)
    cuts = np.arange(tile.parts + 1) * (_span(tile, operator.extents["j"]) // tile.keys)
    return np.diff(np.clip(cuts, first[:, None], end[:, None])).ravel()


def cycles(tile: Tile, operator: Operator, gpu: Gpu, costs: AttentionCosts | None = None) -> float:
    assert operator.softmax is not None
    unit, fitted = UNITS[tile.unit], costs_of(gpu)
    c = costs or (fitted.attention if unit.instructions else fitted.attention_mma)
    d, size = round_up(operator.extents["d"], GRANULE), width(operator.inputs[0].format)
    steps = _steps(tile, operator)
    copies = prod(_heads(operator).values()) * ceil_div(operator.extents["e"], tile.width)
    tiles, slots = copies * len(steps), gpu.multiprocessors * tile.resident
    together = min(ceil_div(tiles, gpu.multiprocessors), tile.resident)

    # One warp's step, on its quarter of a multiprocessor.
    scores = tile.bands * GRANULE * tile.keys
    body = 0 if plain_scale(operator.softmax.scores) else 2 + 2 * len(operator.inputs[3:])
    tensor = c.tensor * scores * (d + tile.width) * 4 / unit.peak
    scalar = scores * (c.score + c.body * body) + c.rescale * tile.bands * tile.width
    sharing = tile.warps * together / 4
    streamed = tile.keys * (d + tile.width) * size
    readers = tile.warps / 4 if unit.instructions else tile.warps
    reads = streamed * (readers + 1) + tile.rows * d * size
    step = soft_max(
        tensor + scalar + c.step,
        max(sharing, 1) * soft_max(tensor, scalar, power=c.overlap),
        together * reads / 128 * c.shared,
        together * streamed / c.bandwidth,
        c.latency / tile.stages,
        power=c.queueing,
    )
    ending = c.ending + c.store * tile.bands * tile.width * max(sharing, 1)
    each = ceil_div(tiles, slots)
    if steps.min() == steps.max():
        total = each * (steps.max() * step + ending)
    else:
        mean = tiles / slots * (steps.mean() * step + ending)
        total = max(steps.max() * step + ending, mean + c.imbalance * steps.mean() * step)
    partial = tile.parts * prod(operator.dims.values()) * 4 * _PARTIAL_PASSES / DRAM_BYTES_PER_CYCLE
    merging = (c.merge + c.merge_part * tile.parts + partial) * (tile.parts > 1)
    return c.launch + merging + soft_max(total, moved_bytes(operator) / DRAM_BYTES_PER_CYCLE)


def build(operator: Operator, config: Config, gpu: Gpu) -> list[lt.NestOp]:
    operator, tile = with_shared_keys(operator), Tile.of(config)
    if tile.parts == 1:
        return [_attend(operator, tile, gpu)]
    first = _attend(_in_parts(operator, tile), tile, gpu)
    return [first, _merge(operator, first)]


def _grids(operator: Operator, tile: Tile) -> Iterator[tuple[int, list[tuple[str, int]]]]:
    """The orders in which some heads that fit L2 together take turns, and how many those are."""
    heads, own = _heads(operator), [("i", tile.rows), ("e", tile.width)]
    extents, size = operator.extents, width(operator.inputs[0].format)
    room = _CACHED_BYTES // (extents["j"] * (extents["d"] + extents["e"]) * size)
    inner, turns = list[tuple[str, int]](), 1
    yield turns, [*((x, 1) for x in heads), *own]
    while heads and skipping(operator):
        (dim, count), outer = heads.popitem(), [(x, 1) for x in heads]
        most = min(count, room) if dim in operator.inputs[1].dims else count
        inner = [(dim, 1), *inner]
        for step in (n for n in range(2, most + 1) if count % n == 0):
            yield turns * step, [*outer, *[(dim, step)] * (step < count), *own, *inner]
        if most < count:
            return
        turns, room = turns * count, room // (count if dim in operator.inputs[1].dims else 1)


def _grid(operator: Operator, tile: Tile, gpu: Gpu) -> list[tuple[str, int]]:
    """Under a band, tiles differ in work. Blocks take them in a snake, whose laps can fall in step
    with the heads, so this is the order that leaves the busiest block least to do."""
    heads, lap = prod(_heads(operator).values()), gpu.multiprocessors * tile.resident
    steps = _steps(replace(tile, parts=1), operator) + 1  # a tile's end takes about a step
    across = ceil_div(operator.extents["e"], tile.width)

    def busiest(turns: int) -> int:
        work = np.tile(np.repeat(steps, across * turns), heads // turns)[::-1]
        laps = np.pad(work, (0, -len(work) % lap)).reshape(-1, lap)
        return int((laps[::2].sum(0) + laps[1::2, ::-1].sum(0)).max())

    return min(_grids(operator, tile), key=lambda x: (busiest(x[0]), -x[0]))[1]


def _attend(operator: Operator, tile: Tile, gpu: Gpu) -> lt.NestOp:
    b = NestBuilder(operator, tile.warps * WARP)
    b.nest.blocks_per_sm = IntAttr(tile.resident)
    queries, keys, values, *operands = b.inputs
    # A part's peak and total follow its sums.
    *rows, _ = operator.output.indices
    ends = [operator.extents["e"] + n for n in range(2 * (tile.parts > 1))]
    fields: dict[str, Any] = {"index": 0, "shape": operator.output.shape}
    type = lt.TileType(element_type(operator.accumulator))
    states = [b.add(lt.OutputOp.make([type], access=[*rows, Index.of(x)], **fields)) for x in ends]

    def staged(view: SSAValue, *sides: str) -> SSAValue:
        over = [dim for dim in _heads(operator) if dim in lt.tile_op(view).used_dims]
        buffer = b.buffer([*over, *sides], "shared", format_of(view), f"{view.name_hint}_tile")
        return b.copy(view, buffer, True)

    with b.loops(_grid(operator, tile, gpu), "grid"):
        held = staged(queries, "i", "d")
        softmax = OnlineSoftmax(b, FRAGMENTS, base_two=True)
        with b.loop("j", tile.keys, "pipelined", tile.stages, skipping(operator)):
            keys, values = staged(keys, "j", "d"), staged(values, "j", "e")
            softmax.add(softmax.weights(held, keys, operands, tile.unit), values, tile.unit)
        if states:
            b.copy(softmax.sums, b.output)
            b.copy(softmax.natural_peak(), states[0].result)
            b.copy(softmax.total, states[1].result)
        else:
            result = softmax.buffer("result", "e", format=format_of(b.output))
            softmax.finish(b.epilogue_operands, result)
            b.copy(result, b.output)
    return b.nest


def _in_parts(operator: Operator, tile: Tile) -> Operator:
    """Attention to each part `p` of the keys, into a tensor over p, the rows, and e + 2."""
    count = operator.extents["j"]
    span = _span(tile, count)
    dims, key = {"p": ceil_div(count, span), **operator.dims}, Index.of("p") * span + "j"
    parts = operator.reindexed(dims, {**operator.reductions, "j": span}, {"j": key})
    assert parts.softmax is not None
    if count % span:
        inputs = [replace(x, fill=x.fill or "0") if "j" in x.dims else x for x in parts.inputs]
        conditions = (*parts.softmax.conditions, key * -1 + count - 1)
        softmax = replace(parts.softmax, conditions=conditions)
        parts = replace(parts, inputs=tuple(inputs), softmax=softmax)
    shape = tuple(n + 2 * (dim == "e") for dim, n in dims.items())
    output = Access(None, shape, tuple(map(Index.of, dims)))
    type = tensor_type(shape, operator.accumulator)
    return replace(parts, output=output, result_type=type, epilogue_operands=())


def _merge(operator: Operator, parts: lt.NestOp) -> lt.NestOp:
    """A thread for each result."""
    written = next(x for x in parts.body.ops if isinstance(x, lt.OutputOp))
    sums = Access(parts.outputs[0], written.shape.data, written.indices)
    peak, total = (
        replace(sums, indices=(*sums.indices[:-1], Index.of(operator.extents["e"] + n)))
        for n in range(2)
    )
    notes = {key: x for key, x in operator.attributes.items() if key != program.MACS}
    assert operator.softmax is not None
    merging = replace(
        operator,
        reductions={"p": parts.extents["p"]},
        inputs=(peak, total, sums),
        softmax=replace(operator.softmax, conditions=()),
        attributes=notes,
    )
    merging = fused_dims(merging, {"i": [*_heads(operator), "i"], "e": ["e"]}, {"p": ["p"]})
    b = NestBuilder(merging, _MERGING_THREADS)
    rows = max(_MERGING_THREADS // operator.extents["e"], 1)
    with b.loop("i", rows, "grid"), b.loop("i", 1, "thread"), b.loop("e", 1, "thread"):
        softmax = OnlineSoftmax(b, "registers")
        with b.loop("p", 1, "unrolled"):
            softmax.merge(*b.inputs)
        softmax.finish(b.epilogue_operands, b.output)
    return b.nest
