"""`nn.dequantize`: weights that are stored in few bits, and widened where they are used."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from xdsl import irdl
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import program
from accc.dialects.attributes import IntAttr, IntsAttr, format_of, shape_of, tensor_type
from accc.dialects.nn.ops import ConvOp, GatherOp, MatmulOp, Shape, TensorOp, verify_axis
from accc.dialects.syntax import require
from accc.dialects.weights import WeightOp, Weights
from accc.runtime.formats import FLOATS
from accc.runtime.integers import ceil_div
from accc.runtime.narrow import WIDTHS, NarrowWeights


@irdl.irdl_op_definition
class DequantizeOp(TensorOp):
    """Narrow weights: `(code - zero) * scale`, or `(table[code] - zero) * scale`, in float32.

    Unsigned codes of 1, 2, 4 or 8 `bits` share a byte along `axis`, the first lowest. Elements
    within `blocks` share one of the `scales`, and of the `zeros` unless there is only one. An
    integer result is rounded to the nearest. The result is never stored: a nest that views it
    widens each tile on chip.
    """

    name = "nn.dequantize"
    codes = irdl.operand_def(TensorType)
    scales = irdl.operand_def(TensorType)
    zeros = irdl.operand_def(TensorType)
    table = irdl.opt_operand_def(TensorType)
    bits = irdl.prop_def(IntAttr)
    axis = irdl.prop_def(IntAttr)
    blocks = irdl.prop_def(IntsAttr)
    SYNTAX: ClassVar[str] = (
        "$codes | bits $bits | axis $axis | blocks $blocks | scales $scales | zeros $zeros"
        "| table $table"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        bits, axis, blocks = (attributes[key] for key in ("bits", "axis", "blocks"))
        require(bits in WIDTHS, f"codes have 1, 2, 4 or 8 bits, not {bits}")
        verify_axis(axis, declared)
        require(
            len(blocks) == len(declared) and min(blocks) > 0,
            f"a tensor of rank {len(declared)} needs {len(declared)} positive block sizes",
        )
        codes = tuple(ceil_div(n, 8 // bits) if i == axis else n for i, n in enumerate(declared))
        scales = tuple(map(ceil_div, declared, blocks))
        zeros = shapes[2] if shapes[2] == (1,) * len(declared) else scales
        names = "codes", "scales", "zeros", "table"
        for name, own, wanted in zip(names, shapes, (codes, scales, zeros, (1 << bits,))):  # noqa: B905
            require(own == wanted, f"the {name} must have shape {list(wanted)}, not {list(own)}")
        return declared

    @property
    def is_constant(self) -> bool:
        """Only on the host may the codes be computed."""
        return all(isinstance(x.owner, WeightOp) for x in self.operands)

    def verify_formats(self) -> None:
        require(
            (self.is_constant or program.HOST in self.attributes)
            and format_of(self.codes) == "uint8"
            and format_of(self.scales) in FLOATS
            and format_of(self.zeros) in (*FLOATS, "uint8")
            and (self.table is None or format_of(self.table) == "float32"),
            "nn.dequantize takes weights: uint8 codes, float scales, uint8 or float zeros, and a "
            "float32 table",
        )

    def stored(self, weights: Weights) -> NarrowWeights:
        layout = shape_of(self.result), self.bits.data, self.axis.data, self.blocks.data
        arrays: list[Any] = [weights.constant(x) for x in self.operands]
        return NarrowWeights(*layout, *arrays)


def narrow_op(x: object) -> DequantizeOp | None:
    op = x.owner if isinstance(x, SSAValue) else None
    return op if isinstance(op, DequantizeOp) and op.is_constant else None


def narrow_ops(stored: NarrowWeights, format: str, weights: Weights) -> list[Operation]:
    """New ops, of which the last gives the weights' values."""
    parts = [weights.add(x) for x in stored.arrays]
    operands = zip(("codes", "scales", "zeros", "table"), (x.result for x in parts), strict=False)
    fields: dict[str, Any] = {"bits": stored.bits, "axis": stored.axis, "blocks": stored.blocks}
    op = DequantizeOp.make([tensor_type(stored.shape, format)], (), **fields | dict(operands))
    op.result.name_hint = "narrow"
    return [*parts, op]


def insert_narrow(
    stored: NarrowWeights, format: str, weights: Weights, before: Operation
) -> SSAValue:
    Rewriter.insert_op(ops := narrow_ops(stored, format, weights), InsertPoint.before(before))
    return ops[-1].results[0]


def reads_narrow(kind: type[Operation], position: int) -> bool:
    """Whether an op can take narrow weights as this operand."""
    return (kind, position) in ((MatmulOp, 0), (MatmulOp, 1), (ConvOp, 1), (GatherOp, 0))


def fold_narrow(
    block: Block, weights: Weights, keeps: Callable[[DequantizeOp], bool] = lambda op: False
) -> None:
    """Store the values of narrow weights instead, unless they are kept and their users agree."""
    for op in (found := [x for x in block.ops if isinstance(x, DequantizeOp) and x.is_constant]):
        uses = op.result.uses
        if not (keeps(op) and all(reads_narrow(type(x.operation), x.index) for x in uses)):
            values = op.stored(weights).values(format_of(op.result))
            Rewriter.replace_op(op, weights.add(values))
    if found:
        program.erase_unused(block)
