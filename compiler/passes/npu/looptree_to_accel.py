"""convert-looptree-to-accel"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt


@dataclass(frozen=True)
class LooptreeToAccelPass(ModulePass):
    """Turn buffers, copies and leaves into scratchpad buffers, DMA and instructions.

    Where a loop over a reduced dimension encloses an accumulator, partial sums spill to DRAM.
    """

    name = "convert-looptree-to-accel"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in [x for x in op.walk() if isinstance(x, lt.NestedOp)]:
            if each.dialect_name() == "looptree" and not isinstance(each, lt.WindowOp):
                _convert(each)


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
            new = accel.BufferOp.make(
                op.result_types, like=op.like, over=op.over, circular=op.circular, memory=memory
            )
        case lt.CopyOp():
            new = accel.DmaOp.make(source=op.source, target=op.target)
        case lt.ContractOp():
            new = accel.InvokeOp.make(instruction="mac", inputs=op.inputs, target=op.target)
        case lt.ReduceOp():
            new = accel.InvokeOp.make(
                instruction="reduce", function=op.function, inputs=op.inputs, target=op.target
            )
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


def _expand_accumulate(op: lt.AccumulateOp) -> None:
    accumulator, nest = op.accumulator, op.nest

    def revisited(at: lt.NestedOp) -> bool:
        return any(loop.dim.data in nest.reduced and loop.trips > 1 for loop in at.loops)

    def when(visit: str, ops: Sequence[Operation]) -> list[Operation]:
        return [accel.WhenOp.make((), [Region(Block(ops))], visit=visit)] if ops else []

    guarded, storage = revisited(op), lt.tile_op(accumulator)
    body, epilogue = (
        [region.block.detach_op(x) for x in list(region.ops)] for region in op.regions
    )
    start: list[Operation] = [
        accel.InvokeOp.make(instruction="fill", value=op.initial, target=accumulator)
    ]
    if guarded:
        start, epilogue = when("first", start), when("last", epilogue)
    if isinstance(storage, lt.StorageOp) and revisited(storage):
        partials = accel.PartialsOp.make([accumulator.type], like=storage.like, over=storage.over)
        partials.result.name_hint = "partials"
        Rewriter.insert_op(partials, InsertPoint.before(storage.loops[0]))
        start += when("not_first", [accel.DmaOp.make(source=partials.result, target=accumulator)])
        body += when("not_last", [accel.DmaOp.make(source=accumulator, target=partials.result)])
    Rewriter.replace_op(op, [*start, *body, *epilogue], [])
