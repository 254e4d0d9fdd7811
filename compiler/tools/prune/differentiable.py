"""Runs a network in PyTorch, so that its weights get gradients.

The network is imported as for a compile, with the weights to train as further inputs. So the few
ops of the `nn` dialect cover every model that accc compiles.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import shape_of
from accc.dialects.nn.evaluation import input_specs, tensor_ops
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.decompose import DecomposePass
from accc.runtime.formats import FLOATS, Array, identity, numpy_type, parse_number
from accc.runtime.host import HostOp
from accc.runtime.scalar import FUNCTIONS, Body
from accc.tools.prune.network import Network

Kernel = Callable[..., Tensor]

_RENAMED = {
    "min": "minimum",
    "max": "maximum",
    "select": "where",
    "shl": "bitwise_left_shift",
    "shr": "bitwise_right_shift",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_SCALARS = {name: getattr(torch, _RENAMED.get(name, name)) for name in FUNCTIONS if name != "cast"}
_CONVOLUTIONS: dict[int, Kernel] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


def to_tensor(x: Array, device: torch.device) -> Tensor:
    """PyTorch has few operations on narrow formats, so these are float32, int64 or bool."""
    wide = np.float32 if x.dtype.kind not in "biu" else bool if x.dtype == bool else np.int64
    return torch.from_numpy(np.array(x, wide)).to(device)


def narrow_products(device: torch.device) -> torch.autocast:
    """In bfloat16, if the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        present = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        present = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, bool(present), cache_enabled=False)


def _cast(x: Tensor, format: str) -> Tensor:
    if format in FLOATS:
        return x if x.is_floating_point() else x.float()
    return x.bool() if format == "bool" else x.long()


def _scalar_program(body: Body, device: torch.device) -> Kernel:
    literals = {
        i: to_tensor(np.asarray(parse_number(step.literal), numpy_type(step.format)), device)
        for i, step in enumerate(body.steps, len(body.arguments))
        if step.function == "literal"
    }
    zeros = {i for i, x in literals.items() if x.is_floating_point() and x == 0}

    def run(*arguments: Tensor) -> Tensor:
        values = list(arguments)
        for step in body.steps:
            name, operands = step.function, [values[i] for i in step.operands]
            if name == "literal":
                values.append(literals[len(values)])
            elif name == "cast":
                values.append(_cast(operands[0], step.format))
            elif name == "max" and step.operands[1] in zeros:
                values.append(operands[0].relu())
            elif name == "div" and step.format not in FLOATS:
                values.append(operands[0].div(operands[1], rounding_mode="trunc"))
            else:
                values.append(_SCALARS[name](*operands))
        return values[-1]

    return run


def _padded(x: Tensor, pads: Sequence[int], fill: float) -> Tensor:
    """`pads` has all beginnings, then all ends, of the last axes."""
    rank = len(pads) // 2
    pairs = [n for axis in reversed(range(rank)) for n in (pads[axis], pads[rank + axis])]
    return functional.pad(x, pairs, value=fill) if any(pads) else x


def _conv(op: HostOp, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    strides, dilations, pads = (op.attributes[key] for key in ("strides", "dilations", "pads"))
    if pads[: (rank := len(strides))] != pads[rank:]:
        x, pads = _padded(x, pads, 0), [0] * rank
    if rank == 2:  # twice as fast
        x = x.contiguous(memory_format=torch.channels_last)
    bias = None if bias is None else bias.flatten()
    x, w = _cast(x, "float32"), _cast(w, "float32")
    return _CONVOLUTIONS[rank](x, w, bias, strides, pads[:rank], dilations, op.attributes["groups"])


def _fold(function: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    if function == "mul":
        # The gradient of `prod` waits for the GPU, which no CUDA graph can.
        return reduce(lambda y, axis: reduce(torch.mul, y.split(1, axis)), axes, x)
    if function == "add":
        return x.sum(axes, keepdim=True, dtype=torch.float32 if x.is_floating_point() else None)
    return (x.amax if function == "max" else x.amin)(axes, keepdim=True)


def _pool(op: HostOp, x: Tensor) -> Tensor:
    function, rank = op.attributes["function"], x.ndim
    geometry = [op.attributes[key] for key in ("window", "strides", "dilations")]
    x = _padded(x, op.attributes["pads"], identity(function, op.format))
    if function == "max" and rank == 4 and x.is_floating_point():
        return torch.max_pool2d(x, geometry[0], geometry[1], 0, geometry[2])
    for axis, (size, stride, dilation) in enumerate(zip(*geometry, strict=True), 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return _fold(function, x, list(range(rank, x.ndim))).reshape(op.shape)


def _slice(op: HostOp, x: Tensor) -> Tensor:
    ranges = zip(op.attributes["starts"], op.attributes["steps"], op.shape, strict=True)
    for axis, (start, step, count) in enumerate(ranges):
        if step < 0:
            x, start, step = x.flip(axis), x.shape[axis] - 1 - start, -step
        if count < x.shape[axis]:
            x = x[(*[slice(None)] * axis, slice(start, start + count * step, step))]
    return x


def _gather(op: HostOp, x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(op.attributes["axis"], indices.flatten()).reshape(op.shape)


def _layer_norm(op: HostOp, x: Tensor, *affine: Tensor) -> Tensor:
    y = functional.layer_norm(x, x.shape[-1:], eps=parse_number(op.attributes["epsilon"]))
    for apply, operand in zip((torch.mul, torch.add), affine, strict=False):
        y = apply(y, operand)
    return y


def _matmul(op: HostOp, a: Tensor, b: Tensor) -> Tensor:
    """A weight is one matrix for the whole batch, and so is its gradient."""
    shared = b.shape[:-2].numel() == 1
    return _cast(a, "float32") @ _cast(b.reshape(b.shape[-2:]) if shared else b, "float32")


_KERNELS: dict[str, Kernel] = {
    "conv": _conv,
    "gather": _gather,
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "pad": lambda op, x: _padded(x, op.attributes["pads"], parse_number(op.attributes["fill"])),
    "pool": _pool,
    "reduce": lambda op, x: _fold(op.attributes["function"], x, op.attributes["axes"]),
    "reshape": lambda op, x: x.reshape(op.shape),
    "slice": _slice,
    "softmax": lambda op, x: x.softmax(op.attributes["axis"]),
    "transpose": lambda op, x: x.permute(op.attributes["permutation"]),
    "concat": lambda op, *parts: torch.cat(parts, op.attributes["axis"]),
}


def _kernel(op: nn.TensorOp, device: torch.device) -> Kernel:
    host = op.to_host()
    if isinstance(op, nn.ElementwiseOp):
        body = _scalar_program(op.full_body, device)
        return lambda *operands: body(*operands).expand(host.shape)
    kernel = partial(_KERNELS[op.kind], host)
    if not isinstance(op, nn.AccumulatingOp):
        return kernel
    epilogue, main = _scalar_program(op.full_epilogue, device), op.MAIN_OPERANDS
    return lambda *x: _cast(epilogue(kernel(*x[:main]), *x[main:]), host.format)


def _convolution_under(op: nn.TensorOp) -> nn.ConvOp | None:
    """The convolution to which this op only adds a bias. PyTorch does both in one pass."""
    if not isinstance(op, nn.ElementwiseOp) or len(op.operands) != 2:
        return None
    conv, steps = op.operands[0].owner, [(x.function, x.operands) for x in op.full_body.steps]
    if not isinstance(conv, nn.ConvOp) or conv.epilogue or steps != [("add", (0, 1))]:
        return None
    _, channels, *space = shape_of(conv.result)
    is_bias = shape_of(op.operands[1]) == (1, channels, *[1] * len(space))
    is_float = conv.to_host().format in FLOATS
    return conv if is_bias and is_float and conv.result.has_one_use() else None


class Differentiable:
    """Maps inputs of the given `shapes`, and the constants `trained`, to the tensors `outputs`."""

    def __init__(
        self,
        network: Network,
        shapes: Mapping[str, Sequence[int]],
        trained: Sequence[str],
        outputs: Sequence[str],
        device: torch.device,
    ) -> None:
        open_weights = network.copy()
        arrays = {name: open_weights.constants.pop(name) for name in trained}
        model = open_weights.to_model()
        model.graph.input.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        )
        module, weights = import_onnx(model, shapes, outputs)
        attach_weights(context := new_context(), weights)
        DecomposePass(keep=("softmax", "layer_norm")).apply(context, module)
        block = program.main_block(module)
        self._inputs = dict(zip((x.name for x in input_specs(module)), block.args, strict=True))
        self._outputs = program.returned(block)
        self._steps: dict[SSAValue, tuple[Kernel, Sequence[SSAValue]]] = {}
        for op in tensor_ops(module):
            if conv := _convolution_under(op):
                del self._steps[conv.result]
                operands = [*conv.operands, op.operands[1]]
                self._steps[op.result] = partial(_conv, conv.to_host()), operands
            else:
                self._steps[op.result] = _kernel(op, device), list(op.operands)
        self._last_use: dict[SSAValue, Any] = {
            x: result for result, (_, operands) in self._steps.items() for x in operands
        } | dict.fromkeys(self._outputs)
        self._constants = {
            x: to_tensor(array, device)
            for x in self._last_use
            if (array := weights.constant(x)) is not None
        }

    def __call__(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        values = self._constants | {x: given[name] for name, x in self._inputs.items()}
        for result, (kernel, operands) in self._steps.items():
            values[result] = kernel(*(values[x] for x in operands))
            for x in operands:
                if self._last_use[x] is result:
                    values.pop(x, None)
        return [values[x] for x in self._outputs]
