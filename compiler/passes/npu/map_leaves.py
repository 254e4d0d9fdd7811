"""accel-map-leaves"""

from collections import Counter
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, WordAttr
from accc.dialects.looptree.geometry import buffer_bytes
from accc.runtime.errors import suggestion
from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import DRAIN, FETCH, FLASH, OPERANDS, OUTPUTS
from accc.runtime.npu.mapping import Mapping
from accc.scheduling.shoehorn.leaves import Leaf, core_step, leaf_costs
from accc.targets.npu.chip import Costs, loops_digest
from accc.targets.npu.tiles import is_weight_in_dram, leaf_of, own_cores


@dataclass(frozen=True)
class MapLeavesPass(ModulePass, Costs):
    """Refine each instruction for the `machine`: split it among the cores, pass a product's tiles
    through the levels of a core, and say how it lies on the array.

    The buffers of a core get their addresses here, since a product has those levels to itself.
    Where the machine has flash, weights are loaded from that.
    """

    name = "accel-map-leaves"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, hardware = program.main_block(op), self.hardware
        scheduled = (program.note(op, program.SCHEDULE) or {}).get("loops") == loops_digest(block)
        names = []
        for each in list(block.walk()):
            if isinstance(each, accel.InvokeOp) and not each.conditions:
                is_product = each.instruction.data == "mac"
                names += program.node_names(each.nest) * is_product
                self._refine(each, is_product)
            elif isinstance(each, accel.DmaOp | accel.FetchOp) and hardware.flash:
                each.engine = WordAttr(FLASH) if is_weight_in_dram(each.source) else None
        for name in self.settings.mappings.keys() - names:
            raise PassFailedException(
                f"the target pins a mapping for {name!r}, which is no product on the accelerator; "
                + suggestion(name, names)
            )
        if scheduled:
            program.extend_note(op, program.SCHEDULE, loops=loops_digest(block))

    def _refine(self, op: accel.InvokeOp, is_product: bool) -> None:
        hardware, sizes, mapping = self.hardware, op.tile_sizes, Mapping()
        if cores := own_cores(op):
            hardware = hardware.some_cores(len(cores))
        if not (is_product or op.function):
            written = lt.tile_op(op.target).used_dims
            parts = {d: ceil_div(sizes[d], hardware.cores) for d in sizes if d in written}
            if dim := min(parts, key=lambda d: parts[d] / sizes[d], default=None):
                _enclose(op, dim, parts[dim], "unit")
            return
        leaf, names = leaf_of(op, hardware), program.node_names(op.nest)
        if is_product and hardware.needs_mapping:
            if op.nest.ordered:
                raise PassFailedException(
                    f"in {program.describe(op)}: a mapping reorders a sum; remove `ordered`"
                )
            mapping = self.mapping(leaf, names)
        steps = tuple((dim, (size,)) for dim, size in sizes.items())
        if (split := int(leaf_costs(leaf, mapping, hardware, steps).split.item())) >= 0:
            dim = leaf.dims[split][0]
            unit = leaf.multiples(mapping, hardware).get(dim, 1)
            _enclose(op, dim, core_step(sizes[dim], unit, hardware.cores), "unit")
        self._stage(op, leaf, mapping)
        if is_product and hardware.is_mapped:
            op.mapping = StringAttr(str(mapping.of_instruction(hardware)))

    def _stage(self, op: accel.InvokeOp, leaf: Leaf, mapping: Mapping) -> None:
        doubled, taken = leaf.doubled(mapping, self.hardware), Counter[str]()
        for keep, step in mapping.buffers(self.hardware).items():
            for dim in leaf.extents:
                _enclose(op, dim, step(dim))
            position = OPERANDS.index(keep.operand)
            outer = op.operands[position]
            buffer = _buffer_like(outer, keep.level, keep.level in doubled)
            Rewriter.insert_op(buffer, InsertPoint.before(op))
            size, buffer.offset = buffer_bytes(buffer), IntAttr(taken[keep.level])
            buffer.twin = IntAttr(taken[keep.level] + size) if buffer.double else None
            taken[keep.level] += size * (1 + buffer.is_double)
            op.operands[position] = buffer.result
            fetch: Operation = accel.DmaOp.make(source=outer, target=buffer.result, engine=FETCH)
            if keep.operand == OUTPUTS:
                drain = accel.DmaOp.make(source=buffer.result, target=outer, engine=DRAIN)
                Rewriter.insert_op(drain, InsertPoint.after(op))
                if op.value is not None:
                    fetch = accel.WhenOp.make((), [Region(Block([fetch]))], visit="not_first")
            Rewriter.insert_op(fetch, InsertPoint.before(op))


def _enclose(op: accel.InvokeOp, dim: str, step: int, kind: str | None = None) -> None:
    """Put a loop around an instruction, if that cuts its tile."""
    if step < op.tile_sizes[dim]:
        loop = lt.ForOp.make((), [Region(Block())], dim=dim, step=step, kind=kind)
        Rewriter.insert_op(loop, InsertPoint.before(op))
        assert op.parent is not None
        loop.body.block.add_op(op.parent.detach_op(op))


def _buffer_like(tile: SSAValue, level: str, double: bool) -> accel.BufferOp:
    owner = lt.tile_op(tile)
    like, over = (owner.like, owner.over) if isinstance(owner, lt.StorageOp) else (tile, None)
    buffer = accel.BufferOp.make([tile.type], like=like, over=over, memory=level, double=double)
    buffer.result.name_hint = level
    return buffer
