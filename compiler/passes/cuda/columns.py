"""Kernels for reductions across the rows of a tensor, such as a global pool with channels last.

A block takes a few vectors of results. Its threads each fold a share of the rows of one vector,
and then combine their parts through shared memory.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, prod

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import CHUNK_BYTES
from accc.dialects.looptree.operator import NestBuilder, Operator, fused_dims
from accc.dialects.looptree.views import is_inside, offset
from accc.dialects.nn.scalar import to_region
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import moved_bytes
from accc.passes.looptree.thread_tiling import add_epilogue
from accc.runtime.formats import identity, width
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.scalar import Body, Step
from accc.targets.cuda.gpu import WARP, Gpu

_SHORTEST = 32
_SECTOR_BYTES = 32
# Loads that a thread has in flight.
_BATCH = 8
_LATENCY = 700
_BYTES_PER_CYCLE = 48  # that one multiprocessor can load


def lanes_of(operator: Operator) -> int:
    """The elements of one load, or 0 if the operator does not reduce across rows."""
    if len(operator.inputs) != 1 or operator.ordered:
        return 0
    (access,), extents = operator.inputs, operator.extents
    position, size = offset(access, extents), width(access.format)
    dim = next((x for x in operator.dims if position.coefficient(x) == 1), None)
    if dim is None or access.fill is not None or access.lookups or not position.is_linear:
        return 0
    run = 1  # neighbouring dimensions may continue it
    while dim := next((x for x in operator.dims if position.coefficient(x) == run), None):
        run, position = run * extents[dim], position - Index.of(dim) * run
    if run * size < _SECTOR_BYTES // 2 or prod(operator.reductions.values()) < _SHORTEST:
        return 0
    return gcd(run, position.divisor, CHUNK_BYTES // size, 8)


def _by_strides(operator: Operator) -> tuple[list[str], list[str]]:
    position = offset(operator.inputs[0], operator.extents)
    dims, reductions = (
        sorted(group, key=lambda dim: -abs(position.coefficient(dim)))
        for group in (operator.dims, operator.reductions)
    )
    return dims, reductions


def _rounds(length: int, shares: int) -> tuple[int, int]:
    """How many batches a thread loads, and their size."""
    batches = ceil_div(length, shares * _BATCH)
    return batches, ceil_div(length, shares * batches)


def candidates(operator: Operator, gpu: Gpu) -> Iterator[Candidate]:
    if not (lanes := lanes_of(operator)):
        return
    (access,), length = operator.inputs, prod(operator.reductions.values())
    results, size = prod(operator.dims.values()), width(access.format)
    counts = {ceil_div(length, n) for n in range(1, _BATCH + 1)} | {8, 16, 32, 64, 128}
    for vectors, shares in product((2, 4, 8, 16, 32), sorted(counts)):
        batches, _ = _rounds(length, shares)
        threads, run = vectors * shares, vectors * lanes * size
        if shares <= min(length, 128) and threads <= 512 and run >= _SECTOR_BYTES:
            each = ceil_div(ceil_div(results, vectors * lanes), gpu.multiprocessors)
            waiting = ceil_div(each, 1024 // round_up(threads, WARP)) * (
                batches * _LATENCY + 5 * shares + 300
            )
            waste = 1 + _SECTOR_BYTES / 2 / gcd(run, 128)
            busy = each * length * run * waste / _BYTES_PER_CYCLE
            dram = moved_bytes(operator) / DRAM_BYTES_PER_CYCLE
            config = {"kernel": "columns", "vectors": vectors, "shares": shares}
            yield Candidate(config, 2500 + soft_max(waiting, busy, dram, power=2))


def build(operator: Operator, config: Config) -> lt.NestOp:
    """Share `s` folds the rows `u * shares + s`."""
    lanes, vectors, shares = lanes_of(operator), config["vectors"], config["shares"]
    dims, reductions = _by_strides(operator)
    batches, batch = _rounds(prod(operator.reductions.values()), shares)
    rows = {"r": Index.of("u") * shares + "s"}
    fused = fused_dims(operator, {"i": dims}, {"r": reductions})
    operator = fused.reindexed(fused.dims, {"u": batches * batch, "s": shares}, rows)
    function, format, extents = operator.function, operator.accumulator, operator.extents
    assert function is not None
    # Rows past the end are loaded, or read as padding, and then skipped.
    within = rows["r"] * -1 + (fused.reductions["r"] - 1)
    ragged = [within] if within.range(extents)[0] < 0 else []
    operator = operator.map_accesses(
        lambda x: x if x.fill or is_inside(x, extents) else replace(x, fill=_zero(x.format))
    )
    b = NestBuilder(operator, round_up(vectors * shares, WARP))
    start = Body((), (Step.constant(identity(function, format), format),))
    with b.loop("i", vectors * lanes, "grid"):
        parts = b.buffer("si", "shared", format, "parts")
        with b.loop("s", 1, "thread"), b.loop("i", lanes, "thread"):
            part = b.buffer("si", "registers", format, "part")
            b.add(lt.MapOp.make((), [to_region(start)], target=part))
            with b.loop("u", batch):
                tiles = [_loaded(b, x) for x in (*b.inputs, *b.prologue_operands)]
                with b.loop("u", 1, "unrolled", conditions=ragged):
                    if prologue := operator.prologue:
                        terms = b.buffer("usi", "registers", prologue.body.result, "terms")
                        tiles = [b.prologue(tiles, terms)]
                    b.leaf(tiles, part)
            b.copy(part, parts)
        with b.loop("i", 1, "thread"):
            total = b.buffer("i", "registers", format, "acc")
            reduction = b.accumulate(total)
            with b.inside(reduction.body):
                b.leaf([parts], total)
            with b.inside(reduction.epilogue):
                add_epilogue(b, [total])
    return b.nest


def _zero(format: str) -> str:
    return Step.constant(0, format).literal


def _loaded(b: NestBuilder, view: SSAValue) -> SSAValue:
    over = [dim for dim in "usi" if dim in lt.tile_op(view).used_dims]
    return b.copy(
        view, b.buffer(over or "i", "registers", format_of(view), f"{view.name_hint}_reg")
    )
