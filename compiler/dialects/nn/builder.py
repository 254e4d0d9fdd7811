"""Builds `nn` ops with NumPy's conventions, and folds those whose operands are all constant."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import SSAValue
from xdsl.irdl import VariadicDef
from xdsl.rewriter import InsertPoint

from accc.dialects import nn
from accc.dialects.attributes import element_type, format_of, shape_of, tensor_type
from accc.dialects.nn.expression import Expression, trace
from accc.dialects.nn.ops import Shape, broadcast
from accc.dialects.nn.scalar import to_region
from accc.dialects.syntax import require
from accc.dialects.weights import Weights
from accc.runtime.formats import Array, Number, numpy_type, width, working_format
from accc.runtime.host import HostOp
from accc.runtime.scalar import FUNCTIONS, Body, BodyBuilder, Step, type_error

# A tensor under construction. A constant stays an array until an op that is not constant uses it.
Value: TypeAlias = SSAValue | Array

MAX_FOLDED_BYTES = 2 << 30
# No op gets more operands than an accelerator's vector unit has ports.
MAX_OPERANDS = 8


def shape(value: Value) -> Shape:
    return shape_of(value) if isinstance(value, SSAValue) else value.shape


def format(value: Value) -> str:
    return format_of(value) if isinstance(value, SSAValue) else value.dtype.name


def check_folded_size(result_shape: Sequence[int], result_format: str) -> None:
    size = prod(result_shape) * width(result_format)
    require(
        size <= MAX_FOLDED_BYTES,
        f"a constant of {size:,} bytes exceeds the limit of {MAX_FOLDED_BYTES:,}",
    )


class NnBuilder:
    """Inserts ops at one point, at the current `location`. Bad operands raise VerifyException."""

    def __init__(self, point: InsertPoint, weights: Weights) -> None:
        self.location: LocationAttr = UnknownLoc()
        self._builder = Builder(point)
        self._weights = weights
        self._handles: dict[int, SSAValue] = {}

    def materialise(self, value: Value) -> SSAValue:
        if isinstance(value, SSAValue):
            return value
        require(value.size, "an empty tensor reaches a computation; that is not supported")
        if id(value) not in self._handles:  # the weights keep the array, and so its id, alive
            self._handles[id(value)] = self._builder.insert(self._weights.add(value)).result
        return self._handles[id(value)]

    def known(self, value: SSAValue) -> Value:
        """The array behind a weight, so that what is built from it folds."""
        array = self._weights.constant(value)
        return value if array is None else array

    def _emit(
        self,
        kind: type[nn.TensorOp],
        operands: Sequence[Value],
        *,
        declared: Sequence[int] = (),
        result: str | None = None,
        body: Body | None = None,
        **attributes: Any,
    ) -> Value:
        result_shape = kind.infer([shape(x) for x in operands], attributes, tuple(declared))
        result = result or format(operands[0])
        constants = [x for x in operands if isinstance(x, np.ndarray)]
        if len(constants) == len(operands):
            check_folded_size(result_shape, result)
            op = HostOp(kind.name.removeprefix("nn."), result_shape, result, attributes, body)
            return op(*constants)
        if "accumulator" in attributes:
            attributes["accumulator"] = element_type(attributes["accumulator"])
        values = [self.materialise(x) for x in operands]
        fields = {
            name: values[i:] if isinstance(definition, VariadicDef) else values[i]
            for i, (name, definition) in enumerate(kind.get_irdl_definition().operands)
        }
        regions = [to_region(body)] if body else []
        new = kind.make([tensor_type(result_shape, result)], regions, **fields, **attributes)
        new.location = self.location
        new.verify_()
        return self._builder.insert(new).result

    def elementwise(
        self, body: Body, operands: Sequence[Value], result_shape: Sequence[int] = ()
    ) -> Value:
        """`body` over broadcast operands. Constants of one element become literals in it."""
        full = broadcast(result_shape, *map(shape, operands))
        if any(isinstance(x, SSAValue) for x in operands):
            kept = [x for x in operands if isinstance(x, SSAValue) or x.size != 1]
            builder, position = BodyBuilder([format(x) for x in kept]), iter(range(len(kept)))
            arguments = [
                next(position)
                if isinstance(x, SSAValue) or x.size != 1
                else builder.add(Step.constant(x.item(), format(x)))
                for x in operands
            ]
            body, operands = builder.finish(builder.inline(body, arguments)), kept
        ranked = [self.to_rank(x, len(full)) for x in operands]
        return self._emit(nn.ElementwiseOp, ranked, declared=full, result=body.result, body=body)

    def apply(self, function: str, *operands: Value | Number) -> Value:
        """A scalar function. Python numbers take the format of the last tensor among operands."""
        like = next(format(x) for x in reversed(operands) if not isinstance(x, int | float))
        tensors = [
            np.asarray(x, numpy_type(like)) if isinstance(x, int | float) else x for x in operands
        ]
        formats = tuple(map(format, tensors))
        result = "bool" if FUNCTIONS[function].predicate else formats[-1]
        problem = type_error(function, formats, result)
        require(problem is None, str(problem))
        step = Step(function, result, tuple(range(len(tensors))))
        return self.elementwise(Body(formats, (step,)), tensors)

    def compute(self, expression: Expression, *operands: Value, to: str | None = None) -> Value:
        """One elementwise op for a whole expression, which is rounded once, at its end."""
        return self.elementwise(trace(expression, [format(x) for x in operands], to), operands)

    def cast(self, x: Value, to: str) -> Value:
        return x if format(x) == to else self.elementwise(Body((format(x),)).cast_to(to), [x])

    def expand(self, x: Value, to: Sequence[int]) -> Value:
        if prod(full := broadcast(shape(x), to)) == prod(shape(x)):
            return self.reshape(x, full)
        return self.elementwise(Body((format(x),)), [x], full)

    def conv(
        self,
        x: Value,
        w: Value,
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Sequence[int],
        groups: int = 1,
        accumulator: str | None = None,
    ) -> Value:
        """The result has the format of `accumulator`, if one is given, and else the input's."""
        return self._accumulate(
            nn.ConvOp,
            [x, w],
            accumulator,
            strides=tuple(strides),
            dilations=tuple(dilations),
            pads=tuple(pads),
            groups=groups,
        )

    def matmul(self, a: Value, b: Value, accumulator: str | None = None) -> Value:
        """As `numpy.matmul`, vectors and broadcasting included."""
        left, right = shape(a), shape(b)
        require(left and right, "cannot multiply a scalar as a matrix")
        rank = max(len(left), len(right), 2)
        column = self.reshape(b, (*right, 1)) if len(right) == 1 else b
        pair = [self.to_rank(a, rank), self.to_rank(column, rank)]
        product = self._accumulate(nn.MatmulOp, pair, accumulator)
        *batch, m, n = shape(product)
        return self.reshape(product, [*batch, *[m] * (len(left) > 1), *[n] * (len(right) > 1)])

    def pool(
        self,
        function: str,
        x: Value,
        window: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Sequence[int],
        accumulator: str | None = None,
    ) -> Value:
        if tuple(window) == shape(x)[2:] and not any(pads) and set(dilations) == {1}:
            return self.reduce(function, x, range(2, len(shape(x))), accumulator)
        return self._accumulate(
            nn.PoolOp,
            [x],
            accumulator,
            function=function,
            window=tuple(window),
            strides=tuple(strides),
            dilations=tuple(dilations),
            pads=tuple(pads),
        )

    def reduce(
        self, function: str, x: Value, axes: Sequence[int], accumulator: str | None = None
    ) -> Value:
        """Reduced axes keep size 1."""
        return self._accumulate(
            nn.ReduceOp, [x], accumulator, function=function, axes=tuple(sorted(axes))
        )

    def _accumulate(
        self,
        kind: type[nn.TensorOp],
        operands: Sequence[Value],
        accumulator: str | None,
        **attributes: Any,
    ) -> Value:
        own = format(operands[0])
        exact = attributes.get("function") in ("max", "min")
        wide = accumulator or (own if exact else working_format(own))
        return self._emit(kind, operands, result=accumulator, accumulator=wide, **attributes)

    def softmax(self, x: Value, axis: int) -> Value:
        return self._emit(nn.SoftmaxOp, [x], axis=axis)

    def layer_norm(self, x: Value, extras: Sequence[Value], epsilon: float) -> Value:
        """Along the last axis. `extras` are a scale and then a shift, as far as there are any."""
        ranked = [self.to_rank(extra, len(shape(x))) for extra in extras]
        literal = Step.constant(epsilon, working_format(format(x))).literal
        return self._emit(nn.LayerNormOp, [x, *ranked], epsilon=literal)

    def lstm(self, x: Value, w: Value, r: Value, bias: Value, hidden: Value, cell: Value) -> Value:
        return self._emit(nn.LstmOp, [x, w, r, bias, hidden, cell])

    def reshape(self, x: Value, to: Sequence[int]) -> Value:
        return x if shape(x) == tuple(to) else self._emit(nn.ReshapeOp, [x], declared=to)

    def to_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - len(shape(x))) + shape(x))

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        order = tuple(permutation)
        result = nn.TransposeOp.infer([shape(x)], {"permutation": order}, ())
        moved = [axis for axis in order if shape(x)[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, result)
        return self._emit(nn.TransposeOp, [x], permutation=order)

    def slice(self, x: Value, ranges: Sequence[range]) -> Value:
        counts = tuple(map(len, ranges))
        if 0 in counts:
            return np.empty(counts, numpy_type(format(x)))
        starts = tuple(r.start for r in ranges)
        steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
        if counts == shape(x) and not any(starts) and set(steps) <= {1}:
            return x
        return self._emit(nn.SliceOp, [x], declared=counts, starts=starts, steps=steps)

    def along(self, x: Value, axis: int, kept: range) -> Value:
        """A slice of one axis."""
        return self.slice(x, [kept if i == axis else range(n) for i, n in enumerate(shape(x))])

    def pad(self, x: Value, pads: Sequence[int], fill: Number) -> Value:
        literal = Step.constant(fill, format(x)).literal
        return self._emit(nn.PadOp, [x], pads=tuple(pads), fill=literal) if any(pads) else x

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        nn.ConcatOp.infer([shape(x) for x in parts], {"axis": axis}, ())
        parts = [x for x in parts if shape(x)[axis]] or parts[:1]
        while len(parts) > MAX_OPERANDS:
            starts = range(0, len(parts), MAX_OPERANDS)
            parts = [self.concat(parts[i : i + MAX_OPERANDS], axis) for i in starts]
        return parts[0] if len(parts) == 1 else self._emit(nn.ConcatOp, parts, axis=axis)

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        """Evenly spaced constant indices become a slice."""
        result = nn.GatherOp.infer([shape(x), shape(indices)], {"axis": axis}, ())
        if isinstance(indices, np.ndarray) and indices.size:
            flat, size = indices.ravel().astype(np.int64), shape(x)[axis]
            require(flat.min() >= 0 and flat.max() < size, f"an index is outside an axis of {size}")
            step = int(flat[1] - flat[0]) if flat.size > 1 else 1
            if step and (np.diff(flat) == step).all():
                kept = range(int(flat[0]), int(flat[-1]) + step, step)
                return self.reshape(self.along(x, axis, kept), result)
        return self._emit(nn.GatherOp, [x, indices], axis=axis)
