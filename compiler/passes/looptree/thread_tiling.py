"""Tiles any operator over a grid of threads, and the pieces that other tilings share."""

from collections.abc import Callable
from functools import partial
from math import gcd, prod

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree.contraction import CHUNK_BYTES, storage_order
from accc.dialects.looptree.operator import (
    NestBuilder,
    Operator,
    fused_dims,
    in_registers,
    register_buffer,
)
from accc.runtime.formats import width

_THREADS = 128
_RESIDENT_THREADS = 2048
_MAX_UNROLLED = 64


def on_threads(
    operator: Operator, multiprocessors: int, most_threads: int = _THREADS, most_rounds: int = 1
) -> lt.NestOp:
    """A nest in which each thread computes one vector of results, or several of a large map."""
    order = storage_order(operator)
    lanes = gcd(store_lanes(operator), operator.dims[order[-1]]) if order else 1
    total, work = prod(operator.dims.values()), prod(operator.reductions.values())
    # A long reduction with few results needs threads more than it needs wide loads.
    while lanes > 1 and work > 16 and total < lanes * _THREADS * multiprocessors:
        lanes //= 2
    name = next(dim for dim in ("i", "item", "item0") if dim not in operator.reductions)
    operator = fused_dims(operator, {name: order}, {dim: [dim] for dim in operator.reductions})
    b = NestBuilder(operator, threads := min(_THREADS, most_threads))
    waves = total // (lanes * _RESIDENT_THREADS * multiprocessors)
    rounds = max(min(waves, most_rounds), 1) if operator.function is None else 1
    with b.loop(name, threads * lanes * rounds, "grid"), b.loop(name, lanes, "thread"):
        if operator.function is None:
            add_epilogue(b, [])
            return b.nest
        accumulator = b.buffer([name], "registers", operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        kind = "unrolled" if work <= _MAX_UNROLLED else None
        with b.inside(reduction.body), b.loops([(dim, 1) for dim in operator.reductions], kind):
            add_leaf(b, partial(in_registers, b), accumulator)
        with b.inside(reduction.epilogue):
            add_epilogue(b, [accumulator])
    return b.nest


def store_lanes(operator: Operator) -> int:
    """How many results make one widest store."""
    return min(CHUNK_BYTES // width(format_of(operator.result_type)), 8)


def add_leaf(b: NestBuilder, load: Callable[[SSAValue], SSAValue], accumulator: SSAValue) -> None:
    """A thread loads the inputs, applies any prologue, and reduces."""
    first, *others = map(load, b.inputs)
    if prologue := b.operator.prologue:
        over = [dim for dim in b.operator.extents if dim in lt.tile_op(first).used_dims]
        tiles = [first, *map(load, b.prologue_operands)]
        first = b.prologue(tiles, b.buffer(over, "registers", prologue.body.result, "terms"))
    b.leaf([first, *others], accumulator)


def add_epilogue(b: NestBuilder, accumulator: list[SSAValue]) -> None:
    operands = [*accumulator, *(in_registers(b, view) for view in b.epilogue_operands)]
    result = register_buffer(b, b.output)
    b.map(operands, result)
    b.copy(result, b.output)
