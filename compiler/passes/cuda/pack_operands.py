"""looptree-pack-operands"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.index import Index, flatten, unflatten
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
from accc.dialects.looptree.views import offset, producer_of
from accc.dialects.nest_interpreter import run_nest
from accc.dialects.weights import Weights, weights_of
from accc.passes.cuda import narrow
from accc.passes.cuda.matrix import as_matrix
from accc.runtime.formats import INTEGERS
from accc.runtime.integers import round_up
from accc.runtime.scalar import Body, Step
from accc.targets.cuda import tensor_maps
from accc.targets.cuda.notes import is_direct_sparse, wants_rows_last

# The rows of a packed column.
_COLUMN = 8


@dataclass(frozen=True)
class PackOperandsPass(ModulePass):
    """Lay out the inputs of each reduction as a GPU reads them.

    For tensor cores, channels come last and are padded to whole 16-byte chunks. A weight is packed
    now, under a new handle; any other tensor by a nest of its own. With `tma`, a convolution of few
    channels reads a filter's whole row, or its whole window, as one run. One whose windows do not
    overlap becomes a plain product of patches. TILED gets its channels first.
    """

    name = "looptree-pack-operands"
    tma: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, packer = program.main_block(op), _Packer(weights_of(ctx, op))
        for nest in list(block.ops):
            if (operator := read_operator(nest)) and operator.inputs:
                roles = matrix_roles(operator)
                if operator.softmax:
                    new = packer.for_attention(nest, operator)
                elif roles is None:
                    new = packer.for_threads(nest, operator)
                elif is_direct_sparse(operator):
                    new = packer.for_sparse(nest, operator, roles)
                else:
                    new = (
                        packer.for_patches(nest, operator, roles)
                        or (self.tma and packer.for_columns(nest, operator, roles))
                        or (self.tma and packer.for_runs(nest, operator, roles))
                        or packer.for_matrix(nest, operator, roles)
                    )
                Rewriter.replace_op(nest, build_untiled(new))
        program.erase_unused(block)


class _Packer:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._packed: dict[object, SSAValue] = {}

    def for_threads(self, nest: Operation, operator: Operator) -> Operator:
        """Neighbouring threads read neighbouring weights."""
        inputs = []
        for access in operator.inputs:
            axis = own_axis(access, next(reversed(storage_order(operator)), None))
            if axis is not None and is_weight(access):
                order = sorted(range(len(access.shape)), key=lambda i: i == axis)
                access = self._pack(nest, access, order, access.shape[axis])
            inputs.append(access)
        return replace(operator, inputs=tuple(inputs))

    def for_attention(self, nest: Operation, operator: Operator) -> Operator:
        """The rows of queries, keys and values start on whole chunks."""
        inputs, chunk = list(operator.inputs), chunk_elements(operator)
        for number, (access, last) in enumerate(zip(inputs, "dde", strict=False)):
            rest = flatten(access.indices, access.shape, operator.extents) - last
            if last in rest.variables or rest.divisor % chunk or access.fill or access.lookups:
                dims = {x: n for x, n in operator.extents.items() if x in access.dims - {last}}
                dims[last] = round_up(operator.extents[last], chunk)
                fill = access.fill or Step.constant(0, access.format).literal
                copy = _packing(nest, dims, replace(access, fill=fill), Body((access.format,)))
                Rewriter.insert_op(packed := build_untiled(copy), InsertPoint.before(nest))
                indices = tuple(map(Index.of, dims))
                inputs[number] = Access(packed.outputs[0], tuple(dims.values()), indices)
        return replace(operator, inputs=tuple(inputs))

    def for_sparse(self, nest: Operation, operator: Operator, roles: Roles) -> Operator:
        a, weights = operator.inputs
        axis = own_axis(a, roles.depth)
        if has_rows_last(a, roles) or not wants_rows_last(operator, roles.depth):
            return operator
        order = sorted(range(len(a.shape)), key=lambda i: i != axis)
        return replace(operator, inputs=(self._pack(nest, a, order, a.shape[order[-1]]), weights))

    def for_patches(self, nest: Operation, operator: Operator, roles: Roles) -> Operator | None:
        """Pack each window of few channels as one row, if that repeats no input."""
        (a, b), chunk, extents = operator.inputs, chunk_elements(operator), operator.extents
        few = extents.get(roles.depth or "", 1) < chunk and len(operator.reductions) > 1
        disjoint = prod(extents[dim] for dim in a.dims) <= prod(a.shape)
        if roles.shared or not (few and disjoint and is_weight(b)) or is_weight(a):
            return None
        position, length = offset(a, extents), prod(operator.reductions.values())
        order = sorted(operator.reductions, key=lambda dim: -position.coefficient(dim))
        padded = round_up(length, chunk)
        if padded > length:  # the rest of a row must lie outside both tensors
            if roles.depth is None:
                return None
            order.sort(key=lambda dim: dim != roles.depth)
        depth = next(dim for dim in ("c", "c0", "c1") if dim not in operator.dims)
        digits = unflatten(Index.of(depth), [extents[dim] for dim in order], {depth: padded})
        flat = operator.reindexed(
            operator.dims, {depth: padded}, dict(zip(order, digits, strict=True))
        )
        inputs = (
            self._gathered(nest, access, {dim: flat.extents[dim] for dim in (*own, depth)})
            for access, own in zip(flat.inputs, (roles.rows, roles.columns), strict=True)
        )
        return replace(flat, inputs=tuple(inputs))

    def for_columns(self, nest: Operation, operator: Operator, roles: Roles) -> Operator | None:
        """Pack each column of a strided filter's inputs, so that a whole window is one run.

        TMA's time goes with the runs that it copies, and a 7x7 stem has seven for each result.
        """
        (a, b), extents, chunk = operator.inputs, operator.extents, chunk_elements(operator)
        position, channels = offset(a, extents), extents.get(roles.depth or "", 1)
        taps = [dim for dim in operator.reductions if dim != roles.depth]
        if roles.shared or len(taps) != 2 or channels > 4 or chunk < _COLUMN or is_weight(a):
            return None
        down, across = sorted(taps, key=lambda dim: -position.coefficient(dim))
        rows, sliding = ([x for x in a.indices if dim in x.variables] for dim in (down, across))
        if (
            not is_weight(b)
            or not _COLUMN / 2 < extents[down] <= _COLUMN
            or len(rows + sliding) != 2
        ):
            return None
        match (rows[0] - down).terms, (sliding[0] - across).terms, own_axis(b, down):
            case ((str(p), high),), ((str(q), stride),), int(axis) if (
                high > 1
                and stride > 0
                and {p, q} <= {*roles.rows}
                and b.shape[axis] == extents[down]
            ):
                record = channels * _COLUMN
            case _:
                return None
        length = round_up((extents[q] - 1) * stride + extents[across], chunk // gcd(record, chunk))
        outer = {dim: extents[dim] for dim in roles.rows if dim != q}
        depth = {roles.depth: channels} if roles.depth else {}
        k, count = (
            {across: extents[across] * record},
            {across: extents[across], **depth, down: _COLUMN},
        )
        run = Index.of(q) * (stride * record) + across
        view = Access(a.source, (*outer.values(), length * record), (*map(Index.of, outer), run))
        trial = as_matrix(replace(operator, inputs=(view, view), reductions=k), roles)
        if not tensor_maps.match(trial.inputs[0], trial.extents, "m"):
            return None
        # The rows that fill a column up lie outside a further axis, so they are zeros.
        dims = {**outer, across: length, **depth, down: _COLUMN}
        spare = Index.of(down).divmod(extents[down], dims)[0]
        read = a.substitute({q: Index()}, dims)
        read = replace(read, shape=(1, *read.shape), indices=(spare, *read.indices))
        filters = {dim: extents[dim] for dim in roles.columns}
        weights = self._gathered(nest, b, filters | count)
        shape, at = (*filters.values(), k[across]), tuple(map(Index.of, [*filters, across]))
        inputs = (
            replace(view, source=self._gathered(nest, read, dims).source),
            replace(weights, shape=shape, indices=at),
        )
        return replace(operator, inputs=inputs, reductions=k)

    def _gathered(self, user: Operation, access: Access, dims: Mapping[str, int]) -> Access:
        """A new tensor over `dims` with what a view reads there, or zeros outside it."""
        new: Operation = (copy := build_untiled(_converting(user, dims, access)))
        if access.source and (array := self._weights.constant(access.source)) is not None:
            new = self._weights.add(*run_nest(copy, {access.source: array}))
            copy.erase()
        Rewriter.insert_op(new, InsertPoint.before(user))
        return Access(new.results[0], tuple(dims.values()), tuple(map(Index.of, dims)))

    def for_runs(self, nest: Operation, operator: Operator, roles: Roles) -> Operator | None:
        """Pack the input's rows with their padding, so that taps and channels are one axis."""
        a, b = operator.inputs
        channels, chunk = operator.extents.get(roles.depth or "", 1), chunk_elements(operator)
        if roles.shared or channels > 2 * chunk or not is_weight(b) or is_weight(a):
            return None
        if is_chunked(operator, a, roles.depth):
            return None
        a = a.permuted([i for i, x in enumerate(a.indices) if x != Index() or a.shape[i] > 1])
        if roles.depth is None:
            a, b = (replace(x, shape=(*x.shape, 1), indices=(*x.indices, Index())) for x in (a, b))
        axes = [own_axis(x, roles.depth) if roles.depth else len(x.shape) - 1 for x in (a, b)]
        order = sorted(range(len(a.shape)), key=lambda i: i == axes[0])
        moved = a.permuted(order)
        across = moved.indices[-2] if len(order) > 1 else Index()
        taps = [dim for dim in operator.reductions if across.coefficient(dim) == 1]
        if len(taps) != 1 or (tap_axis := own_axis(b, taps[0])) is None or b.fill is not None:
            return None
        start = across - taps[0] - across.constant
        if not start.variables <= {*roles.rows} or start.range(operator.extents)[0] < 0:
            return None

        padded = round_up(channels, chunk // gcd(start.divisor or 1, chunk))
        padded += padded == 3  # so that the copy moves whole vectors
        length = start.range(operator.extents)[1] + b.shape[tap_axis]
        length = round_up(length, chunk // gcd(padded, chunk))
        filter_order = sorted(range(len(b.shape)), key=lambda i: (i == axes[1], i == tap_axis))

        def joined(x: Access, count: int, first: Index) -> Access:
            shape, indices = (*x.shape[:-2], count * padded), (*x.indices[:-2], first + taps[0])
            return replace(x, shape=shape, indices=indices)

        def with_inputs(a: Access, b: Access) -> Operator:
            others = {d: n for d, n in operator.reductions.items() if d not in (*taps, roles.depth)}
            count = b.shape[-2]
            inputs = joined(a, length, start * padded), joined(b, count, Index())
            return replace(operator, inputs=inputs, reductions=others | {taps[0]: count * padded})

        trial = as_matrix(with_inputs(moved, b.permuted(filter_order)), roles)
        if b.shape[tap_axis] != operator.extents[taps[0]] or not tensor_maps.match(
            trial.inputs[0], trial.extents, "m"
        ):
            return None
        copy = _copy(nest, a, order, (*moved.shape[:-2], length, padded), across.constant)
        Rewriter.insert_op(packed := build_untiled(copy), InsertPoint.before(nest))
        return with_inputs(
            replace(moved, source=packed.outputs[0]), self._pack(nest, b, filter_order, padded)
        )

    def for_matrix(self, nest: Operation, operator: Operator, roles: Roles) -> Operator:
        depth = roles.depth or next(f"c{i}" for i in range(99) if f"c{i}" not in operator.extents)
        chunk = chunk_elements(operator)
        padded = round_up(operator.reductions.get(depth, 1), chunk)
        reductions = {d: n for d, n in operator.reductions.items() if d != depth} | {depth: padded}
        inputs, packed = [], None
        if is_narrow(operator.inputs[1]):
            deeper = replace(operator, reductions=reductions)
            packed = narrow.in_rows(deeper, roles, self._weights, nest)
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
                access = self._pack(nest, access, order, padded)
            inputs.append(access)
        return replace(operator, inputs=(*inputs, *filter(None, [packed])), reductions=reductions)

    def _pack(self, user: Operation, access: Access, order: Sequence[int], last: int) -> Access:
        """`access` to a copy with its axes in `order`, the last one padded with zeros to `last`."""
        permuted = access.permuted(order)
        shape = (*permuted.shape[:-1], last)
        moved = [axis for axis in order if access.shape[axis] > 1]
        if shape == permuted.shape and moved == sorted(moved) and not is_narrow(access):
            return permuted
        assert access.source is not None
        key = (access.source, access.shape, tuple(order), last)
        if key not in self._packed:
            new: Operation
            if (array := self._weights.constant(access.source)) is not None:
                packed = np.zeros(shape, array.dtype)
                packed[..., : permuted.shape[-1]] = array.reshape(access.shape).transpose(order)
                new = self._weights.add(packed)
            else:
                new = build_untiled(_copy(user, access, order, shape))
            Rewriter.insert_op(new, InsertPoint.before(user))
            self._packed[key] = new.results[0]
        return replace(permuted, source=self._packed[key], shape=shape)


def _copy(
    user: Operation, access: Access, order: Sequence[int], shape: tuple[int, ...], shift: int = 0
) -> Operator:
    """`shift` is the index at which the copy's last axis but one starts."""
    dims = {f"d{axis}": size for axis, size in enumerate(shape)}
    indices = tuple(
        Index.of(f"d{order.index(axis)}") + shift * (order.index(axis) == len(shape) - 2)
        for axis in range(len(shape))
    )
    return _converting(user, dims, Access(access.source, access.shape, indices))


def _converting(user: Operation, dims: Mapping[str, int], access: Access) -> Operator:
    """A copy that is padded with zeros."""
    source, body, before = access.source, Body((access.format,)), producer_of(access.source)
    fill = 0.0
    # A conversion of the format that comes just before is done in the same sweep.
    if source and before and not before.inputs and len(before.epilogue_operands) == 1:
        casts = all(step.function == "cast" for step in before.body.steps)
        root = 0.0 if casts else _root(before.body) if source.has_one_use() else None
        if root is not None and replace(before.epilogue_operands[0], source=None) == before.output:
            source, body, fill = before.epilogue_operands[0].source, before.body, root
    literal = Step.constant(fill, body.arguments[0]).literal
    return _packing(user, dims, replace(access, source=source, fill=literal), body)


def _root(quantise: Body) -> float | None:
    """A float that is quantised to the code 0, and lies well within those that are."""
    if quantise.arguments != ("float32",) or quantise.result not in INTEGERS:
        return None
    trials = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    trials = np.unique(trials[np.isfinite(trials)])
    roots = trials[quantise(trials) == 0]
    return float(roots[len(roots) // 2]) if len(roots) > 2 else None


def _packing(user: Operation, dims: Mapping[str, int], read: Access, body: Body) -> Operator:
    shape = tuple(dims.values())
    return Operator(
        dims,
        {},
        None,
        (),
        (read,),
        body,
        Access(None, shape, tuple(map(Index.of, dims))),
        tensor_type(shape, body.result),
        program.location(program.node_names(user)[:1]),
        {program.KIND: program.to_attribute("pack")},
    ).without_unit_dims()
