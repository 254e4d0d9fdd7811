"""Kernels that multiply short runs of a tensor by a small matrix, as Winograd's transforms do."""

from contextlib import ExitStack
from math import gcd, inf

from xdsl.ir import Block, Region, SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree.operator import NestBuilder, Operator
from accc.dialects.nn.expression import Expression, select, trace
from accc.dialects.nn.scalar import to_region
from accc.passes.looptree.thread_tiling import add_epilogue, store_lanes
from accc.runtime.integers import ceil_div

_THREADS = 128
_ITEMS = 256


def build(operator: Operator) -> lt.NestOp:
    """A thread computes a run along `u` of a vector of channels `c`, and so loads each input once.

    The inputs are the matrix and the tensor, summed over `t`. Two more are those of the direct sum
    over the other reduced dimensions, which replaces a result that is not finite.
    """
    run, lanes = operator.inputs[0].shape[0], gcd(store_lanes(operator), operator.dims["c"])
    vectors = operator.dims["c"] // lanes
    runs = min(ceil_div(operator.dims["u"], run), ceil_div(_ITEMS, vectors))
    b = NestBuilder(operator, _THREADS)

    def loaded(view: SSAValue) -> SSAValue:
        dims = [x for x in "tiuc" if x in lt.tile_op(view).used_dims]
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
            b.leaf(list(map(loaded, b.inputs[:2])), accumulator)
            if b.inputs[2:]:
                _redo_directly(b, accumulator)
        with b.inside(reduction.epilogue):
            add_epilogue(b, [accumulator])
    return b.nest


def _redo_directly(b: NestBuilder, sums: SSAValue) -> None:
    """The transforms mix a run's inputs, so an infinity would spoil results that do not read it."""
    (first, count), *others = (x for x in b.operator.reductions.items() if x[0] != "t")

    def apply(expression: Expression, target: SSAValue) -> None:
        body = trace(expression, [format_of(sums)], format_of(target))
        b.add(lt.MapOp.make((), [to_region(body)], inputs=[sums], target=target))

    with b.loop("u", 1, "unrolled"), b.loop("c", 1, "unrolled"), ExitStack() as loops:
        end = b.buffer("iuc", "registers", "int32", "end")
        apply(lambda x: select(abs(x) < inf, x.literal(0, "int32"), count), end)
        apply(lambda x: select(abs(x) < inf, x, 0), sums)
        outer = b.add(lt.ForOp.make((), [Region(Block())], dim=first, step=1, upper=end))
        loops.enter_context(b.inside(outer.body))
        for dim, _ in others:
            loops.enter_context(b.loop(dim, 1))
        b.leaf(b.inputs[2:], sums)
