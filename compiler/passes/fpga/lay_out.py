"""looptree-lay-out-fpga"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.attributes import format_of, tensor_type
from accc.dialects.index import Index
from accc.dialects.looptree.contraction import own_axis, storage_order
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.weights import Weights, weights_of
from accc.runtime.scalar import Body
from accc.targets.fpga import products

# With fewer channels than this, most lanes of a word would be idle.
_FEW_CHANNELS = 8


@dataclass(frozen=True)
class LayOutFpgaPass(ModulePass):
    """Lay out what the FPGA's engine reads and writes, so that it moves whole words.

    Operands have their channels last, and results their columns. A weight is rearranged now, under
    a new handle; any other tensor by a nest of its own. Where channels are few, as in an image, a
    row of the window joins them.
    """

    name = "looptree-lay-out-fpga"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, layout = program.main_block(op), _Layout(weights_of(ctx, op))
        format = products.main_format(filter(None, map(read_operator, block.ops)))
        for nest in list(block.ops):
            operator = read_operator(nest)
            if operator is None:
                continue
            if format and products.engine_format(operator) == format:
                operator = products.oriented(operator)
                if roles := products.roles_of(operator):
                    operator = layout.with_deeper_words(nest, operator, roles)
                    layout.for_engine(nest, operator, products.roles_of(operator) or roles)
                    continue
            layout.for_stream(nest, operator)
        program.erase_unused(block)


def _last(access: Access, axis: int) -> list[int]:
    return sorted(range(len(access.shape)), key=lambda i: i == axis)


def _copy(user: Operation, dims: Mapping[str, int], source: Access, type: Attribute) -> Operation:
    """A nest that gathers `source` into a dense tensor over `dims`."""
    dense = Access(None, tuple(dims.values()), tuple(map(Index.of, dims)))
    where = program.location(program.node_names(user)[:1])
    notes = {program.KIND: program.to_attribute("pack")}
    copy = Operator(
        dims, {}, None, (), (source,), Body((source.format,)), dense, type, where, notes
    )
    return build_untiled(copy.without_unit_dims())


class _Layout:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._permuted: dict[object, SSAValue] = {}

    def for_stream(self, nest: Operation, operator: Operator) -> None:
        """A kernel of its own reads a vector of weights along the result's last dimension."""
        dim, inputs = next(reversed(storage_order(operator)), None), []
        for access in operator.inputs:
            assert access.source is not None
            axis, fixed = own_axis(access, dim), self._weights.constant(access.source) is not None
            inputs.append(
                self._permute(nest, access, axis) if fixed and axis is not None else access
            )
        if tuple(inputs) != operator.inputs:
            Rewriter.replace_op(nest, build_untiled(replace(operator, inputs=tuple(inputs))))

    def with_deeper_words(
        self, nest: Operation, operator: Operator, roles: products.Roles
    ) -> Operator:
        """A convolution over few channels, with its last taps and its channels as one dimension."""
        (a, b), extents = operator.inputs, operator.extents
        taps = [dim for dim in operator.reductions if dim != roles.depth]
        if not taps or extents.get(roles.depth or "", 1) >= _FEW_CHANNELS or b.source is None:
            return operator
        joined = [*filter(None, [roles.depth]), taps[-1]]
        axes = [own_axis(b, dim) for dim in joined]
        moving = [i for i, index in enumerate(a.indices) if index.variables & set(joined)]
        kept = [i for i in range(len(a.shape)) if i not in moving]
        places = sorted({d for i in moving for d in a.indices[i].variables} - set(joined))
        array = self._weights.constant(b.source)
        if (
            array is None
            or not (products.is_plain(a) and b.fill is None and set(joined) <= a.dims)
            or any(i is None or b.shape[i] != extents[d] for i, d in zip(axes, joined, strict=True))
            or any(d in operator.reductions for d in places)
        ):
            return operator
        depth = prod(extents[dim] for dim in joined)

        names = {i: f"axis{i}" for i in kept}
        dims = {names[i]: a.shape[i] for i in kept} | {d: extents[d] for d in (*places, *joined)}
        indices = tuple(Index.of(names.get(i, index)) for i, index in enumerate(a.indices))
        shape = (*list(dims.values())[: -len(joined)], depth)
        rows = _copy(nest, dims, replace(a, indices=indices), tensor_type(shape, a.format))
        at = (*(a.indices[i] for i in kept), *map(Index.of, (*places, taps[-1])))

        order = [i for i in range(len(b.shape)) if i not in axes]
        rest = b.permuted(order)
        turned = array.reshape(b.shape).transpose([*order, *(i for i in axes if i is not None)])
        weight = self._weights.add(turned.reshape(*rest.shape, depth).copy())
        Rewriter.insert_op([rows, weight], InsertPoint.before(nest))
        inputs = (
            Access(rows.results[0], shape, at, a.fill),
            Access(weight.result, (*rest.shape, depth), (*rest.indices, Index.of(taps[-1]))),
        )
        reductions = {dim: extents[dim] for dim in taps[:-1]} | {taps[-1]: depth}
        return replace(operator, inputs=inputs, reductions=reductions)

    def for_engine(self, nest: Operation, operator: Operator, roles: products.Roles) -> None:
        def laid_out(access: Access, dim: str | None, may_pad: bool) -> Access:
            plain = products.is_plain(access) and (may_pad or access.fill is None)
            if plain and dim not in access.dims:
                return access
            if plain and (axis := own_axis(access, dim)) is not None:
                return self._permute(nest, access, axis)
            order = sorted(
                (d for d in operator.extents if d in access.dims), key=lambda d: d == dim
            )
            dims = {d: operator.extents[d] for d in order}
            shape = tuple(dims.values())
            dense = _copy(nest, dims, access, tensor_type(shape, access.format))
            Rewriter.insert_op(dense, InsertPoint.before(nest))
            return Access(dense.results[0], shape, tuple(map(Index.of, dims)))

        new = replace(
            operator,
            inputs=tuple(laid_out(x, roles.depth, True) for x in operator.inputs),
            epilogue_operands=tuple(
                laid_out(x, roles.column, False) for x in operator.epilogue_operands
            ),
        )
        output, axis = operator.output, own_axis(operator.output, roles.column)
        if products.is_last(output, roles.column):
            Rewriter.replace_op(nest, build_untiled(new))
            return
        assert axis is not None
        order = _last(output, axis)
        turned = output.permuted(order)
        type = tensor_type(turned.shape, format_of(operator.result_type))
        product = build_untiled(replace(new, output=turned, result_type=type))
        dims = {f"d{i}": size for i, size in enumerate(output.shape)}
        back = Access(product.outputs[0], turned.shape, tuple(Index.of(f"d{i}") for i in order))
        Rewriter.replace_op(nest, [product, _copy(nest, dims, back, operator.result_type)])

    def _permute(self, user: Operation, access: Access, axis: int) -> Access:
        """`access` to a copy of its tensor that has `axis` last."""
        order: Sequence[int] = _last(access, axis)
        permuted = access.permuted(order)
        if all(size == 1 for size in access.shape[axis + 1 :]):
            return permuted
        assert access.source is not None
        key = (access.source, access.shape, axis)
        if key not in self._permuted:
            new: Operation
            if (array := self._weights.constant(access.source)) is not None:
                new = self._weights.add(array.reshape(access.shape).transpose(order).copy())
            else:
                dims = {f"d{i}": access.shape[i] for i in order}
                indices = tuple(Index.of(f"d{i}") for i in range(len(order)))
                whole = Access(access.source, access.shape, indices)
                new = _copy(user, dims, whole, tensor_type(permuted.shape, access.format))
            Rewriter.insert_op(new, InsertPoint.before(user))
            self._permuted[key] = new.results[0]
        return replace(permuted, source=self._permuted[key])
