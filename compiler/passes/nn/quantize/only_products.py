"""nn-quantize-products"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of
from accc.dialects.nn.evaluation import tensor_ops
from accc.dialects.weights import Weights, weights_of
from accc.passes.nn.assign_formats import AssignFormatsPass
from accc.passes.nn.calibration import calibrate, recorded
from accc.passes.nn.fuse import FusePass
from accc.passes.nn.quantize.activations import (
    fitted,
    moved_operands,
    needs_floats,
    never_negative,
    scale_groups,
)
from accc.passes.nn.quantize.arithmetic import Port, float_body
from accc.passes.nn.quantize.constants import WeightFormat, by_channel
from accc.passes.nn.quantize.fold import FoldQuantisationPass
from accc.passes.nn.quantize.outliers import move_outliers
from accc.passes.nn.quantize.products import is_weighted
from accc.passes.nn.quantize.rewrite import CodeRewriter, recorded_formats
from accc.runtime.formats import FLOAT8, Array
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import Body
from accc.targets.numerics import AUTO, NodeFormats

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizeProductsPass(ModulePass):
    """As `nn-quantize`, for the products with weights alone. Other tensors are stored in `rest`.

    `format` is int8 or float8_e4m3fn. An activation is quantised by the op that computes it, with
    scales from the data file `calibrate`. Epilogues compute in float32.
    """

    name = "nn-quantize-products"
    format: str = "int8"
    calibrate: str | None = None
    rest: str = "float16"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.format not in ("int8", FLOAT8):
            raise PassFailedException(f"expected int8 or {FLOAT8}, not {self.format}")
        if self.calibrate is None and recorded(op, "formats") is None:
            raise PassFailedException(
                "quantising takes its scales from data; give --calibrate DATA.npz, or use "
                f"precision={self.rest}, which a model that is already quantised needs"
            )
        weights = weights_of(ctx, op)
        defaults = {"weights": self.format, "activations": self.format, "accumulator": AUTO}
        formats = NodeFormats(defaults)
        moved = move_outliers(op, weights, formats, self.calibrate, by_channel)
        chosen = recorded_formats(op, lambda: self._chosen(op, weights, moved.wide))
        products = [each for each in tensor_ops(op) if is_weighted(each)]
        if spared := [each for each in products if each.operands[0] not in chosen]:
            _LOG.info(
                f"{len(spared)} of {len(products)} products, first {program.describe(spared[0])}, "
                f"stay in {self.rest}: eight bits would lose too much of their inputs"
            )
        _ProductRewriter(op, weights, formats, chosen, moved.smoothed).run()
        program.erase_unused(block := program.main_block(op))
        for each in block.ops:
            each.attributes.pop(program.CONVERSION, None)
        for step in (FusePass(), FoldQuantisationPass(), AssignFormatsPass(self.rest)):
            step.apply(ctx, op)

    def _chosen(
        self, module: ModuleOp, weights: Weights, wide: Collection[SSAValue]
    ) -> Mapping[SSAValue, Spec]:
        groups = [
            group
            for group in scale_groups(module)
            if not any(x in wide for x in group)
            and (any(map(_is_factor, group)) or (self.format == "int8" and _is_shortcut(group)))
        ]
        seen = calibrate(module, weights, self.calibrate, {x for group in groups for x in group})
        spec, unsigned = Spec.parse(self.format), never_negative(module, weights)
        chosen: dict[SSAValue, Spec] = {}
        for group in (group for group in groups if not needs_floats(group, seen)):
            chosen |= dict.fromkeys(group, fitted(spec, group, seen, unsigned.issuperset(group)))
        return chosen


def _is_factor(x: SSAValue) -> bool:
    return any(use.index == 0 and is_weighted(use.operation) for use in x.uses)


def _is_shortcut(group: Sequence[SSAValue]) -> bool:
    """A convolution's result that only joins the epilogue of another, as a ResNet's do."""
    x, *others = group
    added = all(isinstance(use.operation, nn.ConvOp) and use.index > 1 for use in x.uses)
    return isinstance(x.owner, nn.ConvOp) and added and not others


class _ProductRewriter(CodeRewriter):
    """Tensors without a chosen format, and all constants but the products' weights, stay floats."""

    _CLEARS_NAN = False

    def _keeps_floats(self, op: nn.TensorOp) -> bool:
        if moved_operands(op):
            return op.result not in self._chosen
        coded = any(x in self._chosen for x in (*op.operands, op.result))
        return not (coded and isinstance(op, nn.ElementwiseOp | nn.AccumulatingOp))

    def _sums_codes(self, op: nn.AccumulatingOp) -> bool:
        reduces = op.plain_attributes.get("function", "mul") != "mul"
        return op.operands[0] in self._chosen and (reduces or is_weighted(op))

    def _weight_format(self, spec: Spec, w: Array, axis: int | None) -> WeightFormat:
        return super()._weight_format(spec, w, axis) if axis is None else by_channel(spec, w, axis)

    def _body(
        self, op: nn.TensorOp, body: Body, lead: Sequence[Port], operands: Sequence[SSAValue]
    ) -> tuple[list[SSAValue], Body]:
        coded = self._codes.keys() - self._plain.keys()
        values = [self._codes[x] if x in coded else self._decoded(x) for x in operands]
        ports = [Port.of(self._chosen[x]) if x in coded else Port(format_of(x)) for x in operands]
        result = self._chosen.get(op.result)
        return values, float_body(body, [*lead, *ports], result, self._CLEARS_NAN)
