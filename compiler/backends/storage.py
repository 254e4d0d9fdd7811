"""Lays the tensors of a function out in one arena of main memory."""

from collections.abc import Mapping

from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.scheduling import arena


def storage_of(tensor: SSAValue) -> SSAValue:
    """The tensor whose bytes this one shares: neither a reshape nor a join moves anything."""
    tensor, _ = accel.home_of(tensor)
    while join := lt.join_of(tensor):
        tensor = join.result
    return tensor


class Arena:
    """Weights and inputs keep their place. Other tensors share room when they never meet.

    `scratch` gives the bytes that an op needs while it runs. Without `with_weights`, the caller
    places those.
    """

    def __init__(
        self,
        block: Block,
        alignment: int,
        scratch: Mapping[Operation, int] | None = None,
        with_weights: bool = True,
    ) -> None:
        ops = list(block.ops)
        spans = {storage_of(argument): [0, len(ops)] for argument in block.args}
        for step, op in enumerate(ops):
            for tensor in map(storage_of, accel.tensors_read(op)):
                if tensor in spans:
                    spans[tensor][1] = max(spans[tensor][1], step)
            for result in op.results if with_weights or not isinstance(op, nn.WeightOp) else ():
                on_chip = isinstance(op, nn.DequantizeOp) and program.HOST not in op.attributes
                stored = not (isinstance(op, nn.ReshapeOp) or on_chip)
                if stored and accel.resident_address(result) is None:
                    span = [0, len(ops)] if isinstance(op, nn.WeightOp) else [step, step]
                    spans.setdefault(storage_of(result), span)
        blocks: dict[SSAValue | Operation, arena.Block] = {
            tensor: arena.Block(bytes_of(tensor), *span) for tensor, span in spans.items()
        }
        for step, op in enumerate(ops):
            if scratch and op in scratch:
                blocks[op] = arena.Block(scratch[op], step, step)
        offsets, self.size = arena.place(list(blocks.values()), alignment)
        self._offsets = dict(zip(blocks, offsets, strict=True))
        self.tensors = list(spans)

    def address(self, tensor: SSAValue) -> int:
        return self._offsets[storage_of(tensor)]

    def scratch_address(self, op: Operation) -> int:
        return self._offsets[op]
