"""Builds `nn` ops with NumPy's conventions, and folds those whose operands are all constant."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any, TypeAlias

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import VariadicDef
from xdsl.rewriter import InsertPoint

from accc.dialects import nn
from accc.dialects.attributes import element_type, format_of, shape_of, tensor_type
from accc.dialects.nn.expression import Expression, trace
from accc.dialects.nn.narrow import narrow_op, narrow_ops, reads_narrow
from accc.dialects.nn.ops import Shape, broadcast
from accc.dialects.nn.scalar import to_region
from accc.dialects.syntax import require
from accc.dialects.weights import Weights
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, Array, Number, identity, numpy_type, width, working_format
from accc.runtime.host import HostOp
from accc.runtime.narrow import NarrowWeights
from accc.runtime.scalar import FUNCTIONS, Body, BodyBuilder, Step, type_error

# A tensor under construction. A constant stays an array until an op that is not constant uses it.
Value: TypeAlias = SSAValue | Array

MAX_FOLDED_BYTES = 2 << 30
# All that folding makes may exceed that by this many times the constants that it was given.
_FOLDING_GROWTH = 64
MAX_ELEMENTS = 1 << 34
MAX_RANK = 16
# Of the comparisons through which a sort, or a scatter at computed indices, goes.
MAX_WORKING_ELEMENTS = 1 << 28
# No op gets more operands than an accelerator's vector unit has ports.
MAX_OPERANDS = 8


class LimitError(Error):
    """A model asks for more than accc is prepared to hold."""


def shape(value: Value) -> Shape:
    return shape_of(value) if isinstance(value, SSAValue) else value.shape


def format(value: Value) -> str:
    return format_of(value) if isinstance(value, SSAValue) else value.dtype.name


def check_folded_size(result_shape: Sequence[int], result_format: str) -> None:
    size = prod(result_shape) * width(result_format)
    if size > MAX_FOLDED_BYTES:
        raise LimitError(
            f"a constant of {size:,} bytes exceeds the limit of {MAX_FOLDED_BYTES:,}; "
            "use smaller shapes, or make it an input"
        )


def check_size(sizes: Sequence[int]) -> None:
    if len(sizes) > MAX_RANK or prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise LimitError(
            f"a tensor of shape {list(sizes[: MAX_RANK + 1])} exceeds the limits of {MAX_RANK} "
            f"axes and {MAX_ELEMENTS:,} elements; use smaller shapes"
        )


def check_working_size(sizes: Sequence[int]) -> None:
    if prod(sizes) > MAX_WORKING_ELEMENTS:
        raise Error(
            f"it needs {prod(sizes):,} comparisons, over the limit of {MAX_WORKING_ELEMENTS:,}; "
            "use smaller shapes, or cut the model with --outputs"
        )


def _folding_work(op: HostOp, operands: Sequence[Array]) -> int:
    """What folding costs beside its result, in bytes. 64 multiply-accumulates count as one."""
    if op.name == "matmul":
        return int(prod(op.shape) * operands[0].shape[-1] // 64)
    if op.name not in ("conv", "pool"):
        return 0
    (n, c, *sizes), pads = operands[0].shape, op.attributes["pads"]
    padded = [size + sum(pads[axis :: len(sizes)]) for axis, size in enumerate(sizes)]
    window = op.attributes.get("window") or operands[1].shape[2:]
    for each in (padded, (*op.shape[2:], *window)):
        check_folded_size((n, c, *each), op.attributes["accumulator"])
    depth = operands[1].shape[1] if operands[1:] else 1
    return int(prod(op.shape) * prod(window) * depth // 64)


def compact(x: Array) -> Array:
    """Without the repeats along the axes over which it is only broadcast."""
    return np.asarray(x[tuple(slice(None if stride else 1) for stride in x.strides)])


def _recasts(body: Body | None) -> bool:
    """Whether a body only converts among floats."""
    return bool(
        body and {x.function for x in body.steps} <= {"cast"} and {*body.formats} <= {*FLOATS}
    )


class NnBuilder:
    """Inserts ops at one point, at the current `location`. Bad operands raise VerifyException.

    If it is `limited`, all that it folds counts against a budget.
    """

    def __init__(self, point: InsertPoint, weights: Weights, limited: bool = False) -> None:
        self.location: LocationAttr = UnknownLoc()
        self._builder = Builder(point)
        self.weights = weights
        self._handles: dict[int, SSAValue] = {}
        self._views: dict[tuple[Any, ...], tuple[Array, Array]] = {}
        self._widened: dict[SSAValue, Array] = {}
        self._budget = 2 * MAX_FOLDED_BYTES if limited else None
        self._records: list[list[Operation]] = []
        self._taken: Value | None = None

    @contextmanager
    def recording(self) -> Iterator[list[Operation]]:
        """A list that gets the ops which are emitted meanwhile."""
        self._records.append([])
        try:
            yield self._records[-1]
        finally:
            self._records.pop()

    @contextmanager
    def only_if(self, taken: Value) -> Iterator[None]:
        """For a branch that is computed either way: its indices are checked only if it counts."""
        outer = self._taken
        self._taken = taken if outer is None else self.apply("and", outer, taken)
        try:
            yield
        finally:
            self._taken = outer

    def allow(self, given: Value) -> None:
        """The budget grows with each constant that the model gives."""
        if self._budget is not None and isinstance(given, np.ndarray):
            self._budget += given.nbytes * _FOLDING_GROWTH

    def _spend(self, size: int) -> None:
        if self._budget is not None:
            self._budget -= size
            if self._budget < 0:
                raise LimitError(
                    f"its folded constants together exceed the limit of {2 * MAX_FOLDED_BYTES:,} "
                    f"bytes plus {_FOLDING_GROWTH} times its weights; use smaller shapes"
                )

    def materialise(self, value: Value) -> SSAValue:
        if isinstance(value, SSAValue):
            return value
        require(value.size, "an empty tensor is not supported here")
        if id(value) not in self._handles:  # the weights keep the array, and so its id, alive
            self._spend(value.nbytes)
            self._handles[id(value)] = self._builder.insert(self.weights.add(value)).result
        return self._handles[id(value)]

    def known(self, value: SSAValue) -> Value:
        """The array behind a weight, so that what is built from it folds."""
        array = self.weights.constant(value)
        return value if array is None else array

    def folded(self, x: Value) -> Value:
        """The array that `x` is, if it is a constant of which this builder has made an op."""
        return x

    def narrow(self, stored: NarrowWeights, format: str) -> SSAValue:
        """Weights that stay in their few bits while products and gathers are all that read them."""
        self._spend(stored.nbytes)
        for op in narrow_ops(stored, format, self.weights):
            self._builder.insert(op)
        return op.results[0]

    def widened(self, x: Value) -> Value:
        """The values of narrow weights, as an array. Anything else stays as it is."""
        if (op := narrow_op(x)) is None:
            return x
        if op.result not in self._widened:
            check_folded_size(shape(x), format(x))
            self._spend(prod(shape(x)) * width(format(x)))
            self._widened[op.result] = op.stored(self.weights).values(format(x))
        return self._widened[op.result]

    def _on_narrow(self, operands: Sequence[Value], host: HostOp) -> Value | None:
        """Narrow weights that are only moved, or cast among floats, are narrow weights again."""
        if len(operands) > 1 or (op := narrow_op(operands[0])) is None or not host.shape:
            return None
        stored = op.stored(self.weights)
        if host.name == "transpose":
            stored = stored.transposed(host.attributes["permutation"])
        elif host.name == "reshape":
            stored = stored.reshaped(host.shape)
        elif host.name == "slice":
            stored = stored.moved(lambda x: replace(host, format=x.dtype.name)(x))
        elif not (
            host.name == "elementwise" and host.shape == stored.shape and _recasts(host.body)
        ):
            return None
        smaller = stored.nbytes < prod(host.shape) * width(host.format)
        return self.narrow(stored, host.format) if smaller else None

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
        check_size(result_shape)
        if 0 in result_shape:
            return np.empty(result_shape, numpy_type(result))
        host = HostOp(kind.name[3:], result_shape, result, attributes, body)
        if any(map(narrow_op, operands)):
            if (moved := self._on_narrow(operands, host)) is not None:
                return moved
            varies = any(isinstance(x, SSAValue) and not narrow_op(x) for x in operands)
            operands = [
                x if varies and reads_narrow(kind, i) else self.widened(x)
                for i, x in enumerate(operands)
            ]
        if self._folds(kind, operands, host):
            return self._fold(kind, [x for x in operands if isinstance(x, np.ndarray)], host)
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
        for record in self._records:
            record.append(new)
        return self._builder.insert(new).result

    def _folds(self, kind: type[nn.TensorOp], operands: Sequence[Value], op: HostOp) -> bool:
        return all(isinstance(x, np.ndarray) for x in operands)

    def _fold(self, kind: type[nn.TensorOp], operands: Sequence[Array], op: HostOp) -> Array:
        dense = kind is nn.ReshapeOp and operands[0].flags.c_contiguous
        if dense or kind in (nn.TransposeOp, nn.SliceOp):
            # A view costs nothing, and the same view of a weight is the same weight.
            key = id(operands[0]), op.name, op.shape, *op.attributes.values()
            if key not in self._views:  # the entry keeps the operand, and so its id, alive
                self._views[key] = operands[0], op(*operands)
            return self._views[key][1]
        made = op.shape
        if kind is nn.ElementwiseOp:  # what is only broadcast stays so
            operands = list(map(compact, operands))
            made = broadcast(*(x.shape for x in operands))
        elif kind is nn.ReshapeOp and compact(operands[0]).size == 1:
            return np.broadcast_to(compact(operands[0]).reshape(()), op.shape)
        check_folded_size(op.shape, op.format)
        self._spend(prod(made) * width(op.format) + _folding_work(op, operands))
        return op(*operands)

    def elementwise(
        self, body: Body, operands: Sequence[Value], result_shape: Sequence[int] = ()
    ) -> Value:
        """`body` over broadcast operands. Constants of one element become literals in it."""
        full = broadcast(result_shape, *map(shape, operands))
        if any(isinstance(x, SSAValue) for x in operands) and 0 not in full:
            operands = [x if isinstance(x, SSAValue) else self._smallest(x) for x in operands]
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

    @staticmethod
    def _smallest(x: Array) -> Array:
        """A mask that is only broadcast is stored without its repeats. A bias stays as it is."""
        least = compact(x)
        return x if least.shape == x.shape or x.size in x.shape else least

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
        if left[-1] == 0:  # a sum of nothing
            sizes = nn.MatmulOp.infer([shape(x) for x in pair], {}, ())
            product: Value = np.broadcast_to(
                np.zeros((), numpy_type(accumulator or format(a))), sizes
            )
        else:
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
        result = accumulator or format(x)
        if 0 in shape(x):
            sizes = [1 if axis in axes else size for axis, size in enumerate(shape(x))]
            return np.broadcast_to(
                np.asarray(identity(function, result), numpy_type(result)), sizes
            )
        if not axes:
            return self.cast(x, result)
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

    def layer_norm(self, x: Value, affine: Sequence[Value], epsilon: float) -> Value:
        """Along the last axis. `affine` has a scale and then a shift, as far as there are any."""
        ranked = [self.to_rank(extra, len(shape(x))) for extra in affine]
        literal = Step.constant(epsilon, working_format(format(x))).literal
        return self._emit(nn.LayerNormOp, [x, *ranked], epsilon=literal)

    def lstm(self, x: Value, w: Value, r: Value, bias: Value, hidden: Value, cell: Value) -> Value:
        return self._emit(nn.LstmOp, [x, w, r, bias, hidden, cell])

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        scale: float,
        scores: Body | None = None,
        operands: Sequence[Value] = (),
        band: tuple[int, int] | None = None,
        empty: str = "nan",
    ) -> Value:
        """`scores` maps the scaled product, and `operands`, to what the softmax takes."""
        return self._emit(
            nn.AttentionOp,
            [q, k, v, *(self.to_rank(x, 4) for x in operands)],
            body=None if scores is None or scores.is_identity else scores,
            scale=Step.constant(scale, working_format(format(q))).literal,
            band=band,
            empty=empty,
        )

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
        if 0 in shape(x):
            sizes = nn.PadOp.infer([shape(x)], {"pads": pads}, ())
            check_folded_size(sizes, format(x))
            return np.broadcast_to(np.asarray(fill).astype(numpy_type(format(x))), sizes)
        literal = Step.constant(fill, format(x)).literal
        return self._emit(nn.PadOp, [x], pads=tuple(pads), fill=literal) if any(pads) else x

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        nn.ConcatOp.infer([shape(x) for x in parts], {"axis": axis}, ())
        require(len(set(map(format, parts))) == 1, "cannot join tensors of different formats")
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
        elif self._taken is not None and isinstance(indices, SSAValue):
            indices = self.apply("select", self._taken, indices, 0)
        return self._emit(nn.GatherOp, [x, indices], axis=axis)
