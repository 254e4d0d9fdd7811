"""looptree-winograd"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import matrix_roles
from accc.dialects.looptree.operator import (
    MAC,
    Access,
    Operator,
    build_untiled,
    fused_dims,
    read_operator,
)
from accc.dialects.weights import Weights, weights_of
from accc.passes.cuda import families, transforms
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE
from accc.passes.cuda.matrix import moved_bytes
from accc.passes.cuda.tile_gpu import checked_gpu
from accc.runtime.formats import Array
from accc.runtime.integers import ceil_div
from accc.runtime.scalar import Body
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.notes import CYCLES, sparse_kernel

# With infinity, these are the points at which the polynomials are multiplied.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_PLANES = len(_POINTS) + 1
_WIDTHS = range(5, _PLANES)
# Errors are four times the direct ones, so the estimate must be clearly better.
_WORTHWHILE = 0.8
_LAUNCH_CYCLES = 3000


def _powers(count: int) -> Array:
    """Evaluates a polynomial of so many coefficients at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _whole(source: SSAValue | None, dims: Mapping[str, int]) -> Access:
    return Access(source, tuple(dims.values()), tuple(map(Index.of, dims)))


@dataclass(frozen=True)
class WinogradPass(ModulePass):
    """Use Winograd's method along the rows of a float32 convolution by 5 to 7 columns of weights.

    Runs of 8 inputs become 8 planes, each plane meets its own filter of one column, and runs of
    results are gathered from the planes. For 5 columns, 8 multiplications do the work of 20.
    A result that is not finite is computed again directly.
    """

    name = "looptree-winograd"
    arch: str = "sm_90a"
    multiprocessors: int = 132
    tf32: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        gpu, weights = checked_gpu(self.arch, self.multiprocessors), weights_of(ctx, op)

        block = program.main_block(op)
        for nest in list(block.ops) if not self.tf32 else ():
            operator = read_operator(nest)
            source = operator.inputs[1].source if operator and matrix_roles(operator) else None
            filters = weights.constant(source) if source else None
            if operator and filters is not None and (axis := _row_axis(operator)):
                maker, direct = (
                    _Maker(nest, weights, gpu),
                    families.candidates(operator, gpu, False),
                )
                result = _by_planes(operator, filters, *axis, maker)
                if maker.cycles < _WORTHWHILE * direct[0].cycles and np.isfinite(filters).all():
                    nest.results[0].replace_all_uses_with(result)
        program.erase_unused(block)


@dataclass
class _Maker:
    """Adds tensors before a nest, and counts their kernels' estimated cycles."""

    nest: Operation
    weights: Weights
    gpu: Gpu
    cycles: float = 0

    def _add(self, op: Operation) -> SSAValue:
        Rewriter.insert_op(op, InsertPoint.before(self.nest))
        return op.results[0]

    def weight(self, values: Array) -> SSAValue:
        return self._add(self.weights.add(values.astype(np.float32)))

    def product(self, operator: Operator) -> SSAValue:
        self.cycles += families.candidates(operator, self.gpu, False)[0].cycles
        return self._add(build_untiled(operator))

    def transform(self, operator: Operator, along: str, channels: str) -> SSAValue:
        """Its first reduced dimension is the matrix's."""
        others = [dim for dim in operator.dims if dim not in (along, channels)]
        first, *direct = operator.reductions
        reduced = {"t": [first]} | {f"r{number}": [dim] for number, dim in enumerate(direct)}
        operator = fused_dims(operator, {"i": others, "u": [along], "c": [channels]}, reduced)
        moving = replace(operator, inputs=operator.inputs[:2])
        self.cycles += (cycles := _LAUNCH_CYCLES + moved_bytes(moving) / DRAM_BYTES_PER_CYCLE)
        plain = {program.KIND: "winograd", CYCLES: round(cycles)}
        notes = {key: program.to_attribute(x) for key, x in plain.items()}
        return self._add(transforms.build(replace(operator, attributes=notes)))


def _row_axis(operator: Operator) -> tuple[int, str, str] | None:
    """The input's last axis that a filter slides along, with its place and its tap."""
    (x, w), roles = operator.inputs, matrix_roles(operator)
    plain = roles and len(roles.columns) == 1 and not roles.shared and w.fill is None
    if not plain or x.format != "float32" or sparse_kernel(operator) != "dense":
        return None
    named = [dim for index in x.indices for dim in index.variables]
    if x.indices[-1].variable != list(operator.reductions)[-1] or len(set(named)) < len(named):
        return None
    for axis, index in reversed(list(enumerate(x.indices))):
        match sorted(index.variables, key=operator.reductions.__contains__):
            case [place, tap] if place in operator.dims and operator.reductions.get(tap) in _WIDTHS:
                if index - index.constant == Index.of(place) + tap:
                    return axis, place, tap
    return None


def _by_planes(
    operator: Operator, filters: Array, axis: int, place: str, tap: str, make: _Maker
) -> SSAValue:
    (x, w), extents = operator.inputs, operator.extents
    run, channel = _PLANES + 1 - extents[tap], list(operator.reductions)[-1]
    (column,) = w.dims & operator.dims.keys()
    runs, plane = ceil_div(extents[place], run), {"plane": _PLANES}

    def plain(dims: Mapping[str, int], reduced: Mapping[str, int], *inputs: Access) -> Operator:
        output, body = _whole(None, dims), Body(("float32",))
        type = tensor_type(output.shape, "float32")
        location, notes = operator.location, operator.attributes
        return Operator(dims, reduced, MAC, inputs, (), body, output, type, location, notes)

    def matrix(values: Array, *indices: Index) -> Access:
        return Access(make.weight(values), values.shape, indices)

    own = {f"axis{i}": runs if i == axis else n for i, n in enumerate(x.shape[:-1])}
    dims = {**own, **plane, channel: extents[channel]}
    window = Index.of(f"axis{axis}") * run + tap + x.indices[axis].constant
    indices = [window if i == axis else Index.of(dim) for i, dim in enumerate(own)]
    rows = replace(x, indices=(*indices, Index.of(channel)), fill=x.fill or "0.0")
    spread = matrix(np.linalg.inv(_powers(_PLANES)).T, Index.of("plane"), Index.of(tap))
    planes = make.transform(plain(dims, {tap: _PLANES}, spread, rows), "plane", channel)

    reduced = {dim: n for dim, n in operator.reductions.items() if dim != tap}
    sizes = {tap: extents[tap], column: extents[column], **reduced}
    grid = dict(zip(sizes, np.ix_(*map(range, sizes.values())), strict=True))
    filters = filters.reshape(w.shape)[tuple(index.evaluate(grid) for index in w.indices)]
    filters = np.tensordot(_powers(extents[tap]), np.broadcast_to(filters, [*sizes.values()]), 1)
    indices = [Index.of(place) if i == axis else index for i, index in enumerate(x.indices[:-1])]
    inputs = (
        Access(planes, (*dims.values(),), (*indices, Index.of("plane"), Index.of(channel)), x.fill),
        _whole(make.weight(filters), {**plane, column: extents[column], **reduced}),
    )
    dims = {dim: runs if dim == place else n for dim, n in operator.dims.items() if dim != column}
    dims |= {**plane, column: extents[column]}
    products = _whole(make.product(plain(dims, reduced, *inputs)), dims)

    which, within = Index.of(place).divmod(run, extents)
    gather = matrix(_powers(run).T, within, Index.of("plane"))
    runs_of_planes = products.substitute({place: which}, extents | plane)
    last = replace(
        operator, reductions={**plane, **operator.reductions}, inputs=(gather, runs_of_planes, x, w)
    )
    return make.transform(last, place, column)
