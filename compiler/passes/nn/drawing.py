"""Seeded inputs that exercise a model: indices over their whole range, and padded masks."""

from collections.abc import Mapping
from itertools import count
from math import prod

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.evaluation import input_specs, tensor_ops
from accc.dialects.weights import Weights
from accc.runtime.artifact import TensorSpec
from accc.runtime.data import random_inputs
from accc.runtime.errors import Error
from accc.runtime.formats import FLOATS, INTEGERS, Array, numpy_type


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower() and len(spec.shape) > 0


class Drawer:
    """`limits` has, for each integer input that is used as an index, how many values are valid."""

    def __init__(self, module: ModuleOp, weights: Weights) -> None:
        self.specs = input_specs(module)
        self._arguments = dict(zip(program.main_block(module).args, self.specs, strict=True))
        self._ops, self._weights = tensor_ops(module), weights
        self.limits = {
            spec.name: limit
            for x, spec in self._arguments.items()
            if spec.dtype in INTEGERS and not is_mask(spec) and (limit := self._limit(x))
        }

    def draw(self, seed: int, turn: int) -> dict[str, Array]:
        """Turn by turn, indices go through all their values, and masks are full, padded on the
        right and padded on the left."""
        inputs = random_inputs(self.specs, seed + turn)
        for number, spec in enumerate(self.specs):
            size, random = prod(spec.shape), np.random.default_rng([seed, number])
            if limit := self.limits.get(spec.name):
                # The ends come first. A stride without common factors then visits all the others.
                first = int(limit * random.uniform(0.3, 0.7))
                stride = next(n for n in count(max(first, 1)) if np.gcd(n, limit) == 1)
                values = (turn * size + np.arange(size)) * stride % limit
                values[-1] = values[-1] if turn or size == 1 else limit - 1
            elif is_mask(spec):
                length = spec.shape[-1]
                kept = random.integers(1, max(length, 2), (turn + 1, size // length, 1))[-1]
                places = np.arange(length)[:: -1 if turn % 3 == 2 else 1]
                values = places < (kept if turn % 3 else kept * 0 + length)
            else:
                continue
            inputs[spec.name] = values.reshape(spec.shape).astype(numpy_type(spec.dtype))
        return inputs

    def _limit(self, argument: SSAValue) -> int | None:
        """The least value that takes some gather out of range, or that a one-hot does not have."""
        known: set[SSAValue] = {x for x in self._arguments if format_of(x) not in FLOATS}
        reached, integer_ops, gathers, classes = {argument}, [], [], []
        for op in self._ops:
            if isinstance(op, nn.GatherOp) and op.indices in reached:
                gathers.append(op)
            if isinstance(op, nn.ElementwiseOp) and reached.intersection(op.inputs):
                classes += self._compared_with(op)
            ready = all(x in known or isinstance(x.owner, nn.WeightOp) for x in op.operands)
            if ready and format_of(op.result) not in FLOATS and not op.macs:
                known.add(op.result)
                reached.update([op.result] if reached.intersection(op.operands) else [])
                integer_ops.append(op)
        needed = {op.indices for op in gathers}
        for op in reversed(integer_ops):
            needed.update(op.operands if op.result in needed else ())
        ops = [op for op in integer_ops if op.result in needed]
        low, high = 0, min(int(np.iinfo(format_of(argument)).max), 1 << 31)
        if not gathers or self._is_valid({argument: high}, ops, gathers):
            return max(classes, default=None)
        while high - low > 1:
            middle = (low + high) // 2
            valid = self._is_valid({argument: middle}, ops, gathers)
            low, high = (middle, high) if valid else (low, middle)
        return high

    def _compared_with(self, op: nn.ElementwiseOp) -> list[int]:
        """The length of each run 0, 1, 2... with which an op tests for equality."""
        if all(step.function != "eq" for step in op.full_body.steps):
            return []
        constants = (self._weights.constant(x) for x in op.inputs)
        runs = (x.ravel() for x in constants if x is not None and x.dtype.kind == "i")
        return [len(x) for x in runs if (x == np.arange(len(x))).all()]

    def _is_valid(
        self, given: Mapping[SSAValue, int], ops: list[nn.TensorOp], gathers: list[nn.GatherOp]
    ) -> bool:
        values: dict[SSAValue, Array] = {
            x: np.full(spec.shape, given.get(x, is_mask(spec)), numpy_type(spec.dtype))
            for x, spec in self._arguments.items()
            if spec.dtype not in FLOATS
        }
        try:
            for op in ops:
                operands = (values.get(x, self._weights.constant(x)) for x in op.operands)
                values[op.result] = op.to_host()(*operands)  # type: ignore[arg-type]
        except Error:
            return False
        pairs = ((values[op.indices], shape_of(op.input)[op.axis.data]) for op in gathers)
        return all(indices.min() >= 0 and indices.max() < size for indices, size in pairs)
