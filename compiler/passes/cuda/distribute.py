"""cuda-distribute"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import IntAttr, format_of
from accc.dialects.nn.scalar import to_region
from accc.runtime.scalar import Body, Step
from accc.targets.cuda.product import has_fragments, in_thread, is_shared, product_unit, refusal
from accc.targets.cuda.shared import block_sizes

_log = logging.getLogger("accc")

_THREADS = 128


@dataclass(frozen=True)
class DistributePass(ModulePass):
    """Share the ops that stand outside thread loops among a block's threads, with barriers between.

    Each thread takes single elements of an op's target, and a warp takes 16 rows of a contraction
    on mma.sync. Registers belong to one thread, so what follows a buffer in registers runs on one.
    A carried tile that a loop's body declares is copied to a buffer that outlives the iteration.
    """

    name = "cuda-distribute"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for nest in (x for x in program.main_block(op).ops if isinstance(x, lt.NestOp)):
            nest.threads = nest.threads or IntAttr(_THREADS)
            if product_unit(nest) is None and not has_fragments(nest):
                for loop in [x for x in nest.walk() if isinstance(x, lt.ForOp) and x.carried]:
                    _keep_carried(loop)
                _distribute(nest.body.block, nest)
                _add_barriers(nest)


def _keep_carried(loop: lt.ForOp) -> None:
    """Afterwards the loop carries only buffers from outside it, which a printer can point to."""
    end, arguments = loop.body.block.last_op, loop.body.block.args
    assert isinstance(end, lt.YieldOp)
    tiles = [*loop.carried, *(x for x in end.tiles if x not in arguments)]
    owners = list(map(lt.tile_op, tiles))
    if all(isinstance(x, lt.BufferOp) and x.over and not loop.is_ancestor(x) for x in owners):
        return
    level = "registers" if in_thread(loop) else "shared"

    def copied(tile: SSAValue, model: SSAValue, before: Operation) -> SSAValue:
        like = lt.tile_op(model)
        over = [dim for dim in loop.nest.extents if dim in like.used_dims]
        own = like.level if isinstance(like, lt.BufferOp) else level
        buffer = lt.BufferOp.make([tile.type], over=over, level=own)
        buffer.result.name_hint = "carried"
        copy = lt.CopyOp.make(source=tile, target=buffer.result)
        Rewriter.insert_op([buffer, copy], InsertPoint.before(before))
        return buffer.result

    pairs = list(zip(loop.carried, end.tiles, strict=True))
    kept = []
    for (first, passed), argument in zip(pairs, arguments, strict=True):
        start = lt.tile_op(first)
        if passed is argument and isinstance(start, lt.BufferOp) and start.over:
            kept.append(first)
            continue
        # A copy differs from the buffer itself if that is written, and also used by its own name.
        written = any(getattr(use.operation, "target", None) is argument for use in argument.uses)
        if (written or passed in arguments) and _is_used_from(first, loop):
            raise refusal(
                loop.nest, "from a loop on, use its arguments and results for the tiles it carries"
            )
        if passed not in arguments and not loop.is_ancestor(lt.tile_op(passed)):
            raise refusal(
                loop.nest,
                "a loop that passes on a new buffer can pass on only its own arguments too",
            )
        kept.append(copied(first, passed, loop))
    # An argument that moves to another position is saved before its own is overwritten.
    moves = [
        (copied(passed, passed, end) if passed in arguments else passed, argument)
        for (_, passed), argument in zip(pairs, arguments, strict=True)
        if passed is not argument
    ]
    copies = [lt.CopyOp.make(source=source, target=target) for source, target in moves]
    Rewriter.insert_op(copies, InsertPoint.before(end))
    loop.operands = [*loop.operands[: -len(kept)], *kept]
    end.operands = arguments


def _is_used_from(tile: SSAValue, loop: lt.ForOp) -> bool:
    ops = list(loop.nest.walk())
    return any(ops.index(use.operation) > ops.index(loop) for use in tile.uses)


def _distribute(block: Block, nest: lt.NestOp) -> None:
    op = block.first_op
    while op is not None:
        following = op.next_op
        match op:
            case lt.BufferOp() if not is_shared(op):
                return _on_one_thread(op, nest)
            case lt.ForOp() if op.kind_name != "thread":
                _distribute(op.body.block, nest)
            case lt.AccumulateOp():
                following = _inline(op, nest)
            case lt.ContractOp() if op.unit:
                pass
            case lt.LeafOp() | lt.CopyOp():
                sizes, serial = op.tile_sizes, nest.reduced if nest.ordered else {}
                dims = [
                    x for x in _fastest_last(op.target, nest) if sizes[x] > 1 and x not in serial
                ]
                _wrap([op], dict.fromkeys(dims, 1), nest)
        op = following


def _fastest_last(tile: SSAValue, nest: lt.NestOp) -> list[str]:
    indices = lt.tile_op(tile).indices
    return list(dict.fromkeys(x for index in indices for x in nest.extents if x in index.variables))


def _wrap(ops: Sequence[Operation], steps: dict[str, int], nest: lt.NestOp) -> None:
    """Put neighbouring ops into thread loops. Without `steps`, one thread runs them."""
    if not steps:
        assert isinstance(ops[0], lt.NestedOp)
        if not nest.dims.data:
            raise refusal(nest, "a kernel needs a parallel dimension, which may have extent 1")
        dim = nest.dims.data[0][0]
        steps = {dim: block_sizes(ops[0])[dim]}
    loops = [
        lt.ForOp.make((), [Region(Block())], dim=dim, step=step, kind="thread")
        for dim, step in steps.items()
    ]
    Rewriter.insert_op(loops[0], InsertPoint.before(ops[0]))
    for outer, inner in pairwise(loops):
        outer.body.block.add_op(inner)
    for op in ops:
        op.detach()
        loops[-1].body.block.add_op(op)


def _on_one_thread(first: lt.BufferOp, nest: lt.NestOp) -> None:
    assert first.parent is not None
    ops = list(first.parent.ops)
    rest = [x for x in ops[ops.index(first) :] if not isinstance(x, lt.WindowOp | lt.YieldOp)]
    inside = [x for op in rest for x in op.walk()]
    parallel = any(isinstance(x, lt.ForOp) and x.kind_name in ("grid", "thread") for x in inside)
    if parallel or any(isinstance(x, lt.ContractOp) and x.unit for x in inside):
        raise refusal(
            nest, "threads cannot share registers: put this buffer in a thread loop, or `in shared`"
        )
    _log.warning(
        f"in {program.describe(nest)}: a buffer in registers stands outside thread loops, so one "
        "thread of each block does the work; put it `in shared` to share that"
    )
    for window in (x for x in ops[ops.index(first) :] if isinstance(x, lt.WindowOp)):
        first.parent.detach_op(window)
        Rewriter.insert_op(window, InsertPoint.before(first))
    _wrap(rest, {}, nest)
    for barrier in (x for x in inside if isinstance(x, lt.BarrierOp)):
        Rewriter.erase_op(barrier)


def _inline(op: lt.AccumulateOp, nest: lt.NestOp) -> Operation:
    """The block's threads set the accumulator and run both regions. Gives the first new op."""
    if any(loop.dim.data in nest.reduced and loop.trips > 1 for loop in op.loops):
        raise refusal(nest, "a block's loops over reduced dimensions belong inside accumulate")
    body = Body((), (Step("literal", format_of(op.accumulator), literal=op.initial.data),))
    start = lt.MapOp.make((), [to_region(body)], target=op.accumulator)
    Rewriter.insert_op(start, InsertPoint.before(op))
    for region in op.regions:
        Rewriter.inline_block(region.block, InsertPoint.before(op))
    Rewriter.erase_op(op)
    return start


def _add_barriers(nest: lt.NestOp) -> None:
    """After each phase of the block, unless the nest is one phase whose threads share nothing."""
    phases = [
        x
        for x in nest.walk()
        if isinstance(x, lt.ForOp | lt.ContractOp)
        and not in_thread(x)
        and (isinstance(x, lt.ContractOp) or x.kind_name == "thread")
    ]
    shares = any(map(is_shared, nest.walk())) or any(isinstance(x, lt.ContractOp) for x in phases)
    for phase in phases if shares or len(phases) > 1 else ():
        if not isinstance(phase.next_op, lt.BarrierOp):
            Rewriter.insert_op(lt.BarrierOp.make(), InsertPoint.after(phase))
