"""Proves that a function computes each sample of a batch on its own, and all in the same way.

The proof follows the batch dimension through every op. It holds for the function's own batch size,
which must be above 1: an axis of one element cannot be told from any other.
"""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import shape_of
from accc.dialects.weights import Weights
from accc.runtime.formats import Array


class MixesSamples(Exception):
    """The proof fails. The message says where."""


@dataclass(frozen=True)
class BatchDim:
    """Position i of `axis` belongs to the sample `i // step % batch`."""

    axis: int
    step: int = 1


class Samples:
    """`dims` has the batch dimension of each tensor that depends on the `inputs`.

    `tiled` has that of the other operands which are repeated for each sample, by op and position.
    `picks` has, for a slice or gather along the batch dimension, the indices within one sample.
    """

    def __init__(
        self, ops: Iterable[Operation], weights: Weights, inputs: Mapping[SSAValue, BatchDim]
    ) -> None:
        self.dims = dict(inputs)
        self.batch = next(shape_of(x)[dim.axis] for x, dim in inputs.items())
        self.tiled: dict[tuple[Operation, int], BatchDim] = {}
        self.picks: dict[Operation, Array] = {}
        self._ops, self._weights = list(ops), weights
        # Indices into a flattened batch: they grow by this much from one sample to the next.
        self._drifts: dict[SSAValue, int] = {}
        for op in self._ops:
            if isinstance(op, ReturnOp):
                self._check_results(op)
            elif any(x in self.dims for x in op.operands):
                self._require(op, isinstance(op, nn.TensorOp))
                self._check_drifts(op)
                self.dims[op.results[0]] = self._through(op)

    def first(self, x: Array, dim: BatchDim) -> Array:
        """The part of a tensor that belongs to the first sample."""
        part = self._by_sample(x, dim)[0]
        return np.asarray(part).reshape(self._shrunk(x.shape, dim))

    def shape(self, x: SSAValue) -> tuple[int, ...]:
        """That of one sample."""
        return self._shrunk(shape_of(x), self.dims[x]) if x in self.dims else shape_of(x)

    def signature(self) -> list[Hashable]:
        """What is computed for one sample. It must not depend on the batch size either."""
        entries: list[Hashable] = []
        for op in self._ops:
            if isinstance(op, nn.TensorOp):
                picked = op in self.picks
                settings = _digest(self.picks[op]) if picked else str(op.plain_attributes)
                shape = self.shape(op.result) if op.result in self.dims else None
                entries.append((op.name, op.scalar_body, settings, shape))
            for i, x in enumerate(() if op in self.picks else op.operands):
                if (array := self._weights.constant(x)) is not None:
                    dim = self.tiled.get((op, i))
                    entries.append(_digest(array if dim is None else self.first(array, dim)))
        return entries

    def _shrunk(self, shape: Sequence[int], dim: BatchDim) -> tuple[int, ...]:
        return tuple(n // self.batch if i == dim.axis else n for i, n in enumerate(shape))

    def _by_sample(self, x: Array, dim: BatchDim) -> Array:
        before, after = x.shape[: dim.axis], x.shape[dim.axis + 1 :]
        return np.moveaxis(x.reshape(*before, -1, self.batch, dim.step, *after), dim.axis + 1, 0)

    def _require(self, op: Operation, condition: object) -> None:
        if not condition:
            raise MixesSamples(f"{program.describe(op)} may mix them, or treat them differently")

    def _at_stride(self, op: Operation, shape: Sequence[int], stride: int) -> BatchDim:
        """The batch dimension, if samples change every `stride` elements in row-major order."""
        for axis, size in enumerate(shape):
            step, rest = divmod(stride, prod(shape[axis + 1 :]))
            if step and not rest and size % (step * self.batch) == 0:
                return BatchDim(axis, step)
        self._require(op, False)
        raise AssertionError

    def _check_results(self, op: ReturnOp) -> None:
        for i, x in enumerate(op.operands):
            count, rest = divmod(shape_of(x)[0], self.batch) if shape_of(x) else (0, 1)
            if rest or x in self._drifts or not self._agrees(op, i, BatchDim(0, count)):
                raise MixesSamples("the first axis of an output does not follow them")

    def _check_drifts(self, op: Operation) -> None:
        drifting = [x for x in op.operands if x in self._drifts]
        if isinstance(op, nn.GatherOp):
            self._require(op, op.input not in drifting)
        elif drifting:
            self._require(op, isinstance(op, nn.ReshapeOp) or _only_adds(op))
            self._drifts[op.results[0]] = sum(map(self._drifts.__getitem__, drifting))

    def _agrees(self, op: Operation, position: int, dim: BatchDim) -> bool:
        """Whether an operand has this batch dimension, or is the same for every sample."""
        x = op.operands[position]
        if x in self.dims:
            return self.dims[x] == dim
        if shape_of(x)[dim.axis] == 1:
            return True
        if shape_of(x)[dim.axis] % (dim.step * self.batch):
            return False
        self.tiled[op, position] = dim
        if (array := self._weights.constant(x)) is None:
            return _is_broadcast(x, dim.axis)
        parts = self._by_sample(array, dim)
        if array.dtype.kind == "i" and _only_adds(op):
            steps = np.diff(parts, axis=0)
            if (drift := int(steps.flat[0])) and (steps == drift).all():
                self._drifts[op.results[0]] = self._drifts.get(op.results[0], 0) + drift
                return True
        return all(part.tobytes() == parts[0].tobytes() for part in parts[1:])

    def _common(self, op: Operation, positions: Sequence[int], dim: BatchDim | None) -> BatchDim:
        own = (self.dims[x] for i in positions if (x := op.operands[i]) in self.dims)
        found = dim or next(own, None)
        self._require(op, found and all(self._agrees(op, i, found) for i in positions))
        assert found is not None
        return found

    def _through(self, op: Operation) -> BatchDim:
        every, lead = range(len(op.operands)), self.dims.get(op.operands[0])
        match op:
            case nn.AccumulatingOp():
                return self._common(op, every[op.MAIN_OPERANDS :], self._through_reduction(op))
            case nn.GatherOp():
                return self._through_gather(op)
            case nn.ElementwiseOp():
                return self._common(op, every, None)
            case nn.ConcatOp():
                dim = self._common(op, every, None)
                self._require(op, dim.axis != op.axis.data or set(op.inputs) <= self.dims.keys())
                return dim
            case nn.AttentionOp():
                return self._through_attention(op)
            case nn.LstmOp():
                self._require(op, self.dims.keys().isdisjoint(op.operands[1:4]))
                self._require(op, lead and lead.axis == 1)
                assert lead is not None
                self._common(op, [4, 5], BatchDim(0, lead.step))
                return lead
        self._require(op, lead)
        assert lead is not None
        shape = shape_of(op.operands[0])
        match op:
            case nn.ReshapeOp():
                stride = lead.step * prod(shape[lead.axis + 1 :])
                return self._at_stride(op, shape_of(op.result), stride)
            case nn.TransposeOp():
                return BatchDim(op.permutation.data.index(lead.axis), lead.step)
            case nn.SliceOp() if shape_of(op.result)[lead.axis] < shape[lead.axis]:
                start, step = op.starts.data[lead.axis], op.steps.data[lead.axis]
                indices = start + step * np.arange(shape_of(op.result)[lead.axis])
                others = (n for axis, n in enumerate(op.steps.data) if axis != lead.axis)
                kept = prod(shape_of(op.result)) // len(indices) == prod(shape) // shape[lead.axis]
                self._require(op, kept and set(others) <= {1})
                return self._picked(op, lead, indices)
            case nn.SliceOp():
                self._require(op, op.steps.data[lead.axis] == 1)
            case nn.PadOp():
                self._require(op, shape_of(op.result)[lead.axis] == shape[lead.axis])
            case nn.SoftmaxOp():
                self._require(op, op.axis.data != lead.axis)
            case nn.LayerNormOp():
                self._require(op, lead.axis < len(shape) - 1)
                self._common(op, every, lead)
            case _:
                self._require(op, False)
        return lead

    def _through_reduction(self, op: nn.AccumulatingOp) -> BatchDim:
        first, rank = self.dims.get(op.operands[0]), len(shape_of(op.result))
        if isinstance(op, nn.MatmulOp):
            second = self.dims.get(op.right)
            if first and first.axis == rank - 2 and not second:
                return first
            if second and second.axis == rank - 1 and not first:
                return second
            dim = first or second
            self._require(op, dim and dim.axis < rank - 2)
            return self._common(op, [0, 1], dim)
        self._require(op, first)
        assert first is not None
        if isinstance(op, nn.ReduceOp):
            self._require(op, first.axis not in op.axes.data)
        elif isinstance(op, nn.ConvOp):
            self._require(op, first.axis == 0 and op.filter not in self.dims)
        else:
            self._require(op, first.axis < 2)
        return first

    def _through_attention(self, op: nn.AttentionOp) -> BatchDim:
        """Samples lie along the batch or the heads, or are queries of keys that all share."""
        every, lead = range(len(op.operands)), self.dims.get(op.queries)
        self._require(op, lead and lead.axis < 3)
        assert lead is not None
        if lead.axis == 2:
            self._require(op, not op.band and self.dims.keys().isdisjoint(op.operands[1:3]))
            return self._common(op, every[3:], lead)
        group = shape_of(op.queries)[1] // shape_of(op.keys)[1] if lead.axis else 1
        self._require(op, lead.step % group == 0)
        self._common(op, [1, 2], BatchDim(lead.axis, lead.step // group))
        return self._common(op, every[3:], lead)

    def _through_gather(self, op: nn.GatherOp) -> BatchDim:
        table, index, axis = self.dims.get(op.input), self.dims.get(op.indices), op.axis.data
        drift, constant = self._drifts.get(op.indices, 0), self._weights.constant(op.indices)
        if index:  # into a shared table, or into the sample's own part of a flattened one
            own = BatchDim(axis, drift) if drift else None
            whole = not table or shape_of(op.input)[axis] == drift * self.batch
            self._require(op, table == own and whole)
            return BatchDim(axis + index.axis, index.step)
        assert table is not None
        if table.axis != axis:
            added = len(shape_of(op.indices)) - 1 if table.axis > axis else 0
            return BatchDim(table.axis + added, table.step)
        self._require(op, constant is not None)
        assert constant is not None
        return self._picked(op, table, constant)

    def _picked(self, op: Operation, table: BatchDim, indices: Array) -> BatchDim:
        """Constant indices along the batch dimension must take the same from every sample."""
        outer, rest = np.divmod(indices, table.step * self.batch)
        samples, inner = np.divmod(rest, table.step)
        dim = self._at_stride(op, indices.shape, int(np.argmax(samples.ravel() > 0)))
        local = self._by_sample(outer * table.step + inner, dim)
        numbers = self._by_sample(samples, dim).reshape(self.batch, -1)
        self._require(op, (local == local[0]).all() and (np.arange(self.batch) == numbers.T).all())
        self.picks[op] = self.first(outer * table.step + inner, dim)
        return BatchDim(table.axis + dim.axis, dim.step)


def _only_adds(op: Operation) -> bool:
    """Whether an op's result is the sum of its operands, each taken once, and perhaps a literal."""
    if not isinstance(op, nn.ElementwiseOp):
        return False
    steps = [step for step in op.full_body.steps if step.function != "literal"]
    return op.full_body.is_identity or (
        [step.function for step in steps] == ["add"] and len(set(steps[0].operands)) == 2
    )


def _is_broadcast(x: SSAValue, axis: int) -> bool:
    return shape_of(x)[axis] == 1 or (
        isinstance(x.owner, nn.ElementwiseOp)
        and all(_is_broadcast(y, axis) for y in x.owner.inputs)
    )


def _digest(x: Array) -> Hashable:
    return x.shape, zlib.crc32(np.ascontiguousarray(x.ravel("K")).view(np.uint8).data)
