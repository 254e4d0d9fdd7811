"""Chooses the format and the scale of each tensor that a function computes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.evaluation import input_specs, tensor_ops
from accc.dialects.nn.masks import MASK, feeds_softmax
from accc.dialects.weights import Weights
from accc.passes.nn.quantize.interiors import interiors, unnormalised
from accc.runtime.formats import FLOATS, parse_number
from accc.runtime.numbers import limits
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import Body
from accc.targets.distribution import Distribution
from accc.targets.numerics import NodeFormats

# Before a softmax a mask may saturate, as long as the range reaches this, where its exponential
# still vanishes. Anywhere else, a tensor with a mask stays in float32.
_MASKED_RANGE = 16.0
_INFINITE = 1e38
_FLOAT32, _FLOAT16 = Spec("float32", 32), Spec("float16", 16)
_WIDE_BITS = 16
# Rounding errors average out in the next sum, and clipping errors add up. So where steps are fine
# already, they count as this many times finer.
_CLIPPING_COST = 4
# float16 serves a tensor whose largest value lies in this range, clear of both its ends.
_HALF_RANGE = 2.0**-4, 2.0**13
# Normal values of up to 5 deviations get steps of 0.04 deviations.
_COARSE = 0.1


def moved_operands(op: nn.TensorOp) -> Sequence[SSAValue]:
    """The operands whose elements `op` only picks or moves, so that it can keep their codes."""
    if isinstance(op, nn.ReshapeOp | nn.TransposeOp | nn.SliceOp | nn.PadOp | nn.ConcatOp):
        return op.operands
    picks = op.plain_attributes.get("function") in ("max", "min") and not op.regions
    return op.operands[:1] if picks or isinstance(op, nn.GatherOp) else ()


def names_of(module: ModuleOp) -> dict[SSAValue, list[str]]:
    """The inputs and results in order, each with the names by which a formats file knows it."""
    arguments = zip(program.main_block(module).args, input_specs(module), strict=True)
    names: dict[SSAValue, list[str]] = {x: [spec.name] for x, spec in arguments}
    return names | {op.result: program.node_names(op) for op in tensor_ops(module)}


def scale_groups(module: ModuleOp) -> list[list[SSAValue]]:
    """Float tensors that share a format, because the accelerator moves one into the other."""
    groups = {x: [x] for x in names_of(module) if format_of(x) in FLOATS}
    for op in tensor_ops(module):
        if op.result in groups and program.HOST not in op.attributes:
            for x in moved_operands(op):
                ours, theirs = groups[op.result], groups.get(x)
                if theirs is not None and theirs is not ours:
                    theirs += ours
                    groups.update(dict.fromkeys(ours, theirs))
    return list({id(group): group for group in groups.values()}.values())


def choose_formats(
    module: ModuleOp,
    weights: Weights,
    formats: NodeFormats,
    seen: Callable[[], Mapping[SSAValue, Distribution]],
    wide: Collection[SSAValue] = (),
) -> dict[SSAValue, Spec]:
    """Where tensors that share a format ask for different ones, they get the widest.

    Unless its node has a format, a tensor that is `wide`, or inside a norm or a softmax, gets 16
    bits or more. `seen` is called only if some scale is open.
    """
    names, unsigned = names_of(module), never_negative(module, weights)
    inside, sums = interiors(module), unnormalised(module)
    results = {name: x for x in names if x not in sums for name in names[x]}
    chosen: dict[SSAValue, Spec] = {}
    for group in scale_groups(module):
        own = ([n for n in names[x] if x not in inside or results.get(n) is x] for x in group)
        asked = [text for each in own if (text := formats.given(each, "activations"))]
        spec = max(map(Spec.parse, asked or [formats.default["activations"]]), key=_width)
        if spec.is_open and needs_floats(group, seen()):
            spec = _FLOAT32
        elif spec.is_open and not asked and not inside.isdisjoint(group):
            spec = _interior_format(group, seen())
        elif spec.is_open:
            widens = any(x in wide or _hides_rows(spec, seen()[x]) for x in group) and not asked
            spec = replace(spec, bits=_WIDE_BITS) if widens else spec
        if spec.is_open:
            spec = fitted(spec, group, seen(), unsigned.issuperset(group))
        chosen.update(dict.fromkeys(group, spec))
    return chosen


def _interior_format(group: Sequence[SSAValue], seen: Mapping[SSAValue, Distribution]) -> Spec:
    """Scores need an even step, and the rest a float. Statistics are too few to matter."""
    if any(map(feeds_softmax, group)):
        return Spec("int", _WIDE_BITS)
    largest = max(seen[x].largest for x in group)
    statistic = all(1 in shape_of(x)[-1:] for x in group)
    return _FLOAT32 if statistic or not _HALF_RANGE[0] <= largest <= _HALF_RANGE[1] else _FLOAT16


def _hides_rows(spec: Spec, output: Distribution) -> bool:
    """Whether a step is coarse beside what tells an output's entries apart, as with logits."""
    step = output.largest / limits(spec.bits)[1]
    return bool(spec.bits == 8 and output.spreads and step > _COARSE * np.median(output.spreads))


def needs_floats(group: Sequence[SSAValue], seen: Mapping[SSAValue, Distribution]) -> bool:
    """A pool's infinite border does not count, unless it gets out of the group."""

    def leaves(x: SSAValue) -> bool:
        users = (use.operation for use in x.uses)
        return any(not isinstance(op, nn.TensorOp) or x not in moved_operands(op) for op in users)

    if any(map(feeds_softmax, group)):
        return False
    own = [
        x
        for x in group
        if leaves(x) or not (isinstance(x.owner, nn.TensorOp) and _only_moves(x.owner))
    ]
    values = sum((seen[x] for x in own), Distribution())
    returned = any(use.operation.name == "func.return" for x in group for use in x.uses)
    return values.has_mask or (returned and values.largest >= _INFINITE)


def _width(spec: Spec) -> int:
    return spec.bits


def fitted(
    spec: Spec, group: Sequence[SSAValue], seen: Mapping[SSAValue, Distribution], unsigned: bool
) -> Spec:
    """`spec` with the scale that suits a group. `int` spends no bit on a constant sign."""
    if spec.family == "int" and unsigned:
        spec = replace(spec, family="uint")
    sources = [x for x in group if not (isinstance(x.owner, nn.TensorOp) and _only_moves(x.owner))]
    if "int" in spec.family and spec.bits >= 8 and sources and all(map(_holds_bytes, sources)):
        return replace(spec, parameter=1.0)
    everything = sum((seen[x] for x in sources or group), Distribution())
    values = without_mask(everything, group)
    least = 0.0 if values is everything else _MASKED_RANGE
    # Clipping the outputs would tie the very classes that score highest.
    returned = any(use.operation.name == "func.return" for x in group for use in x.uses)
    whole = returned or spec.is_float  # a float's steps do not shrink with its range
    levels = limits(spec.bits, spec.signed)[1] * (_CLIPPING_COST if spec.bits >= 8 else 1)
    largest = values.largest if whole else values.clip(levels)
    return spec.covering(max(min(largest * values.headroom, 3e38), least))


def without_mask(values: Distribution, group: Sequence[SSAValue]) -> Distribution:
    masked = values.largest > MASK and any(map(feeds_softmax, group))
    return values.below(MASK) if masked else values


def _only_moves(op: nn.TensorOp) -> bool:
    """Whether every value of the result is also one of another tensor of its group."""
    operands = moved_operands(op)
    if not operands or program.HOST in op.attributes:
        return False
    if isinstance(op, nn.PadOp):  # an infinite border saturates
        return abs(parse_number(op.fill.data)) in (0, np.inf)
    return not any(isinstance(x.owner, nn.WeightOp) for x in operands)


def _holds_bytes(x: SSAValue) -> bool:
    """Whether `x` is a float copy of bytes, such as an image, which can keep their values."""
    if not isinstance(x.owner, nn.ElementwiseOp):
        return False
    body = x.owner.full_body
    return body.arguments in (("uint8",), ("int8",), ("bool",)) and all(
        step.function == "cast" and step.format in FLOATS for step in body.steps
    )


def never_negative(module: ModuleOp, weights: Weights) -> set[SSAValue]:
    """The tensors that no input can make negative."""
    found: set[SSAValue] = set()

    def known(x: SSAValue) -> bool:
        array = weights.constant(x)
        return x in found if array is None else bool((array >= 0).all())

    for op in tensor_ops(module):
        if isinstance(op, nn.ElementwiseOp):
            holds = _body_never_negative(op.full_body, [known(x) for x in op.inputs])
        elif isinstance(op, nn.AccumulatingOp):
            signs = [all(map(known, op.main_operands)), *map(known, op.epilogue_operands)]
            holds = _body_never_negative(op.full_epilogue, signs)
        elif isinstance(op, nn.PadOp):
            holds = known(op.input) and parse_number(op.fill.data) >= 0
        else:
            operands = moved_operands(op)
            holds = all(map(known, operands)) if operands else op.kind == "softmax"
        if holds:
            found.add(op.result)
    return found


def _body_never_negative(body: Body, arguments: Sequence[bool]) -> bool:
    def unsigned(format: str) -> bool:
        return format == "bool" or format.startswith("uint")

    known = [sign or unsigned(f) for sign, f in zip(arguments, body.arguments, strict=True)]
    for step in body.steps:
        signs = [known[i] for i in step.operands]
        match step.function:
            case _ if unsigned(step.format):
                holds = True
            case "literal":
                holds = parse_number(step.literal) >= 0
            case _ if step.format not in FLOATS:  # integers wrap
                holds = False
            case "exp" | "sqrt" | "abs":
                holds = True
            case "max":
                holds = any(signs)
            case "select":
                holds = all(signs[1:])
            case "mul":
                holds = all(signs) or len(set(step.operands)) == 1
            case "add" | "div" | "min" | "cast" | "tanh" | "erf" | "floor" | "ceil" | "round":
                holds = all(signs)
            case _:
                holds = False
        known.append(holds)
    return known[-1]
