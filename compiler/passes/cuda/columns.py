"""Kernels for reductions across the rows of a tensor, such as a global pool with channels last.

A block takes a few vectors of results. Its threads each fold a share of the rows of one vector,
and then combine their parts through shared memory.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, prod

from accc.dialects import looptree as lt
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import CHUNK_BYTES, own_axis
from accc.dialects.looptree.operator import NestBuilder, Operator, fused_dims
from accc.dialects.looptree.views import is_contiguous, is_inside, offset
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
    if dim is None or access.fill is not None or extents[dim] * size < _SECTOR_BYTES // 2:
        return 0
    if not position.is_linear or prod(operator.reductions.values()) < _SHORTEST:
        return 0
    widths = (n for n in (8, 4, 2, 1) if n * size <= CHUNK_BYTES)
    return next((n for n in widths if is_contiguous(access, dim, n, extents)), 0)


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
    slowest = _by_strides(operator)[1][0]
    axis = own_axis(access, slowest)
    # Rows past the end read as padding, if they leave an axis.
    may_pad = axis is not None and access.shape[axis] == operator.extents[slowest]
    results, size = prod(operator.dims.values()), width(access.format)
    counts = {ceil_div(length, n) for n in range(1, _BATCH + 1)} | {8, 16, 32, 64, 128}
    for vectors, shares in product((2, 4, 8, 16, 32), sorted(counts)):
        batches, batch = _rounds(length, shares)
        threads, run = vectors * shares, vectors * lanes * size
        fits = shares <= min(length, 128) and threads <= 512 and run >= _SECTOR_BYTES
        if fits and (may_pad or batches * batch * shares == length):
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
    (access,), function, format = operator.inputs, operator.function, operator.accumulator
    assert function is not None
    if not is_inside(access, operator.extents):
        fill = Step.constant(identity(function, access.format), access.format).literal
        operator = replace(operator, inputs=(replace(access, fill=fill),))
    b = NestBuilder(operator, round_up(vectors * shares, WARP))
    start = Body((), (Step.constant(identity(function, format), format),))
    with b.loop("i", vectors * lanes, "grid"):
        parts = b.buffer("si", "shared", format, "parts")
        with b.loop("s", 1, "thread"), b.loop("i", lanes, "thread"):
            part = b.buffer("si", "registers", format, "part")
            b.add(lt.MapOp.make((), [to_region(start)], target=part))
            with b.loop("u", batch):
                loaded = b.copy(b.inputs[0], b.buffer("usi", "registers", access.format, "rows"))
                b.leaf([loaded], part)
            b.copy(part, parts)
        with b.loop("i", 1, "thread"):
            total = b.buffer("i", "registers", format, "acc")
            reduction = b.accumulate(total)
            with b.inside(reduction.body):
                b.leaf([parts], total)
            with b.inside(reduction.epilogue):
                add_epilogue(b, [total])
    return b.nest
