"""nn-assign-formats"""

import logging
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import element_type, format_of, shape_of, tensor_type
from accc.dialects.nn.masks import factors, masked_tensors
from accc.dialects.nn.quantised import is_quantised
from accc.dialects.nn.scalar import to_region
from accc.dialects.weights import weights_of
from accc.runtime.formats import FLOAT8, FLOATS, Array, numpy_type
from accc.runtime.scalar import Body, BodyBuilder

_log = logging.getLogger("accc")
# float8 needs scales, which `nn-quantize-products` finds.
_STORED = tuple(format for format in FLOATS if format != FLOAT8)


@dataclass(frozen=True)
class AssignFormatsPass(ModulePass):
    """Store float32 tensors in `format`, and accumulate their sums in `accumulator`.

    Scalar bodies go on computing in float32. Tensors that may hold a mask such as -1e9 stay in
    float32, as do a norm's statistics and the scales of quantised tensors. The function keeps its
    signature. With `convert_on_host`, the conversions at its boundary are left to the host.
    """

    name = "nn-assign-formats"
    format: str
    accumulator: str = "float32"
    convert_on_host: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for format in (self.format, self.accumulator):
            if format not in _STORED:
                raise PassFailedException(f"expected one of {', '.join(_STORED)}, not {format}")
        if self.format == self.accumulator == "float32":
            return
        block, weights = program.main_block(op), weights_of(ctx, op)
        wide = masked_tensors(block, weights) | _beside_codes(block)
        wide |= _statistics(block) if self.accumulator == "float32" else set()
        rewritten: dict[SSAValue, SSAValue] = {}
        converted: dict[tuple[SSAValue, str], SSAValue] = {}

        def stored_format(x: SSAValue) -> str:
            return self.format if format_of(x) == "float32" and x not in wide else format_of(x)

        def operand(x: SSAValue, format: str, user: Operation) -> SSAValue:
            if (x, format) not in converted:
                if format != format_of(x) and (array := weights.constant(x)) is not None:
                    weight = weights.add(self._saturated(array, user))
                    Rewriter.insert_op(weight, InsertPoint.before(user))
                    converted[x, format] = weight.result
                else:
                    converted[x, format] = self._convert(rewritten.get(x, x), format, user)
            return converted[x, format]

        def taken_as(x: SSAValue, position: int, user: nn.TensorOp) -> str:
            if format_of(x) != "float32" or isinstance(user, nn.DequantizeOp):
                return format_of(x)
            if position < len(factors(user)):
                return self.format
            computes = isinstance(user, nn.ElementwiseOp | nn.AccumulatingOp | nn.AttentionOp)
            return stored_format(x if computes else user.result)

        for each in list(block.ops):
            if isinstance(each, nn.TensorOp):
                wide.update([each.result] if self._is_only_summed(each) else [])
                operands = [
                    operand(x, taken_as(x, i, each), each) for i, x in enumerate(each.operands)
                ]
                new = self._narrowed(each, operands, stored_format(each.result))
                Rewriter.insert_op(new, InsertPoint.before(each))
                rewritten[each.result] = new.result
                continue
            for user in each.walk():  # the return, and other people's ops
                for i, x in enumerate(user.operands):
                    if x in rewritten:
                        user.operands[i] = self._convert(rewritten[x], format_of(x), each)
        program.erase_unused(block)

    def _saturated(self, array: Array, user: Operation) -> Array:
        """A finite weight stays finite, since it may be multiplied by zeros."""
        with np.errstate(over="ignore"):
            narrow = array.astype(numpy_type(self.format))
        if (lost := np.isinf(narrow) & np.isfinite(array)).any():
            where = program.describe(user)
            _log.warning("in %s: weights too large for %s are clipped", where, self.format)
            largest = np.nextafter(narrow, np.zeros_like(narrow))
            narrow = np.where(lost, largest, narrow)
        return narrow

    def _is_only_summed(self, op: nn.TensorOp) -> bool:
        """Terms such as a norm's squares overflow float16 long before their inputs do."""
        users = [use.operation for use in op.result.uses]
        return (
            (self.format, self.accumulator) == ("float16", "float32")
            and isinstance(op, nn.ElementwiseOp)
            and all(isinstance(x, nn.ReduceOp) and x.function.data == "add" for x in users)
        )

    def _convert(self, x: SSAValue, format: str, before: Operation) -> SSAValue:
        if format_of(x) == format:
            return x
        body = to_region(Body((format_of(x),)).cast_to(format))
        cast = nn.ElementwiseOp.make([tensor_type(shape_of(x), format)], [body], inputs=[x])
        if self.convert_on_host:
            cast.attributes[program.HOST] = StringAttr(f"data crosses in {self.format}")
        Rewriter.insert_op(cast, InsertPoint.before(before))
        return cast.result

    def _narrowed(self, op: nn.TensorOp, operands: list[SSAValue], result: str) -> nn.TensorOp:
        if isinstance(op, nn.AccumulatingOp):
            accumulator = format_of(op.accumulator)
            if accumulator == "float32" and op.plain_attributes.get("function") in ("max", "min"):
                accumulator = format_of(operands[0])
            elif accumulator == "float32" and format_of(operands[0]) == self.format:
                accumulator = self.accumulator
            arguments = [accumulator, *map(format_of, operands[op.MAIN_OPERANDS :])]
            body = op.scalar_body and _adapted(op.full_epilogue, arguments, result)
            return op.rebuilt(operands, result, body, accumulator=element_type(accumulator))
        body = op.scalar_body
        if isinstance(op, nn.AttentionOp) and body:
            arguments = [body.result, *map(format_of, operands[3:])]
            return op.rebuilt(operands, result, _adapted(body, arguments, body.result))
        return op.rebuilt(
            operands, result, body and _adapted(body, [*map(format_of, operands)], result)
        )


def _statistics(block: Block) -> set[SSAValue]:
    """Sums that are spread over a larger tensor again, with the steps in between.

    The variance of large values overflows float16, and so does its inverse root for equal ones.
    """
    ops = [op for op in block.ops if isinstance(op, nn.TensorOp)]
    passing = nn.ElementwiseOp | nn.ReshapeOp | nn.TransposeOp
    summed: set[SSAValue] = set()
    for op in ops:
        size = prod(shape_of(op.result))
        if (isinstance(op, nn.ReduceOp) and op.function.data == "add") or (
            isinstance(op, passing)
            and any(x in summed and prod(shape_of(x)) == size for x in op.operands)
        ):
            summed.add(op.result)
    spread: set[SSAValue] = set()
    for op in reversed(ops):
        if op.result in spread:
            spread.update(summed.intersection(op.operands))
        elif isinstance(op, nn.AccumulatingOp | nn.ElementwiseOp):
            size = prod(shape_of(op.result))
            operands = op.epilogue_operands if isinstance(op, nn.AccumulatingOp) else op.operands
            spread.update(x for x in summed.intersection(operands) if prod(shape_of(x)) < size)
    return spread


def _beside_codes(block: Block) -> set[SSAValue]:
    """Scales, and the inputs and outputs next to a quantised tensor: rounding them moves codes."""
    found: set[SSAValue] = set()
    scales: set[SSAValue] = set()
    for op in reversed(list(block.ops)):
        if not isinstance(op, nn.TensorOp) or not (op.result in scales or is_quantised(op)):
            continue
        if all(isinstance(use.operation, ReturnOp) for use in op.result.uses):
            found.add(op.result)
        if isinstance(op, nn.AccumulatingOp | nn.ElementwiseOp | nn.ReshapeOp):
            size = prod(shape_of(op.result)) + (op.result in scales)
            operands = op.epilogue_operands if isinstance(op, nn.AccumulatingOp) else op.operands
            scales.update(x for x in operands if prod(shape_of(x)) < size)
            found.update(x for x in operands if isinstance(x.owner, Block | nn.WeightOp))
    return found | scales


def _adapted(body: Body, arguments: list[str], result: str) -> Body:
    builder = BodyBuilder(arguments)
    inner = builder.inline(body, [builder.cast(i, f) for i, f in enumerate(body.arguments)])
    return builder.finish(builder.cast(inner, result))
