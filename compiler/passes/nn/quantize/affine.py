"""Shortens a scalar body by folding its constant scales, shifts and limits together.

Values stay symbolic, as a clamped sum of terms, until a step needs the number itself. A chain of
dequantising, bias, ReLU and quantising thus becomes one multiply-add, a rounding and one clamp.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from accc.dialects import nn
from accc.dialects.nn.builder import MAX_OPERANDS, Value
from accc.dialects.weights import Weights
from accc.runtime.formats import FLOAT8, INTEGERS, Array, converted, identity, parse_number
from accc.runtime.scalar import Body, BodyBuilder, Step, apply

_REAL = "float32"
# A shift beyond this is a mask, or is meant to round what it is added to.
_LARGEST_SHIFT = 2.0**16
# An integer bias moves into the float one while that errs by under a thousandth of a step.
_LARGEST_FOLDED_BIAS = 2.0**12


def _array(x: float) -> Array:
    return np.asarray(x, np.float64)


@dataclass(frozen=True, eq=False)
class _Affine:
    """`shift` plus float32 values, by number, times their factors; then kept within two limits."""

    terms: Mapping[int, Array] = field(default_factory=dict)
    shift: Array = field(default_factory=lambda: _array(0))
    low: float = -inf
    high: float = inf

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-inf, inf)

    @property
    def is_uniform(self) -> bool:
        """Whether no constant varies by channel."""
        return all(x.ndim == 0 for x in (self.shift, *self.terms.values()))

    @property
    def meets_ties(self) -> bool:
        """Whether the factors have so few digits that whole terms often give exact halves."""
        return not any((np.frexp(x)[0] * 2**12 % 1).any() for x in self.terms.values())

    def times(self, factor: Array) -> "_Affine":
        terms = {number: x * factor for number, x in self.terms.items()}
        shift, size = self.shift * factor if self.shift.any() else _array(0), float(factor.flat[0])
        if self.is_clamped:
            return _Affine(terms, shift, self.low * size, self.high * size)
        return _Affine(terms, shift)

    def plus(self, other: "_Affine") -> "_Affine":
        terms, size = dict(self.terms), float(other.shift.flat[0])
        for number, factor in other.terms.items():
            terms[number] = terms.get(number, 0) + factor
        return _Affine(terms, self.shift + other.shift, self.low + size, self.high + size)


class _Folder:
    """Writes steps whose operands may be new constants, which `finish` makes arguments."""

    def __init__(self, formats: Sequence[str], exact: bool) -> None:
        self._exact = exact
        self._nodes: list[Step | Array | int] = list(range(len(formats)))
        self._formats = list(formats)
        # Roundings; casts of an integer plus a bias; and casts to integers that change no value.
        self._whole: set[int] = set()
        self._biased: dict[int, tuple[int, Array]] = {}
        self._lossless: dict[int, _Affine] = {}
        self._rounded_sums: dict[int, _Affine] = {}
        self.is_in_range = True

    def run(self, body: Body, constants: Mapping[int, Array]) -> int:
        values: list[_Affine | int] = [
            self.constant(constants[i]) if i in constants else self._value(i)
            for i in range(len(body.arguments))
        ]
        uses = Counter(i for step in body.steps for i in step.operands)
        for step in body.steps:
            if step.function == "literal":
                value = self.constant(converted(parse_number(step.literal), step.format))
            else:
                value = self._apply(step, [values[i] for i in step.operands])
            # Each use of a shared value would otherwise get constants of its own to load.
            shared = isinstance(value, _Affine) and value.terms and uses[len(values)] > 1
            values.append(self._value(self._number(value)) if shared else value)
        return self._number(values[-1])

    def constant(self, x: Array) -> _Affine | int:
        if x.dtype.name == _REAL and np.isfinite(x).all():
            return _Affine(shift=x.astype(np.float64))
        return self._add(x, x.dtype.name)

    def _value(self, number: int) -> _Affine | int:
        return _Affine({number: _array(1)}) if self._formats[number] == _REAL else number

    def _add(self, node: Step | Array, format: str) -> int:
        self._nodes.append(node)
        self._formats.append(format)
        return len(self._nodes) - 1

    def _step(self, function: str, *operands: int | Array | float, to: str = _REAL) -> int:
        numbers = (x if isinstance(x, int) else self._folded(np.asarray(x)) for x in operands)
        return self._add(Step(function, to, tuple(numbers)), to)

    def _folded(self, x: Array) -> int:
        self.is_in_range &= bool(np.isfinite(narrow := x.astype(np.float32)).all())
        return self._add(narrow, _REAL)

    def _known(self, x: _Affine | int) -> Array | None:
        if isinstance(x, _Affine):
            return None if x.terms else x.shift.astype(np.float32)
        return node if isinstance(node := self._nodes[x], np.ndarray) else None

    def _apply(self, step: Step, operands: Sequence[_Affine | int]) -> _Affine | int:
        known = [x for x in map(self._known, operands) if x is not None]
        if len(known) == len(operands):
            return self.constant(apply(step.function, step.format, known))
        first, reals = operands[0], [x for x in operands if isinstance(x, _Affine)]
        if step.function == "cast" and step.format == _REAL:
            return first if isinstance(first, _Affine) else self._widened(first)
        if len(reals) == len(operands) and (folded := self._real(step.function, *reals)):
            return folded
        if step.function == "cast" and reals and step.format in INTEGERS:
            return self._narrowed(reals[0], step.format)
        rounded = step.function == "cast" and step.format == FLOAT8
        numbers = [self._number(x, rounded) for x in operands]
        return self._value(self._step(step.function, *numbers, to=step.format))

    def _real(self, function: str, a: _Affine, b: _Affine | None = None) -> _Affine | None:
        if b is None:
            return self._rounded(a) if function == "round" else None
        if function == "sub":
            function, b = "add", self._times(b, _array(-1))
        if function == "div":
            usable = not (self._exact or b.terms) and b.shift.all()
            return self._times(a, 1 / b.shift) if usable else None
        a, b = (a, b) if a.terms else (b, a)
        if function == "add" and np.abs(b.shift).max() <= _LARGEST_SHIFT:
            slides = not b.terms and b.is_uniform
            return (a if slides else self._unclamped(a)).plus(self._unclamped(b))
        if function == "mul" and not b.terms:
            return self._times(a, b.shift)
        if function == "mul":
            (x, first), (y, second) = self._factored(a), self._factored(b)
            return _Affine({self._step("mul", x, y): _array(first * second)})
        if function in ("min", "max") and not b.terms and b.is_uniform:
            limit, pick = float(b.shift), min if function == "min" else max
            return replace(a, low=pick(a.low, limit), high=pick(a.high, limit))
        return None

    def _times(self, x: _Affine, factor: Array) -> _Affine:
        """Limits pass through a positive factor, which may vary by channel if they are 0."""
        passes = (factor > 0).all() and (factor.ndim == 0 or {x.low, x.high} <= {-inf, 0, inf})
        return (x if passes else self._unclamped(x)).times(factor)

    def _rounded(self, x: _Affine) -> _Affine:
        self._whole.add(number := self._step("round", self._sum(x, True)))
        return _Affine({number: _array(1)}, low=float(np.rint(x.low)), high=float(np.rint(x.high)))

    def _is_whole(self, x: _Affine) -> bool:
        numbers = np.hstack([np.ravel(each) for each in (x.shift, x.low, x.high)])
        plain = [n in self._whole and (f == 1).all() for n, f in x.terms.items()] == [True]
        return plain and bool((np.rint(numbers) == numbers).all())

    def _narrowed(self, x: _Affine, format: str) -> int:
        """A cast to integers. The zero point moves before the rounding, unless it flips ties."""
        number = next(iter(x.terms))
        rounding, whole = self._nodes[number], self._is_whole(x)
        inner = self._rounded_sums.get(rounding.operands[0]) if isinstance(rounding, Step) else None
        moves = whole and x.is_uniform and x.shift and not self._exact
        if moves and inner and not (x.shift % 2 and inner.meets_ties):
            shifted = self._rounded(inner.plus(_Affine(shift=x.shift)))
            emitted = self._number(replace(shifted, low=x.low, high=x.high))
        else:
            emitted = self._number(x)
        result = self._step("cast", emitted, to=format)
        if whole and identity("max", format) <= x.low and x.high <= identity("min", format):
            self._lossless[result] = x
        return result

    def _widened(self, number: int) -> _Affine:
        """A cast to float32, which looks through integer steps that lose nothing."""
        if number in self._lossless:
            return self._lossless[number]
        node = self._nodes[number]
        if isinstance(node, Step) and node.format == "int32":
            first, constant = node.operands[0], self._known(node.operands[-1])
            if self._is_byte(number):
                return self._widened(first)
            if node.function in ("add", "sub") and constant is not None:
                shift = constant.astype(np.float64) * (1 if node.function == "add" else -1)
                if self._is_byte(first) and np.abs(shift).max() <= _LARGEST_SHIFT:
                    x = self._widened(first)
                    return (self._unclamped(x) if shift.ndim else x).plus(_Affine(shift=shift))
                self._biased[len(self._nodes)] = first, shift
        return _Affine({self._step("cast", number): _array(1)})

    def _is_byte(self, number: int) -> bool:
        node = self._nodes[number]
        casts = node.operands if isinstance(node, Step) and node.function == "cast" else ()
        return any(self._formats[x] in ("int8", "uint8") for x in casts)

    def _unclamped(self, x: _Affine) -> _Affine:
        if not x.is_clamped:
            return x
        (number, factor), *others = x.terms.items()
        if others or not x.is_uniform or factor <= 0:
            return _Affine({self._clamp(self._sum(x, False), x.low, x.high): _array(1)})
        low, high = (float((end - x.shift) / factor) for end in (x.low, x.high))
        return _Affine({self._clamp(number, low, high): factor}, x.shift)

    def _clamp(self, number: int, low: float, high: float) -> int:
        number = number if low == -inf else self._step("max", number, low)
        return number if high == inf else self._step("min", number, high)

    def _factored(self, x: _Affine) -> tuple[int, float]:
        """`x` as a number and a factor, so that a GELU's `erf + 1` stays as it is written."""
        (number, factor), *others = (x := self._unclamped(x)).terms.items()
        if others or not x.is_uniform or not factor:
            return self._sum(x, False), 1.0
        return self._sum(_Affine({number: _array(1)}, x.shift / factor), False), float(factor)

    def _number(self, x: _Affine | int, rounded: bool = False) -> int:
        return x if isinstance(x, int) else self._clamp(self._sum(x, rounded), x.low, x.high)

    def _sum(self, x: _Affine, rounded: bool) -> int:
        """Emit `x` without its limits. If it will be `rounded`, its last bits are free."""
        terms, shift = dict(x.terms), x.shift
        for number in terms.keys() & self._biased.keys() if rounded else ():
            source, bias = self._biased[number]
            if np.abs(bias * terms[number]).max() <= _LARGEST_FOLDED_BIAS:
                shift = shift + bias * terms[number]
                terms[self._step("cast", source)] = terms.pop(number)
        if not rounded and len(terms) == 1 and x.is_uniform and shift:
            ((number, factor),) = terms.items()
            if factor not in (0, 1):  # a code that equals its zero point gives exactly 0
                return self._step("mul", self._step("add", number, shift / factor), factor)
        total = self._folded(np.asarray(shift)) if shift.any() or not terms else None
        for number, factor in terms.items():
            if total is not None and factor.ndim == 0 and factor == -1:
                total = self._step("sub", total, number)
                continue
            term = number if (factor == 1).all() else self._step("mul", number, factor)
            total = term if total is None else self._step("add", term, total)
        assert total is not None
        if rounded:
            self._rounded_sums[total] = _Affine(terms, shift)
        return total

    def finish(self, result: int, lead: int) -> tuple[Body, list[int | Array]]:
        """The body, and what its arguments after the `lead` are: old ones by number, or arrays."""
        live = {result, *range(lead)}
        for number in reversed(range(len(self._nodes))):
            if number in live and isinstance(node := self._nodes[number], Step):
                live.update(node.operands)
        nodes = {number: self._nodes[number] for number in sorted(live)}
        arguments = {
            n: x
            for n, x in nodes.items()
            if isinstance(x, int) or (isinstance(x, np.ndarray) and x.ndim)
        }
        builder = BodyBuilder([self._formats[number] for number in arguments])
        new = {number: i for i, number in enumerate(arguments)}
        for number, node in nodes.items():
            if isinstance(node, Step):
                operands = tuple(new[x] for x in node.operands)
                new[number] = builder.add(replace(node, operands=operands))
            elif isinstance(node, np.ndarray) and number not in arguments:
                new[number] = builder.add(Step.constant(node.item(), node.dtype.name))
        return builder.finish(new[result]), list(arguments.values())[lead:]


def refold(
    op: nn.ElementwiseOp | nn.AccumulatingOp,
    weights: Weights,
    body: Body,
    operands: Sequence[Value],
    exact: bool = False,
) -> nn.TensorOp:
    """Replace `op` by one with this body and these operands of it, and their constants folded.

    With `exact`, a division stays one.
    """
    main = list(op.main_operands) if isinstance(op, nn.AccumulatingOp) else []
    lead = len(body.arguments) - len(operands)
    arrays = [x if isinstance(x, np.ndarray) else weights.constant(x) for x in operands]
    vectors = {i: x for i, x in enumerate(arrays, lead) if x is not None and x.size in x.shape}
    longest = max((x.shape for x in vectors.values()), key=max, default=())
    folder = _Folder(body.arguments, exact)
    with np.errstate(all="ignore"):
        result = folder.run(body, {i: x for i, x in vectors.items() if x.shape == longest})
    short, sources = folder.finish(result, lead)
    if folder.is_in_range and lead + len(sources) <= MAX_OPERANDS:
        body, operands = short, [operands[x - lead] if isinstance(x, int) else x for x in sources]
    values: list[SSAValue] = []
    for x in operands:
        if isinstance(x, np.ndarray):
            Rewriter.insert_op(weight := weights.add(x), InsertPoint.before(op))
        values.append(x if isinstance(x, SSAValue) else weight.result)
    Rewriter.replace_op(op, new := op.rebuilt([*main, *values], body.result, body))
    return new
