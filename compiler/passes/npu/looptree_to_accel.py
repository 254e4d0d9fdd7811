"""convert-looptree-to-accel"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import NumberAttr, format_of
from accc.dialects.looptree.attention import starts_product
from accc.dialects.nn.scalar import to_body, to_region
from accc.runtime.scalar import Body


@dataclass(frozen=True)
class LooptreeToAccelPass(ModulePass):
    """Turn buffers, copies and leaves into scratchpad buffers, DMA and instructions.

    Where a loop over a reduced dimension encloses an accumulator, partial sums spill to DRAM. A
    weight that one transfer reads tile by tile is packed in that order.
    """

    name = "convert-looptree-to-accel"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in [x for x in op.walk() if isinstance(x, lt.NestedOp)]:
            stays = isinstance(each, lt.WindowOp) or each.parent is None
            if each.dialect_name() == "looptree" and not stays:
                _convert(each)
        for dma in [x for x in op.walk() if isinstance(x, accel.DmaOp) and x.can_pack]:
            if any(loop.dim.data in lt.tile_op(dma.source).used_dims for loop in dma.loops):
                dma.packed = UnitAttr()


def _convert(op: lt.NestedOp) -> None:
    new: Operation
    match op:
        case lt.ForOp() if not op.operands and op.kind_name in ("sequential", "unrolled"):
            return
        case lt.ForOp() if not op.operands and op.stages is not None and op.stages.data <= 2:
            return
        case lt.AccumulateOp():
            return _expand_accumulate(op)
        case lt.BufferOp() if op.level.data in accel.LEVELS:
            memory = None if op.level.data == accel.SCRATCHPAD else op.level.data
            kept = {name: getattr(op, name) for name in ("like", "over", "circular", "double")}
            new = accel.BufferOp.make(op.result_types, memory=memory, **kept)
        case lt.CopyOp() if (
            isinstance(op.source.owner, accel.BufferOp)
            and isinstance(op.target.owner, accel.BufferOp)
            and not op.target.owner.circular
        ):
            # The vector unit copies, so that no load has to wait behind the copy.
            body = [to_region(Body((format_of(op.source),)))]
            new = accel.InvokeOp.make(
                (), body, instruction="vector", inputs=[op.source], target=op.target
            )
        case lt.CopyOp():
            new = accel.DmaOp.make(source=op.source, target=op.target)
        case lt.ContractOp() | lt.ReduceOp():
            new = _folding(op)
        case lt.MaskOp():
            new = accel.InvokeOp.make(
                instruction="mask", value=op.fill, conditions=op.conditions, target=op.target
            )
        case lt.MapOp() if not op.inputs and len(steps := to_body(op.body).steps) == 1:
            value, product = NumberAttr(steps[0].literal), op.next_op
            if starts_product(op) and isinstance(product, lt.ContractOp):
                Rewriter.replace_op(product, _folding(product, value))
                Rewriter.erase_op(op)
                return
            new = accel.InvokeOp.make(instruction="fill", value=value, target=op.target)
        case lt.MapOp():
            body = [op.detach_region(0)]
            new = accel.InvokeOp.make(
                (), body, instruction="vector", inputs=op.inputs, target=op.target
            )
        case _:
            raise PassFailedException(
                f"in {program.describe(op)}: the accelerator cannot run this {op.name}; it has "
                "sequential loops with fixed bounds, pipelined ones of two stages, and buffers in "
                + ", ".join(accel.LEVELS)
            )
    Rewriter.replace_op(op, new)


def _folding(op: lt.ContractOp | lt.ReduceOp, value: NumberAttr | None = None) -> accel.InvokeOp:
    function = op.function if isinstance(op, lt.ReduceOp) else None
    name = "reduce" if function else "mac"
    return accel.InvokeOp.make(
        instruction=name,
        function=function,
        value=value,
        inputs=op.inputs,
        target=op.target,
        widens=op.widens if isinstance(op, lt.ContractOp) else None,
    )


def _sole_leaf(op: lt.AccumulateOp) -> lt.ContractOp | lt.ReduceOp | None:
    """The one op of a reduction that uses its accumulator, if that can also start it."""
    users = [x for x in op.body.walk() if op.accumulator in x.operands]
    if len(users) != 1 or not isinstance(leaf := users[0], lt.ContractOp | lt.ReduceOp):
        return None
    own = lt.tile_op(op.accumulator).used_dims.union(op.nest.reduced)
    between = [x for x in leaf.ancestors() if op.is_ancestor(x) and x is not op]
    plain = all(isinstance(x, lt.ForOp) and x.dim.data in own and not x.conditions for x in between)
    return leaf if plain and op.accumulator not in leaf.inputs else None


def _expand_accumulate(op: lt.AccumulateOp) -> None:
    accumulator, nest = op.accumulator, op.nest

    def revisited(at: lt.NestedOp) -> bool:
        return any(loop.dim.data in nest.reduced and loop.trips > 1 for loop in at.loops)

    def when(visit: str, ops: Sequence[Operation]) -> list[Operation]:
        return [accel.WhenOp.make((), [Region(Block(ops))], visit=visit)] if ops else []

    guarded, storage = revisited(op), lt.tile_op(accumulator)
    start: list[Operation] = []
    if leaf := _sole_leaf(op):
        Rewriter.replace_op(leaf, _folding(leaf, op.initial))
    else:
        start.append(accel.InvokeOp.make(instruction="fill", value=op.initial, target=accumulator))
    body, epilogue = (
        [region.block.detach_op(x) for x in list(region.ops)] for region in op.regions
    )
    if guarded:
        start, epilogue = when("first", start), when("last", epilogue)
    if isinstance(storage, lt.StorageOp) and revisited(storage):
        partials = accel.PartialsOp.make([accumulator.type], like=storage.like, over=storage.over)
        partials.result.name_hint = "partials"
        Rewriter.insert_op(partials, InsertPoint.before(storage.loops[0]))
        start += when("not_first", [accel.DmaOp.make(source=partials.result, target=accumulator)])
        body += when("not_last", [accel.DmaOp.make(source=accumulator, target=partials.result)])
    Rewriter.replace_op(op, [*start, *body, *epilogue], [])
