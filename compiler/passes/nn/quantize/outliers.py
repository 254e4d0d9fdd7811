"""Moves the outliers of the products' inputs into their weights, or spares those inputs.

The float function keeps its meaning: what changes is the tensor that will be rounded. Only the
biases of convolutions move, by the mean error that rounding their weights will bring.
"""

import base64
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import MAX_OPERANDS, NnBuilder, Value
from accc.dialects.nn.evaluation import tensor_ops
from accc.dialects.nn.expression import Scalar, call
from accc.dialects.weights import Weights, content_key
from accc.passes.nn.calibration import Runs, recorded
from accc.passes.nn.quantize.activations import moved_operands, names_of, scale_groups
from accc.passes.nn.quantize.affine import refold
from accc.passes.nn.quantize.constants import WeightFormat, is_vector, weight_format
from accc.passes.nn.quantize.interiors import interiors
from accc.passes.nn.quantize.products import Factor, by_group, is_weighted, scaled_inputs
from accc.passes.nn.quantize.smoothing import Channels, Smoothing, Trial, trials
from accc.runtime.formats import Array, converted
from accc.runtime.numbers.spec import Spec
from accc.runtime.scalar import Body, BodyBuilder
from accc.targets.numerics import NodeFormats

# Of the samples that the scales come from.
_SHARE = 0.4
# Constants cost an epilogue time, so fewer are preferred up to this many times the least error,
# or up to this error.
_TOLERATED, _NEGLIGIBLE = 1.25, 0.02
# Beyond these relative errors, at eight bits: other consumers keep the tensor as it was, and the
# products get a copy; and not even the products get it narrow.
_COPIED, _SPARED = 0.04, 0.12
# A scale, a shift and the multipliers of the weights' channels may join an epilogue's operands.
_ROOM = 3


@dataclass(frozen=True, eq=False)
class Plan:
    """What is done about a `Factor`. With `copied`, only its products see the change.

    With the `means` of its channels, the products' biases are corrected.
    """

    smoothing: Smoothing | None = None
    copied: bool = False
    spared: bool = False
    means: Array | None = None

    def to_note(self) -> dict[str, Any]:
        note: dict[str, Any] = {"copied": self.copied, "spared": self.spared}
        if each := self.smoothing:
            note |= {"unsigned": each.unsigned, "channels": _text([each.scales, each.shifts])}
        return note if self.means is None else note | {"means": _text(self.means)}

    @staticmethod
    def from_note(note: Mapping[str, Any]) -> "Plan":
        smoothing = None
        if "channels" in note:
            scales, shifts = _numbers(note["channels"]).reshape(2, -1)
            smoothing = Smoothing(scales, shifts, note["unsigned"])
        means = _numbers(note["means"]) if "means" in note else None
        return Plan(smoothing, note["copied"], note["spared"], means)


def _text(numbers: npt.ArrayLike) -> str:
    return base64.b64encode(np.asarray(numbers, "<f4").tobytes()).decode()


def _numbers(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f4")


@dataclass
class Moved:
    """The tensors that must stay `wide`, and those that are `smoothed`."""

    wide: set[SSAValue] = field(default_factory=set)
    smoothed: set[SSAValue] = field(default_factory=set)


def move_outliers(
    module: ModuleOp,
    weights: Weights,
    formats: NodeFormats,
    data: str | os.PathLike[str] | None,
    format_of_weights: Callable[[Spec, Array, int], WeightFormat] = weight_format,
) -> Moved:
    """Decides from `data`, or repeats what the module records. With neither, it does nothing."""
    products = [op for op in tensor_ops(module) if is_weighted(op)]
    factors = list(dict.fromkeys(map(Factor.of, products)))
    if (notes := recorded(module, "outliers")) is not None:
        plans = list(map(Plan.from_note, notes))
        if len(plans) != len(factors):
            raise PassFailedException(
                f"{len(plans)} activations were calibrated, not {len(factors)}"
            )
    elif data is None or recorded(module, "formats") is not None:
        return Moved()
    else:
        plans = _Planner(module, weights, formats).plans(factors, data)
        notes = [plan.to_note() for plan in plans]
        if any(note != Plan().to_note() for note in notes):
            program.extend_note(module, program.CALIBRATION, outliers=notes)
    mover = _Mover(weights)
    for factor, plan in zip(factors, plans, strict=True):
        moved = mover.apply(factor, plan)
        for op in moved.products if plan.means is not None else ():
            spec = Spec.parse(formats.default["weights"])
            mover.correct_bias(
                op, plan, format_of_weights(spec, _array(weights, op.operands[1]), 0)
            )
    program.erase_unused(program.main_block(module))
    return Moved(*({*map(mover.current, each)} for each in (mover.wide, mover.smoothed)))


def _takes_constants(op: object) -> bool:
    if not isinstance(op, nn.ElementwiseOp | nn.AccumulatingOp) or program.HOST in op.attributes:
        return False
    room = len(op.operands) + _ROOM <= MAX_OPERANDS
    return room and not moved_operands(op)


def _computes_with(op: Operation, position: int) -> bool:
    """Whether an operand goes straight into a scalar body."""
    main = op.MAIN_OPERANDS if isinstance(op, nn.AccumulatingOp) else 0
    return _takes_constants(op) and position >= main


class _Surroundings(NamedTuple):
    """Whether the products can undo `shifts`, and the activation can be scaled `in_place`.

    It is `shared` if other ops read its codes, and one of those may be such that it `needs_floats`.
    """

    shifts: bool
    shared: bool
    needs_floats: bool
    in_place: bool


class _Planner:
    def __init__(self, module: ModuleOp, weights: Weights, formats: NodeFormats) -> None:
        self._module, self._weights, self._formats = module, weights, formats
        self._groups = {x: group for group in scale_groups(module) for x in group}
        self._names, self._interiors = names_of(module), interiors(module)
        self._specs = tuple(Spec.parse(formats.default[x]) for x in ("activations", "weights"))

    def plans(self, factors: Sequence[Factor], data: str | os.PathLike[str]) -> list[Plan]:
        keys, turns = dict[Factor, object](), Counter[object]()
        for factor in filter(self._is_free, factors):
            turns[key := self._key(factor)] += 1
            keys[factor] = key, turns[key]
        known = self._weights.calibrated
        if seen := [factor for factor, key in keys.items() if key not in known]:
            for factor, channels in self._observed(seen, data).items():
                with np.errstate(all="ignore"):
                    plan = self._plan(factor, channels)
                # Narrower weights have a rounding of their own.
                fits = factor.axis == 1 and self._specs[1].bits == 8 and not plan.spared
                if fits and np.isfinite(means := channels.means).all():
                    plan = replace(plan, means=means)
                known[keys[factor]] = plan
        return [known[keys[factor]] if factor in keys else Plan() for factor in factors]

    def _key(self, factor: Factor) -> object:
        """What a plan depends on, apart from the data."""
        arrays = (by_group(op, _array(self._weights, op.operands[1])) for op in factor.products)
        return frozenset(map(content_key, arrays)), self._surroundings(factor)

    def _observed(
        self, factors: Sequence[Factor], data: str | os.PathLike[str]
    ) -> dict[Factor, Channels]:
        runs = Runs(self._module, self._weights, data, _SHARE)
        seen = {factor: Channels(len(runs.feeds)) for factor in factors}
        watched = {(factor.multiplied, factor.axis): seen[factor] for factor in factors}
        with np.errstate(all="ignore"):
            for x, value in runs.tensors():
                for axis in (axis for axis in (1, -1) if (x, axis) in watched):
                    watched[x, axis].observe(value, axis)
        return seen

    def _is_free(self, factor: Factor) -> bool:
        """Formats that are given, for a node or with a scale, mean the tensor as it is."""
        own, group = self._specs[0], self._groups[factor.source]
        named = [name for x in group for name in self._names[x]]
        fixed = self._formats.given(named, "activations") or self._formats.given(
            program.node_names(*factor.products), "weights"
        )
        return own.is_open and own.bits <= 8 and self._specs[1].is_open and not fixed

    def _surroundings(self, factor: Factor) -> _Surroundings:
        group = self._groups[factor.source]
        # Everything else that reads these codes, across data movement too.
        others = [
            use.operation
            for use in (use for x in group for use in x.uses)
            if not (use.index == 0 and is_weighted(use.operation))
            and not (isinstance(use.operation, nn.TensorOp) and moved_operands(use.operation))
        ]
        return _Surroundings(
            # Padding is not shifted.
            shifts=factor.axis == -1 and all(map(_takes_constants, factor.products)),
            shared=bool(others),
            needs_floats=any(x in self._interiors for x in group)
            or not all(isinstance(op, nn.ElementwiseOp | nn.AccumulatingOp) for op in others),
            in_place=_takes_constants(factor.source.owner)
            and all(_computes_with(*use) for use in factor.other_uses),
        )

    def _plan(self, factor: Factor, seen: Channels) -> Plan:
        if not (np.isfinite(seen.low).all() and np.isfinite(seen.high).all()):
            return Plan()
        shifts, shared, needs_floats, in_place = self._surroundings(factor)
        arrays = [by_group(op, _array(self._weights, op.operands[1])) for op in factor.products]
        found = trials(seen, arrays, (self._specs[0], self._specs[1]), shifts)
        coarser = 2.0 ** (8 - min(spec.bits for spec in self._specs))
        if not needs_floats:
            best = _best(found if in_place else found[:1], shared)
            harmless = not shared or best.in_itself <= _COPIED * 2.0 ** (8 - self._specs[0].bits)
            if harmless and best.in_products <= _SPARED * coarser:
                return Plan(None if best is found[0] else best.smoothing)
        best = _best(found, shared=False)
        if best.in_products > _SPARED * coarser:
            return Plan(spared=True)
        return Plan(None if best is found[0] else best.smoothing, copied=True)


def _best(found: Sequence[Trial], shared: bool) -> Trial:
    def error(trial: Trial) -> float:
        return float(np.hypot(trial.in_products, trial.in_itself * shared))

    enough = max(min(map(error, found)) * _TOLERATED, _NEGLIGIBLE)
    good = (trial for trial in found if not error(trial) > enough)
    return min(
        good, key=lambda trial: (trial is not found[0], trial.smoothing.vectors, error(trial))
    )


def _array(weights: Weights, x: SSAValue) -> Array:
    assert isinstance(x.owner, nn.WeightOp)
    return weights.of(x.owner)


class _Mover:
    """Ops are replaced as it goes, so it keeps track of what became of their results."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._successors: dict[SSAValue, SSAValue] = {}
        self.wide: list[SSAValue] = []
        self.smoothed: list[SSAValue] = []

    def current(self, x: SSAValue) -> SSAValue:
        while x in self._successors:
            x = self._successors[x]
        return x

    def apply(self, old: Factor, plan: Plan) -> Factor:
        factor, smoothing = Factor(self.current(old.source), old.axis), plan.smoothing
        vectors = [
            x for x in (smoothing.scales if smoothing else None, plan.means) if x is not None
        ]
        if any(len(x) != shape_of(factor.source)[factor.axis] for x in vectors):
            raise PassFailedException("the calibrated channels are not those of this model")
        self.wide += [factor.source] * (plan.copied or plan.spared)
        if plan.copied:
            factor = self._copy(factor)
        if smoothing is None:
            return factor
        self.smoothed += factor.views
        scales, shifts = smoothing.scales, smoothing.shifts
        for op in factor.products:
            w = _array(self._weights, op.operands[1])
            b = NnBuilder(InsertPoint.before(op), self._weights)
            op.operands[1] = b.materialise(converted(scaled_inputs(op, w, scales), w.dtype.name))
            if shifts.any():
                bias = shifts @ by_group(op, w)[0, :, :, 0].astype(np.float32, copy=False)
                self._adapt(op, [0], np.ones(1), factor.along(bias, op.result))
        for user in dict.fromkeys(op for op, _ in factor.other_uses):
            assert isinstance(user, nn.ElementwiseOp | nn.AccumulatingOp)
            first = user.MAIN_OPERANDS - 1 if isinstance(user, nn.AccumulatingOp) else 0
            places = [i - first for op, i in factor.other_uses if op is user]
            along = partial(factor.along, like=user.result)
            self._adapt(user, places, along(scales), along(shifts))
        producer = factor.source.owner
        assert isinstance(producer, nn.ElementwiseOp | nn.AccumulatingOp)
        along = partial(factor.along, like=factor.source)
        self._adapt(
            producer,
            [],
            along(1 / scales),
            along(-shifts / scales),
            smoothing.unsigned and bool(shifts.any()),
        )

        return Factor(self.current(factor.source), factor.axis)

    def correct_bias(self, op: nn.AccumulatingOp, plan: Plan, format: WeightFormat) -> None:
        """A convolution without a bias gets none, since that would be one more operand."""
        constants = map(self._weights.constant, op.epilogue_operands)
        if not (_takes_constants(op) and any(x is not None and is_vector(x) for x in constants)):
            return
        w = _array(self._weights, op.operands[1])
        assert plan.means is not None
        means = plan.smoothing(plan.means) if plan.smoothing else plan.means
        lost = by_group(op, w - format.rounded(w)).sum(3)
        bias = np.einsum("gc,gck->gk", means.reshape(lost.shape[:2]), lost).ravel()
        if np.isfinite(bias).all():
            self._adapt(op, [0], np.ones(1), Factor(op.result, 1).along(bias, op.result))

    def _copy(self, factor: Factor) -> Factor:
        products, x = factor.products, factor.multiplied
        owner = x.owner
        point = (
            InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
        )
        b = NnBuilder(point, self._weights)
        copy = b.materialise(b.elementwise(Body((format_of(x),)), [x]))
        for op in products:
            op.operands[0] = b.materialise(b.reshape(copy, shape_of(op.operands[0])))
        return Factor(copy, factor.axis)

    def _adapt(
        self,
        op: nn.ElementwiseOp | nn.AccumulatingOp,
        places: Sequence[int],
        scales: Array,
        shifts: Array,
        unsigned: bool = False,
    ) -> None:
        """Scale and shift the arguments of the body at `places`, or without any, its result."""
        body, own = (
            (op.full_body, op.inputs)
            if isinstance(op, nn.ElementwiseOp)
            else (op.full_epilogue, op.epilogue_operands)
        )
        steps = {"mul": scales, "add": shifts}
        vectors = {name: x.astype(np.float32) for name, x in steps.items() if np.ptp(x)}
        builder, count = (
            BodyBuilder([*body.arguments, *["float32"] * len(vectors)]),
            len(body.arguments),
        )

        def adapted(number: int) -> int:
            x = Scalar(builder, number).to("float32")
            arguments = {name: Scalar(builder, i) for i, name in enumerate(vectors, count)}
            for name, constant in steps.items():
                x = call(name, x, arguments.get(name, float(constant.flat[0])))
            return (call("max", x, 0) if unsigned else x).to(builder.formats[number]).number

        result = builder.inline(body, [adapted(i) if i in places else i for i in range(count)])
        operands: list[Value] = [*own, *vectors.values()]
        old, body = op.result, builder.finish(result if places else adapted(result))
        self._successors[old] = refold(op, self._weights, body, operands, exact=True).result
