"""A kernel beside the engine: one work-item that streams through any operator."""

from contextlib import AbstractContextManager

from accc.dialects import looptree as lt
from accc.dialects.looptree.contraction import storage_order
from accc.dialects.looptree.operator import Access, NestBuilder, Operator, fused_dims, in_registers
from accc.passes.looptree.thread_tiling import add_epilogue
from accc.runtime.integers import ceil_div
from accc.targets.fpga.addresses import offset_of, stride_of

# Partial sums in a shift register: as many as a float addition takes cycles.
_INTERLEAVED = 8
# Each lane of a strided access is a port to DDR of its own, so there may be only a few.
_MOST_PORTS = 4


def _is_contiguous(operator: Operator, access: Access, dim: str) -> bool:
    if any(dim in lookup.dims for _, lookup in access.lookups):
        return False
    offset = offset_of(access.indices, access.shape)
    stride, reach = stride_of(offset, dim, operator.extents[dim])
    return stride <= 1 and reach == operator.extents[dim]


def _flattened(operator: Operator) -> Operator:
    """The operator with as many of its last dimensions joined as all its tensors allow."""
    order, accesses = storage_order(operator), (*operator.inputs, *operator.epilogue_operands)
    reductions = {dim: [dim] for dim in operator.reductions}
    if all(x.fill is None and not x.lookups for x in accesses):
        for start in range(len(order) - 1):
            groups = {dim: [dim] for dim in order[:start]} | {order[-1]: order[start:]}
            fused = fused_dims(operator, groups, reductions)
            everything = (*fused.inputs, *fused.epilogue_operands, fused.output)
            if all(_is_contiguous(fused, x, order[-1]) for x in everything):
                return fused
    return operator


def build(operator: Operator, vector: int) -> lt.NestOp:
    """Loops are pipelined, and the innermost works on up to `vector` neighbours at once."""
    operator = _flattened(operator)
    b, order, extents = NestBuilder(operator, threads=1), storage_order(operator), operator.extents
    steps, last = dict.fromkeys(extents, 1), order[-1] if order else None

    def is_wide(dim: str) -> bool:
        reads = (*operator.inputs, *operator.epilogue_operands)
        return all(_is_contiguous(operator, access, dim) for access in reads)

    along = (
        None
        if operator.ordered
        else next(filter(is_wide, reversed(list(operator.reductions))), None)
    )
    if last and is_wide(last):
        steps[last] = min(vector, extents[last])
    elif along and extents[along] > _MOST_PORTS:
        steps[along] = min(vector, extents[along])
    elif last:
        steps[last] = min(vector, extents[last], _MOST_PORTS)

    # Several vectors go through each step of a reduction, which also makes their reads a burst.
    tile = dict(steps)
    if (
        last
        and operator.reductions
        and extents[last] > steps[last]
        and not (along and steps[along] > 1)
    ):
        tile[last] *= min(_INTERLEAVED, ceil_div(extents[last], steps[last]))
    interleaved = [dim for dim in order if tile[dim] > steps[dim]]

    def loops(dims: list[str], sizes: dict[str, int]) -> AbstractContextManager[None]:
        return b.loops([(dim, sizes[dim]) for dim in dims], "pipelined")

    with loops(order, tile):
        if operator.function is None:
            add_epilogue(b, [])
            return b.nest
        sums = b.buffer(order[-1:], "registers", operator.accumulator, "sums")
        reduction = b.accumulate(sums)
        reduced = sorted(operator.reductions, key=lambda dim: steps[dim] > 1)
        with b.inside(reduction.body), loops([*reduced, *interleaved], steps):
            b.leaf([in_registers(b, view) for view in b.inputs], sums)
        with b.inside(reduction.epilogue), loops(interleaved, steps):
            add_epilogue(b, [sums])
    return b.nest
