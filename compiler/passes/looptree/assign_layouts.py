"""looptree-assign-layouts"""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from operator import mul

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of, shape_of, tensor_type
from accc.dialects.index import Extents, flatten, unflatten
from accc.dialects.looptree import views
from accc.dialects.looptree.contraction import chunk_elements, fastest_dim, matrix_roles, own_axis
from accc.dialects.looptree.operator import (
    Access,
    Operator,
    access_of,
    build_untiled,
    read_operator,
)
from accc.targets.cuda.notes import wants_rows_last


@dataclass(frozen=True)
class Rotation:
    """A tensor [outer, channels, inner] that is stored as [outer, inner, channels]."""

    outer: int
    channels: int
    inner: int

    def axes(self, shape: tuple[int, ...]) -> list[int] | None:
        """The stored order of the axes of `shape`, if none of them straddles two of the parts."""
        prefixes = list(accumulate(shape, mul, initial=1))
        if self.outer not in prefixes or self.outer * self.channels not in prefixes:
            return None
        first, last = bisect(prefixes, self.outer) - 1, prefixes.index(self.outer * self.channels)
        return [*range(first), *range(last, len(shape)), *range(first, last)]

    def apply(self, access: Access, extents: Extents) -> Access:
        if (axes := self.axes(access.shape)) is not None:
            return access.permuted(axes)
        shape = (self.outer, self.channels, self.inner)
        indices = unflatten(flatten(access.indices, access.shape, extents), shape, extents)
        return replace(access, shape=shape, indices=tuple(indices)).permuted([0, 2, 1])


@dataclass(frozen=True)
class AssignLayoutsPass(ModulePass):
    """Rotate tensors between nests so that their channels are contiguous, as in NHWC.

    A matrix product asks that of its inputs and its result, and other nests pass it on. Only the
    views change, so nothing is transposed. The function's inputs and outputs keep their layout.
    """

    name = "looptree-assign-layouts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = program.main_block(op)
        operators = {nest: found for nest in block.ops if (found := read_operator(nest))}
        asked: dict[SSAValue, Rotation | None] = {}
        for nest, operator in operators.items():
            roles = matrix_roles(operator)
            if operator.softmax:  # its kernels read and write whole rows
                asked |= {x.source: None for x in operator.inputs[:3] if x.source}
                asked[nest.results[0]] = None
            elif _is_transposed_for(operator):
                asked.setdefault(operator.inputs[0].source, None)  # type: ignore[arg-type]
            elif roles and wants_rows_last(operator, roles.depth):
                assert operator.inputs[0].source is not None
                asked[operator.inputs[0].source] = None
            elif (
                roles
                and roles.depth
                and operator.extents[roles.depth] % chunk_elements(operator) == 0
            ):
                for access in operator.inputs:
                    assert access.source is not None
                    asked.setdefault(access.source, _rotation(access.source, access, roles.depth))

        rotations: dict[SSAValue, Rotation] = {}
        for nest in operators:
            current, result = read_operator(nest), nest.results[0]  # its sources are new by now
            assert current is not None
            extents = current.extents

            def rotated(access: Access, extents: Extents = extents) -> Access:
                access = replace(access, lookups=tuple((n, rotated(a)) for n, a in access.lookups))
                rotation = access.source and rotations.get(access.source)
                return rotation.apply(access, extents) if rotation else access

            operator = current.map_accesses(rotated)
            own = _rotation(result, operator.output, fastest_dim(operator))
            rotation = asked.get(result, _inherited(current, rotations) or own)
            if rotation and not _may_rotate(result, rotation, operator):
                rotation = None
            if rotation:
                output = rotation.apply(operator.output, extents)
                type = tensor_type(output.shape, format_of(result))
                operator = replace(operator, output=output, result_type=type)
            if len(operator.inputs) < 2 and _is_linear(current):
                operator = views.without_divisions(operator)
            Rewriter.replace_op(nest, new := build_untiled(operator))
            if rotation:
                rotations[new.outputs[0]] = rotation


def _rotation(tensor: SSAValue, access: Access, dim: str | None) -> Rotation | None:
    """The rotation that makes `dim` contiguous, or None if none is needed or possible."""
    if (axis := own_axis(access, dim)) is None:
        return None
    start, end = prod(access.shape[:axis]), prod(access.shape[: axis + 1])
    # The tensor's own axis keeps a grouped convolution's channels together.
    outer = max(p for p in accumulate(shape_of(tensor), mul, initial=1) if start % p == 0)
    if sum(n > 1 for n in access.shape) != sum(n > 1 for n in shape_of(tensor)) + 1:
        outer = start
    inner = prod(access.shape) // end
    return Rotation(outer, end // outer, inner) if inner > 1 else None


def _is_transposed_for(operator: Operator) -> bool:
    """Whether it reduces the last axis of a copy, which the model made so that rows are whole."""
    if len(operator.inputs) != 1 or len(operator.reductions) != 1:
        return False
    (access,), (dim,) = operator.inputs, operator.reductions
    producer = views.producer_of(access.source)
    last = views.offset(access, operator.extents).coefficient(dim) == 1
    return last and producer is not None and program.note(producer, program.KIND) == "transpose"


def _inherited(operator: Operator, rotations: Mapping[SSAValue, Rotation]) -> Rotation | None:
    """That of an operand which an elementwise nest reads just as it writes its result."""
    extents, output = operator.extents, operator.output
    for access in () if operator.function else operator.epilogue_operands:
        alike = prod(access.shape) == prod(output.shape) and not access.lookups
        in_step = alike and views.offset(access, extents) == views.offset(output, extents)
        if in_step and access.source and access.source in rotations:
            return rotations[access.source]
    return None


def _is_linear(operator: Operator) -> bool:
    accesses = (*operator.inputs, *operator.epilogue_operands, operator.output)
    return all(index.is_linear for access in accesses for index in access.indices)


def _may_rotate(tensor: SSAValue, rotation: Rotation, producer: Operator) -> bool:
    for use in tensor.uses:
        view = use.operation
        if not isinstance(view, lt.ViewOp) or read_operator(view.nest) is None:
            return False
        access = access_of(view.result)
        # Padding is found axis by axis, so a view that has any must keep its axes.
        if access.fill is not None and rotation.axes(access.shape) is None:
            return False
    return producer.function is None or rotation.axes(producer.output.shape) is not None
