"""accel-rotate-tensors"""

from dataclasses import dataclass, replace
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.dialects.looptree.operator import Access, Operator, build_untiled, read_operator
from accc.dialects.weights import Weights, weights_of
from accc.passes.looptree.assign_layouts import Rotation
from accc.passes.looptree.tiling_problem import whole_access
from accc.runtime.scalar import Body

_WINDOWED = "conv", "pool"


@dataclass(frozen=True)
class RotateTensorsPass(ModulePass):
    """Store every feature map with its channels last, and every filter with its output channels
    last, since the generated chip reaches only neighbouring bytes in a cycle.

    Constants are rotated here. A copy rotates what the host computes, and what it or a matrix
    product reads.
    """

    name = "accel-rotate-tensors"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block, rotator = program.main_block(op), _Rotator(weights_of(ctx, op))
        for nest in list(block.ops):
            if isinstance(nest, lt.NestOp) and (operator := read_operator(nest)):
                rotator.rewrite(nest, operator)
        program.erase_unused(block)


def _rotation(shape: tuple[int, ...], spatial: int, outer: int) -> Rotation | None:
    """Of a tensor that has so many `spatial` axes last."""
    inner = prod(shape[len(shape) - spatial :])
    channels = prod(shape) // inner // outer
    return Rotation(outer, channels, inner) if min(channels, inner) > 1 else None


class _Rotator:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._rotated: dict[tuple[SSAValue, Rotation], SSAValue] = {}
        # How a nest stores the tensors that are now copies of its result.
        self._native: dict[SSAValue, Rotation] = {}

    def rewrite(self, nest: lt.NestOp, operator: Operator) -> None:
        kind, result = program.note(nest, program.KIND), nest.outputs[0]
        if kind == "matmul":
            return
        spatial = len(shape_of(result)) - 2
        users = {
            program.note(use.operation.parent_op() or nest, program.KIND) for use in result.uses
        }
        follows = kind != "transpose" and not self._native.keys().isdisjoint(nest.sources)
        rotates = spatial > 0 and (follows or not {kind, *users}.isdisjoint(_WINDOWED))

        def read(access: Access) -> Access:
            assert access.source is not None
            rotation, shape = self._native.get(access.source), access.shape
            if kind == "conv" and access is operator.inputs[1]:
                rotation = _rotation(shape, spatial + 1, 1)
            elif rotates and (
                kind in _WINDOWED or self._weights.constant(access.source) is not None
            ):
                rotation = _rotation(shape, spatial, shape[0]) if len(shape) > spatial else None
            if rotation is None or (axes := rotation.axes(shape)) is None:
                return access
            return replace(access.permuted(axes), source=self._stored(access, rotation, nest))

        inputs, operands = (
            tuple(map(read, x)) for x in (operator.inputs, operator.epilogue_operands)
        )
        new, plain = replace(operator, inputs=inputs, epilogue_operands=operands), operator.output
        rotation = _rotation(plain.shape, spatial, plain.shape[0]) if rotates else None
        if rotation is None or (axes := rotation.axes(plain.shape)) is None:
            Rewriter.replace_op(nest, build_untiled(new))
            return
        output = plain.permuted(axes)
        type = tensor_type(output.shape, format_of(result))
        made = build_untiled(replace(new, output=output, result_type=type))
        whole = whole_access(None, plain.shape)
        source = replace(whole.permuted(axes), source=made.outputs[0])
        back = _copy(source, whole, result.type, nest)
        if program.FORMATS in nest.attributes:
            back.attributes[program.FORMATS] = nest.attributes[program.FORMATS]
        Rewriter.replace_op(nest, [made, back])
        self._native[back.outputs[0]] = rotation
        self._rotated[back.outputs[0], rotation] = made.outputs[0]

    def _stored(self, access: Access, rotation: Rotation, user: lt.NestOp) -> SSAValue:
        source, axes = access.source, rotation.axes(access.shape)
        assert source is not None and axes is not None
        if (source, rotation) not in self._rotated:
            if (constant := self._weights.constant(source)) is not None:
                weight = self._weights.add(constant.reshape(access.shape).transpose(axes).copy())
                Rewriter.insert_op(weight, InsertPoint.before(user))
                self._rotated[source, rotation] = weight.result
            else:
                whole = whole_access(source, access.shape)
                output = replace(whole.permuted(axes), source=None)
                copy = _copy(whole, output, tensor_type(output.shape, access.format), user)
                Rewriter.insert_op(copy, InsertPoint.before(user))
                self._rotated[source, rotation] = copy.outputs[0]
        return self._rotated[source, rotation]


def _copy(read: Access, written: Access, type: Attribute, beside: lt.NestOp) -> lt.NestOp:
    dims = {
        x.variable: n for x, n in zip(written.indices, written.shape, strict=True) if x.variable
    }
    notes, body = {program.KIND: program.to_attribute("transpose")}, Body((read.format,))
    return build_untiled(
        Operator(dims, {}, None, (), (read,), body, written, type, beside.location, notes)
    )
