"""The chip's address space, in which its memories follow one another, and what lies in it when."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of
from accc.dialects.looptree.geometry import buffer_bytes
from accc.targets.npu.bands import band
from accc.targets.npu.chip import SETTINGS, scratchpad_size
from accc.targets.npu.settings import NpuSettings


def address_ranges(module: ModuleOp, settings: NpuSettings) -> dict[str, range]:
    """The addresses of each memory that the target has, by level."""
    ranges, start = {}, 0
    for level, key in SETTINGS.items():
        if size := scratchpad_size(module, getattr(settings, key)):
            ranges[level] = range(start, start := start + size)
    return ranges


def scratchpad_map(
    block: Block, layers: Sequence[Operation], memories: Mapping[str, range]
) -> dict[str, Any]:
    """For the report: blocks of addresses, each in use from one of the layers to another."""
    spans: dict[Operation, range] = {}  # fused layers run at the same time
    for i, op in enumerate(layers):
        members = accel.chain_of(op) if isinstance(op, lt.NestOp) else [op]
        first = spans[members[0]].start if members[0] in spans else i
        spans |= dict.fromkeys(members, range(first, i + 1))
    blocks = []
    for op in block.ops:
        for tensor in op.results:
            users = [op, *(use.operation.parent_op() for use in tensor.uses)]
            own = [spans[user] for user in users if user in spans]
            if own and (entry := _tensor_block(tensor)):
                first, end = min(x.start for x in own), max(x.stop for x in own)
                blocks.append(entry | {"first": first, "last": end - 1})
        if isinstance(op, lt.NestOp) and not any(map(accel.is_band, op.results)):
            when = {"first": spans[op].start, "last": spans[op][-1]}
            blocks += [entry | when for entry in _buffer_blocks(op, memories)]
    return {
        "capacity": max(memory.stop for memory in memories.values()),
        "memories": [{"name": k, "address": x.start, "size": len(x)} for k, x in memories.items()],
        "blocks": blocks,
    }


def _name(tensor: SSAValue) -> str:
    while isinstance(tensor.owner, accel.MoveOp | nn.ReshapeOp):
        tensor = tensor.owner.operands[0]
    if isinstance(op := tensor.owner, Block):
        return f"input {op.args.index(tensor)}"
    if isinstance(op, nn.WeightOp):
        return op.handle.data
    return next(iter(program.node_names(op)), op.name)


def _tensor_block(tensor: SSAValue) -> dict[str, Any] | None:
    kind, address, size = "tensor", accel.resident_address(tensor), bytes_of(tensor)
    if encoding := accel.band_of(tensor):
        kind, address, size = "band", encoding.data, band(tensor).size
    if address is None:
        return None
    return {
        "name": _name(tensor),
        "kind": kind,
        "address": address,
        "size": size,
        "fetched": isinstance(tensor.owner, accel.FetchOp),
        "spilled": any(isinstance(use.operation, accel.SpillOp) for use in tensor.uses),
    }


def _buffer_blocks(nest: lt.NestOp, memories: Mapping[str, range]) -> Iterator[dict[str, Any]]:
    buffers = [x for m in accel.chain_of(nest) for x in m.walk() if isinstance(x, accel.BufferOp)]
    for level, memory in memories.items():
        own = [(x, at.data) for x in buffers if x.level == level for at in (x.offset, x.twin) if at]
        if own:
            start, end = min(at for _, at in own), max(at + buffer_bytes(x) for x, at in own)
            yield {
                "name": next(iter(program.node_names(nest)), nest.name),
                "kind": "buffers",
                "address": memory.start + start,
                "size": end - start,
                "fetched": False,
                "spilled": False,
            }
