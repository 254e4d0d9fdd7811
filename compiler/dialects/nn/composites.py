"""Ops that `nn-decompose` expands, unless a target claims them whole."""

from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl import irdl
from xdsl.dialects.builtin import TensorType

from accc.dialects.attributes import IntAttr, NumberAttr, format_of, shape_of
from accc.dialects.nn.ops import Shape, TensorOp, verify_axis, verify_broadcasts
from accc.dialects.syntax import require
from accc.runtime.formats import FLOATS


class CompositeOp(TensorOp):
    def verify_formats(self) -> None:
        super().verify_formats()
        require(format_of(self.result) in FLOATS, f"{self.kind} needs a floating-point format")


@irdl.irdl_op_definition
class SoftmaxOp(CompositeOp):
    """Softmax along one axis."""

    name = "nn.softmax"
    input = irdl.operand_def(TensorType)
    axis = irdl.prop_def(IntAttr)
    SYNTAX: ClassVar[str] = "$input | axis $axis"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        verify_axis(attributes["axis"], shapes[0])
        return shapes[0]


@irdl.irdl_op_definition
class LayerNormOp(CompositeOp):
    """(x - mean) / sqrt(variance + epsilon) along the last axis.

    `with` gives a scale and then, if there is one, a shift. They broadcast at equal rank.
    """

    name = "nn.layer_norm"
    input = irdl.operand_def(TensorType)
    affine = irdl.var_operand_def(TensorType)
    epsilon = irdl.prop_def(NumberAttr)
    SYNTAX: ClassVar[str] = "$input | with $affine | epsilon $epsilon"

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        require(shapes[0] and len(shapes) <= 3, "layer_norm takes an axis, a scale and a shift")
        return shapes[0]

    def verify_formats(self) -> None:
        super().verify_formats()
        verify_broadcasts(self.affine, shape_of(self.result))


@irdl.irdl_op_definition
class LstmOp(CompositeOp):
    """The hidden states [steps, batch, h] of an LSTM over [steps, batch, features].

    `weights` [4h, features], `recurrence` [4h, h] and `bias` [4h] hold the input, output, forget
    and cell gates, in that order. `hidden` and `cell` [batch, h] are the state at the start.
    """

    name = "nn.lstm"
    input = irdl.operand_def(TensorType)
    weights = irdl.operand_def(TensorType)
    recurrence = irdl.operand_def(TensorType)
    bias = irdl.operand_def(TensorType)
    hidden = irdl.operand_def(TensorType)
    cell = irdl.operand_def(TensorType)
    SYNTAX: ClassVar[str] = (
        "$input | by $weights | and $recurrence | bias $bias | hidden $hidden | cell $cell"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        require(len(shapes[0]) == 3 and len(shapes[2]) == 2, "lstm runs over [steps, batch, size]")
        (steps, batch, features), h = shapes[0], shapes[2][1]
        expected = [(4 * h, features), (4 * h, h), (4 * h,), (batch, h), (batch, h)]
        require(
            list(shapes[1:]) == expected,
            f"an lstm of size {h} over {list(shapes[0])} needs operands of shapes "
            + ", ".join(str(list(shape)) for shape in expected),
        )
        return (steps, batch, h)

    @property
    def macs(self) -> int:
        steps, batch, features = shape_of(self.input)
        gates, h = shape_of(self.recurrence)
        return steps * batch * gates * (features + h)
