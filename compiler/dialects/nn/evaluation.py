"""Runs a function of `nn` ops on the host, for calibration and to measure what formats lose."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.samples import Samples
from accc.dialects.weights import Weights
from accc.runtime.artifact import TensorSpec
from accc.runtime.errors import Error
from accc.runtime.formats import Array

Kernel = Callable[..., Array]
# How an op is computed, or None for the host executor's way.
Override = Callable[[nn.TensorOp], Kernel | None]


def input_specs(module: ModuleOp) -> list[TensorSpec]:
    function = program.main_function(module)
    names = program.note(function, program.INPUTS)
    return [
        TensorSpec(names[i] if names else f"input{i}", shape_of(x), format_of(x))
        for i, x in enumerate(function.args)
    ]


def tensor_ops(module: ModuleOp) -> list[nn.TensorOp]:
    """The ops of a function that the host executor can run whole."""
    ops = list(program.main_block(module).ops)
    for op in ops:
        if not isinstance(op, nn.TensorOp | nn.WeightOp | ReturnOp):
            raise PassFailedException(f"cannot find the range of values across {op.name}")
    return [op for op in ops if isinstance(op, nn.TensorOp)]


def work_of(module: ModuleOp) -> int:
    """What one run costs the host, in about multiply-accumulates."""
    return sum(op.macs + 50 * prod(shape_of(op.result)) for op in tensor_ops(module))


class Evaluator:
    """With `samples`, it computes only the first sample of a batch."""

    def __init__(
        self,
        module: ModuleOp,
        weights: Weights,
        override: Override = lambda _: None,
        samples: Samples | None = None,
    ) -> None:
        self._block, self._samples = program.main_block(module), samples
        self._kernels = {op: override(op) or self._kernel(op) for op in tensor_ops(module)}
        self._last_use = {x: op for op in self._block.ops for x in op.operands}
        self._constants = {x: c for x in self._last_use if (c := weights.constant(x)) is not None}

    def _kernel(self, op: nn.TensorOp) -> Kernel:
        samples = self._samples
        if samples is None:
            return op.to_host()
        if op in samples.picks:
            take = partial(
                np.take, indices=samples.picks[op], axis=samples.dims[op.operands[0]].axis
            )
            return lambda x, *_: np.asarray(take(x))
        host = replace(op.to_host(), shape=samples.shape(op.result))
        dims = [samples.tiled.get((op, i)) for i in range(len(op.operands))]
        return lambda *operands: host(
            *(
                x if dim is None else samples.first(x, dim)
                for x, dim in zip(operands, dims, strict=True)
            )
        )

    def tensors(self, inputs: Sequence[Array]) -> Iterator[tuple[SSAValue, Array]]:
        """Every input and result in turn. Only those that are still needed stay in memory."""
        values = dict(self._constants)
        for x, array in zip(self._block.args, inputs, strict=True):
            dim = self._samples and self._samples.dims.get(x)
            values[x] = self._samples.first(array, dim) if self._samples and dim else array
            yield x, values[x]
        for op, kernel in self._kernels.items():
            try:
                values[op.result] = kernel(*(values[x] for x in op.operands))
            except Error as error:
                raise type(error)(f"in {program.describe(op)}: {error}") from None
            yield op.result, values[op.result]
            for operand in set(op.operands):
                if self._last_use[operand] is op:
                    del values[operand]

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        returned = program.returned(self._block)
        values = self._constants | {x: v for x, v in self.tensors(inputs) if x in returned}
        return [values[x] for x in returned]
