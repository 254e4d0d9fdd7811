"""Operations on whole tensors. `accc.runtime.host` gives each its meaning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
from xdsl import irdl
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from accc.dialects.attributes import (
    Compact,
    IntAttr,
    IntsAttr,
    NumberAttr,
    WordAttr,
    format_of,
    shape_of,
    tensor_type,
)
from accc.dialects.nn.scalar import to_body, to_region, verify_body, verify_number
from accc.dialects.syntax import ClauseOp, require
from accc.runtime.formats import FLOATS, INTEGERS
from accc.runtime.host import HostOp
from accc.runtime.scalar import REDUCTIONS, Body

Shape = tuple[int, ...]


def window_positions(
    sizes: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
) -> Shape:
    """How many places a window takes on each axis. `pads` has all beginnings, then all ends."""
    rank = len(sizes)
    require(
        rank and len(window) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank,
        f"{rank} spatial axes need {rank} window sizes, strides and dilations, and {2 * rank} pads",
    )
    require(
        min(*window, *strides, *dilations) >= 1 and min(pads) >= 0,
        "window sizes, strides and dilations must be positive, and pads not negative",
    )
    room = [
        sizes[i] + pads[i] + pads[rank + i] - (window[i] - 1) * dilations[i] - 1
        for i in range(rank)
    ]
    require(min(room) >= 0, f"the window {list(window)} exceeds the padded input {list(sizes)}")
    return tuple(free // stride + 1 for free, stride in zip(room, strides, strict=True))


def broadcast(*shapes: Sequence[int]) -> Shape:
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise VerifyException(f"the shapes {listed} do not broadcast") from None


def verify_broadcasts(operands: Sequence[SSAValue], shape: Shape) -> None:
    for own in map(shape_of, operands):
        require(
            len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape, strict=True)),
            f"an operand of shape {list(own)} does not broadcast to {list(shape)} at equal rank",
        )


def verify_axis(axis: int, shape: Shape) -> None:
    require(0 <= axis < len(shape), f"axis {axis} is outside a tensor of rank {len(shape)}")


class TensorOp(ClauseOp, ABC):
    """An op that computes one tensor from others."""

    result = irdl.result_def(TensorType)
    traits = irdl.traits_def(Pure())

    @classmethod
    @abstractmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        """Check operand shapes and attributes, and give the result's shape."""

    @property
    def plain_attributes(self) -> dict[str, Any]:
        """The properties as Python values, with types as the names of number formats."""
        return {
            name: value.data if isinstance(value, Compact) else format_of(value)
            for name, value in self.properties.items()
        }

    @property
    def scalar_body(self) -> Body | None:
        return to_body(self.regions[0]) if self.regions else None

    @property
    def kind(self) -> str:
        return self.name.removeprefix("nn.")

    @property
    def macs(self) -> int:
        return 0

    def to_host(self) -> HostOp:
        shape, format = shape_of(self.result), format_of(self.result)
        return HostOp(self.kind, shape, format, self.plain_attributes, self.scalar_body)

    def rebuilt(
        self, operands: Sequence[SSAValue], format: str, body: Body | None, **changed: Attribute
    ) -> Self:
        """The same op on other operands, with another result format and body."""
        op = self.create(
            operands=operands,
            result_types=[tensor_type(shape_of(self.result), format)],
            properties={**self.properties, **changed},
            attributes=dict(self.attributes),
            regions=[to_region(body)] if body else [],
        )
        op.location = self.location
        return op

    def verify_formats(self) -> None:
        for operand in self.operands:
            require(
                format_of(operand) == format_of(self.result),
                f"{self.name} cannot turn {format_of(operand)} into {format_of(self.result)}",
            )

    def verify_(self) -> None:
        declared = shape_of(self.result)
        shape = self.infer([shape_of(x) for x in self.operands], self.plain_attributes, declared)
        require(shape == declared, f"the result has shape {list(shape)}, not {list(declared)}")
        self.verify_formats()


@irdl.irdl_op_definition
class ElementwiseOp(TensorOp):
    """A scalar body at every position. Operands have the result's rank; size 1 broadcasts."""

    name = "nn.elementwise"
    inputs = irdl.var_operand_def(TensorType)
    body = irdl.region_def("single_block")
    SYNTAX: ClassVar[str] = "$inputs"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        return declared

    @property
    def full_body(self) -> Body:
        return to_body(self.body)

    def verify_formats(self) -> None:
        verify_broadcasts(self.inputs, shape_of(self.result))
        verify_body(self.body, [format_of(x) for x in self.inputs], format_of(self.result))


class AccumulatingOp(TensorOp, ABC):
    """An op that reduces into an `accumulator` format.

    The optional epilogue maps the accumulated value, and the `with` operands, to the result.
    Without one the value is cast. Operands may differ, as integers or in a float accumulator.
    """

    MAIN_OPERANDS: ClassVar[int]
    accumulator = irdl.prop_def(Attribute)
    epilogue = irdl.opt_region_def("single_block")

    @property
    def main_operands(self) -> Sequence[SSAValue]:
        return self.operands[: self.MAIN_OPERANDS]

    @property
    def epilogue_operands(self) -> Sequence[SSAValue]:
        return self.operands[self.MAIN_OPERANDS :]

    @property
    def full_epilogue(self) -> Body:
        plain = Body((format_of(self.accumulator),)).cast_to(format_of(self.result))
        return self.scalar_body or plain

    def verify_formats(self) -> None:
        formats = [format_of(x) for x in self.main_operands]
        in_floats = format_of(self.accumulator) in FLOATS
        require(
            len(set(formats)) == 1 or set(formats) <= set(INTEGERS) or in_floats,
            f"{self.name} cannot mix {' and '.join(formats)}",
        )
        verify_broadcasts(self.epilogue_operands, shape_of(self.result))
        if self.epilogue is None:
            require(not self.epilogue_operands, "`with` operands need an epilogue")
        else:
            arguments = [format_of(self.accumulator), *map(format_of, self.epilogue_operands)]
            verify_body(self.epilogue, arguments, format_of(self.result))


def _verify_reduction(function: str) -> None:
    require(function in REDUCTIONS, f"cannot reduce by {function}; use {', '.join(REDUCTIONS)}")


@irdl.irdl_op_definition
class ConvOp(AccumulatingOp):
    """Convolution of [n, c, *space] with a filter [k, c / groups, *window], in any rank."""

    name = "nn.conv"
    input = irdl.operand_def(TensorType)
    filter = irdl.operand_def(TensorType)
    epilogue_operands = irdl.var_operand_def(TensorType)
    strides = irdl.prop_def(IntsAttr)
    dilations = irdl.prop_def(IntsAttr)
    pads = irdl.prop_def(IntsAttr)
    groups = irdl.prop_def(IntAttr)
    MAIN_OPERANDS: ClassVar[int] = 2
    SYNTAX: ClassVar[str] = (
        "$input | by $filter | strides $strides | dilations $dilations | pads $pads"
        "| groups $groups | in $accumulator | with $epilogue_operands"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        x, w, groups = shapes[0], shapes[1], attributes["groups"]
        require(
            len(x) == len(w) > 2 and groups > 0 and x[1] == w[1] * groups and w[0] % groups == 0,
            f"a filter {list(w)} in {groups} groups does not suit an input {list(x)}",
        )
        geometry = (attributes[key] for key in ("strides", "dilations", "pads"))
        return (x[0], w[0], *window_positions(x[2:], w[2:], *geometry))

    @property
    def macs(self) -> int:
        return prod(shape_of(self.result)) * prod(shape_of(self.filter)[1:])


@irdl.irdl_op_definition
class MatmulOp(AccumulatingOp):
    """[*batch, m, k] times [*batch, k, n]. Batch axes of size 1 broadcast."""

    name = "nn.matmul"
    left = irdl.operand_def(TensorType)
    right = irdl.operand_def(TensorType)
    epilogue_operands = irdl.var_operand_def(TensorType)
    MAIN_OPERANDS: ClassVar[int] = 2
    SYNTAX: ClassVar[str] = "$left | by $right | in $accumulator | with $epilogue_operands"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        a, b = shapes[:2]
        require(len(a) == len(b) >= 2 and a[-1] == b[-2], f"cannot multiply {list(a)} by {list(b)}")
        return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])

    @property
    def macs(self) -> int:
        return prod(shape_of(self.result)) * shape_of(self.left)[-1]


@irdl.irdl_op_definition
class PoolOp(AccumulatingOp):
    """A reduction over each window of [n, c, *space]. Padding holds the function's identity."""

    name = "nn.pool"
    input = irdl.operand_def(TensorType)
    epilogue_operands = irdl.var_operand_def(TensorType)
    function = irdl.prop_def(WordAttr)
    window = irdl.prop_def(IntsAttr)
    strides = irdl.prop_def(IntsAttr)
    dilations = irdl.prop_def(IntsAttr)
    pads = irdl.prop_def(IntsAttr)
    MAIN_OPERANDS: ClassVar[int] = 1
    SYNTAX: ClassVar[str] = (
        "$function | $input | window $window | strides $strides | dilations $dilations"
        "| pads $pads | in $accumulator | with $epilogue_operands"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        _verify_reduction(attributes["function"])
        geometry = (attributes[key] for key in ("window", "strides", "dilations", "pads"))
        return (*shapes[0][:2], *window_positions(shapes[0][2:], *geometry))


@irdl.irdl_op_definition
class ReduceOp(AccumulatingOp):
    """A reduction over `axes`, which keep size 1."""

    name = "nn.reduce"
    input = irdl.operand_def(TensorType)
    epilogue_operands = irdl.var_operand_def(TensorType)
    function = irdl.prop_def(WordAttr)
    axes = irdl.prop_def(IntsAttr)
    MAIN_OPERANDS: ClassVar[int] = 1
    SYNTAX: ClassVar[str] = (
        "$function | $input | axes $axes | in $accumulator | with $epilogue_operands"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        _verify_reduction(attributes["function"])
        axes, rank = attributes["axes"], len(shapes[0])
        require(
            len(set(axes) & set(range(rank))) == len(axes),
            f"{list(axes)} are not distinct axes of a tensor of rank {rank}",
        )
        return tuple(1 if axis in axes else size for axis, size in enumerate(shapes[0]))


@irdl.irdl_op_definition
class ReshapeOp(TensorOp):
    """The same elements, in row-major order, under another shape."""

    name = "nn.reshape"
    input = irdl.operand_def(TensorType)
    SYNTAX: ClassVar[str] = "$input"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        require(
            prod(shapes[0]) == prod(declared) and min(declared, default=0) >= 0,
            f"cannot reshape {list(shapes[0])} to {list(declared)}",
        )
        return declared


@irdl.irdl_op_definition
class TransposeOp(TensorOp):
    """Axis i of the result is axis `permutation[i]` of the input."""

    name = "nn.transpose"
    input = irdl.operand_def(TensorType)
    permutation = irdl.prop_def(IntsAttr)
    SYNTAX: ClassVar[str] = "$input | $permutation"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        order = attributes["permutation"]
        require(
            sorted(order) == list(range(len(shapes[0]))),
            f"{list(order)} is not a permutation of {len(shapes[0])} axes",
        )
        return tuple(shapes[0][axis] for axis in order)


@irdl.irdl_op_definition
class SliceOp(TensorOp):
    """result[i] = input[starts + i * steps]. Steps may be negative."""

    name = "nn.slice"
    input = irdl.operand_def(TensorType)
    starts = irdl.prop_def(IntsAttr)
    steps = irdl.prop_def(IntsAttr)
    SYNTAX: ClassVar[str] = "$input | starts $starts | steps $steps"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        columns = shapes[0], attributes["starts"], attributes["steps"], declared
        require(len(set(map(len, columns))) == 1, "a slice needs a start and a step for each axis")
        for size, start, step, count in zip(*columns, strict=True):
            require(
                count == 0
                or (step and 0 <= start < size and 0 <= start + (count - 1) * step < size),
                f"{count} elements from {start} in steps of {step} leave an axis of {size}",
            )
        return declared


@irdl.irdl_op_definition
class PadOp(TensorOp):
    """A border of `fill`. `pads` has all beginnings, then all ends."""

    name = "nn.pad"
    input = irdl.operand_def(TensorType)
    pads = irdl.prop_def(IntsAttr)
    fill = irdl.prop_def(NumberAttr)
    SYNTAX: ClassVar[str] = "$input | pads $pads | fill $fill"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        pads, rank = attributes["pads"], len(shapes[0])
        require(
            len(pads) == 2 * rank and min(pads, default=0) >= 0,
            f"a tensor of rank {rank} needs {2 * rank} pads that are not negative",
        )
        return tuple(size + pads[i] + pads[rank + i] for i, size in enumerate(shapes[0]))

    def verify_formats(self) -> None:
        super().verify_formats()
        verify_number(self.fill, format_of(self.result))


@irdl.irdl_op_definition
class ConcatOp(TensorOp):
    """Tensors joined along `axis`."""

    name = "nn.concat"
    inputs = irdl.var_operand_def(TensorType)
    axis = irdl.prop_def(IntAttr)
    SYNTAX: ClassVar[str] = "$inputs | axis $axis"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        axis = attributes["axis"]
        require(shapes, "there is nothing to join")
        for shape in shapes:
            verify_axis(axis, shape)
        require(
            len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1,
            f"cannot join {', '.join(str(list(shape)) for shape in shapes)} along axis {axis}",
        )
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


@irdl.irdl_op_definition
class GatherOp(TensorOp):
    """Entries of one axis, chosen by `indices`, which must lie within it."""

    name = "nn.gather"
    input = irdl.operand_def(TensorType)
    indices = irdl.operand_def(TensorType)
    axis = irdl.prop_def(IntAttr)
    SYNTAX: ClassVar[str] = "$input | at $indices | axis $axis"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        (table, indices), axis = shapes, attributes["axis"]
        verify_axis(axis, table)
        return (*table[:axis], *indices, *table[axis + 1 :])

    def verify_formats(self) -> None:
        require(format_of(self.indices) in INTEGERS, "gather indices must be integers")
        require(format_of(self.input) == format_of(self.result), "gather keeps the format")
