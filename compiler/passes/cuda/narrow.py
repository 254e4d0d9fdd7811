"""Tensor-core products with narrow weights, which are widened in registers."""

from collections.abc import Iterator
from itertools import product

from xdsl.ir import Operation

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, bytes_of
from accc.dialects.index import Index, flatten
from accc.dialects.looptree.contraction import Roles
from accc.dialects.looptree.narrow import gathered
from accc.dialects.looptree.operator import Access, NestBuilder, Operator, fused_dims
from accc.dialects.nn.narrow import insert_narrow, narrow_op
from accc.dialects.weights import Weights
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, grid, spans, tile_epilogue
from accc.runtime.integers import ceil_div, round_up
from accc.targets.cuda import units
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.narrow import Shares, is_in_rows
from accc.targets.cuda.shared import TILE_ALIGNMENT
from accc.targets.cuda.strips import CHUNK, LEAST_BLOCK, STRIP, most_column_bytes, shared_channels

# Where scales change too often along the reduction for the leaf, a product of up to this many rows
# gets a generic kernel. For more, a kernel of its own widens the weights first.
FEW_ROWS = 16


def in_rows(operator: Operator, roles: Roles, weights: Weights, user: Operation) -> Access | None:
    """A product's weights as [g, n, k], where k is all of its reduction, if the leaf takes them."""
    access, extents = operator.inputs[1], operator.extents
    groups = roles.shared, roles.columns, list(operator.reductions)
    stored = gathered(access, groups, extents, weights)
    if shared_channels(stored.blocks[2], stored.shape[2]) < LEAST_BLOCK:
        return None
    indices = (flatten([*map(Index.of, x)], [extents[d] for d in x], extents) for x in groups)
    return Access(insert_narrow(stored, access.format, weights, user), stored.shape, tuple(indices))


def _flat(matrix: Operator) -> Operator:
    return fused_dims(matrix, {dim: [dim] for dim in "gmn"}, {"k": ["t", "k"]})


def _units(format: str, gpu: Gpu, tf32: bool) -> list[units.Unit]:
    if format == "float32":
        return [units.NARROW_TF32 if tf32 else units.NARROW_3XTF32]
    return [
        x for x in (units.NARROW_MMA, units.NARROW_WGMMA) if format in x.formats and x.runs_on(gpu)
    ]


def candidates(matrix: Operator, gpu: Gpu, tf32: bool) -> Iterator[Candidate]:
    flat, sizes = _flat(matrix), Sizes.of(matrix)
    op, k = narrow_op(flat.inputs[1].source), flat.extents["k"]
    if op is None or not is_in_rows(flat.inputs[1], flat.extents):
        return
    moved = sizes.moved - bytes_of(op.result) + sum(map(bytes_of, op.operands))
    # Instructions that a warp spends on a strip's chunk, besides those of the tensor cores.
    widening = 75 if sizes.width == 2 and op.table is None else 170
    for unit, depth in product(_units(flat.inputs[1].format, gpu, tf32), (64, 128, 256, 512)):
        if depth >= 2 * k and depth > CHUNK:
            continue
        column_bytes = most_column_bytes(op, depth, sizes.width)
        for (rows, shares), (parts, span) in product(
            _tiles(unit, sizes, depth), spans(k, depth, min(gpu.cluster_blocks, 4)).items()
        ):
            columns, warps = STRIP * shares.across * shares.strips, shares.across * shares.slices
            blocks = sizes.g * ceil_div(sizes.m, rows) * ceil_div(sizes.n, columns) * parts
            each, steps = ceil_div(blocks, gpu.blocks_at_once(1, parts)), span // depth
            stage = round_up(rows * depth * sizes.width + columns * column_bytes, TILE_ALIGNMENT)
            registers = shares.strips * (rows // 2 + 16) + 48
            per_sm = max(
                n
                for n in (1, 2, 3, 4)
                if n == 1
                or (
                    n <= each
                    and registers <= gpu.registers(warps * WARP, n)
                    and max(3 * stage, shares.sum_bytes(rows)) + 1024 <= gpu.shared_share(n)
                )
            )
            room = gpu.shared_share(per_sm) - 1024  # a table may follow
            stages = min(room // stage, 5 if per_sm == 1 else 4, steps + 1)
            if (
                stages < 2
                or shares.sum_bytes(rows) > room
                or registers > gpu.registers(warps * WARP)
            ):
                continue
            loaded = min(rows, sizes.m) * depth * sizes.width + columns * column_bytes
            chunks = columns // STRIP * depth // CHUNK
            products = rows * columns * depth / unit.peak * (1.1 if unit.instructions else 1.6)
            reads = 0 if unit.instructions else rows * depth * sizes.width * shares.across
            issue = (chunks * widening + warps * 40 + loaded / 64 + reads / 256) / 4
            issue += 0 if unit.instructions else products / 4
            step = soft_max(products, issue, (reads + 2 * loaded) / 128, loaded / 36, power=3)
            alone = max(step + 150, issue * 8 / warps + 150, 1200 / (stages - 1))
            ends = 1500 + rows * columns * shares.slices / 12 + 900 * (parts > 1)
            cycles = max(each * steps * step, ceil_div(each, per_sm) * steps * alone)
            cycles = soft_max(cycles, moved / DRAM_BYTES_PER_CYCLE) + ceil_div(each, per_sm) * ends
            config = {"rows": rows, "columns": columns, "depth": depth, "span": span}
            config |= {"stages": stages, "warps": warps, "per_sm": per_sm}
            yield Candidate({"kernel": "narrow", "unit": unit.name, **config}, 2000 + cycles)


def _tiles(unit: units.Unit, sizes: Sizes, depth: int) -> Iterator[tuple[int, Shares]]:
    heights = (64, 96, 128, 192, 256) if unit.instructions else (16, 32, 64)
    even = {round_up(ceil_div(sizes.m, ceil_div(sizes.m, most)), 8) for most in heights}
    widths = (4, 8, 12, 16) if unit.instructions else (1, 2, 3, 4, 6, 8)
    for rows, across, strips, slices in product(sorted(even), widths, (1, 2, 3), (1, 2, 4, 8)):
        shares, columns = Shares(across, strips, slices), STRIP * across * strips
        useful = 4 <= across * slices <= 16 and (columns < 2 * sizes.n or columns <= 64)
        useful &= rows >= 32 or not unit.instructions
        if useful and Shares.of(unit, rows, columns, depth, across * slices * WARP) == shares:
            yield rows, shares


def build(matrix: Operator, config: Config) -> lt.NestOp:
    b = NestBuilder(operator := _flat(matrix), config["warps"] * WARP)
    b.nest.blocks_per_sm = IntAttr(config["per_sm"])
    with grid(b, {"g": 1, "n": config["columns"], "m": config["rows"], "k": config["span"]}):
        accumulator = b.buffer("gmn", "shared", operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body), b.loop("k", config["depth"], "pipelined", config["stages"]):
            view, weights = b.inputs
            tile = b.buffer("gmk", "shared", operator.inputs[0].format, "a_tile")
            b.leaf([b.copy(view, tile, True), weights], accumulator, config["unit"])
        with b.inside(reduction.epilogue):
            tile_epilogue(b, accumulator)
    return b.nest
