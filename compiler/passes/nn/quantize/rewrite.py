"""nn-quantize"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import NumberAttr, element_type, format_of, shape_of, tensor_type
from accc.dialects.nn.builder import MAX_OPERANDS
from accc.dialects.nn.evaluation import tensor_ops
from accc.dialects.nn.narrow import insert_narrow
from accc.dialects.nn.scalar import to_region
from accc.dialects.weights import Weights, weights_of
from accc.passes.nn.calibration import calibrate, recorded
from accc.passes.nn.quantize.activations import choose_formats, moved_operands, names_of
from accc.passes.nn.quantize.arithmetic import Port, float_body, integer_body
from accc.passes.nn.quantize.constants import (
    WeightFormat,
    added_format,
    channel_axis,
    is_vector,
    weight_format,
)
from accc.passes.nn.quantize.interiors import unnormalised
from accc.passes.nn.quantize.narrowing import narrowed
from accc.passes.nn.quantize.outliers import move_outliers
from accc.passes.nn.quantize.products import is_weighted
from accc.runtime.errors import suggestion
from accc.runtime.formats import FLOATS, Array, parse_number
from accc.runtime.narrow import NarrowWeights
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import Body, BodyBuilder, Step
from accc.targets.numerics import AUTO, NodeFormats, node_formats

_LOG = logging.getLogger(__name__)

_PACKED_BITS = 4
_BIAS = Spec("fixed", 32)
_FLOAT32 = Spec("float32", 32)


@dataclass(frozen=True)
class QuantizePass(ModulePass):
    """Store float tensors as integers with scales, and compute on those integers.

    The insides of norms and softmaxes stay wide, and outliers move into the weights. Scales come
    from the data file `calibrate`, or else from seeded inputs. `formats` has entries
    `NODE.ROLE=FORMAT`. The function keeps its signature: conversions stand at its boundary,
    and around the host's ops. Weights of up to four bits are packed. With `calibrate` they get
    a scale for each `block` of channels, as in `nn-narrow-weights`, and are widened to int8.
    """

    name = "nn-quantize"
    format: str = "int8"
    accumulator: str = AUTO
    formats: tuple[str, ...] = ()
    calibrate: str | None = None
    block: int = 32

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        try:
            formats = node_formats(vars(self))
        except ValueError as error:
            raise PassFailedException(str(error)) from None
        weights = weights_of(ctx, op)
        known = {name for names in names_of(op).values() for name in names}
        for name in (name for name in formats.nodes if name not in known):
            raise PassFailedException(
                f"the formats name {name!r}, which is no input or node that the program computes; "
                + suggestion(name, known)
            )
        moved = move_outliers(op, weights, formats, self.calibrate)
        seen = cache(lambda: calibrate(op, weights, self.calibrate))
        chosen = recorded_formats(
            op, lambda: choose_formats(op, weights, formats, seen, moved.wide)
        )
        rescaled = {*moved.smoothed, *unnormalised(op).values()}  # and so unlike their nodes'
        rewriter = CodeRewriter(op, weights, formats, chosen, rescaled)
        if self.calibrate is not None:
            bits = {each: n for each in tensor_ops(op) if (n := _block_bits(each, formats))}
            rewriter.in_blocks = narrowed(op, weights, bits, self.block, self.calibrate)
        rewriter.run()
        if wrapping := rewriter.wrapping:
            _LOG.warning(
                f"the sums of {len(wrapping)} layers, first {wrapping[0]}, can wrap around in "
                "their accumulators, which spoils the results; `accc eval --diagnose` counts them"
            )
        program.erase_unused(program.main_block(op))


def _block_bits(op: nn.TensorOp, formats: NodeFormats) -> int:
    """The bits of weights that get blocks, or 0. Their sums need the room of int8 weights'."""
    weights, sums = (
        formats.given(program.node_names(op), role) or formats.default[role]
        for role in ("weights", "accumulator")
    )
    bits = Spec.parse(weights).bits
    plain = weights == f"int{bits}" and sums in (AUTO, "int32", "int64", *FLOATS)
    return bits if plain and bits <= _PACKED_BITS and is_weighted(op) else 0


def recorded_formats(
    module: ModuleOp, choose: Callable[[], Mapping[SSAValue, Spec]]
) -> Mapping[SSAValue, Spec]:
    """The formats that the module records, or else the chosen ones, which it then records."""
    floats = [x for x in names_of(module) if format_of(x) in FLOATS]
    if (texts := recorded(module, "formats")) is None:
        chosen = choose()
        texts = [str(chosen.get(x, "")) for x in floats]
        program.extend_note(module, program.CALIBRATION, formats=texts)
        return chosen
    if len(texts) != len(floats):
        raise PassFailedException(f"there are {len(texts)} formats for {len(floats)} tensors")
    return {x: Spec.parse(text) for x, text in zip(floats, texts, strict=True) if text}


class CodeRewriter:
    """Builds the new ops before the old ones, which stay for `erase_unused`.

    An old tensor may have two new ones: its codes, and its own values where the host has those.
    """

    _CLEARS_NAN = True

    def __init__(
        self,
        module: ModuleOp,
        weights: Weights,
        formats: NodeFormats,
        chosen: Mapping[SSAValue, Spec],
        smoothed: Collection[SSAValue],
    ) -> None:
        self._smoothed = smoothed
        self._module, self._weights, self._formats, self._chosen = module, weights, formats, chosen
        self._numbers = {x: i for i, x in enumerate(names_of(module))}
        self._plain: dict[SSAValue, SSAValue] = {x: x for x in program.main_block(module).args}
        self._codes: dict[SSAValue, SSAValue] = {}
        self._constants: dict[tuple[SSAValue, Spec, int | None], tuple[SSAValue, WeightFormat]] = {}
        self._at: Operation = module
        self.wrapping: list[str] = []
        self.in_blocks: Mapping[nn.TensorOp, NarrowWeights] = {}
        self._narrow: dict[SSAValue, SSAValue] = {}

    def run(self) -> None:
        for op in tensor_ops(self._module):
            self._at = op
            free = isinstance(op, nn.ReshapeOp) and op.input not in self._codes
            if free or self._keeps_floats(op):
                operands = [self._decoded(x) for x in op.operands]
                new = op.rebuilt(operands, format_of(op.result), op.scalar_body)
                self._plain[op.result] = self._insert(new)
                continue
            new, notes = self._move(op) if moved_operands(op) else self._compute(op)
            (self._codes if op.result in self._chosen else self._plain)[op.result] = self._insert(
                new
            )
            self._note(new, op.result, notes)
        last = program.main_block(self._module).last_op
        assert last is not None
        self._at = last
        last.operands = [self._decoded(x) for x in last.operands]

    def _keeps_floats(self, op: nn.TensorOp) -> bool:
        touched = any(format_of(x) in FLOATS for x in (*op.operands, op.result))
        return program.HOST in op.attributes or not touched

    def _sums_codes(self, op: nn.AccumulatingOp) -> bool:
        return format_of(op.operands[0]) in FLOATS  # or else the model has its own integers here

    def _weight_format(self, spec: Spec, w: Array, axis: int | None) -> WeightFormat:
        return weight_format(spec, w, axis)

    def _insert(self, op: nn.TensorOp | nn.WeightOp) -> SSAValue:
        Rewriter.insert_op(op, InsertPoint.before(self._at))
        return op.result

    def _note(self, op: Operation, old: SSAValue, notes: Mapping[str, str]) -> None:
        output = {"output": str(self._chosen[old])} if old in self._chosen else {}
        described: dict[str, object] = {**notes, **output, "tensor": self._numbers[old]}
        described |= {"smoothed": True} if old in self._smoothed else {}
        op.attributes[program.FORMATS] = program.to_attribute(described)

    def _convert(self, x: SSAValue, body: Body, spec: Spec) -> nn.ElementwiseOp:
        types = [tensor_type(shape_of(x), body.result)]
        op = nn.ElementwiseOp.make(types, [to_region(body)], inputs=[x])
        op.attributes[program.CONVERSION] = StringAttr(spec.holder)
        self._insert(op)
        return op

    def _decoded(self, x: SSAValue) -> SSAValue:
        if x not in self._plain and x in self._codes:
            spec, codes = self._chosen[x], self._codes[x]
            body = float_body(Body((format_of(x),)), [Port.of(spec)], None)
            self._plain[x] = self._convert(codes, body, spec).result if body.steps else codes
        return self._plain.get(x, x)

    def _encoded(self, x: SSAValue) -> SSAValue:
        if x not in self._codes:
            spec, format = self._chosen[x], format_of(x)
            self._codes[x] = self._plain[x]
            if spec.holder != format:
                body = float_body(Body((format,)), [Port(format)], spec, self._CLEARS_NAN)
                op = self._convert(self._plain[x], body, spec)
                self._note(op, x, {})
                self._codes[x] = op.result
        return self._codes[x]

    def _constant(
        self, x: SSAValue, spec: Spec, axis: int | None = None
    ) -> tuple[SSAValue, WeightFormat]:
        if (x, spec, axis) not in self._constants:
            w = self._array(x)
            format = self._weight_format(spec, w, axis)
            stored = self._insert(self._weights.add(format.encode(w)))
            self._constants[x, spec, axis] = stored, format
        return self._constants[x, spec, axis]

    def _in_blocks(self, op: nn.TensorOp, axis: int | None) -> tuple[SSAValue, WeightFormat]:
        """Weights in blocks, as the int8 codes that they are widened to."""
        blocks = self.in_blocks[op]
        format = self._weight_format(Spec("int", 8), blocks.values(), axis)
        steps = format.spec.step * (1.0 if format.multipliers is None else format.multipliers)
        blocks = replace(blocks, scales=(blocks.scales / steps).astype(np.float16))
        codes = self._insert(self._weights.add(blocks.values("int8")))
        self._narrow[codes] = insert_narrow(blocks, "int8", self._weights, self._at)
        return codes, format

    def _packed(self, codes: SSAValue, spec: Spec) -> SSAValue:
        if codes not in self._narrow and spec.is_integer and spec.bits <= _PACKED_BITS:
            stored = NarrowWeights.of_integers(self._array(codes), spec.bits, spec.signed)
            self._narrow[codes] = insert_narrow(stored, spec.holder, self._weights, self._at)
        return self._narrow.get(codes, codes)

    def _array(self, x: SSAValue) -> Array:
        assert isinstance(x.owner, nn.WeightOp)
        return self._weights.of(x.owner)

    def _setting(self, op: nn.TensorOp, role: str) -> str:
        return self._formats.given(program.node_names(op), role) or self._formats.default[role]

    def _move(self, op: nn.TensorOp) -> tuple[nn.TensorOp, dict[str, str]]:
        spec = self._chosen[op.result]

        def operand(x: SSAValue) -> SSAValue:
            if format_of(x) not in FLOATS:
                return self._decoded(x)
            return self._encoded(x) if x in self._chosen else self._constant(x, spec)[0]

        new = op.rebuilt([*map(operand, op.operands)], spec.holder, None)
        if isinstance(op, nn.PadOp):
            fill = WeightFormat(spec).encode(np.asarray(parse_number(op.fill.data), np.float64))
            new.properties["fill"] = NumberAttr(Step.constant(fill.item(), spec.holder).literal)
        elif isinstance(op, nn.AccumulatingOp):
            new.properties["accumulator"] = element_type(spec.holder)
        return new, {}

    def _compute(self, op: nn.TensorOp) -> tuple[nn.TensorOp, dict[str, str]]:
        if isinstance(op, nn.ElementwiseOp):
            epilogue_operands, body = self._body(op, op.full_body, [], op.inputs)
            return op.rebuilt(epilogue_operands, body.result, body), {}
        if not isinstance(op, nn.AccumulatingOp):
            raise PassFailedException(f"in {program.describe(op)}: {op.name} has no integer form")
        if not self._sums_codes(op):
            lead = [Port(format_of(op.accumulator))]
            epilogue_operands, body = self._body(op, op.full_epilogue, lead, op.epilogue_operands)
            main = [self._decoded(x) for x in op.main_operands]
            return op.rebuilt([*main, *epilogue_operands], body.result, body), {}

        asked, notes = self._setting(op, "accumulator"), {}
        # Sums of eight bits serve to compare traffic, which a vector of scales would add to.
        by_channel = asked != "int8" and len(op.epilogue_operands) + 2 <= MAX_OPERANDS
        main, formats = [], []
        for i, x in enumerate(op.main_operands):
            if x in self._chosen:
                stored, format = self._encoded(x), WeightFormat(self._chosen[x])
            elif i == 1 and op in self.in_blocks:
                stored, format = self._in_blocks(op, channel_axis(op, i) if by_channel else None)
                notes["weights"] = self._setting(op, "weights")
            else:
                spec = Spec.parse(self._setting(op, "weights"))
                stored, format = self._constant(
                    x, spec, channel_axis(op, i) if by_channel else None
                )
                notes["weights"] = str(format.spec if format.multipliers is None else spec)
            main.append(stored)
            formats.append(format)
        total, notes["accumulator"] = self._accumulator(op, asked, main, formats)
        lead, body = [total], op.full_epilogue
        if (multipliers := formats[-1].multipliers) is not None:
            rank, axis = len(shape_of(op.result)), 1 if isinstance(op, nn.ConvOp) else -1
            shape = [-1 if i == axis % rank else 1 for i in range(rank)]
            main.append(self._insert(self._weights.add(multipliers.reshape(shape))))
            lead, body = [total, Port(multipliers.dtype.name, bound=255)], _scaled_first(body)
        epilogue_operands, body = self._body(op, body, lead, op.epilogue_operands)
        accumulator = element_type(total.holder)
        new = op.rebuilt([*main, *epilogue_operands], body.result, body, accumulator=accumulator)
        constant = isinstance(op.main_operands[-1].owner, nn.WeightOp)
        if constant and isinstance(new, nn.ConvOp | nn.MatmulOp):
            new.operands[1] = self._packed(new.operands[1], formats[-1].spec)
        return new, notes

    def _accumulator(
        self,
        op: nn.AccumulatingOp,
        asked: str,
        operands: Sequence[SSAValue],
        formats: Sequence[WeightFormat],
    ) -> tuple[Port, str]:
        """Where the sum is, and the name of its format."""
        ports = [Port.of(format.spec) for format in formats]
        function = op.plain_attributes.get("function", "add")
        if function in ("max", "min"):
            return ports[0], ports[0].holder
        step, name = prod(port.step for port in ports), program.describe(op)
        floats = any(format.spec.is_float for format in formats)
        if function == "mul" and not floats:
            raise PassFailedException(
                f"in {name}: a product over an axis has no integer form; give its input the "
                "activations float32 in a formats file"
            )
        if asked in FLOATS or floats:
            if self._formats.given(program.node_names(op), "accumulator") not in (
                *FLOATS,
                AUTO,
                None,
            ):
                raise PassFailedException(f"in {name}: floats cannot be summed in {asked}")
            asked = asked if asked in FLOATS else "float32"
            return Port(asked, step), asked
        bound = terms(op) * prod(port.bound for port in ports)
        w, axis = self._weights.constant(operands[-1]), channel_axis(op, len(operands) - 1)
        if w is not None and axis is not None:
            summed = tuple(range(1, w.ndim)) if axis == 0 else -2
            bound = ports[0].bound * float(np.abs(w.astype(np.int32)).sum(summed).max())
        if asked == AUTO:
            asked = "int32" if bound < 2**31 else "int64"
        spec = Spec.parse(asked)
        if bound < 2 ** (spec.bits - 1):
            return Port(spec.holder, step, max(bound, 1)), asked
        if not self._formats.given(program.node_names(op), "accumulator"):  # else it is meant
            self.wrapping.append(name)
        odd = None if asked == spec.holder else spec.bits
        return Port(spec.holder, step, 2.0 ** (spec.bits - 1), odd), asked

    def _body(
        self, op: nn.TensorOp, body: Body, lead: Sequence[Port], operands: Sequence[SSAValue]
    ) -> tuple[list[SSAValue], Body]:
        """The operands and the body in their new formats: all integers, if that can be done."""
        result = self._chosen.get(op.result)
        own = Spec.parse(self._setting(op, "weights"))
        coded = (self._chosen[x] for x in operands if x in self._chosen)
        step = max((x.step for x in coded if x.is_integer), default=0) if _only_adds(body) else 0

        def taken(vectors: Spec) -> tuple[list[SSAValue], list[Port]]:
            values, ports = [], list(lead)
            for x in operands:
                if format_of(x) not in FLOATS:
                    value, port = self._decoded(x), Port(format_of(x))
                elif x in self._chosen:
                    value, port = self._encoded(x), Port.of(self._chosen[x])
                else:
                    w, spec = self._array(x), own
                    if not np.isfinite(w).all():
                        spec = _FLOAT32
                    elif is_vector(w):
                        spec = vectors
                    elif result and result.bits > own.bits and not own.is_float:
                        spec = added_format(w, own, result, step)
                    value, format = self._constant(x, spec)
                    port = Port.of(format.spec)
                values.append(value)
                ports.append(port)
            return values, ports

        values, ports = taken(_BIAS)
        if (exact := integer_body(body, ports, result)) is not None:
            return values, exact
        values, ports = taken(own if own.is_float else _FLOAT32)
        return values, float_body(body, ports, result)


def terms(op: nn.AccumulatingOp) -> int:
    """How many values one sum adds up."""
    results = prod(shape_of(op.result))
    if isinstance(op, nn.PoolOp):
        return prod(op.window.data)
    return (op.macs or prod(shape_of(op.operands[0]))) // results


def _only_adds(body: Body) -> bool:
    return all(step.function in ("add", "sub") for step in body.steps)


def _scaled_first(body: Body) -> Body:
    """`body` with a second argument, by which it first multiplies the first."""
    builder = BodyBuilder((body.arguments[0], *body.arguments))
    rest = range(2, len(body.arguments) + 1)
    return builder.finish(builder.inline(body, [builder.apply("mul", 0, 1), *rest]))
