"""Kernels that multiply short runs of a tensor by a small matrix, as Winograd's transforms do."""

from math import gcd

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.passes.looptree.thread_tiling import add_epilogue, store_lanes
from accc.runtime.integers import ceil_div

KIND = "winograd"
_THREADS = 128
_ITEMS = 256


def is_transform(operator: Operator) -> bool:
    """It is over `i`, the run's dimension `u` and the channels `c`, and its matrix comes first."""
    named = (list(operator.dims), len(operator.inputs)) == (["i", "u", "c"], 2)
    return named and program.note(operator, program.KIND) == KIND


def build(operator: Operator) -> lt.NestOp:
    """A thread computes a run of a vector of channels, and so loads each input once."""
    run, lanes = operator.inputs[0].shape[0], gcd(store_lanes(operator), operator.dims["c"])
    vectors = operator.dims["c"] // lanes
    runs = min(ceil_div(operator.dims["u"], run), ceil_div(_ITEMS, vectors))
    b = NestBuilder(operator, _THREADS)

    def loaded(view: SSAValue) -> SSAValue:
        dims = [x for x in (*operator.reductions, *"iuc") if x in lt.tile_op(view).used_dims]
        return b.copy(view, b.buffer(dims, "registers", format_of(view), f"{view.name_hint}_reg"))

    with (
        b.loop("i", max(_ITEMS // (runs * vectors), 1), "grid"),
        b.loop("u", runs * run, "grid"),
        b.loop("i", 1, "thread"),
        b.loop("u", run, "thread"),
        b.loop("c", lanes, "thread"),
    ):
        accumulator = b.buffer("iuc", "registers", operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body):
            b.leaf(list(map(loaded, b.inputs)), accumulator)
        with b.inside(reduction.epilogue):
            add_epilogue(b, [accumulator])
    return b.nest
