"""What the tiles of an `accel` nest are to the machine: their levels, operands and cores."""

from xdsl.ir import Operation, SSAValue

from accc.dialects import accel, nn
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree.geometry import axes_of
from accc.runtime.formats import width
from accc.runtime.npu.hardware import CHIP, INPUTS, OUTPUTS, WEIGHTS, Hardware
from accc.scheduling.shoehorn import Axis, Operand
from accc.scheduling.shoehorn.leaves import Leaf


def level_of(tile: SSAValue) -> str:
    """Of a tile on chip."""
    return tile.owner.level if isinstance(tile.owner, accel.BufferOp) else accel.SCRATCHPAD


def operand_of(value: SSAValue) -> str:
    """Whether a tile or a tensor has weights, other inputs, or outputs of its layer."""
    owner = value.owner
    if isinstance(owner, lt.StorageOp):
        return OUTPUTS if owner.like is None else operand_of(owner.like)
    if isinstance(owner, lt.ViewOp | accel.FetchOp | nn.ReshapeOp):
        return WEIGHTS if operand_of(owner.operands[0]) == WEIGHTS else INPUTS
    return WEIGHTS if isinstance(owner, nn.WeightOp) else OUTPUTS


def is_weight_in_dram(value: SSAValue) -> bool:
    """Of a tile or a tensor."""
    tensor = value.owner.source if isinstance(value.owner, lt.ViewOp) else value
    return isinstance(accel.home_of(tensor)[0].owner, nn.WeightOp)


def core_loop(op: Operation) -> lt.ForOp | None:
    """The loop over the cores that an op stands in. Without one, it runs on its first core."""
    loops = op.loops if isinstance(op, lt.NestedOp) else ()
    return next((loop for loop in loops if loop.kind_name == "unit"), None)


def own_cores(op: Operation) -> tuple[int, ...] | None:
    """The cores to which an op is confined. A band shifts on its producer's, which waits for it."""
    nest: object = op.nest if isinstance(op, lt.NestedOp) else op
    if isinstance(op, accel.ShiftOp) and isinstance(op.rows.owner, lt.ViewOp):
        nest = op.rows.owner.source.owner
    return nest.cores.data if isinstance(nest, lt.NestOp) and nest.cores else None


def leaf_of(op: accel.InvokeOp, hardware: Hardware) -> Leaf:
    """A product or a fold, over the whole of its nest."""
    numbers = {level.name: i for i, level in enumerate(hardware.levels_per(CHIP))}
    factors = tuple(
        Operand(
            tuple(Axis(axis.terms, axis.low, axis.high) for axis in axes_of(tile)),
            width(format_of(tile)),
            numbers.get(level_of(tile), 0),
        )
        for tile in op.inputs
    )
    written = lt.tile_op(op.target).used_dims
    used = written.union(*(factor.dims for factor in factors))
    extents = [(dim, n) for dim, n in op.nest.extents.items() if dim in used]
    dims, reductions = (tuple(x for x in extents if (x[0] in written) == y) for y in (True, False))
    sums = width(format_of(op.target)), numbers.get(level_of(op.target), 0)
    return Leaf(dims, reductions, factors, *sums, lt.BYTE if op.widens else None)
