"""Ops that `nn-decompose` expands, unless a target claims them whole."""

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np
from xdsl import irdl
from xdsl.dialects.builtin import TensorType

from accc.dialects.attributes import IntAttr, IntsAttr, NumberAttr, WordAttr, format_of, shape_of
from accc.dialects.nn.ops import Shape, TensorOp, verify_axis, verify_broadcasts
from accc.dialects.nn.scalar import verify_body
from accc.dialects.syntax import require
from accc.runtime.formats import FLOATS, working_format
from accc.runtime.scalar import Body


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


@irdl.irdl_op_definition
class AttentionOp(CompositeOp):
    """Attention of `queries` [b, h, i, d] to `keys` [b, hk, j, d] and `values` [b, hk, j, e].

    Query head x uses key head x // (h / hk). Keys and values may have one batch for all.
    The optional body maps `scale` times q.k, in the working format, and the `with` operands, which
    broadcast to [b, h, i, j], to the score. With a `band` [lo, hi], query i sees key j only where
    lo <= j - i <= hi. `empty` is the result of a row whose scores are all -inf: `nan` or `zero`.
    """

    name = "nn.attention"
    queries = irdl.operand_def(TensorType)
    keys = irdl.operand_def(TensorType)
    values = irdl.operand_def(TensorType)
    score_operands = irdl.var_operand_def(TensorType)
    scale = irdl.prop_def(NumberAttr)
    band = irdl.opt_prop_def(IntsAttr)
    empty = irdl.prop_def(WordAttr)
    scores = irdl.opt_region_def("single_block")
    SYNTAX: ClassVar[str] = (
        "$queries | keys $keys | values $values | scale $scale | band $band | empty $empty"
        "| with $score_operands"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        q, k, v = shapes[:3]
        require(
            len(q) == len(k) == len(v) == 4
            and {k[0], v[0]} <= {1, q[0]}
            and k[1:3] == v[1:3]
            and q[1] % k[1] == 0
            and q[3] == k[3],
            f"queries {list(q)} cannot attend to keys {list(k)} and values {list(v)}",
        )
        band = attributes.get("band") or (0, 0)
        require(len(band) == 2 and band[0] <= band[1], "a band is [lo, hi], with lo <= hi")
        require(attributes["empty"] in ("nan", "zero"), "an empty row gives nan or zero")
        return (*q[:3], v[3])

    @property
    def scores_shape(self) -> Shape:
        """[b, h, i, j]"""
        return (*shape_of(self.queries)[:3], shape_of(self.keys)[2])

    @property
    def full_scores(self) -> Body:
        return self.scalar_body or Body((working_format(format_of(self.queries)),))

    @property
    def macs(self) -> int:
        """Those of the pairs within the band."""
        *batch, rows, columns = self.scores_shape
        lo, hi = self.band.data if self.band else (-rows, columns)
        i = np.arange(rows)
        pairs = int((np.clip(i + hi + 1, 0, columns) - np.clip(i + lo, 0, columns)).sum())
        return prod(batch) * pairs * (shape_of(self.keys)[3] + shape_of(self.values)[3])

    def verify_formats(self) -> None:
        formats = {format_of(x) for x in (*self.operands[:3], self.result)}
        require(
            len(formats) == 1 and formats <= set(FLOATS),
            "the queries, keys, values and result of attention share a floating-point format",
        )
        verify_broadcasts(self.score_operands, self.scores_shape)
        if self.scores is None:
            require(not self.score_operands, "`with` operands need a body")
        else:
            wide = working_format(format_of(self.queries))
            verify_body(self.scores, [wide, *map(format_of, self.score_operands)], wide)
