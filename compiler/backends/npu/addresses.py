"""What lies where: in DRAM, and in the chip's address space, whose memories follow one another."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from accc.backends.storage import Arena
from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import bytes_of, format_of, shape_of
from accc.dialects.looptree.geometry import buffer_bytes
from accc.runtime.errors import Error
from accc.runtime.integers import round_up
from accc.runtime.npu.hardware import FLASH, Hardware
from accc.targets.npu.bands import band_bytes, lockstep_depth, tile_lifetimes
from accc.targets.npu.layouts import Packing, byte_strides
from accc.targets.npu.tiles import is_weight_in_dram


class Dram:
    """An arena of tensors and partial sums, and then the weights. Each starts a burst.

    Where the machine has flash, the weights lie there, in `flash_size` bytes.
    """

    def __init__(self, block: Block, hardware: Hardware) -> None:
        self.burst = burst = hardware.burst
        self._has_flash, alignment = bool(hardware.flash), max(burst, 64)
        partials: dict[Operation, int] = {
            op: sum(buffer_bytes(x) for x in op.body.ops if isinstance(x, accel.PartialsOp))
            for op in block.ops
            if isinstance(op, lt.NestOp)
        }
        self._arena = Arena(block, alignment, partials, with_weights=False)
        self.scratch_address, self.size = self._arena.scratch_address, self._arena.size
        self._packings = {
            op.source.owner.operands[0]: Packing.of(op, burst)
            for op in block.walk()
            if isinstance(op, accel.DmaOp) and op.packed and isinstance(op.source.owner, lt.ViewOp)
        }
        self._weights: dict[SSAValue, int] = {}
        end = 0 if hardware.flash else self.size
        for op in block.ops:
            if isinstance(op, nn.WeightOp):
                packing = self._packings.get(op.result)
                self._weights[op.result] = end
                end += round_up(packing.size if packing else bytes_of(op.result), alignment)
            elif isinstance(op, nn.ReshapeOp) and any(map(accel.order_of, (op.input, op.result))):
                where = program.describe(op)
                raise Error(f"in {where}: a reshape moves nothing, so it cannot have an order")
        self.size, self.flash_size = (self.size, end) if hardware.flash else (end, 0)
        if self.flash_size > hardware.flash:
            raise Error(
                f"the weights take {end} bytes of flash, which has {hardware.flash}; use a "
                f"narrower format, or --set flash={end}"
            )

    def is_in_flash(self, value: SSAValue) -> bool:
        return self._has_flash and is_weight_in_dram(value)

    def address(self, tensor: SSAValue) -> int:
        home, start = accel.home_of(tensor)
        return self._weights[home] if home in self._weights else self._arena.address(home) + start

    def place(self, tensor: SSAValue) -> dict[str, Any]:
        """How the plan names a tensor in DRAM."""
        if accel.resident_address(tensor) is not None or accel.is_band(tensor):
            raise Error("the host cannot reach a tensor on chip; accel.spill it first")
        shape = shape_of(tensor)
        place = {"address": self.address(tensor), "shape": shape, "format": format_of(tensor)}
        if self.is_in_flash(tensor):
            place["memory"] = FLASH
        if packing := self._packings.get(tensor):
            place |= {"whole": packing.whole, "tiles": packing.tiles}
            place["shape"] = [*packing.counts, *packing.tiles]
            place["strides"] = packing.tile_strides + packing.element_strides
        elif accel.order_of(tensor):
            place["strides"] = byte_strides(tensor.type, shape)
        return place


def scratchpad_map(
    block: Block, layers: Sequence[Operation], memories: Mapping[str, range]
) -> dict[str, Any]:
    """For the report: blocks of addresses, each in use from one of the layers to another."""
    spans: dict[Operation, range] = {}  # fused layers run at the same time
    tiles: dict[Operation, range] = {}
    for i, op in enumerate(layers):
        members = accel.chain_of(op) if isinstance(op, lt.NestOp) else [op]
        first = min((spans[x].start for x in members if x in spans), default=i)
        spans |= dict.fromkeys(members, range(first, i + 1))
        if isinstance(op, lt.NestOp) and lockstep_depth(op):  # but take turns with their tiles
            nests = accel.chain_of(op)
            for nest, (start, last) in zip(nests, tile_lifetimes(nests), strict=False):
                tiles[nest] = range(first + start, first + last + 1)
    blocks = []
    for op in block.ops:
        for tensor in op.results:
            users = [op, *(use.operation.parent_op() for use in tensor.uses)]
            own = [tiles[op]] if op in tiles else [spans[user] for user in users if user in spans]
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
        kind, address, size = "band", encoding.address, band_bytes(tensor)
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
