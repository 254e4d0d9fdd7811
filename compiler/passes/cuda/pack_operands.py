"""looptree-pack-operands"""

from dataclasses import dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.index import Index, flatten
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.contraction import (
    Roles,
    chunk_elements,
    has_rows_last,
    is_chunked,
    matrix_roles,
    own_axis,
    storage_order,
)
from accc.dialects.looptree.narrow import is_narrow
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.weights import weights_of
from accc.passes.cuda import narrow, pack_windows
from accc.passes.cuda.packer import Packer, packing
from accc.passes.cuda.phases import phases_of
from accc.runtime.integers import round_up
from accc.runtime.scalar import Body, Step
from accc.targets.cuda.notes import is_direct_sparse, kind_of, wants_rows_last


@dataclass(frozen=True)
class PackOperandsPass(ModulePass):
    """Lay out the inputs of each reduction as a GPU reads them.

    For tensor cores, channels come last and are padded to whole 16-byte chunks. A weight is packed
    now, under a new handle; any other tensor by a nest of its own. With `tma`, a convolution of few
    channels reads a filter's whole row, or its whole window, as one run. One whose windows do not
    overlap becomes a plain product of patches. TILED gets its channels first, and BLOCKED the
    phases of a long stride as channels.
    """

    name = "looptree-pack-operands"
    tma: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, packer = program.main_block(op), Packer(weights_of(ctx, op))
        for nest in list(block.ops):
            if (operator := read_operator(nest)) and operator.inputs:
                roles = matrix_roles(operator)
                if operator.softmax:
                    new = _for_attention(packer, nest, operator)
                elif roles is None:
                    new = _for_threads(packer, nest, operator)
                elif is_direct_sparse(operator):
                    new = _for_sparse(packer, nest, operator, roles)
                else:
                    new = (
                        pack_windows.for_patches(packer, nest, operator, roles)
                        or (self.tma and pack_windows.for_columns(packer, nest, operator, roles))
                        or (self.tma and pack_windows.for_runs(packer, nest, operator, roles))
                        or _for_matrix(packer, nest, operator, roles)
                    )
                Rewriter.replace_op(nest, build_untiled(new))
        program.erase_unused(block)


def _for_threads(packer: Packer, nest: Operation, operator: Operator) -> Operator:
    """Neighbouring threads read neighbouring weights."""
    inputs = []
    for access in operator.inputs:
        axis = own_axis(access, next(reversed(storage_order(operator)), None))
        if axis is not None and is_weight(access):
            order = sorted(range(len(access.shape)), key=lambda i: i == axis)
            access = packer.pack(nest, access, order, access.shape[axis])
        inputs.append(access)
    return replace(operator, inputs=tuple(inputs))


def _for_attention(packer: Packer, nest: Operation, operator: Operator) -> Operator:
    """The rows of queries, keys and values start on whole chunks."""
    inputs, chunk = list(operator.inputs), chunk_elements(operator)
    for number, (access, last) in enumerate(zip(inputs, "dde", strict=False)):
        rest = flatten(access.indices, access.shape, operator.extents) - last
        if last in rest.variables or rest.divisor % chunk or access.fill or access.lookups:
            dims = {x: n for x, n in operator.extents.items() if x in access.dims - {last}}
            dims[last] = round_up(operator.extents[last], chunk)
            fill = access.fill or Step.constant(0, access.format).literal
            copy = packing(nest, dims, replace(access, fill=fill), Body((access.format,)))
            Rewriter.insert_op(packed := build_untiled(copy), InsertPoint.before(nest))
            indices = tuple(map(Index.of, dims))
            inputs[number] = Access(packed.outputs[0], tuple(dims.values()), indices)
    return replace(operator, inputs=tuple(inputs))


def _for_sparse(packer: Packer, nest: Operation, operator: Operator, roles: Roles) -> Operator:
    if kind_of(operator) == "blocked" and (phases := phases_of(operator, roles)):
        return phases.packed(packer, nest)
    a, weights = operator.inputs
    axis = own_axis(a, roles.depth)
    if has_rows_last(a, roles) or not wants_rows_last(operator, roles.depth):
        return operator
    order = sorted(range(len(a.shape)), key=lambda i: i != axis)
    return replace(operator, inputs=(packer.pack(nest, a, order, a.shape[order[-1]]), weights))


def _for_matrix(packer: Packer, nest: Operation, operator: Operator, roles: Roles) -> Operator:
    depth = roles.depth or next(f"c{i}" for i in range(99) if f"c{i}" not in operator.extents)
    chunk = chunk_elements(operator)
    padded = round_up(operator.reductions.get(depth, 1), chunk)
    reductions = {d: n for d, n in operator.reductions.items() if d != depth} | {depth: padded}
    inputs, packed = [], None
    if is_narrow(operator.inputs[1]):
        deeper = replace(operator, reductions=reductions)
        packed = narrow.in_rows(deeper, roles, packer.weights, nest)
        if packed is None and prod(operator.dims[x] for x in roles.rows) <= narrow.FEW_ROWS:
            return operator
    for access in operator.inputs[: 1 if packed else 2]:
        if roles.depth is None:
            access = replace(
                access, shape=(*access.shape, 1), indices=(*access.indices, Index.of(depth))
            )
        axis = own_axis(access, depth)
        assert axis is not None
        if is_weight(access) or is_narrow(access) or not is_chunked(operator, access, depth):
            order = [*(i for i in range(len(access.shape)) if i != axis), axis]
            access = packer.pack(nest, access, order, padded)
        inputs.append(access)
    return replace(operator, inputs=(*inputs, *filter(None, [packed])), reductions=reductions)
